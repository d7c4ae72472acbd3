"""Attention inside PyTorch's machinery: operators, tracing, transforms, autocast and CUDA graphs.

Each test compares with a plain eager call, which other tests compare with float64.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fuselane
from fuselane.errors import UnsupportedError
from fuselane.kernels.problems import Attention, Backward
from fuselane.ops import operators

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def dense(q, k, v):
    return fuselane.attention(q, k, v, causal=True)


def ragged(q, k, v):
    offsets = torch.arange(3, device=q.device) * q.shape[1]
    return fuselane.attention_varlen(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets, causal=True)


def paged(q, k, v):
    pages = torch.arange(2, device=q.device)
    return fuselane.attention_paged(q[:, 0], k[:, :16], v[:, :16], pages[:, None], pages + 9)


def sdpa(q, k, v):
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return fuselane.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def dropped(q, k, v):
    return fuselane.attention(q, k, v, causal=True, dropout=0.25)


def everything(q, k, v, bias, sinks):
    mask, slopes = torch.arange(k.shape[1]) % 3 > 0, torch.linspace(0.1, 0.4, 4)
    options = {"scale": 0.2, "window": (9, 2), "softcap": 5.0, "dropout": 0.25, "return_lse": True}
    out, lse = fuselane.attention(q, k, v, mask=mask, bias=bias, alibi_slopes=slopes, sinks=sinks, **options)
    return out + lse.mT[..., None]


def inputs(length=20, device="cpu", function=None):
    dtype, dim = (torch.float32, 8) if device == "cpu" else (torch.float16, 64)
    shapes = [(2, length, heads, dim) for heads in (4, 2, 2)]
    if function is everything:
        shapes += [(4, length, length), (4,)]
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def train(function, tensors):
    out = function(*tensors)
    return [out.detach(), *torch.autograd.grad(out, tensors, out.detach().cos())]


def assert_same(results, expected):
    """On a GPU, atomic additions may round a gradient differently from run to run."""
    assert_close(results, expected, **({"atol": 4e-3, "rtol": 2e-3} if expected[0].is_cuda else {}))


def assert_trains_alike(function, reference, tensors):
    torch.manual_seed(1)
    expected = train(reference, tensors)
    torch.manual_seed(1)
    assert_same(train(function, tensors), expected)


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def test_the_operators_take_the_fields_of_the_records():
    forward, backward = operators._FORWARD, operators._BACKWARD
    assert tuple(x.name for x in forward._schema.arguments[:-2]) == Attention._fields
    assert tuple(x.name for x in backward._schema.arguments[:-2]) == Attention._fields + Backward._fields


class Calls(TorchDispatchMode):
    """The calls to fuselane's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fuselane":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("function", "device"),
    [(everything, "cpu"), (paged, "cpu"), pytest.param(dense, "cuda", marks=pytest.mark.gpu)],
)
def test_opcheck(function, device):
    with Calls() as mode:
        train(function, inputs(device=device, function=function))
    (forward, arguments), (backward, backward_arguments) = mode.calls

    def leaves(arguments, differentiable):
        return tuple(
            x.detach().requires_grad_(differentiable and x.requires_grad) if torch.is_tensor(x) else x
            for x in arguments
        )

    tolerance = {"atol": 4e-3, "rtol": 2e-3} if device == "cuda" else {}
    torch.library.opcheck(forward, leaves(arguments, True), **tolerance)
    torch.library.opcheck(backward, leaves(backward_arguments, False), **tolerance)


@pytest.mark.parametrize("function", [dense, ragged, paged, sdpa, everything])
def test_one_compiled_graph_trains_at_every_length(function):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_trains_alike(compiled, function, inputs(20, function=function))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(compiled, function, inputs(33, function=function))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [dense, ragged])
def test_inductor(function):
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for length in 200, 333:
        assert_trains_alike(compiled, function, inputs(length, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 150], ids=["decode", "prefill"])
def test_inductor_captures_graphs(queries):
    compiled = torch.compile(dense, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # a warm-up, a capture and replays
        q, k, v = (
            torch.randn(2, n, heads, 64, device="cuda").half() for n, heads in [(queries, 4), (900, 2), (900, 2)]
        )
        assert torch.equal(compiled(q, k, v), dense(q, k, v))


def test_importing_is_light_and_may_happen_while_compiling():
    script = """if True:
        import sys, torch, fuselane
        q = torch.randn(1, 5, 2, 8)
        if sys.argv[1] == "eager":
            fuselane.attention(q.requires_grad_(), q, q).sum().backward()
            fuselane.scaled_dot_product_attention(q, q, q)
            assert not {"triton", "transformers", "torch._dynamo"} & set(sys.modules)
        else:
            out = torch.compile(lambda q: fuselane.attention(q, q, q), backend="eager", fullgraph=True)(q)
            assert torch.equal(out, fuselane.attention(q, q, q))
    """
    for how in "eager", "compiled":
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        result = subprocess.run([sys.executable, "-c", script, how], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


@pytest.mark.parametrize("function", [dense, sdpa])
def test_a_program_exported_for_inference_trains_at_another_length(function):
    examples, length = tuple(x.detach() for x in inputs()), {1: torch.export.Dim("length", min=2, max=4096)}
    program = torch.export.export(Module(function), examples, dynamic_shapes=[length] * 3)
    assert "fuselane.attention" in str(program.graph)
    assert_trains_alike(program.module(), function, inputs(33))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracing_real_tensors_records_the_operator(pre_dispatch):
    graph = make_fx(dense, pre_dispatch=pre_dispatch)(*inputs())
    assert "fuselane.attention" in graph.code
    assert_trains_alike(graph, dense, inputs())


@pytest.mark.parametrize("function", [dense, ragged, paged, sdpa, dropped])
def test_tensors_without_data(function):
    real = inputs()
    expected = [(x.shape, x.dtype) for x in train(function, real)]
    meta = [x.detach().to("meta").requires_grad_() for x in real]
    assert [(x.shape, x.dtype) for x in train(function, meta)] == expected
    with FakeTensorMode():
        assert [(x.shape, x.dtype) for x in train(function, inputs())] == expected


def test_a_subclass_sees_the_operator():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    q, k, v = inputs()
    assert torch.equal(dense(q, k.as_subclass(Watched), v), dense(q, k, v))
    assert torch.ops.fuselane.attention.default in seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_weights(device, reentrant):
    tensors = inputs(200, device)
    torch.manual_seed(1)
    expected = train(dropped, tensors)
    torch.manual_seed(1)
    out = checkpoint(dropped, *tensors, use_reentrant=reentrant)
    out.backward(out.detach().cos())
    assert_same([out.detach(), *(x.grad for x in tensors)], expected)
    assert not torch.equal(dropped(*tensors), out)


def test_checkpointing_while_compiled():
    function = torch.compile(lambda *x: checkpoint(dense, *x, use_reentrant=False), backend="aot_eager", fullgraph=True)
    assert_trains_alike(function, dense, inputs())


def test_gradients_of_each_sample_by_torch_func():
    q, k, v = inputs()
    one = torch.func.grad(lambda q, k, v: dense(q[None], k[None], v[None]).square().sum(), argnums=(0, 1, 2))
    expected = torch.autograd.grad(dense(q, k, v).square().sum(), (q, k, v))
    q, k, v = q.detach(), k.detach(), v.detach()
    assert_close(torch.func.vmap(one)(q, k, v), expected)
    assert_close(torch.compile(torch.func.vmap(one), backend="aot_eager", fullgraph=True)(q, k, v), expected)


def test_backward_through_vmap():
    assert_trains_alike(torch.func.vmap(lambda q, k, v: dense(q[None], k[None], v[None])[0]), dense, inputs())


def test_other_derivatives_are_refused():
    q, k, v = inputs()
    (d_q,) = torch.autograd.grad(dense(q, k, v).sum(), q, create_graph=True)
    assert_close(d_q, torch.autograd.grad(dense(q, k, v).sum(), q)[0])
    with pytest.raises(UnsupportedError, match="no second derivative"):
        d_q.sum().backward()
    with pytest.raises(UnsupportedError, match="no second derivative"):
        torch.func.grad(lambda q: torch.func.grad(lambda q: dense(q, k, v).sum())(q).sum())(q)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(UnsupportedError, match="no forward-mode"):
        dense(q, forward_ad.make_dual(k, v), v)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_the_inputs(device, compiled):
    function = torch.compile(dense, backend="aot_eager", fullgraph=True) if compiled else dense
    q, k, v = inputs(200, device)
    wide = [q.detach().float().requires_grad_(), k.detach().float().requires_grad_(), v]
    assert_trains_alike(torch.autocast(device, torch.float16)(function), lambda *x: dense(*(y.half() for y in x)), wide)


def test_autocast_leaves_float64_and_caches_alone():
    q, k, v = (x.detach() for x in inputs())
    expected = paged(q.half(), k.half(), v.half())
    with torch.autocast("cpu", torch.bfloat16):
        assert dense(q.double(), k.double(), v.double()).dtype is torch.float64
        assert_close(paged(q, k.half(), v.half()), expected, atol=0, rtol=0)


def captured(function):
    """A CUDA graph of a function that has run before, and the tensors that each replay fills."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


@pytest.mark.gpu
@pytest.mark.parametrize("function", [dense, ragged])
def test_a_cuda_graph_trains_on_new_values(function):
    tensors = inputs(200, "cuda")
    graph, results = captured(partial(train, function, tensors))
    for x in tensors:
        x.detach().normal_()
    graph.replay()
    assert_same(results, train(function, tensors))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_drops_other_weights():
    tensors = inputs(200, "cuda")
    graph, results = captured(partial(train, dropped, tensors))
    graph.replay()
    first = results[0].clone()
    torch.manual_seed(1)
    graph.replay()
    assert not torch.equal(results[0], first)
    torch.manual_seed(1)
    assert_same(results, train(dropped, tensors))


@contextmanager
def no_synchronizing():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_the_host_never_waits():
    """The second length has no launches to replay. The third is empty."""
    for length in 200, 333, 0:
        tensors = inputs(length, "cuda")
        with no_synchronizing():
            results = [x for function in (dense, ragged, dropped) for x in train(function, tensors)]
            if length:
                results.append(paged(*(x.detach() for x in tensors)))
        assert all(x.isfinite().all() for x in results)


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    """On any other stream they would overtake the sleep, and read the zeros."""
    tensors = inputs(200, "cuda")
    expected, late = train(dense, tensors), [torch.zeros_like(x, requires_grad=True) for x in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for target, source in zip(late, tensors, strict=True):
            target.detach().copy_(source.detach())
        results = train(dense, late)
    torch.cuda.synchronize()
    assert_same(results, expected)
