"""Which backends would run a call to attention, and why the others would not."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fuselane.errors import ArgumentError
from fuselane.kernels.problems import Attention
from fuselane.ops import backends, dispatch, validation
from fuselane.ops.operators import needs_gradients
from fuselane.ops.options import Scale, Window

Reasons = dict[str, list[str]]  # why each other backend would not run


@dataclass(frozen=True, slots=True)
class Explanation:
    backend: str | None  # None if the backend asked for refuses the call
    reasons: Reasons
    backward: str | None = None  # the same for the backward pass, if gradients are needed
    backward_reasons: Reasons = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        passes = ("backend", self.backend, self.reasons), ("backward", self.backward, self.backward_reasons)
        for title, chosen, reasons in passes:
            if reasons:
                lines += [f"{title}: {chosen}", *(f"  not {name}: {'; '.join(why)}" for name, why in reasons.items())]
        return "\n".join(lines)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool | None = None,
    scale: float | None = None,
    window: Window | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    out_dtype: torch.dtype | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Explanation:
    """The backend that would run each pass of a call, and why each other one would not. Nothing is run.

    The call is to `attention_paged` given `page_table`, to `attention_varlen` given offsets, else to `attention`.
    """
    is_paged = page_table is not None or kv_lens is not None
    is_ragged = cu_seqlens_q is not None or cu_seqlens_k is not None
    if (is_paged or is_ragged) and (mask is not None or bias is not None):
        raise ArgumentError(f"{'bias' if mask is None else 'mask'} goes with dense batches, not ragged or paged ones")
    causal = is_paged if causal is None else causal
    fp8 = q_scale, k_scale, v_scale, out_dtype
    options = causal, scale, window, mask, bias, softcap, alibi_slopes, sinks, dropout, deterministic, return_lse, fp8
    if is_paged:
        if cu_seqlens_k is not None:
            raise ArgumentError("cu_seqlens_k does not go with a paged cache; give its lengths as kv_lens")
        problem = validation.paged(q, k, v, page_table, kv_lens, cu_seqlens_q, options)
    elif is_ragged:
        problem = validation.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    else:
        problem = validation.dense(q, k, v, options)
    if problem.dropout:  # drawing a seed would move torch's generator
        problem = problem._replace(seed=q.new_empty(1, dtype=torch.int32))
    if backend is not None:
        backends.check_name(backend)
    if not needs_gradients(problem):
        return Explanation(*_choice(dispatch.refusals, problem, backend))
    problem = problem._replace(return_lse=True)
    forward = dispatch.refusals if backend is None else dispatch.refusals_of_both
    return Explanation(*_choice(forward, problem, backend), *_choice(dispatch.backward_refusals, problem, backend))


def _choice(refusals: dispatch.Refusals, problem: Attention, backend: str | None) -> tuple[str | None, Reasons]:
    reasons = {
        name: [*backends.refusals(name, problem.q.device, name == backend)] or refusals(name, problem)
        for name in backends.NAMES
    }
    chosen = next((name for name in backends.NAMES if not reasons[name] and backend in (None, name)), None)
    passed_over = f"{chosen} comes first" if backend is None else f"{backend} was asked for"
    return chosen, {name: why or [passed_over] for name, why in reasons.items() if name != chosen}
