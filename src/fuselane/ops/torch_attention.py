"""Attention in PyTorch operators, for any device and float dtype. It is differentiable, in memory linear in length."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fuselane.kernels.problems import Attention
from fuselane.ops import sequences

_CHUNK = 256  # queries that are scored at once
_SCORES = 2**24  # fewer than that, if their scores would outnumber this

Result = tuple[Tensor, Tensor | None]  # output [batch, queries, heads, dim]; log-sum-exp [batch, queries, heads]


def forward(problem: Attention) -> tuple[Tensor, Tensor | None]:
    q, k, v = problem.q, problem.k, problem.v
    if not q.is_meta and torch.is_autocast_enabled(q.device.type):  # it would round scores, and change the dtype
        with torch.autocast(q.device.type, enabled=False):
            return forward(problem)
    if problem.cu_seqlens_q is not None or problem.page_table is not None:
        plan = sequences.plan(sequences.Indices.read(problem), problem.left, problem.deterministic, q.device)
        if not plan.batches:
            return nothing_seen(problem)
        out, lse = _follow(problem, plan)
    elif not (q.numel() and k.numel()):
        return nothing_seen(problem)
    elif problem.deterministic:  # libraries choose their order of summation by batch size, strides and alignment
        alone = zip(q.split(1), k.split(1), v.split(1), strict=True)
        out, lse = _join([_dense(problem, _copy(a), _copy(b), _copy(c), None) for a, b, c in alone], 0)
    else:
        out, lse = _dense(problem, q, k, v, None)
    return out.contiguous(), None if lse is None else lse.transpose(1, 2).contiguous()


def nothing_seen(problem: Attention) -> tuple[Tensor, Tensor | None]:
    """The result when no query sees a key. Its zero is a sum of no elements, so that gradients exist and are zero."""
    batch, queries, heads, _ = problem.q.shape
    zero = problem.q[:0].sum() + problem.k[:0].sum() + problem.v[:0].sum()
    lse = (zero.float() - torch.inf).repeat(batch, heads, queries) if problem.return_lse else None
    return zero.repeat(problem.q.shape), lse


def _follow(problem: Attention, plan: sequences.Plan) -> Result:
    """Run each dense batch of a ragged or paged problem, and put the rows back in order."""
    q, results = problem.q, []
    for size, q_rows, k_rows, real_keys in plan.batches:
        k, v = _take(problem.k, k_rows, size), _take(problem.v, k_rows, size)
        results.append(_dense(problem, _take(q, q_rows, size), k, v, real_keys))

    def restore(parts: Sequence[Tensor], fill: float) -> Tensor:
        if plan.places is None and len(parts) == 1:
            return parts[0].reshape(*q.shape[:2], *parts[0].shape[2:])
        rows = torch.cat([*(x.flatten(0, 1) for x in parts), parts[0].new_full((1, *parts[0].shape[2:]), fill)])
        return (rows[:-1] if plan.places is None else rows.index_select(0, plan.places)).unflatten(0, q.shape[:2])

    outs, lses = [out for out, _ in results], [lse for _, lse in results if lse is not None]
    return restore(outs, 0), restore(lses, -torch.inf) if lses else None


def _take(x: Tensor, rows: sequences.Rows, size: int) -> Tensor:
    """Rows of x, counted across its first two axes, as [size, length, heads, dim]. Nothing else is copied."""
    outer, inner, heads, dim = x.shape
    if outer == 1 or inner == 1 or x.stride(0) == inner * x.stride(1):
        x = x.view(-1, heads, dim)
        x = x[rows] if isinstance(rows, slice) else x.index_select(0, rows)
    else:
        rows = torch.arange(rows.start, rows.stop, device=x.device) if isinstance(rows, slice) else rows
        x = x[rows // inner, rows % inner]
    return x.view(size, -1, heads, dim)


def _dense(problem: Attention, q: Tensor, k: Tensor, v: Tensor, real_keys: Tensor | None) -> Result:
    """One batch of equal lengths, under the problem's options."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    left = keys if problem.left is None else min(problem.left, keys)
    right = queries if problem.right is None else min(problem.right, queries)
    fused = not problem.return_lse
    if fused and left >= keys - 1:
        sees_all = right >= queries - 1
        if sees_all or (right == 0 and queries == keys and real_keys is None):
            mask = None if real_keys is None else real_keys[:, None, None]
            if (out := _fused(q, k, v, problem.scale, mask, not sees_all)) is not None:
                return out, None

    def chunk(q: Tensor, k: Tensor, v: Tensor, position: int) -> Result:
        """Some queries, the first at `position`, over only the keys that they can see."""
        start, stop = max(position - left, 0), max(min(position + q.shape[1] + right, keys), 1)
        ahead = torch.arange(start - position, stop - position, device=q.device)
        own = torch.arange(q.shape[1], device=q.device)[:, None]
        mask = ((ahead >= own - left) & (ahead <= own + right))[None, None]
        if real_keys is not None:
            mask = mask & real_keys[:, None, None, start:stop]
        k, v = k[:, start:stop], v[:, start:stop]
        if fused and (out := _fused(q, k, v, problem.scale, mask, False)) is not None:
            return out, None
        out, lse = _unfused(q, k, v, problem.scale, mask)
        return out, lse if problem.return_lse else None

    step = _CHUNK
    if not (fused and q.is_cpu):
        step = max(1, min(_CHUNK, _SCORES // (batch * heads * min(keys, left + right + _CHUNK))))
    parts = [(part, k, v, keys - queries + i * step) for i, part in enumerate(q.split(step, 1))]
    if len(parts) > 1 and torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        # Keeping every chunk's scores, or even its mask, for the backward pass would take quadratic memory.
        return _join([checkpoint(chunk, *part, use_reentrant=False, preserve_rng_state=False) for part in parts], 1)
    return _join([chunk(*part) for part in parts], 1)


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor | None:
    """torch's flash attention, or None where torch might quietly build the whole matrix of scores instead."""
    (batch, queries, heads, dim), kv_heads = q.shape, k.shape[2]
    q, k, v = [x if x.stride(3) == 1 else _copy(x) for x in (q, k, v)]
    # A lone token's heads stand in for queries, so that each key is read once for its whole group.
    q = q.view(batch, kv_heads, -1, dim) if queries == 1 else q.transpose(1, 2)
    k, v, grouped = k.transpose(1, 2), v.transpose(1, 2), queries > 1 and heads > kv_heads
    if not q.is_cpu:
        cuda = torch.backends.cuda
        if not (q.is_cuda and cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, mask, 0.0, causal, grouped))):
            return None
        q, k, v = _copy(q), _copy(k), _copy(v)  # the GPU kernels assume aligned rows without checking
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return out.reshape(batch, 1, heads, dim) if queries == 1 else out.transpose(1, 2)


def _unfused(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Explicit scores in fp32 or better. `mask` is [batch or 1, 1, queries, keys]."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, (k.shape[2], -1)).to(wide), k.to(wide))
    scores = (scores * scale).masked_fill_(~mask[:, :, None], -torch.inf)
    top = scores.detach().amax(-1, keepdim=True)
    empty = top == -torch.inf
    weights = scores.sub_(top.masked_fill(empty, 0)).exp_()
    total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)  # no 0 / 0, in either direction
    out = torch.einsum("bhgqk,bkhd->bhgqd", weights, v.to(wide)) / total
    lse = (top + total.log()).squeeze(-1)
    return out.flatten(1, 2).transpose(1, 2).to(q.dtype), lse.flatten(1, 2).transpose(1, 2).float()


def _join(results: Sequence[Result], axis: int) -> Result:
    if len(results) == 1:
        return results[0]
    lses = [lse for _, lse in results if lse is not None]
    return torch.cat([out for out, _ in results], axis), torch.cat(lses, axis) if lses else None


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
