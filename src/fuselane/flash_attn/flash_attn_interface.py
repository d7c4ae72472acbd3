"""flash-attn's attention functions. Signatures are written out in full, because callers inspect them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from fuselane.errors import UnsupportedError
from fuselane.flash_attn import conventions
from fuselane.flash_attn.checks import check_indices, check_shape
from fuselane.flash_attn.conventions import WindowSize
from fuselane.flash_attn.kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from fuselane.ops.attention import attention, attention_paged, attention_varlen


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention over a batch of equal lengths.

    Args:
        q: [batch, queries, heads, dim].
        k, v: [batch, keys, kv_heads, dim].
        dropout_p: Applies whenever it is above 0, so pass 0 outside training.
        softmax_scale: The default is 1 / sqrt(dim).
        causal: Hide later keys. The last query lines up with the last key.
        window_size: A query sees `(left, right)` keys on each side of its own. -1 is unbounded.
        softcap: If above 0, scores become softcap * tanh(score / softcap).
        alibi_slopes: [heads] or [batch, heads].
        deterministic: Give the same bits on every run, gradients included.
        return_attn_probs: Return the output, the log-sum-exp [batch, heads, queries], and an empty tensor where
            flash-attn would put its dropout mask. A query that sees no key has a log-sum-exp of +inf.
        s_aux: Attention sinks [heads]. flash-attn 2 has none; transformers looks for them under this name.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _run(partial(attention, q, k, v, sinks=s_aux), *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv [batch, length, 3, heads, dim]."""
    check_shape("qkv", qkv, batch=None, length=None, parts=3, heads=None, dim=None)
    q, k, v = qkv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on kv [batch, keys, 2, kv_heads, dim]."""
    check_shape("kv", kv, batch=None, keys=None, parts=2, kv_heads=None, dim=None)
    k, v = kv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences packed end to end. The log-sum-exp is [heads, tokens].

    Args:
        q: [tokens, heads, dim].
        k, v: [key tokens, kv_heads, dim], or with `block_table` [pages, page_size, kv_heads, dim].
        cu_seqlens_q, cu_seqlens_k: [sequences + 1]: running sums of the lengths, from 0.
        max_seqlen_q, max_seqlen_k: Upper bounds. The result never depends on them.
        block_table: [sequences, pages]: each sequence's pages in order.
    """
    if block_table is None:
        call = partial(attention_varlen, q, k, v, cu_seqlens_q, cu_seqlens_k)
    else:
        check_shape("q", q, tokens=None, heads=None, dim=None)
        check_indices("cu_seqlens_k", cu_seqlens_k, q.device, offsets=None)
        check_indices("block_table", block_table, q.device, sequences=len(cu_seqlens_k) - 1, pages=None)
        call = partial(attention_paged, q, k, v, block_table, cu_seqlens_k.diff(), cu_seqlens_q=cu_seqlens_q)
    longest_q, longest_k = conventions.bound(max_seqlen_q), conventions.bound(max_seqlen_k)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _run(partial(call, max_seqlen_q=longest_q, max_seqlen_k=longest_k, sinks=s_aux), *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv [tokens, 3, heads, dim]."""
    check_shape("qkv", qkv, tokens=None, parts=3, heads=None, dim=None)
    q, k, v = qkv.unbind(1)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on kv [key tokens, 2, kv_heads, dim]."""
    check_shape("kv", kv, tokens=None, parts=2, kv_heads=None, dim=None)
    k, v = kv.unbind(1)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_unpadded_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    """`flash_attn_varlen_func` under its name in version 1, which ROCm's port kept."""
    if causal and len(q) != len(k):
        raise UnsupportedError(
            f"causal is set with {len(q)} queries and {len(k)} keys, where this name meant that the first of each "
            "line up; use flash_attn_varlen_func, which lines up the last"
        )
    options = dropout_p, softmax_scale, causal, (-1, -1), 0.0, None, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_unpadded_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    """`flash_attn_unpadded_func` on qkv [tokens, 3, heads, dim]."""
    check_shape("qkv", qkv, tokens=None, parts=3, heads=None, dim=None)
    q, k, v = qkv.unbind(1)
    options = dropout_p, softmax_scale, causal, return_attn_probs, deterministic
    return flash_attn_unpadded_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_unpadded_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    """`flash_attn_unpadded_func` on kv [key tokens, 2, kv_heads, dim]."""
    check_shape("kv", kv, tokens=None, parts=2, kv_heads=None, dim=None)
    k, v = kv.unbind(1)
    options = dropout_p, softmax_scale, causal, return_attn_probs, deterministic
    return flash_attn_unpadded_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def _run(
    call: Callable[..., Any],
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if return_attn_probs and dropout_p:
        raise UnsupportedError(
            f"return_attn_probs is set with dropout_p={dropout_p}, and the kernels keep no dropout mask; for the "
            "log-sum-exp under dropout, call fuselane.attention or fuselane.attention_varlen with return_lse=True"
        )
    result = call(
        causal=causal,
        scale=softmax_scale,
        window=conventions.window(window_size),
        softcap=conventions.cap(softcap),
        alibi_slopes=alibi_slopes,
        dropout=dropout_p,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )
    if not return_attn_probs:
        return result
    out, lse = result
    return out, conventions.log_sum_exp(lse), out.new_empty(0)
