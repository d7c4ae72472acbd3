"""Heads of any size, though Gluon's tensors are powers of two. A head is held and multiplied in parts that are.

A tile in shared memory is a tuple of such parts, in whole boxes of the copy engine. The products take narrower ones.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fuselane.kernels.hopper.dialect import reinterpret

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.constexpr_function
def parts(dim: int, step: int) -> gl.tuple:
    """The first column and the width of each part, widest first. They add up to `dim`, rounded up to `step`."""
    dim += -dim % step
    widths = [width for width in (256, 128, 64, 32, 16) if dim & width]
    return gl.tuple([gl.tuple([gl.constexpr(dim & -2 * width), gl.constexpr(width)]) for width in widths])


@gluon.constexpr_function
def nbytes(tile: gl.tuple) -> int:
    return sum(part.numel * part.dtype.primitive_bitwidth // 8 for part in tile)


@gluon.jit
def allocate(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr) -> tuple:
    BITS: gl.constexpr = dtype.primitive_bitwidth
    PARTS: gl.constexpr = parts(DIM, 1024 // BITS)
    tiles: gl.tuple = ()
    for i in gl.static_range(len(PARTS)):
        tiles += (gl.allocate_shared_memory(dtype, [COUNT, ROWS, PARTS[i][1]], gl.NVMMASharedLayout(128, BITS)),)
    return tiles


@gluon.jit
def pick(tiles: gl.tuple, index: gl.tensor) -> gl.tuple:
    return [part.index(index) for part in tiles]


@gluon.jit
def holding(tile: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """A 16-bit tile as room for `dtype`. FP8 takes 128 columns."""
    if dtype.is_fp8():
        shape: gl.constexpr = [tile[0].shape[1] // 64, tile[0].shape[0], 128]
        return (reinterpret(tile[0], dtype, shape, gl.NVMMASharedLayout(128, 8)).index(0),)
    else:
        return tile


@gluon.jit
def cut_out(tile: gl.tuple, ROWS: gl.constexpr, DIM: gl.constexpr, STEP: gl.constexpr) -> tuple:
    """The tile's top ROWS, in `parts(DIM, STEP)`."""
    PARTS: gl.constexpr = parts(DIM, STEP)
    SPAN: gl.constexpr = tile[0].shape[1]
    pieces: gl.tuple = ()
    for i in gl.static_range(len(PARTS)):
        pieces += (tile[PARTS[i][0] // SPAN].slice(PARTS[i][0] % SPAN, PARTS[i][1], 1).slice(0, ROWS),)
    return pieces
