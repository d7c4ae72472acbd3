"""From the arguments of the attention functions to a problem that any backend can trust.

These checks run on every call, so each tests the common case first and builds a message only on failure.
"""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, ArgumentTypeError
from fuselane.kernels.problems import Attention

Window = tuple[int | None, int | None]

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_UNBOUNDED = 2**30  # no sequence is this long, and a position plus anything less still fits int32
_DENSE = ("batch", "length", "heads", "dim")
_PACKED = ("tokens", "heads", "dim")
_PAGES = ("pages", "page_size", "kv_heads", "dim")


def dense(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Attention:
    _check_tensors(q, k, v, _DENSE, _DENSE)
    if q.shape[0] != k.shape[0]:
        raise ArgumentError(f"q has a batch of {q.shape[0]} and k has one of {k.shape[0]}; they must be equal")
    return _problem(q, k, v, None, None, None, None, *options)


def ragged(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Any, cu_seqlens_k: Any, *options: Any) -> Attention:
    _check_tensors(q, k, v, _PACKED, _PACKED)
    cu_q = _offsets("cu_seqlens_q", cu_seqlens_q, q)
    if cu_seqlens_k is None:
        if q.shape[0] != k.shape[0]:
            raise ArgumentError(f"q has {q.shape[0]} tokens and k has {k.shape[0]}, so cu_seqlens_k is needed too")
        cu_k = cu_q
    else:
        cu_k = _offsets("cu_seqlens_k", cu_seqlens_k, q)
        if cu_k.shape != cu_q.shape:
            raise ArgumentError(f"cu_seqlens_k has {len(cu_k)} offsets; it needs {len(cu_q)}, like cu_seqlens_q")
    return _problem(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), cu_q, cu_k, None, None, *options)


def paged(q: Tensor, k: Tensor, v: Tensor, page_table: Any, kv_lens: Any, cu_q: Any, *options: Any) -> Attention:
    _check_tensors(q, k, v, _PACKED, _PAGES, "k_pages", "v_pages")
    page_table = _indices("page_table", page_table, ("sequences", "pages"), q)
    kv_lens = _indices("kv_lens", kv_lens, ("sequences",), q)
    if cu_q is None:
        q, sequences = q.unsqueeze(1), q.shape[0]
    else:
        cu_q = _offsets("cu_seqlens_q", cu_q, q)
        q, sequences = q.unsqueeze(0), cu_q.shape[0] - 1
    if not page_table.shape[0] == kv_lens.shape[0] == sequences:
        source = "q without cu_seqlens_q" if cu_q is None else "cu_seqlens_q"
        raise ArgumentError(
            f"page_table has {len(page_table)} rows and kv_lens has {len(kv_lens)}; "
            f"each needs one a sequence, and {source} gives {sequences}"
        )
    return _problem(q, k, v, cu_q, None, page_table, kv_lens, *options)


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    page_table: Tensor | None,
    kv_lens: Tensor | None,
    causal: bool,
    scale: float | None,
    window: Window | None,
    deterministic: bool,
    return_lse: bool,
) -> Attention:
    if not type(causal) is type(deterministic) is type(return_lse) is bool:
        for name, flag in (("causal", causal), ("deterministic", deterministic), ("return_lse", return_lse)):
            if isinstance(flag, Tensor) or flag not in (False, True):
                raise ArgumentTypeError(f"{name} is {flag!r}; use True or False")
        deterministic, return_lse = bool(deterministic), bool(return_lse)
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif not (type(scale) is float and 0 < scale < math.inf):
        q, scale = _positive_scale(q, scale)
    left, right = (None, None) if window is None else _window(window)
    options = scale, left, 0 if causal else right, None, 0.0, deterministic, return_lse
    return Attention(q, k, v, cu_q, cu_k, page_table, kv_lens, None, None, None, None, None, *options)


def _positive_scale(q: Tensor, scale: object) -> tuple[Tensor, float]:
    """Fused kernels mask and take maxima before they scale, so a scale's sign moves into q. That is exact."""
    if not isinstance(scale, Real):
        raise ArgumentTypeError(f"scale is a {type(scale).__name__}; use a float, or None for 1 / sqrt(dim)")
    value = float(scale)
    if not math.isfinite(value):
        raise ArgumentError(f"scale is {value}; use a finite number, or None for 1 / sqrt(dim)")
    return (q, value) if value > 0 else (-q, -value) if value < 0 else (q * 0, 1.0)


def _window(window: object) -> Window:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentTypeError(f"window is {window!r}; use a pair (left, right), such as (511, 0)")
    return _reach(window[0], window), _reach(window[1], window)


def _reach(side: Any, window: object) -> int | None:
    if side is None:
        return None
    if type(side) is not int and (isinstance(side, bool) or not isinstance(side, Integral)):
        raise ArgumentTypeError(f"window is {window!r}; each side must be a whole number, or None for unbounded")
    if side < 0:
        raise ArgumentError(f"window is {window!r}; each side must be 0 or more, or None for unbounded")
    return int(side) if side < _UNBOUNDED else None


def _check_tensors(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_axes: tuple[str, ...],
    k_axes: tuple[str, ...],
    k_name: str = "k",
    v_name: str = "v",
) -> None:
    q_shape, k_shape, v_shape = _shape("q", q, q_axes), _shape(k_name, k, k_axes), _shape(v_name, v, k_axes)
    dtype = q.dtype
    if dtype not in _FLOATS or k.dtype is not dtype or v.dtype is not dtype:
        raise ArgumentTypeError(
            f"q, {k_name} and {v_name} are {dtype}, {k.dtype} and {v.dtype}; "
            "they must share one of float16, bfloat16, float32 and float64"
        )
    if not q.device == k.device == v.device:
        raise ArgumentError(f"q, {k_name} and {v_name} are on {q.device}, {k.device} and {v.device}; use one device")
    if k_shape != v_shape:
        raise ArgumentError(f"{k_name} has shape {list(k_shape)} and {v_name} has {list(v_shape)}; they must be equal")
    if q_shape[-1] != k_shape[-1] or not q_shape[-1]:
        raise ArgumentError(f"q has dim {q_shape[-1]} and {k_name} has {k_shape[-1]}; they must be equal and above 0")
    if not k_shape[-2] or q_shape[-2] % k_shape[-2]:
        raise ArgumentError(
            f"q has {q_shape[-2]} heads, which is no multiple of the {k_shape[-2]} of {k_name}; "
            f"the axes of q are [{', '.join(q_axes)}]"
        )


def _shape(name: str, x: object, axes: tuple[str, ...]) -> torch.Size:
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"{name} is a {type(x).__name__}; it must be a tensor [{', '.join(axes)}]")
    if len(shape := x.shape) != len(axes):
        raise ArgumentError(f"{name} has shape {list(shape)}; it must be [{', '.join(axes)}]")
    return shape


def _indices(name: str, x: Tensor, axes: tuple[str, ...], q: Tensor) -> Tensor:
    """As int32 with a last stride of 1."""
    _shape(name, x, axes)
    if x.device != q.device:
        raise ArgumentError(f"{name} is on {x.device}; move it to {q.device}, where q is")
    if x.dtype is not torch.int32:
        if x.dtype is not torch.int64:
            raise ArgumentTypeError(f"{name} is {x.dtype}; use int32 or int64")
        x = x.clamp(-(2**31), 2**31 - 1).int()  # wrapping would turn a bad index into a plausible one
    return x if x.stride()[-1] == 1 else x.clone(memory_format=torch.contiguous_format)


def _offsets(name: str, x: Tensor, q: Tensor) -> Tensor:
    x = _indices(name, x, ("sequences + 1",), q)
    if not x.shape[0]:
        raise ArgumentError(f"{name} is empty; it needs one offset more than there are sequences, such as [0]")
    return x
