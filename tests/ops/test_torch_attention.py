"""What only the PyTorch backend does: gradients, float64, large heads, and its fused path, which has no log-sum-exp."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fuselane
from tests.reference import assert_attention, attend, offsets, paginate

sides = st.none() | st.integers(0, 40)
lengths = st.integers(0, 40) | st.sampled_from([1, 256, 300])


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    pairs=st.lists(st.tuples(lengths, lengths), min_size=1, max_size=5),
    layout=st.sampled_from(["dense", "ragged", "paged", "decode"]),
    group=st.integers(1, 3),
    page_size=st.sampled_from([1, 5, 16]),
    causal=st.booleans(),
    window=st.none() | st.tuples(sides, sides),
    deterministic=st.booleans(),
)
def test_any_batch(pairs, layout, group, page_size, causal, window, deterministic):
    torch.manual_seed(0)
    pairs = {"dense": pairs[:1] * len(pairs), "decode": [(1, m) for _, m in pairs]}.get(layout, pairs)
    q_lens, k_lens = zip(*pairs, strict=True)
    qs = [torch.randn(n, 2 * group, 8) for n in q_lens]
    ks, vs = ([torch.randn(m, 2, 8) for m in k_lens] for _ in range(2))
    options = {"causal": causal, "window": window, "deterministic": deterministic}
    if layout == "dense":
        outs = fuselane.attention(*map(torch.stack, (qs, ks, vs)), **options)
    elif layout == "ragged":
        packed = map(torch.cat, (qs, ks, vs))
        outs = fuselane.attention_varlen(*packed, offsets(q_lens), offsets(k_lens), **options).split(q_lens)
    else:
        cu_q, cache = None if layout == "decode" else offsets(q_lens), paginate(ks, vs, page_size)
        outs = fuselane.attention_paged(torch.cat(qs), *cache, cu_seqlens_q=cu_q, **options).split(q_lens)
    for out, *sequence in zip(outs, qs, ks, vs, strict=True):
        assert_attention(out, *sequence, causal=causal, window=window)


@pytest.mark.parametrize(("queries", "keys"), [(1, 50), (50, 50), (20, 50), (50, 20)])
@pytest.mark.parametrize("causal", [False, True])
def test_fused_path(on_torch, queries, keys, causal):
    q, k, v = on_torch.qkv(queries, keys, batch=[2])
    assert_attention(on_torch.dense(q, k, v, causal=causal), q, k, v, causal=causal)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float64, 7), (torch.bfloat16, 512)], ids=str)
def test_what_no_kernel_takes(on_torch, dtype, dim):
    q, k, v = on_torch.qkv(20, 30, batch=[1], dim=dim, dtype=dtype)
    assert_attention(fuselane.attention(q, k, v, causal=True), q, k, v, causal=True)


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("window", [None, (9, 0)])
def test_gradients(on_torch, window, return_lse):
    """Among the sequences are keys with no queries, queries with no keys, and more queries than one chunk."""
    q_lens, k_lens = [0, 5, 300, 3], [3, 2, 310, 0]
    tensors = [x.requires_grad_() for x in on_torch.qkv(sum(q_lens), sum(k_lens), dim=8, dtype=torch.float64)]
    cuts = offsets(q_lens, on_torch.device), offsets(k_lens, on_torch.device)
    result = fuselane.attention_varlen(*tensors, *cuts, causal=True, window=window, return_lse=return_lse)
    out = result[0] if return_lse else result
    sequences = zip(*(x.split(n) for x, n in zip(tensors, (q_lens, k_lens, k_lens), strict=True)), strict=True)
    exact = torch.cat([attend(*sequence, causal=True, window=window)[0] for sequence in sequences])
    weights = torch.randn_like(out)
    torch.testing.assert_close(torch.autograd.grad(out, tensors, weights), torch.autograd.grad(exact, tensors, weights))


def test_gradients_are_zero_without_keys(on_torch):
    q, k, v = (x.requires_grad_() for x in on_torch.qkv(3, 0, batch=[1]))
    fuselane.attention(q, k, v).sum().backward()
    assert torch.equal(q.grad, torch.zeros_like(q))


def test_autocast_changes_nothing(on_torch):
    q, k, v = on_torch.qkv(20, 20, batch=[1], dtype=torch.float32)
    with torch.autocast(on_torch.device.type, torch.bfloat16):
        out = on_torch.dense(q, k, v)
    assert_attention(out, q, k, v)


def test_indices_changed_in_place_are_read_again(on_torch):
    q, k, v = on_torch.qkv(1, 40)
    cache = paginate([k], [v], 16)
    for keys in 40, 17:
        cache[3].fill_(keys)
        assert_attention(on_torch.paged(q, *cache), q, k[:keys], v[:keys])


def test_dense_shapes_on_the_meta_device():
    q = torch.empty(2, 9, 4, 16, device="meta")
    out, lse = fuselane.attention(q, q, q, causal=True, return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == (q.shape, (2, 4, 9), "meta")
