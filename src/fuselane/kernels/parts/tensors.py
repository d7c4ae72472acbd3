"""Reaching attention's inputs and results by pointer. Indices are widened first, since any product may pass 2^31."""

from typing import NamedTuple

import triton
import triton.language as tl

from fuselane.kernels.parts.tiles import Extent, Tile


class Strided(NamedTuple):
    """A tensor [batch or page, row, head, dim]."""

    base: tl.tensor
    batch: tl.tensor
    row: tl.tensor
    head: tl.tensor
    dim: tl.tensor


@triton.jit
def point(x: Strided, batch: tl.tensor, row: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers [rows, columns]."""
    offset = batch.to(tl.int64) * x.batch + row.to(tl.int64) * x.row + head.to(tl.int64) * x.head
    return x.base + offset[:, None] + column[None, :].to(tl.int64) * x.dim


@triton.jit
def load_queries(
    q: Strided, tile: Tile, batch: tl.tensor, row: tl.tensor, column: tl.tensor, PACK: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    pointers = point(q, batch, tile.q_start + row // PACK, tile.pack * PACK + row % PACK, column)
    return tl.load(pointers, (row // PACK < tile.queries)[:, None] & (column < DIM)[None, :], 0)


@triton.jit
def locate(extent: Extent, tile: Tile, batch: tl.tensor, row: tl.tensor, PACK: tl.constexpr) -> tuple:
    """For rows of a tile's sequence: their rows in the output, their places in the log-sum-exp, and which exist."""
    batch, heads = batch.to(tl.int64), extent.packs * PACK
    token, head = tile.q_start + row // PACK, tile.pack * PACK + row % PACK
    in_out, in_lse = (batch * extent.q_rows + token) * heads + head, (batch * heads + head) * extent.q_rows + token
    return in_out, in_lse, row // PACK < tile.queries


@triton.jit
def store_result(
    result: tl.tuple,
    results: tl.tuple,
    extent: Extent,
    tile: Tile,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    PACK: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Put a tile's output and log-sum-exp in the pair of tensors `results`, the second of which may be None."""
    in_out, in_lse, real = locate(extent, tile, batch, row, PACK)
    tl.store(results[0] + in_out[:, None] * DIM + column[None, :], result[0], real[:, None] & (column < DIM)[None, :])
    if results[1] is not None:
        tl.store(results[1] + in_lse, result[1], real)
