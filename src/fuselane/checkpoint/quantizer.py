"""Quantizing a model's layers as they load, with no data.

Rounding hurts most in the weights of the few inputs that are always large. Those are a trait of the model more than
of the text, so random tokens reveal them. Their columns are enlarged before rounding, and whatever produces those
inputs is shrunk to match, which leaves the function as it was and costs nothing at run time.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.problems import Norm
from fuselane.model import int4
from fuselane.model.batch import Batch, KVCache
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear, Unfused
from fuselane.model.llama import LINEARS, Layer, Llama
from fuselane.model.shard import WHOLE, Shard, Summed
from fuselane.ops.torch_layers import normalize

PerInput = dict[str, Tensor]  # for each of LINEARS, [inputs]


class Int4Quantizer:
    """Call it on each float layer in turn. Ranks pool what they measure, so each rounds as one process would."""

    def __init__(self, config: ModelConfig, embedding: Tensor, group_size: int | None = None, shard: Shard = WHOLE):
        self.probe, self.group_size = Probe(config, embedding, shard), group_size or int4.group_size(config)

    def __call__(self, layer: Layer) -> Layer:
        layer, importance = self.probe.balance(layer)
        rounded: dict[str, Any] = {}
        for name in LINEARS:
            linear = getattr(layer, name)
            rounded[name] = replace(linear, weight=int4.quantize(linear.weight, self.group_size, importance[name]))
        return replace(layer, **rounded)


class Passage:
    """Texts on their way through the layers, which need not all be in memory at once."""

    PAGE = 16

    def __init__(self, config: ModelConfig, embedding: Tensor, ids: Tensor):
        """`ids` is [texts, length], in whole pages."""
        (texts, length), ids = ids.shape, ids.flatten().to(embedding.device, torch.int32)
        slots = torch.arange(len(ids), dtype=torch.int32, device=embedding.device)
        page_table, offsets = slots[: len(ids) // self.PAGE].view(texts, -1), slots[: texts + 1] * length
        self.batch = Batch(ids, slots % length, slots, page_table, offsets.diff(), offsets)

        one_layer = replace(config, max_context=length, windows=(None,))
        [self.pages] = KVCache(one_layer, page_table.numel(), self.PAGE, embedding.dtype, embedding.device).layers
        self.turns = Llama(one_layer, embedding, [], Linear(embedding)).turns[self.batch.positions]
        self.x = embedding[ids]

    def cross(self, layer: Layer, stand_in: Callable[[Linear], Any]) -> dict[str, Any]:
        """Pass through the next layer with a stand-in for each of LINEARS, and return those."""
        stand_ins = {name: stand_in(getattr(layer, name)) for name in LINEARS}
        self.x = replace(layer, **stand_ins)(self.x, self.turns, self.batch, self.pages, last=False)
        return stand_ins


class Probe:
    """Finds the large inputs of each layer in turn, from seeded random tokens."""

    def __init__(self, config: ModelConfig, embedding: Tensor, shard: Shard = WHOLE):
        # Vocabularies are roughly in order of frequency, so ids follow Zipf's law, less its steep start.
        draws = torch.rand(4, 64, generator=torch.Generator().manual_seed(0))
        ids = (257**draws - 1) / 256 * (config.vocab_size - 1)
        self.config, self.shard, self.passage = config, shard, Passage(shard.config(config), embedding, ids)

    def balance(self, layer: Layer) -> tuple[Layer, PerInput]:
        """An equivalent layer that suffers less from rounding, and how much each of its inputs matters."""
        importance = self._measure(layer)
        # Enlarging a column coarsens the rest of its group, so the root is a high one. No factor is under 1: the
        # activations only shrink, and so cannot overflow float16.
        wanted = {name: importance[name] ** (1 / 8) for name in LINEARS}
        layer, factors = enlarge(layer, wanted, self.config, self.shard)
        importance = _own(importance, self.config, self.shard)
        return layer, {name: importance[name] / factors[name].square() for name in LINEARS}

    def _measure(self, layer: Layer) -> PerInput:
        """How much each input of the whole layer matters: 1 or more."""
        watched = self.passage.cross(layer, _Watched)
        # Text wakes inputs that these tokens leave idle, so every input counts for twice the median besides.
        ratios = {name: linear.power / (2 * linear.power.median()) for name, linear in watched.items()}
        return {name: 1 + ratio.nan_to_num().clamp(max=1e7) for name, ratio in ratios.items()}


class _Watched:
    """Stands in for a Linear, and keeps the mean square of each input to its matrix."""

    def __init__(self, linear: Linear):
        self.linear = linear

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        self.power = normalize(x, self.linear.norm).float().square().mean(0)
        if isinstance(self.linear, Summed):
            self.power = self.linear.everyones(self.power)
        return self.linear(x, residual)


def enlarge(layer: Layer, factors: PerInput, config: ModelConfig, shard: Shard = WHOLE) -> tuple[Layer, PerInput]:
    """An equivalent float layer with its columns multiplied by about `factors`, and the factors that it really got.

    A shard is given the whole layer's factors, and returns its own.
    """
    # The query heads of a group read the same values, and so must agree on their factors.
    heads = factors["output"].view(config.kv_heads, -1, config.head_dim)
    values = heads.log().mean(1, keepdim=True).exp()
    factors = _own(factors | {"output": values.expand_as(heads).flatten()}, config, shard)

    def scaled(linear: Linear | Unfused, columns: Tensor, rows: Tensor | None = None) -> Linear:
        assert isinstance(linear, Linear)  # float projections always fuse
        assert isinstance(linear.weight, Tensor)
        dtype = linear.weight.dtype
        weight, bias, norm = linear.weight * columns.to(dtype), linear.bias, linear.norm
        if norm is not None:
            norm = Norm(norm.weight / columns.to(dtype), norm.eps)
        if rows is not None:
            weight, bias = weight.div_(rows.to(dtype)[:, None]), None if bias is None else bias / rows.to(dtype)
        return replace(linear, weight=weight, bias=bias, norm=norm)

    values = values.flatten()[shard.keys(config)]
    value_rows = F.pad(values, (len(factors["output"]) + len(values), 0), value=1)  # after the queries and keys
    up_rows = F.pad(factors["down"][:, None], (1, 0), value=1).flatten()
    return replace(
        layer,
        qkv=scaled(layer.qkv, factors["qkv"], value_rows),
        output=scaled(layer.output, factors["output"]),
        gate_up=scaled(layer.gate_up, factors["gate_up"], up_rows),
        down=scaled(layer.down, factors["down"]),
    ), factors


def _own(whole: PerInput, config: ModelConfig, shard: Shard) -> PerInput:
    return whole | {"output": whole["output"][shard.queries(config)], "down": whole["down"][shard.mlp(config)]}
