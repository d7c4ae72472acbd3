"""Gluon under one set of names, whatever the Triton version, and host descriptors for the copy engine (TMA)."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor
from triton._C.libtriton import ir
from triton.experimental import gluon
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

if TRITON == (3, 9):
    # Its compiler holds this class for good. Python empties at exit only the modules that are still held too, and the
    # rest would be printed as a page of leaks.
    gl.BlockedLayout.modules = [module for name, module in sys.modules.copy().items() if name.startswith("triton.")]

# By the number of consumers: a thread's registers at launch, then a consumer's and a helper's.
REGISTERS = {2: (168, 232, 40), 3: (128, 160, 32), 4: (96, 112, 32)}


@builtin
def divide_work(
    consumer: Any, count: Any, helpers: Any, warps: Any, _semantic: Any = None, _generator: Any = None
) -> None:
    """Run `count` consumer warpgroups, each with its number as a last argument, beside those `helpers` with `warps`."""
    (consume, arguments), (_, many, few), others = consumer, REGISTERS[count.value], count.value - 1
    sizes = [size.value for size in warps if size.value]
    partitions = [(consume, (*arguments, gl.constexpr(i))) for i in range(count.value)] + list(helpers)[: len(sizes)]
    _semantic.warp_specialize(partitions, [4] * others + sizes, [many] * others + [few] * len(sizes), _generator)


@gluon.constexpr_function
def depth(dtype: gl.dtype) -> int:
    """The terms that one wgmma sums."""
    return 256 // dtype.primitive_bitwidth


@gluon.constexpr_function
def mma_layout(columns: int, dtype: gl.dtype = gl.float16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth(dtype)])


@builtin
def relabel(x: Any, layout: Any, _semantic: Any = None) -> Any:
    """`x` under another name for its layout. It does not compile if any element would have to move."""
    return gl.convert_layout(x, layout, assert_trivial=True, _semantic=_semantic)


@gluon.jit
def any_in_warp(x: gl.tensor) -> gl.tensor:
    """For two elements a thread. Warps may disagree, so a branch on this must hold no barrier.

    Gluon makes a scalar from a tensor only across all warps. Here one statement leaves a predicate to the next.
    """
    OPEN: gl.constexpr = "{ .reg .pred any; setp.ne.b32 any, $2, 0; setp.ne.or.b32 any, $3, 0, any;"
    gl.inline_asm_elementwise(OPEN, "=r,=r,r,r", [x.to(gl.int32)], gl.int32, False, 2)
    return gl.inline_asm_elementwise("vote.sync.any.pred $0, any, -1; }", "=b", [], gl.int1, False, 1)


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
