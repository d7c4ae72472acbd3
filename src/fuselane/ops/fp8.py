"""FP8 numbers: the two encodings of e4m3, and the way into and out of them. An element stands for itself x scale."""

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, ArgumentTypeError
from fuselane.kernels.problems import FP8_GAINS

SMALLEST_SCALE, LARGEST_SCALE = 1e-18, 1e18  # so that the product of two fits fp32
HOW_TO_SCALE = (
    "A scale is the largest magnitude before the cast, over the encoding's largest number; "
    "`fuselane calibrate` and fuselane.quantize.measure find those of a model"
)


def encoding(dtype: object, device: torch.device) -> torch.dtype:
    """None is the one that the device multiplies: the MI300 series has its own."""
    if dtype is None:
        amd = device.type == "cuda" and torch.version.hip is not None
        own = amd and torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx94")
        return torch.float8_e4m3fnuz if own else torch.float8_e4m3fn
    if not isinstance(dtype, torch.dtype) or dtype not in FP8_GAINS:
        raise ArgumentTypeError(f"dtype is {dtype!r}; use torch.float8_e4m3fn, torch.float8_e4m3fnuz or None")
    return dtype


def narrow(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """x is [..., heads, dim], and scale [heads or 1]. torch's own cast may turn an overflow into NaN."""
    largest = torch.finfo(dtype).max
    return (x.float() / scale[:, None]).clamp_(-largest, largest).to(dtype)


def widen(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).mul_(scale[:, None])


def round_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """In place, for weights of at most 1."""
    gain = FP8_GAINS[dtype]
    return weights.copy_(weights.mul_(gain).to(dtype)).div_(gain)


def check_scale(name: str, *values: float) -> None:
    for value in values:
        if not SMALLEST_SCALE <= value <= LARGEST_SCALE:
            raise ArgumentError(f"{name} has the value {value:g}; it must be from 1e-18 to 1e18. {HOW_TO_SCALE}")
