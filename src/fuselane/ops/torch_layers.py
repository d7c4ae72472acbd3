"""PyTorch twins of the layer kernels: the path for CPUs, and for GPUs without Triton."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.problems import Norm, Product, Rotation
from fuselane.kernels.weights import Fp8Weight, Int4Weight, Weight
from fuselane.ops import cpu_products, fp8

_GPU_CHUNK = 2**23  # weights widened at once, in about 100 MB


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if not (x.is_cpu and x.dtype is torch.float32):
        return torch.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)  # fewer operators than rms_norm runs on a CPU
    return x * norm.weight * x.new_full((), norm.eps).addcmul(length, length, value=1 / x.shape[-1]).rsqrt_()


def linear_refusals(product: Product) -> list[str]:
    return []


def linear(product: Product) -> Tensor:
    x = normalize(product.x, product.norm)
    y = _multiply(x, product.weight) if product.packed is None else cpu_products.packed_product(x, product.packed)
    if product.bias is not None:
        y = y + product.bias
    if product.gated:
        y = F.silu(y[:, 0::2].contiguous()) * y[:, 1::2]  # only contiguous inputs get a vectorized exponential
    return y if product.residual is None else y.add_(product.residual)


def _multiply(x: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return cpu_products.float_product(x, weight) if x.is_cpu else F.linear(x, weight)
    if x.is_cpu:
        if isinstance(weight, Fp8Weight):
            return cpu_products.fp8_product(x, weight)
        return cpu_products.int4_product(x, weight)
    return F.linear(x, weight.dequantize()) if weight.format == "int4" else widened_product(x, weight)


def widened_product(x: Tensor, weight: Int4Weight | Fp8Weight) -> Tensor:
    """For weights that dequantize to fp32: a few rows at a time, as the cache leaves no room for all of them.

    It reads nothing on the host, so a CUDA graph can hold it.
    """
    outputs, inputs = weight.shape
    y, step = x.new_empty(len(x), outputs), max(_GPU_CHUNK // inputs, 1)
    for rows in (slice(start, start + step) for start in range(0, outputs, step)):
        y[:, rows] = F.linear(x, weight.dequantize(rows).to(x.dtype))
    return y


def rotate(rotation: Rotation) -> Tensor:
    """Queries and keys turn together: for a few tokens, the cost is in the number of operators."""
    qkv, slots, (_, _, kv_heads, dim) = rotation.qkv, rotation.slots, rotation.k_pages.shape
    heads = qkv.shape[1] - 2 * kv_heads
    qk, v = qkv.split_with_sizes([heads + kv_heads, kv_heads], 1)
    if rotation.q_norm is not None:
        qk = torch.cat([normalize(qk[:, :heads], rotation.q_norm), normalize(qk[:, heads:], rotation.k_norm)], 1)
    (a, b), (cos, sin) = qk.chunk(2, 2), rotation.turns.unsqueeze(1).chunk(2, 2)
    turned = torch.cat([(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)], 2)
    q, k = turned.to(qkv.dtype).split_with_sizes([heads, kv_heads], 1)
    if min(slots.tolist(), default=0) < 0:
        slots, k, v = (x[slots >= 0] for x in (slots, k, v))
    scaled = (q, rotation.q_scale), (k, rotation.k_scale), (v, rotation.v_scale)
    q, k, v = (x if scale is None else fp8.narrow(x, scale, rotation.k_pages.dtype) for x, scale in scaled)
    rotation.k_pages.view(-1, kv_heads, dim).index_put_((slots,), k)
    rotation.v_pages.view(-1, kv_heads, dim).index_put_((slots,), v)
    return q
