"""From `Int4Weight`'s words to 16-bit operands for the tensor cores."""

import struct

import triton
import triton.language as tl

from fuselane.kernels.parts.lookup import look_up
from fuselane.kernels.toolchain import on_nvidia_sm90

# A float's lowest bit patterns are the multiples of its smallest value. So a nibble needs only masking to become a
# number, with no integer conversion, and may even stay in the upper half of its byte, where it counts 16 times.
_PAIRS = [f"and.b32 t, {word}, {mask};" for word in ("$8", "high") for mask in ("0x000f000f", "0x00f000f0")]


def _ptx(setup: str, pairs: list[str]) -> str:
    """A block that makes the eight results of word $8, each pair of them in t."""
    steps = "".join(f"{pair} mov.b32 {{${2 * i}, ${2 * i + 1}}}, t;" for i, pair in enumerate(pairs))
    return f"{{ .reg .b16 s, z; .reg .b32 t, high, ss, zz, s0, s1; shr.u32 high, $8, 8; {setup} {steps} }}"


def _bf16_times(result: str, x: str, power_of_two: float) -> str:
    bits = int.from_bytes(struct.pack(">f", power_of_two)[:2] * 2)
    return f"mov.b32 t, {bits:#x}; mul.bf16x2 {result}, {x}, t;"


_EIGHT_RESULTS = tl.constexpr("=h," * 8)
_EIGHT_CODES = tl.constexpr(_ptx("", _PAIRS))
_GROUP = "mov.b32 {s, z}, $9; mov.b32 ss, {s, s}; mov.b32 zz, {z, z};"

# bf16 takes one FMA a pair: code * scale - zero * scale. A code of 1 is 2^-133, and a scale cannot grow by all of that.
_BF16_UNIT = 2.0**-16
_SCALES = _bf16_times("s0", "ss", 2.0**133 * _BF16_UNIT) + _bf16_times("s1", "ss", 2.0**129 * _BF16_UNIT)
_OFFSET = _bf16_times("zz", "zz", -_BF16_UNIT) + "mul.bf16x2 zz, zz, ss;"
_FMAS = [f"{pair} fma.rn.bf16x2 t, t, s{i % 2}, zz;" for i, pair in enumerate(_PAIRS)]
_EIGHT_BF16 = tl.constexpr(_ptx(_GROUP + _SCALES + _OFFSET, _FMAS))

# fp16 lacks the range for that. Set into the mantissa of 1024, a code reads as 1024 + code.
_FP16_PAIR = "lop3.b32 t, t, 0x000f000f, 0x64006400, 0xea; sub.f16x2 t, t, zz; mul.f16x2 t, t, ss;"
_FP16_ZERO = "mov.b32 t, 0x64006400; add.f16x2 zz, zz, t;"
_EIGHT_FP16 = tl.constexpr(_ptx(_GROUP + _FP16_ZERO, [f"shr.u32 t, $8, {4 * i}; {_FP16_PAIR}" for i in range(4)]))


@triton.jit
def _in_order(w: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """[rows, inputs] from each word's eight results. In a tensor core's layout this moves nothing."""
    ROWS: tl.constexpr = w[0].shape[0]
    WORDS: tl.constexpr = w[0].numel // ROWS
    low = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    high = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    by_word = tl.join(low, high).to(dtype, bitcast=True).reshape([ROWS, WORDS // 4, 4, 4, 2])  # [.., word, pair, lane]
    return by_word.permute([0, 1, 3, 2, 4]).reshape([ROWS, WORDS * 8])


@triton.jit
def scale_and_zero(groups: tl.tensor, dtype: tl.constexpr) -> tuple:
    """In fp32, from groups that were read as one integer each."""
    half: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int16
    scale, zero = groups.to(half), (groups >> dtype.primitive_bitwidth).to(half)
    return scale.to(dtype, bitcast=True).to(tl.float32), zero.to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def dequantize(words: tl.tensor, groups: tl.tensor, dtype: tl.constexpr, CODEBOOK: tl.constexpr) -> tl.tensor:
    """Weights [rows, inputs] from words [rows, groups, words of a group] and groups [rows, groups, 1].

    They come multiplied by `weight_unit`. With a codebook, `groups` may be None, for the bare levels.
    """
    if CODEBOOK is not None:
        w = look_up(words, groups, dtype, CODEBOOK)
    elif dtype != tl.float32 and on_nvidia_sm90():
        ptx: tl.constexpr = _EIGHT_BF16 if dtype == tl.bfloat16 else _EIGHT_FP16
        w = tl.inline_asm_elementwise(ptx, _EIGHT_RESULTS + "r,r", [words, groups], (tl.int16,) * 8, True, 1)
    else:
        scale, zero = scale_and_zero(groups, dtype)
        w = ()
        for i in tl.static_range(8):
            w += ((((words >> i // 2 * 4 + i % 2 * 16 & 15).to(tl.float32) - zero) * scale).to(dtype),)
    return _in_order(w, dtype)


@triton.constexpr_function
def weight_unit(dtype: tl.dtype, codebook: str | None) -> float:
    return _BF16_UNIT if codebook is None and dtype == tl.bfloat16 and on_nvidia_sm90() else 1.0


@triton.jit
def bare_codes(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The codes [rows, inputs] as tiny floats, in 5 instructions a word. See `lift` and `code_unit`."""
    w = tl.inline_asm_elementwise(_EIGHT_CODES, _EIGHT_RESULTS + "r", [words], (tl.int16,) * 8, True, 1)
    return _in_order(w, dtype)


@triton.jit
def lift(column: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The factor for activations that meet `bare_codes`: it evens out the nibbles, and keeps products in range."""
    return tl.where(column & 8 == 0, 1.0, 1 / 16) * (2.0**64 if dtype == tl.bfloat16 else 1.0)


@triton.constexpr_function
def code_unit(dtype: tl.dtype) -> float:
    """What a bare code of 1 times a lifted activation of 1 comes to."""
    return 2.0 ** (64 - 133) if dtype == tl.bfloat16 else 2.0**-24
