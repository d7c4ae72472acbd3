"""FP8 on any GPU. One that lacks an encoding gets its bytes, and converts them by arithmetic.

The type of the bytes names their encoding: unsigned for e4m3fn, and signed for the MI300's e4m3fnuz.
"""

import torch
import triton
import triton.language as tl

from fuselane.kernels.toolchain import gpu_of

_BYTES = {torch.float8_e4m3fn: torch.uint8, torch.float8_e4m3fnuz: torch.int8}


def legible(x: torch.Tensor) -> torch.Tensor:
    """Any tensor as a kernel can take it."""
    return x.view(_BYTES[x.dtype]) if x.dtype in _BYTES and x.dtype is not gpu_of(x.device).fp8 else x


@triton.constexpr_function
def is_fp8(dtype: tl.dtype) -> bool:
    return dtype.primitive_bitwidth == 8


@triton.constexpr_function
def _is_fnuz(dtype: tl.dtype) -> bool:
    """That encoding's numbers are half as large, and it has NaN in place of -0."""
    return dtype in (tl.int8, tl.float8e4b8)


@triton.constexpr_function
def largest(dtype: tl.dtype) -> float:
    return 240.0 if _is_fnuz(dtype) else 448.0


@triton.constexpr_function
def _shift(dtype: tl.dtype) -> float:
    """How many times larger a number is than the fp16 with the same fields."""
    return 128.0 if _is_fnuz(dtype) else 256.0


@triton.jit
def leading_bit(x: tl.tensor) -> tl.tensor:
    """The largest power of two up to the magnitude of an fp32."""
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def load_scale(pointer: tl.tensor) -> tl.tensor:
    """The host may not have seen it. One that is not positive becomes NaN, so that it cannot pass unnoticed."""
    scale = tl.load(pointer)
    return tl.where(scale > 0, scale, float("nan"))


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exactly. What is in `dtype` already stays as it is."""
    if x.dtype.is_int():
        bits = x.to(tl.uint8, bitcast=True).to(tl.uint16)
        half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * _shift(x.dtype)
        x = tl.where(bits == 0x80 if _is_fnuz(x.dtype) else bits & 0x7F == 0x7F, float("nan"), half)
    elif x.dtype != dtype and is_fp8(x.dtype):
        x = x.to(tl.float16)
    return x if x.dtype == dtype else x.to(tl.float32).to(dtype)  # fp16 straight to bf16 is a slow instruction


@triton.jit
def narrow(x: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x / scale in FP8, saturated and rounded to nearest. With no scale, x in any other `dtype`."""
    if scale is not None:
        x = tl.clamp(x.to(tl.float32) / scale, -largest(dtype), largest(dtype), tl.PropagateNan.ALL)
    if dtype.is_int():
        size = tl.abs(x) / _shift(dtype)
        # Adding 2^20 times the leading bit leaves three bits after it.
        carrier = tl.maximum(leading_bit(size), 2.0**-14) * 2.0**20
        bits = (size + carrier - carrier).to(tl.float16).to(tl.uint16, bitcast=True) >> 7
        bits = tl.where((x < 0) & (bits != 0), bits | 0x80, bits)
        x = tl.where(x != x, 0x80 if _is_fnuz(dtype) else 0x7F, bits)
    return x.to(dtype)
