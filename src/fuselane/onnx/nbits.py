"""Matrices as MatMulNBits stores them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.problems import Int4Weight

_HEAD_BLOCK = 64


class Blocks(NamedTuple):
    """weight = (code - zero) * scale"""

    codes: Tensor  # [outputs, blocks, bytes of a block]
    scales: Tensor  # [outputs, blocks]
    zeros: Tensor | None  # packed like the codes, or else floats; None is the middle code
    inputs: int
    bits: int


def from_int4(weight: Int4Weight, rows: Tensor | slice) -> Blocks:
    """The same codes, scales and zero points, with the rows in the order given."""
    codes = _nibbles(weight.codes()[rows]).unflatten(1, (-1, weight.group_size // 2))
    scales, zeros = weight.groups[:, rows].permute(2, 1, 0)
    if (zeros == 8).all():
        return Blocks(codes, scales, None, weight.inputs, 4)
    fits = zeros.min() >= 0 and zeros.max() <= 15  # GPTQ's can be 16. Only packed ones get the fast kernels.
    return Blocks(codes, scales, _nibbles(zeros.to(torch.uint8)) if fits else zeros, weight.inputs, 4)


def round_to_int8(matrix: Tensor) -> Blocks:
    inputs, codes, scales = matrix.shape[1], [], []
    for chunk in matrix.split(1024):
        blocks = F.pad(chunk, (0, -inputs % _HEAD_BLOCK)).unflatten(1, (-1, _HEAD_BLOCK))
        scales.append((blocks.abs().amax(2) / 127).clamp_(min=torch.finfo(matrix.dtype).tiny))
        codes.append((blocks / scales[-1][..., None]).round_().add_(128).to(torch.uint8))
    return Blocks(torch.cat(codes), torch.cat(scales), None, inputs, 8)


def _nibbles(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, codes.shape[1] % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4
