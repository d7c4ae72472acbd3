"""A projection, in any weight format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.problems import Int4Weight, Norm, Product, Weight
from fuselane.ops.layers import linear


@dataclass(frozen=True, slots=True)
class Linear:
    """A projection with the norm before it and the gate after it, so that one kernel can do all three."""

    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False
    order: Tensor | None = None  # [inputs] int32: the input that each column, and each of the norm's gains, is for
    packed: object = None  # see `Product`

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.order is not None:
            x = x.index_select(1, self.order)
        return linear(Product(x, self.weight, self.bias, self.norm, self.gated, residual, self.packed))

    def with_outputs(self, order: Tensor) -> "Linear":
        """Result i of the new projection is result order[i] of this one."""
        rows = torch.stack([2 * order, 2 * order + 1], 1).flatten() if self.gated else order
        weight = self.weight
        if isinstance(weight, Int4Weight):
            weight = replace(weight, words=weight.words[rows], groups=weight.groups.index_select(1, rows))
        else:
            weight = weight[rows]
        return replace(self, weight=weight, bias=None if self.bias is None else self.bias[rows])


@dataclass(frozen=True, slots=True)
class Unfused:
    """Projections of one input that differ in format or order. It computes what their fusion would."""

    first: Linear
    rest: "Linear | Unfused"
    gated: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        first, rest = self.first(x), self.rest(x)
        return F.silu(first).mul_(rest) if self.gated else torch.cat([first, rest], 1)

    def with_outputs(self, order: Tensor) -> "Unfused":
        assert self.gated
        return Unfused(self.first.with_outputs(order), self.rest.with_outputs(order), gated=True)


def fuse(parts: Sequence[Linear], gated: bool) -> Linear | Unfused:
    """One projection from several that share their input and norm. If `gated`, they are a gate and its value."""
    first, *rest = parts
    if not rest:
        return first
    if not all(_alike(first, part) for part in rest):
        return Unfused(first, fuse(rest, gated), gated)

    def joined(tensors: list, axis: int = 0) -> Tensor:
        return torch.stack(tensors, axis + 1).flatten(axis, axis + 1) if gated else torch.cat(tensors, axis)

    weights: list = [part.weight for part in parts]
    weight: Weight
    if isinstance(first.weight, Int4Weight):
        words, groups = joined([w.words for w in weights]), joined([w.groups for w in weights], 1)
        weight = replace(first.weight, words=words, groups=groups)
    else:
        weight = joined(weights)
    bias = None if first.bias is None else joined([part.bias for part in parts])
    return replace(first, weight=weight, bias=bias, gated=gated)


def _alike(a: Linear, b: Linear) -> bool:
    if getattr(a.weight, "group_size", None) != getattr(b.weight, "group_size", None):
        return False
    return a.order is b.order if a.order is None or b.order is None else torch.equal(a.order, b.order)
