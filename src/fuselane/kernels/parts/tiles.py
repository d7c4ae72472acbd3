"""Cutting attention into tiles, and the order in which they run.

A tile is a block of rows from one sequence and one `pack` of query heads. Those heads share a KV head, and row r is
head r % pack of query r // pack, so even a single query gives the tensor cores several rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fuselane.kernels.problems import Attention
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch

_L2_BYTES = 6 << 20  # for the keys and values of tiles that run together; their queries and outputs pass through too
_LAST_TILES = tl.constexpr(132)  # enough for every processor of a large GPU
_PLAN_FIELDS = tl.constexpr(8)


class Tile(NamedTuple):
    sequence: tl.tensor
    q_start: tl.tensor  # first row of the sequence in q; 0 unless ragged
    queries: tl.tensor  # 0 marks a tile past the last
    k_start: tl.tensor
    keys: tl.tensor
    pack: tl.tensor  # which pack of heads
    block: tl.tensor  # which block of rows


class Extent(NamedTuple):
    """The sizes of a problem, which also bound whatever its index tensors say."""

    sequences: tl.tensor
    q_rows: tl.tensor
    k_rows: tl.tensor  # if paged, the most that a row of the page table can hold
    packs: tl.tensor
    cached_keys: tl.tensor  # how many keys, counted once for each pack, stay in L2


class Tiling(NamedTuple):
    tiles: int  # an upper bound, if ragged
    plan: torch.Tensor | None
    extent: tuple[int, ...]


def cut(problem: Attention, rows: int, pack: int) -> Tiling:
    """Tiles of `rows` rows. A ragged batch gets a plan, made on the device: a row for each block of each sequence."""
    k = problem.k
    return _cut(problem, rows, pack, _L2_BYTES // (2 * k.shape[3] * k.itemsize) * (problem.group // pack))


def cut_keys(problem: Attention, rows: int) -> Tiling:
    """Tiles of `rows` keys of one KV head. In these, and in their extent, queries and keys have changed places."""
    q, k, v, cu_seqlens_q, cu_seqlens_k = problem[:5]
    cached_queries = _L2_BYTES // (2 * q.shape[3] * q.itemsize * problem.group)
    return _cut(Attention(k, q, v, cu_seqlens_k, cu_seqlens_q), rows, 1, cached_queries)


def _cut(problem: Attention, rows: int, pack: int, cached_keys: int) -> Tiling:
    q, k, table = problem.q, problem.k, problem.page_table
    sequences, q_rows, packs = problem.sequences, q.shape[1], q.shape[2] // pack
    k_rows = k.shape[1] if table is None else k.shape[1] * table.shape[1]
    extent = sequences, q_rows, k_rows, packs, cached_keys
    if problem.cu_seqlens_q is None:
        return Tiling(sequences * packs * -(-q_rows * pack // rows), None, extent)
    blocks = q_rows * pack // rows + sequences + 2
    plan = problem.cu_seqlens_q.new_empty(blocks, _PLAN_FIELDS.value)
    lengths = problem.cu_seqlens_q, problem.cu_seqlens_k, problem.kv_lens
    programs = min(-(-blocks // 8), 2 * gpu_of(q.device).processors)  # each reads all the offsets
    launch(_plan, programs, q.device, plan, *lengths, blocks, sequences, q_rows, k_rows, rows, pack, 8, 1024)
    return Tiling(blocks * packs, plan, extent)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["blocks", "sequences", "q_rows", "k_rows", "rows"])
def _plan(
    plan: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    kv_lens: tl.tensor,
    blocks: tl.tensor,
    sequences: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    rows: tl.tensor,
    PACK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SEQUENCES: tl.constexpr,
) -> None:
    """Whatever the offsets hold, every row of q lands in exactly one tile and no tile leaves the tensors.

    Offsets are clamped and made to rise. The rows before the first and after the last form two more sequences,
    -1 and `sequences`, which have no keys and so come out as zeros.
    """
    admit_next_kernel()
    await_inputs()
    mine, step = tl.program_id(0) * BLOCKS, tl.num_programs(0) * BLOCKS
    rows_done, blocks_done = 0, 0
    for first in range(-1, sequences + 1, SEQUENCES):
        i = first + tl.arange(0, SEQUENCES)
        real = (i >= 0) & (i < sequences)
        q_start = tl.load(cu_seqlens_q + tl.minimum(i, sequences), i >= 0, 0)
        q_start = tl.associative_scan(clamp(tl.where(i > sequences, q_rows, q_start), rows_done, q_rows), 0, _larger)
        q_end = clamp(tl.load(cu_seqlens_q + i + 1, i < sequences, q_rows), q_start, q_rows)
        if kv_lens is None:
            k_start = clamp(tl.load(cu_seqlens_k + i, real, 0), 0, k_rows)
            k_end = tl.load(cu_seqlens_k + i + 1, real, 0)
        else:
            k_start, k_end = tl.zeros_like(i), tl.load(kv_lens + i, real, 0)
        count = tl.cdiv((q_end - q_start) * PACK, rows)
        end = blocks_done + tl.cumsum(count, 0)
        fields = i, q_start, q_end - q_start, k_start, clamp(k_end, k_start, k_rows) - k_start, end - count
        for start in range(blocks_done + mine, tl.max(end), step):
            block = start + tl.arange(0, BLOCKS)
            owner = tl.sum((end[None, :] <= block[:, None]).to(tl.int32), 1)
            for field in tl.static_range(6):
                values = tl.gather(fields[field], tl.minimum(owner, SEQUENCES - 1), 0)
                tl.store(plan + block * _PLAN_FIELDS + field, values, owner < SEQUENCES)
        rows_done, blocks_done = tl.max(q_end), tl.max(end)
    for start in range(blocks_done + mine, blocks, step):
        spare = start + tl.arange(0, BLOCKS)  # each is the first and only block of a sequence with no rows
        for field in tl.static_range(6):
            tl.store(plan + spare * _PLAN_FIELDS + field, spare if field == 5 else 0, spare < blocks)


@triton.jit
def _longest_first(
    index: tl.tensor, blocks: tl.tensor, columns: tl.tensor, cached: tl.tensor, keys: tl.tensor
) -> tuple:
    """(column, block) of the index-th tile: a group of columns at a time, last block first, as it sees most keys.

    A group has `cached` keys, or up to thrice that where columns are so long that their queries hardly count. The last
    group is larger. A small one would leave its longest tiles running alone.
    """
    column, block = index, index * 0
    if blocks > 1:  # a short sequence is over in less time than these divisions take
        thirds = 3 * cached // tl.maximum(keys, 1)
        together = clamp(tl.maximum(thirds // 3, tl.minimum(thirds, 4)), 1, columns)
        last = tl.maximum(columns - tl.maximum(together, _LAST_TILES // blocks), 0) // together * together
        first = tl.minimum(index // (together * blocks) * together, last)
        index -= first * blocks
        width = tl.where(first == last, columns - last, together)
        column, block = first + index % width, blocks - 1 - index // width
    return column, block


@triton.jit
def find_tile(
    index: tl.tensor, extent: Extent, plan: tl.tensor, kv_lens: tl.tensor, rows: tl.tensor, PACK: tl.constexpr
) -> Tile:
    if plan is None:
        blocks = tl.cdiv(extent.q_rows * PACK, rows)
        columns = extent.sequences * extent.packs
        column, block = _longest_first(index, blocks, columns, extent.cached_keys, extent.k_rows)
        sequence, keys = column // extent.packs, extent.k_rows
        if kv_lens is not None:
            keys = clamp(tl.load(kv_lens + sequence), 0, keys)
        return Tile(sequence, index * 0, extent.q_rows, index * 0, keys, column % extent.packs, block)
    else:
        row = plan + index // extent.packs * _PLAN_FIELDS
        queries, keys = tl.load(row + 2), tl.load(row + 4)
        index -= tl.load(row + 5) * extent.packs
        blocks = tl.maximum(tl.cdiv(queries * PACK, rows), 1)
        pack, block = _longest_first(index, blocks, extent.packs, extent.cached_keys, keys)
        return Tile(tl.load(row), tl.load(row + 1), queries, tl.load(row + 3), keys, pack, block)


@triton.jit
def find_keys(index: tl.tensor, extent: Extent, plan: tl.tensor, ROWS: tl.constexpr) -> Tile:
    """A tile from `cut_keys`. The first block goes first, as most queries see it."""
    tile = find_tile(index, extent, plan, None, ROWS, 1)
    block = tl.maximum(tl.cdiv(tile.queries, ROWS), 1) - 1 - tile.block
    return Tile(tile.sequence, tile.q_start, tile.queries, tile.k_start, tile.keys, tile.pack, block)


@triton.jit
def exchanged(tile: Tile) -> Tile:
    """With queries and keys back in their places."""
    return Tile(tile.sequence, tile.k_start, tile.keys, tile.q_start, tile.queries, tile.pack, tile.block)


@triton.jit
def query_span(tile: Tile, ROWS: tl.constexpr, PACK: tl.constexpr) -> tuple:
    """The tile's first and last query."""
    return tile.block * ROWS // PACK, tl.minimum((tile.block * ROWS + ROWS - 1) // PACK, tile.queries - 1)
