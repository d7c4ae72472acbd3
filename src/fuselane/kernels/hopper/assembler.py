"""Choosing between the two assemblers that come with Triton 3.9.

It gives sm90 to ptxas 13, which keeps wgmma's operands out of a thread's first 24 registers. Prefill then has too few
to hold its queries, and loses 3%. So that kernel goes to ptxas 12, which Triton has for older GPUs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from fuselane.kernels.toolchain import TRITON

_HAS_BOTH = TRITON == (3, 9)
_older: ContextVar[bool] = ContextVar("older assembler", default=False)
_make_cubin = CUDABackend.make_cubin


@contextmanager
def on_ptxas_12() -> Iterator[dict[str, int]]:
    """For launches within this block, which must pass on its options. Those also set them apart in Triton's cache."""
    token = _older.set(True)
    try:
        yield {"ptx_version": 88} if _HAS_BOTH else {}
    finally:
        _older.reset(token)


def _assemble(backend: CUDABackend, *arguments: Any) -> bytes:
    """The backend only picks the program. The arguments name the GPU."""
    return _make_cubin(CUDABackend(GPUTarget("cuda", 80, 32)) if _older.get() else backend, *arguments)


if _HAS_BOTH:
    CUDABackend.make_cubin = _assemble
