"""A repeated call may skip its checks, but never anything that changes its result."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import fuselane
from fuselane.ops import replays
from fuselane.ops.shortcuts import with_shortcuts
from tests.reference import assert_attention

toolchain = pytest.importorskip("fuselane.kernels.toolchain")


class Pair(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor


class Subtraction:
    """Stands in for a compiled kernel, which knows its tensors only by address."""

    metadata = SimpleNamespace(target=SimpleNamespace(backend="hip"))

    def __init__(self, *tensors):
        self.layouts = [(x.shape, x.stride()) for x in tensors]

    def __getitem__(self, grid):
        return self.run

    def run(self, *tensors, stream=0):
        a, b, out = (x.detach().as_strided(*layout) for x, layout in zip(tensors, self.layouts, strict=True))
        out.copy_(a - b)


def subtract(a, b):
    def launch(pair):
        out = torch.empty(pair.a.shape)
        kernel = Subtraction(*pair, out)
        kernel.run(*pair, out)
        toolchain._noted.get().append((kernel, 1, (*pair, out)))
        return (out,)

    key, tensors = replays.identify("subtract", (a, b))
    replay = replays.known.get(key)
    return (replays.play(replay, tensors) if replay else replays.record(key, launch, Pair(a, b)))[0]


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(replays, "serve", lambda x: True)
    monkeypatch.setattr(replays, "known", {})


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("body", "runs"),
    [
        (lambda minus, a, b: minus(b.T, a.T).T[None], 1),
        (lambda minus, a, b: with_shortcuts(minus)(a[:2], b[:2]), 1),
        (lambda minus, a, b: minus(-a, b), 3),
        (lambda minus, a, b: minus(a[1:], b[1:]), 3),
        (lambda minus, a, b: minus(a, b)[:1], 3),
        (lambda minus, a, b: minus(a, b) * 2, 3),
        (lambda minus, a, b: minus(minus(a, b), b), 3),
    ],
    ids=["views", "nested", "copy in", "offset", "part of the result", "copy out", "two replays"],
)
def test_only_views_around_one_replay_are_skipped(body, runs):
    calls = []
    function = with_shortcuts(lambda a, b: calls.append(1) or body(subtract, a, b))
    for _ in range(3):
        a, b = torch.randn(2, 3, 4)
        assert torch.equal(function(a, b), body(lambda a, b: a - b, a, b))
    assert len(calls) == runs


@pytest.mark.usefixtures("on_cpu")
def test_aliases_options_and_gradients_tell_calls_apart():
    calls = []
    function = with_shortcuts(lambda a, b, swap=False: calls.append(1) or (subtract(b, a) if swap else subtract(a, b)))
    a, b = torch.randn(2, 3, 4)
    for _ in range(2):
        assert not function(a, a).any()
        assert torch.equal(function(a, b), a - b)
        assert torch.equal(function(a, b, swap=True), b - a)
        assert torch.equal(function(a, b, swap=[1]), b - a)  # no key holds a list
        function(a, b.clone().requires_grad_())
    assert len(calls) == 3 + 2 * 2


@pytest.mark.gpu
def test_repeated_attention_follows_its_surroundings():
    for _ in range(3):
        q, k, v = (torch.randn(2, 150, heads, 64, device="cuda").half() for heads in (4, 2, 2))
        out, lse = fuselane.attention(q, k, v, causal=True, return_lse=True)
        assert_attention(out, q, k, v, lse, causal=True)
        assert_attention(fuselane.attention(q, k, v, scale=-0.1), q, k, v, scale=-0.1)
        assert not torch.equal(*(fuselane.attention(q, k, v, dropout=0.3) for _ in range(2)))
        assert fuselane.attention(q, k, v).dtype == torch.float16
        with torch.autocast("cuda", torch.bfloat16):
            assert fuselane.attention(q, k, v).dtype == torch.bfloat16
        with torch.no_grad():
            assert not fuselane.attention(q, k, v.requires_grad_()).requires_grad
        assert fuselane.attention(q, k, v).requires_grad


@pytest.mark.gpu
def test_repeated_sdpa():
    for _ in range(3):
        q, k, v = (torch.randn(2, heads, n, 64, device="cuda").half() for heads, n in [(4, 70), (2, 150), (2, 150)])
        out = fuselane.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True, enable_gqa=True)
        torch.testing.assert_close(out.double(), exact, atol=2e-3, rtol=2e-3)
