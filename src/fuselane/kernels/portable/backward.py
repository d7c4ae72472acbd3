"""Attention backward in plain Triton.

One kernel finds the queries' gradients, the next the keys' and values', and a third the bias's. Each recomputes the
weights, which costs two more products than one kernel would. In return every sum has one owner and one order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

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
from fuselane.kernels.parts.softmax import level, normalizer, reweigh
from fuselane.kernels.parts.tensors import Strided, elements, locate, offset, padded, read_block, strided, write_rows
from fuselane.kernels.parts.tiles import Extent, Tile, cut, cut_keys, exchanged, find_keys, find_tile, query_span
from fuselane.kernels.parts.visibility import hide, key_blocks, mirrored, reach, window_of
from fuselane.kernels.portable.settings import launch_fitted, settings_for
from fuselane.kernels.problems import Attention, Backward, Gradients
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, dot, settle


@dataclass(frozen=True)
class Shape:
    """What a kernel is compiled for. The head sizes are padded."""

    dim: int
    value_dim: int
    rows: int


class Sources(NamedTuple):
    """The last three are [batch, heads, queries]. The first kernel writes `delta` and `rescale` for the others."""

    q: Strided
    k: Strided
    v: Strided
    d_out: Strided
    options: Options
    lse: tl.tensor
    delta: tl.tensor
    # With a bias only. Beside one of -1e9, rounding drops log(keys) from the log-sum-exp, and this makes up for it.
    rescale: tl.tensor


def backward(problem: Attention, given: Backward) -> Gradients:
    q, k, v, bias = problem.q, problem.k, problem.v, problem.bias
    d_q, d_k, d_v, delta = (x.new_empty(x.shape) for x in (q, k, v, given.lse))
    rescale = None if bias is None else torch.empty_like(delta)
    sources = Sources(
        strided(q), strided(k), strided(v), strided(given.d_out), options_of(problem), given.lse, delta, rescale
    )
    sight = problem.group, reach(problem.left), reach(problem.right)
    dims = padded(q.shape[3]), padded(v.shape[3])

    settings = settings_for("queries", problem)
    tiles, plan, extent = cut(problem, settings.rows, 1)
    arguments = sources, strided(given.out), given.d_lse, d_q, plan, *extent, *sight, Shape(*dims, settings.rows)
    launch_fitted(_query_gradients, tiles, q.device, settings, *arguments)

    settings = settings_for("keys", problem)
    tiles, plan, extent = cut_keys(problem, settings.rows)
    arguments = sources, d_k, d_v, plan, *extent, *sight, Shape(*dims, settings.rows)
    launch_fitted(_key_gradients, tiles, q.device, settings, *arguments)

    if bias is None or not given.bias_gradient:
        return Gradients(d_q, d_k, d_v, None, delta)
    settings, d_bias = settings_for("bias", problem), bias.new_empty(bias.shape)
    tiles = len(bias) * bias.shape[1] * -(-bias.shape[2] // settings.rows) * -(-bias.shape[3] // settings.rows)
    sizes = len(q), q.shape[2], q.shape[1], k.shape[1], *bias.shape
    launch_fitted(
        _bias_gradient, tiles, q.device, settings, sources, d_bias, *sizes, *sight, Shape(*dims, settings.rows)
    )
    return Gradients(d_q, d_k, d_v, d_bias, delta)


@triton.jit
def _read_queries(sources: Sources, tile: Tile, at: tl.tuple, SHAPE: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """Queries and their outputs' gradients, `at` a batch, first query and head."""
    q, d_out, row, count = sources.q, sources.d_out, tile.q_start + at[1], tile.queries - at[1]
    queries = read_block(q, offset(q, at[0], row, at[2]), count, ROWS, SHAPE.dim)
    return queries, read_block(d_out, offset(d_out, at[0], row, at[2]), count, ROWS, SHAPE.value_dim)


@triton.jit
def _read_keys(sources: Sources, tile: Tile, at: tl.tuple, SHAPE: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """Keys and values, `at` a batch, first key and KV head."""
    k, v, row, count = sources.k, sources.v, tile.k_start + at[1], tile.keys - at[1]
    keys = read_block(k, offset(k, at[0], row, at[2]), count, ROWS, SHAPE.dim)
    return keys, read_block(v, offset(v, at[0], row, at[2]), count, ROWS, SHAPE.value_dim)


@triton.jit
def _read_levels(sources: Sources, at: tl.tensor, present: tl.tensor) -> tl.tensor:
    return level(tl.load(sources.lse + at, present, float("-inf")), softmax_scale(sources.options))


@triton.jit(do_not_specialize=[*Extent._fields, "group", "left", "right"])
def _query_gradients(
    given: Sources,
    out: Strided,
    d_lse: tl.tensor,
    d_q: tl.tensor,
    plan: tl.tensor,
    sequences: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    packs: tl.tensor,
    cached_keys: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    admit_next_kernel()
    await_inputs()
    sources = given
    extent, options = Extent(sequences, q_rows, k_rows, packs, cached_keys), sources.options
    tile = find_tile(tl.program_id(0), extent, plan, None, SHAPE.rows, 1)
    if tile.queries == 0:
        return
    batch, head = tile.sequence if plan is None else tile.sequence * 0, tile.pack
    first_query, last_query = query_span(tile, SHAPE.rows, 1)
    query = first_query + tl.arange(0, SHAPE.rows)
    place = locate(extent, tile, batch, query, 1)
    q, d_out = _read_queries(sources, tile, (batch, first_query, head), SHAPE, SHAPE.rows)
    first = offset(out, batch, tile.q_start + first_query, head)
    outputs = read_block(out, first, tile.queries - first_query, SHAPE.rows, SHAPE.value_dim)
    delta = tl.sum(outputs.to(tl.float32) * d_out.to(tl.float32), 1)
    if d_lse is not None:
        delta -= tl.load(d_lse + place[1], place[2], 0)
    tl.store(sources.delta + place[1], delta, place[2])
    levels = _read_levels(sources, place[1], place[2])

    window = window_of(tile.queries, tile.keys, left, right)
    start, clear_start, clear_end, end = key_blocks(window, first_query, last_query, KEYS)
    sums, total = tl.zeros(q.shape, tl.float32), tl.zeros(query.shape, tl.float32)
    for block in range(start, end):
        k, v = _read_keys(sources, tile, (batch, block * KEYS, head // group), SHAPE, KEYS)
        pairs = Pairs(tile, head, query[:, None], block * KEYS + tl.arange(0, KEYS)[None, :])
        products, d_weights = dot(q, k.T), dot(d_out, v.T)
        scores, derivative = score(products, options, pairs, q.dtype)
        if (block < clear_start) | (block >= clear_end):
            scores = hide(scores, window, query, block * KEYS, tl.arange(0, KEYS), True)
        weights = reweigh(scores, levels[:, None], softmax_scale(options))
        d_products = score_gradients(weights, d_weights, delta[:, None], options, pairs) * derivative
        sums = settle(dot(d_products.to(k.dtype), k, sums))
        total += tl.sum(weights, 1)
    if sources.rescale is not None:
        if options.sinks is not None:
            total += tl.exp(tl.load(options.sinks + head) - levels)
        tl.store(sources.rescale + place[1], normalizer(total), place[2])
        sums *= normalizer(total)[:, None]
    write_rows(d_q, sums * options.scale, place, tl.arange(0, SHAPE.dim), elements(sources.q, sources.q.width))


@triton.jit(do_not_specialize=[*Extent._fields, "group", "left", "right"])
def _key_gradients(
    given: Sources,
    d_k: tl.tensor,
    d_v: tl.tensor,
    plan: tl.tensor,
    sequences: tl.tensor,
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    packs: tl.tensor,
    cached_keys: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Scores are transposed, keys down and queries across, so that they feed the sums straight from registers."""
    admit_next_kernel()
    await_inputs()
    sources = given
    extent, options = Extent(sequences, q_rows, k_rows, packs, cached_keys), sources.options
    by_key = find_keys(tl.program_id(0), extent, plan, SHAPE.rows)
    tile = exchanged(by_key)
    if tile.keys == 0:
        return
    batch = tile.sequence if plan is None else tile.sequence * 0
    first_key, last_key = query_span(by_key, SHAPE.rows, 1)
    key = first_key + tl.arange(0, SHAPE.rows)
    k, v = _read_keys(sources, tile, (batch, first_key, tile.pack), SHAPE, SHAPE.rows)

    window = mirrored(window_of(tile.queries, tile.keys, left, right), tile.queries)
    start, clear_start, clear_end, end = key_blocks(window, first_key, last_key, QUERIES)
    k_sums, v_sums = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for turn in range((end - start) * group):
        block, head = end - 1 - turn // group, tile.pack * group + turn % group
        query = block * QUERIES + tl.arange(0, QUERIES)
        q, d_out = _read_queries(sources, tile, (batch, block * QUERIES, head), SHAPE, QUERIES)
        at, present = (batch.to(tl.int64) * packs * group + head) * k_rows + tile.q_start + query, query < tile.queries
        levels, delta = _read_levels(sources, at, present), tl.load(sources.delta + at, present, 0)
        pairs = Pairs(tile, head, query[None, :], key[:, None])
        products, d_weights = dot(k, q.T), dot(v, d_out.T)
        scores, derivative = score(products, options, pairs, q.dtype)
        if (block < clear_start) | (block >= clear_end):
            scores = hide(scores, window, key, block * QUERIES, tl.arange(0, QUERIES), True)
        weights = reweigh(scores, levels[None, :], softmax_scale(options))
        if sources.rescale is not None:
            weights *= tl.load(sources.rescale + at, present, 0)[None, :]
        d_products = score_gradients(weights, d_weights, delta[None, :], options, pairs) * derivative
        v_sums = dot(drop(weights, options, pairs).to(q.dtype), d_out, v_sums)
        k_sums, v_sums = settle(dot(d_products.to(q.dtype), q, k_sums)), settle(v_sums)
    place = locate(extent, by_key, batch, key, 1)
    write_rows(d_k, k_sums * options.scale, place, tl.arange(0, SHAPE.dim), elements(sources.k, sources.k.width))
    write_rows(d_v, regain(v_sums, options), place, tl.arange(0, SHAPE.value_dim), elements(sources.v, sources.v.width))


@triton.jit
def _covered(index: tl.tensor, size: tl.tensor, whole: tl.tensor, STEP: tl.constexpr) -> tuple:
    """Along one axis of the bias: the first and number of the blocks that a tile sums, and what is left of `index`."""
    blocks = tl.cdiv(size, STEP)
    return index % blocks, tl.where(size == 1, tl.cdiv(whole, STEP), 1), index // blocks


_SIZES = ["batches", "heads", "queries", "keys"]


@triton.jit(do_not_specialize=[*_SIZES, *(f"bias_{size}" for size in _SIZES), "group", "left", "right"])
def _bias_gradient(
    given: Sources,
    d_bias: tl.tensor,
    batches: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    bias_batches: tl.tensor,
    bias_heads: tl.tensor,
    bias_queries: tl.tensor,
    bias_keys: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    SHAPE: tl.constexpr,
    _: tl.constexpr,
) -> None:
    """A program owns a square of the bias, and goes through all the scores that it was broadcast to."""
    admit_next_kernel()
    await_inputs()
    sources = given
    SIDE: tl.constexpr = SHAPE.rows
    key_block, key_blocks_, rest = _covered(tl.program_id(0), bias_keys, keys, SIDE)
    query_block, query_blocks, rest = _covered(rest, bias_queries, queries, SIDE)
    first_head, head_count, rest = _covered(rest, bias_heads, heads, 1)
    first_batch, batch_count, rest = _covered(rest, bias_batches, batches, 1)
    options, window, i = sources.options, window_of(queries, keys, left, right), tl.arange(0, SIDE)
    sums = tl.zeros([SIDE, SIDE], tl.float32)
    for matrix in range(batch_count * head_count):
        batch, head = first_batch + matrix // head_count, first_head + matrix % head_count
        tile = Tile(batch, batch * 0, queries, batch * 0, keys, head, batch * 0)
        for first_query in range(query_block * SIDE, (query_block + query_blocks) * SIDE, SIDE):
            query = first_query + i
            at, present = (batch.to(tl.int64) * heads + head) * queries + query, query < queries
            levels, delta = _read_levels(sources, at, present), tl.load(sources.delta + at, present, 0)
            rescale = tl.load(sources.rescale + at, present, 0)
            q, d_out = _read_queries(sources, tile, (batch, first_query, head), SHAPE, SIDE)
            start, _clear, _clear, end = key_blocks(window, first_query, first_query + SIDE - 1, SIDE)
            for block in range(tl.maximum(start, key_block), tl.minimum(end, key_block + key_blocks_)):
                k, v = _read_keys(sources, tile, (batch, block * SIDE, head // group), SHAPE, SIDE)
                pairs = Pairs(tile, head, query[:, None], block * SIDE + i[None, :])
                scores = hide(score(dot(q, k.T), options, pairs, q.dtype)[0], window, query, block * SIDE, i, True)
                weights = reweigh(scores, levels[:, None], None) * rescale[:, None]
                sums += score_gradients(weights, dot(d_out, v.T), delta[:, None], options, pairs)
    if bias_queries == 1:
        sums = tl.broadcast_to(tl.sum(sums, 0, keep_dims=True), sums.shape)
    if bias_keys == 1:
        sums = tl.broadcast_to(tl.sum(sums, 1, keep_dims=True), sums.shape)
    row = query_block * SIDE + i
    place = (first_batch.to(tl.int64) * bias_heads + first_head) * bias_queries + row, row, row < bias_queries
    write_rows(d_bias, sums, place, key_block * SIDE + i, bias_keys)
