"""Attention forward in plain Triton: one loop for dense, ragged and paged inputs, prefill and decode."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fuselane.kernels.parts.softmax import LOG2_E, NO_PEAK, absorb, log_sum_exp, normalizer
from fuselane.kernels.parts.splits import (
    MOST_SEQUENCES,
    finish_segment,
    segment_scratch,
    splittable,
    start_walk,
    take_segment,
)
from fuselane.kernels.parts.tensors import Strided, load_queries, point, store_result
from fuselane.kernels.parts.tiles import Extent, Tile, clamp, cut, find_tile, query_span
from fuselane.kernels.parts.visibility import UNBOUNDED, hide, key_blocks, window_of
from fuselane.kernels.problems import Attention
from fuselane.kernels.toolchain import Gpu, admit_next_kernel, await_inputs, dot, gpu_of, launch


class Settings(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Shape:
    """What the kernel is compiled for."""

    group: int
    dim: int
    padded_dim: int
    page: int | None
    rows: int
    keys: int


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
    programs = 2 * gpu.processors if splittable(problem) else tiles
    scratch = segment_scratch(problem, programs, padded_dim) if splittable(problem) else None
    launch(
        _forward,
        programs,
        q.device,
        *(Strided(x, *x.stride()) for x in (q, k, v)),
        *((out, lse), plan, table, problem.kv_lens, scratch),
        *extent,
        *(k.shape[0], 0 if table is None else table.stride(0)),
        *(problem.left, UNBOUNDED if problem.right is None else problem.right, problem.scale * LOG2_E),
        Shape(group, q.shape[3], padded_dim, None if table is None else k.shape[1], settings.rows, settings.keys),
        num_warps=settings.warps,
        num_stages=settings.stages,
    )
    return out, lse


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
    batch: tl.tensor,
    paging: tl.tuple,
    first_key: tl.tensor,
    SHAPE: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple:
    """Keys and values [keys, padded dim]. Rows past the sequence read as zero, since 0 * NaN is NaN."""
    key, column = first_key + tl.arange(0, SHAPE.keys), tl.arange(0, SHAPE.padded_dim)
    present = key < tile.keys if EDGE else tl.full(key.shape, True, tl.int1)
    if SHAPE.page is None:
        row = tile.k_start + key
    else:
        page = tl.load(paging[0] + tile.sequence.to(tl.int64) * paging[1] + key // SHAPE.page, present, 0)
        batch, row = clamp(page, 0, paging[2] - 1), key % SHAPE.page
    mask = present[:, None] & (column < SHAPE.dim)[None, :]
    keys = tl.load(point(k, batch, row, tile.pack, column), mask, 0)
    return keys, tl.load(point(v, batch, row, tile.pack, column), mask, 0)


@triton.jit
def _attend(
    sources: tl.tuple,
    tile: Tile,
    batch: tl.tensor,
    paging: tl.tuple,
    bounds: tl.tuple,
    scale: tl.tensor,
    segment: tl.tuple,
    SHAPE: tl.constexpr,
) -> tuple:
    """The tile's output and log-sum-exp, over all its keys or one segment of them."""
    q, k, v = sources
    row, column = tile.block * SHAPE.rows + tl.arange(0, SHAPE.rows), tl.arange(0, SHAPE.padded_dim)
    queries = load_queries(q, tile, batch, row, column, SHAPE.group, SHAPE.dim)
    window = window_of(tile.queries, tile.keys, bounds[0], bounds[1])
    total = tl.zeros(row.shape, tl.float32)
    state = tl.zeros(queries.shape, tl.float32), total + NO_PEAK, total
    if segment is None:
        first_query, last_query = query_span(tile, SHAPE.rows, SHAPE.group)
        start, clear_start, clear_end, end = key_blocks(window, first_query, last_query, SHAPE.keys)
        for block in range(clear_start, clear_end):
            keys, values = _load_block(k, v, tile, batch, paging, block * SHAPE.keys, SHAPE, False)
            state = _step(state, queries, keys, values, scale, None, False)
    else:  # bound by memory, so every block goes through the masked loop
        start, end = segment.first_block, segment.first_block + segment.blocks
        clear_start, clear_end = start, start
    for turn in range(start, end - (clear_end - clear_start)):
        first_key = tl.where(turn < clear_start, turn, turn + clear_end - clear_start) * SHAPE.keys
        keys, values = _load_block(k, v, tile, batch, paging, first_key, SHAPE, True)
        state = _step(
            state, queries, keys, values, scale, (window, row // SHAPE.group, first_key), bounds[0] is not None
        )
    return state[0] * normalizer(state[2])[:, None], log_sum_exp(state[1], state[2])


@triton.jit(do_not_specialize=[*Extent._fields, "pages", "table_stride", "left", "right"])
def _forward(
    q: Strided,
    k: Strided,
    v: Strided,
    results: tl.tuple,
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
    SHAPE: tl.constexpr,
) -> None:
    admit_next_kernel()
    await_inputs()
    extent = Extent(sequences, q_rows, k_rows, packs, cached_keys)
    row, column = tl.arange(0, SHAPE.rows), tl.arange(0, SHAPE.padded_dim)
    if scratch is None:
        tile = find_tile(tl.program_id(0), extent, plan, kv_lens, SHAPE.rows, SHAPE.group)
        if tile.queries > 0:
            batch = tile.sequence if plan is None else tile.sequence * 0
            result = _attend(
                (q, k, v), tile, batch, (page_table, table_stride, pages), (left, right), scale, None, SHAPE
            )
            store_result(
                result, results, extent, tile, batch, tile.block * SHAPE.rows + row, column, SHAPE.group, SHAPE.dim
            )
    else:
        walk = start_walk(tl.arange(0, MOST_SEQUENCES), extent, kv_lens, (left, right), SHAPE.keys, 1)
        while tl.condition(walk.at < walk.stop, disable_licm=True):  # hoisted addresses would spill
            tile, segment, walk = take_segment(walk, extent, kv_lens, (left, right), SHAPE.keys)
            result = _attend(
                (q, k, v), tile, tile.sequence, (page_table, table_stride, pages), (left, right), scale, segment, SHAPE
            )
            indices = row, column, tl.arange(0, 256), tl.arange(0, 8)
            finish_segment(result, results, scratch, (extent, tile, segment), indices, SHAPE.group, SHAPE.dim)
