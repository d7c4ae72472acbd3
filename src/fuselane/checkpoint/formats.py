"""The formats that `weights=` can name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselane.checkpoint.layout import Converter
from fuselane.checkpoint.quantizer import Int4Quantizer
from fuselane.checkpoint.seeded import RandomFp8Weights, RandomInt4Weights, RandomNf4Weights, RandomWeights
from fuselane.errors import ArgumentError
from fuselane.kernels.weights import Weight
from fuselane.model import codebook, fp8, int4
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear, fuse
from fuselane.model.llama import LINEARS, Layer
from fuselane.model.shard import Summed


class WeightFormat(NamedTuple):
    converter: Converter | None  # from float matrices
    matrix_bytes: Callable[[int, int, ModelConfig, torch.dtype], int]  # of outputs and inputs
    random: type[RandomWeights]


def _each_matrix(quantize: Callable[[Tensor, Linear], Weight]) -> Converter:
    """For formats that round a matrix with no regard to the rest of the model, but for the projection that it is in."""

    def rounded(linear: Linear) -> Linear:
        matrix = linear.weight
        assert isinstance(matrix, Tensor)
        # NF4's blocks run on from row to row, so a gate and its value are rounded apart, as they are stored.
        parts = [matrix[0::2], matrix[1::2]] if linear.gated else [matrix]
        fused = fuse([Linear(quantize(part, linear)) for part in parts], linear.gated)
        assert isinstance(fused, Linear)
        return replace(linear, weight=fused.weight)

    def convert(layer: Layer) -> Layer:
        linears: dict[str, Any] = {name: rounded(getattr(layer, name)) for name in LINEARS}
        return replace(layer, **linears)

    return lambda *_: convert


def _to_fp8(matrix: Tensor, linear: Linear) -> Weight:
    """A row that is spread over ranks has one scale, as it would in one process."""
    return fp8.quantize(matrix, linear.ranks.max(matrix.abs().amax(1)) if isinstance(linear, Summed) else None)


_FLOAT = WeightFormat(None, lambda rows, inputs, _, dtype: rows * inputs * dtype.itemsize, RandomWeights)
_FORMATS = {
    "int4": WeightFormat(
        lambda config, embedding, shard: Int4Quantizer(config, embedding, shard=shard),
        int4.matrix_bytes,
        RandomInt4Weights,
    ),
    "nf4": WeightFormat(
        _each_matrix(lambda matrix, _: codebook.quantize_nf4(matrix)),
        lambda rows, inputs, *_: codebook.matrix_bytes(rows, inputs),
        RandomNf4Weights,
    ),
    "fp8": WeightFormat(
        _each_matrix(_to_fp8), lambda rows, inputs, *_: fp8.matrix_bytes(rows, inputs), RandomFp8Weights
    ),
}
WEIGHT_FORMATS = tuple(_FORMATS)


def weight_format(weights: str | None) -> WeightFormat:
    if weights is None:
        return _FLOAT
    if weights not in WEIGHT_FORMATS:
        raise ArgumentError(f"weights must be {', '.join(map(repr, WEIGHT_FORMATS))} or None, not {weights!r}")
    return _FORMATS[weights]
