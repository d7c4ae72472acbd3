"""The public attention functions: check the arguments, choose a backend, run it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.kernels.problems import Attention
from fuselane.ops import backends, replays, sequences, torch_attention, validation
from fuselane.ops.validation import Window


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention over a batch of equal lengths. A query that sees no key gives zeros, and a log-sum-exp of -inf.

    Args:
        q: [batch, queries, heads, dim], with any strides.
        k, v: [batch, keys, kv_heads, dim]. `heads` is any multiple of `kv_heads`.
        causal: Hide later keys. The last query lines up with the last key.
        scale: Multiplies the scores. The default is 1 / sqrt(dim).
        window: A query sees `(left, right)` keys on each side of its own. None is unbounded.
        deterministic: Give a sequence the same bits whatever else is in the batch.
        return_lse: Also return the scores' natural log-sum-exp, fp32 [batch, heads, queries].
        backend: "hopper", "portable" or "torch". The default is the fastest that takes the call.

    Returns:
        The output, shaped like `q`, or the pair of it and the log-sum-exp.
    """
    out, lse = run(validation.dense(q, k, v, causal, scale, window, deterministic, return_lse), backend)
    return out if lse is None else (out, lse)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention over sequences packed end to end. Other options are those of `attention`.

    Args:
        q: [tokens, heads, dim]. Rows outside every sequence give zeros.
        k, v: [key tokens, kv_heads, dim].
        cu_seqlens_q: [sequences + 1]. Sequence i has rows cu_seqlens_q[i] to cu_seqlens_q[i + 1].
        cu_seqlens_k: The same for keys. The default is `cu_seqlens_q`.
        max_seqlen_q, max_seqlen_k: Optional upper bounds. The result never depends on them.

    Returns:
        The output, shaped like `q`, or the pair of it and the log-sum-exp [heads, tokens].
    """
    problem = validation.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, scale, window, deterministic, return_lse)
    return _packed(problem, *run(problem, backend))


def attention_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: Window | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention over a paged cache, causal by default. Other options are those of `attention_varlen`.

    Args:
        q: [tokens, heads, dim]: one token a sequence, unless `cu_seqlens_q` is given.
        k_pages, v_pages: [pages, page_size, kv_heads, dim]. Unused rows may hold anything.
        page_table: [sequences, pages]: each sequence's pages in order. Unused entries may hold anything.
        kv_lens: [sequences]: the keys of each sequence, those of the new tokens included.

    Returns:
        The output, shaped like `q`, or the pair of it and the log-sum-exp [heads, tokens].
    """
    problem = validation.paged(
        q, k_pages, v_pages, page_table, kv_lens, cu_seqlens_q, causal, scale, window, deterministic, return_lse
    )
    return _packed(problem, *run(problem, backend))


@dataclass(frozen=True, slots=True)
class Explanation:
    backend: str | None  # None if the backend asked for refuses the call
    reasons: dict[str, list[str]]  # why each other backend would not run

    def __str__(self) -> str:
        others = (f"  not {name}: {'; '.join(reasons)}" for name, reasons in self.reasons.items())
        return "\n".join([f"backend: {self.backend}", *others])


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
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Explanation:
    """The backend that would run a call, and why each other one would not. Nothing is run.

    The call is to `attention_paged` given `page_table`, to `attention_varlen` given offsets, else to `attention`.
    """
    is_paged = page_table is not None or kv_lens is not None
    options = (is_paged if causal is None else causal, scale, window, deterministic, return_lse)
    if is_paged:
        if cu_seqlens_k is not None:
            raise ArgumentError("cu_seqlens_k does not go with a paged cache; give its lengths as kv_lens")
        problem = validation.paged(q, k, v, page_table, kv_lens, cu_seqlens_q, *options)
    elif cu_seqlens_q is not None or cu_seqlens_k is not None:
        problem = validation.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, *options)
    else:
        problem = validation.dense(q, k, v, *options)
    if backend is not None:
        backends.check_name(backend)
    reasons = {
        name: [*backends.refusals(name, q.device, name == backend)] or _refusals(name, problem)
        for name in backends.NAMES
    }
    chosen = next((name for name in backends.NAMES if not reasons[name] and backend in (None, name)), None)
    passed_over = f"{chosen} comes first" if backend is None else f"{backend} was asked for"
    return Explanation(chosen, {name: why or [passed_over] for name, why in reasons.items() if name != chosen})


def run(problem: Attention, backend: str | None = None) -> tuple[Tensor, Tensor | None]:
    """Compute a problem whose shapes and dtypes are known to be right."""
    if backend is not None:
        backends.check_name(backend)
    if problem.q.is_cuda and not _needs_gradients(problem):
        key, tensors = replays.identify(backend, problem)
        if replay := replays.known.get(key):
            return replay(tensors)
    chosen = _choose(problem, backend)
    if chosen == "torch":  # it reads the indices anyway, and checks them as it does
        return torch_attention.forward(problem)
    if problem.q.is_cpu and (problem.cu_seqlens_q is not None or problem.page_table is not None):
        sequences.Indices.read(problem).spans()
    if _is_empty(problem):
        return torch_attention.nothing_seen(problem)
    forward = backends.load(chosen, "attention").forward
    return replays.record(key, forward, problem) if problem.q.is_cuda else forward(problem)


def _choose(problem: Attention, backend: str | None) -> str:
    if backend is None:
        return next(name for name in backends.usable(problem.q.device) if not _refusals(name, problem))
    if reasons := backends.refusals(backend, problem.q.device, True) or _refusals(backend, problem):
        raise UnsupportedError(f"backend {backend!r} cannot run this call: {'; '.join(reasons)}")
    return backend


def _needs_gradients(problem: Attention) -> bool:
    return (problem.q.requires_grad or problem.k.requires_grad or problem.v.requires_grad) and torch.is_grad_enabled()


def _refusals(backend: str, problem: Attention) -> list[str]:
    """Why a backend that runs on this device declines this problem."""
    if backend == "torch":
        return []
    if _needs_gradients(problem):
        return [backends.NO_BACKWARD]
    return [] if _is_empty(problem) else backends.load(backend, "attention").refusals(problem)


def _is_empty(problem: Attention) -> bool:
    if problem.page_table is not None and not problem.page_table.numel():
        return True
    return not (problem.q.numel() and problem.k.numel() and (problem.cu_seqlens_k is None or problem.sequences))


def _packed(problem: Attention, out: Tensor, lse: Tensor | None) -> Any:
    """Drop the axis of length 1 that made q four-dimensional."""
    if problem.cu_seqlens_q is None:
        return out.squeeze(1) if lse is None else (out.squeeze(1), lse.squeeze(2).T.contiguous())
    return out.squeeze(0) if lse is None else (out.squeeze(0), lse.squeeze(0))
