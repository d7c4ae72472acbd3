"""Tensor parallelism, as a transform of a layer.

A rank holds some of the heads and some of the MLP's width: rows of `qkv` and `gate_up`, and the matching columns of
`output` and `down`. That is a narrower layer, whose two last projections give partial sums. `connect` adds them up.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from fuselane.errors import UnsupportedError
from fuselane.kernels.weights import Int4Weight
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear
from fuselane.model.llama import Layer
from fuselane.ranks import Ranks


@dataclass(frozen=True, slots=True)
class Shard:
    """Which part of every layer a rank holds. The embedding, the norms and the head are whole on each."""

    rank: int = 0
    count: int = 1
    ranks: Ranks | None = None  # None has no one to add its sums to

    def config(self, whole: ModelConfig) -> ModelConfig:
        """That of the narrower model."""
        heads, kv_heads = (width(part(whole)) // whole.head_dim for part in (self.queries, self.keys))
        return replace(whole, heads=heads, kv_heads=kv_heads, mlp_size=width(self.mlp(whole)))

    def queries(self, whole: ModelConfig) -> slice:
        return self._heads(whole, whole.heads)

    def keys(self, whole: ModelConfig) -> slice:
        """Where ranks outnumber the KV heads, several hold the same one."""
        return self._heads(whole, whole.kv_heads)

    def mlp(self, whole: ModelConfig) -> slice:
        """Dealt in blocks of 128 if there are enough, so that no cut falls inside a group of quantized weights."""
        block = max(Int4Weight.GROUP_SIZES)
        while (blocks := -(-whole.mlp_size // block)) < self.count and block > 1:
            block //= 2
        start, stop = (-(-rank * blocks // self.count) * block for rank in (self.rank, self.rank + 1))
        return slice(start, min(stop, whole.mlp_size))

    def connect(self, layer: Layer, whole: ModelConfig) -> Layer:
        if self.ranks is None:
            return layer
        output = Summed.of(layer.output, self.ranks, self.queries(whole), whole.heads * whole.head_dim)
        return replace(layer, output=output, down=Summed.of(layer.down, self.ranks, self.mlp(whole), whole.mlp_size))

    def _heads(self, whole: ModelConfig, heads: int) -> slice:
        if not _splits(whole, self.count):
            raise UnsupportedError(
                f"{self.count} ranks cannot split num_attention_heads {whole.heads}, num_key_value_heads "
                f"{whole.kv_heads} and intermediate_size {whole.mlp_size}; the numbers of ranks that can are "
                + ", ".join(str(count) for count in range(1, whole.heads + 1) if _splits(whole, count))
            )
        first = self.rank * heads // self.count
        return slice(first * whole.head_dim, (first + max(heads // self.count, 1)) * whole.head_dim)


WHOLE = Shard()


def width(span: slice) -> int:
    return span.stop - span.start


def _splits(config: ModelConfig, count: int) -> bool:
    """Every rank needs as many query heads, and as many of them to each of its KV heads."""
    grouped = config.kv_heads % count == 0 or count % config.kv_heads == 0
    return config.heads % count == 0 and grouped and count <= config.mlp_size


@dataclass(frozen=True, slots=True, kw_only=True)
class Summed(Linear):
    """A projection whose inputs are spread over the ranks."""

    ranks: Ranks
    margins: tuple[int, int]  # how many inputs come before this rank's, and after

    @classmethod
    def of(cls, linear: Linear, ranks: Ranks, own: slice, inputs: int) -> Self:
        parts = {field.name: getattr(linear, field.name) for field in fields(linear)}
        if ranks.rank:
            parts["bias"] = None  # it counts once
        return cls(**parts, ranks=ranks, margins=(own.start, inputs - own.stop))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.order is not None:  # its columns are whole groups, whose inputs lie on any rank
            x = self.everyones(x)
        y = self.ranks.sum(Linear.__call__(self, x))
        # Last, as it is far larger than the parts, and the sum would round at its size once for every rank.
        return y if residual is None else y.add_(residual)

    def everyones(self, x: Tensor) -> Tensor:
        """[..., all inputs], from each rank's own."""
        return self.ranks.sum(F.pad(x, self.margins))
