"""The arithmetic of rotary embeddings: differentiable, in fp32 or better, and rounded once."""

import torch
from torch import Tensor

from fuselane.errors import ArgumentError
from fuselane.flash_attn.checks import check_device, check_shape


def check_tables(x: Tensor, cos: Tensor, sin: Tensor, prefix: str = "") -> None:
    check_shape(f"{prefix}cos", cos, positions=None, pairs=None)
    check_shape(f"{prefix}sin", sin, positions=cos.shape[0], pairs=cos.shape[1])
    check_device(f"{prefix}cos", cos, x.device)
    check_device(f"{prefix}sin", sin, x.device)
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ArgumentError(f"{prefix}cos has {cos.shape[1]} pairs; heads of {x.shape[-1]} have {x.shape[-1] // 2}")


def turns_of(cos: Tensor, sin: Tensor) -> Tensor:
    """[..., 1, 3, pairs] from [..., pairs]. Rows 1 and 2 are a rotation's first column, and rows 0 and 1 its second."""
    return torch.stack([-sin, cos, sin], -2).unsqueeze(-3).to(torch.promote_types(cos.dtype, torch.float32))


def look_up(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of both tables. A position outside them takes the nearest, since a GPU's assertion cannot be caught."""
    positions = positions.clamp(0, len(cos) - 1)
    return cos[positions], sin[positions]


def rotate(x: Tensor, turns: Tensor, interleaved: bool) -> Tensor:
    """Turn the leading pairs of each head of x [..., heads, dim]. A pair is two neighbours if `interleaved`."""
    pairs = turns.shape[-1]
    if interleaved:
        first, second = x[..., 0 : 2 * pairs : 2, None], x[..., 1 : 2 * pairs : 2, None]
        turned = torch.addcmul(first * turns.mT[..., 1:], second, turns.mT[..., :2])
    else:
        first, second = x[..., None, :pairs], x[..., None, pairs : 2 * pairs]
        turned = torch.addcmul(first * turns[..., 1:, :], second, turns[..., :2, :])
    turned = turned.to(x.dtype, memory_format=torch.contiguous_format).flatten(-2)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)


def overwrite(x: Tensor, result: Tensor) -> Tensor:
    """Put the result in x, and return a tensor that carries its gradient.

    flash-attn's kernels write unseen by autograd, so its callers pass leaves and views that autograd would refuse.
    """
    if not result.requires_grad:
        return x.copy_(result)
    x.data.copy_(result.detach())
    return result
