"""From `Int4Weight`'s words to 16-bit weights."""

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
    setup = f"mov.b32 {{s, z}}, $9; mov.b32 ss, {{s, s}}; mov.b32 zz, {{z, z}}; mov.b32 t, {magic}; add.{kind} zz, zz, t;"
    pairs = (
        f"shr.u32 t, $8, {4 * i}; lop3.b32 t, t, 0x000f000f, {magic}, 0xea;"
        f"sub.{kind} t, t, zz; mul.{kind} t, t, ss; mov.b32 {{${2 * i}, ${2 * i + 1}}}, t;"
        for i in range(4)
    )
    return f"{{ .reg .b16 s, z; .reg .b32 t, ss, zz; {setup} {''.join(pairs)} }}"


@triton.jit
def _weight(words: tl.tensor, scale: tl.tensor, zero: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return (((words >> SHIFT & 15).to(tl.float32) - zero.to(tl.float32)) * scale.to(tl.float32)).to(scale.dtype)


@triton.jit
def dequantize(words: tl.tensor, groups: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Weights [rows, inputs] from words [rows, groups, words of a group] and groups [rows, groups, 1].

    A group is its scale and zero point read as one integer.
    """
    if dtype != tl.float32 and on_nvidia_sm90():
        operands: tl.constexpr = "=h," * 8 + "r,r"
        w = tl.inline_asm_elementwise(_eight_weights(dtype), operands, [words, groups], (tl.int16,) * 8, True, 1)
    else:
        half: tl.constexpr = tl.int32 if dtype == tl.float32 else tl.int16
        scale = groups.to(half).to(dtype, bitcast=True)
        zero = (groups >> dtype.primitive_bitwidth).to(half).to(dtype, bitcast=True)
        w = ()
        for i in tl.static_range(8):
            w += (_weight(words, scale, zero, i // 2 * 4 + i % 2 * 16),)
    low = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    high = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    # [row, 32 inputs, word, pair, lane] to the inputs' natural order. In a tensor core's layout this moves nothing.
    ROWS: tl.constexpr = words.shape[0]
    weights = tl.join(low, high).to(dtype, bitcast=True).reshape([ROWS, words.numel // ROWS // 4, 4, 4, 2])
    return weights.permute([0, 1, 3, 2, 4]).reshape([ROWS, words.numel // ROWS * 8])
