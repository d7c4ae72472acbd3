"""An engine's results against the fp32 reference, on a sample that costs little. All are [tokens, heads, dim]."""

from collections.abc import Sequence
from itertools import accumulate, product

import torch
from torch import Tensor

from fuselane.bench import reference
from fuselane.bench.attention.cases import Case, Inputs


@torch.no_grad()
def output(case: Case, inputs: Inputs, out: Tensor) -> None:
    """Some queries of some sequences, the first and last of each among them."""
    q_ends, k_ends = list(accumulate(case.query_lengths)), list(accumulate(case.lengths))
    for i in _sample(case, 6):
        queries, keys = case.query_lengths[i], case.lengths[i]
        before_end = _spread(queries, 48).to(out.device) - queries
        rows, span = q_ends[i] + before_end, slice(k_ends[i] - keys, k_ends[i])
        positions = keys + before_end if case.causal else None
        bias = None if inputs.bias is None else inputs.bias[0][:, before_end]
        expected = reference.attend(inputs.q[rows], inputs.k[span], inputs.v[span], positions, case.window, bias)
        reference.check_rows(out[rows], expected, fp8=case.fp8 == "all")


def gradients(case: Case, inputs: Inputs, d_out: Tensor, found: Sequence[Tensor]) -> None:
    """Every row of some sequences, at the first and last KV heads. A key's gradient needs all its queries."""
    ends, group = list(accumulate(case.lengths)), case.heads // case.kv_heads
    for i, head in product(_sample(case, 2), _spread(case.kv_heads, 2).tolist()):
        rows, heads = slice(ends[i] - case.lengths[i], ends[i]), slice(head * group, (head + 1) * group)
        parts = (rows, heads), (rows, slice(head, head + 1)), (rows, slice(head, head + 1))
        q, k, v = (x.detach()[part].float() for x, part in zip(inputs[:3], parts, strict=True))
        bias = None if inputs.bias is None else inputs.bias[0, heads]
        expected = _differentiate(case, q, k, v, bias, d_out[rows, heads].float())
        # Terms cancel in a gradient, down to exactly zero for a lone key, so errors are judged by a typical row.
        typical = expected[2].norm().item() / case.lengths[i] ** 0.5
        for name, gradient, part, right in zip("qkv", found, parts, expected, strict=True):
            reference.check_rows(gradient[part], right, f"{name}'s gradient", roundings=8, least_norm=typical)


@torch.enable_grad()
def _differentiate(case: Case, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, d_out: Tensor) -> Sequence[Tensor]:
    leaves = [x.requires_grad_() for x in (q, k, v)]
    totals = [torch.zeros_like(x) for x in leaves]
    for rows in reference.in_pieces(torch.arange(len(q), device=q.device), q.shape[1], len(k)):
        some_bias = None if bias is None else bias[:, rows]
        out = reference.attend(q[rows], k, v, rows if case.causal else None, case.window, some_bias)
        for total, part in zip(totals, torch.autograd.grad(out, leaves, d_out[rows]), strict=True):
            total += part
    return totals


def _sample(case: Case, count: int) -> list[int]:
    """Sequences from the first to the last, and the longest."""
    return sorted({*_spread(len(case.lengths), count).tolist(), case.lengths.index(max(case.lengths))})


def _spread(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()
