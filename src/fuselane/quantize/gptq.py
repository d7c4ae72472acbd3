"""Rounding that makes up for its own error, judged by the model's activations on real text.

Each matrix is first refitted, so that on the inputs that the already rounded layers give it, its outputs are closer
to the float model's. Its columns are then rounded one by one, and those still to come absorb each error (GPTQ:
Frantar, Ashkboos, Hoefler and Alistarh, 2022).
"""

from dataclasses import replace

import torch
from torch import Tensor

from fuselane.checkpoint.quantizer import Passage, Probe
from fuselane.errors import CheckpointError
from fuselane.kernels.problems import Norm
from fuselane.kernels.weights import Int4Weight
from fuselane.model import int4
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear
from fuselane.model.llama import Layer
from fuselane.ops.torch_layers import normalize

_DAMPING = 0.01  # of the inputs' mean power, added to each: the text says little about some directions
_REFIT = 0.5  # the share of the least-squares correction that is applied; all of it would fit the text's accidents
_BLOCK = 128  # columns whose errors are passed on together, as one product
_CHUNK = 4096  # tokens of one product


class CalibratedQuantizer:
    """Call it on each fp32 layer in turn. Every text travels twice: through float layers, and through rounded ones."""

    def __init__(self, config: ModelConfig, embedding: Tensor, texts: Tensor, used: int, size: int, dtype: torch.dtype):
        """Of `texts` [count, length], only the first `used` affect the weights. `dtype` is how floats are stored."""
        self.probe, self.passage = Probe(config, embedding), Passage(config, embedding, texts.repeat(2, 1))
        self.tokens, self.size, self.dtype = used * texts.shape[1], size, dtype

    def __call__(self, layer: Layer) -> Layer:
        layer, _ = self.probe.balance(layer)
        twins = self.passage.cross(layer, lambda linear: _Twins(linear, self.tokens, self.size, self.dtype))
        return replace(layer, **{name: twin.rounded for name, twin in twins.items()})


class _Twins:
    """Stands in for a Linear, and rounds it when called. Half of the tokens meet the original, and half the result."""

    def __init__(self, linear: Linear, tokens: int, size: int, dtype: torch.dtype):
        self.exact, self.tokens, self.size, self.dtype = linear, tokens, size, dtype
        norm, bias = linear.norm, linear.bias
        norm = None if norm is None else Norm(norm.weight.to(dtype).float(), norm.eps)
        self.rounded = replace(linear, norm=norm, bias=None if bias is None else bias.to(dtype).float())

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        matrix, half = self.exact.weight, len(x) // 2
        assert isinstance(matrix, Tensor)
        y = x.new_empty(len(x), len(matrix) // (2 if self.exact.gated else 1))

        def run(linear: Linear, start: int) -> None:
            for rows in _chunks(start, start + half):
                y[rows] = linear(x[rows], None if residual is None else residual[rows].clone())

        run(self.exact, 0)
        hessian, drift = x.new_zeros(x.shape[1], x.shape[1]), x.new_zeros(x.shape[1], x.shape[1])
        shortfall = torch.zeros_like(matrix)  # (float outputs - present outputs).T @ present inputs
        for rows in _chunks(0, self.tokens):
            exact, present = normalize(x[rows], self.exact.norm), normalize(x[half:][rows], self.rounded.norm)
            weighted = present
            if residual is not None:  # a norm comes next, so an error counts in proportion to its token's size
                weighted = present / y[rows].square().mean(1, keepdim=True).clamp_(min=1e-12)
                shortfall.addmm_((residual[rows] - residual[half:][rows]).T, weighted)
            hessian.addmm_(present.T, weighted)
            drift.addmm_((exact - present).T, weighted)
        weight = compensated(matrix, hessian, shortfall.addmm_(matrix, drift), self.size, self.dtype)
        self.rounded = replace(self.rounded, weight=weight)
        run(replace(self.rounded, weight=weight.dequantize().contiguous()), half)
        return y


def _chunks(start: int, stop: int) -> list[slice]:
    return [slice(first, min(first + _CHUNK, stop)) for first in range(start, stop, _CHUNK)]


def compensated(matrix: Tensor, hessian: Tensor, shortfall: Tensor, size: int, dtype: torch.dtype) -> Int4Weight:
    """Round an fp32 matrix whose inputs have the second moments `hessian`. Its fp32 scales are exact in `dtype`."""
    if not (hessian.isfinite().all() and shortfall.isfinite().all()):
        raise CheckpointError("the model's activations on the text are not finite, so its weights may be damaged")
    # The largest inputs go first, while most columns are left to absorb their errors. Groups stay where they are.
    order = hessian.diagonal().argsort(descending=True, stable=True)
    restore, power = order.argsort(), hessian.diagonal().mean().clamp(min=1e-20)
    hessian = (hessian[order][:, order] / power).double()
    hessian.diagonal().add_(_DAMPING)
    # Upper triangular, with spread.T @ spread the inverse: row i says how column i's error is best passed on.
    identity = torch.eye(len(order), device=order.device)
    factor = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1).float()
    spread = torch.linalg.solve_triangular(factor, identity, upper=True)
    columns = (matrix.T[order] + _REFIT * spread.T @ (spread @ (shortfall.T[order] / power))).contiguous()

    cost = spread.diagonal() ** -2  # of a column's error, after the later ones have absorbed what they can
    scales, zeros = int4.quantize(columns[restore].T.contiguous(), size, cost[restore], dtype).groups.float().unbind(2)
    grids = list(zip(scales.contiguous(), 1 / scales.clamp(min=1e-30), -zeros, 15 - zeros, strict=True))
    spread /= spread.diagonal().clone()[:, None]
    levels, groups = torch.empty_like(columns), (order // size).tolist()
    for start in range(0, len(order), _BLOCK):
        end = min(start + _BLOCK, len(order))
        for i in range(start, end):
            scale, inverse, lowest, highest = grids[groups[i]]
            level = torch.mul(columns[i], inverse, out=levels[i]).round_().clamp_(lowest, highest)
            error = columns[i].addcmul_(level, scale, value=-1)  # it takes its column's place
            columns[i + 1 : end].addr_(spread[i, i + 1 : end], error, alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, columns[start:end], alpha=-1)
    codes = levels[restore] + zeros.repeat_interleave(size, 0)[: len(order)]
    return Int4Weight.pack(codes.T.contiguous(), scales.T, zeros.T, size)
