"""The steps of a layer that work a token at a time: RMSNorm, the SiLU gate, and RoPE with the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from fuselane.kernels.parts.products import deliver, destination, gate, inverse_rms
from fuselane.kernels.parts.rotary import head_norms, turned
from fuselane.kernels.problems import Norm, Rotation
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, launch


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    out, block = x.new_empty(x.shape), triton.next_power_of_2(x.shape[1])
    launch(_normalize, x.shape[0], x.device, x, *norm, out, x.shape[1], block, num_warps=min(max(block // 512, 1), 16))
    return out


@triton.jit
def _normalize(
    x: tl.tensor, weight: tl.tensor, eps: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    admit_next_kernel()
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH).to(tl.float32)
    await_inputs()
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    row = tl.load(x + at, column < WIDTH, 0).to(tl.float32)
    tl.store(out + at, row * inverse_rms(row * row, WIDTH, eps) * gain, column < WIDTH)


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
    q, padded_dim = qkv.new_empty(tokens, all_heads - 2 * kv_heads, dim), triton.next_power_of_2(dim)
    block = max(1024 // padded_dim, 1)  # few registers, so that it fits beside the kernels on both sides
    tensors = qkv, rotation.turns, rotation.slots, q, rotation.k_pages, rotation.v_pages, *head_norms(rotation)
    sizes = q.shape[1], kv_heads, dim, block, padded_dim
    launch(_rotate, tokens * -(-all_heads // block), qkv.device, *tensors, *sizes)
    return q


@triton.jit
def _rotate(
    qkv: tl.tensor,
    turns: tl.tensor,
    slots: tl.tensor,
    q: tl.tensor,
    k_pages: tl.tensor,
    v_pages: tl.tensor,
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
    tl.store(q + (token * HEADS + head) * DIM + column, x, real & is_query)
    tl.store(k_pages + in_cache, x, real & ~is_query & ~is_value & (slot >= 0))
    tl.store(v_pages + in_cache - KV_HEADS * DIM, value, real & is_value & (slot >= 0))
