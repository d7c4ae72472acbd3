"""From `Int4Weight`'s words to 16-bit operands for the tensor cores."""

import triton
import triton.language as tl

from fuselane.kernels.toolchain import on_nvidia_sm90


@triton.constexpr_function
def _eight_weights(dtype: tl.dtype) -> str:
    """PTX for a word's eight weights, in 15 instructions and with no integer conversion.

    A code set into the mantissa of 128 (bf16) or 1024 (fp16) reads as that number plus the code. Subtracting the
    number plus the zero point is exact, so the only rounding is the product with the scale.
    """
    kind, magic = ("bf16x2", "0x43004300") if dtype == tl.bfloat16 else ("f16x2", "0x64006400")
    group = f"mov.b32 {{s, z}}, $9; mov.b32 ss, {{s, s}}; mov.b32 zz, {{z, z}}; mov.b32 t, {magic};"
    pairs = (
        f"shr.u32 t, $8, {4 * i}; lop3.b32 t, t, 0x000f000f, {magic}, 0xea;"
        f"sub.{kind} t, t, zz; mul.{kind} t, t, ss; mov.b32 {{${2 * i}, ${2 * i + 1}}}, t;"
        for i in range(4)
    )
    return f"{{ .reg .b16 s, z; .reg .b32 t, ss, zz; {group} add.{kind} zz, zz, t; {''.join(pairs)} }}"


_EIGHT_CODES = tl.constexpr(
    "{ .reg .b32 t, high; shr.u32 high, $8, 8;"
    "and.b32 t, $8, 0x000f000f; mov.b32 {$0, $1}, t; and.b32 t, $8, 0x00f000f0; mov.b32 {$2, $3}, t;"
    "and.b32 t, high, 0x000f000f; mov.b32 {$4, $5}, t; and.b32 t, high, 0x00f000f0; mov.b32 {$6, $7}, t; }"
)
_EIGHT_RESULTS = tl.constexpr("=h," * 8)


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
def dequantize(words: tl.tensor, groups: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Weights [rows, inputs] from words [rows, groups, words of a group] and groups [rows, groups, 1]."""
    if dtype != tl.float32 and on_nvidia_sm90():
        operands: tl.constexpr = _EIGHT_RESULTS + "r,r"
        w = tl.inline_asm_elementwise(_eight_weights(dtype), operands, [words, groups], (tl.int16,) * 8, True, 1)
    else:
        scale, zero = scale_and_zero(groups, dtype)
        w = ()
        for i in tl.static_range(8):
            w += ((((words >> i // 2 * 4 + i % 2 * 16 & 15).to(tl.float32) - zero) * scale).to(dtype),)
    return _in_order(w, dtype)


@triton.jit
def bare_codes(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The codes [rows, inputs] as floats, in 5 instructions a word, for a kernel that scales sums instead of weights.

    A float's lowest bit patterns are the multiples of its smallest value, so a nibble needs only masking, and may
    stay in the upper half of its byte. `lift` makes up for both.
    """
    w = tl.inline_asm_elementwise(_EIGHT_CODES, _EIGHT_RESULTS + "r", [words], (tl.int16,) * 8, True, 1)
    return _in_order(w, dtype)


@triton.jit
def lift(column: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The power of two for activations that meet `bare_codes`. It keeps bf16's products within fp32's range."""
    return tl.where(column & 8 == 0, 1.0, 1 / 16) * (2.0**64 if dtype == tl.bfloat16 else 1.0)


@triton.constexpr_function
def code_unit(dtype: tl.dtype) -> float:
    """What a bare code of 1 times a lifted activation of 1 comes to."""
    return 2.0 ** (64 - 133) if dtype == tl.bfloat16 else 2.0**-24
