"""Seeded random weights, drawn on the device, for timing a model without having it."""

import torch
from torch import Tensor

from fuselane.checkpoint.layout import Projection
from fuselane.checkpoint.part import Part
from fuselane.kernels.problems import Norm
from fuselane.kernels.weights import Int4Weight, Weight
from fuselane.model import codebook, fp8, int4
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear, fuse


class RandomWeights:
    """A Source whose activations stay of order 1 at any depth. Every rank draws the whole model and keeps its part."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device):
        self.config, self.dtype, self.device = config, dtype, device
        self.generator = torch.Generator(device).manual_seed(0)

    def gain(self, name: str, size: int) -> Tensor:
        return self._uniform((size,), 0.1, mean=1.0)

    def weight(self, projection: Projection) -> Weight:
        return self.linear(projection, None).weight

    def linear(self, projection: Projection, norm: Norm | None) -> Linear:
        def module(part: Part) -> Linear:
            bias = self._uniform((part.outputs,), 0.1)[part.rows] if projection.bias else None
            return Linear(self._part(part, self._deviation(projection)), bias, norm)

        fused = fuse([module(part) for part in projection.parts.values()], projection.gated)
        assert isinstance(fused, Linear)
        return fused

    def embedding_and_head(self) -> tuple[Tensor, Tensor]:
        shape, deviation = (self.config.vocab_size, self.config.hidden_size), self.config.hidden_size**-0.5
        head = self._uniform(shape, deviation)
        return head if self.config.tied_embeddings else self._uniform(shape, 1.0), head

    def _part(self, part: Part, deviation: float) -> Weight:
        return self._matrix(part, deviation)

    def _matrix(self, part: Part, deviation: float) -> Tensor:
        return part.of(self._uniform((part.outputs, part.inputs), deviation)).contiguous()

    def _deviation(self, projection: Projection) -> float:
        """After a norm, outputs have a variance of 1. Those added to the residual stream share a variance of 1."""
        return (projection.inputs * (1 if projection.norm else 2 * self.config.layers)) ** -0.5

    def _uniform(self, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> Tensor:
        reach = deviation * 3**0.5
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        return values.uniform_(mean - reach, mean + reach, generator=self.generator)


class RandomInt4Weights(RandomWeights):
    """Draws packed words directly: no float matrix ever exists."""

    def _part(self, part: Part, deviation: float) -> Weight:
        size = int4.group_size(self.config)
        groups = -(-part.inputs // size), part.outputs
        words = self._integers((part.outputs, groups[0] * size // 8), -(1 << 31), 1 << 31)
        zeros = self._integers(groups, 6, 10)  # centred on the codes' mean, 7.5
        step = deviation / 22.5**0.5  # code - zero has a variance of 21.25 + 1.25
        scales = self._uniform(groups, step / 8, mean=step)
        whole = Int4Weight(words, torch.stack([scales, zeros.to(self.dtype)], -1), part.inputs)
        if part.shape == whole.shape:
            return whole
        held = part.int4_group(size)
        scales, zeros = (part.of_groups(x.T, size, held) for x in (scales, zeros))
        return Int4Weight.pack(part.of(whole.codes()), scales, zeros, held)

    def _integers(self, shape: tuple[int, ...], low: int, high: int) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.int32, device=self.device, generator=self.generator)


class RandomNf4Weights(RandomWeights):
    def _part(self, part: Part, deviation: float) -> Weight:
        return codebook.quantize_nf4(self._matrix(part, deviation))


class RandomFp8Weights(RandomWeights):
    def _part(self, part: Part, deviation: float) -> Weight:
        return fp8.quantize(self._matrix(part, deviation))
