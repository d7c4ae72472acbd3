"""The cast to FP8, in one pass on a GPU, where PyTorch takes four."""

import torch
from torch import Tensor

from fuselane.ops import backends, fp8
from fuselane.ops.operators import is_plain
from fuselane.ops.options import with_rank


def narrow(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """As `fp8.narrow`."""
    if x.ndim <= 4 and is_plain((x, scale)) and "portable" in backends.for_inference(x):
        return backends.load("portable", "layers").to_fp8(with_rank(x, 4), scale, dtype).view(x.shape)
    return fp8.narrow(x, scale, dtype)
