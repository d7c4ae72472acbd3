"""Attention in PyTorch operators, for any device and dtype, in memory linear in length.

Ragged and paged problems become dense batches here, and `dense` computes those. Nothing relies on autograd.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fuselane.kernels.problems import Attention, Backward, Gradients
from fuselane.ops import fp8, sequences
from fuselane.ops.torch_attention import dense, explicit
from fuselane.ops.torch_attention.blocks import Block, Result, Upstream, accumulator, blank


def forward(problem: Attention) -> tuple[Tensor, Tensor | None]:
    if _autocasts(problem):
        with torch.autocast(problem.q.device.type, enabled=False):
            return forward(problem)
    if problem.k_scale is not None:
        for name in "q_scale", "k_scale", "v_scale":
            if (scale := getattr(problem, name)) is not None:
                fp8.check_scale(name, *scale.tolist())
    return _finish(problem, _attend)


def nothing_seen(problem: Attention) -> tuple[Tensor, Tensor | None]:
    """The result when no query sees a key."""
    return _finish(problem, blank)


def backward(problem: Attention, given: Backward) -> Gradients:
    if _autocasts(problem):
        with torch.autocast(problem.q.device.type, enabled=False):
            return backward(problem, given)
    q, bias, wide = problem.q, problem.bias, accumulator(problem)
    delta = torch.linalg.vecdot(given.out.to(wide), given.d_out.to(wide))
    lse, d_lse = given.lse.mT, None if given.d_lse is None else given.d_lse.mT
    if d_lse is not None:
        delta -= d_lse
    if problem.sinks is not None and wide is torch.float64:
        # A sink's gradient is -exp(sink - lse) * delta. Moving the rounding of lse into delta cancels it.
        _, exact = _attend(problem._replace(return_lse=True))
        assert exact is not None
        delta *= (lse - torch.logaddexp(exact, problem.sinks)).nan_to_num(0, 0, 0).exp()

    upstream = Upstream(given.out, given.d_out, lse, d_lse)
    d_bias = bias.new_zeros(bias.shape, dtype=wide) if bias is not None and given.bias_gradient else None
    if _is_dense(problem):
        gradients = dense.backward(Block.whole(problem), upstream, d_bias)
    else:
        gradients = dense.zero_gradients(problem)
        for batch in _plan(problem).batches:
            parts = dense.backward(_block(problem, batch), _upstream(upstream, batch), None)
            for rows, total, part in zip((batch.queries, batch.keys, batch.keys), gradients, parts, strict=True):
                rows.add(total, part)
    d_q, d_k, d_v = (x.to(q.dtype).contiguous() for x in gradients)
    if bias is not None and d_bias is not None:
        d_bias = d_bias.to(bias.dtype)
    return Gradients(d_q, d_k, d_v, d_bias, delta.mT.contiguous())


def _autocasts(problem: Attention) -> bool:
    """Autocast would round the scores, and change the result's dtype."""
    return not problem.q.is_meta and torch.is_autocast_enabled(problem.q.device.type)


def _is_dense(problem: Attention) -> bool:
    return problem.cu_seqlens_q is None and problem.page_table is None


def _plan(problem: Attention) -> sequences.Plan:
    return sequences.plan(sequences.Indices.read(problem), problem.left, problem.deterministic, problem.q.device)


def _attend(problem: Attention) -> Result:
    """The result without sinks."""
    compute = dense.forward if problem.k_scale is None else _forward_in_fp8
    if _is_dense(problem):
        return compute(Block.whole(problem))
    plan = _plan(problem)
    if not plan.batches:
        return blank(problem)
    results = [compute(_block(problem, batch)) for batch in plan.batches]
    outs, lses = [out for out, _ in results], [lse for _, lse in results if lse is not None]
    return plan.restore(outs, 0), plan.restore(lses, -torch.inf) if lses else None


def _forward_in_fp8(block: Block) -> Result:
    """Keys and values are widened once for all the block's cuts. FP8 queries stay so, which makes `explicit` round."""
    problem, wide = block.problem, accumulator(block.problem)
    assert problem.k_scale is not None
    assert problem.v_scale is not None
    q = problem.q.to(wide) if problem.q_scale is None else problem.q
    k, v = fp8.widen(problem.k, problem.k_scale, wide), fp8.widen(problem.v, problem.v_scale, wide)
    widened = problem._replace(q=q, k=k, v=v, k_scale=None, v_scale=None)
    out, lse = dense.forward(Block(widened, block.position, block.origins))
    return out.to(problem.out_dtype or problem.q.dtype), lse


def _finish(problem: Attention, attend: Callable[[Attention], Result]) -> tuple[Tensor, Tensor | None]:
    """Let the sinks take their share, and lay the result out as the contract says."""
    out, lse = attend(problem if problem.sinks is None else problem._replace(return_lse=True))
    if lse is not None and problem.sinks is not None:
        out.mul_(explicit.share_of_keys(lse, problem.sinks)[..., None])
        lse = torch.logaddexp(lse, problem.sinks)
    return out.contiguous(), lse.mT.float().contiguous() if lse is not None and problem.return_lse else None


def _block(problem: Attention, batch: sequences.Batch) -> Block:
    (queries, keys, bias, origins), slopes = batch, problem.alibi_slopes
    if slopes is not None and len(slopes) > 1:
        slopes = slopes[origins[:, 0]]
    q, k, v = queries.take(problem.q), keys.take(problem.k), keys.take(problem.v)
    part = problem._replace(q=q, k=k, v=v, bias=bias, alibi_slopes=slopes)
    return Block(part, keys.shape[1] - queries.shape[1], origins)


def _upstream(upstream: Upstream, batch: sequences.Batch) -> Upstream:
    """A batch's rows. Its padding is made to look like queries that saw nothing, and that nothing used."""
    (out, d_out, lse, d_lse), take = upstream, batch.queries.take
    return Upstream(take(out), take(d_out, 0), take(lse, -torch.inf), None if d_lse is None else take(d_lse, 0))
