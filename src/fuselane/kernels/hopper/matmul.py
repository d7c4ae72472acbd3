"""An INT4 product for more than a few tokens.

Weights are dequantized straight into wgmma's register operand, and tokens lie along its other side, which may be
as narrow as 16. While the tensor cores work on 64 inputs, the warps dequantize the next 64.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from fuselane.kernels.hopper.dialect import async_load, barrier, describe
from fuselane.kernels.hopper.weights import describe_weight, fetch_weights, read_words, stages_for, weight_ring
from fuselane.kernels.parts.arrival import sum_splits
from fuselane.kernels.parts.int4 import dequantize
from fuselane.kernels.parts.products import add_bias, deliver, destination, gate, split_scratch
from fuselane.kernels.problems import Product
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch


class Settings(NamedTuple):
    tokens: int
    rows: int
    chunk: int
    stages: int
    warps: int
    splits: int


def settings_for(product: Product) -> Settings:
    tokens = product.x.shape[0]
    return Settings(min(max(triton.next_power_of_2(tokens), 16), 128), 128, 128, 3, 4, 2 if tokens <= 64 else 1)


def matmul(x: Tensor, product: Product) -> Tensor:
    """`x` is the product's, already normalized."""
    outputs, inputs = product.weight.shape
    tokens, rows, chunk, stages, warps, splits = settings_for(product)
    tiles = -(-x.shape[0] // tokens) * -(-outputs // rows)
    out = product.new_result()
    launch(
        _matmul,
        tiles * splits,
        x.device,
        *(*describe_weight(product.weight, rows, chunk), describe(x, [tokens, chunk])),
        *(product.bias, product.residual, out, split_scratch(tiles, splits, rows * tokens, x.device), x.shape[0]),
        *(inputs, outputs, product.gated, stages, splits),
        num_warps=warps,
    )
    return out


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
def _fetch_tokens(x: gl.tensor, stages: gl.tensor, ring: tuple, stage: gl.tensor, token: gl.tensor, chunk: gl.tensor) -> None:
    mbarrier.expect(ring.landed.index(stage), x.block_type.nbytes)
    async_load(x, [token, chunk * x.block_type.shape[1]], ring.landed.index(stage), stages.index(stage))


@gluon.jit(do_not_specialize=["tokens"])
def _matmul(
    matrix: gl.tensor,
    groups: gl.tensor,
    x: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    scratch: tuple,
    tokens: gl.tensor,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATED: gl.constexpr,
    STAGES: gl.constexpr,
    SPLITS: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = matrix.block_type.shape[0]
    TOKENS: gl.constexpr = x.block_type.shape[0]
    CHUNK: gl.constexpr = x.block_type.shape[1]
    CHUNKS: gl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, TOKENS, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, mma, 2)

    # Tiles that run together form a block of a few token tiles by a few row tiles, and so share both through L2.
    tile, split = gl.program_id(0) // SPLITS, gl.program_id(0) % SPLITS
    ROW_TILES: gl.constexpr = (OUTPUTS + ROWS - 1) // ROWS
    token_tile, row_tile = tl.swizzle2d(tile // ROW_TILES, tile % ROW_TILES, gl.cdiv(tokens, TOKENS), ROW_TILES, 8)
    first_token, first_row = token_tile * TOKENS, row_tile * ROWS
    first_chunk = split * CHUNKS // SPLITS
    steps = (split + 1) * CHUNKS // SPLITS - first_chunk

    ring = weight_ring(matrix, groups, STAGES, 2)
    activations = stages_for(x, STAGES)
    for early in range(gl.minimum(steps, STAGES)):
        fetch_weights(ring, matrix, groups, early, first_row, first_chunk + early)
    admit_next_kernel()
    await_inputs()
    for early in range(gl.minimum(steps, STAGES)):
        _fetch_tokens(x, activations, ring, early, first_token, first_chunk + early)

    sums = warpgroup_mma_init(gl.zeros([ROWS, TOKENS], gl.float32, mma))
    in_use = gl.zeros([ROWS, 64], x.dtype, operand)
    for step in range(steps):
        stage = step % STAGES
        mbarrier.wait(ring.landed.index(stage), step // STAGES & 1)
        all_words, all_groups = read_words(ring, stage, WARPS, 1)
        words, scales = _pieces(all_words, CHUNK // 64), _pieces(all_groups, CHUNK // 64)
        for piece in gl.static_range(CHUNK // 64):
            weights = gl.convert_layout(dequantize(words[piece], scales[piece], x.dtype), operand, assert_trivial=True)
            columns = activations.index(stage).slice(piece * 64, 64, dim=1).permute((1, 0))
            sums = warpgroup_mma(weights, columns, sums, is_async=True)
            warpgroup_mma_wait(1, (in_use,))  # naming the previous operand keeps its registers intact until now
            in_use = weights
            if piece == 0:
                if step > 0 and step - 1 + STAGES < steps:
                    barrier()  # every warp is done with the previous stage
                    freed, chunk = (step - 1) % STAGES, first_chunk + step - 1 + STAGES
                    fetch_weights(ring, matrix, groups, freed, first_row, chunk)
                    _fetch_tokens(x, activations, ring, freed, first_token, chunk)
    y, _ = warpgroup_mma_wait(0, (sums, in_use))

    row = gl.arange(0, ROWS, gl.SliceLayout(1, mma))[:, None]
    last = True
    if SPLITS > 1:
        last, y = sum_splits(y, row * TOKENS + gl.arange(0, TOKENS, gl.SliceLayout(0, mma))[None, :], scratch, SPLITS)
    if last:
        y = add_bias(y, bias, first_row + row, OUTPUTS)
        by_token: gl.constexpr = gl.BlockedLayout([1, 8], [256 // ROWS, ROWS // 8], [WARPS, 1], [1, 0])
        result = gl.convert_layout(y.to(x.dtype).permute([1, 0]), by_token)
        if GATED:
            result = gate(result)
        PAIR: gl.constexpr = 2 if GATED else 1
        token = first_token + gl.arange(0, TOKENS, gl.SliceLayout(1, result.type.layout))
        column = first_row // PAIR + gl.arange(0, ROWS // PAIR, gl.SliceLayout(0, result.type.layout))
        deliver(result, destination(out, residual, token, column, tokens, OUTPUTS // PAIR))
    for stage in gl.static_range(STAGES):
        mbarrier.invalidate(ring.landed.index(stage))
