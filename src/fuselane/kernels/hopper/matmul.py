"""A product for more than a few tokens, which lie along the side of wgmma that may be as narrow as 16.

4-bit weights are dequantized straight into its register operand: while the tensor cores work on some inputs, the warps
dequantize the next. FP8 weights meet tokens in FP8. Weights and tokens each have a producer warp, since only tokens
must wait for the kernel before.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fuselane.kernels.hopper.channel import (
    Stream,
    open_channel,
    receive,
    release,
    release_after_loads,
    reserve,
    send,
    stages_for,
)
from fuselane.kernels.hopper.dialect import async_load, describe, mma_layout, relabel
from fuselane.kernels.hopper.weights import WeightRing, describe_weight, send_weights, weight_ring, word_layout
from fuselane.kernels.parts.arrival import sum_splits
from fuselane.kernels.parts.int4 import dequantize, weight_unit
from fuselane.kernels.parts.products import add_bias, deliver, destination, gate, split_scratch
from fuselane.kernels.portable.pointwise import normalize, normalize_to_fp8
from fuselane.kernels.problems import Product
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch
from fuselane.kernels.weights import Fp8Weight, Int4Weight


@dataclass(frozen=True)
class Work:
    """What the kernel is compiled for: a result in tiles, each summed by `splits` jobs."""

    outputs: int
    chunks: int
    tile_tokens: int
    splits: int
    gated: bool
    once: bool  # whether each weight is read about once
    codebook: str | None


class After(NamedTuple):
    """What the sums meet on their way out. Any but the last may be None."""

    row_scales: gl.tensor
    token_scales: gl.tensor
    bias: gl.tensor
    residual: gl.tensor
    out: gl.tensor


class _Tile(NamedTuple):
    """How a tile of _ROWS rows by some tokens is fed, and the microseconds that its work takes on an H100."""

    chunk: int  # the inputs in a stage of weights
    piece: int  # and in a stage of tokens
    weight_stages: int
    token_stages: int
    per_input: float
    per_split: float


_INT4_TILES = {
    16: _Tile(512, 256, 3, 4, 0.0024, 1.5),
    32: _Tile(256, 128, 6, 6, 0.0028, 2.0),
    64: _Tile(256, 128, 4, 6, 0.0034, 3.0),
    128: _Tile(256, 64, 4, 8, 0.0055, 5.0),
    256: _Tile(256, 64, 2, 5, 0.0100, 10.0),
}
_FLOAT_TILES = {
    16: _Tile(128, 128, 5, 5, 0.008, 1.5),
    32: _Tile(128, 128, 5, 5, 0.008, 2.0),
    64: _Tile(128, 128, 4, 4, 0.008, 3.0),
    128: _Tile(128, 128, 3, 3, 0.009, 5.0),
}
_FP8_TILES = {
    16: _Tile(256, 256, 5, 5, 0.004, 1.5),
    32: _Tile(256, 256, 5, 5, 0.004, 2.0),
    64: _Tile(256, 256, 4, 4, 0.004, 3.0),
    128: _Tile(128, 128, 6, 6, 0.0045, 5.0),
    256: _Tile(128, 128, 4, 4, 0.0055, 10.0),
}
# A chunk is one group, whose sums take as many registers again.
_GROUPED_FP8_TILES = {n: _Tile(128, 128, 6, 6, *tile[4:]) for n, tile in _FP8_TILES.items() if n <= 128}
_TILES = {"4-bit": _INT4_TILES, "float": _FLOAT_TILES, "fp8": _FP8_TILES, "grouped fp8": _GROUPED_FP8_TILES}
MOST_FLOAT_TOKENS = max(_FLOAT_TILES)
_ROWS = gl.constexpr(128)
_STEP = gl.constexpr(32)  # the inputs that are dequantized at a time
_LAG = gl.constexpr(2)  # the steps in flight meanwhile; at most a piece


@cache
def _quickest(kind: str, tokens: int, outputs: int, inputs: int, processors: int) -> tuple[int, _Tile, int]:
    """A tile's tokens, feed and splits. Few tiles leave processors idle, but narrow ones and splits cost time."""

    def time(choice: tuple[int, _Tile, int]) -> float:
        width, tile, splits = choice
        rounds = -(-(-(-tokens // width) * -(-outputs // _ROWS.value) * splits) // processors)
        chunks = -(-inputs // (tile.chunk * splits))
        return rounds * (1 + chunks * tile.chunk * tile.per_input + tile.per_split * (splits > 1) * (1 + splits / 16))

    return min(((*tile, splits) for tile in _TILES[kind].items() for splits in range(1, 9)), key=time)


def matmul(product: Product) -> Tensor:
    weight, (outputs, inputs) = product.weight, product.weight.shape
    if isinstance(weight, Fp8Weight):
        x, token_scales = normalize_to_fp8(product.x, product.norm)
        kind, row_scales = ("fp8", weight.scales) if weight.by_row else ("grouped fp8", None)
    else:
        x, token_scales, row_scales = normalize(product.x, product.norm), None, None
        kind = "4-bit" if isinstance(weight, Int4Weight) else "float"
    processors, rows = gpu_of(x.device).processors, _ROWS.value
    # Lengths share settings by powers of two, so that few kernels are ever compiled.
    tokens, tile, splits = _quickest(kind, min(1 << (len(x) - 1).bit_length(), 2048), outputs, inputs, processors)
    tiles = -(-len(x) // tokens) * -(-outputs // rows)
    out, (matrix, groups) = product.new_result(), describe_weight(weight, rows, tile.chunk)
    chunks, codebook = -(-inputs // tile.chunk), getattr(weight, "codebook", None)
    launch(
        _matmul,
        processors,
        x.device,
        *(matrix, groups if row_scales is None else None, describe(x, [tokens, tile.piece])),
        After(row_scales, token_scales, product.bias, product.residual, out),
        split_scratch(2 * tiles, splits, rows // 2 * tokens, x.device),
        *(len(x), Work(outputs, chunks, tokens, splits, product.gated, len(x) <= 256, codebook)),
        *(tile.weight_stages, tile.token_stages),
        num_warps=4,
        maxnreg=168,
    )
    return out


@gluon.jit
def _jobs(tokens: gl.tensor, WORK: gl.constexpr) -> gl.tensor:
    return gl.cdiv(tokens, WORK.tile_tokens) * gl.cdiv(WORK.outputs, _ROWS) * WORK.splits


@gluon.jit
def _locate(tokens: gl.tensor, WORK: gl.constexpr, job: gl.tensor) -> tuple:
    """A job's first token and row, and its range of chunks.

    Jobs that run together form a block of a few token tiles by a few row tiles, and so share both through L2.
    """
    ROW_TILES: gl.constexpr = (WORK.outputs + _ROWS - 1) // _ROWS
    tile, split = job // WORK.splits, job % WORK.splits
    i, j = tl.swizzle2d(
        tile // ROW_TILES, tile % ROW_TILES, gl.cdiv(tokens, WORK.tile_tokens), gl.to_tensor(ROW_TILES), 8
    )
    first_chunk, end_chunk = split * WORK.chunks // WORK.splits, (split + 1) * WORK.chunks // WORK.splits
    return i * WORK.tile_tokens, j * _ROWS, first_chunk, end_chunk


@gluon.jit
def _produce_weights(
    ring: WeightRing, matrix: gl.tensor, groups: gl.tensor, tokens: gl.tensor, WORK: gl.constexpr
) -> None:
    turn = 0
    for job in range(gl.program_id(0), _jobs(tokens, WORK), gl.num_programs(0)):
        _, row, first_chunk, end_chunk = _locate(tokens, WORK, job)
        for chunk in range(first_chunk, end_chunk):
            send_weights(ring, turn, matrix, groups, row, chunk, WORK.once)
            turn += 1


@gluon.jit
def _produce_tokens(stream: Stream, x: gl.tensor, tokens: gl.tensor, WORK: gl.constexpr, PIECES: gl.constexpr) -> None:
    await_inputs()
    turn = 0
    for job in range(gl.program_id(0), _jobs(tokens, WORK), gl.num_programs(0)):
        token, _, first_chunk, end_chunk = _locate(tokens, WORK, job)
        for piece in range(first_chunk * PIECES, end_chunk * PIECES):
            stage = reserve(stream.channel, turn)
            landed = send(stream.channel, stage, x.block_type.nbytes)
            async_load(x, [token, piece * x.block_type.shape[1]], landed, stream.tiles.index(stage))
            turn += 1


@gluon.jit
def _read_words(ring: WeightRing, stage: gl.tensor, FIRST: gl.constexpr, ROWS: gl.constexpr) -> tuple:
    """The words of some of a stage's rows, and beside each its group."""
    WORDS: gl.constexpr = ring.matrix.shape[2]
    GROUPS: gl.constexpr = ring.groups.shape[1]
    words = ring.matrix.index(stage).slice(FIRST, ROWS).load(word_layout(ROWS, WORDS, 4, 1, WORDS))
    words = words.reshape([ROWS, GROUPS, WORDS // GROUPS])
    by_group: gl.constexpr = gl.SliceLayout(2, words.permute([1, 0, 2]).type.layout)
    groups = ring.groups.index(stage).slice(FIRST, ROWS, dim=1).load(by_group)[:, :, None].permute([1, 0, 2])
    return gl.broadcast(words, gl.convert_layout(groups, words.type.layout, assert_trivial=True))


@gluon.jit
def _pieces(words: gl.tensor, COUNT: gl.constexpr) -> tuple:
    """Cut [rows, ...] into COUNT runs of inputs, each [rows, 1, words]. No data moves."""
    ROWS: gl.constexpr = words.shape[0]
    if COUNT == 1:
        return (words.reshape([ROWS, 1, words.numel // ROWS]),)
    else:
        front, back = gl.split(words.reshape([ROWS, 2, words.numel // ROWS // 2]).permute([0, 2, 1]))
        return _pieces(front, COUNT // 2) + _pieces(back, COUNT // 2)


@gluon.jit
def _add_codes(
    y: gl.tensor, ring: WeightRing, x: Stream, turn: gl.tensor, FIRST_ROW: gl.constexpr, CODEBOOK: gl.constexpr
) -> gl.tensor:
    """Add one chunk into y [rows, tokens]. It ends with nothing in flight, or ptxas would serialize the loop."""
    ROWS: gl.constexpr = y.shape[0]
    STEPS: gl.constexpr = ring.matrix.shape[2] * 8 // _STEP
    PER_PIECE: gl.constexpr = x.tiles.shape[2] // _STEP
    operand: gl.constexpr = gl.DotOperandLayout(0, y.type.layout, 2)
    all_words, all_groups = _read_words(ring, receive(ring.channel, turn), FIRST_ROW, ROWS)
    words, groups = _pieces(all_words, STEPS), _pieces(all_groups, STEPS)
    sums, piece = y, turn * (STEPS // PER_PIECE)
    weights: gl.tuple = ()
    for i in gl.static_range(STEPS):
        weights += (relabel(dequantize(words[i], groups[i], x.tiles.dtype, CODEBOOK), operand),)
        if i % PER_PIECE == 0:
            columns = x.tiles.index(receive(x.channel, piece + i // PER_PIECE))
        sums = warpgroup_mma(
            weights[i], columns.slice(i % PER_PIECE * _STEP, _STEP, 1).permute((1, 0)), sums, is_async=True
        )
        if i == 0:
            release_after_loads(ring.channel, turn)
        if i >= _LAG:
            warpgroup_mma_wait(_LAG, (weights[i - _LAG],))  # naming an operand keeps its registers intact until now
            if (i - _LAG + 1) % PER_PIECE == 0:
                release(x.channel, piece + (i - _LAG) // PER_PIECE)
    y = warpgroup_mma_wait(0, (sums,) + weights[STEPS - _LAG :])[0]
    release(x.channel, piece + STEPS // PER_PIECE - 1)
    return y


@gluon.jit
def _add_floats(y: gl.tensor, ring: WeightRing, x: Stream, turn: gl.tensor, FIRST_ROW: gl.constexpr) -> gl.tensor:
    GROUPED: gl.constexpr = ring.groups.dtype == gl.float32
    stage = receive(ring.channel, turn)
    weights, columns = ring.matrix.index(stage).slice(FIRST_ROW, y.shape[0]), x.tiles.index(receive(x.channel, turn))
    sums = warpgroup_mma(weights, columns.permute((1, 0)), y, use_acc=not GROUPED, is_async=True)
    if GROUPED:
        scales = ring.groups.index(stage).slice(FIRST_ROW, y.shape[0], dim=1).permute((1, 0)).load(y.type.layout)
        y += scales * warpgroup_mma_wait(0, (sums,))
        release_after_loads(ring.channel, turn)
    else:
        y = warpgroup_mma_wait(0, (sums,))
        release(ring.channel, turn)
    release(x.channel, turn)
    return y


@gluon.jit
def _sum_splits(y: gl.tensor, scratch: gl.tuple, tile: gl.tensor, split: gl.tensor, SPLITS: gl.constexpr) -> tuple:
    """Sums travel in the order of the registers that hold them, so that a warp moves whole cache lines."""
    ROWS: gl.constexpr = y.shape[0]
    TOKENS: gl.constexpr = y.shape[1]
    flat = y.reshape([ROWS // 16, 2, 8, TOKENS // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([ROWS * TOKENS])
    last, flat = sum_splits(flat, gl.arange(0, ROWS * TOKENS, flat.type.layout), scratch, tile, split, SPLITS)
    total = flat.reshape([TOKENS // 8, ROWS // 16, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5]).reshape([ROWS, TOKENS])
    return last, gl.convert_layout(total, y.type.layout, assert_trivial=True)


@gluon.jit
def _finish(
    y: gl.tensor, after: After, tokens: gl.tensor, WORK: gl.constexpr, first_token: gl.tensor, first_row: gl.tensor
) -> None:
    """Deliver sums [rows, tokens]."""
    ROWS: gl.constexpr = y.shape[0]
    PAIR: gl.constexpr = 2 if WORK.gated else 1
    by_token: gl.constexpr = gl.BlockedLayout([1, 8], [256 // ROWS, ROWS // 8], [4, 1], [1, 0])
    output = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, y.type.layout))[:, None]
    if after.row_scales is not None:
        y *= gl.load(after.row_scales + output, output < WORK.outputs)
    if after.token_scales is not None:
        token = first_token + gl.arange(0, WORK.tile_tokens, gl.SliceLayout(0, y.type.layout))[None, :]
        y *= gl.load(after.token_scales + token, token < tokens)
    y = add_bias(y, after.bias, output, WORK.outputs)
    result = gl.convert_layout(y.to(after.out.dtype.element_ty).permute([1, 0]), by_token)
    if WORK.gated:
        result = gate(result)
    token = first_token + gl.arange(0, WORK.tile_tokens, gl.SliceLayout(1, result.type.layout))
    column = first_row // PAIR + gl.arange(0, ROWS // PAIR, gl.SliceLayout(0, result.type.layout))
    deliver(result, destination(after.out, after.residual, token, column, tokens, WORK.outputs // PAIR))


@gluon.jit
def _consume(
    ring: WeightRing,
    x: Stream,
    after: After,
    scratch: gl.tuple,
    tokens: gl.tensor,
    WORK: gl.constexpr,
    ME: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = _ROWS // 2
    TOKENS: gl.constexpr = WORK.tile_tokens
    CODEBOOK: gl.constexpr = WORK.codebook
    CODED: gl.constexpr = ring.matrix.dtype == gl.int32
    await_inputs()
    turn = 0
    for job in range(gl.program_id(0), _jobs(tokens, WORK), gl.num_programs(0)):
        first_token, first_row, first_chunk, end_chunk = _locate(tokens, WORK, job)
        y = gl.zeros([ROWS, TOKENS], gl.float32, mma_layout(TOKENS, x.tiles.dtype))
        for _chunk in range(first_chunk, end_chunk):
            if CODED:
                y = _add_codes(y, ring, x, turn, ME * ROWS, CODEBOOK)
            else:
                y = _add_floats(y, ring, x, turn, ME * ROWS)
            turn += 1
        last = True
        if WORK.splits > 1:
            last, y = _sum_splits(y, scratch, job // WORK.splits * 2 + ME, job % WORK.splits, WORK.splits)
        if last:
            sums = y * (1 / weight_unit(x.tiles.dtype, CODEBOOK)) if CODED else y
            _finish(sums, after, tokens, WORK, first_token, first_row + ME * ROWS)


@gluon.jit(do_not_specialize=["tokens"])
def _matmul(
    matrix: gl.tensor,
    groups: gl.tensor,
    x: gl.tensor,
    after: After,
    scratch: gl.tuple,
    tokens: gl.tensor,
    WORK: gl.constexpr,
    WEIGHT_STAGES: gl.constexpr,
    TOKEN_STAGES: gl.constexpr,
) -> None:
    admit_next_kernel()
    PIECES: gl.constexpr = matrix.block_type.shape[1] * 8 // x.block_type.shape[1] if matrix.dtype == gl.int32 else 1
    ring = weight_ring(matrix, groups, WEIGHT_STAGES, 2)
    stream = Stream(stages_for(x, TOKEN_STAGES), open_channel(TOKEN_STAGES, 2))
    gl.warp_specialize(
        [
            (_consume, (ring, stream, after, scratch, tokens, WORK, 0)),
            (_consume, (ring, stream, after, scratch, tokens, WORK, 1)),
            (_produce_weights, (ring, matrix, groups, tokens, WORK)),
            (_produce_tokens, (stream, x, tokens, WORK, PIECES)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )
