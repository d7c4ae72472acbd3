import inspect
import itertools

import pytest
import torch

from fuselane import flash_attn as fa
from fuselane.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from fuselane.flash_attn import bert_padding
from tests.flash_attn_api.exact import assert_lse, assert_near, attend
from tests.reference import paginate

OPTIONS = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
OLD_OPTIONS = "dropout_p softmax_scale causal return_attn_probs deterministic"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
ORDERS = {
    "func": f"q k v {OPTIONS}",
    "qkvpacked_func": f"qkv {OPTIONS}",
    "kvpacked_func": f"q kv {OPTIONS}",
    "varlen_func": f"q k v {LENGTHS} {OPTIONS} block_table",
    "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "varlen_kvpacked_func": f"q kv {LENGTHS} {OPTIONS}",
    "unpadded_func": f"q k v {LENGTHS} {OLD_OPTIONS}",
    "unpadded_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OLD_OPTIONS}",
    "unpadded_kvpacked_func": f"q kv {LENGTHS} {OLD_OPTIONS}",
    "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad "
    "block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
    "return_softmax_lse",
}


@pytest.mark.parametrize("name", ORDERS)
def test_arguments_come_in_flash_attns_order(name):
    parameters = inspect.signature(getattr(fa.flash_attn_interface, f"flash_attn_{name}")).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == ORDERS[name].split()


def call(name, qkv, *options):
    """Any of the functions on qkv [batch, length, 3, heads, dim]."""
    batch, length = qkv.shape[:2]
    lengths = ()
    if "varlen" in name or "unpadded" in name:
        qkv, cu = qkv.flatten(0, 1), torch.arange(batch + 1, dtype=torch.int32) * length
        lengths = (cu, length) if "qkvpacked" in name else (cu, cu, length, length)
    q, kv = qkv[..., 0, :, :], qkv[..., 1:, :, :]
    tensors = (qkv,) if "qkvpacked" in name else (q, kv) if "kvpacked" in name else qkv.unbind(-3)
    return getattr(fa, f"flash_attn_{name}")(*tensors, *lengths, *options)


@pytest.mark.parametrize("name", list(ORDERS)[:-1])
@pytest.mark.parametrize("causal", [False, True])
def test_every_function_applies_every_option(name, causal):
    qkv, slopes = torch.randn(2, 9, 3, 2, 8, requires_grad=True), torch.rand(2, 2)
    if "unpadded" in name:
        out, lse, mask = call(name, qkv, 0.0, 0.5, causal, True, True)
        exact, exact_lse = attend(*qkv.unbind(2), causal, softmax_scale=0.5)
    else:
        out, lse, mask = call(name, qkv, 0.0, 0.5, causal, (3, 2), 1.5, slopes, True, True)
        exact, exact_lse = attend(*qkv.unbind(2), causal, (3, 2), 1.5, slopes, 0.5)
    if out.ndim == 3:
        exact, exact_lse = exact.flatten(0, 1), exact_lse.transpose(0, 1).flatten(1)
    assert_near(out, exact)
    assert_lse(lse, exact_lse)
    assert mask.numel() == 0
    d_out = torch.randn_like(out)
    assert_near(*(torch.autograd.grad(y, qkv, d_out.to(y))[0] for y in (out, exact)))
    assert call(name, qkv, 1.0).count_nonzero() == 0


def test_rows_without_keys_are_zero_with_an_infinite_lse_and_finite_gradients(randn):
    q, k, v = (randn(2, n, heads, 64).requires_grad_() for n, heads in [(40, 4), (25, 2), (25, 2)])
    out, lse, _ = fa.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    exact, exact_lse = attend(q, k, v, causal=True)
    assert (lse[:, :, :15] == torch.inf).all()
    assert out[:, :15].count_nonzero() == 0
    assert_near(out, exact)
    assert_lse(lse, exact_lse)
    d_out = randn(*out.shape)
    for pair in zip(*(torch.autograd.grad(y, (q, k, v), d_out.to(y)) for y in (out, exact)), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("page_size", [None, 16])
def test_ragged_sequences_equal_each_alone(randn, ints, page_size):
    q_lens, k_lens = [5, 0, 30, 7], [41, 3, 30, 0]
    qs, ks, vs = ([randn(n, h, 64) for n in lens] for lens, h in [(q_lens, 4), (k_lens, 2), (k_lens, 2)])
    cu_q, cu_k = (ints([0, *itertools.accumulate(lens)]) for lens in (q_lens, k_lens))
    k, v, table = paginate(ks, vs, page_size)[:3] if page_size else (torch.cat(ks), torch.cat(vs), None)
    # The maximum lengths are a tensor and too short, and neither matters.
    out, lse, _ = fa.flash_attn_varlen_func(
        torch.cat(qs), k, v, cu_q, cu_k, cu_q[1], 2, block_table=table, return_attn_probs=True
    )
    exact = [attend(*sequence) for sequence in zip(qs, ks, vs, strict=True)]
    assert_near(out, torch.cat([each[0] for each in exact]))
    assert_lse(lse, torch.cat([each[1] for each in exact], 1))


@pytest.mark.parametrize("window", [(2, 1), (-1, 1), (2, -1), (0, 0), (-1, -1)])
@pytest.mark.parametrize("form", [list, torch.tensor, lambda pair: torch.tensor(pair).unbind()])
def test_windows_come_in_any_form(window, form):
    q, k, v = torch.randn(3, 1, 7, 2, 8)
    assert_near(fa.flash_attn_func(q, k, v, window_size=form(window)), attend(q, k, v, window_size=window)[0])


def test_dropout_goes_with_softcap_and_follows_the_seed():
    q, k = torch.randn(2, 1, 64, 2, 64)
    v = torch.eye(64)[None, :, None].expand_as(k)  # so that the output is the weights
    outs = []
    for _ in range(2):
        torch.manual_seed(1)
        outs.append(fa.flash_attn_func(q, k, v, 0.25, softcap=2.0))
    assert torch.equal(*outs)
    kept = outs[0] != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.02)
    assert_near(outs[0], attend(q, k, v, softcap=2.0)[0] * kept / 0.75)


def test_a_sink_takes_its_share():
    zero, one, cu = torch.zeros(1, 1, 1, 8), torch.ones(1, 1, 1, 8), torch.tensor([0, 1])
    sinks = torch.zeros(1)
    assert_near(fa.flash_attn_func(zero, zero, one, s_aux=sinks), one / 2)
    assert_near(fa.flash_attn_with_kvcache(zero, zero, one, s_aux=sinks), one / 2)
    assert_near(fa.flash_attn_varlen_func(zero[0], zero[0], one[0], cu, cu, 1, 1, s_aux=sinks), one[0] / 2)


def test_what_cannot_be_done_is_refused_by_name():
    x, cu = torch.zeros(1, 4, 2, 8), torch.tensor([0, 2])
    with pytest.raises(UnsupportedError, match=r"return_attn_probs.*dropout_p"):
        fa.flash_attn_func(x, x, x, 0.1, return_attn_probs=True)
    with pytest.raises(UnsupportedError, match="flash_attn_varlen_func"):
        fa.flash_attn_unpadded_func(x[0, :2], x[0], x[0], cu, cu * 2, 2, 4, 0.0, causal=True)
    with pytest.raises(ArgumentError, match=r"qkv has shape \[1, 1, 4, 2, 8\]"):
        fa.flash_attn_qkvpacked_func(x[None])
    for window in 3, (1, 2, 3), (1.5, 0), torch.ones(2, 2):
        with pytest.raises(ArgumentTypeError, match="window_size"):
            fa.flash_attn_func(x, x, x, window_size=window)


def test_calls_compile_whole():
    def step(qkv, k_cache, v_cache, lengths):
        q, k, v = qkv.unbind(2)
        cached = fa.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, causal=True)
        return fa.flash_attn_qkvpacked_func(qkv, causal=True, window_size=(7, -1)), cached

    qkv, caches = torch.randn(2, 5, 3, 2, 8), [torch.zeros(2, 8, 2, 8) for _ in "kv"]
    for out in torch.compile(step, fullgraph=True, backend="aot_eager")(qkv, *caches, torch.tensor([0, 0])):
        assert_near(out, attend(*qkv.unbind(2), causal=True)[0])
    assert torch.equal(caches[1][:, :5], qkv[:, :, 2])


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_padding_comes_off_and_goes_back(randn, ints, dtype):
    x, mask = randn(3, 4, 2).requires_grad_(), ints([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]]).to(dtype)
    tokens, indices, cu, longest, used = bert_padding.unpad_input(x, mask)
    assert torch.equal(tokens, x[mask.bool()])
    assert (indices.tolist(), cu.tolist(), longest, used.tolist()) == ([1, 2, 8, 10, 11], [0, 2, 2, 5], 3, [2, 0, 3])
    assert cu.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded, x, x.detach())[0], padded)

    unused = ints([[0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]]).to(dtype)
    _, indices, cu, _, used = bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), cu.tolist(), used.tolist()) == ([1, 2, 3, 4, 8, 10, 11], [0, 3, 4, 7], [2, 0, 3])
    with pytest.raises(ArgumentError, match="attention_mask"):
        bert_padding.unpad_input(x, mask[:, :3])


def test_rows_of_several_sequences_are_unpadded():
    x, lengths = torch.arange(10)[:, None].view(2, 5, 1), torch.tensor([[1, 3, 0, 0, 0], [2, 0, 0, 0, 0]])
    tokens, indices, cu, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert tokens[:, 0].tolist() == indices.tolist() == [0, 1, 2, 3, 5, 6]
    assert (cu.tolist(), longest) == ([0, 1, 4, 6], 3)
