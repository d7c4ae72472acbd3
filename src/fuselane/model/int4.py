"""From a float matrix to an Int4Weight, with each group's range chosen by search."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.weights import Int4Weight
from fuselane.model.config import ModelConfig

# The grids that a group tries, as the shares of its lowest and of its highest value that they reach.
_REACHES = ((1.0, 1.0), (0.95, 0.95), (0.9, 0.9), (0.85, 0.85), (1.0, 0.85), (0.85, 1.0), (0.78, 0.78), (1.04, 1.04))
_TINY = 1e-30


def group_size(config: ModelConfig) -> int:
    """Decoding a large model is bound by its bytes. A small one is not, and suffers more from rounding."""
    return 128 if config.hidden_size >= 2048 else 64


def matrix_bytes(outputs: int, inputs: int, config: ModelConfig, dtype: torch.dtype) -> int:
    return packed_bytes(outputs, inputs, group_size(config), dtype)


def packed_bytes(outputs: int, inputs: int, size: int, dtype: torch.dtype) -> int:
    return outputs * -(-inputs // size) * (size // 2 + 2 * dtype.itemsize)


def rows_at_once(inputs: int, device: torch.device) -> int:
    """While rounding: enough to hide a GPU's launches, or few enough to stay in a CPU's cache."""
    return max(1, (1 << 17 if device.type == "cpu" else 1 << 24) // inputs)


def quantize(
    matrix: Tensor, size: int, importance: Tensor | None = None, dtype: torch.dtype | None = None
) -> Int4Weight:
    """Round [outputs, inputs] in groups of `size`, minimizing the squared error times each input's `importance`.

    The scales have `dtype`, or else the matrix's.
    """
    inputs = matrix.shape[1]

    def grouped(values: Tensor) -> Tensor:
        return F.pad(values.float(), (0, -inputs % size)).unflatten(-1, (-1, size))

    importance = grouped(matrix.new_ones(inputs) if importance is None else importance / importance.mean())
    parts = []
    for chunk in matrix.split(rows_at_once(inputs, matrix.device)):
        groups = grouped(chunk)
        scales, zeros = _search(groups, importance)
        scales = scales.to(dtype or matrix.dtype)  # before the codes are chosen, so that they make up for this rounding
        codes = _levels(groups, scales.float(), zeros).add_(zeros)
        parts.append(Int4Weight.pack(codes.flatten(1), scales[..., 0], zeros[..., 0], size))
    return Int4Weight(torch.cat([part.words for part in parts]), torch.cat([part.groups for part in parts], 1), inputs)


def _search(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The best scale and zero point [rows, groups, 1] for weights [rows, groups, size]."""
    lowest, highest = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    reaches = groups.new_tensor(_REACHES).T[..., None, None, None]
    lows, highs = lowest * reaches[0], highest * reaches[1]  # [grids, rows, groups, 1]
    steps = ((highs - lows) / 15).clamp_(min=_TINY)
    zeros = (-lows / steps).round_().clamp_(0, 15)

    def moments(step: Tensor, zero: Tensor) -> Tensor:
        levels = _levels(groups, step, zero)
        weighted = levels * importance
        return torch.stack([torch.linalg.vecdot(weighted, groups), torch.linalg.vecdot(weighted, levels)])

    # With its levels fixed, a grid's best scale is a least-squares fit, which removes scale * cross of the error.
    cross, energy = torch.stack([moments(*grid) for grid in zip(steps, zeros, strict=True)], 1)[..., None]
    scales = cross / energy.clamp_(min=_TINY)
    best = (scales * cross).max(0, keepdim=True).indices
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def _levels(groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """code - zero, for the nearest code."""
    return (groups * scales.clamp(min=_TINY).reciprocal_()).round_().clamp_(-zeros, 15 - zeros)
