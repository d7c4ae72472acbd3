"""The formats that `weights=` can name."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fuselane.checkpoint.layout import Converter
from fuselane.checkpoint.quantizer import Int4Quantizer
from fuselane.checkpoint.seeded import RandomInt4Weights, RandomWeights
from fuselane.errors import ArgumentError
from fuselane.model import int4
from fuselane.model.config import ModelConfig


class WeightFormat(NamedTuple):
    converter: Converter | None  # from float matrices
    matrix_bytes: Callable[[int, int, ModelConfig, torch.dtype], int]  # of outputs and inputs
    random: type[RandomWeights]


_FLOAT = WeightFormat(None, lambda rows, inputs, _, dtype: rows * inputs * dtype.itemsize, RandomWeights)
_FORMATS = {"int4": WeightFormat(Int4Quantizer, int4.matrix_bytes, RandomInt4Weights)}
WEIGHT_FORMATS = tuple(_FORMATS)


def weight_format(weights: str | None) -> WeightFormat:
    if weights is None:
        return _FLOAT
    if weights not in WEIGHT_FORMATS:
        raise ArgumentError(f"weights must be {', '.join(map(repr, WEIGHT_FORMATS))} or None, not {weights!r}")
    return _FORMATS[weights]
