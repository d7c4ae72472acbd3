"""The steps around a matrix product: the norm before it, and the bias, gate and residual after it. All in fp32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fuselane.kernels.counters import counters


def split_scratch(tiles: int, splits: int, tile_size: int, device: torch.device) -> tuple | None:
    """What `sum_splits` needs, if the inputs are split at all."""
    if splits == 1:
        return None
    return torch.empty(tiles * splits * tile_size, dtype=torch.float32, device=device), counters(tiles, device)


@triton.jit
def inverse_rms(squares: tl.tensor, count: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """[rows, 1] from squares [rows, columns], which cover `count` real elements."""
    return tl.rsqrt(tl.sum(squares, 1) / count + eps)[:, None]


@triton.jit
def add_bias(y: tl.tensor, bias: tl.tensor, output: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    if bias is not None:
        y += tl.load(bias + output, output < OUTPUTS).to(tl.float32)
    return y


@triton.jit
def gate(y: tl.tensor) -> tl.tensor:
    """silu(gate) * value, from [tokens, outputs] whose columns alternate between the two."""
    gates, values = tl.split(y.to(tl.float32).reshape([y.shape[0], y.shape[1] // 2, 2]))
    return gates / (1 + tl.exp(-gates)) * values


class Destination(NamedTuple):
    pointers: tl.tensor
    mask: tl.tensor
    residual: tl.tensor


@triton.jit
def destination(
    out: tl.tensor, residual: tl.tensor, token: tl.tensor, column: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr
) -> Destination:
    """Where a tile of the result goes. Made early, it has the residual in hand by the time the sums are."""
    at = token.to(tl.int64)[:, None] * WIDTH + column[None, :]
    mask = (token < tokens)[:, None] & (column < WIDTH)[None, :]
    return Destination(out + at, mask, 0.0 if residual is None else tl.load(residual + at, mask).to(tl.float32))


@triton.jit
def deliver(y: tl.tensor, to: Destination) -> None:
    tl.store(to.pointers, y.to(tl.float32) + to.residual, to.mask)
