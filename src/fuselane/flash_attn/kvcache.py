"""A step of decoding: rotate, append to the cache, attend over it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, ArgumentTypeError
from fuselane.flash_attn import cache, conventions
from fuselane.flash_attn.checks import (
    BoundsError,
    check_angles,
    check_device,
    check_indices,
    check_range,
    check_shape,
    readable,
)
from fuselane.flash_attn.conventions import WindowSize
from fuselane.kernels.problems import NewTokens
from fuselane.ops import validation
from fuselane.ops.attention import attention_paged
from fuselane.ops.new_tokens import append


def _without_gradients(function: Callable) -> Callable:
    """`torch.no_grad`, at no cost to a caller who is already inside it."""
    unwatched = torch.no_grad()(function)

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return (unwatched if torch.is_grad_enabled() else function)(*arguments, **options)

    return call


@_without_gradients
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention over a cache, to which k and v are first appended in place. It has no gradient.

    A length or index that is out of range raises if it is an int or on the CPU. So does a length beyond `block_table`,
    outside a CUDA graph. Otherwise a token that has no place is dropped, and only its own sequence is affected.

    Args:
        q: [batch, queries, heads, dim].
        k_cache, v_cache: [rows, capacity, kv_heads, dim], or with `block_table` [pages, page_size, kv_heads, dim].
        k, v: [batch, new tokens, kv_heads, dim].
        rotary_cos, rotary_sin: [capacity or more, pairs], to rotate q and k by. Both count from `cache_seqlens`, but
            every query stays at that position unless the call is causal or has a window.
        cache_seqlens: One number or [batch]: the tokens cached before this call, left padding included. The caller
            advances it. None means that the cache is full.
        cache_batch_idx: [batch]: each sequence's row of the cache, or of `block_table`.
        cache_leftpad: [batch]: each sequence's first real token.
        block_table: [batch, pages]: each sequence's pages in order.
        rotary_interleaved: As `interleaved` in `apply_rotary_emb`, but true by default.
        num_splits: 1 keeps a sequence's keys together, so that its bits do not depend on the rest of the batch. Any
            other number leaves the split to the kernels.
        return_softmax_lse: Also return the log-sum-exp [batch, heads, queries].

    The other options are those of `flash_attn_func`.
    """
    batch, new = _check_tensors(q, k_cache, v_cache, k, v)
    capacity = _check_addresses(q, k_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    if cache_seqlens is None and k is not None:
        raise ArgumentError("cache_seqlens is None; with k and v, it must say where they go")
    window, starts = conventions.window(window_size), capacity if cache_seqlens is None else cache_seqlens
    advancing, checking = bool(causal or window), readable(q)
    _check_lengths(k_cache, starts, new, capacity, block_table, checking)
    if checking:
        _check_places(k_cache, starts + new, capacity, cache_batch_idx, cache_leftpad, block_table)
    if rotary_cos is not None or rotary_sin is not None:
        if k is None or rotary_cos is None or rotary_sin is None:
            raise ArgumentError("rotary_cos and rotary_sin go together, and with new k and v")
        if (rows := check_angles(q, rotary_cos, rotary_sin, "rotary_")) < capacity:
            raise BoundsError(f"rotary_cos has {rows} rows; it needs {capacity}, as many as a sequence can hold")
        if checking:
            last = starts + (max(q.shape[1] - 1, 0) if advancing else 0)
            check_range("the position of q", last, rows - 1, f"the {rows} rows of rotary_cos")
    cap = conventions.cap(softcap)
    if k is not None and v is not None:  # what attention would refuse must not reach the cache first
        options = causal, softmax_scale, window, None, None, cap, alibi_slopes, s_aux, 0.0, False, return_softmax_lse
        validation.dense(q, k, v, (*options, (None,) * 4))

    lengths = starts if isinstance(starts, Tensor) else q.new_full((batch,), starts, dtype=torch.int32)
    padding = cache_leftpad if cache_leftpad is not None and k_cache.numel() else None
    if k is None and padding is None and (block_table is None) != (cache_batch_idx is None):  # nothing to work out
        table: Any = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    else:
        steps = (1, 0) if padding is None else cache.steps(k_cache, v_cache)
        tokens = NewTokens(
            q, rotary_cos, rotary_sin, lengths, bool(rotary_interleaved),
            k, v, k_cache, v_cache, block_table, cache_batch_idx, padding, *steps, advancing,
        )  # fmt: skip
        q, table, lengths = append(tokens)
        if padding is not None:
            k_cache, v_cache = cache.as_rows(k_cache, v_cache)
    result = attention_paged(
        *(q, k_cache, v_cache, table, lengths),
        causal=causal,
        scale=softmax_scale,
        window=window,
        softcap=cap,
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
        deterministic=num_splits == 1,
        return_lse=return_softmax_lse,
    )
    return (result[0], conventions.log_sum_exp(result[1])) if return_softmax_lse else result


def _check_tensors(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any) -> tuple[int, int]:
    """The batch and the number of new tokens."""
    batch, _, _, dim = check_shape("q", q, batch=None, queries=None, heads=None, dim=None)
    rows, length, kv_heads, _ = check_shape("k_cache", k_cache, rows=None, length=None, kv_heads=None, dim=dim)
    v_dim = check_shape("v_cache", v_cache, rows=rows, length=length, kv_heads=kv_heads, dim=None)[3]
    tensors, new = [("k_cache", k_cache), ("v_cache", v_cache)], 0
    if k is not None or v is not None:
        new = check_shape("k", k, batch=batch, tokens=None, kv_heads=kv_heads, dim=dim)[1]
        check_shape("v", v, batch=batch, tokens=new, kv_heads=kv_heads, dim=v_dim)
        tensors += ("k", k), ("v", v)
    device, dtype = q.device, q.dtype
    for name, x in tensors:
        if x.dtype is not dtype or x.device != device:
            check_device(name, x, device)
            raise ArgumentTypeError(f"{name} is {x.dtype}; it must be {dtype}, like q")
    return batch, new


def _check_addresses(
    q: Tensor, k_cache: Tensor, starts: object, batch_idx: Tensor | None, padding: Tensor | None, table: Tensor | None
) -> int:
    """The tokens that one sequence can hold."""
    batch, device = q.shape[0], q.device
    if isinstance(starts, Tensor):
        check_indices("cache_seqlens", starts, device, batch=batch)
    elif not (starts is None or isinstance(starts, (int, torch.SymInt)) or hasattr(starts, "__index__")):
        raise ArgumentTypeError(f"cache_seqlens is a {type(starts).__name__}; use an int, or a tensor [batch]")
    if batch_idx is not None:
        check_indices("cache_batch_idx", batch_idx, device, batch=batch)
    if padding is not None:
        check_indices("cache_leftpad", padding, device, batch=batch)
    (rows, page_size, _, _), pages = k_cache.shape, 1
    if table is not None:
        check_indices("block_table", table, device, batch=batch if batch_idx is None else None, pages=None)
        rows, pages = table.shape
    if rows < (needed := batch if batch_idx is None else min(batch, 1)):
        raise BoundsError(f"{_holder(table)} has {rows} rows; a batch of {batch} needs at least {needed}")
    return pages * page_size


def _holder(table: Tensor | None) -> str:
    return "k_cache" if table is None else "block_table"


def _check_lengths(
    k_cache: Tensor, starts: int | Tensor, new: int, capacity: int, table: Tensor | None, checking: bool
) -> None:
    """Like flash-attn, wait for a GPU's lengths if there is a table."""
    if new > (room := capacity if k_cache.shape[0] else 0):
        raise BoundsError(f"k has {new} tokens; a row of {_holder(table)} has room for {room}")
    if checking or not isinstance(starts, Tensor) or (table is not None and readable(starts, worth_waiting=True)):
        given = f"{new} new tokens and {capacity} in a row of {_holder(table)}"
        check_range("cache_seqlens", starts, capacity - new, given)


def _check_places(
    k_cache: Tensor,
    ends: int | Tensor,
    capacity: int,
    batch_idx: Tensor | None,
    padding: Tensor | None,
    table: Tensor | None,
) -> None:
    """Read the other indices, and refuse any that is out of range before anything is written."""
    (pages, page_size), holder = k_cache.shape[:2], _holder(table)
    if batch_idx is not None:
        rows = pages if table is None else len(table)
        check_range("cache_batch_idx", batch_idx, rows - 1, f"the {rows} rows of {holder}")
    if padding is not None:
        check_range("cache_leftpad", padding, capacity, f"the {capacity} tokens in a row of {holder}")
    if table is not None:
        first = torch.arange(table.shape[1], device=table.device)[:, None] * page_size  # [pages, 1], against [batch]
        used = first < ends
        if padding is not None:
            used = used & (first + page_size > padding)
        table = table if batch_idx is None else table[batch_idx]
        check_range("block_table", table * used.T, max(pages - 1, 0), f"the {pages} pages of k_cache")
