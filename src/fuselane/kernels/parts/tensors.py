"""Reaching attention's inputs and results by pointer. Indices are widened first, since any product may pass 2^31."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fuselane.kernels.parts.fp8 import legible
from fuselane.kernels.parts.tiles import Extent, Tile
from fuselane.kernels.toolchain import prefetch


class Strided(NamedTuple):
    """A tensor [batch or page, row, head, column].

    All but the column's stride count bytes. Triton compiles apart for multiples of 16, so it then widens loads just
    when the hardware can, and the sizes that pad to one power of two share a kernel.
    """

    base: tl.tensor
    batch: tl.tensor
    row: tl.tensor
    head: tl.tensor
    column: tl.tensor
    width: tl.tensor


def strided(x: torch.Tensor) -> Strided:
    """An axis of size 1 repeats."""
    batch, row, head, column = (step * (size > 1) for size, step in zip(x.shape, x.stride(), strict=True))
    size = x.itemsize
    return Strided(legible(x), batch * size, row * size, head * size, column, x.shape[3] * size)


def padded(size: int, least: int = 16) -> int:
    return max(1 << (size - 1).bit_length(), least)


@triton.jit
def elements(x: Strided, count: tl.tensor) -> tl.tensor:
    """From a count of bytes."""
    return count // ((x.base.dtype.element_ty.primitive_bitwidth + 7) // 8)


@triton.jit
def offset(x: Strided, batch: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    within = head.to(tl.int64) * elements(x, x.head) + row.to(tl.int64) * elements(x, x.row)
    return batch.to(tl.int64) * elements(x, x.batch) + within


@triton.jit
def read_rows(x: Strided, offsets: tl.tensor, present: tl.tensor, column: tl.tensor) -> tl.tensor:
    """[rows, columns]. Padding reads as zero, since what lies there may be NaN, and 0 * NaN is NaN."""
    pointers = x.base + offsets[:, None] + column[None, :].to(tl.int64) * x.column
    return tl.load(pointers, present[:, None] & (column < elements(x, x.width))[None, :], 0.0)


@triton.jit
def prefetch_rows(x: Strided, offsets: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Of contiguous elements. A line of L2 is 1,024 bits."""
    for column in tl.static_range(0, WIDTH, 1024 // x.base.dtype.element_ty.primitive_bitwidth):
        prefetch(x.base + offsets + column)


@triton.jit
def read_block(x: Strided, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Up to `count` rows of one head, from the offset `first`."""
    row = tl.arange(0, ROWS)
    return read_rows(x, first + row.to(tl.int64) * elements(x, x.row), row < count, tl.arange(0, WIDTH))


@triton.jit
def load_queries(
    q: Strided, tile: Tile, batch: tl.tensor, row: tl.tensor, column: tl.tensor, PACK: tl.constexpr
) -> tl.tensor:
    offsets = offset(q, batch, tile.q_start + row // PACK, tile.pack * PACK + row % PACK)
    return read_rows(q, offsets, row // PACK < tile.queries, column)


@triton.jit
def locate(extent: Extent, tile: Tile, batch: tl.tensor, row: tl.tensor, PACK: tl.constexpr) -> tuple:
    """For rows of a tile's sequence: their rows in the output, their places in the log-sum-exp, and which exist."""
    batch, heads = batch.to(tl.int64), extent.packs * PACK
    token, head = tile.q_start + row // PACK, tile.pack * PACK + row % PACK
    in_out, in_lse = (batch * extent.q_rows + token) * heads + head, (batch * heads + head) * extent.q_rows + token
    return in_out, in_lse, row // PACK < tile.queries


@triton.jit
def write_rows(x: tl.tensor, rows: tl.tensor, place: tl.tuple, column: tl.tensor, dim: tl.tensor) -> None:
    """Put rows in a contiguous tensor, at a `place` from `locate`."""
    tl.store(x + place[0][:, None] * dim + column[None, :], rows, place[2][:, None] & (column < dim)[None, :])


@triton.jit
def store_result(result: tl.tuple, results: tl.tuple, place: tl.tuple, column: tl.tensor, dim: tl.tensor) -> None:
    """Put a tile's output and log-sum-exp in the pair of tensors `results`, the second of which may be None."""
    write_rows(results[0], result[0], place, column, dim)
    if results[1] is not None:
        tl.store(results[1] + place[1], result[1], place[2])
