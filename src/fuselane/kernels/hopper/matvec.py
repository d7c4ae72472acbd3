"""A product for up to eight tokens, which takes as long as its weights take to read.

So memory must never idle, even between kernels. A program asks for its weights before the previous kernel ends, and
is small enough to sit beside it. Its warps split the inputs, so that narrow tiles fill the GPU with no sums across
programs. The norm, bias, gate and residual all happen here.
"""

from dataclasses import dataclass

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from fuselane.kernels.hopper.channel import receive, release_after_loads
from fuselane.kernels.hopper.weights import WeightRing, describe_weight, send_weights, weight_ring, word_layout
from fuselane.kernels.parts.fp8 import is_fp8, widen
from fuselane.kernels.parts.int4 import bare_codes, code_unit, dequantize, lift, scale_and_zero
from fuselane.kernels.parts.products import add_bias, deliver, destination, gate, inverse_rms
from fuselane.kernels.problems import Product
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch
from fuselane.kernels.weights import Int4Weight

_WARPS = 8
_SHARE = 99_500  # bytes of a processor's shared memory: what is left beside attention's decode


@dataclass(frozen=True)
class Work:
    """What the kernel is compiled for."""

    inputs: int
    outputs: int
    gated: bool
    tokens: int  # rounded up to a power of two
    columns: int  # of the product, in which the tokens may repeat
    chunk: int  # the inputs in a stage
    codebook: str | None


def _staged_bytes(tokens: int, inputs: int) -> int:
    return 2 * (inputs + -inputs % 1024) << (tokens - 1).bit_length()


def fits(product: Product) -> bool:
    """Whether the tokens fit a tensor core's narrow side, and their activations a program's share of a processor.

    They pass through registers on their way to shared memory, and a norm holds them there for longer.
    """
    return len(product.x) <= 8 and _staged_bytes(*product.x.shape) <= (32 if product.norm else 56) << 10


def _stages(product: Product, columns: int, stage_bytes: int, shared_bytes: int) -> int:
    """Four, or three to keep to a share. An MLP's first product waits all through attention, so it takes more.

    That is whatever leaves room for the MLP's second, which has half as many inputs as this has outputs.
    """
    outputs, inputs = product.weight.shape

    def needs(inputs: int, stages: int) -> int:
        return _staged_bytes(len(product.x), inputs) + stages * stage_bytes + (columns << 10) + 128

    usual = 4 if needs(inputs, 4) <= _SHARE else 3
    if outputs < 4 * inputs:
        return usual
    room = shared_bytes - 1024 - max(needs(outputs // 2, 3), _SHARE)  # the hardware keeps 1 KB of each program's
    return max((room - needs(inputs, 0)) // stage_bytes, usual)


def matvec(product: Product) -> Tensor:
    """Every processor gets a program, even an idle one. Two fit, so the next kernel then finds one place on each."""
    x, weight, (outputs, inputs) = product.x, product.weight, product.weight.shape
    gpu, tokens = gpu_of(x.device), 1 << (len(x) - 1).bit_length()
    rows, chunk = 32 if isinstance(weight, Int4Weight) else 16, 512 if isinstance(weight, Tensor) else 1024  # 16 KB
    matrix, scales = describe_weight(weight, rows, chunk)
    groups = 0 if scales is None else scales.block_shape[0]
    # With one column and several groups a warp, Triton would give the groups overlapping sums.
    columns = max(tokens, 2) if groups > _WARPS else tokens
    stages = _stages(product, columns, (16 << 10) + 4 * rows * groups, gpu.shared_bytes)
    out = product.new_result()
    launch(
        _matvec,
        gpu.processors,
        x.device,
        *(matrix, scales, x, *(product.norm or (None, None)), product.bias, product.residual, out, len(x)),
        Work(inputs, outputs, product.gated, tokens, columns, chunk, getattr(weight, "codebook", None)),
        min(stages, -(-outputs // (rows * gpu.processors)) * -(-inputs // chunk)),
        num_warps=_WARPS,
        maxnreg=80,
    )
    return out


@gluon.constexpr_function
def _run(dtype: gl.dtype) -> int:
    """The neighbouring inputs that a thread takes, for a matrix of `dtype`: as many as fill a register."""
    return 4 if dtype.is_fp8() else 2


@gluon.constexpr_function
def _activation_layout(tokens: int, chunk: int, run: int) -> gl.SharedLinearLayout:
    """Shared memory in which the eight of each 32 inputs that one thread needs are 16 consecutive bytes."""
    low_bits = (0, 3, 4, 1, 2) if run == 2 else (0, 1, 4, 2, 3)
    inputs = [[0, 1 << bit] for bit in (*low_bits, *range(5, chunk.bit_length() - 1))]
    return gl.SharedLinearLayout(inputs[:5] + [[1 << bit, 0] for bit in range(tokens.bit_length() - 1)] + inputs[5:])


@gluon.jit
def _stage_activations(
    before: gl.tuple, tokens: gl.tensor, WORK: gl.constexpr, RUN: gl.constexpr, LIFTED: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Wait for x and put it, normalized, in shared memory as [chunks, TOKENS, CHUNK]."""
    x, norm, eps = before
    INPUTS: gl.constexpr = WORK.inputs
    TOKENS: gl.constexpr = WORK.tokens
    CHUNK: gl.constexpr = WORK.chunk
    CHUNKS: gl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    WARPS: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = gl.BlockedLayout([1, max(CHUNK // 32 // WARPS, 2)], [1, 32], [1, WARPS], [1, 0])
    token = gl.arange(0, TOKENS, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, CHUNK, gl.SliceLayout(0, layout))[None, :]
    gains: gl.tuple = ()
    parts: gl.tuple = ()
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
    staged = gl.allocate_shared_memory(parts[0].dtype, [CHUNKS, TOKENS, CHUNK], _activation_layout(TOKENS, CHUNK, RUN))
    for i in gl.static_range(CHUNKS):
        part = parts[i].to(gl.float32)
        if norm is not None:
            part *= factor * gains[i].to(gl.float32)
        if LIFTED:
            part *= lift(column, staged.dtype)
        staged.index(i).store(part.to(staged.dtype))
    return staged


@gluon.jit
def _columns(
    x: gl.shared_memory_descriptor, SPANS: gl.constexpr, COLUMNS: gl.constexpr, right: gl.constexpr
) -> gl.tensor:
    """A chunk of activations as the right operand [spans, inputs, columns]. Fewer tokens than that repeat."""
    TOKENS: gl.constexpr = x.shape[0]
    SPAN: gl.constexpr = x.shape[1] // SPANS
    # Running an operand's reshape backwards gives the layout in which to load it, so that no data moves after.
    like = gl.zeros([SPANS, SPAN, COLUMNS], x.dtype, right).permute([2, 0, 1])
    like = like.reshape([COLUMNS // TOKENS, TOKENS, SPANS * SPAN])
    columns, _ = gl.broadcast(x.load(gl.SliceLayout(0, like.type.layout))[None, :, :], like)
    return gl.convert_layout(columns.reshape([COLUMNS, SPANS, SPAN]).permute([1, 2, 0]), right, assert_trivial=True)


@gluon.jit
def _left(weights: gl.tensor, SPANS: gl.constexpr, mma: gl.constexpr, RUN: gl.constexpr = 2) -> gl.tensor:
    """Weights [rows, inputs] as the left operand [spans, rows, inputs]."""
    spans = weights.reshape([weights.shape[0], SPANS, weights.shape[1] // SPANS]).permute([1, 0, 2])
    return gl.convert_layout(spans, gl.DotOperandLayout(0, mma, RUN), assert_trivial=True)


@gluon.jit
def _add_floats(sums: gl.tensor, ring: WeightRing, stage: gl.tensor, columns: gl.tensor) -> gl.tensor:
    """In FP8, a span is a group."""
    RUN: gl.constexpr = _run(ring.matrix.dtype)
    SPANS: gl.constexpr = sums.shape[0]
    ROWS: gl.constexpr = sums.shape[1]
    SPAN: gl.constexpr = columns.shape[1]
    mma: gl.constexpr = sums.type.layout
    like = gl.zeros([SPANS, ROWS, SPAN], columns.dtype, gl.DotOperandLayout(0, mma, RUN))
    weights = ring.matrix.index(stage).load(like.permute([1, 0, 2]).reshape([ROWS, SPANS * SPAN]).type.layout)
    left = _left(widen(weights, columns.dtype), SPANS, mma, RUN)
    if is_fp8(weights.dtype):
        scales = ring.groups.index(stage).load(gl.SliceLayout(2, mma))[:, :, None]
        return sums + scales * mma_v2(left, columns, gl.zeros(sums.shape, gl.float32, mma))
    else:
        return mma_v2(left, columns, sums)


@gluon.jit
def _add_codes(
    sums: gl.tensor, ring: WeightRing, stage: gl.tensor, columns: gl.tensor, CODEBOOK: gl.constexpr
) -> gl.tensor:
    """A span is a group, and adds scale * (codes . x - zero * ones . x): far fewer instructions than dequantizing."""
    GROUPS: gl.constexpr = sums.shape[0]
    ROWS: gl.constexpr = sums.shape[1]
    COLUMNS: gl.constexpr = sums.shape[2]
    WORDS: gl.constexpr = ring.matrix.shape[2]
    mma: gl.constexpr = sums.type.layout
    words = ring.matrix.index(stage).load(word_layout(ROWS, WORDS, 1, gl.num_warps(), WORDS // GROUPS))
    groups = ring.groups.index(stage).load(gl.SliceLayout(2, mma))[:, :, None]
    codes = bare_codes(words, columns.dtype) if CODEBOOK is None else dequantize(words, None, columns.dtype, CODEBOOK)
    dots = mma_v2(_left(codes, GROUPS, mma), columns, gl.zeros(sums.shape, gl.float32, mma))
    if CODEBOOK is None:
        scale, zero = scale_and_zero(groups, columns.dtype)
        ones = gl.full([1, WORDS], 0x11111111, gl.int32, word_layout(1, WORDS, 1, gl.num_warps(), WORDS // GROUPS))
        ones = _left(bare_codes(ones, columns.dtype), GROUPS, mma)
        dots -= zero * mma_v2(ones, columns, gl.zeros([GROUPS, 1, COLUMNS], gl.float32, mma))
    else:
        scale = groups.to(gl.float32, bitcast=True)
    return sums + scale * dots


@gluon.jit
def _produce(ring: WeightRing, matrix: gl.tensor, groups: gl.tensor, WORK: gl.constexpr) -> None:
    ROWS: gl.constexpr = ring.matrix.shape[1]
    turn = 0
    for row in range(gl.program_id(0) * ROWS, WORK.outputs, gl.num_programs(0) * ROWS):
        for chunk in range(gl.cdiv(WORK.inputs, WORK.chunk)):
            send_weights(ring, turn, matrix, groups, row, chunk, ONCE=True)
            turn += 1


@gluon.jit
def _consume(ring: WeightRing, before: gl.tuple, after: gl.tuple, tokens: gl.tensor, WORK: gl.constexpr) -> None:
    OUTPUTS: gl.constexpr = WORK.outputs
    COLUMNS: gl.constexpr = WORK.columns
    WARPS: gl.constexpr = gl.num_warps()
    ROWS: gl.constexpr = ring.matrix.shape[1]
    PAIR: gl.constexpr = 2 if WORK.gated else 1
    CODEBOOK: gl.constexpr = WORK.codebook
    CODED: gl.constexpr = ring.matrix.dtype == gl.int32
    LIFTED: gl.constexpr = CODED and CODEBOOK is None
    RUN: gl.constexpr = _run(ring.matrix.dtype)
    SPANS: gl.constexpr = ring.groups.shape[1] if CODED else WARPS
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    by_output: gl.constexpr = gl.BlockedLayout([1, PAIR], [1, 32], [WARPS, 1], [1, 0])
    by_column: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    gathered: gl.constexpr = gl.BlockedLayout([1, 1, PAIR], [1, 1, 32], [1, WARPS, 1], [2, 1, 0])

    activations = _stage_activations(before, tokens, WORK, RUN, LIFTED)
    UNROLL: gl.constexpr = 2 - activations.shape[0] % 2 if CODEBOOK is None else 1  # its lookups fill the registers
    turn = 0
    for row in range(gl.program_id(0) * ROWS, OUTPUTS, gl.num_programs(0) * ROWS):
        token = gl.arange(0, COLUMNS, gl.SliceLayout(1, by_column))
        column = row // PAIR + gl.arange(0, ROWS // PAIR, gl.SliceLayout(0, by_column))
        to = destination(after[2], after[1], token, column, tokens, OUTPUTS // PAIR)
        sums = gl.zeros([SPANS, ROWS, COLUMNS], gl.float32, mma)
        for chunk in range(0, activations.shape[0], UNROLL):
            for i in gl.static_range(UNROLL):
                columns = _columns(activations.index(chunk + i), SPANS, COLUMNS, gl.DotOperandLayout(1, mma, RUN))
                if CODED:
                    sums = _add_codes(sums, ring, receive(ring.channel, turn), columns, CODEBOOK)
                else:
                    sums = _add_floats(sums, ring, receive(ring.channel, turn), columns)
                release_after_loads(ring.channel, turn)
                turn += 1
        by_warp = gl.sum(sums.reshape([SPANS // WARPS, WARPS, ROWS, COLUMNS]), 0).permute([0, 2, 1])
        y = gl.convert_layout(gl.sum(gl.convert_layout(by_warp, gathered), 0), by_output)
        if LIFTED:
            y *= 1 / code_unit(activations.dtype)
        y = add_bias(y, after[0], row + gl.arange(0, ROWS, gl.SliceLayout(0, by_output))[None, :], OUTPUTS)
        deliver(gl.convert_layout(gate(y) if WORK.gated else y, by_column), to)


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
    WORK: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    admit_next_kernel()
    ring = weight_ring(matrix, groups, STAGES, 1)
    gl.warp_specialize(
        [
            (_consume, (ring, (x, norm, eps), (bias, residual, out), tokens, WORK)),
            (_produce, (ring, matrix, groups, WORK)),
        ],
        [1],
        [32],
    )
