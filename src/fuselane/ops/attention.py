"""The public attention functions: check the arguments, run the problem, and lay out its results."""

from typing import Any

import torch
from torch import Tensor

from fuselane.errors import ArgumentTypeError
from fuselane.ops import validation
from fuselane.ops.casts import narrow
from fuselane.ops.explanation import explain
from fuselane.ops.fp8 import check_scale, encoding
from fuselane.ops.operators import is_plain, run
from fuselane.ops.options import FLOATS, Scale, Window, fp8_scale
from fuselane.ops.shortcuts import with_shortcuts

__all__ = ["attention", "attention_paged", "attention_varlen", "explain", "to_fp8"]


@with_shortcuts
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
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
) -> Any:
    """Attention over a batch of equal lengths. A query that sees no key gives zeros, and a log-sum-exp of -inf.

    Args:
        q: [batch, queries, heads, dim], with any strides.
        k, v: [batch, keys, kv_heads, dim]. `heads` is any multiple of `kv_heads`, and v's dim is its own.
        causal: Hide later keys. The last query lines up with the last key.
        scale: Multiplies the scores. The default is 1 / sqrt(dim).
        window: A query sees `(left, right)` keys on each side of its own. None is unbounded.
        mask: Booleans that broadcast to [batch, heads, queries, keys]. True attends.
        bias: Floats that broadcast likewise, added to the scores. It has a gradient.
        softcap: Scaled scores s become softcap * tanh(s / softcap), before any bias is added.
        alibi_slopes: [heads] or [batch, heads]. A score loses the slope times its key's distance from the query.
        sinks: [heads]: one more score in each softmax, which has no value. It has a gradient.
        dropout: The probability that a weight is dropped. It follows torch's seed.
        q_scale, k_scale, v_scale: Needed for each FP8 input, whose elements stand for themselves times the scale: a
            number, or a tensor of one value or one a head. Either k and v are FP8, or all three. FP8 has no gradients.
        out_dtype: Of the output, if q is FP8. The default is bfloat16.
        deterministic: Give a sequence the same bits in every run, whatever else is in the batch. Gradients too.
        return_lse: Also return the scores' natural log-sum-exp, fp32 [batch, heads, queries].
        backend: "hopper", "portable" or "torch". The default is the fastest that takes the call.

    Returns:
        The output, shaped like `q` with v's dim, or the pair of it and the log-sum-exp.
    """
    fp8 = q_scale, k_scale, v_scale, out_dtype
    options = causal, scale, window, mask, bias, softcap, alibi_slopes, sinks, dropout, deterministic, return_lse, fp8
    out, lse = run(validation.dense(q, k, v, options), backend)
    return out if lse is None else (out, lse)


@with_shortcuts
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
) -> Any:
    """Attention over sequences packed end to end. Other options are those of `attention`, less mask and bias.

    Args:
        q: [tokens, heads, dim]. Rows outside every sequence give zeros.
        k, v: [key tokens, kv_heads, dim].
        cu_seqlens_q: [sequences + 1]. Sequence i has rows cu_seqlens_q[i] to cu_seqlens_q[i + 1].
        cu_seqlens_k: The same for keys. The default is `cu_seqlens_q`.
        max_seqlen_q, max_seqlen_k: Optional upper bounds. The result never depends on them.

    Returns:
        The output, shaped like `q` with v's dim, or the pair of it and the log-sum-exp [heads, tokens].
    """
    fp8 = q_scale, k_scale, v_scale, out_dtype
    options = causal, scale, window, None, None, softcap, alibi_slopes, sinks, dropout, deterministic, return_lse, fp8
    out, lse = run(validation.ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, options), backend)
    return out.squeeze(0) if lse is None else (out.squeeze(0), lse.squeeze(0))


@with_shortcuts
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
) -> Any:
    """Attention over a paged cache, causal by default. Other options are those of `attention_varlen`.

    Args:
        q: [tokens, heads, dim]: one token a sequence, unless `cu_seqlens_q` is given.
            Or [sequences, queries, heads, dim], and the results are then laid out as those of `attention`.
        k_pages, v_pages: [pages, page_size, kv_heads, dim]. Rows past `kv_lens` may hold anything.
        page_table: [sequences, pages]: each sequence's pages in order. Later entries may hold anything.
        kv_lens: [sequences]: the keys of each sequence, those of the new tokens included.

    Returns:
        The output, shaped like `q` with v's dim, or the pair of it and the log-sum-exp [heads, tokens].
    """
    fp8 = q_scale, k_scale, v_scale, out_dtype
    options = causal, scale, window, None, None, softcap, alibi_slopes, sinks, dropout, deterministic, return_lse, fp8
    out, lse = run(validation.paged(q, k_pages, v_pages, page_table, kv_lens, cu_seqlens_q, options), backend)
    if cu_seqlens_q is not None:
        return out.squeeze(0) if lse is None else (out.squeeze(0), lse.squeeze(0))
    if q.ndim == 3:
        return out.squeeze(1) if lse is None else (out.squeeze(1), lse.squeeze(2).T.contiguous())
    return out if lse is None else (out, lse)


def to_fp8(x: Tensor, scale: Scale, dtype: torch.dtype | None = None) -> Tensor:
    """x / scale, rounded to the nearest FP8 number. What is too large saturates.

    Args:
        x: [..., heads, dim].
        scale: A number, or a tensor of one value or one a head.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e4m3fnuz`. The default is the one that x's device multiplies.
    """
    validation.shape_of("x", x, ("...", "heads", "dim"))
    if x.dtype not in FLOATS:
        raise ArgumentTypeError(f"x is {x.dtype}; use float16, bfloat16, float32 or float64")
    scale = fp8_scale("scale", scale, x)
    if x.is_cpu and is_plain((scale,)):
        check_scale("scale", *scale.tolist())
    return narrow(x, scale, encoding(dtype, x.device))
