"""The drop-in for torch's attention, against torch's math backend in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import fuselane
from fuselane.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from fuselane.ops import dispatch


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_as_torch(q, k, v, mask=None, *, reference=None, **options):
    """Outputs and gradients. `reference` replaces arguments that torch's math backend does not take."""
    inputs = [q, k, v, *([mask] if type(mask) is torch.Tensor and mask.requires_grad else [])]
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(q, k, v, **{"attn_mask": mask} | options | (reference or {}))
    out, d_out = fuselane.scaled_dot_product_attention(q, k, v, mask, **options), torch.randn_like(expected)
    assert_close(out, expected, atol=1e-12, rtol=1e-12)
    assert_close(*(torch.autograd.grad(x, inputs, d_out, materialize_grads=True) for x in (out, expected)))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_any_shapes_that_broadcast(data):
    def narrowed(shape):
        return [data.draw(st.sampled_from([size, size, 1])) for size in shape[data.draw(st.integers(0, len(shape))) :]]

    leading = data.draw(st.lists(st.integers(1, 3), max_size=4))
    queries, keys = data.draw(st.integers(1, 6)), data.draw(st.integers(1, 6))
    q, k = randn(*narrowed(leading), queries, 4), randn(*narrowed(leading), keys, 4)
    v, scores = randn(*narrowed(leading), keys, 3), (q @ k.mT).shape
    kind = data.draw(st.sampled_from(["none", "causal", "bool", "float"]))
    mask = randn(*narrowed(scores)) if kind in ("bool", "float") else None
    mask = mask > -0.5 if kind == "bool" else mask
    assert_as_torch(q, k, v, mask, is_causal=kind == "causal", scale=data.draw(st.sampled_from([None, 0.7])))


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (1, 3), (2, 3), (6, 6)])
def test_grouped_heads(batch, k_heads, v_heads):
    q, k, v = randn(*batch, 6, 4, 8), randn(*batch, k_heads, 5, 8), randn(*batch, v_heads, 5, 8)
    assert_as_torch(q, k, v, randn(6, 4, 5), enable_gqa=True)


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (4, 4), (0, 3), (3, 0)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_causal_corners(queries, keys):
    qkv, seen = (randn(2, 3, queries, 8), randn(2, 3, keys, 8), randn(2, 3, keys, 8)), torch.ones(queries, keys).bool()
    assert_as_torch(*qkv, is_causal=True)
    assert_as_torch(*qkv, causal_upper_left(queries, keys), reference={"attn_mask": seen.tril()})
    assert_as_torch(*qkv, causal_lower_right(queries, keys), reference={"attn_mask": seen.tril(keys - queries)})
    bias = randn(3, queries, keys)
    both = {"attn_mask": bias.masked_fill(~seen.tril(), -torch.inf), "is_causal": False}
    assert_as_torch(*qkv, bias, is_causal=True, reference=both)


def test_dropout_keeps_weights_at_the_stated_rate():
    q, v = torch.zeros(4, 2, 64, 8), torch.eye(64)
    weights = fuselane.scaled_dot_product_attention(q, q, v, None, 0.25)
    assert_close(weights.unique(), torch.tensor([0, 1 / 48]))
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.01)


def test_broadcasting_copies_nothing(monkeypatch):
    problems, forward = [], dispatch.forward
    monkeypatch.setattr(dispatch, "forward", lambda problem, *rest: problems.append(problem) or forward(problem, *rest))
    q, k, v, mask = (
        torch.randn(2, 3, 4, 5, 8),
        torch.randn(7, 8),
        torch.randn(2, 3, 1, 7, 8),
        torch.randn(1, 1, 4, 1, 7),
    )
    fuselane.scaled_dot_product_attention(q, k, v, mask, is_causal=True)
    ((*operands, bias),) = [(*problem[:3], problem.bias) for problem in problems]
    assert [x.data_ptr() for x in (*operands, bias)] == [x.data_ptr() for x in (q, k, v, mask)]


@pytest.mark.parametrize(("queries", "keys"), [(11, 19), (19, 11)])
def test_compiled_with_broadcasting_and_unequal_lengths(queries, keys):
    def function(q, k, mask):
        return fuselane.scaled_dot_product_attention(q, k, k, mask, is_causal=True)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    for more, stance in (0, "default"), (2, "fail_on_recompile"):
        inputs = randn(2, 3, 4, queries + more, 8), randn(3, 1, keys + 2 * more, 8), randn(2, 1, 1, 1, 1)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(*inputs), function(*inputs))


Q = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": Q[0, 0, 0]}, ArgumentError, r"query has shape \[8\]"),
        ({"key": Q[:, :2], "value": Q[:, :2]}, ArgumentError, "unless enable_gqa=True"),
        ({"key": Q[:, :3], "value": Q[:, :3], "enable_gqa": True}, ArgumentError, "heads that divide"),
        ({"key": Q.repeat(2, 1, 1, 1)}, ArgumentError, r"\[4, 4, 5, 8\].*must broadcast"),
        ({"query": Q[:, :, :2], "value": Q[:, :, :3], "is_causal": True}, ArgumentError, "value has one of 3"),
        ({"query": Q[:, :, :2], "attn_mask": torch.ones(2, 2), "is_causal": True}, ArgumentError, "attn_mask has"),
        ({"attn_mask": torch.ones(5, 5).int()}, ArgumentTypeError, "attn_mask is torch.int32"),
        ({"attn_mask": causal_lower_right(4, 5)}, ArgumentError, "for 4 queries and 5 keys"),
        ({"attn_mask": causal_lower_right(5, 5), "is_causal": True}, ArgumentError, "one or the other"),
        ({"dropout_p": -0.1}, ArgumentError, "dropout_p is -0.1"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fuselane.scaled_dot_product_attention(**{"query": Q, "key": Q, "value": Q} | change)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_are_refused(layout):
    x = torch.nested.nested_tensor([torch.zeros(3, 2, 8), torch.zeros(5, 2, 8)], layout=layout).transpose(1, 2)
    with pytest.raises(UnsupportedError, match=r"query is a nested tensor.*attention_varlen"):
        fuselane.scaled_dot_product_attention(x, x, x)
