"""Checks on the arguments that the attention functions never see, or see too late."""

import os

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, ArgumentTypeError
from fuselane.ops.new_tokens import has_kernels


class BoundsError(ArgumentError, RuntimeError):
    """A length or an index leads outside its tensor. flash-attn's callers expect a RuntimeError for that."""


def check_shape(name: str, x: object, **axes: int | None) -> torch.Size:
    """Each keyword is an axis, with its size or None for any."""
    if isinstance(x, Tensor) and len(sizes := x.shape) == len(axes):
        for axis, wanted in enumerate(axes.values()):
            if wanted is not None and sizes[axis] != wanted:
                break
        else:
            return sizes
    shape = ", ".join(axis if size is None else f"{axis} = {size}" for axis, size in axes.items())
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"{name} is a {type(x).__name__}; it must be a tensor [{shape}]")
    raise ArgumentError(f"{name} has shape {list(x.shape)}; it must be [{shape}]")


def check_device(name: str, x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ArgumentError(f"{name} is on {x.device}; move it to {device}, where the other tensors are")


def check_indices(name: str, x: Tensor, device: torch.device, **axes: int | None) -> None:
    check_shape(name, x, **axes)
    check_device(name, x, device)
    if x.dtype is not torch.int32 and x.dtype is not torch.int64:
        raise ArgumentTypeError(f"{name} is {x.dtype}; use int32 or int64")


def check_angles(x: Tensor, cos: Tensor, sin: Tensor, prefix: str = "") -> int:
    """The rows of the rotary tables for x."""
    rows, pairs = check_shape(f"{prefix}cos", cos, positions=None, pairs=None)
    check_shape(f"{prefix}sin", sin, positions=rows, pairs=pairs)
    if not x.device == cos.device == sin.device:
        check_device(f"{prefix}cos", cos, x.device)
        check_device(f"{prefix}sin", sin, x.device)
    if 2 * pairs > x.shape[-1]:
        raise ArgumentError(f"{prefix}cos has {pairs} pairs; heads of {x.shape[-1]} have {x.shape[-1] // 2}")
    return rows


def readable(x: Tensor, worth_waiting: bool = False) -> bool:
    """Whether to look at the values of tensors on x's device. On a GPU that waits, so it needs a reason."""
    if torch.compiler.is_compiling():
        return False
    if not x.is_cuda:
        return x.is_cpu
    wanted = worth_waiting or os.environ.get("FUSELANE_CHECK_INDICES") == "1" or not has_kernels(x.device)
    return wanted and not torch.cuda.is_current_stream_capturing()


def check_range(name: str, x: Tensor | int, highest: int, given: str) -> None:
    """A tensor must be `readable`."""
    if isinstance(x, Tensor):
        if x.ndim == 1 and (values := x.tolist()) and min(values) >= 0 and max(values) <= highest:  # launches nothing
            return
        if not len(wrong := ((x < 0) | (x > highest)).nonzero()):
            return
        place = wrong[0].tolist()
        name, x = f"{name}{place}", int(x[tuple(place)])
    if not 0 <= x <= highest:
        raise BoundsError(f"{name} is {x}; it must be from 0 to {highest}, given {given}")
