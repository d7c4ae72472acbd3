"""Attention as PyTorch sees it: the operators fuselane::attention and fuselane::attention_backward, and gradients.

An operator's dispatch takes longer than a small kernel runs, so plain eager calls go around it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from fuselane.errors import UnsupportedError
from fuselane.kernels.problems import ATTENTION_TENSORS, Attention, Backward
from fuselane.ops import backends, dispatch
from fuselane.ops.dispatch import InputGradients, Results

_FIELDS = len(Attention._fields)
_CONTIGUOUS = {
    *("cu_seqlens_q", "cu_seqlens_k", "page_table", "kv_lens", "alibi_slopes", "sinks"),
    *("q_scale", "k_scale", "v_scale", "out", "lse", "d_lse"),
}
_NO_FP8_GRADIENTS = "attention in FP8 has no gradients; run it under torch.no_grad(), or detach its inputs"
_BIAS, _SINKS = Attention._fields.index("bias"), Attention._fields.index("sinks")


def run(problem: Attention, backend: str | None = None) -> Results:
    """Compute a problem whose shapes and dtypes are known to be right. It is differentiable."""
    if backend is not None:
        backends.check_name(backend)
    if problem.dropout and problem.seed is None:
        seed = torch.randint(-(2**31), 2**31 - 1, (1,), dtype=torch.int32, device=problem.q.device)
        problem = problem._replace(seed=seed)
    if forward_ad._current_level >= 0:
        _refuse_tangents(problem)
    differentiated = needs_gradients(problem)
    if not is_plain(problem[:ATTENTION_TENSORS]):
        whole = problem._replace(return_lse=True) if differentiated else problem
        out, lse = _call(_FORWARD, _Transformed, *whole, backend, differentiated)
        return out, lse if problem.return_lse else None
    if differentiated:
        return _apply_eager(problem.q, problem.k, problem.v, problem.bias, problem.sinks, problem, backend)
    return dispatch.forward(problem, backend)


def needs_gradients(problem: Attention) -> bool:
    """It raises if they cannot be had."""
    needed = torch.is_grad_enabled() and (
        problem.q.requires_grad
        or problem.k.requires_grad
        or problem.v.requires_grad
        or (problem.bias is not None and problem.bias.requires_grad)
        or (problem.sinks is not None and problem.sinks.requires_grad)
    )
    if needed and problem.k_scale is not None:
        raise UnsupportedError(_NO_FP8_GRADIENTS)
    return needed


def _refuse_tangents(problem: Attention) -> None:
    """A kernel, or an operator, would drop them without a word."""
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in problem[:ATTENTION_TENSORS]):
        raise UnsupportedError("fuselane's attention has no forward-mode derivative; use a backward pass")


def is_plain(tensors: Sequence) -> bool:
    """Whether the tensors hold real data, and nothing is tracing, transforming or watching operators."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_torch_function_mode_enabled():
        return False
    for x in tensors:
        if x is not None and type(x) is not Tensor and type(x) is not Parameter:
            return False
    return not (tensors[0].is_meta or _are_functorch_transforms_active() or _is_tracing())


def _save(ctx: Any, problem: Attention, backend: str | None, out: Tensor, lse: Tensor | None) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(out, lse, *problem[:ATTENTION_TENSORS])
    ctx.settings, ctx.backend = problem[ATTENTION_TENSORS:], backend


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, of_bias: bool, of_sinks: bool) -> InputGradients:
    out, lse, *tensors = ctx.saved_tensors
    problem = Attention(*tensors, *ctx.settings)
    if problem.k_scale is not None:
        raise UnsupportedError(_NO_FP8_GRADIENTS)
    if not problem.return_lse:  # a graph that was traced without gradients
        problem, d_lse = problem._replace(return_lse=True), None
        out, lse = run(problem, ctx.backend)
    d_out = torch.zeros_like(out) if d_out is None else d_out
    given = Backward(out, lse, d_out, None if d_lse is None else d_lse.contiguous(), of_bias)
    # Under create_graph the operator leaves a node that refuses a second derivative.
    if not torch.is_grad_enabled() and is_plain((d_out, d_lse, out, *tensors)):
        return dispatch.backward(problem, given, ctx.backend, of_sinks)
    d_q, d_k, d_v, d_bias, d_sinks = _call(_BACKWARD, _TransformedBackward, *problem, *given, ctx.backend, of_sinks)
    return d_q, d_k, d_v, d_bias if of_bias else None, d_sinks if of_sinks else None


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, bias: Any, sinks: Any, problem: Attention, backend: Any) -> Results:
        whole = problem._replace(return_lse=True)
        results = dispatch.forward(whole, backend, True)
        _save(ctx, whole, backend, *results)
        return results if problem.return_lse else (results[0], None)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple:
        return *_gradients(ctx, d_out, d_lse, *ctx.needs_input_grad[3:5]), None, None


# Function.apply spends half its time getting ready for torch.func, whose calls do not come this way.
_apply_eager = super(torch.autograd.Function, _Eager).apply  # type: ignore[misc]


# The operators' arguments begin with the fields of `Attention`. A result that was not asked for has no elements.


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = dispatch.forward(_laid_out(Attention(*arguments[:_FIELDS])), *arguments[_FIELDS:])
    return out, _or_empty(lse, out)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = Attention(*arguments[:_FIELDS]).new_results()
    return out, _or_empty(lse, out)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    problem, given = _laid_out(Attention(*arguments[:_FIELDS])), _laid_out(Backward(*arguments[_FIELDS:-2]))
    return tuple(_or_empty(x, problem.q) for x in dispatch.backward(problem, given, *arguments[-2:]))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    problem, given, of_sinks = Attention(*arguments[:_FIELDS]), Backward(*arguments[_FIELDS:-2]), arguments[-1]
    inputs = *problem[:3], problem.bias if given.bias_gradient else None, problem.sinks if of_sinks else None
    return tuple(_or_empty(None, problem.q) if x is None else x.new_empty(x.shape) for x in inputs)


def _laid_out(record: Any) -> Any:
    """With the strides that backends count on. An exported program, or vmap, may bring others than were checked."""
    copies = {}
    for name, x in zip(record._fields, record, strict=True):
        if name in _CONTIGUOUS and x is not None and not x.is_contiguous():
            copies[name] = x.contiguous()
    return record._replace(**copies) if copies else record


def _or_empty(x: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32) if x is None else x


class _Transformed(torch.autograd.Function):
    """The forward operator and its derivative. torch.func can differentiate a Function, but not an operator."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _FORWARD(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
        _save(ctx, Attention(*inputs[:_FIELDS]), inputs[_FIELDS], *output)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple:
        needed = ctx.needs_input_grad
        gradients: list[Tensor | None] = [None] * len(needed)
        *gradients[:3], gradients[_BIAS], gradients[_SINKS] = _gradients(
            ctx, d_out, d_lse, needed[_BIAS], needed[_SINKS]
        )
        return tuple(gradients)


class _TransformedBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _BACKWARD(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple:
        raise UnsupportedError(
            "fuselane's attention has no second derivative; for one, use torch's own attention on its math backend"
        )


def _call(operator: Callable, function: Any, *arguments: Any) -> Any:
    if not _are_functorch_transforms_active():
        return operator(*arguments)
    if is_dynamo_compiling():  # it cannot trace these Functions under a transform, but the stage after it can
        given = {place: x for place, x in enumerate(arguments) if x is not None}  # torch 2.11 cannot pass on a None
        return torch._dynamo.nonstrict_trace(_apply_transformed)(given, len(arguments))
    return function.apply(*arguments)


def _apply_transformed(given: dict[int, Any], count: int) -> Any:
    return _Transformed.apply(*map(given.get, range(count)))


def _register(name: str, signature: str, real: Callable, fake: Callable, function: Any) -> Callable:
    fields = (
        "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? page_table, "
        "Tensor? kv_lens, Tensor? mask, Tensor? bias, Tensor? alibi_slopes, Tensor? sinks, Tensor? seed, "
        "Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, float scale, SymInt? left, SymInt? right, float? softcap, "
        "float dropout, bool deterministic, bool return_lse, ScalarType? out_dtype"
    )
    operator = torch.library.custom_op(f"fuselane::{name}", real, mutates_args=(), schema=f"({fields}, {signature}")
    operator.register_fake(fake)
    operator.register_autograd(function.backward, setup_context=function.setup_context)

    @operator.register_vmap
    def one_at_a_time(info: Any, axes: tuple, *arguments: Any) -> tuple:
        pairs = list(zip(arguments, axes, strict=True))
        calls = [
            operator(*(x if axis is None else x.select(axis, i) for x, axis in pairs)) for i in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*calls, strict=True))), 0

    return getattr(torch.ops.fuselane, name).default


_FORWARD = _register(
    "attention", "str? backend, bool differentiated) -> (Tensor, Tensor)", _forward, _fake_forward, _Transformed
)
_BACKWARD = _register(
    "attention_backward",
    "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, bool bias_gradient, str? backend, bool sinks_gradient) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
    _TransformedBackward,
)
