"""The options that every layout of attention shares, checked and put in the form that backends take."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.cuda import is_current_stream_capturing

from fuselane.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from fuselane.kernels.problems import FP8_GAINS, UNBOUNDED, Attention
from fuselane.ops import fp8, replays

Window = tuple[int | None, int | None]
Scale = float | Tensor

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_SMALLEST, _LARGEST = 1e-18, 1e18  # for scale and softcap, so that their quotient fits fp32


def problem(tensors: tuple, sequences: int, dim: int, options: tuple) -> Attention:
    """`tensors` are the problem's first seven fields, already checked. Dropout's seed is drawn later."""
    causal, scale, window, mask, bias, softcap, slopes, sinks, dropout, deterministic, return_lse, scaling = options
    q, k, v, cu_q, cu_k, page_table, kv_lens = tensors
    if not type(causal) is type(deterministic) is type(return_lse) is bool:
        causal, return_lse = flag("causal", causal), flag("return_lse", return_lse)
        deterministic = flag("deterministic", deterministic)
    q_scale, k_scale, v_scale, out_dtype = scaling
    if k.dtype in FP8_GAINS or not (q_scale is None and k_scale is None and v_scale is None and out_dtype is None):
        q_scale, k_scale, v_scale = _scale_of("q", q, q_scale), _scale_of("k", k, k_scale), _scale_of("v", v, v_scale)
        out_dtype = _out_dtype(out_dtype, q)
    if scale is None:
        scale = 1 / math.sqrt(dim)
    elif not (type(scale) is float and _SMALLEST <= scale <= _LARGEST):
        q, scale = _positive_scale(q, scale)
    left, right = (None, None) if window is None else _window(window)
    if mask is not None:
        mask = _mask(mask, q, k)
    if bias is not None:
        bias = _per_score("bias", _floats("bias", bias, q), q, k)
    if softcap is not None:
        softcap = _softcap(softcap)
    if slopes is not None:
        slopes = _slopes(slopes, q, sequences)
    if sinks is not None:
        sinks = _sinks(sinks, q)
    if type(dropout) is not float or dropout != 0:
        dropout = probability("dropout", dropout)
    return Attention._make((  # quicker than passing this many arguments
        q, k, v, cu_q, cu_k, page_table, kv_lens, mask, bias, slopes, sinks, None, q_scale, k_scale, v_scale,
        scale, left, 0 if causal else right, softcap, dropout, deterministic, return_lse, out_dtype,
    ))  # fmt: skip


def flag(name: str, value: object) -> bool:
    if isinstance(value, Tensor) or value not in (False, True):
        raise ArgumentTypeError(f"{name} is {value!r}; use True or False")
    return bool(value)


def probability(name: str, value: object) -> float:
    advice = "a probability from 0 to 1"
    if not 0 <= (number := _number(name, value, advice)) <= 1:
        raise ArgumentError(f"{name} is {number}; use {advice}")
    return number


def check_device(name: str, x: Tensor, q: Tensor) -> None:
    if x.device != q.device:
        raise ArgumentError(f"{name} is on {x.device}; move it to {q.device}, where q is")


def check_broadcast(name: str, x: Tensor, target: tuple[int, ...], axes: str) -> None:
    shape = x.shape
    fits = len(shape) <= len(target)
    for axis in range(-len(shape), 0):
        fits = fits and (shape[axis] == 1 or shape[axis] == target[axis])
    if not fits:
        raise ArgumentError(f"{name} has shape {list(shape)}; it must broadcast to [{axes}], here {list(target)}")


def with_rank(x: Tensor, rank: int) -> Tensor:
    """With axes of size 1 in front."""
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def fp8_scale(name: str, scale: Any, x: Tensor) -> Tensor:
    """fp32 [heads or 1], for x [..., heads, dim].

    Reading a tensor stalls a GPU, so only the first call of a geometry does. Kernels turn a bad scale into NaN.
    """
    if not isinstance(scale, Tensor):
        fp8.check_scale(name, value := _number(name, scale, "a number, or a tensor with one value or one a head"))
        return x.new_full((1,), value, dtype=torch.float32)
    if _floats(name, scale, x).numel() != 1 and scale.shape != (x.shape[-2],):
        raise ArgumentError(f"{name} has shape {list(scale.shape)}; give one value, or one a head: [{x.shape[-2]}]")
    if scale.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(f"{name} requires a gradient, and gets none; detach it")
    scale = scale.float().reshape(-1).contiguous()
    if x.is_cuda and not is_compiling() and replays.watched.get() is not None and not is_current_stream_capturing():
        fp8.check_scale(name, *scale.tolist())
    return scale


def _scale_of(name: str, x: Tensor, scale: Any) -> Tensor | None:
    if x.dtype not in FP8_GAINS:
        if scale is not None:
            raise ArgumentError(f"{name}_scale is for FP8, but {name} is {x.dtype}; cast it with fuselane.to_fp8")
        return None
    if scale is None:
        raise ArgumentError(
            f"{name} is {x.dtype}, so it needs {name}_scale, which fuselane.attention, attention_varlen and "
            f"attention_paged take. {fp8.HOW_TO_SCALE}"
        )
    return fp8_scale(f"{name}_scale", scale, x)


def _out_dtype(dtype: object, q: Tensor) -> torch.dtype | None:
    if q.dtype not in FP8_GAINS:
        if dtype is not None and dtype is not q.dtype:
            raise ArgumentError(f"out_dtype is {dtype!r}, but only an FP8 q has a choice; the output is {q.dtype}")
        return None
    if dtype is None:
        return torch.bfloat16
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        raise ArgumentTypeError(f"out_dtype is {dtype!r}; use torch.float16, bfloat16, float32 or float64")
    return dtype


def _number(name: str, value: Any, advice: str) -> float:
    if not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; use {advice}")
    return float(value)


def _positive_scale(q: Tensor, scale: object) -> tuple[Tensor, float]:
    """Fused kernels mask and take maxima before they scale, so a scale's sign moves into q. That is exact."""
    advice = "0, a number of either sign from 1e-18 to 1e18, or None for 1 / sqrt(dim)"
    if (value := _number("scale", scale, advice)) and not _SMALLEST <= abs(value) <= _LARGEST:
        raise ArgumentError(f"scale is {value}; use {advice}")
    if value > 0:
        return q, value
    wide = q.float() if q.dtype in FP8_GAINS else q  # FP8 has no arithmetic
    return ((-wide).to(q.dtype), -value) if value < 0 else ((wide * 0).to(q.dtype), 1.0)


def _softcap(softcap: object) -> float:
    advice = "a number from 1e-18 to 1e18, or None for no cap"
    if not _SMALLEST <= (value := _number("softcap", softcap, advice)) <= _LARGEST:
        raise ArgumentError(f"softcap is {value}; use {advice}")
    return value


def _window(window: object) -> Window:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentTypeError(f"window is {window!r}; use a pair (left, right), such as (511, 0)")
    return _reach(window[0], window), _reach(window[1], window)


def _reach(side: Any, window: object) -> int | None:
    if side is None:
        return None
    if isinstance(side, bool) or not isinstance(side, (int, torch.SymInt, Integral)):
        raise ArgumentTypeError(f"window is {window!r}; each side must be a whole number, or None for unbounded")
    if side < 0:
        raise ArgumentError(f"window is {window!r}; each side must be 0 or more, or None for unbounded")
    if isinstance(side, torch.SymInt):
        return side  # type: ignore[return-value]
    return int(side) if side < UNBOUNDED else None


def _mask(mask: Any, q: Tensor, k: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        raise ArgumentTypeError(f"mask is a {type(mask).__name__}; use a boolean tensor, true where a query attends")
    if mask.dtype is not torch.bool:
        raise ArgumentTypeError(
            f"mask is {mask.dtype}; use torch.bool, true where a query attends. Scores to add go in `bias`"
        )
    check_device("mask", mask, q)
    return _per_score("mask", mask, q, k)


def _per_score(name: str, x: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """A view with four axes, each of size 1 or of the scores' size."""
    batch, queries, heads, _ = q.shape
    check_broadcast(name, x, (batch, heads, queries, k.shape[1]), "batch, heads, queries, keys")
    return with_rank(x, 4)


def _slopes(slopes: Any, q: Tensor, sequences: int) -> Tensor:
    shape, heads = _floats("alibi_slopes", slopes, q).shape, q.shape[2]
    if not (shape == (heads,) or shape == (sequences, heads) or shape == (1, heads)):
        raise ArgumentError(
            f"alibi_slopes has shape {list(shape)}; it must be [heads] or [sequences, heads], "
            f"here [{heads}] or [{sequences}, {heads}]"
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("alibi_slopes requires a gradient, and gets none; detach it, or learn a `bias` instead")
    return with_rank(slopes.float().contiguous(), 2)


def _sinks(sinks: Any, q: Tensor) -> Tensor:
    if _floats("sinks", sinks, q).shape != (q.shape[2],):
        raise ArgumentError(f"sinks has shape {list(sinks.shape)}; it must be [heads], here [{q.shape[2]}]")
    return (sinks.double() if q.dtype is torch.float64 else sinks.float()).contiguous()


def _floats(name: str, x: object, q: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"{name} is a {type(x).__name__}; use a tensor of floats")
    if x.dtype not in FLOATS:
        hint = ". Booleans go in `mask`" if x.dtype is torch.bool and name == "bias" else ""
        raise ArgumentTypeError(f"{name} is {x.dtype}; use float16, bfloat16, float32 or float64{hint}")
    check_device(name, x, q)
    return x
