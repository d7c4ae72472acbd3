"""A step of decoding: rotate, append to the cache, attend over it."""

from typing import Any

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, ArgumentTypeError
from fuselane.flash_attn import conventions, rotation
from fuselane.flash_attn.cache import Cache
from fuselane.flash_attn.checks import BoundsError, check_device, check_indices, check_range, check_shape, readable
from fuselane.flash_attn.conventions import WindowSize
from fuselane.ops.attention import attention_paged


@torch.no_grad()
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
    _check_tensors(q, k_cache, v_cache, k, v)
    _check_addresses(q, k_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    window, new = conventions.window(window_size), 0 if k is None else k.shape[1]
    cache = Cache.of(k_cache, v_cache, len(q), cache_batch_idx, block_table)
    if cache_seqlens is None and k is not None:
        raise ArgumentError("cache_seqlens is None; with k and v, it must say where they go")
    starts = cache.capacity if cache_seqlens is None else cache_seqlens
    _check_values(cache, starts, new, cache_batch_idx, cache_leftpad, block_table)

    positions = None
    if rotary_cos is not None or rotary_sin is not None:
        if k is None or rotary_cos is None or rotary_sin is None:
            raise ArgumentError("rotary_cos and rotary_sin go together, and with new k and v")
        moving = q.shape[1] if causal or window else 1
        positions = _positions(starts, max(moving, new), q)
        turns = _turns(q, rotary_cos, rotary_sin, positions, cache.capacity)
        q = rotation.rotate(q, turns[:, :moving], rotary_interleaved)
        k = rotation.rotate(k, turns[:, :new], rotary_interleaved)
    if k is not None and v is not None and k.numel():
        if cache.in_order and not isinstance(starts, Tensor):
            cache.write_run(k, v, starts)
        else:
            cache.write(k, v, _positions(starts, new, q) if positions is None else positions[:, :new])

    if isinstance(starts, Tensor):
        lengths = starts + new if new else starts
    else:
        lengths = q.new_full(q.shape[:1], starts + new, dtype=torch.int32)
    if cache_leftpad is not None and k_cache.numel():
        cache, lengths = cache.without_padding(cache_leftpad, lengths)
    result = attention_paged(
        *(q, cache.k, cache.v, cache.table, lengths),
        causal=causal,
        scale=softmax_scale,
        window=window,
        softcap=conventions.cap(softcap),
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
        deterministic=num_splits == 1,
        return_lse=return_softmax_lse,
    )
    return (result[0], conventions.log_sum_exp(result[1])) if return_softmax_lse else result


def _positions(starts: int | Tensor, count: int, q: Tensor) -> Tensor:
    """int64 [batch, count]."""
    if not isinstance(starts, Tensor):
        return torch.arange(starts, starts + count, device=q.device).expand(len(q), -1)
    return starts[:, None].long() if count == 1 else starts[:, None] + torch.arange(count, device=q.device)


def _turns(q: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, capacity: int) -> Tensor:
    rotation.check_tables(q, cos, sin, "rotary_")
    if len(cos) < capacity:
        raise BoundsError(f"rotary_cos has {len(cos)} rows; it needs {capacity}, as many as a sequence can hold")
    if readable(q):
        check_range("the position of q", positions, len(cos) - 1, f"the {len(cos)} rows of rotary_cos")
    return rotation.turns_of(*rotation.look_up(cos, sin, positions))


def _check_tensors(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any) -> None:
    check_shape("q", q, batch=None, queries=None, heads=None, dim=None)
    check_shape("k_cache", k_cache, rows=None, length=None, kv_heads=None, dim=q.shape[3])
    rows, length, kv_heads, dim = k_cache.shape
    check_shape("v_cache", v_cache, rows=rows, length=length, kv_heads=kv_heads, dim=None)
    tensors = [("k_cache", k_cache), ("v_cache", v_cache)]
    if k is not None or v is not None:
        check_shape("k", k, batch=len(q), tokens=None, kv_heads=kv_heads, dim=dim)
        check_shape("v", v, batch=len(q), tokens=k.shape[1], kv_heads=kv_heads, dim=v_cache.shape[3])
        tensors += ("k", k), ("v", v)
    for name, x in tensors:
        check_device(name, x, q.device)
        if x.dtype is not q.dtype:
            raise ArgumentTypeError(f"{name} is {x.dtype}; it must be {q.dtype}, like q")


def _check_addresses(
    q: Tensor, k_cache: Tensor, starts: object, batch_idx: Tensor | None, padding: Tensor | None, table: Tensor | None
) -> None:
    batch, device = len(q), q.device
    if isinstance(starts, Tensor):
        check_indices("cache_seqlens", starts, device, batch=batch)
    elif starts is not None and not hasattr(starts, "__index__"):
        raise ArgumentTypeError(f"cache_seqlens is a {type(starts).__name__}; use an int, or a tensor [batch]")
    for name, x in ("cache_batch_idx", batch_idx), ("cache_leftpad", padding):
        if x is not None:
            check_indices(name, x, device, batch=batch)
    if table is not None:
        check_indices("block_table", table, device, batch=batch if batch_idx is None else None, pages=None)
    name, rows = ("k_cache", len(k_cache)) if table is None else ("block_table", len(table))
    if rows < (needed := batch if batch_idx is None else min(batch, 1)):
        raise BoundsError(f"{name} has {rows} rows; a batch of {batch} needs at least {needed}")


def _check_values(
    cache: Cache, starts: int | Tensor, new: int, batch_idx: Tensor | None, padding: Tensor | None, table: Tensor | None
) -> None:
    """Refuse, before anything is written, whatever the host can tell is out of range."""
    (pages, page_size), capacity = cache.k.shape[:2], cache.capacity
    holder = "k_cache" if table is None else "block_table"
    if new > (capacity if pages else 0):
        raise BoundsError(f"k has {new} tokens; a row of {holder} has room for {capacity if pages else 0}")
    if not isinstance(starts, Tensor) or readable(starts, worth_waiting=table is not None):  # as flash-attn does
        check_range("cache_seqlens", starts, capacity - new, f"{new} new tokens and {capacity} in a row of {holder}")
    if not readable(cache.k):
        return
    if batch_idx is not None:
        rows = pages if table is None else len(table)
        check_range("cache_batch_idx", batch_idx, rows - 1, f"the {rows} rows of {holder}")
    if padding is not None:
        check_range("cache_leftpad", padding, capacity, f"the {capacity} tokens in a row of {holder}")
    if table is not None:
        first = torch.arange(table.shape[1], device=table.device)[:, None] * page_size  # [pages, 1], against [batch]
        used = first < starts + new
        if padding is not None:
            used = used & (first + page_size > padding)
        check_range("block_table", cache.table * used.T, max(pages - 1, 0), f"the {pages} pages of k_cache")
