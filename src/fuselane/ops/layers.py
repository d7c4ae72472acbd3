"""A decoder layer's fused steps other than attention, each on the fastest backend that takes it."""

from dataclasses import replace

from torch import Tensor

from fuselane.kernels.problems import Attention, Product, Rotation
from fuselane.ops import backends, operators, torch_layers
from fuselane.ops.forms import Form, Fp8, Measuring


def linear(product: Product) -> Tensor:
    candidates = (backends.load(name, "layers") for name in backends.for_inference(product.x))
    return next(layers for layers in candidates if not layers.linear_refusals(product)).linear(product)


def rotate(rotation: Rotation) -> Tensor:
    if "portable" in backends.for_inference(rotation.qkv):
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
    if not isinstance(form, Measuring) and "hopper" in backends.for_inference(problem.q):
        layers = backends.load("hopper", "layers")
        if layers.can_attend(problem):
            return layers.attend(rotation, problem)
    if rotation.q_scale is not None:
        problem = problem._replace(q_scale=rotation.q_scale, out_dtype=problem.q.dtype)
    run = form if isinstance(form, Measuring) else operators.run
    return run(problem._replace(q=rotate(rotation).view(problem.q.shape)))[0]
