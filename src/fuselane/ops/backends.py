"""Which backends a device can run."""

import os
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from fuselane.errors import ArgumentError

NAMES = ("hopper", "portable", "torch")  # fastest first


def check_name(backend: object) -> None:
    if backend not in NAMES:
        raise ArgumentError(f"backend is {backend!r}; use None or one of {', '.join(map(repr, NAMES))}")


@cache
def load(backend: str, part: str) -> ModuleType:
    """A backend's "attention" or "layers" module."""
    return import_module(f"fuselane.ops.torch_{part}" if backend == "torch" else f"fuselane.kernels.{backend}.{part}")


@cache
def refusals(backend: str, device: torch.device, forced: bool = False) -> tuple[str, ...]:
    """Why a backend cannot run on a device at all. Triton's interpreter is far too slow to be chosen unasked."""
    if backend == "torch":
        return ()
    if device.type != "cuda" and not (forced and os.environ.get("TRITON_INTERPRET") == "1"):
        return (f"it needs an NVIDIA or AMD GPU, and the device is {device}",)
    try:
        toolchain = import_module("fuselane.kernels.toolchain")
    except ImportError as error:
        return (f"Triton cannot be imported ({error})",)
    return tuple(toolchain.refusals(backend, device))


@cache
def usable(device: torch.device) -> tuple[str, ...]:
    """The backends that run on a device, fastest first. The last is "torch", which takes everything."""
    names = tuple(name for name in NAMES if not refusals(name, device))
    if device.type == "cuda" and names == ("torch",):
        reasons = "; ".join(refusals("portable", device))
        warnings.warn(f"fuselane is on its slow PyTorch path on {device}: {reasons}", RuntimeWarning, stacklevel=2)
    return names


def for_inference(x: torch.Tensor) -> tuple[str, ...]:
    """The backends for a step on `x` whose kernels have no gradient and launch a program for each row."""
    suits = x.is_cuda and x.numel() > 0 and not (x.requires_grad and torch.is_grad_enabled())
    return usable(x.device) if suits else ("torch",)


def describe(device: torch.device | str) -> dict[str, str | None]:
    """Each backend, fastest first, with the reason why it cannot run on the device, or None if it can."""
    return {name: "; ".join(refusals(name, torch.device(device))) or None for name in NAMES}
