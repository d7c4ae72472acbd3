"""`NewTokens` on PyTorch's operators. Rotation is differentiable, in fp32 or better, and rounded once."""

from typing import Any

import torch
from torch import Tensor

from fuselane.errors import ArgumentError
from fuselane.kernels.problems import NewTokens


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn the leading pairs of each head of x [..., heads, dim] by its token's cos and sin [..., pairs]."""
    pairs, wide = cos.shape[-1], torch.promote_types(cos.dtype, torch.float32)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).to(x.dtype).flatten(-2)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)


def positions(tokens: NewTokens) -> Tensor:
    """Those of the queries: int64 [batch or 1, queries]."""
    token, starts, cu_seqlens = (
        torch.arange(tokens.q.shape[1], device=tokens.q.device),
        tokens.starts,
        tokens.cu_seqlens,
    )
    if cu_seqlens is None:
        return token[None] if starts is None else starts[:, None] + token * int(tokens.advancing)
    if len(cu_seqlens) < 2:
        return torch.zeros_like(token)[None]
    sequence = torch.searchsorted(cu_seqlens[1:-1], token, right=True)
    position = token - cu_seqlens[sequence] + (0 if starts is None else starts[sequence])
    return (position * ((token >= cu_seqlens[0]) & (token < cu_seqlens[-1])))[None]


def rotate(tokens: NewTokens) -> Tensor:
    """It reads no value on the host, so it can be traced."""
    cos, sin = tokens.cos, tokens.sin
    assert cos is not None
    assert sin is not None
    rows = positions(tokens).clamp(0, len(cos) - 1)
    return turn(tokens.q, cos[rows], -sin[rows] if tokens.conjugate else sin[rows], tokens.interleaved)


def overwrite(x: Tensor, result: Tensor) -> Tensor:
    """Put the result in x, and return a tensor that carries its gradient.

    flash-attn's kernels write unseen by autograd, so its callers pass leaves and views that autograd would refuse.
    """
    if not result.requires_grad:
        return x.copy_(result)
    x.data.copy_(result.detach())
    return result


def append(tokens: Any) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Unlike a kernel, it refuses a token that has no place."""
    q, table, lengths = tokens.new_results()
    pages, k, page_size = _pages(tokens), tokens.k, tokens.k_pages.shape[1]
    capacity, new = pages.shape[1] * page_size, 0 if k is None else k.shape[1]
    if q is not None:
        q.copy_(rotate(tokens))
        k = rotate(tokens._replace(q=k, advancing=True))
    if new:
        page, row = _places(pages, page_size, tokens.starts, new)
        if len(lost := (page < 0).nonzero()):
            raise ArgumentError(f"sequence {int(lost[0, 0])} has no place in the cache; check its length and pages")
        tokens.k_pages[page, row], tokens.v_pages[page, row] = k, tokens.v

    ends = tokens.starts.long() + new
    if tokens.padding is not None:
        padding = tokens.padding.clamp(0, capacity)
        page, row = _places(pages, page_size, padding, capacity)
        pages = (page * tokens.page_step + row * tokens.row_step).masked_fill_(page < 0, -1)
        ends = (ends.clamp(max=capacity) - padding).relu_()
    return q, None if table is None else table.copy_(pages), lengths.copy_(ends.clamp(-(2**31), 2**31 - 1))


def _pages(tokens: Any) -> Tensor:
    """Each sequence's, with -1 for any that does not exist."""
    table, rows = tokens.page_table, tokens.rows
    if table is None:
        table = torch.arange(len(tokens.q), device=tokens.q.device)[:, None] if rows is None else rows[:, None]
    elif rows is not None:
        inside = rows.clamp(0, len(table) - 1)
        table = table[inside].masked_fill_((inside != rows)[:, None], -1)
    return table.long().masked_fill((table < 0) | (table >= len(tokens.k_pages)), -1)


def _places(pages: Tensor, page_size: int, starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The page, or -1, and the row of `count` positions from each start."""
    position = starts[:, None] + torch.arange(count, device=starts.device)
    inside = position.clamp(0, pages.shape[1] * page_size - 1)
    return pages.gather(1, inside // page_size).masked_fill_(inside != position, -1), inside % page_size
