"""The attention loop for a warpgroup's 64 rows.

A step multiplies, takes the softmax and multiplies again, waiting in between. Other warpgroups keep the tensor cores
busy meanwhile, also from one tile to the next. At full speed the GPU is short of power, not of cycles, so the loop
saves instructions: a row's peak is raised only when a score passes it by a margin, which few blocks have.

FP8 has no range for a margin, and its wgmma sums in too few bits for a long row. So each block's product is added to
the sums apart, by an instruction that rescales them too.
"""

from dataclasses import dataclass
from math import log2
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fuselane.kernels.hopper.channel import Stream, receive, release
from fuselane.kernels.hopper.columns import cut_out, holding, pick
from fuselane.kernels.hopper.dialect import any_in_warp, depth, mma_layout, relabel
from fuselane.kernels.hopper.recode import in_product_order
from fuselane.kernels.parts.options import Options, Pairs, conclude, drop, score, softmax_scale
from fuselane.kernels.parts.softmax import NO_PEAK, log_sum_exp, normalizer, weigh
from fuselane.kernels.parts.tiles import Tile, query_span
from fuselane.kernels.parts.visibility import Window, hide, key_blocks, window_of
from fuselane.kernels.problems import FP8_GAINS

_MARGIN = gl.constexpr(6.0)  # in powers of two, so a weight may reach 64
_FP8_GAIN = gl.constexpr(log2(FP8_GAINS[torch.float8_e4m3fn]))
VALUE_STEP = gl.constexpr(32)  # a narrower product takes as long


@dataclass(frozen=True)
class Shape:
    """What the kernel is compiled for. The head sizes are rounded up to 16."""

    dim: int
    value_dim: int
    pack: int
    page: int | None
    consumers: int
    keys: int  # in a block
    holds_queries: bool  # in registers, which spares shared memory half its reads for the scores
    query_stages: int
    key_stages: int
    value_stages: int


class Sight(NamedTuple):
    """A tile of 64 rows, and the keys that they see."""

    tile: Tile
    window: Window
    clear_start: gl.tensor
    clear_end: gl.tensor


@gluon.constexpr_function
def _operand(columns: int, dtype: gl.dtype) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, mma_layout(columns, dtype), depth(dtype) // 8)


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    """[64, 4, n]: what each of a row's four threads holds, so that reducing it takes no shuffle."""
    return x.reshape([64, x.shape[1] // 8, 4, 2]).permute([0, 2, 1, 3]).reshape([64, 4, x.shape[1] // 4])


@gluon.jit
def _scaled(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * relabel(factor, gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def _ceiling(scores: gl.tensor) -> gl.tensor:
    """[64, 4]: each thread's largest score, or 0 if that is more.

    Positive floats order as their bits do, and only integers have a maximum of three operands.
    """
    return gl.maximum(gl.max(_by_thread(scores.to(gl.int32, bitcast=True)), 2), 0).to(gl.float32, bitcast=True)


@gluon.jit
def _raise_peaks(state: gl.tuple, scores: gl.tensor, scale: gl.tensor) -> tuple:
    """Each row decides for itself, so no other affects its bits."""
    sums, peak, totals = state
    if any_in_warp(relabel(_ceiling(scores), totals.type.layout) * scale > (peak + _MARGIN)[:, None]):
        largest = relabel(gl.max(scores, 1), peak.type.layout) * scale
        raised = gl.where(largest > peak + _MARGIN, largest, peak)
        decay = gl.exp2(peak - raised)
        sums, peak, totals = [_scaled(part, decay) for part in sums], raised, _scaled(totals, decay)
    return sums, peak, totals


@gluon.jit
def _start_products(q: gl.tuple, k: Stream, turn: gl.tensor, SHAPE: gl.constexpr, KEYS: gl.constexpr) -> gl.tensor:
    """Of the queries and the first KEYS of a block."""
    dtype: gl.constexpr = k.tiles[0].dtype
    if SHAPE.holds_queries:
        queries = [relabel(part, _operand(KEYS, dtype)) for part in q]
    else:  # adds 0, unknown to ptxas, which would reuse the descriptors of a step that never ran
        queries = cut_out(holding(pick(q[0], q[1] + (turn >> 31)), dtype), 64, SHAPE.dim, depth(dtype))
    keys = cut_out(pick(k.tiles, receive(k.channel, turn)), KEYS, SHAPE.dim, depth(dtype))
    products = gl.zeros([64, KEYS], gl.float32, mma_layout(KEYS, dtype))
    for i in gl.static_range(len(keys)):
        products = warpgroup_mma(queries[i], keys[i].permute((1, 0)), products, use_acc=i > 0, is_async=True)
    return products


@gluon.jit
def _products(q: gl.tuple, k: Stream, turn: gl.tensor, SHAPE: gl.constexpr, KEYS: gl.constexpr) -> gl.tensor:
    products = warpgroup_mma_wait(0, (_start_products(q, k, turn, SHAPE, KEYS),))
    release(k.channel, turn)
    return products


@gluon.jit
def _step(
    state: gl.tuple,
    products: gl.tensor,
    streams: gl.tuple,
    place: gl.tuple,
    sight: Sight,
    options: Options,
    SHAPE: gl.constexpr,
    SLIDES: gl.constexpr,
    q: gl.tuple,
) -> tuple:
    """Fold a block into the state. `place` is its turn and number. With `q`, also get the next one's products."""
    k, v = streams
    turn, block = place
    KEYS: gl.constexpr = products.shape[1]
    dtype: gl.constexpr = v.tiles[0].dtype
    FP8: gl.constexpr = dtype.is_fp8()
    row = gl.arange(0, 64, gl.SliceLayout(1, products.type.layout))
    column = gl.arange(0, KEYS, gl.SliceLayout(0, products.type.layout))
    query, first_key = (sight.tile.block * 64 + row) // SHAPE.pack, block * SHAPE.keys
    head = sight.tile.pack if SHAPE.pack == 1 else sight.tile.pack * SHAPE.pack + row[:, None] % SHAPE.pack
    pairs = Pairs(sight.tile, head, query[:, None], first_key + column[None, :])
    scores, _ = score(products, options, pairs, dtype)
    if block >= sight.clear_end or (SLIDES and block < sight.clear_start):
        scores = hide(scores, sight.window, query, first_key, column, SLIDES)
    stage = receive(v.channel, turn)  # a wait is a branch, which would keep ptxas from mixing the steps below
    scale = softmax_scale(options)
    if FP8:
        earlier, peak, totals = state
        peak = gl.maximum(peak, relabel(gl.max(scores, 1), peak.type.layout) * scale - _FP8_GAIN)
        decay = gl.exp2(state[1] - peak)
        totals = _scaled(totals, decay)
    else:
        earlier, peak, totals = _raise_peaks(state, scores, scale)
    weights = weigh(scores, relabel(peak, gl.SliceLayout(1, scores.type.layout)), scale)
    totals += relabel(gl.sum(_by_thread(weights), 2), totals.type.layout)

    kept, tile = drop(weights, options, pairs), pick(v.tiles, stage)
    if FP8:
        kept, tile = in_product_order(kept), (tile[0].permute((1, 0)),)
    values = cut_out(tile, KEYS, SHAPE.value_dim, VALUE_STEP)
    pending: gl.tuple = ()
    for i in gl.static_range(len(values)):
        left = relabel(kept, _operand(values[i].shape[1], dtype)).to(dtype)
        pending += (warpgroup_mma(left, values[i], earlier[i], use_acc=not FP8, is_async=True),)
    if not FP8:  # which a wait cannot name
        pending += (left,)  # naming the weights keeps their registers intact until the wait
    if len(q) > 0:
        pending += (_start_products(q, k, turn + 1, SHAPE, KEYS),)
    done = (warpgroup_mma_wait(0, pending),) if len(pending) == 1 else warpgroup_mma_wait(0, pending)
    if len(q) > 0:
        release(k.channel, turn + 1)
    release(v.channel, turn)
    sums: gl.tuple = ()
    for i in gl.static_range(len(values)):
        sums += (_scaled(earlier[i], decay) + done[i] if FP8 else done[i],)
    return (sums, peak, totals), done[len(done) - 1]


@gluon.jit
def skip(streams: gl.tuple, start: gl.tensor, stop: gl.tensor) -> None:
    """Pass the blocks of these turns by. A reader that did not wait for them could get a whole lap ahead."""
    for turn in range(start, stop):
        for side in gl.static_range(2):
            receive(streams[side].channel, turn)
            release(streams[side].channel, turn)


@gluon.jit
def attend(
    q: gl.tuple, streams: gl.tuple, sent: gl.tuple, tile: Tile, bounds: gl.tuple, options: Options, SHAPE: gl.constexpr
) -> tuple:
    """Put the output in place of the queries. Returns the log-sum-exp, and the turn of the first block not taken.

    `q` is the tiles of queries and an index. `sent` is a turn and a block: the blocks below it come from that turn on.
    """
    SLIDES: gl.constexpr = bounds[0] is not None
    dtype: gl.constexpr = streams[0].tiles[0].dtype
    window = window_of(tile.queries, tile.keys, bounds[0], bounds[1])
    first_query, last_query = query_span(tile, 64, SHAPE.pack)
    start, clear_start, clear_end, end = key_blocks(window, first_query, last_query, SHAPE.keys)
    sight, turn = Sight(tile, window, clear_start, clear_end), gl.where(end > start, sent[0] + sent[1] - end, sent[0])
    outputs = cut_out(pick(q[0], q[1]), 64, SHAPE.value_dim, VALUE_STEP)
    if SHAPE.holds_queries:
        queries = cut_out(holding(pick(q[0], q[1]), dtype), 64, SHAPE.dim, depth(dtype))
        q = [part.load(_operand(SHAPE.keys, dtype)) for part in queries]
    skip(streams, sent[0], turn)

    totals = gl.sum(_by_thread(gl.zeros([64, 8], gl.float32, mma_layout(8))), 2)
    by_row: gl.constexpr = gl.SliceLayout(1, totals.type.layout)
    sums = [gl.full(part.shape, 0, gl.float32, mma_layout(part.shape[1], dtype)) for part in outputs]
    state = sums, gl.full([64], NO_PEAK, gl.float32, by_row), totals
    unseen = end * SHAPE.keys - gl.minimum(last_query + window.ahead + 1, window.keys)
    if end > start and unseen >= SHAPE.keys // 2:
        half = _products(q, streams[0], turn, SHAPE, SHAPE.keys // 2)
        state = _step(state, half, streams, (turn, end - 1), sight, options, SHAPE, SLIDES, ())[0]
        turn, end = turn + 1, end - 1
    while end > start:
        products = _products(q, streams[0], turn, SHAPE, SHAPE.keys)
        if SHAPE.consumers == 2:  # one other warpgroup cannot cover two waits a block
            while end > start + 1:
                state, products = _step(state, products, streams, (turn, end - 1), sight, options, SHAPE, SLIDES, q)
                turn, end = turn + 1, end - 1
        state = _step(state, products, streams, (turn, end - 1), sight, options, SHAPE, SLIDES, ())[0]
        turn, end = turn + 1, end - 1

    total, head = gl.sum(state[2], 1), tile.pack * SHAPE.pack + gl.arange(0, 64, by_row) % SHAPE.pack
    lse = log_sum_exp(state[1], total, softmax_scale(options))
    factor, lse = conclude(normalizer(total)[:, None], lse, options, head, True)
    for i in gl.static_range(len(outputs)):
        outputs[i].store(_scaled(state[0][i], gl.max(factor, 1)).to(outputs[i].dtype))
    return lse, turn
