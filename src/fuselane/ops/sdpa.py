"""`torch.nn.functional.scaled_dot_product_attention`, with its layout and its rules, on fuselane's backends."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, ArgumentTypeError
from fuselane.kernels.problems import Attention
from fuselane.ops import options
from fuselane.ops.dispatch import Results
from fuselane.ops.operators import run
from fuselane.ops.shortcuts import with_shortcuts
from fuselane.ops.validation import dense, shape_of

_AXES = ("...", "length", "dim")


@with_shortcuts
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function of this name. A query that sees no key gives zeros.

    Args:
        query: [..., heads, queries, dim]. The axes before the last two may be absent, and they broadcast.
        key, value: [..., kv_heads, keys, dim]. The last axis of `value` is its own.
        attn_mask: Booleans, true where a query attends, or floats to add to the scores. Either broadcasts to
            [..., heads, queries, keys]. Or a `torch.nn.attention.bias.CausalBias`.
        dropout_p: The probability that a weight is dropped.
        is_causal: Hide later keys. The first query lines up with the first key.
        scale: Multiplies the scores. The default is 1 / sqrt(dim).
        enable_gqa: Let `heads` be any multiple of `kv_heads`.

    Returns:
        [..., heads, queries, value's dim], stored with each query's heads side by side.
    """
    return through(run, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def through(
    compute: Callable[[Attention], Results],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """The same, with `compute` in the place of `run`."""
    q_shape = shape_of("query", query, _AXES)
    k_shape, v_shape = shape_of("key", key, _AXES), shape_of("value", value, _AXES)
    queries, keys = q_shape[-2], k_shape[-2]
    if v_shape[-2] != keys:
        raise ArgumentError(f"key has a length of {keys} and value has one of {v_shape[-2]}; they must be equal")
    if not type(is_causal) is type(enable_gqa) is bool:
        is_causal, enable_gqa = options.flag("is_causal", is_causal), options.flag("enable_gqa", enable_gqa)
    if type(dropout_p) is not float or dropout_p != 0:
        dropout_p = options.probability("dropout_p", dropout_p)

    lower_right = False
    if attn_mask is not None and hasattr(attn_mask, "variant"):  # importing CausalBias would load torch's compiler
        lower_right = _is_lower_right(attn_mask, queries, keys, is_causal)
        attn_mask, is_causal = None, not lower_right

    leading = None
    if not (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (q_shape[1] == k_shape[1] or (enable_gqa and k_shape[1] != 0 and q_shape[1] % k_shape[1] == 0))
    ):
        leading, query, key, value = _broadcast(query, key, value, enable_gqa)
    if attn_mask is not None:
        attn_mask = _mask(attn_mask, query, q_shape[:2] if leading is None else leading, keys)

    # fuselane lines up the last query with the last key. Surplus keys are never seen, and surplus queries see all.
    causal, window = is_causal or lower_right, None
    if is_causal and queries < keys:
        key, value = key[:, :, :queries], value[:, :, :queries]
        attn_mask = None if attn_mask is None else attn_mask[..., :queries]
    elif is_causal and queries > keys:
        causal, window = False, (None, queries - keys)

    chosen = options_of(causal, scale, window, attn_mask, dropout_p)
    problem = dense(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), chosen)
    out = compute(problem)[0].transpose(1, 2)
    return out if leading is None else out.view(*leading, queries, v_shape[-1])


def options_of(causal: bool, scale: Any, window: Any, attn_mask: Tensor | None, dropout: float) -> tuple:
    """As `validation` takes them."""
    mask, bias = (attn_mask, None) if attn_mask is not None and attn_mask.dtype is torch.bool else (None, attn_mask)
    return causal, scale, window, mask, bias, None, None, None, dropout, False, False, (None, None, None, None)


def _is_lower_right(bias: Any, queries: int, keys: int, is_causal: bool) -> bool:
    if is_causal:
        raise ArgumentError("attn_mask is a CausalBias and is_causal is True; use one or the other")
    if bias.seq_len_q != queries or bias.seq_len_kv != keys:
        raise ArgumentError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
            f"it must be for {queries} and {keys}"
        )
    return bias.variant.name == "LOWER_RIGHT"


def _broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor]:
    """The output's axes before its last two, and q, k and v as [batch, heads, length, dim]."""
    rank = max(q.ndim, k.ndim, v.ndim)
    shapes = q.shape, k.shape, v.shape
    q, k, v = (options.with_rank(x, max(rank, 4)) for x in (q, k, v))
    batch = [_common(*sizes) for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)]
    q_heads, k_heads, v_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    heads, kv_heads = _common(q_heads, k_heads, v_heads), _common(k_heads, v_heads)
    if grouped and k_heads * v_heads != 0 and q_heads % k_heads == 0 and q_heads % v_heads == 0:
        heads = q_heads
        if kv_heads < 0:  # no stride repeats each of several heads
            k, v = k.repeat_interleave(heads // k_heads, -3), v.repeat_interleave(heads // v_heads, -3)
            kv_heads = heads
    if min([heads, *batch]) < 0:
        advice = "or have heads that divide the query's" if grouped else "unless enable_gqa=True lets heads be shared"
        raise ArgumentError(
            f"query, key and value have shapes {', '.join(str(list(shape)) for shape in shapes)}; "
            f"all but their last two axes must broadcast, {advice}"
        )
    leading = (*batch, heads)[len(batch) + 3 - rank :]
    return leading, _flat(q, batch, heads), _flat(k, batch, kv_heads), _flat(v, batch, kv_heads)


def _mask(mask: Any, q: Tensor, leading: tuple[int, ...], keys: int) -> Tensor:
    """With at most four axes. Only one that broadcasts over some of several batch axes, and not all, is copied."""
    if not isinstance(mask, Tensor) or not (mask.dtype is torch.bool or mask.dtype in options.FLOATS):
        came = mask.dtype if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ArgumentTypeError(f"attn_mask is {came}; use a tensor of booleans or of floats")
    options.check_device("attn_mask", mask, q)
    options.check_broadcast("attn_mask", mask, (*leading, q.shape[2], keys), "..., heads, queries, keys")
    if len(leading) <= 2 or mask.ndim <= 3:
        return options.with_rank(mask, 4)
    mask = options.with_rank(mask, len(leading) + 2)
    return mask.flatten(0, -4) if math.prod(mask.shape[:-3]) == 1 else _flat(mask, leading[:-1], mask.shape[-3])


def _common(*sizes: int) -> int:
    """The size to which all broadcast, or -1."""
    common = 1
    for size in sizes:
        if size != 1:
            common = size if common == 1 or common == size else -1
    return common


def _flat(x: Tensor, batch: Any, heads: int) -> Tensor:
    return x.expand(*batch, heads, -1, -1).flatten(0, -4)
