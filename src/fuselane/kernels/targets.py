"""The GPUs that kernels can be compiled for ahead of time, and the family whose launch settings any GPU takes."""

from typing import Literal

from triton.backends.compiler import GPUTarget

from fuselane.kernels.toolchain import H100, Gpu

Family = Literal["sm80", "sm86", "sm90", "sm100", "cdna", "cdna4", "rdna3", "rdna4"]


def _nvidia(capability: int, processors: int, shared_kib: int) -> Gpu:
    return Gpu(GPUTarget("cuda", capability, 32), processors, shared_kib * 1024)


def _amd(arch: str, lanes: int, processors: int, shared_kib: int) -> Gpu:
    return Gpu(GPUTarget("hip", arch, lanes), processors, shared_kib * 1024)


# Processors are those of the card named. HIP counts two of a Radeon's compute units as one.
TARGETS = {
    "sm80": _nvidia(80, 108, 163),  # A100
    "sm86": _nvidia(86, 82, 99),  # RTX 3090
    "sm89": _nvidia(89, 128, 99),  # RTX 4090
    "sm90": H100,
    "sm100": _nvidia(100, 148, 227),  # B200
    "sm120": _nvidia(120, 170, 99),  # RTX 5090
    "gfx908": _amd("gfx908", 64, 120, 64),  # MI100
    "gfx90a": _amd("gfx90a", 64, 104, 64),  # MI210
    "gfx942": _amd("gfx942", 64, 304, 64),  # MI300X
    "gfx950": _amd("gfx950", 64, 256, 160),  # MI355X
    "gfx1100": _amd("gfx1100", 32, 48, 64),  # RX 7900 XTX
    "gfx1201": _amd("gfx1201", 32, 32, 64),  # RX 9070 XT
}


def family(gpu: Gpu) -> Family:
    """Goes by what sets a tile's size, so it also places cards that are not in `TARGETS`."""
    target, roomy = gpu.target, gpu.shared_bytes >= 160 * 1024
    if target.backend == "hip":
        if target.warp_size == 64:
            return "cdna4" if roomy else "cdna"
        return "rdna3" if target.arch.startswith("gfx11") else "rdna4"
    if not roomy:
        return "sm86"
    if target.arch // 10 == 9:
        return "sm90"
    return "sm100" if target.arch // 10 == 10 else "sm80"
