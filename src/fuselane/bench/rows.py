"""What every benchmark yields: flat rows that say what ran, where, and how fast or why not."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from importlib import metadata
from typing import Any

import torch

import fuselane
from fuselane.errors import ArgumentError

Row = dict[str, Any]  # always has "case" and "engine"; has "status" and "error" in place of figures if it failed

FAILED, OUT_OF_MEMORY = "failed", "out of memory"
# torch on a CPU, and ONNX Runtime, tell of it only in words.
_SHORTAGES = ("out of memory", "DefaultCPUAllocator", "Failed to allocate memory", "bad_alloc")


@contextmanager
def recording_failure(row: Row) -> Iterator[None]:
    """An error in the block goes into the row, so that the other rows still run."""
    try:
        yield
    except Exception as error:
        short = isinstance(error, MemoryError) or any(words in str(error) for words in _SHORTAGES)
        row["status"] = OUT_OF_MEMORY if short else FAILED
        row["error"] = f"{type(error).__name__}: {error}"


@cache
def environment(device: torch.device) -> Row:
    on_gpu, rocm = device.type == "cuda", torch.version.hip
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else f"{platform.machine()} CPU",
        "threads": None if on_gpu else torch.get_num_threads(),
        "fuselane": fuselane.__version__,
        "torch": str(torch.__version__),
        "triton": version("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"),
        "transformers": version("transformers"),
        "cudnn": torch.backends.cudnn.version() if on_gpu and not rocm else None,  # on ROCm it is MIOpen's
        "rocm": rocm if on_gpu else None,
    }


def version(*names: str) -> str | None:
    return next((found.version for name in names for found in metadata.distributions(name=name)), None)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_ours(row: Row) -> bool:
    return row["engine"].startswith("fuselane")


def by_case(rows: Iterable[Row]) -> dict[str, list[Row]]:
    cases: dict[str, list[Row]] = {}
    for row in rows:
        cases.setdefault(row["case"], []).append(row)
    return cases


def select(what: str, patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """The names that match any shell-style pattern, in their own order. Each pattern must match something."""
    names = list(names)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ArgumentError(f"no {what} matches {pattern!r}; choose from {', '.join(names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
