"""Tile sizes for the portable attention kernels.

Only Hopper's were timed. The others are the largest that compile without spills and fit the family's shared memory,
starting from those that FlashAttention-2, PyTorch's flex attention and aiter use. `fuselane compile --full` shows them.
"""

from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from fuselane.kernels.problems import Attention
from fuselane.kernels.targets import Family, family
from fuselane.kernels.toolchain import gpu_of, launch


class Settings(NamedTuple):
    """A program keeps `rows` queries or keys, and goes through the others `step` at a time."""

    rows: int
    step: int
    warps: int
    stages: int


Table = dict[str, dict[int, Settings]]  # by kernel, then by the largest padded head size that each serves

_HOPPER: Table = {
    "forward": {
        64: Settings(128, 64, 8, 3),
        128: Settings(64, 64, 4, 3),
        256: Settings(128, 32, 8, 3),
        512: Settings(32, 32, 8, 2),
    },
    "masked": {128: Settings(128, 64, 8, 3), 256: Settings(128, 32, 8, 3), 512: Settings(32, 32, 8, 2)},
    "decode": {128: Settings(16, 64, 4, 3), 256: Settings(16, 32, 4, 3), 512: Settings(16, 32, 8, 2)},
    "queries": {64: Settings(64, 64, 4, 3), 128: Settings(128, 64, 8, 3), 256: Settings(128, 32, 8, 2)},
    "keys": {64: Settings(64, 64, 4, 2), 128: Settings(64, 32, 4, 3), 256: Settings(64, 64, 8, 2)},
    "bias": {256: Settings(64, 64, 8, 1)},
    "fp32": {128: Settings(16, 32, 4, 2), 512: Settings(16, 16, 4, 2)},
}

# mma.sync takes its operands from registers, so they run out sooner than with wgmma.
_SM80: Table = {
    "forward": {
        64: Settings(128, 64, 8, 3),
        128: Settings(128, 32, 8, 3),
        256: Settings(64, 64, 8, 2),
        512: Settings(16, 32, 8, 2),
    },
    "decode": {128: Settings(16, 64, 4, 3), 256: Settings(16, 32, 4, 3), 512: Settings(16, 32, 8, 2)},
    "queries": {64: Settings(128, 64, 8, 3), 128: Settings(64, 32, 4, 2), 256: Settings(32, 32, 8, 2)},
    "keys": {64: Settings(128, 32, 8, 3), 128: Settings(64, 64, 8, 2), 256: Settings(32, 32, 8, 2)},
    "bias": {64: Settings(32, 32, 4, 1), 256: Settings(16, 16, 4, 1)},
    "fp32": {64: Settings(16, 32, 4, 2), 256: Settings(16, 16, 4, 2), 512: Settings(16, 16, 8, 1)},
}
# The same registers, with 99 KB of shared memory.
_SM86: Table = _SM80 | {"forward": _SM80["forward"] | {256: Settings(32, 64, 8, 2)}}
# From 64 rows on, sums lie in the 512 columns of tensor memory. Triton miscompiles that past a head size of 256.
_SM100: Table = _SM80 | {
    "forward": {128: Settings(128, 64, 8, 3), 256: Settings(64, 32, 8, 2), 512: Settings(16, 32, 8, 2)},
    "queries": {128: Settings(128, 64, 8, 2), 256: Settings(128, 32, 8, 2)},
    "keys": {128: Settings(128, 64, 8, 2), 256: Settings(64, 32, 8, 2)},
}

# Waves of 64 lanes. Each of four has 512 registers, and each of eight 256. Queries pass through 64 KB of shared memory.
_CDNA: Table = {
    "forward": {
        64: Settings(128, 64, 4, 2),
        128: Settings(128, 64, 8, 2),
        256: Settings(64, 32, 4, 1),
        512: Settings(32, 32, 4, 1),
    },
    "decode": {128: Settings(16, 64, 4, 2), 256: Settings(16, 64, 4, 1), 512: Settings(16, 32, 4, 1)},
    "queries": {64: Settings(128, 64, 4, 1), 128: Settings(128, 32, 4, 1), 256: Settings(64, 32, 4, 1)},
    "keys": {64: Settings(128, 64, 4, 1), 128: Settings(128, 32, 4, 1), 256: Settings(64, 16, 4, 1)},
    "bias": {128: Settings(64, 64, 4, 1), 256: Settings(32, 32, 4, 1)},
    "fp32": {128: Settings(16, 32, 4, 1), 512: Settings(16, 16, 4, 1)},
}
# With 160 KB.
_CDNA4: Table = _CDNA | {
    "forward": _CDNA["forward"] | {256: Settings(128, 32, 8, 2)},
    "queries": {128: Settings(128, 32, 4, 2), 256: Settings(64, 32, 4, 1)},
    "keys": {128: Settings(128, 32, 4, 2), 256: Settings(64, 16, 4, 1)},
}

# Waves of 32 lanes with 256 registers, and 64 KB.
_RDNA4: Table = {
    "forward": {
        64: Settings(128, 64, 8, 1),
        128: Settings(128, 32, 8, 1),
        256: Settings(32, 32, 8, 1),
        512: Settings(16, 16, 8, 1),
    },
    "decode": {128: Settings(16, 64, 4, 1), 256: Settings(16, 32, 8, 1), 512: Settings(16, 16, 8, 1)},
    "queries": {64: Settings(128, 32, 8, 1), 128: Settings(128, 16, 8, 1), 256: Settings(16, 16, 8, 1)},
    "keys": {64: Settings(128, 16, 8, 1), 128: Settings(32, 16, 8, 1), 256: Settings(16, 16, 8, 1)},
    "bias": {128: Settings(32, 32, 4, 1), 256: Settings(16, 16, 4, 1)},
    "fp32": {512: Settings(16, 16, 8, 1)},
}
# Both halves of a wave hold each operand, which doubles its registers. The widest heads spill at any tile size.
_RDNA3: Table = _RDNA4 | {
    "forward": {64: Settings(128, 64, 8, 1), 128: Settings(128, 16, 8, 1), 512: Settings(16, 16, 8, 1)},
    "decode": {64: Settings(16, 64, 4, 1), 128: Settings(16, 32, 8, 1), 512: Settings(16, 16, 8, 1)},
    "queries": {64: Settings(128, 16, 8, 1), 128: Settings(32, 16, 8, 1), 256: Settings(16, 16, 8, 1)},
    "keys": {64: Settings(128, 16, 8, 1), 128: Settings(16, 16, 4, 1), 256: Settings(16, 16, 8, 1)},
    "bias": {64: Settings(32, 32, 4, 1), 256: Settings(16, 16, 4, 1)},
}

_TABLES: dict[Family, Table] = {
    "sm80": _SM80,
    "sm86": _SM86,
    "sm90": _HOPPER,
    "sm100": _SM100,
    "cdna": _CDNA,
    "cdna4": _CDNA4,
    "rdna3": _RDNA3,
    "rdna4": _RDNA4,
}


def settings_for(kernel: str, problem: Attention) -> Settings:
    tables = _TABLES[family(gpu_of(problem.q.device))]
    if kernel == "forward" and "masked" in tables and not (problem.mask is None and problem.bias is None):
        kernel = "masked"  # taller tiles, which read the keys half as often beside the bias
    table = tables["fp32" if problem.q.dtype == torch.float32 else kernel]
    settings = next(settings for dim, settings in table.items() if problem.widest <= dim)
    if tables is not _HOPPER and any(x is not None for x in (problem.mask, problem.bias, problem.seed)):
        return settings._replace(step=max(settings.step // 2, 16))  # these take a further value for each score
    return settings


def vendor_options(device: torch.device) -> dict[str, int]:
    """On CDNA, Triton would pick MFMA tiles of 32 x 32. Those of 16 x 16 let a wave take as few as 16 rows."""
    return {"matrix_instr_nonkdim": 16} if family(gpu_of(device)) in ("cdna", "cdna4") else {}


def launch_fitted(kernel: Any, programs: int, device: torch.device, settings: Settings, *args: Any) -> None:
    """Launch with the step as the last argument. Where shared memory falls short, the stages and the step shrink."""
    (_, step, warps, stages), options = settings, vendor_options(device)
    while True:
        try:
            return launch(kernel, programs, device, *args, step, num_warps=warps, num_stages=stages, **options)
        except OutOfResources:
            if stages == 1 and step == 16:
                raise
            step, stages = (step, stages - 1) if stages > 2 or step == 16 else (step // 2, stages)
