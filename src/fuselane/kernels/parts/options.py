"""What attention's options do to a block of scores, in both directions. An option that is None compiles to nothing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fuselane.kernels import problems
from fuselane.kernels.parts.fp8 import load_scale
from fuselane.kernels.parts.softmax import LOG2_E, NO_PEAK, normalizer
from fuselane.kernels.parts.tensors import Strided, elements, strided
from fuselane.kernels.parts.tiles import Tile
from fuselane.kernels.toolchain import on_nvidia

_MIXERS = tl.constexpr(problems.MIXERS)
_QUERY_STEP, _KEY_STEP = tl.constexpr(problems.QUERY_STEP), tl.constexpr(problems.KEY_STEP)


class Options(NamedTuple):
    """A kernel must assign this to a name before using it. Triton 3.6 otherwise turns a 1 in a nested tuple to None."""

    scale: tl.tensor
    value_scale: tl.tensor  # from `tile_scales`
    softcap: tl.tensor
    slopes: tl.tuple  # and their stride from sequence to sequence
    bias: Strided  # with no base, if there is none
    mask: Strided
    sinks: tl.tensor
    dropout: tl.tuple  # seed, threshold, gain
    # Of FP8 inputs. The last two come with the number of query heads that share a value.
    q_scale: tl.tensor
    head_scales: tl.tensor  # in its place, if q has one a head
    k_scales: tl.tuple
    v_scales: tl.tuple


class Pairs(NamedTuple):
    """The scores of a block. Head, query and key broadcast to its shape, so either may run down it."""

    tile: Tile
    head: tl.tensor
    query: tl.tensor
    key: tl.tensor


def options_of(problem: problems.Attention) -> Options:
    slopes, seed = problem.alibi_slopes, problem.seed
    q_scale, heads = problem.q_scale, problem.q.shape[2]
    return Options(
        problem.scale,
        None,
        problem.softcap,
        None if slopes is None else (slopes, slopes.shape[1] * (len(slopes) > 1)),
        _by_pair(problem.bias, problem.k.shape[1]),
        _by_pair(problem.mask, problem.k.shape[1]),
        problem.sinks,
        None if seed is None else (seed, problem.dropout_threshold, problem.dropout_gain),
        *((q_scale, None) if q_scale is None or len(q_scale) == 1 else (None, q_scale)),
        *(None if x is None else (x, heads // len(x)) for x in (problem.k_scale, problem.v_scale)),
    )


def _by_pair(x: torch.Tensor | None, keys: int) -> Strided:
    """A mask or bias, with queries for rows and keys for columns. If all rows are one, their stride is None."""
    if x is None:
        return Strided(*[None] * len(Strided._fields))
    base, batch, head, row, column, _ = strided(x)
    return Strided(base, batch, row or None, head, column, keys * x.itemsize)


@triton.jit
def _look_up(x: Strided, pairs: Pairs) -> tl.tensor:
    at = pairs.tile.sequence.to(tl.int64) * elements(x, x.batch) + pairs.head.to(tl.int64) * elements(x, x.head)
    if x.row is not None:
        at += tl.minimum(pairs.query, pairs.tile.queries - 1).to(tl.int64) * elements(x, x.row)
    return tl.load(x.base + at + pairs.key.to(tl.int64) * x.column, pairs.key < elements(x, x.width), 0)


@triton.jit
def _tanh(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype != tl.float32 and on_nvidia():  # good to 11 bits or more, as many as the weights keep
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        square = x * x  # near 0 the quotient cancels, so a series takes over
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        return tl.where(square < 0.1, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def tile_scales(options: Options, head: tl.tensor) -> tuple:
    """The first two options for the tile of a query head. With its FP8 scales in them, those cost the loop nothing."""
    scale, value_scale = options.scale, 1.0
    if options.q_scale is not None:
        scale *= load_scale(options.q_scale)
    if options.k_scales is not None:
        scale *= load_scale(options.k_scales[0] + head // options.k_scales[1])
        value_scale = load_scale(options.v_scales[0] + head // options.v_scales[1])
    return scale, value_scale


@triton.jit
def softmax_scale(options: Options) -> tl.tensor:
    """What `absorb` and `reweigh` still have to multiply the results of `score` by. None with a bias."""
    if options.bias.base is None:
        return (options.scale if options.softcap is None and options.slopes is None else 1.0) * LOG2_E


@triton.jit
def score(products: tl.tensor, options: Options, pairs: Pairs, dtype: tl.constexpr) -> tuple:
    """Scores from the products of queries and keys, and the derivative of their soft cap."""
    if options.head_scales is not None:
        products *= load_scale(options.head_scales + pairs.head)
    scores, derivative, tile = products, 1.0, pairs.tile
    if options.softcap is not None:
        squashed = _tanh(products * (options.scale / options.softcap), dtype)
        scores, derivative = squashed * options.softcap, 1 - squashed * squashed
    elif options.slopes is not None or options.bias.base is not None:
        scores *= options.scale
    if options.slopes is not None:  # rows outside every sequence have no keys, and no slope
        slope = tl.load(
            options.slopes[0] + tile.sequence.to(tl.int64) * options.slopes[1] + pairs.head, tile.keys > 0, 0
        )
        scores -= slope * tl.abs((pairs.query - tile.queries).to(tl.float32) - (pairs.key - tile.keys).to(tl.float32))
    if options.bias.base is not None:
        scores += _look_up(options.bias, pairs).to(tl.float32)
    if options.mask.base is not None:
        scores = tl.where(_look_up(options.mask, pairs), scores, float("-inf"))
    return scores, derivative


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * _MIXERS[0]
    return (x ^ x >> 15) * _MIXERS[1]


@triton.jit
def drop(x: tl.tensor, options: Options, pairs: Pairs) -> tl.tensor:
    """Zero what dropout drops. A hash of the place decides, so it needs no state and suits any tiling."""
    if options.dropout is not None:
        sequence = _mix((tl.load(options.dropout[0]) + pairs.tile.sequence).to(tl.uint32))
        row = _mix(sequence + pairs.head.to(tl.uint32)) + pairs.query.to(tl.uint32) * _QUERY_STEP
        bits = _mix(row + pairs.key.to(tl.uint32) * _KEY_STEP)
        x = tl.where(bits >= tl.cast(options.dropout[1], tl.uint32) << 1, x, 0.0)
    return x


@triton.jit
def regain(x: tl.tensor, options: Options) -> tl.tensor:
    """Make up for what was dropped."""
    if options.dropout is not None:
        x *= options.dropout[2]
    return x


@triton.jit
def conclude(out: tl.tensor, lse: tl.tensor, options: Options, head: tl.tensor, first: tl.tensor) -> tuple:
    """The last touches to normalized rows. Of the parts of a row that are merged later, the `first` takes its sink."""
    if options.sinks is not None:
        sink = tl.load(options.sinks + head, first, float("-inf"))
        peak = tl.maximum(tl.maximum(lse, sink), NO_PEAK)
        share = tl.exp(lse - peak)
        total = share + tl.exp(sink - peak)
        out, lse = out * (share * normalizer(total))[:, None], peak + tl.log(total)
    return regain(out * options.value_scale, options), lse


@triton.jit
def score_gradients(
    weights: tl.tensor, d_weights: tl.tensor, delta: tl.tensor, options: Options, pairs: Pairs
) -> tl.tensor:
    """`d_weights` is d_out . v, the gradient of the weights after dropout."""
    return weights * (regain(drop(d_weights, options, pairs), options) - delta)
