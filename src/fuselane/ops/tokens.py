"""From token ids to rows and from logits to token ids, on the fastest backend. Matrices are contiguous."""

from torch import Tensor

from fuselane.ops import backends


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    if "portable" in backends.usable(table.device):
        return backends.load("portable", "tokens").take_rows(table, index)
    return table.index_select(0, index)


def first_largest(logits: Tensor, out: Tensor) -> Tensor:
    """Write to `out` the place of each row's first largest logit."""
    if "portable" in backends.usable(logits.device):
        return backends.load("portable", "tokens").first_largest(logits, out)
    return out.copy_(logits.max(1).indices)
