"""The kernels of `model/screen.py`: rounding a head to 8 bits, and the steps around the product with that copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuselane.kernels.counters import counters
from fuselane.kernels.parts.products import inverse_rms
from fuselane.kernels.portable.tokens import NOWHERE, elect, leader
from fuselane.kernels.problems import Norm
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, launch
from fuselane.kernels.weights import Int4Weight

_GROUP = tl.constexpr(128)
_SUM_ERROR = tl.constexpr(2.0**-23)  # what a term may cost an fp32 sum that truncates, over the sum of all sizes


@triton.constexpr_function
def _smallest(dtype: tl.dtype) -> float:
    """A product may lose values below this: fp16's subnormals, or in bf16 the factors that could underflow fp32."""
    return 2.0**-14 if dtype == tl.float16 else 2.0**-40


def _row(width: int) -> tuple[int, int, int]:
    """A row's width in whole groups, a block that holds it, and the warps for that block."""
    padded = width + -width % _GROUP.value
    block = triton.next_power_of_2(padded)
    return padded, block, min(max(block // 1024, 4), 16)


def coarsen(head: Tensor) -> tuple[Int4Weight, Tensor]:
    """The head in 4 bits beside what that leaves in 4 more, and each row's slack: its error for an x of length 1.

    Rows of zeros pad both, so that every backend takes the weight.
    """
    (vocab, width), (padded, block, warps) = head.shape, _row(head.shape[1])
    rows, tile = vocab + -vocab % 32, max(4096 // block, 1)
    words, slack = head.new_empty(rows, padded // 4, dtype=torch.int32), head.new_empty(rows, dtype=torch.float32)
    groups = head.new_empty(2 * padded // _GROUP.value, rows, 2)
    sizes = vocab, rows, width, padded, block, tile
    launch(_coarsen, rows // tile, head.device, head, words, groups, slack, *sizes, num_warps=warps)
    return Int4Weight(words, groups, 2 * padded), slack


@triton.jit
def _lengths(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(tl.sum(tl.sum(x * x, 2), 1))


@triton.jit
def _coarsen(
    head: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    slack: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A row that is not finite, or that overflows, gets a slack that is not finite either."""
    await_inputs()
    dtype: tl.constexpr = head.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    row, group = rows[:, None, None], tl.arange(0, BLOCK // _GROUP)[None, :, None]
    column, word = group * _GROUP + tl.arange(0, _GROUP)[None, None, :], tl.arange(0, BLOCK // 8)[None, :]
    left = tl.load(head + row * WIDTH + column, (row < VOCAB) & (column < WIDTH), 0).to(tl.float32)
    terms = tl.zeros([TILE], tl.float32)  # their count times their length, over the sums that a row goes through
    for half in tl.static_range(2):
        low, high = tl.minimum(tl.min(left, 2, keep_dims=True), 0), tl.maximum(tl.max(left, 2, keep_dims=True), 0)
        # A scale of 4 significant bits, times a 4-bit number, is exact in 16 bits: all backends see the same weights.
        bits = tl.maximum((high - low) / 15, _smallest(dtype)).to(tl.int32, bitcast=True)
        scale = ((bits + 0xFFFFF) & -0x100000).to(tl.float32, bitcast=True)
        zero = tl.floor(0.5 - low / scale)
        codes = tl.minimum(tl.maximum(tl.floor(left / scale + 0.5) + zero, 0), 15)
        rounded = ((codes - zero) * scale).to(dtype).to(tl.float32)
        left -= rounded
        # The product has 2 * PADDED terms and the true logit PADDED. A group may sum codes and zero points apart.
        terms += 3 * PADDED * _lengths(rounded) + 4 * _GROUP**1.5 * _lengths(15 * scale)

        nibbles = codes.to(tl.int32) << (column // 8 % 4 * 4 + column % 2 * 16)  # as `Int4Weight` lays them out
        packed = tl.sum(tl.sum(nibbles.reshape([TILE, BLOCK // 32, 4, 4, 2]), 4), 2).reshape([TILE, BLOCK // 8])
        tl.store(words + (2 * rows[:, None] + half) * (PADDED // 8) + word, packed, word < PADDED // 8)
        pair = groups + 2 * ((half * PADDED // _GROUP + group) * ROWS + row)
        tl.store(pair, scale, group < PADDED // _GROUP)
        tl.store(pair + 1, zero, group < PADDED // _GROUP)
    tl.store(slack + rows, _lengths(left) + _SUM_ERROR * terms)


def normalize_twice(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The input of the coarse weight, and for each token the length by which to multiply a slack."""
    (tokens, width), (padded, block, warps) = x.shape, _row(x.shape[1])
    out, lengths = x.new_empty(tokens, 2 * padded), x.new_empty(tokens, dtype=torch.float32)
    launch(_normalize_twice, tokens, x.device, x, *norm, out, lengths, width, padded, block, num_warps=warps)
    return out, lengths


@triton.jit
def _normalize_twice(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    admit_next_kernel()
    dtype: tl.constexpr = x.dtype.element_ty
    token, column = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0).to(tl.float32)
    await_inputs()
    row = tl.load(x + token * WIDTH + column, column < WIDTH, 0).to(tl.float32)
    row = (row * inverse_rms(row * row, WIDTH, eps) * gain).to(dtype).to(tl.float32)
    for half in tl.static_range(2):
        tl.store(out + (2 * token + half) * PADDED + column, row, column < PADDED)
    # Lost inputs cost their length times the weights', and a slack is at least 3 * PADDED * _SUM_ERROR of the latter.
    LOST: tl.constexpr = _smallest(dtype) * WIDTH**0.5 / (3 * PADDED * _SUM_ERROR)
    tl.store(lengths + token, tl.sqrt(tl.sum(row * row)) + LOST)


def choose(head: Tensor, x: Tensor, coarse: Tensor, lengths: Tensor, slack: Tensor, out: Tensor) -> Tensor:
    """Write to `out` the place of each token's first largest true logit, given `x` and the `coarse` logits.

    The vocabulary is dealt out to parts. Each scores its coarse leader, and then the rows that could reach the best
    of those scores.
    """
    (vocab, width), (_, block, warps), tokens = head.shape, _row(head.shape[1]), len(x)
    share = min(max(triton.next_power_of_2(vocab // 128), 64), 1024)
    parts = -(-vocab // share)
    first, final = [(lengths.new_empty(tokens * parts), out.new_empty(tokens * parts)) for _ in range(2)]
    sizes, scratch = (vocab, width, coarse.shape[1], x.shape[1], block, share, parts), counters(tokens, x.device)
    launch(_score_leaders, tokens * parts, x.device, head, x, coarse, first, *sizes, num_warps=warps)
    others = lengths, slack, (*final, scratch), out
    launch(_score_rivals, tokens * parts, x.device, head, x, coarse, first, *others, *sizes, num_warps=warps)
    return out


@triton.jit
def _share(SHARE: tl.constexpr, PARTS: tl.constexpr) -> tuple:
    """A program's token and rows. Likely tokens tend to have near ids, so rows are dealt eight at a time."""
    i = tl.arange(0, SHARE)
    return tl.program_id(0) // PARTS, (i // 8 * PARTS + tl.program_id(0) % PARTS) * 8 + i % 8


@triton.jit
def _vector(
    matrix: tl.tensor, row: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, BLOCK)
    return tl.load(matrix + row.to(tl.int64) * STRIDE + column, column < WIDTH, 0)


@triton.jit
def _logit(weights: tl.tensor, x: tl.tensor) -> tl.tensor:
    """As `first_largest` would see it: rounded to 16 bits, with NaN as the lowest."""
    logit = tl.sum(weights.to(tl.float32) * x.to(tl.float32)).to(x.dtype).to(tl.float32)
    return tl.where(logit == logit, logit, float("-inf"))


@triton.jit
def _score_leaders(
    head: tl.tensor,
    x: tl.tensor,
    coarse: tl.tensor,
    leaders: tl.tuple,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    admit_next_kernel()
    await_inputs()
    token, rows = _share(SHARE, PARTS)
    inputs = _vector(x, token, INPUTS, WIDTH, BLOCK)
    guesses = tl.load(coarse + token * ROWS + rows, rows < ROWS).to(tl.float32)
    _, place = leader(tl.where((rows < VOCAB) & (guesses == guesses), guesses, float("-inf")), rows)
    tl.store(leaders[0] + tl.program_id(0), _logit(_vector(head, place, WIDTH, WIDTH, BLOCK), inputs))
    tl.store(leaders[1] + tl.program_id(0), place)


@triton.jit
def _score_rivals(
    head: tl.tensor,
    x: tl.tensor,
    coarse: tl.tensor,
    leaders: tl.tuple,
    lengths: tl.tensor,
    slack: tl.tensor,
    scratch: tl.tuple,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    admit_next_kernel()
    dtype: tl.constexpr = x.dtype.element_ty
    token, rows = _share(SHARE, PARTS)
    slacks = tl.load(slack + rows, rows < ROWS)
    await_inputs()
    inputs, length = _vector(x, token, INPUTS, WIDTH, BLOCK), tl.load(lengths + token)
    guesses = tl.load(coarse + token * ROWS + rows, rows < ROWS).to(tl.float32)
    peak, place = tl.load(leaders[0] + tl.program_id(0)), tl.load(leaders[1] + tl.program_id(0))
    part = tl.minimum(tl.arange(0, triton.next_power_of_2(PARTS)), PARTS - 1)
    bar = tl.max(tl.load(leaders[0] + token * PARTS + part))

    rounding = tl.abs(guesses) * (0.5 / (1 << dtype.fp_mantissa_width)) + _smallest(dtype)
    ceilings = (guesses + rounding + length * slacks).to(dtype).to(tl.float32)  # rounding keeps the order
    rivals = tl.where((ceilings < bar) | (rows == place) | (rows >= VOCAB), NOWHERE, rows)  # NaN rules out nothing
    row = tl.min(rivals)
    while row < NOWHERE:
        logit = _logit(_vector(head, row, WIDTH, WIDTH, BLOCK), inputs)
        place = tl.where((logit > peak) | ((logit == peak) & (row < place)), row, place)
        peak, row = tl.maximum(peak, logit), tl.min(tl.where(rivals > row, rivals, NOWHERE))
    elect(peak, place, scratch, out, PARTS)
