"""Gluon under one set of names, whatever the Triton version, and host descriptors for the copy engine (TMA)."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor
from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fuselane.kernels.toolchain import TRITON

if TRITON >= (3, 8):
    barrier, async_load, async_store = gl.barrier, tma.async_load, tma.async_store
else:
    barrier = gl.barrier if TRITON >= (3, 7) else gl.thread_barrier
    async_load, async_store = tma.async_copy_global_to_shared, tma.async_copy_shared_to_global
if TRITON >= (3, 8):
    async_add = tma.async_atomic_add
else:

    @builtin
    def async_add(target: Any, corner: Any, source: Any, _semantic: Any = None) -> None:
        """The compiler has had this operation since before Gluon gave it a name."""
        corner = _semantic._convert_to_ir_values(corner, require_i64=False)
        _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, corner, source.handle)


reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret" if TRITON >= (3, 9) else "_reinterpret")


@cache
def _box_layout(swizzle_bytes: int, element_bytes: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_bytes if swizzle_bytes >= 32 else 0, element_bytes * 8, rank)


def describe(
    tensor: Tensor,
    box: list[int],
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    *,
    swizzled: bool = True,
) -> TensorDescriptor:
    """A descriptor for copying boxes of `tensor`. Reads past its edges give zeros, and writes there are dropped."""
    layout = _box_layout(min(box[-1] * tensor.itemsize, 128) if swizzled else 0, tensor.itemsize, len(box))
    return TensorDescriptor(tensor, list(shape or tensor.shape), list(strides or tensor.stride()), box, layout)


def copyable(tensor: Tensor) -> bool:
    """Whether the copy engine can address `tensor`: rows contiguous, and everything else in steps of 16 bytes."""
    *outer, inner = tensor.stride()
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(step * tensor.itemsize % 16 == 0 for step in outer)
