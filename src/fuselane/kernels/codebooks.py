"""The sixteen values that a 4-bit code may stand for, where it is not an integer. Both tables are bitsandbytes'."""

from functools import cache

import torch
from torch import Tensor

_FP4_TWELFTHS = (0, 1 / 16, 8, 12, 4, 6, 2, 3)  # the top bit is the sign
CODEBOOKS = {
    # Quantiles of a normal distribution, in rising order.
    "nf4": (
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
    "fp4": tuple(sign * twelfths / 12 for sign in (1, -1) for twelfths in _FP4_TWELFTHS),
}


@cache
def levels(codebook: str, device: torch.device) -> Tensor:
    """[16] fp32. It is kept, since a CUDA graph's capture cannot copy from the host."""
    return torch.tensor(CODEBOOKS[codebook], dtype=torch.float32, device=device)
