"""Attention in PyTorch operators, for any device and float dtype, in memory linear in length.

Ragged and paged problems become dense batches here, and `dense` computes those. Nothing relies on autograd.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fuselane.kernels.problems import Attention, Backward, Gradients
from fuselane.ops import sequences
from fuselane.ops.torch_attention import dense, explicit
from fuselane.ops.torch_attention.blocks import Block, Result, Upstream, accumulator, blank


def forward(problem: Attention) -> tuple[Tensor, Tensor | None]:
    if _autocasts(problem):
        with torch.autocast(problem.q.device.type, enabled=False):
            return forward(problem)
    return _finish(problem, *_attend(problem))


def nothing_seen(problem: Attention) -> tuple[Tensor, Tensor | None]:
    """The result when no query sees a key."""
    return _finish(problem, *blank(problem))


def backward(problem: Attention, given: Backward) -> Gradients:
    if _autocasts(problem):
        with torch.autocast(problem.q.device.type, enabled=False):
            return backward(problem, given)
    q, bias, wide = problem.q, problem.bias, accumulator(problem)
    delta = torch.linalg.vecdot(given.out.to(wide), given.d_out.to(wide))
    lse, d_lse = given.lse.mT, None
    if given.d_lse is not None:
        d_lse = given.d_lse.mT.masked_fill(lse == -torch.inf, 0)  # whatever consumed -inf may well send back NaN
        delta -= d_lse
    if problem.sinks is not None and wide is torch.float64:
        # A sink's gradient is -exp(sink - lse) * delta. Moving the rounding of lse into delta cancels it.
        delta *= (lse - torch.logaddexp(_attend(problem)[1], problem.sinks)).nan_to_num(0, 0, 0).exp()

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
    if _is_dense(problem):
        return dense.forward(Block.whole(problem))
    batches, places = _plan(problem)
    if not batches:
        return blank(problem)

    def restore(parts: Sequence[Tensor], fill: float) -> Tensor:
        """Put the batches' rows back in order."""
        row = parts[0].shape[2:]
        if places is None and len(parts) == 1:
            return parts[0].reshape(*problem.q.shape[:2], *row)
        rows = [x.flatten(0, 1) for x in parts]
        if places is None:
            return torch.cat(rows).view(*problem.q.shape[:2], *row)
        rows.append(rows[0].new_full((1, *row), fill))
        return torch.cat(rows).index_select(0, places).view(*problem.q.shape[:2], *row)

    outs, lses = zip(*(dense.forward(_block(problem, batch)) for batch in batches), strict=True)
    return restore(outs, 0), restore(lses, -torch.inf)


def _finish(problem: Attention, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor | None]:
    """Let the sinks take their share, and lay the result out as the contract says."""
    if problem.sinks is not None:
        out.mul_(explicit.share_of_keys(lse, problem.sinks)[..., None])
        lse = torch.logaddexp(lse, problem.sinks)
    return out.contiguous(), lse.mT.float().contiguous() if problem.return_lse else None


def _block(problem: Attention, batch: sequences.Batch) -> Block:
    q, k, v = batch.queries.take(problem.q), batch.keys.take(problem.k), batch.keys.take(problem.v)
    real, slopes = batch.keys.real, problem.alibi_slopes
    if slopes is not None and len(slopes) > 1:
        slopes = slopes[batch.origins[:, 0]]
    part = problem._replace(q=q, k=k, v=v, mask=None if real is None else real[:, None, None], alibi_slopes=slopes)
    return Block(part, k.shape[1] - q.shape[1], batch.origins)


def _upstream(upstream: Upstream, batch: sequences.Batch) -> Upstream:
    """A batch's rows. Its padding is made to look like queries that saw nothing, and that nothing used."""
    (out, d_out, lse, d_lse), take = upstream, batch.queries.take
    return Upstream(take(out), take(d_out, 0), take(lse, -torch.inf), None if d_lse is None else take(d_lse, 0))
