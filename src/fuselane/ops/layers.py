"""A decoder layer's fused steps other than attention, each on the fastest backend that takes it."""

from dataclasses import replace

import torch
from torch import Tensor

from fuselane.kernels.problems import Attention, Product, Rotation
from fuselane.ops import backends, operators, torch_layers
from fuselane.ops.forms import Form, Fp8, Measuring


def linear(product: Product) -> Tensor:
    if _suits_kernels(product.x):
        for name in backends.usable(product.x.device):
            layers = backends.load(name, "layers")
            if not layers.linear_refusals(product):
                return layers.linear(product)
    return torch_layers.linear(product)


def rotate(rotation: Rotation) -> Tensor:
    if _suits_kernels(rotation.qkv) and "portable" in backends.usable(rotation.qkv.device):
        return backends.load("portable", "layers").rotate(rotation)
    return torch_layers.rotate(rotation)


def attend(rotation: Rotation, problem: Attention, form: Form | None = None) -> Tensor:
    """`rotate`, then attention over the cache that it wrote. `problem.q` is a view of the queries before they turn.

    The index tensors and the cache must be older than the last kernel that fuselane did not launch, since they may be
    read while earlier kernels still run.
    """
    if isinstance(form, Fp8):
        q_scale, k_scale, v_scale = form.scales_on(problem.q.device)
        rotation = replace(rotation, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
        problem = problem._replace(k_scale=k_scale, v_scale=v_scale)
    if not isinstance(form, Measuring) and _suits_kernels(problem.q) and "hopper" in backends.usable(problem.q.device):
        layers = backends.load("hopper", "layers")
        if layers.can_attend(problem):
            return layers.attend(rotation, problem)
    if rotation.q_scale is not None:
        problem = problem._replace(q_scale=rotation.q_scale, out_dtype=problem.q.dtype)
    run = form if isinstance(form, Measuring) else operators.run
    return run(problem._replace(q=rotate(rotation).view(problem.q.shape)))[0]


def _suits_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.shape[0] > 0 and not (x.requires_grad and torch.is_grad_enabled())
