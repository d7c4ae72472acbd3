"""Quantization to 4 bits without data."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.problems import Int4Weight
from fuselane.model.config import ModelConfig
from fuselane.model.llama import Layer


def group_size(config: ModelConfig) -> int:
    return 128 if config.hidden_size >= 2048 else 32


def matrix_bytes(outputs: int, inputs: int, config: ModelConfig, dtype: torch.dtype) -> int:
    size = group_size(config)
    return outputs * -(-inputs // size) * (size // 2 + 2 * dtype.itemsize)


def quantize_layer(layer: Layer, config: ModelConfig) -> Layer:
    linears = {name: getattr(layer, name) for name in ("qkv", "output", "gate_up", "down")}
    size = group_size(config)
    return replace(layer, **{name: replace(x, weight=quantize(x.weight, size)) for name, x in linears.items()})


def quantize(matrix: Tensor, size: int) -> Int4Weight:
    groups = F.pad(matrix.float(), (0, -matrix.shape[1] % size)).unflatten(1, (-1, size))
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-7).to(matrix.dtype)
    zeros = (-low / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15).flatten(1)[:, : matrix.shape[1]]
    return Int4Weight.pack(codes, scales[..., 0], zeros[..., 0], size)
