"""From a float matrix to an Fp8Weight."""

import torch
from torch import Tensor

from fuselane.kernels.weights import Fp8Weight
from fuselane.model.int4 import rows_at_once
from fuselane.ops.fp8 import SMALLEST_SCALE, narrow


def matrix_bytes(outputs: int, inputs: int, groups: int = 1) -> int:
    return outputs * (inputs + groups * torch.float32.itemsize)


def quantize(matrix: Tensor, largest: Tensor | None = None) -> Fp8Weight:
    """Each row's largest magnitude becomes the encoding's largest number. For parts of rows, `largest` gives it."""
    values = torch.empty_like(matrix, dtype=Fp8Weight.DTYPE, memory_format=torch.contiguous_format)
    largest = torch.linalg.vector_norm(matrix, torch.inf, 1) if largest is None else largest
    scales = (largest.float() / torch.finfo(values.dtype).max).clamp_(min=SMALLEST_SCALE)
    rows = rows_at_once(matrix.shape[1], matrix.device)
    for chunk, own_values, own_scales in zip(matrix.split(rows), values.split(rows), scales.split(rows), strict=True):
        own_values.copy_(narrow(chunk, own_scales, values.dtype))
    return Fp8Weight(values, scales[None], matrix.shape[1])
