"""A projection, in any weight format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.problems import Norm, Product
from fuselane.kernels.weights import Fp8Weight, Int4Weight, Weight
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
        weight = _from_rows([self.weight], lambda tensors, axis: tensors[0].index_select(axis, rows))
        return replace(self, weight=weight, bias=None if self.bias is None else self.bias[rows])

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Linear":
        """The same projection, with each tensor of its weight wherever `move` copies it."""
        return replace(self, weight=_from_rows([self.weight], lambda tensors, _: move(tensors[0])))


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

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Unfused":
        return Unfused(self.first.moved(move), self.rest.moved(move), self.gated)


def fuse(parts: Sequence[Linear], gated: bool) -> Linear | Unfused:
    """One projection from several that share their input and norm. If `gated`, they are a gate and its value."""
    first, *rest = parts
    if not rest:
        return first
    if not all(_alike(first, part) for part in rest):
        return Unfused(first, fuse(rest, gated), gated)

    def joined(tensors: list, axis: int = 0) -> Tensor:
        return torch.stack(tensors, axis + 1).flatten(axis, axis + 1) if gated else torch.cat(tensors, axis)

    weight = _from_rows([part.weight for part in parts], joined)
    bias = None if first.bias is None else joined([part.bias for part in parts])
    return replace(first, weight=weight, bias=bias, gated=gated)


def _from_rows(weights: list, arrange: Callable[[list[Tensor], int], Tensor]) -> Weight:
    """One weight from the rows of alike ones. `arrange` gets the same tensor of each, and the axis of its outputs."""
    first = weights[0]
    if isinstance(first, Int4Weight):
        words, groups = arrange([w.words for w in weights], 0), arrange([w.groups for w in weights], 1)
        return replace(first, words=words, groups=groups)
    if isinstance(first, Fp8Weight):  # as bytes, which every device can move
        values = arrange([w.values.view(torch.uint8) for w in weights], 0).view(first.DTYPE)
        return replace(first, values=values, scales=arrange([w.scales for w in weights], 1))
    return arrange(weights, 0)


def _alike(a: Linear, b: Linear) -> bool:
    if any(getattr(a.weight, name, None) != getattr(b.weight, name, None) for name in ("format", "group_size")):
        return False
    return a.order is b.order if a.order is None or b.order is None else torch.equal(a.order, b.order)
