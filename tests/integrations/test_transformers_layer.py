"""The two functions that transformers calls, on their own."""

import math
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AttentionInterface, AttentionMaskInterface
from transformers import masking_utils as masks

from fuselane import register_transformers
from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.integrations import transformers as integration
from fuselane.integrations.transformers import attend
from fuselane.integrations.transformers_masks import make_mask

CAUSAL, ENCODER = SimpleNamespace(is_causal=True), SimpleNamespace(is_causal=False)
LEFT = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]], dtype=torch.bool)
PATTERNS = [
    masks.causal_mask_function,
    masks.bidirectional_mask_function,
    masks.sliding_window_causal_mask_function(1),
    masks.sliding_window_causal_mask_function(3),
    masks.sliding_window_bidirectional_mask_function(2),
    masks.sliding_window_overlay(2),
    masks.and_masks(masks.sliding_window_bidirectional_overlay(2), masks.causal_mask_function),
    masks.chunked_causal_mask_function(3, torch.tensor([0, 1])),
    masks.or_masks(masks.causal_mask_function, lambda batch, head, query, key: key < 3),
    masks.and_masks(masks.causal_mask_function, lambda batch, head, query, key: key != 1),
]


def column(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, -1, 1)


def averages(length, module=CAUSAL, mask=None, **keywords):
    """Each query's mean over the numbers of the keys that it sees."""
    zeros = column(*[0] * length)
    return attend(module, zeros, zeros, column(*range(length)), mask, **keywords)[0].flatten().tolist()


def plain_attention(q, k, v, visible, bias=0):
    scores = q @ k.repeat_interleave(2, 1).mT / math.sqrt(q.shape[3]) + bias
    return (scores.masked_fill(~visible, -math.inf).softmax(3) @ v.repeat_interleave(2, 1)).transpose(1, 2)


def inputs(queries, keys):
    return [torch.randn(2, heads, length, 8).double() for heads, length in ((4, queries), (2, keys), (2, keys))]


def test_both_functions_are_registered():
    register_transformers()
    assert (AttentionInterface()["fuselane"], AttentionMaskInterface()["fuselane"]) == (attend, make_mask)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    pattern=st.sampled_from(PATTERNS),
    queries=st.integers(1, 6),
    past=st.integers(0, 5),
    evicted=st.integers(0, 2),
    unused=st.sampled_from([0, 0, 0, 2, -1]),
    rows=st.none()
    | st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(0, 30)), min_size=2, max_size=2),
    biased=st.booleans(),
    gradients=st.booleans(),
)
def test_any_mask_means_what_it_does_to_transformers(pattern, queries, past, evicted, unused, rows, biased, gradients):
    keys, seen = max(past + queries + unused, 1), evicted + past + queries
    sizes = {"batch_size": 2, "q_length": queries, "kv_length": keys, "q_offset": evicted + past, "kv_offset": evicted}
    real, steps = torch.ones(2, seen, dtype=torch.bool), torch.arange(seen)
    if rows:
        real = torch.stack([(steps >= left) & (steps < seen - right) & (steps != hole) for left, right, hole in rows])
    arguments = {**sizes, "mask_function": pattern, "attention_mask": real if rows else None}
    visible = masks.sdpa_mask(**arguments, allow_is_causal_skip=False)
    (q, k, v), bias = inputs(queries, keys), torch.randn(1, 4, queries, keys).double()
    with torch.set_grad_enabled(gradients):
        out, _ = attend(None, q, k, v, make_mask(**arguments), position_bias=bias if biased else None)
    wanted = real[:, -queries:] | (pattern is masks.bidirectional_mask_function)
    assert_close(out[wanted], plain_attention(q, k, v, visible, bias if biased else 0).nan_to_num()[wanted])
    assert torch.equal(make_mask(**arguments), masks.eager_mask(**arguments))


@pytest.mark.parametrize("ids", [[0, 0, 1, 1, 1], [0, 1, 1, 0, 0], [2, 2, 2, 2, 2]])
@pytest.mark.parametrize("pattern", PATTERNS[:5])
def test_sequence_ids(pattern, ids):
    function = masks.and_masks(pattern, masks.packed_sequence_mask_function(torch.tensor([ids, [0, 1, 1, 1, 2]])))
    arguments = {
        "batch_size": 2,
        "q_length": 5,
        "kv_length": 5,
        "mask_function": function,
        "allow_is_causal_skip": False,
    }
    (q, k, v), bias, visible = inputs(5, 5), torch.randn(5, 5).double(), masks.sdpa_mask(**arguments)
    assert_close(attend(None, q, k, v, make_mask(**arguments))[0], plain_attention(q, k, v, visible))
    assert_close(
        attend(None, q, k, v, make_mask(**arguments), position_bias=bias)[0], plain_attention(q, k, v, visible, bias)
    )


@pytest.fixture
def ragged_calls(monkeypatch):
    """The arguments of each call to `attention_varlen`."""
    calls, real = [], integration.attention_varlen
    monkeypatch.setattr(
        integration, "attention_varlen", lambda *args, **options: calls.append(args) or real(*args, **options)
    )
    return calls


@pytest.mark.parametrize("cached", [False, True])
def test_padding_is_skipped_with_no_copy_and_no_mask(cached, ragged_calls, monkeypatch):
    monkeypatch.setattr(masks, "sdpa_mask", lambda **arguments: pytest.fail("the mask was built"))
    q, k, v = (torch.randn(2, 5, 2, 8).transpose(1, 2) for _ in range(3))
    if cached:
        k, v = k.contiguous(), v.contiguous()
    with torch.no_grad():
        out, _ = attend(CAUSAL, q, k, v, make_mask(2, 5, 5, attention_mask=LEFT).detach().to("cpu", copy=True))
    [(*tensors, q_offsets, k_offsets)] = ragged_calls
    assert [x.data_ptr() for x in tensors] == [x.data_ptr() for x in (q, k, v)]
    assert (q_offsets.diff() * k_offsets.diff()).sum() == 3 * 3 + 5 * 5
    assert not out[~LEFT].any()


def test_the_packing_that_transformers_finds_is_recognized(ragged_calls):
    register_transformers()
    config = SimpleNamespace(_attn_implementation="fuselane", sliding_window=2)
    mask = masks.create_sliding_window_causal_mask(
        config, torch.zeros(1, 5, 1), None, None, torch.tensor([[0, 1, 2, 0, 1]])
    )
    assert averages(5, mask=mask) == [0, 0.5, 1.5, 3, 3.5]
    assert ragged_calls[0][3].tolist() == [0, 3, 5]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_may_slice_and_edit_the_mask(mode):
    with mode():
        assert averages(3, mask=make_mask(1, 4, 4)[:, :, :3, :3]) == [0, 0.5, 1]
        mask = make_mask(1, 3, 3)
        mask[:, :, 0, :] = 0
        assert averages(3, mask=mask) == [1, 0.5, 1]
        mask = make_mask(1, 3, 3)
        mask.clamp_(min=0)
        assert averages(3, mask=mask) == [1, 1, 1]


def test_a_mask_outlives_the_static_caches_offset():
    offset = torch.tensor(0)
    mask = make_mask(1, 2, 4, q_offset=offset)
    offset += 2
    assert torch.equal(mask, masks.eager_mask(1, 2, 4))


def test_a_window_counts_the_query_itself():
    assert averages(4, sliding_window=2) == [0, 0.5, 1.5, 2.5]
    assert averages(4, ENCODER, sliding_window=2) == pytest.approx([0.5, 1, 2, 2.5])
    assert averages(4, mask=make_mask(1, 4, 4, mask_function=masks.sliding_window_causal_mask_function(2)))[3] == 2.5


def test_sinks_and_softcap_are_applied():
    assert attend(CAUSAL, column(0), column(0), column(1), None, s_aux=torch.zeros(1))[0].item() == pytest.approx(0.5)
    out, _ = attend(ENCODER, column(1), column(100, 0), column(1, 0), None, scaling=1.0, softcap=1.0)
    assert out.item() == pytest.approx(math.e / (math.e + 1))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"position_ids": torch.tensor([[5, 6, 7]])}, [0, 0.5, 1]),
        ({"position_ids": torch.tensor([0, 1, 0, 1]).expand(3, 1, 4)}, [0, 0.5, 1, 1.5]),
        ({"position_ids": torch.arange(4)}, [0, 0.5, 1, 1.5]),
        ({"position_ids": torch.tensor([[0, 1, 2, 0, 1]])}, [0, 0.5, 1, 3, 3.5]),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 5]), "cu_seq_lens_k": torch.tensor([0, 3, 5])}, [0, 0.5, 1, 3, 3.5]),
    ],
)
def test_packing_is_not_guessed(keywords, expected, masked):
    length = len(expected)
    assert averages(length, mask=make_mask(1, length, length) if masked else None, **keywords) == pytest.approx(
        expected
    )


def test_offsets_divide_an_additive_mask():
    mask, offsets = masks.eager_mask(1, 5, 5), torch.tensor([0, 3, 5], dtype=torch.int32)
    assert averages(5, mask=mask, cu_seq_lens_q=offsets) == pytest.approx([0, 0.5, 1, 3, 3.5])


def test_one_row_of_queries_serves_a_batch():
    q, k, v = inputs(3, 5)
    assert_close(attend(ENCODER, q[:1], k, v)[0], plain_attention(q[:1], k, v, torch.tensor(True)))


def test_keywords_that_would_change_the_result_are_refused(monkeypatch):
    home = ModuleType("a_model")
    home.eager_attention_forward = lambda module, query, key, value, attention_mask, gate=None, **keywords: None
    monkeypatch.setitem(sys.modules, "a_model", home)
    module = type("Gated", (), {"__module__": "a_model"})()
    for name in ("gate", "indices"):
        with pytest.raises(UnsupportedError, match=f"Gated was given {name}"):
            averages(2, module, **{name: torch.ones(1)})
    assert averages(2, module, gate=None, output_attentions=False, num_items_in_batch=torch.tensor(2)) == [0.5, 0.5]


def test_ambiguous_arguments_are_refused():
    with pytest.raises(ArgumentError, match=r"attention_mask.*\[1, 2\]"):
        averages(2, mask=torch.ones(1, 2, dtype=torch.bool))
    with pytest.raises(ArgumentError, match="cu_seq_lens_q"):
        averages(2, cu_seq_lens_k=torch.tensor([0, 2]))
