"""From the tensors of the attention functions to a problem that any backend can trust.

These checks run on every call, so each tests the common case first and builds a message only on failure.
"""

from typing import Any

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from fuselane.kernels.problems import FP8_GAINS, Attention
from fuselane.ops.options import FLOATS, check_device, problem

_DENSE = ("batch", "length", "heads", "dim")
_PACKED = ("tokens", "heads", "dim")
_PAGES = ("pages", "page_size", "kv_heads", "dim")


def dense(q: Tensor, k: Tensor, v: Tensor, options: tuple) -> Attention:
    q, k, v, q_shape, k_shape = _operands(q, k, v, _DENSE, _DENSE)
    if q_shape[0] != k_shape[0]:
        raise ArgumentError(f"q has a batch of {q_shape[0]} and k has one of {k_shape[0]}; they must be equal")
    return problem((q, k, v, None, None, None, None), q_shape[0], q_shape[-1], options)


def ragged(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Any, cu_seqlens_k: Any, options: tuple) -> Attention:
    q, k, v, q_shape, k_shape = _operands(q, k, v, _PACKED, _PACKED)
    cu_q, sequences = _offsets("cu_seqlens_q", cu_seqlens_q, q)
    if cu_seqlens_k is None:
        if q_shape[0] != k_shape[0]:
            raise ArgumentError(f"q has {q_shape[0]} tokens and k has {k_shape[0]}, so cu_seqlens_k is needed too")
        cu_k = cu_q
    else:
        cu_k, k_sequences = _offsets("cu_seqlens_k", cu_seqlens_k, q)
        if k_sequences != sequences:
            raise ArgumentError(f"cu_seqlens_k has {len(cu_k)} offsets; it needs {len(cu_q)}, like cu_seqlens_q")
    tensors = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), cu_q, cu_k, None, None
    return problem(tensors, sequences, q_shape[-1], options)


def paged(q: Tensor, k: Tensor, v: Tensor, page_table: Any, kv_lens: Any, cu_q: Any, options: tuple) -> Attention:
    batched = cu_q is None and isinstance(q, Tensor) and q.ndim == 4
    q, k, v, q_shape, _ = _operands(q, k, v, _DENSE if batched else _PACKED, _PAGES, "k_pages", "v_pages")
    page_table, rows = _indices("page_table", page_table, ("sequences", "pages"), q)
    kv_lens, lengths = _indices("kv_lens", kv_lens, ("sequences",), q)
    if cu_q is None:
        q, sequences = q if batched else q.unsqueeze(1), q_shape[0]
    else:
        cu_q, sequences = _offsets("cu_seqlens_q", cu_q, q)
        q = q.unsqueeze(0)
    if not rows == lengths == sequences:
        source = "q without cu_seqlens_q" if cu_q is None else "cu_seqlens_q"
        raise ArgumentError(
            f"page_table has {rows} rows and kv_lens has {lengths}; "
            f"each needs one a sequence, and {source} gives {sequences}"
        )
    return problem((q, k, v, cu_q, None, page_table, kv_lens), sequences, q_shape[-1], options)


def _operands(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_axes: tuple[str, ...],
    k_axes: tuple[str, ...],
    k_name: str = "k",
    v_name: str = "v",
) -> tuple[Tensor, Tensor, Tensor, torch.Size, torch.Size]:
    """q, k and v in the dtype in which they are computed, and the shapes of q and k, which are slow to fetch."""
    q_shape, k_shape, v_shape = shape_of("q", q, q_axes), shape_of(k_name, k, k_axes), shape_of(v_name, v, k_axes)
    device = q.device
    if not device == k.device == v.device:
        raise ArgumentError(f"q, {k_name} and {v_name} are on {device}, {k.device} and {v.device}; use one device")
    if torch._C._is_any_autocast_enabled() or q.is_mps:  # torch's quick test leaves Apple's GPUs out
        q, k, v = _autocast(q, k, v, k_axes is _PAGES)
    dtype = q.dtype
    if dtype not in FLOATS or k.dtype is not dtype or v.dtype is not dtype:
        _check_fp8(dtype, k.dtype, v.dtype, k_name, v_name)
    dim, kv_heads = q_shape[-1], k_shape[-2]
    if dim != k_shape[-1] or dim == 0:
        raise ArgumentError(f"q has dim {dim} and {k_name} has {k_shape[-1]}; they must be equal and above 0")
    if k_shape != v_shape and (k_shape[:-1] != v_shape[:-1] or v_shape[-1] == 0):
        raise ArgumentError(
            f"{k_name} has shape {list(k_shape)} and {v_name} has {list(v_shape)}; "
            "they may differ only in the last axis, which must be above 0"
        )
    if kv_heads == 0 or q_shape[-2] % kv_heads != 0:
        raise ArgumentError(
            f"q has {q_shape[-2]} heads, which is no multiple of the {kv_heads} of {k_name}; "
            f"the axes of q are [{', '.join(q_axes)}]"
        )
    return q, k, v, q_shape, k_shape


def _check_fp8(q: torch.dtype, k: torch.dtype, v: torch.dtype, k_name: str, v_name: str) -> None:
    if not (k in FP8_GAINS and v is k and (q is k or q in FLOATS)):
        raise ArgumentTypeError(
            f"q, {k_name} and {v_name} are {q}, {k} and {v}; they must share one of float16, bfloat16, float32 and "
            "float64, or else all three or the last two must share float8_e4m3fn or float8_e4m3fnuz"
        )


def _autocast(q: Tensor, k: Tensor, v: Tensor, is_cache: bool) -> tuple[Tensor, Tensor, Tensor]:
    """As torch casts the inputs of its own attention. A cache is too large to copy, so q takes its dtype instead."""
    kind = q.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return q, k, v
    if is_cache and k.dtype in FLOATS:
        return _cast(q, k.dtype), k, v
    dtype = torch.get_autocast_dtype(kind)
    return _cast(q, dtype), _cast(k, dtype), _cast(v, dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.dtype is not dtype and x.dtype in FLOATS and x.dtype is not torch.float64 else x


def shape_of(name: str, x: object, axes: tuple[str, ...]) -> torch.Size:
    """A first axis of "..." stands for any number of axes."""
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"{name} is a {type(x).__name__}; it must be a tensor [{', '.join(axes)}]")
    if x.is_nested:
        raise UnsupportedError(f"{name} is a nested tensor; give its values and offsets to fuselane.attention_varlen")
    if len(shape := x.shape) != len(axes) and not (axes[0] == "..." and len(shape) >= len(axes) - 1):
        raise ArgumentError(f"{name} has shape {list(shape)}; it must be [{', '.join(axes)}]")
    return shape


def _indices(name: str, x: Tensor, axes: tuple[str, ...], q: Tensor) -> tuple[Tensor, int]:
    """As int32 with a last stride of 1, and its length."""
    length = shape_of(name, x, axes)[0]
    check_device(name, x, q)
    if x.dtype is not torch.int32:
        if x.dtype is not torch.int64:
            raise ArgumentTypeError(f"{name} is {x.dtype}; use int32 or int64")
        x = x.clamp(-(2**31), 2**31 - 1).int()  # wrapping would turn a bad index into a plausible one
    return x if x.stride()[-1] == 1 else x.clone(memory_format=torch.contiguous_format), length


def _offsets(name: str, x: Tensor, q: Tensor) -> tuple[Tensor, int]:
    """The offsets, and the number of sequences."""
    x, length = _indices(name, x, ("sequences + 1",), q)
    if length == 0:
        raise ArgumentError(f"{name} is empty; it needs one offset more than there are sequences, such as [0]")
    return x, length - 1
