"""Tile sizes for the portable attention kernels."""

from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from fuselane.kernels.problems import Attention
from fuselane.kernels.toolchain import gpu_of, launch


class Settings(NamedTuple):
    """A program keeps `rows` queries or keys, and goes through the others `step` at a time."""

    rows: int
    step: int
    warps: int
    stages: int


# By the largest padded head size that each serves.
_HOPPER = {
    "forward": {128: Settings(128, 64, 8, 3), 256: Settings(64, 32, 8, 3), 512: Settings(32, 32, 8, 2)},
    "decode": {128: Settings(16, 64, 4, 3), 256: Settings(16, 32, 4, 3), 512: Settings(16, 32, 8, 2)},
    "queries": {64: Settings(128, 64, 8, 3), 128: Settings(128, 64, 8, 3), 256: Settings(128, 32, 8, 2)},
    "keys": {64: Settings(64, 64, 4, 3), 128: Settings(128, 32, 8, 3), 256: Settings(32, 32, 8, 2)},
    "bias": {256: Settings(64, 64, 8, 1)},
    "fp32": {128: Settings(16, 32, 4, 2), 512: Settings(16, 16, 4, 2)},
}


def settings_for(kernel: str, problem: Attention) -> Settings:
    gpu_of(problem.q.device)
    table = _HOPPER["fp32" if problem.q.dtype == torch.float32 else kernel]
    return next(settings for dim, settings in table.items() if problem.widest <= dim)


def launch_fitted(kernel: Any, programs: int, device: torch.device, settings: Settings, *args: Any) -> None:
    """Launch with the step as the last argument. Where shared memory falls short, the stages and the step shrink."""
    _, step, warps, stages = settings
    while True:
        try:
            return launch(kernel, programs, device, *args, step, num_warps=warps, num_stages=stages)
        except OutOfResources:
            if stages == 1 and step == 16:
                raise
            step, stages = (step, stages - 1) if stages > 2 or step == 16 else (step // 2, stages)
