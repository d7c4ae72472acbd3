"""Attention on Hopper for a few queries a sequence, which takes as long as the cache takes to read.

Given a `Rotation`, the kernel also turns the new token and caches it. No copy then depends on the kernel before this
one, so the first keys are in hand by the time the queries exist.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fuselane.kernels.hopper.blocks import open_stream, send_blocks
from fuselane.kernels.hopper.narrow import KEYS, WARPS, absorb_warps, attend_by_warp, parts_layout
from fuselane.kernels.hopper.rows import Rows, describe_rows
from fuselane.kernels.parts.options import Options, conclude, options_of, softmax_scale, tile_scales
from fuselane.kernels.parts.rotary import caches, head_norms, put, turned
from fuselane.kernels.parts.softmax import NO_PEAK, log_sum_exp, normalizer
from fuselane.kernels.parts.splits import (
    MOST_SEQUENCES,
    Walk,
    finish_segment,
    segment_scratch,
    splittable,
    start_walk,
    take_segment,
)
from fuselane.kernels.parts.tensors import Strided, load_queries, offset, padded, prefetch_rows, strided
from fuselane.kernels.parts.tiles import Extent, Tile, clamp, cut
from fuselane.kernels.parts.visibility import Window, reach, window_of
from fuselane.kernels.problems import Attention, Rotation
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch, prefetch

_ANTICIPATED = gl.constexpr(2)  # blocks
_MERGE = gl.constexpr(1)  # a merge takes about as long as this many blocks
# This is over half a processor's shared memory. So no processor gets two programs, however the kernel before this one
# was placed, and the kernels after it find one place on each.
_RING_BYTES = 128 << 10


@dataclass(frozen=True)
class Shape:
    """What the kernel is compiled for."""

    group: int
    rows: int  # a KV head's queries, padded
    dim: int
    value_dim: int
    padded_dim: int
    page: int | None


def refusals(problem: Attention) -> list[str]:
    if problem.widest > 128 or not splittable(problem):
        return [f"it decodes up to {MOST_SEQUENCES.value} sequences with heads up to 128, and not deterministically"]
    return []


def forward(problem: Attention, rotation: Rotation | None = None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """With a `rotation` this is `ops.layers.attend`, for one query a sequence, and no option but a window."""
    q, k, v, table = problem.q, problem.k, problem.v, problem.page_table
    rows, padded_dim = padded(q.shape[1] * problem.group, 1), padded(problem.widest, 64)
    programs, box_keys = gpu_of(q.device).processors, min(problem.page or KEYS.value, KEYS.value)
    results = problem.new_results()
    launch(
        _decode,
        programs,
        q.device,
        *(strided(q), strided(k), strided(v), *describe_rows(k, box_keys, 1), *describe_rows(v, box_keys, 1)),
        *(results, table, problem.kv_lens, segment_scratch(problem, programs, padded_dim)),
        (None,) if rotation is None else (rotation.turns, rotation.slots, *caches(rotation), *head_norms(rotation)),
        *cut(problem, 64, problem.group).extent,
        *(k.shape[0], 0 if table is None else table.stride(0)),
        *(problem.left, reach(problem.right), options_of(problem)),
        Shape(problem.group, rows, q.shape[3], v.shape[3], padded_dim, problem.page),
        _RING_BYTES // (KEYS.value * max(padded_dim * k.itemsize, 128)),
        num_warps=WARPS.value,
        maxnreg=80 if rotation and rows <= 8 else 168,  # 80 leaves half the registers to the kernels around it
    )
    return results


@gluon.jit
def _start(extent: Extent, kv_lens: gl.tensor, bounds: gl.tuple, GUESS: gl.constexpr = False) -> Walk:
    in_every_warp: gl.constexpr = gl.BlockedLayout([MOST_SEQUENCES // 32], [32], [gl.num_warps()], [0])
    return start_walk(gl.arange(0, MOST_SEQUENCES, in_every_warp), extent, kv_lens, bounds, KEYS, _MERGE, GUESS)


@gluon.jit
def _anticipate(
    caches: gl.tuple, paging: gl.tuple, extent: Extent, kv_lens: gl.tensor, bounds: gl.tuple, SHAPE: gl.constexpr
) -> None:
    """Bring the first blocks into L2 while the kernel before this one ends.

    That kernel may yet write the lengths and the table. So they are only a guess, and must not stay in L1.
    """
    walk = _start(extent, kv_lens, bounds, GUESS=True)
    if walk.at < walk.stop:
        tile, segment, walk = take_segment(walk, extent, kv_lens, bounds, KEYS, GUESS=True)
        blocks = gl.where(tile.keys > 0, gl.minimum(segment.blocks, _ANTICIPATED), 0)
        for block in range(segment.first_block, segment.first_block + blocks):
            key = gl.minimum(block * KEYS + gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [1], [0])), tile.keys - 1)
            if SHAPE.page is None:
                page = tile.sequence
            else:
                entry = paging[0] + tile.sequence.to(gl.int64) * paging[1] + key // SHAPE.page
                page, key = clamp(gl.load(entry, cache_modifier=".cg"), 0, paging[2] - 1), key % SHAPE.page
            prefetch_rows(caches[0], offset(caches[0], page, key, tile.pack), SHAPE.dim)
            prefetch_rows(caches[1], offset(caches[1], page, key, tile.pack), SHAPE.value_dim)


@gluon.jit
def _produce(
    q: Strided,
    streams: gl.tuple,
    sources: gl.tuple,
    paging: gl.tuple,
    extent: Extent,
    kv_lens: gl.tensor,
    bounds: gl.tuple,
    SHAPE: gl.constexpr,
    NEW: gl.constexpr,
) -> None:
    if not NEW:
        await_inputs()
    walk, turn = _start(extent, kv_lens, bounds), 0
    while walk.at < walk.stop:
        tile, segment, walk = take_segment(walk, extent, kv_lens, bounds, KEYS)
        cached = Tile(tile.sequence, tile.q_start, tile.queries, tile.k_start, tile.keys - NEW, tile.pack, tile.block)
        if not NEW:  # short sequences leave the consumers no time to wait for their queries
            lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
            head, column = tile.pack * SHAPE.group + lane // 8 % SHAPE.group, lane % 8 * SHAPE.dim // 8
            prefetch(q.base + offset(q, tile.sequence, tile.q_start, head) + column * q.column, NEAR=True)
        if tile.keys > 0:
            send_blocks(streams, turn, sources, paging, cached, tile.pack, segment, 1, SHAPE.page, ONCE=True)
            turn += segment.blocks


@gluon.jit
def _take_new_token(
    q: Strided, new: gl.tuple, where: gl.tuple, indices: gl.tuple, scale: gl.tensor, SHAPE: gl.constexpr
) -> tuple:
    """The turned queries, and their softmax over the new key. Just a tile's first segment sees and caches that key."""
    turns, slots, k_pages, v_pages, q_gains, k_gains, eps = new
    extent, tile, segment = where
    row, column = indices[0][:, None], indices[1][None, :]
    dtype: gl.constexpr = q.base.dtype.element_ty
    DIM: gl.constexpr = SHAPE.dim
    # Memory is about to be busy with weights, and a miss in L2 would then wait for microseconds.
    slot = gl.load(slots + tile.sequence).to(gl.int64)
    turns += tile.sequence * DIM
    prefetch(turns + column % DIM)
    if q_gains is not None:
        prefetch(q_gains + column % DIM)
        prefetch(k_gains + column % DIM)
    await_inputs()

    heads = q.base + tile.sequence * extent.packs * (SHAPE.group + 2) * DIM
    key = heads + (extent.packs * SHAPE.group + tile.pack) * DIM
    value = gl.load(key + extent.packs * DIM + column, column < DIM, 0)
    queries = turned(heads + (tile.pack * SHAPE.group + row) * DIM, row < SHAPE.group, column, turns, q_gains, eps, DIM)
    queries, key = queries.to(dtype), turned(key, True, column, turns, k_gains, eps, DIM)
    mine = segment.index == 0
    in_cache = (slot * extent.packs + tile.pack) * DIM + column
    kept = mine & (slot >= 0) & (column < DIM)
    key, value = put(k_pages, in_cache, key, kept), put(v_pages, in_cache, value, kept)

    peak = gl.where(mine, gl.sum(queries.to(gl.float32) * key, 1) * scale, NO_PEAK)[:, None]
    return queries, (gl.where(mine & (row >= 0), value, 0), peak, gl.where(mine, row * 0 + 1.0, 0))


@gluon.jit
def _consume(
    streams: gl.tuple,
    q: Strided,
    new: gl.tuple,
    results: gl.tuple,
    scratch: gl.tuple,
    given: Options,
    extent: Extent,
    kv_lens: gl.tensor,
    bounds: gl.tuple,
    SHAPE: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = SHAPE.rows
    DIM: gl.constexpr = SHAPE.padded_dim
    flat: gl.constexpr = gl.SliceLayout(1, parts_layout(DIM))
    if new[0] is None:
        await_inputs()
    walk, turn = _start(extent, kv_lens, bounds), 0
    while tl.condition(walk.at < walk.stop, disable_licm=True):  # hoisted addresses would spill
        tile, segment, walk = take_segment(walk, extent, kv_lens, bounds, KEYS)
        scales = tile_scales(given, tile.pack * SHAPE.group)
        options = Options(scales[0], scales[1], *given[2:])
        scale = softmax_scale(options)
        row, column = gl.arange(0, ROWS, gl.SliceLayout(1, flat)), gl.arange(0, DIM, gl.SliceLayout(0, flat))
        zero = gl.zeros([ROWS, 1], gl.float32, flat)
        state = gl.zeros([ROWS, DIM], gl.float32, flat), zero + NO_PEAK, zero
        if tile.keys > 0:  # a padded batch ends in a run of empty tiles, which may all fall to one program
            window = window_of(tile.queries, tile.keys, bounds[0], bounds[1])
            if new[0] is None:
                queries = load_queries(q, tile, tile.sequence, row, column, SHAPE.group)
            else:
                queries, state = _take_new_token(q, new, (extent, tile, segment), (row, column), scale, SHAPE)
                window = Window(window.behind, window.ahead, window.keys - 1)
            warps = attend_by_warp(queries, streams, turn, (tile, window, segment, bounds[0]), options, SHAPE.group)
            turn += segment.blocks
            state = absorb_warps(state, warps, streams[0], turn - 1)
        else:
            await_inputs()
        out, peak, total = state
        lse = gl.max(log_sum_exp(peak, total, scale), 1)
        head = tile.pack * SHAPE.group + row % SHAPE.group
        result = conclude(out * normalizer(total), lse, options, head, segment.index == 0)
        indices = row, column, _merge_indices(min(ROWS, WARPS), DIM)
        finish_segment(result, results, scratch, (extent, tile, segment), indices, SHAPE.value_dim, SHAPE.group)
    await_inputs()  # even with no work: the next kernel waits for this one alone


@gluon.jit
def _merge_indices(ROWS: gl.constexpr, DIM: gl.constexpr) -> tuple:
    """No two threads load the same part of a row, and each has all its loads in flight at once."""
    PARTS: gl.constexpr = min(8192 // (ROWS * DIM), 16)
    ACROSS: gl.constexpr = WARPS // ROWS
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, max(DIM // 32 // ACROSS, 1)], [1, 1, 32], [ROWS, 1, ACROSS], [2, 1, 0]
    )
    row = gl.arange(0, ROWS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None]
    part = gl.arange(0, PARTS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    return row, part, gl.arange(0, DIM, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :]


@gluon.jit(do_not_specialize=[*Extent._fields, "k_step", "v_step", "pages", "table_stride", "left", "right"])
def _decode(
    q: Strided,
    k_cache: Strided,
    v_cache: Strided,
    k: gl.tensor,
    k_step: gl.tensor,
    v: gl.tensor,
    v_step: gl.tensor,
    results: gl.tuple,
    page_table: gl.tensor,
    kv_lens: gl.tensor,
    scratch: gl.tuple,
    new: gl.tuple,
    sequences: gl.tensor,
    q_rows: gl.tensor,
    k_rows: gl.tensor,
    packs: gl.tensor,
    cached_keys: gl.tensor,
    pages: gl.tensor,
    table_stride: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    given: Options,
    SHAPE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    options = given
    WIDTH: gl.constexpr = SHAPE.dim * q.base.dtype.element_ty.primitive_bitwidth // 8
    q = Strided(q.base, q.batch, q.row, q.head, q.column, WIDTH)  # a constant leaves less to do
    admit_next_kernel()
    DIM: gl.constexpr = SHAPE.padded_dim
    # Two stages of keys hold the producer back. With more blocks in flight, memory serves them more slowly.
    streams = open_stream(k.dtype, 2, KEYS, DIM, 1), open_stream(k.dtype, STAGES - 2, KEYS, DIM, 1)
    extent, sources = Extent(sequences, q_rows, k_rows, packs, cached_keys), (Rows(k, k_step), Rows(v, v_step))
    paging = page_table, table_stride, pages
    bounds = left, right
    NEW: gl.constexpr = int(new[0] is not None)  # the producer then starts early itself, and needs no help
    gl.warp_specialize(
        [
            (_consume, (streams, q, new, results, scratch, options, extent, kv_lens, bounds, SHAPE)),
            (_produce, (q, streams, sources, paging, extent, kv_lens, bounds, SHAPE, NEW)),
            (_anticipate, ((k_cache, v_cache), paging, extent, kv_lens, bounds, SHAPE)),
        ][: 3 - NEW],
        [1] if NEW else [1, 1],
        [32] if NEW else [56, 56],
    )
