"""Attention forward in plain Triton: one loop for dense, ragged and paged inputs, prefill and decode."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fuselane.kernels.counters import counters
from fuselane.kernels.parts.arrival import is_last
from fuselane.kernels.parts.softmax import LOG2_E, NO_PEAK, absorb, log_sum_exp, normalizer
from fuselane.kernels.parts.tiles import Extent, Tile, clamp, cut, find_tile, query_span
from fuselane.kernels.parts.visibility import UNBOUNDED, Window, hide, key_blocks, window_of
from fuselane.kernels.portable.splits import MOST_SEQUENCES, Split, find_split, merge
from fuselane.kernels.problems import Attention
from fuselane.kernels.toolchain import Gpu, admit_next_kernel, await_inputs, dot, gpu_of, launch


class Strided(NamedTuple):
    """A tensor [batch or page, row, head, dim]."""

    base: tl.tensor
    batch: tl.tensor
    row: tl.tensor
    head: tl.tensor
    dim: tl.tensor


class Settings(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def refusals(problem: Attention) -> list[str]:
    q, reasons = problem.q, []
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        reasons.append(f"it takes float16, bfloat16 or float32, not {q.dtype}")
    if q.shape[3] > 256:
        reasons.append(f"it takes head sizes up to 256, not {q.shape[3]}")
    return reasons + problem.kernel_limits()


def _settings(gpu: Gpu, row_bytes: int, decoding: bool, wide: bool) -> Settings:
    """Tiles for the size of a padded head, shrunk until they fit the GPU's shared memory."""
    if wide:  # fp32 runs on the CUDA cores, out of registers
        tiles = Settings(16, 32 if row_bytes <= 512 else 16, 4, 2)
    elif decoding:
        tiles = Settings(16, 64 if row_bytes <= 256 else 32, 4, 3)
    else:
        tiles = Settings(128, 64, 8, 3) if row_bytes <= 256 else Settings(64, 32, 8, 3)
    while (tiles.rows + 2 * tiles.stages * tiles.keys) * row_bytes > gpu.shared_bytes:
        tiles = tiles._replace(stages=2) if tiles.stages > 2 else tiles._replace(keys=tiles.keys // 2)
    return tiles


def forward(problem: Attention) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, v, table, group = problem.q, problem.k, problem.v, problem.page_table, problem.group
    gpu = gpu_of(q.device)
    padded_dim = max(triton.next_power_of_2(q.shape[3]), 16)
    settings = _settings(gpu, padded_dim * q.element_size(), problem.decoding, q.dtype == torch.float32)
    tiles, plan, extent = cut(problem, settings.rows, group)
    out, lse = problem.new_results()

    scratch = None
    if problem.decoding and problem.sequences <= MOST_SEQUENCES.value and not problem.deterministic:
        tiles += -(-SPARE * gpu.processors // k.shape[2]) * k.shape[2]
        rows = tiles * q.shape[1] * group
        partials = q.new_empty(rows, padded_dim, dtype=torch.float32)
        scratch = partials, partials.new_empty(rows), counters(problem.sequences * k.shape[2], q.device)

    launch(
        _forward,
        tiles,
        q.device,
        *(Strided(x, *x.stride()) for x in (q, k, v, out)),
        *(lse, plan, table, problem.kv_lens, scratch),
        *extent,
        *(k.shape[0], 0 if table is None else table.stride(0)),
        *(problem.left, UNBOUNDED if problem.right is None else problem.right, problem.scale * LOG2_E),
        *(group, q.shape[3], padded_dim, None if table is None else k.shape[1], settings.rows, settings.keys),
        num_warps=settings.warps,
        num_stages=settings.stages,
    )
    return out, lse


SPARE = 2


@triton.jit
def _point(x: Strided, batch: tl.tensor, row: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers [rows, columns]. Indices are widened first, since any product may pass 2^31."""
    offset = batch.to(tl.int64) * x.batch + row.to(tl.int64) * x.row + head.to(tl.int64) * x.head
    return x.base + offset[:, None] + column[None, :].to(tl.int64) * x.dim


@triton.jit
def _step(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, scale: tl.tensor, edge: tl.tuple, SLIDES: tl.constexpr
) -> tuple:
    """Fold a block of keys into the state. A block at an `edge` of what the tile sees is masked."""
    out, peak, total = state
    scores = dot(q, k.T)
    if edge is not None:
        scores = hide(scores, edge[0], edge[1], edge[2], tl.arange(0, k.shape[0]), SLIDES)
    weights, decay, peak, total = absorb(scores, peak, total, scale)
    return dot(weights.to(v.dtype), v, out * decay[:, None]), peak, total


@triton.jit
def _load_block(
    k: Strided,
    v: Strided,
    tile: Tile,
    place: tl.tuple,
    key: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple:
    """Keys and values [keys, padded dim]. Rows past the sequence read as zero: they may hold NaN, and 0 * NaN is NaN."""
    batch, table_row, pages = place
    present = key < tile.keys if EDGE else tl.full(key.shape, True, tl.int1)
    if PAGE is None:
        row = tile.k_start + key
    else:
        batch, row = clamp(tl.load(table_row + key // PAGE, present, 0), 0, pages - 1), key % PAGE
    mask = present[:, None] & (column < DIM)[None, :]
    keys = tl.load(_point(k, batch, row, tile.pack, column), mask, 0)
    return keys, tl.load(_point(v, batch, row, tile.pack, column), mask, 0)


@triton.jit
def _store(
    out: Strided, lse: tl.tensor, extent: Extent, at: tl.tuple, result: tl.tuple, GROUP: tl.constexpr, DIM: tl.constexpr
) -> None:
    batch, token, head, real = at
    column = tl.arange(0, result[0].shape[1])
    tl.store(_point(out, batch, token, head, column), result[0], real[:, None] & (column < DIM)[None, :])
    if lse is not None:
        tl.store(lse + (batch.to(tl.int64) * extent.packs * GROUP + head) * extent.q_rows + token, result[1], real)


@triton.jit
def _finish_split(
    out: Strided,
    lse: tl.tensor,
    scratch: tl.tuple,
    extent: Extent,
    tile: Tile,
    split: Split,
    result: tl.tuple,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Leave this split's result in scratch [slot, pack, row], and merge all of them if it is the last."""
    partials, lses, arrivals = scratch
    PADDED_DIM: tl.constexpr = result[0].shape[1]
    rows = tile.queries * GROUP
    row = tl.arange(0, result[0].shape[0])
    mine = tl.program_id(0) * rows + row
    tl.store(partials + mine[:, None] * PADDED_DIM + tl.arange(0, PADDED_DIM), result[0], (row < rows)[:, None])
    tl.store(lses + mine, result[1], row < rows)
    if is_last(arrivals + tile.sequence * extent.packs + tile.pack, split.count):
        member = tl.arange(0, triton.next_power_of_2(GROUP))
        for query in range(tile.queries):
            first = (split.first_slot * extent.packs + tile.pack) * rows + query * GROUP
            real = member < GROUP
            merged = merge(partials + first * PADDED_DIM, lses + first, split.count, extent.packs * rows, real, PADDED_DIM)
            _store(out, lse, extent, (tile.sequence, query + member * 0, tile.pack * GROUP + member, real), merged, GROUP, DIM)


@triton.jit(do_not_specialize=[*Extent._fields, "pages", "table_stride", "left", "right"])
def _forward(
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    lse: tl.tensor,
    plan: tl.tensor,
    page_table: tl.tensor,
    kv_lens: tl.tensor,
    scratch: tl.tuple,
    sequences: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    packs: tl.tensor,
    cached_keys: tl.tensor,
    pages: tl.tensor,
    table_stride: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    admit_next_kernel()
    await_inputs()
    extent = Extent(sequences, q_rows, k_rows, packs, cached_keys)
    if scratch is None:
        tile = find_tile(tl.program_id(0), extent, plan, kv_lens, ROWS, GROUP)
    else:
        tile, split = find_split(extent, kv_lens, left, KEYS)
    if tile.queries == 0:
        return

    batch = tile.sequence if plan is None else tile.sequence * 0
    row, column = tile.block * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    query, head = row // GROUP, tile.pack * GROUP + row % GROUP
    real = query < tile.queries
    queries = tl.load(_point(q, batch, tile.q_start + query, head, column), real[:, None] & (column < DIM)[None, :], 0)
    place = batch, batch if PAGE is None else page_table + tile.sequence.to(tl.int64) * table_stride, pages

    window: Window = window_of(tile.queries, tile.keys, left, right)
    first_query, last_query = query_span(tile, ROWS, GROUP)
    start, clear_start, clear_end, end = key_blocks(window, first_query, last_query, KEYS)
    state = tl.zeros([ROWS, PADDED_DIM], tl.float32), tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)
    if scratch is None:
        for block in range(clear_start, clear_end):
            keys, values = _load_block(k, v, tile, place, block * KEYS + tl.arange(0, KEYS), column, DIM, PAGE, False)
            state = _step(state, queries, keys, values, scale, None, False)
    else:  # bound by memory, so every block goes through the one masked loop
        share = tl.cdiv(end - start, split.count)
        start += split.index * share
        clear_start, clear_end, end = start, start, tl.minimum(start + share, end)
    for turn in range(start, end - (clear_end - clear_start)):
        first_key = tl.where(turn < clear_start, turn, turn + clear_end - clear_start) * KEYS
        keys, values = _load_block(k, v, tile, place, first_key + tl.arange(0, KEYS), column, DIM, PAGE, True)
        state = _step(state, queries, keys, values, scale, (window, query, first_key), left is not None)

    result = state[0] * normalizer(state[2])[:, None], log_sum_exp(state[1], state[2])
    if scratch is not None:
        if split.count > 1:
            _finish_split(out, lse, scratch, extent, tile, split, result, GROUP, DIM)
            return
    _store(out, lse, extent, (batch, tile.q_start + query, head, real), result, GROUP, DIM)
