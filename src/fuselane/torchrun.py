"""This process's place among those that torchrun started. Without torchrun it is rank 0 of 1."""

import os


def rank() -> int:
    return _number("RANK", 0)


def count() -> int:
    return _number("WORLD_SIZE", 1)


def local_rank() -> int:
    """Its rank on this machine."""
    return _number("LOCAL_RANK", 0)


def _number(name: str, default: int) -> int:
    """Clusters set these variables for processes that share no work, too, so they count only beside torchrun's own."""
    return int(os.environ.get(name, default)) if "TORCHELASTIC_RUN_ID" in os.environ else default
