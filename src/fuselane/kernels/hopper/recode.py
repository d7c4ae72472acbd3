"""FP8 keys and values, from the form in which the copy engine brings them to the form that the tensor cores take.

Only 16-bit elements can be transposed on their way from shared memory, so bytes travel in pairs and part in registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fuselane.kernels.hopper.channel import Stream, meet, receive, release, reserve
from fuselane.kernels.hopper.columns import SWIZZLED
from fuselane.kernels.hopper.dialect import barrier, reinterpret
from fuselane.kernels.parts.fp8 import widen

WARPS = gl.constexpr(2)
_KEYS = gl.constexpr(32)  # at a time, which fill half of these warps' registers


@gluon.jit
def as_pairs(block: gl.shared_memory_descriptor, DIM: gl.constexpr) -> gl.shared_memory_descriptor:
    """The first DIM columns of an FP8 block, as int16 [keys, DIM / 2]."""
    return reinterpret(block, gl.int16, [block.shape[0], block.shape[1] // 2], SWIZZLED).slice(0, DIM // 2, 1)


@gluon.jit
def part_pairs(pairs: gl.tensor) -> tuple:
    """The even and the odd columns."""
    PTX: gl.constexpr = "{ .reg .b32 t; prmt.b32 t, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531; mov.b32 $0, t; }"
    even, odd = gl.inline_asm_elementwise(PTX, "=r,=r,r,r", [pairs], (gl.int8, gl.int8), True, 4)
    return even.to(gl.float8e4nv, bitcast=True), odd.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def in_product_order(x: gl.tensor) -> gl.tensor:
    """Reorder the keys of [rows, keys], so that the sums that a thread gets from wgmma are its FP8 operand's too."""
    return x.reshape([x.shape[0], x.shape[1] // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape(x.shape)


@gluon.constexpr_function
def _transposing_layout(pairs: int) -> gl.DistributedLinearLayout:
    """For [_KEYS, pairs], as ldmatrix deals them when it transposes."""
    columns = [[0, 1 << bit] for bit in range(pairs.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        [[1, 0], [8, 0], [16, 0], *columns[3:-1]],
        [[2, 0], [4, 0], *columns[:3]],
        columns[-1:],
        [],
        [_KEYS.value, pairs],
    )


@gluon.jit
def _load_at_once(x: gl.shared_memory_descriptor, layout: gl.constexpr) -> gl.tensor:
    """Beside wgmma a load waits for hundreds of cycles, and ptxas would issue them one by one to save registers."""
    loaded = x.load(layout)
    barrier()
    return loaded


@gluon.jit
def _transpose(raw: gl.shared_memory_descriptor, ready: gl.shared_memory_descriptor) -> None:
    """FP8 wgmma needs the summed axis contiguous, which for values is the keys."""
    DIM: gl.constexpr = ready.shape[0]
    for key in gl.static_range(0, gl.constexpr(raw.shape[0]), _KEYS):
        even, odd = part_pairs(_load_at_once(as_pairs(raw, DIM).slice(key, _KEYS), _transposing_layout(DIM // 2)))
        ready.slice(key, _KEYS, 1).store(in_product_order(gl.join(even, odd).reshape([_KEYS, DIM]).permute([1, 0])))


@gluon.jit
def _widen(raw: gl.shared_memory_descriptor, ready: gl.shared_memory_descriptor) -> None:
    DIM: gl.constexpr = ready.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // DIM, DIM // 8], [WARPS, 1], [1, 0])
    for key in gl.static_range(0, gl.constexpr(raw.shape[0]), _KEYS):
        ready.slice(key, _KEYS).store(widen(_load_at_once(raw.slice(key, _KEYS).slice(0, DIM, 1), layout), ready.dtype))


@gluon.jit
def recode(raw: Stream, ready: Stream, turn: gl.tensor) -> None:
    """Pass a block on: widened for 16-bit products, or transposed for FP8 ones."""
    source = raw.tiles[0].index(receive(raw.channel, turn))
    target = ready.tiles[0].index(reserve(ready.channel, turn))
    if target.dtype.is_fp8():
        _transpose(source, target)
    else:
        _widen(source, target)
    meet(ready.channel, turn)
    release(raw.channel, turn)
