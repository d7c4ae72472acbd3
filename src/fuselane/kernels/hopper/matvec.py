"""A product for up to eight tokens, which takes as long as its weights take to read.

So memory must never idle, even between kernels. A program asks for its weights before the previous kernel ends, and
is small enough to sit beside it. Its warps split the inputs, so that narrow tiles fill the GPU with no sums across
programs. The norm, bias, gate and residual all happen here.
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from fuselane.kernels.hopper.channel import receive, release
from fuselane.kernels.hopper.weights import WeightRing, describe_weight, read_words, send_weights, weight_ring
from fuselane.kernels.parts.int4 import dequantize
from fuselane.kernels.parts.products import add_bias, deliver, destination, gate, inverse_rms
from fuselane.kernels.problems import Int4Weight, Product
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch


class Settings(NamedTuple):
    rows: int
    chunk: int
    stages: int
    warps: int
    per_processor: int
    registers: int


def fits(product: Product) -> bool:
    """Whether the tokens fit a tensor core's narrow side, and their activations shared memory."""
    tokens, inputs = product.x.shape
    return tokens <= 8 and triton.next_power_of_2(tokens) * inputs <= 32 << 10


def settings_for(product: Product) -> Settings:
    return Settings(32, 1024 if isinstance(product.weight, Int4Weight) else 256, 4, 8, 1, 72)


def matvec(product: Product) -> Tensor:
    x, (outputs, inputs) = product.x, product.weight.shape
    rows, chunk, stages, warps, per_processor, registers = settings_for(product)
    tiles = -(-outputs // rows)
    turns = -(-tiles // (per_processor * gpu_of(x.device).processors))
    out = product.new_result()
    launch(
        _matvec,
        -(-tiles // turns),
        x.device,
        *describe_weight(product.weight, rows, chunk),
        *(x, *(product.norm or (None, None)), product.bias, product.residual, out, x.shape[0]),
        *(inputs, outputs, product.gated, triton.next_power_of_2(x.shape[0]), chunk),
        min(stages, turns * -(-inputs // chunk)),
        num_warps=warps,
        maxnreg=registers,
    )
    return out


@gluon.constexpr_function
def _activation_layout(tokens: int, chunk: int) -> gl.SharedLinearLayout:
    """Shared memory in which the eight of each 32 inputs that one thread needs are 16 consecutive bytes."""
    inputs = [[0, 1 << bit] for bit in (0, 3, 4, 1, 2, *range(5, chunk.bit_length() - 1))]
    return gl.SharedLinearLayout(inputs[:5] + [[1 << bit, 0] for bit in range(tokens.bit_length() - 1)] + inputs[5:])


@gluon.jit
def _stage_activations(
    x: gl.tensor,
    norm: gl.tensor,
    eps: gl.tensor,
    tokens: gl.tensor,
    INPUTS: gl.constexpr,
    TOKENS: gl.constexpr,
    CHUNK: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """Wait for x and put it, normalized, in shared memory as [chunks, TOKENS, CHUNK]."""
    CHUNKS: gl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    WARPS: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = gl.BlockedLayout([1, max(CHUNK // 32 // WARPS, 2)], [1, 32], [1, WARPS], [1, 0])
    token = gl.arange(0, TOKENS, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, CHUNK, gl.SliceLayout(0, layout))[None, :]
    gains, parts = (), ()
    if norm is not None:
        for i in gl.static_range(CHUNKS):
            gains += (gl.load(norm + i * CHUNK + column, column < INPUTS - i * CHUNK, 0),)
    await_inputs()
    x += gl.minimum(token, tokens - 1) * INPUTS + column
    for i in gl.static_range(CHUNKS):
        parts += (gl.load(x + i * CHUNK, column < INPUTS - i * CHUNK, 0),)
    if norm is not None:
        squares = gl.zeros([TOKENS, CHUNK], gl.float32, layout)
        for i in gl.static_range(CHUNKS):
            squares += parts[i].to(gl.float32) * parts[i].to(gl.float32)
        factor = inverse_rms(squares, INPUTS, eps)
    staged = gl.allocate_shared_memory(parts[0].dtype, [CHUNKS, TOKENS, CHUNK], _activation_layout(TOKENS, CHUNK))
    for i in gl.static_range(CHUNKS):
        part = parts[i]
        if norm is not None:
            part = (part.to(gl.float32) * factor * gains[i].to(gl.float32)).to(part.dtype)
        staged.index(i).store(part)
    return staged


@gluon.jit
def _multiply(sums: gl.tensor, ring: WeightRing, stage: gl.tensor, x: gl.shared_memory_descriptor) -> gl.tensor:
    """Add one chunk into sums [warps, rows, 8]. Fewer than eight tokens repeat across the columns."""
    WARPS: gl.constexpr = sums.shape[0]
    ROWS: gl.constexpr = sums.shape[1]
    TOKENS: gl.constexpr = x.shape[0]
    SPAN: gl.constexpr = x.shape[1] // WARPS
    left: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, sums.type.layout, 2)
    # Running an operand's reshape backwards gives the layout in which to load it, so that no data moves after.
    like_x = gl.zeros([WARPS, SPAN, 8], x.dtype, right).permute([2, 0, 1]).reshape([8 // TOKENS, TOKENS, WARPS * SPAN])
    columns, _ = gl.broadcast(x.load(gl.SliceLayout(0, like_x.type.layout))[None, :, :], like_x)
    columns = gl.convert_layout(columns.reshape([8, WARPS, SPAN]).permute([1, 2, 0]), right, assert_trivial=True)
    if ring.matrix.dtype == x.dtype:
        like_w = gl.zeros([WARPS, ROWS, SPAN], x.dtype, left).permute([1, 0, 2]).reshape([ROWS, WARPS * SPAN])
        weights = ring.matrix.index(stage).load(like_w.type.layout)
    else:
        words, groups = read_words(ring, stage, 0, ROWS, 1)
        weights = dequantize(words, groups, x.dtype)
    weights = gl.convert_layout(weights.reshape([ROWS, WARPS, SPAN]).permute([1, 0, 2]), left, assert_trivial=True)
    return mma_v2(weights, columns, sums)


@gluon.jit
def _produce(ring: WeightRing, matrix: gl.tensor, groups: gl.tensor, CHUNKS: gl.constexpr, OUTPUTS: gl.constexpr) -> None:
    ROWS: gl.constexpr = ring.matrix.shape[1]
    turn = 0
    for row in range(gl.program_id(0) * ROWS, OUTPUTS, gl.num_programs(0) * ROWS):
        for chunk in range(CHUNKS):
            send_weights(ring, turn, matrix, groups, row, chunk)
            turn += 1


@gluon.jit
def _consume(
    ring: WeightRing,
    before: gl.tuple,
    after: gl.tuple,
    tokens: gl.tensor,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATED: gl.constexpr,
    TOKENS: gl.constexpr,
    CHUNK: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = ring.matrix.shape[1]
    PAIR: gl.constexpr = 2 if GATED else 1
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    by_output: gl.constexpr = gl.BlockedLayout([1, PAIR], [2, 16], [WARPS, 1], [1, 0])
    by_column: gl.constexpr = gl.BlockedLayout([1, 1], [2, 16], [WARPS, 1], [1, 0])
    gathered: gl.constexpr = gl.BlockedLayout([WARPS, 1, PAIR], [1, 2, 16], [1, WARPS, 1], [2, 1, 0])

    activations = _stage_activations(before[0], before[1], before[2], tokens, INPUTS, TOKENS, CHUNK)
    turn = 0
    for row in range(gl.program_id(0) * ROWS, OUTPUTS, gl.num_programs(0) * ROWS):
        token = gl.arange(0, 8, gl.SliceLayout(1, by_column))
        column = row // PAIR + gl.arange(0, ROWS // PAIR, gl.SliceLayout(0, by_column))
        to = destination(after[2], after[1], token, column, tokens, OUTPUTS // PAIR)
        sums = gl.zeros([WARPS, ROWS, 8], gl.float32, mma)
        for chunk in range(activations.shape[0]):
            sums = _multiply(sums, ring, receive(ring.channel, turn), activations.index(chunk))
            release(ring.channel, turn)
            turn += 1
        y = gl.convert_layout(gl.sum(gl.convert_layout(sums.permute([0, 2, 1]), gathered), 0), by_output)
        y = add_bias(y, after[0], row + gl.arange(0, ROWS, gl.SliceLayout(0, by_output))[None, :], OUTPUTS)
        deliver(gl.convert_layout(gate(y) if GATED else y, by_column), to)


@gluon.jit(do_not_specialize=["tokens"])
def _matvec(
    matrix: gl.tensor,
    groups: gl.tensor,
    x: gl.tensor,
    norm: gl.tensor,
    eps: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATED: gl.constexpr,
    TOKENS: gl.constexpr,
    CHUNK: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    admit_next_kernel()
    ring = weight_ring(matrix, groups, STAGES, 1)
    gl.warp_specialize(
        [
            (_consume, (ring, (x, norm, eps), (bias, residual, out), tokens, INPUTS, OUTPUTS, GATED, TOKENS, CHUNK)),
            (_produce, (ring, matrix, groups, (INPUTS + CHUNK - 1) // CHUNK, OUTPUTS)),
        ],
        [1],
        [24],
    )
