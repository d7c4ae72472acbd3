"""Rotary embeddings at the positions of a dense or a ragged batch."""

import torch
from torch import Tensor

from fuselane.flash_attn import rotation
from fuselane.flash_attn.checks import BoundsError, check_indices, check_range, check_shape, readable


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`layers.rotary.apply_rotary_emb` in another order of arguments. `conjugate` turns the other way."""
    if cu_seqlens is None:
        check_shape("x", x, batch=None, length=None, heads=None, dim=None)
    else:
        check_shape("x", x, tokens=None, heads=None, dim=None)
        check_indices("cu_seqlens", cu_seqlens, x.device, offsets=None)
    if isinstance(seqlen_offsets, Tensor):
        sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        check_indices("seqlen_offsets", seqlen_offsets, x.device, batch=sequences)
    rotation.check_tables(x, cos, sin)

    rows, longest = len(cos), x.shape[1] if cu_seqlens is None else min(len(x), 1)
    if longest > rows:
        raise BoundsError(f"cos and sin have {rows} rows; x needs at least {longest}")
    if cu_seqlens is None and not isinstance(seqlen_offsets, Tensor):
        check_range("seqlen_offsets", seqlen_offsets, rows - longest, "the length of x and the rows of cos and sin")
        cos, sin = (table[seqlen_offsets : seqlen_offsets + longest] for table in (cos, sin))
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)
        if readable(x):
            check_range("the position of x", positions, rows - 1, f"the {rows} rows of cos and sin")
        cos, sin = rotation.look_up(cos, sin, positions)
    result = rotation.rotate(x, rotation.turns_of(cos, -sin if conjugate else sin), interleaved)
    return rotation.overwrite(x, result) if inplace else result


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Each token's position. Those outside every sequence stand at 0."""
    if cu_seqlens is None:
        return (torch.arange(x.shape[1], device=x.device)[:, None] + offsets).T
    token = torch.arange(len(x), device=x.device)
    if len(cu_seqlens) < 2:
        return torch.zeros_like(token)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), token, right=True)
    inside = (token >= cu_seqlens[0]) & (token < cu_seqlens[-1])
    return (token + (offsets - cu_seqlens[:-1])[sequence]) * inside
