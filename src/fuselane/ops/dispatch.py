"""Each pass of attention on the first backend that takes it. Tensors here are real, and autograd is not watching."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuselane.errors import UnsupportedError
from fuselane.kernels.problems import Attention, Backward, Gradients
from fuselane.ops import backends, replays, sequences, torch_attention

Refusals = Callable[[str, Attention], list[str]]
Results = tuple[Tensor, Tensor | None]  # the output and the log-sum-exp
InputGradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]  # of q, k, v, bias and sinks


def forward(problem: Attention, backend: str | None, differentiated: bool = False) -> Results:
    """If it will be `differentiated`, a forced backend must take the backward pass too."""
    if problem.mask is not None or problem.bias is not None:
        problem = _unexpanded(problem, "mask", "bias")
    if differentiated and backend is not None:
        _choose(refusals_of_both, problem, backend)
    return _run("forward", refusals, backend, problem)


def backward(problem: Attention, given: Backward, backend: str | None, sinks_gradient: bool) -> InputGradients:
    if problem.mask is not None or problem.bias is not None:
        problem = _unexpanded(problem, "mask") if given.bias_gradient else _unexpanded(problem, "mask", "bias")
    if given.d_lse is not None:  # whatever consumed -inf may well send back NaN
        given = given._replace(d_lse=given.d_lse.masked_fill(given.lse.isneginf(), 0))
    d_q, d_k, d_v, d_bias, delta = _run("backward", backward_refusals, backend, _obeying_torch(problem), given)
    if problem.sinks is None or not sinks_gradient:
        return d_q, d_k, d_v, d_bias, None
    # A sink is a score whose value is zero. One of -inf has no weight, even where the log-sum-exp is -inf too.
    sinks = problem.sinks[:, None]
    shares = (sinks - given.lse).exp_().mul_(delta).masked_fill_(sinks.isneginf(), 0)
    return d_q, d_k, d_v, d_bias, shares.sum((0, 2)).neg_()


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


def _run(name: str, refusals: Refusals, backend: str | None, problem: Attention, *given: Backward) -> Any:
    """Call a backend's "forward" or "backward"."""
    if on_gpu := replays.serve(problem.q):
        key, tensors = replays.identify(backend, problem, *given)
        if replay := replays.known.get(key):
            return replays.play(replay, tensors)
    chosen = _choose(refusals, problem, backend)
    if chosen == "torch" and (problem.q.is_cpu or not _is_empty(problem)):  # it checks the indices as it reads them
        return getattr(torch_attention, name)(problem, *given)
    if problem.q.is_cpu and (problem.cu_seqlens_q is not None or problem.page_table is not None):
        sequences.Indices.read(problem).spans()
    if _is_empty(problem):
        return _zero_gradients(problem, *given) if given else torch_attention.nothing_seen(problem)
    function = getattr(backends.load(chosen, "attention"), name)
    return replays.record(key, function, problem, *given) if on_gpu else function(problem, *given)


def _zero_gradients(problem: Attention, given: Backward) -> Gradients:
    d_q, d_k, d_v = (x.new_zeros(x.shape) for x in problem[:3])
    d_bias = problem.bias.new_zeros(problem.bias.shape) if problem.bias is not None and given.bias_gradient else None
    return Gradients(d_q, d_k, d_v, d_bias, torch.zeros_like(given.lse) if given.d_lse is None else -given.d_lse)


def _choose(refusals: Refusals, problem: Attention, backend: str | None) -> str:
    if backend is None:
        return next(name for name in backends.usable(problem.q.device) if not refusals(name, problem))
    if reasons := backends.refusals(backend, problem.q.device, True) or refusals(backend, problem):
        raise UnsupportedError(f"backend {backend!r} cannot run this call: {'; '.join(reasons)}")
    return backend


def _obeying_torch(problem: Attention) -> Attention:
    """Only the backward pass can differ from run to run, so only it heeds `torch.use_deterministic_algorithms`."""
    return problem._replace(deterministic=True) if torch.are_deterministic_algorithms_enabled() else problem


def _unexpanded(problem: Attention, *fields: str) -> Attention:
    """With size 1 along each axis that repeats one element, so that backends see what a tensor does not depend on."""
    for field in fields:
        if (x := getattr(problem, field)) is not None and 0 in (strides := x.stride()):
            problem = problem._replace(**{field: x[tuple(slice(None if stride else 1) for stride in strides)]})
    return problem


def _is_empty(problem: Attention) -> bool:
    if problem.page_table is not None and not problem.page_table.numel():
        return True
    return not (problem.q.numel() and problem.k.numel() and (problem.cu_seqlens_k is None or problem.sequences))
