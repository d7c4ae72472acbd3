"""From the words of an `Int4Weight` to its codebook's levels, with no table in memory."""

import torch
import triton
import triton.language as tl

from fuselane.kernels.codebooks import CODEBOOKS
from fuselane.kernels.toolchain import on_nvidia


def _table(levels: tuple[float, ...], dtype: torch.dtype) -> list[list[int]]:
    """The levels' low bytes in four words, and their high bytes in four."""
    by_level = torch.tensor(levels, dtype=dtype, device="cpu").view(torch.uint8).view(16, 2)
    return by_level.T.contiguous().view(torch.uint32).tolist()


_HALVES = {tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
_TABLES = {(name, kind): _table(CODEBOOKS[name], dtype) for name in CODEBOOKS for kind, dtype in _HALVES.items()}


@triton.constexpr_function
def _ptx(codebook: str, dtype: tl.dtype, scaled: bool) -> str:
    """A block that makes the eight results of word $8, in 22 instructions, and multiplies them by the fp32 $9.

    `prmt` looks up four bytes among eight. So the levels' low and high bytes are tables apart, each in two halves,
    and a third `prmt` chooses between the halves by the codes' top bits.
    """
    kind, table = "bf16x2" if dtype == tl.bfloat16 else "f16x2", _TABLES[codebook, dtype]
    steps = [
        "mov.u32 one, %lanemask_eq; popc.b32 one, one",  # ptxas would copy a known constant anew for every use
        "prmt.b32 t, $8, 0, 0x3120; and.b32 code, t, 0x77777777",  # each half of the word now has whole pairs
        "shr.u32 t, t, 1; lop3.b32 top, t, 0x44444444, 0x32103210, 0xea",
        *[f"cvt.rn.{kind}.f32 scale, $9, $9; mov.b32 zero, 0x80008000"] * scaled,
    ]
    for first in 0, 4:
        for byte, words in ("low", table[0]), ("high", table[1]):
            w, x, y, z = words
            steps.append(f"add.u32 a, one, {w - 1}; prmt.b32 a, a, {x}, code")
            steps.append(f"add.u32 b, one, {y - 1}; prmt.b32 b, b, {z}, code; prmt.b32 {byte}, a, b, top")
        for result, order in (first, "0x6240"), (first + 2, "0x7351"):
            steps += [f"prmt.b32 t, low, high, {order}", *[f"fma.rn.{kind} t, t, scale, zero"] * scaled]
            steps.append(f"mov.b32 {{${result}, ${result + 1}}}, t")
        steps.append("shr.u32 code, code, 16; shr.u32 top, top, 16")
    return f"{{ .reg .b32 one, t, a, b, code, top, low, high, scale, zero; {'; '.join(steps)}; }}"


@triton.constexpr_function
def _level(codebook: str, code: int) -> float:
    return CODEBOOKS[codebook][code]


@triton.jit
def _choose(code: tl.tensor, CODEBOOK: tl.constexpr, FIRST: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    """Among the levels from FIRST on, by the code's bits from BIT down."""
    if BIT == 1:
        return tl.where(code & 1 == 0, _level(CODEBOOK, FIRST), _level(CODEBOOK, FIRST + 1))
    else:
        low, high = _choose(code, CODEBOOK, FIRST, BIT // 2), _choose(code, CODEBOOK, FIRST + BIT, BIT // 2)
        return tl.where(code & BIT == 0, low, high)


@triton.jit
def look_up(words: tl.tensor, groups: tl.tensor, dtype: tl.constexpr, CODEBOOK: tl.constexpr) -> tuple:
    """Each word's eight levels, by pairs, times the scales whose bits are `groups`, if those are not None."""
    scales = 1.0 if groups is None else groups.to(tl.float32, bitcast=True)
    if dtype != tl.float32 and on_nvidia():
        PTX: tl.constexpr = _ptx(CODEBOOK, dtype, groups is not None)
        return tl.inline_asm_elementwise(PTX, "=h," * 8 + "r,f", [words, scales], (tl.int16,) * 8, True, 1)
    else:
        levels: tl.tuple = ()
        for i in tl.static_range(8):
            levels += ((_choose(words >> i // 2 * 4 + i % 2 * 16, CODEBOOK, 0, 8) * scales).to(dtype),)
        return levels
