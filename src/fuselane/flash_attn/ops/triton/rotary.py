"""Rotary embeddings at the positions of a dense or a ragged batch."""

import torch
from torch import Tensor

from fuselane.flash_attn.checks import BoundsError, check_angles, check_indices, check_range, check_shape, readable
from fuselane.kernels.problems import NewTokens
from fuselane.ops.new_tokens import rotate
from fuselane.ops.torch_new_tokens import positions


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
        sequences = x.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
        check_indices("seqlen_offsets", seqlen_offsets, x.device, batch=sequences)

    rows, longest = check_angles(x, cos, sin), x.shape[1] if cu_seqlens is None else min(x.shape[0], 1)
    if longest > rows:
        raise BoundsError(f"cos and sin have {rows} rows; x needs at least {longest}")
    starts = None
    if isinstance(seqlen_offsets, Tensor):
        starts = seqlen_offsets.contiguous()
    elif cu_seqlens is None:
        check_range("seqlen_offsets", seqlen_offsets, rows - longest, "the length of x and the rows of cos and sin")
        if seqlen_offsets:
            cos, sin = cos[seqlen_offsets : seqlen_offsets + longest], sin[seqlen_offsets : seqlen_offsets + longest]
    elif seqlen_offsets:
        starts = cu_seqlens.new_full((max(len(cu_seqlens) - 1, 0),), seqlen_offsets, dtype=torch.int64)

    tokens = NewTokens(x, cos, sin, starts, bool(interleaved), conjugate=bool(conjugate), inplace=bool(inplace))
    if cu_seqlens is not None:
        tokens = tokens._replace(q=x[None], cu_seqlens=cu_seqlens.contiguous())
    if (starts is not None or cu_seqlens is not None) and readable(x):
        check_range("the position of x", positions(tokens).squeeze(0), rows - 1, f"the {rows} rows of cos and sin")
    result = rotate(tokens)
    return result if cu_seqlens is None else x if result is tokens.q else result.squeeze(0)
