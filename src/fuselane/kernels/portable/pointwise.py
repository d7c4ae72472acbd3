"""The steps of a layer that work a token at a time: RMSNorm, FP8 casts, the SiLU gate, RoPE and the cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuselane.kernels.parts.fp8 import largest, legible, load_scale, narrow
from fuselane.kernels.parts.products import deliver, destination, gate, inverse_rms
from fuselane.kernels.parts.rotary import caches, head_norms, put, turned
from fuselane.kernels.parts.tensors import Strided, offset, padded, read_rows, strided, write_rows
from fuselane.kernels.problems import Norm, Rotation
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, launch
from fuselane.kernels.weights import Fp8Weight


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else _prepare(x, norm, x.new_empty(x.shape), None)


def normalize_to_fp8(x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """And each token's scale, by which its largest element is the encoding's largest number."""
    scales = x.new_empty(len(x), dtype=torch.float32)
    return _prepare(x, norm, x.new_empty(x.shape, dtype=Fp8Weight.DTYPE), scales), scales


def _prepare(x: Tensor, norm: Norm | None, out: Tensor, scales: Tensor | None) -> Tensor:
    block, tensors = triton.next_power_of_2(x.shape[1]), (x, *(norm or (None, None)), out, scales)
    launch(_normalize, len(x), x.device, *tensors, x.shape[1], block, num_warps=min(max(block // 512, 1), 16))
    return out


@triton.jit
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    admit_next_kernel()
    column = tl.arange(0, BLOCK)[None, :]
    if weight is not None:
        gain = tl.load(weight + column, column < WIDTH, 0).to(tl.float32)
    await_inputs()
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(x + at, column < WIDTH, 0).to(tl.float32)
    if weight is not None:
        row = row * inverse_rms(row * row, WIDTH, eps) * gain
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(row)) / largest(out.dtype.element_ty), 1e-36)
        tl.store(scales + tl.program_id(0), scale)
        row = narrow(row, scale, out.dtype.element_ty)
    tl.store(out + at, row, column < WIDTH)


def to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """x is [batch, rows, heads, dim], with any strides, and `scale` [heads or 1]."""
    out, padded_dim = x.new_empty(x.shape, dtype=dtype), padded(x.shape[3])
    count, block = x.shape[:3].numel(), max(4096 // padded_dim, 1)
    sizes = count, *x.shape[1:3], int(len(scale) > 1), x.shape[3], block, padded_dim
    launch(_to_fp8, -(-count // block), x.device, strided(x), scale, legible(out), *sizes)
    return out


@triton.jit(do_not_specialize=["count", "rows", "heads", "scale_step"])
def _to_fp8(
    x: Strided,
    scale: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    scale_step: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    admit_next_kernel()
    await_inputs()
    i, column = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PADDED_DIM)
    values = read_rows(x, offset(x, i // heads // rows, i // heads % rows, i % heads), i < count, column)
    narrowed = narrow(values, load_scale(scale + i % heads * scale_step)[:, None], out.dtype.element_ty)
    write_rows(out, narrowed, (i.to(tl.int64), None, i < count), column, DIM)


def apply_gate(y: Tensor, residual: Tensor | None) -> Tensor:
    out = y.new_empty(y.shape[0], y.shape[1] // 2)
    launch(_apply_gate, y.shape[0] * -(-out.shape[1] // 1024), y.device, y, residual, out, out.shape[1], 1024)
    return out


@triton.jit
def _apply_gate(y: tl.tensor, residual: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    admit_next_kernel()
    await_inputs()
    token, first = tl.program_id(0) // tl.cdiv(WIDTH, BLOCK), tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK
    column = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
    pairs = tl.load(y + token.to(tl.int64) * (2 * WIDTH) + column, column < 2 * WIDTH, 0)
    deliver(
        gate(pairs), destination(out, residual, token + tl.arange(0, 1), first + tl.arange(0, BLOCK), token + 1, WIDTH)
    )


def rotate(rotation: Rotation) -> Tensor:
    qkv = rotation.qkv
    tokens, all_heads, dim = qkv.shape
    kv_heads = rotation.k_pages.shape[2]
    dtype = qkv.dtype if rotation.q_scale is None else rotation.k_pages.dtype
    q, padded_dim = qkv.new_empty(tokens, all_heads - 2 * kv_heads, dim, dtype=dtype), triton.next_power_of_2(dim)
    block = max(1024 // padded_dim, 1)  # few registers, so that it fits beside the kernels on both sides
    places = (legible(q), rotation.q_scale), *caches(rotation)
    tensors = qkv, rotation.turns, rotation.slots, *places, *head_norms(rotation)
    sizes = q.shape[1], kv_heads, dim, block, padded_dim
    launch(_rotate, tokens * -(-all_heads // block), qkv.device, *tensors, *sizes)
    return q


@triton.jit
def _rotate(
    qkv: tl.tensor,
    turns: tl.tensor,
    slots: tl.tensor,
    q: tl.tuple,
    k_pages: tl.tuple,
    v_pages: tl.tuple,
    q_gains: tl.tensor,
    k_gains: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """A program takes BLOCK of one token's heads, be they queries, keys or values."""
    admit_next_kernel()
    await_inputs()
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    token = (tl.program_id(0) // tl.cdiv(ALL_HEADS, BLOCK)).to(tl.int64)
    head = tl.program_id(0) % tl.cdiv(ALL_HEADS, BLOCK) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.arange(0, PADDED_DIM)[None, :]
    is_query, is_value, real = head < HEADS, head >= HEADS + KV_HEADS, (head < ALL_HEADS) & (column < DIM)

    slot, heads = tl.load(slots + token).to(tl.int64), qkv + (token * ALL_HEADS + head) * DIM
    value = tl.load(heads + column, real & is_value)
    gains = None if q_gains is None else tl.where(is_query, q_gains, k_gains)
    x = turned(heads, ~is_value, column, turns + token * DIM, gains, eps, DIM)

    in_cache = (slot * KV_HEADS + head - HEADS) * DIM + column
    put(q, (token * HEADS + head) * DIM + column, x, real & is_query)
    put(k_pages, in_cache, x, real & ~is_query & ~is_value & (slot >= 0))
    put(v_pages, in_cache - KV_HEADS * DIM, value, real & is_value & (slot >= 0))
