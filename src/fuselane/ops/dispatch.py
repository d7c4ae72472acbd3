"""Each pass of attention on the first backend that takes it. Tensors here are real, and autograd is not watching."""

from collections.abc import Callable

import torch
from torch import Tensor

from fuselane.errors import UnsupportedError
from fuselane.kernels.problems import Attention, Backward
from fuselane.ops import backends, replays, sequences, torch_attention

Results = tuple[Tensor, Tensor | None]  # the output and the log-sum-exp
InputGradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]  # of q, k, v, bias and sinks


def forward(problem: Attention, backend: str | None, differentiated: bool = False) -> Results:
    """If it will be `differentiated`, a forced backend must take the backward pass too."""
    if problem.mask is not None or problem.bias is not None:
        problem = problem._replace(mask=_unexpanded(problem.mask), bias=_unexpanded(problem.bias))
    if differentiated and backend is not None:
        _choose(refusals_of_both, problem, backend)
    return _run("forward", refusals, backend, problem)


def backward(problem: Attention, given: Backward, backend: str | None, sinks_gradient: bool) -> InputGradients:
    if problem.mask is not None or problem.bias is not None:
        bias = problem.bias if given.bias_gradient else _unexpanded(problem.bias)
        problem = problem._replace(mask=_unexpanded(problem.mask), bias=bias)
    d_q, d_k, d_v, d_bias, delta = _run("backward", backward_refusals, backend, _obeying_torch(problem), given)
    if problem.sinks is None or not sinks_gradient:
        return d_q, d_k, d_v, d_bias, None
    # A sink is a score whose value is zero. One of -inf has no weight, even in a row whose log-sum-exp is -inf too.
    weights = (problem.sinks[:, None] - given.lse.clamp(min=torch.finfo(given.lse.dtype).min)).exp_()
    return d_q, d_k, d_v, d_bias, weights.mul_(delta).sum((0, 2)).neg_()


def refusals(backend: str, problem: Attention) -> list[str]:
    """Why a backend that runs on this device declines this problem."""
    if backend == "torch" or _is_empty(problem):
        return []
    return backends.load(backend, "attention").refusals(problem)


def backward_refusals(backend: str, problem: Attention) -> list[str]:
    if backend == "torch" or _is_empty(problem):
        return []
    return backends.load(backend, "attention").backward_refusals(_obeying_torch(problem))


def refusals_of_both(backend: str, problem: Attention) -> list[str]:
    return refusals(backend, problem) or [f"for gradients, {why}" for why in backward_refusals(backend, problem)]


def _run(name: str, refusals: Callable[[str, Attention], list[str]], backend: str | None, *records: tuple) -> tuple:
    """Call a backend's function `name` on a problem and any further records."""
    problem = records[0]
    if on_gpu := problem.q.is_cuda:
        key, tensors = replays.identify(backend, *records)
        if replay := replays.known.get(key):
            return replay(tensors)
    chosen = _choose(refusals, problem, backend)
    if _is_empty(problem):
        chosen = "torch"
    if chosen == "torch":  # it reads the indices anyway, and checks them as it does
        return getattr(torch_attention, name)(*records)
    function = getattr(backends.load(chosen, "attention"), name)
    if on_gpu:
        return replays.record(key, function, *records)
    if problem.cu_seqlens_q is not None or problem.page_table is not None:
        sequences.Indices.read(problem).spans()
    return function(*records)


def _choose(refusals: Callable[[str, Attention], list[str]], problem: Attention, backend: str | None) -> str:
    if backend is None:
        return next(name for name in backends.usable(problem.q.device) if not refusals(name, problem))
    if reasons := backends.refusals(backend, problem.q.device, True) or refusals(backend, problem):
        raise UnsupportedError(f"backend {backend!r} cannot run this call: {'; '.join(reasons)}")
    return backend


def _obeying_torch(problem: Attention) -> Attention:
    """Only the backward pass can differ from run to run, so only it heeds `torch.use_deterministic_algorithms`."""
    return problem._replace(deterministic=True) if torch.are_deterministic_algorithms_enabled() else problem


def _unexpanded(x: Tensor | None) -> Tensor | None:
    """With size 1 along each axis that repeats one element, so that backends can see what x does not depend on."""
    if x is None or 0 not in (strides := x.stride()):
        return x
    return x[tuple(slice(None if stride else 1) for stride in strides)]


def _is_empty(problem: Attention) -> bool:
    if problem.page_table is not None and not problem.page_table.numel():
        return True
    return not (problem.q.numel() and problem.k.numel() and (problem.cu_seqlens_k is None or problem.sequences))
