"""Checks on the arguments that the attention functions never see, or see too late."""

import os

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, ArgumentTypeError


class BoundsError(ArgumentError, RuntimeError):
    """A length or an index leads outside its tensor. flash-attn's callers expect a RuntimeError for that."""


def check_shape(name: str, x: object, **axes: int | None) -> None:
    """Each keyword is an axis, with its size or None for any."""
    if isinstance(x, Tensor) and x.ndim == len(axes):
        for size, wanted in zip(x.shape, axes.values(), strict=True):
            if wanted is not None and size != wanted:
                break
        else:
            return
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


def readable(x: Tensor, worth_waiting: bool = False) -> bool:
    """Whether to look at the values of tensors on x's device. On a GPU that waits, so it needs a reason."""
    if torch.compiler.is_compiling():
        return False
    if not x.is_cuda:
        return x.is_cpu
    wanted = worth_waiting or os.environ.get("FUSELANE_CHECK_INDICES") == "1"
    return wanted and not torch.cuda.is_current_stream_capturing()


def check_range(name: str, x: Tensor | int, highest: int, given: str) -> None:
    """A tensor must be `readable`."""
    if isinstance(x, Tensor):
        if not len(wrong := ((x < 0) | (x > highest)).nonzero()):
            return
        place = wrong[0].tolist()
        name, x = f"{name}{place}", int(x[tuple(place)])
    if not 0 <= x <= highest:
        raise BoundsError(f"{name} is {x}; it must be from 0 to {highest}, given {given}")
