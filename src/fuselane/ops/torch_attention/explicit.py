"""A block's attention with its scores written out, in fp32 or better. This takes every option."""

import torch
from torch import Tensor

from fuselane.kernels.problems import Attention
from fuselane.ops import fp8
from fuselane.ops.torch_attention import dropout
from fuselane.ops.torch_attention.blocks import Block, Result, Triple, Upstream, accumulator


def forward(block: Block) -> Result:
    """The result without sinks."""
    problem = block.problem
    q = problem.q if problem.q_scale is None else fp8.widen(problem.q, problem.q_scale, accumulator(problem))
    q, k, v = (_grouped(problem, x) for x in (q, problem.k, problem.v))
    weights, lse = _softmax(block, _scores(problem, q, k))
    if problem.seed is not None:
        weights.mul_(dropout.kept(block).view_as(weights)).mul_(problem.dropout_gain)
    out = _ungrouped(weights @ v, problem.q).to(problem.out_dtype or problem.q.dtype)
    return out, lse.view(block.batch, block.heads, block.queries).mT if problem.return_lse else None


def backward(block: Block, upstream: Upstream, d_bias: Tensor | None) -> Triple:
    """A block has whole rows, so it normalizes them afresh, and needs neither the rounded output nor the fp32 lse."""
    problem = block.problem
    q, k, v, d_out = (_grouped(problem, x) for x in (problem.q, problem.k, problem.v, upstream.d_out))
    scores = _scores(problem, q, k)
    cap_slope = None if problem.softcap is None else (scores / problem.softcap).square_().neg_().add_(1)
    weights, lse = _softmax(block, scores)
    by_head = block.batch, block.heads, block.queries, -1
    if problem.sinks is not None:
        weights.view(by_head).mul_(share_of_keys(lse.view(by_head), problem.sinks[:, None, None]))
    kept = weights
    if problem.seed is not None:
        kept = (weights * dropout.kept(block).view_as(weights)).mul_(problem.dropout_gain)

    d_scores = (d_out @ v.mT).mul_(kept)
    delta = d_scores.sum(-1, keepdim=True)
    if upstream.d_lse is not None:
        delta -= _grouped(problem, upstream.d_lse[..., None])
    d_scores.addcmul_(weights, delta, value=-1)
    if d_bias is not None:
        d_bias += d_scores.view(by_head).sum_to_size(d_bias.shape)
    if cap_slope is not None:
        d_scores *= cap_slope
    d_q, d_k = (d_scores @ k).mul_(problem.scale), (d_scores.mT @ q).mul_(problem.scale)
    return _ungrouped(d_q, problem.q), _ungrouped(d_k, problem.k), _ungrouped(kept.mT @ d_out, problem.v)


def share_of_keys(lse: Tensor, sinks: Tensor) -> Tensor:
    """The part of a row's weight that its sink leaves, given the log-sum-exp of the keys alone."""
    return (lse - sinks).sigmoid_().masked_fill_(lse == -torch.inf, 0)


def _scores(problem: Attention, q: Tensor, k: Tensor) -> Tensor:
    scores = q @ k.mT
    if problem.softcap is None:
        return scores.mul_(problem.scale)
    return scores.mul_(problem.scale / problem.softcap).tanh_().mul_(problem.softcap)


def _softmax(block: Block, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, in place of the scores, and the log-sum-exp with a last axis of 1."""
    if (addend := block.addend()) is not None:
        scores.view(block.batch, block.heads, block.queries, block.keys).add_(addend)
    top = scores.amax(-1, keepdim=True)
    empty = top == -torch.inf
    total = scores.sub_(top.masked_fill(empty, 0)).exp_().sum(-1, keepdim=True).masked_fill_(empty, 1)
    if block.problem.q_scale is not None:
        fp8.round_weights(scores, block.problem.q.dtype)
    return scores.div_(total), top + total.log()


def _grouped(problem: Attention, x: Tensor) -> Tensor:
    """[batch, kv_heads, group * length, dim], so that one product serves all the heads that share keys."""
    return x.transpose(1, 2).reshape(len(x), problem.k.shape[2], -1, x.shape[3]).to(accumulator(problem))


def _ungrouped(x: Tensor, like: Tensor) -> Tensor:
    batch, length, heads, _ = like.shape
    return x.view(batch, heads, length, -1).transpose(1, 2)
