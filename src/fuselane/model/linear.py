"""A projection, in any weight format."""

from dataclasses import dataclass

from torch import Tensor

from fuselane.kernels.problems import Norm, Product, Weight
from fuselane.ops.layers import linear


@dataclass(frozen=True, slots=True)
class Linear:
    """A projection with the norm before it and the gate after it, so that one kernel can do all three."""

    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return linear(Product(x, self.weight, self.bias, self.norm, self.gated, residual))
