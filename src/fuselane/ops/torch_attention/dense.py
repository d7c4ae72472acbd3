"""A dense batch, cut into blocks that are each small enough for the fused or the explicit operators."""

import torch
from torch import Tensor

from fuselane.kernels.problems import Attention
from fuselane.ops.torch_attention import explicit, fused
from fuselane.ops.torch_attention.blocks import Block, Cut, Result, Triple, Upstream, accumulator, blank, fresh

_QUERIES = 256  # to a block under a window: more would mostly score hidden keys
_SEQUENCES = 2**16 - 1  # the most that a grid axis of torch's GPU kernels holds
_CPU_SCORES, _GPU_SCORES = 2**22, 2**24  # to a block, unless a single query has more


def forward(block: Block) -> Result:
    """The result without sinks."""
    fuses = fused.takes(block)
    if (cuts := _cuts(block, fuses)) is None:
        return (fused if fuses else explicit).forward(_isolated(block))
    out, lse = blank(block.problem)
    for cut in cuts:
        out[cut.sequences, cut.queries], part = forward(block.cut(cut))
        if lse is not None and part is not None:
            lse[cut.sequences, cut.queries] = part
    return out, lse


def backward(block: Block, upstream: Upstream, d_bias: Tensor | None) -> Triple:
    """The gradients, in any float dtype and layout. That of the bias is added to `d_bias`."""
    fuses = d_bias is None and fused.takes_backward(block, upstream)
    if (cuts := _cuts(block, fuses)) is None:
        block = _isolated(block)
        if block.problem.deterministic:
            upstream = upstream._replace(out=fresh(upstream.out), d_out=fresh(upstream.d_out))
        return fused.backward(block, upstream) if fuses else explicit.backward(block, upstream, d_bias)
    d_q, d_k, d_v = zero_gradients(block.problem)
    for cut in cuts:
        parts = backward(block.cut(cut), upstream.cut(cut), cut.of_scores(d_bias))
        for total, part in zip((cut.of_queries(d_q), cut.of_keys(d_k), cut.of_keys(d_v)), parts, strict=True):
            total.add_(part)
    return d_q, d_k, d_v


def zero_gradients(problem: Attention) -> Triple:
    wide, device = accumulator(problem), problem.q.device
    d_q, d_k, d_v = (torch.zeros(x.shape, dtype=wide, device=device) for x in (problem.q, problem.k, problem.v))
    return d_q, d_k, d_v


def _cuts(block: Block, fuses: bool) -> list[Cut] | None:
    """Smaller blocks that cover every visible score, or None if this one can run as it is."""
    batch, queries, keys, low, high = block.batch, block.queries, block.keys, block.low, block.high
    if not (batch and queries and keys and block.heads):
        return []
    if block.problem.deterministic and batch > 1:
        return [Cut(slice(i, i + 1), slice(0, queries), slice(0, keys)) for i in range(batch)]
    blind = max(-high, 0)  # queries that stand too early to see any key
    size, step = (_SEQUENCES, queries) if fuses and block.plain else _block_size(block, fuses)
    if size >= batch and step >= queries and not blind and low <= 0 and queries + high >= keys:
        return None
    return [
        Cut(slice(first, first + size), slice(start, stop), slice(max(start + low, 0), stop + high))
        for start in range(blind, queries, step)
        for stop in [min(start + step, queries)]
        for first in range(0, batch, size)
    ]


def _block_size(block: Block, fuses: bool) -> tuple[int, int]:
    """Sequences and queries. The explicit operators hold every score, and the fused ones only the addend."""
    problem, queries, keys, heads, shared = block.problem, block.queries, block.keys, block.heads, False
    if fuses:
        terms = [x for x in (problem.mask, problem.bias) if x is not None]
        if not block.banded and problem.alibi_slopes is None and all(x.shape[2] == 1 for x in terms):
            return _SEQUENCES, queries
        terms += [] if problem.alibi_slopes is None else [problem.alibi_slopes]
        shared, heads = all(len(x) == 1 for x in terms), max((x.shape[1] for x in terms), default=1)
    if block.banded:
        queries, keys = min(queries, _QUERIES), min(keys, max(block.high - block.low, 0) + _QUERIES)
    rows = max((_CPU_SCORES if problem.q.is_cpu else _GPU_SCORES) // (heads * keys), 1)
    step = min(queries, rows)
    return _SEQUENCES if shared else min(rows // step, _SEQUENCES), step


def _isolated(block: Block) -> Block:
    """Libraries choose their order of summation by strides and alignment too, so equal bits need fresh copies."""
    problem = block.problem
    if not problem.deterministic:
        return block
    copy = problem._replace(q=fresh(problem.q), k=fresh(problem.k), v=fresh(problem.v))
    return Block(copy, block.position, block.origins)
