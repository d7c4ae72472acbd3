"""A decoder layer's fused steps other than attention, each on the fastest backend that takes it."""

from torch import Tensor

from fuselane.kernels.problems import Product, Rotation
from fuselane.ops import torch_layers


def linear(product: Product) -> Tensor:
    return torch_layers.linear(product)


def rotate(rotation: Rotation) -> Tensor:
    return torch_layers.rotate(rotation)
