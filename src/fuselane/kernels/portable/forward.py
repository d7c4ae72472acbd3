"""Attention forward in plain Triton: one loop for dense, ragged and paged inputs, prefill and decode."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fuselane.kernels.parts.fp8 import is_fp8, widen
from fuselane.kernels.parts.options import Options, Pairs, conclude, drop, options_of, score, softmax_scale, tile_scales
from fuselane.kernels.parts.softmax import NO_PEAK, absorb, log_sum_exp, normalizer
from fuselane.kernels.parts.splits import (
    MOST_SEQUENCES,
    finish_segment,
    segment_scratch,
    splittable,
    start_walk,
    take_segment,
)
from fuselane.kernels.parts.tensors import (
    Strided,
    elements,
    load_queries,
    locate,
    offset,
    padded,
    read_block,
    read_rows,
    store_result,
    strided,
)
from fuselane.kernels.parts.tiles import Extent, Tile, clamp, cut, find_tile, query_span
from fuselane.kernels.parts.visibility import hide, key_blocks, reach, window_of
from fuselane.kernels.portable.settings import launch_fitted, settings_for
from fuselane.kernels.problems import Attention
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, dot, gpu_of


@dataclass(frozen=True)
class Shape:
    """What the kernel is compiled for. The head sizes are padded."""

    group: int
    dim: int
    value_dim: int
    page: int | None
    rows: int


class Sources(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    paging: tl.tuple  # the page table, its stride, and the number of pages
    bounds: tl.tuple  # left and right
    options: Options


def forward(problem: Attention) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, v, table, group = problem.q, problem.k, problem.v, problem.page_table, problem.group
    settings = settings_for("decode" if problem.decoding else "forward", problem)
    shape = Shape(group, padded(q.shape[3]), padded(v.shape[3]), problem.page, settings.rows)
    tiles, plan, extent = cut(problem, settings.rows, group)
    results = problem.new_results()
    programs = 2 * gpu_of(q.device).processors if splittable(problem) else tiles
    scratch = segment_scratch(problem, programs, shape.value_dim) if splittable(problem) else None
    launch_fitted(
        _forward,
        programs,
        q.device,
        settings,
        *(strided(q), strided(k), strided(v), options_of(problem)),
        *(results, plan, table, problem.kv_lens, scratch, *extent),
        *(k.shape[0], 0 if table is None else table.stride(0), problem.left, reach(problem.right), shape),
    )
    return results


@triton.jit
def _load_block(
    sources: Sources, tile: Tile, batch: tl.tensor, first_key: tl.tensor, SHAPE: tl.constexpr, KEYS: tl.constexpr
) -> tuple:
    k, v, paging = sources.k, sources.v, sources.paging
    count = tile.keys - first_key
    if SHAPE.page is None:
        row = tile.k_start + first_key
        keys = read_block(k, offset(k, batch, row, tile.pack), count, KEYS, SHAPE.dim)
        values = read_block(v, offset(v, batch, row, tile.pack), count, KEYS, SHAPE.value_dim)
    else:
        key, present = first_key + tl.arange(0, KEYS), tl.arange(0, KEYS) < count
        page = tl.load(paging[0] + tile.sequence.to(tl.int64) * paging[1] + key // SHAPE.page, present, 0)
        page, row = clamp(page, 0, paging[2] - 1), key % SHAPE.page
        keys = read_rows(k, offset(k, page, row, tile.pack), present, tl.arange(0, SHAPE.dim))
        values = read_rows(v, offset(v, page, row, tile.pack), present, tl.arange(0, SHAPE.value_dim))
    return keys, values


@triton.jit
def _step(
    state: tl.tuple,
    q: tl.tensor,
    sources: Sources,
    where: tl.tuple,
    first_key: tl.tensor,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    edge: tl.tensor,
) -> tuple:
    """Fold a block of keys into the state. A block at an `edge` of what the tile sees is masked."""
    out, peak, total = state
    tile, batch, window, head, query, options = where
    k, v = _load_block(sources, tile, batch, first_key, SHAPE, KEYS)
    pairs = Pairs(tile, head, query[:, None], first_key + tl.arange(0, KEYS)[None, :])
    scores, _ = score(dot(q, widen(k, q.dtype).T), options, pairs, q.dtype)
    if edge:
        scores = hide(scores, window, query, first_key, tl.arange(0, KEYS), sources.bounds[0] is not None)
    weights, decay, peak, total = absorb(scores, peak, total, softmax_scale(options))
    v = widen(v, tl.float16 if is_fp8(q.dtype) else q.dtype)  # for an FP8 product Triton would transpose byte by byte
    return dot(drop(weights, options, pairs).to(v.dtype), v, out * decay[:, None]), peak, total


@triton.jit
def _attend(
    sources: Sources, tile: Tile, batch: tl.tensor, segment: tl.tuple, SHAPE: tl.constexpr, KEYS: tl.constexpr
) -> tuple:
    """The tile's output and log-sum-exp, over all its keys or one segment of them."""
    row, column = tile.block * SHAPE.rows + tl.arange(0, SHAPE.rows), tl.arange(0, SHAPE.value_dim)
    q = load_queries(sources.q, tile, batch, row, tl.arange(0, SHAPE.dim), SHAPE.group)
    # FP8 tensor cores sum 32 terms at a time, and gain nothing for a few rows.
    if is_fp8(q.dtype) and (q.dtype.is_int() or min(SHAPE.dim, SHAPE.rows) < 32):
        q = widen(q, tl.float16)
    options = Options(*tile_scales(sources.options, tile.pack * SHAPE.group), *sources.options[2:])
    window = window_of(tile.queries, tile.keys, sources.bounds[0], sources.bounds[1])
    head = tile.pack * SHAPE.group + row % SHAPE.group
    where = tile, batch, window, tile.pack if SHAPE.group == 1 else head[:, None], row // SHAPE.group, options
    total = tl.zeros(row.shape, tl.float32)
    state = tl.zeros([row.shape[0], column.shape[0]], tl.float32), total + NO_PEAK, total
    if segment is None:
        first_query, last_query = query_span(tile, SHAPE.rows, SHAPE.group)
        start, clear_start, clear_end, end = key_blocks(window, first_query, last_query, KEYS)
    else:  # bound by memory, so every block may as well be masked
        start, end = segment.first_block, segment.first_block + segment.blocks
        clear_start, clear_end = start, start
    for block in range(start, end):  # one loop, as a second would fill the pipeline again
        state = _step(state, q, sources, where, block * KEYS, SHAPE, KEYS, (block < clear_start) | (block >= clear_end))
    out, lse = state[0] * normalizer(state[2])[:, None], log_sum_exp(state[1], state[2], softmax_scale(options))
    return conclude(out, lse, options, head, True if segment is None else segment.index == 0)


@triton.jit(do_not_specialize=[*Extent._fields, "pages", "table_stride", "left", "right"])
def _forward(
    q: Strided,
    k: Strided,
    v: Strided,
    given: Options,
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
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    admit_next_kernel()
    await_inputs()
    extent = Extent(sequences, q_rows, k_rows, packs, cached_keys)
    sources = Sources(q, k, v, (page_table, table_stride, pages), (left, right), given)
    row, column, dim = tl.arange(0, SHAPE.rows), tl.arange(0, SHAPE.value_dim), elements(v, v.width)
    if scratch is None:
        tile = find_tile(tl.program_id(0), extent, plan, kv_lens, SHAPE.rows, SHAPE.group)
        if tile.queries > 0:
            batch = tile.sequence if plan is None else tile.sequence * 0
            result = _attend(sources, tile, batch, None, SHAPE, KEYS)
            place = locate(extent, tile, batch, tile.block * SHAPE.rows + row, SHAPE.group)
            store_result(result, results, place, column, dim)
    else:
        walk = start_walk(tl.arange(0, MOST_SEQUENCES), extent, kv_lens, (left, right), KEYS, 1)
        while tl.condition(walk.at < walk.stop, disable_licm=True):  # hoisted addresses would spill
            tile, segment, walk = take_segment(walk, extent, kv_lens, (left, right), KEYS)
            result = _attend(sources, tile, tile.sequence, segment, SHAPE, KEYS)
            merged_row = tl.arange(0, max(256 // SHAPE.value_dim, 1))[:, None]
            indices = row, column, (merged_row, tl.arange(0, 8)[None, :], column[None, :])
            finish_segment(result, results, scratch, (extent, tile, segment), indices, dim, SHAPE.group)
