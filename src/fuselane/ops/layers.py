"""A decoder layer's fused steps other than attention, each on the fastest backend that takes it."""

import torch
from torch import Tensor

from fuselane.kernels.problems import Product, Rotation
from fuselane.ops import backends, torch_layers


def linear(product: Product) -> Tensor:
    if _suits_kernels(product.x):
        for name in backends.usable(product.x.device):
            layers = backends.load(name, "layers")
            if not layers.linear_refusals(product):
                return layers.linear(product)
    return torch_layers.linear(product)


def rotate(rotation: Rotation) -> Tensor:
    if _suits_kernels(rotation.qkv) and "portable" in backends.usable(rotation.qkv.device):
        return backends.load("portable", "layers").rotate(rotation)
    return torch_layers.rotate(rotation)


def _suits_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.shape[0] > 0 and not (x.requires_grad and torch.is_grad_enabled())
