"""Which backend gets each pass, and what it is given. The kernels' stand-ins compute with the torch backend."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import fuselane
from fuselane.errors import UnsupportedError
from fuselane.ops import backends, torch_attention


@pytest.fixture
def calls(monkeypatch):
    """Every call to a kernel. This "hopper" takes no bias, and no deterministic backward pass."""
    calls = []

    def kernels(name, picky):
        def noting(function):
            def call(problem, given=None):
                calls.append(SimpleNamespace(backend=name, problem=problem, given=given))
                return function(problem) if given is None else function(problem, given)

            return call

        return SimpleNamespace(
            forward=noting(torch_attention.forward),
            backward=noting(torch_attention.backward),
            refusals=lambda problem: ["it takes no bias"] * (picky and problem.bias is not None),
            backward_refusals=lambda problem: ["its sums vary"] * (picky and problem.deterministic),
        )

    monkeypatch.setattr(backends, "load", lambda name, part: kernels(name, name == "hopper"))
    monkeypatch.setattr(backends, "usable", lambda device: backends.NAMES)
    monkeypatch.setattr(backends, "refusals", lambda *arguments: ())
    return calls


@pytest.fixture
def qkv():
    return [torch.randn(2, 6, heads, 8, requires_grad=True) for heads in (4, 2, 2)]


def test_each_pass_has_its_own_backend(calls, qkv):
    fuselane.attention(*qkv, deterministic=True).sum().backward()
    assert [call.backend for call in calls] == ["hopper", "portable"]
    assert str(fuselane.explain(*qkv, deterministic=True)).splitlines() == [
        "backend: hopper",
        "  not portable: hopper comes first",
        "  not torch: hopper comes first",
        "backward: portable",
        "  not hopper: its sums vary",
        "  not torch: portable comes first",
    ]
    with torch.no_grad():
        assert "backward" not in str(fuselane.explain(*qkv))


def test_a_forced_backend_refuses_gradients_before_anything_runs(calls, qkv):
    options = {"deterministic": True, "backend": "hopper"}
    assert fuselane.explain(*qkv, **options).backend is None
    with pytest.raises(UnsupportedError, match="'hopper' cannot run this call: for gradients, its sums vary"):
        fuselane.attention(*qkv, **options)
    with torch.device("cpu"), pytest.raises(UnsupportedError, match="its sums vary"):  # by way of the operator
        fuselane.attention(*qkv, **options)
    assert not calls
    with torch.no_grad():
        fuselane.attention(*qkv, **options)
    assert [call.backend for call in calls] == ["hopper"]


def test_torchs_deterministic_mode_reaches_the_backward_pass(calls, qkv):
    torch._C._set_deterministic_algorithms(True)  # the public switch also imports the compiler, which is slow
    try:
        fuselane.attention(*qkv).sum().backward()
        assert fuselane.explain(*qkv).backward == "portable"
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert [(call.backend, call.problem.deterministic) for call in calls] == [("hopper", False), ("portable", True)]


def test_nothing_unused_is_computed(calls, qkv):
    out, _ = fuselane.attention(*qkv, bias=torch.randn(6), return_lse=True)
    out.sum().backward()
    assert calls[1].given.d_lse is None
    assert not calls[1].given.bias_gradient
    with torch.no_grad():
        fuselane.attention(*qkv)
    assert not calls[2].problem.return_lse


def test_masks_and_biases_arrive_as_views(calls, qkv):
    mask, bias = torch.rand(2, 1, 1, 6) > 0.3, torch.randn(6, 6)
    fuselane.attention(*qkv, mask=mask.expand(2, 4, 6, 6), bias=bias).sum().backward()
    assert len(calls) == 2
    for problem in (call.problem for call in calls):
        assert (problem.mask.shape, problem.mask.data_ptr()) == ((2, 1, 1, 6), mask.data_ptr())
        assert (problem.bias.shape, problem.bias.data_ptr()) == ((1, 1, 6, 6), bias.data_ptr())


def test_an_expanded_bias_gets_a_gradient_for_each_element(qkv):
    expanded = torch.randn(6).expand(4, 6, 6).requires_grad_()
    whole = expanded.detach().contiguous().requires_grad_()
    for bias in expanded, whole:
        fuselane.attention(*qkv, bias=bias).square().sum().backward()
    assert_close(expanded.grad, whole.grad)


def test_empty_problems_reach_no_kernel(calls, qkv):
    (q, k, v), sinks = qkv, torch.tensor([0.5, -1, -torch.inf, 2], requires_grad=True)
    out, lse = fuselane.attention(q, k[:, :0], v[:, :0, :, :3], sinks=sinks, return_lse=True)
    torch.autograd.backward([out, lse], [torch.ones_like(out), torch.ones_like(lse)])
    assert not calls
    assert torch.equal(out, torch.zeros(2, 6, 4, 3))
    assert torch.equal(lse, sinks[:, None].expand(2, 4, 6))
    assert not any(x.grad.any() for x in qkv)
    assert sinks.grad.tolist() == [12, 12, 0, 12]


@pytest.mark.filterwarnings("error")
def test_a_gpu_that_runs_no_kernel_gets_one_warning(monkeypatch):
    monkeypatch.setattr(backends, "refusals", lambda name, device: () if name == "torch" else ("no C compiler",))
    device = torch.device("cuda", 99)
    with pytest.warns(RuntimeWarning, match="slow PyTorch path on cuda:99: no C compiler"):
        assert backends.usable(device) == ("torch",)
    assert backends.usable(device) == ("torch",)


def test_slices_from_vmap_arrive_contiguous(calls, qkv):
    torch.func.vmap(lambda sinks: fuselane.attention(*qkv, sinks=sinks), in_dims=1)(torch.randn(4, 3))
    assert [call.problem.sinks.is_contiguous() for call in calls] == [True] * 3
