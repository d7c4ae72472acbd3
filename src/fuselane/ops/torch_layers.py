"""PyTorch twins of the layer kernels: the path for CPUs, and for GPUs without Triton."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.problems import Int4Weight, Norm, Product, Rotation


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def linear_refusals(product: Product) -> list[str]:
    return []


def linear(product: Product) -> Tensor:
    weight = product.weight.dequantize() if isinstance(product.weight, Int4Weight) else product.weight
    y = F.linear(normalize(product.x, product.norm), weight, product.bias)
    if product.gated:
        y = F.silu(y[:, 0::2]) * y[:, 1::2]
    return y if product.residual is None else y.add_(product.residual)


def rotate(rotation: Rotation) -> Tensor:
    kv_heads = rotation.k_pages.shape[2]
    q, k, v = rotation.qkv.split([rotation.qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    cos, sin = rotation.turns[:, None].chunk(2, -1)

    def turn(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    kept = rotation.slots >= 0
    rotation.k_pages.flatten(0, 1)[rotation.slots[kept]] = turn(normalize(k, rotation.k_norm))[kept]
    rotation.v_pages.flatten(0, 1)[rotation.slots[kept]] = v[kept]
    return turn(normalize(q, rotation.q_norm))
