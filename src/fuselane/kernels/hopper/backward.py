"""Attention backward on Hopper, in five products a block.

A program owns 128 keys of a KV head, 64 for each of two warpgroups, and keeps their gradients in registers. Its
producer warp sends the queries that see them, from last to first, so that neighbouring programs meet in L2. Scores
are transposed, keys down and queries across, and so feed those sums straight from registers. For the queries'
gradients the warpgroups exchange their halves through shared memory, and the copy engine adds the results up in fp32.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fuselane.kernels.hopper.channel import Stream, meet, open_channel, open_one_way, receive, release, reserve, send
from fuselane.kernels.hopper.columns import SWIZZLED
from fuselane.kernels.hopper.dialect import mma_layout, reinterpret
from fuselane.kernels.hopper.rows import Rows, corner, describe_rows, load_rows, store_rows
from fuselane.kernels.hopper.sums import finish_sums, start_sums
from fuselane.kernels.parts.options import (
    Options,
    Pairs,
    drop,
    options_of,
    regain,
    score,
    score_gradients,
    softmax_scale,
)
from fuselane.kernels.parts.softmax import level, reweigh
from fuselane.kernels.parts.tensors import padded
from fuselane.kernels.parts.tiles import Extent, Tile, cut_keys, exchanged, find_keys
from fuselane.kernels.parts.visibility import Window, hide, key_blocks, mirrored, reach, window_of
from fuselane.kernels.problems import Attention, Backward, Gradients
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, launch

_KEYS = gl.constexpr(128)
_STAGES = gl.constexpr(2)  # a third fits, but is slower


def backward(problem: Attention, given: Backward) -> Gradients:
    q, k, v = problem.q, problem.k, problem.v
    dim = padded(problem.widest, 64)
    queries = 8192 // dim  # so that their gradients make a square of 64 for each warpgroup
    d_k, d_v = k.new_empty(k.shape), v.new_empty(v.shape)
    tiles, plan, extent = cut_keys(problem, _KEYS.value)
    sums, delta, d_out = start_sums(q, given)
    boxes = [(q, queries), (d_out, queries), (k, 64), (v, 64), (sums, 64), (d_k, 64), (d_v, 64)]
    launch(
        _backward,
        tiles,
        q.device,
        *(field for x, rows in boxes for field in describe_rows(x, rows, 1)),
        *(given.lse, delta, plan, *extent, problem.group, reach(problem.left), reach(problem.right)),
        *(options_of(problem), dim),
        num_warps=4,
        maxnreg=168,
    )
    return Gradients(finish_sums(sums, q.dtype, problem.scale), d_k, d_v, None, delta)


class Shared(NamedTuple):
    own: Stream  # a tile of keys and one of values for each warpgroup, which end by holding their gradients
    seen: Stream  # in each stage, queries and their outputs' gradients
    rows: gl.shared_memory_descriptor  # in each stage, the queries' levels and deltas
    d_scores: Stream  # two stages, of a tile from each warpgroup
    d_q: gl.shared_memory_descriptor  # a square for each warpgroup


class Job(NamedTuple):
    """A tile of keys, which queries see each, and the blocks of those: from `end` down, for each head of the group."""

    tile: Tile
    window: Window
    clear_start: gl.tensor
    clear_end: gl.tensor
    end: gl.tensor
    turns: gl.tensor
    group: gl.tensor


@gluon.jit
def _advance(job: Job, block: gl.tensor, member: gl.tensor) -> tuple:
    wraps = member + 1 == job.group
    return block - wraps.to(gl.int32), gl.where(wraps, 0, member + 1)


@gluon.jit
def _key_corner(x: Rows, tile: Tile, HALF: gl.constexpr) -> tuple:
    return corner(x, tile.sequence, tile.k_start, tile.keys, tile.block * _KEYS + HALF * 64, tile.pack)


@gluon.jit
def _query_corner(x: Rows, tile: Tile, query: gl.tensor, head: gl.tensor) -> tuple:
    return corner(x, tile.sequence, tile.q_start, tile.queries, query, head)


@gluon.jit
def _produce(shared: Shared, sources: gl.tuple, statistics: gl.tuple, job: Job, options: Options) -> None:
    """`sources` are q, d_out, k and v."""
    QUERIES: gl.constexpr = shared.seen.tiles.shape[1]
    DIM: gl.constexpr = shared.seen.tiles.shape[2]
    lse, delta, q_rows = statistics
    tile = job.tile
    landed = send(shared.own.channel, 0, 2 * _KEYS * DIM * 2)
    for i in gl.static_range(4):
        first = _key_corner(sources[2 + i // 2], tile, i % 2)
        load_rows(sources[2 + i // 2], (first,), landed, (shared.own.tiles.index(i),))
    block, member = job.end - 1, 0
    for turn in range(job.turns):
        query = block * QUERIES + gl.arange(0, QUERIES, gl.BlockedLayout([1], [32], [1], [0]))
        at, present = q_rows.to(gl.int64) * member + query, query < tile.queries
        levels, deltas = gl.load(lse + at, present, float("-inf")), gl.load(delta + at, present, 0)
        stage = reserve(shared.seen.channel, turn)
        shared.rows.index(2 * stage).store(level(levels, softmax_scale(options)))
        shared.rows.index(2 * stage + 1).store(deltas)
        landed = send(shared.seen.channel, stage, 2 * QUERIES * DIM * 2)
        for i in gl.static_range(2):
            top = _query_corner(sources[i], tile, block * QUERIES, tile.pack * job.group + member)
            load_rows(sources[i], (top,), landed, (shared.seen.tiles.index(2 * stage + i),))
        block, member = _advance(job, block, member)


@gluon.jit
def _square(tiles: gl.shared_memory_descriptor, index: gl.tensor, ME: gl.constexpr) -> gl.shared_memory_descriptor:
    """A tile [64, 64], or this warpgroup's half of a tile [64, 128]."""
    if tiles.shape[2] == 64:
        return tiles.index(index)
    else:
        return reinterpret(tiles.index(index), tiles.dtype, [2, 64, 64], SWIZZLED).index(ME)


@gluon.jit
def _start_d_q(shared: Shared, turn: gl.tensor, ME: gl.constexpr) -> gl.tensor:
    stage = receive(shared.d_scores.channel, turn)
    d_q = gl.zeros([64, 64], gl.float32, mma_layout(64))
    for half in gl.static_range(2):
        d_scores, k = _square(shared.d_scores.tiles, 2 * stage + half, ME), _square(shared.own.tiles, half, ME)
        d_q = warpgroup_mma(d_scores.permute((1, 0)), k, d_q, use_acc=half > 0, is_async=True)
    return d_q


@gluon.jit
def _consume(shared: Shared, results: gl.tuple, job: Job, options: Options, ME: gl.constexpr) -> None:
    """`results` are the sums for d_q, then d_k and d_v."""
    QUERIES: gl.constexpr = shared.seen.tiles.shape[1]
    DIM: gl.constexpr = shared.seen.tiles.shape[2]
    by_query: gl.constexpr = gl.SliceLayout(0, mma_layout(QUERIES))
    operand: gl.constexpr = gl.DotOperandLayout(0, mma_layout(DIM), 2)
    tile, k, v = job.tile, shared.own.tiles.index(ME), shared.own.tiles.index(2 + ME)
    key = tile.block * _KEYS + ME * 64 + gl.arange(0, 64, gl.SliceLayout(1, mma_layout(QUERIES)))
    column = gl.arange(0, QUERIES, by_query)
    unused = gl.zeros([64, QUERIES], gl.float32, mma_layout(QUERIES))
    d_k, d_v = gl.zeros([64, DIM], gl.float32, mma_layout(DIM)), gl.zeros([64, DIM], gl.float32, mma_layout(DIM))
    receive(shared.own.channel, 0)

    turn, block, member = 0, job.end - 1, 0
    while tl.condition(turn < job.turns, disable_licm=True):  # hoisted addresses would spill
        stage = receive(shared.seen.channel, turn)
        q, d_out = shared.seen.tiles.index(2 * stage), shared.seen.tiles.index(2 * stage + 1)
        products = warpgroup_mma(k, q.permute((1, 0)), unused, use_acc=False, is_async=True)
        d_weights = warpgroup_mma(v, d_out.permute((1, 0)), unused, use_acc=False, is_async=True)
        head = tile.pack * job.group + member
        pairs = Pairs(tile, head, block * QUERIES + column[None, :], key[:, None])
        scores, derivative = score(warpgroup_mma_wait(1, (products,)), options, pairs, k.dtype)
        weights = reweigh(scores, shared.rows.index(2 * stage).load(by_query)[None, :], softmax_scale(options))
        if block < job.clear_start or block >= job.clear_end:  # here, this also keeps ptxas from lifting the wait
            weights = hide(weights, job.window, key, block * QUERIES, column, True, 0.0)
            weights = gl.where((key < tile.keys)[:, None], weights, 0.0)
        d_weights = warpgroup_mma_wait(0, (d_weights,))
        delta = shared.rows.index(2 * stage + 1).load(by_query)
        d_scores = score_gradients(weights, d_weights, delta[None, :], options, pairs)
        d_scores = (d_scores * derivative).to(k.dtype)
        kept = gl.convert_layout(drop(weights, options, pairs).to(k.dtype), operand)
        next_d_v = warpgroup_mma(kept, d_out, d_v, is_async=True)

        # The other warpgroup met this one a turn ago, so it is done with this stage's last contents.
        shared.d_scores.tiles.index(turn % 2 * 2 + ME).store(d_scores)
        meet(shared.d_scores.channel, turn)
        d_products = gl.convert_layout(d_scores, operand)
        d_q = _start_d_q(shared, turn, ME)
        next_d_k = warpgroup_mma(d_products, q, d_k, is_async=True)
        tma.store_wait(0)  # for the last turn's square
        d_v, d_q, kept = warpgroup_mma_wait(1, (next_d_v, d_q, kept))
        shared.d_q.index(ME).store(d_q)
        fence_async_shared()
        square = _query_corner(results[0], tile, block * QUERIES + ME * (QUERIES - 64), head)
        store_rows(results[0], square, (shared.d_q.index(ME),), True, ME * (128 - QUERIES))
        d_k, d_products = warpgroup_mma_wait(0, (next_d_k, d_products))
        release(shared.seen.channel, turn)
        block, member = _advance(job, block, member)
        turn += 1

    meet(shared.d_scores.channel, job.turns)
    v.store(regain(d_v, options).to(v.dtype))
    receive(shared.d_scores.channel, job.turns)  # the other warpgroup reads these keys too
    k.store((d_k * options.scale).to(k.dtype))
    fence_async_shared()
    store_rows(results[1], _key_corner(results[1], tile, ME), (k,))
    store_rows(results[2], _key_corner(results[2], tile, ME), (v,))
    tma.store_wait(0)


_STEPS = [f"{name}_step" for name in ("q", "d_out", "k", "v", "d_q", "d_k", "d_v")]


@gluon.jit(do_not_specialize=[*Extent._fields, *_STEPS, "group", "left", "right"])
def _backward(
    q: gl.tensor,
    q_step: gl.tensor,
    d_out: gl.tensor,
    d_out_step: gl.tensor,
    k: gl.tensor,
    k_step: gl.tensor,
    v: gl.tensor,
    v_step: gl.tensor,
    d_q: gl.tensor,
    d_q_step: gl.tensor,
    d_k: gl.tensor,
    d_k_step: gl.tensor,
    d_v: gl.tensor,
    d_v_step: gl.tensor,
    lse: gl.tensor,
    delta: gl.tensor,
    plan: gl.tensor,
    sequences: gl.tensor,
    q_rows: gl.tensor,
    k_rows: gl.tensor,
    packs: gl.tensor,
    cached_keys: gl.tensor,
    group: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    given: Options,
    DIM: gl.constexpr,
) -> None:
    options = given
    QUERIES: gl.constexpr = q.block_type.shape[2]
    shared = Shared(
        Stream(gl.allocate_shared_memory(q.dtype, [4, 64, DIM], SWIZZLED), open_one_way(1, 1)),
        Stream(gl.allocate_shared_memory(q.dtype, [_STAGES * 2, QUERIES, DIM], SWIZZLED), open_channel(_STAGES, 2)),
        gl.allocate_shared_memory(gl.float32, [_STAGES * 2, QUERIES], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        Stream(gl.allocate_shared_memory(q.dtype, [4, 64, QUERIES], SWIZZLED), open_one_way(2, 2)),
        gl.allocate_shared_memory(gl.float32, [2, 64, 64], gl.NVMMASharedLayout(128, 32)),
    )
    admit_next_kernel()
    await_inputs()
    tile = exchanged(find_keys(gl.program_id(0), Extent(sequences, q_rows, k_rows, packs, cached_keys), plan, _KEYS))
    window = mirrored(window_of(tile.queries, tile.keys, left, right), tile.queries)
    first_key, last_key = tile.block * _KEYS, gl.minimum(tile.block * _KEYS + _KEYS, tile.keys) - 1
    start, clear_start, clear_end, end = key_blocks(window, first_key, last_key, QUERIES)
    if last_key - first_key < _KEYS - 1:  # missing keys score 0, which may far outweigh the real ones
        clear_end = clear_start
    job = Job(tile, window, clear_start, clear_end, end, (end - start) * group, group)
    batch = tile.sequence.to(gl.int64) if plan is None else 0
    first = (batch * packs + tile.pack.to(gl.int64)) * group * k_rows + tile.q_start
    sources = Rows(q, q_step), Rows(d_out, d_out_step), Rows(k, k_step), Rows(v, v_step)
    results = Rows(d_q, d_q_step), Rows(d_k, d_k_step), Rows(d_v, d_v_step)
    gl.warp_specialize(
        [
            (_consume, (shared, results, job, options, 0)),
            (_consume, (shared, results, job, options, 1)),
            (_produce, (shared, sources, (lse + first, delta + first, k_rows), job, options)),
        ],
        [4, 1],
        [240, 24],
    )
