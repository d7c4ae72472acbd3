"""Inputs on which attention kernels are known to go wrong: empty rows, stale memory, strides, overflow."""

import pytest
import torch

from tests.attention_cases import dirty_the_allocator
from tests.reference import assert_attention, attend, offsets, paginate


def counting(on, queries, keys):
    """Equal scores and values 0, 1, 2, ..., so each output is the mean position of the keys that it saw."""
    q, k, v = on.qkv(queries, keys)
    return q * 0, k, v * 0 + torch.arange(keys, device=on.device)[:, None, None]


@pytest.mark.parametrize("layout", ["dense", "ragged", "paged"])
@pytest.mark.parametrize(
    ("queries", "keys", "window", "expected"),
    [
        (2, 5, None, [1.5, 2]),
        (5, 2, None, [0, 0, 0, 0, 0.5]),
        (4, 4, (1, 0), [0, 0.5, 1.5, 2.5]),
        (20, 256, (0, 0), list(range(236, 256))),
    ],
    ids=["fewer queries", "fewer keys", "window is inclusive", "early blocks are hidden"],
)
def test_which_keys_are_seen(on, layout, queries, keys, window, expected):
    [(out, _)] = on.run(layout, [counting(on, queries, keys)], causal=True, window=window)
    torch.testing.assert_close(out, out.new_tensor(expected)[:, None, None].expand_as(out))


@pytest.mark.parametrize("layout", ["dense", "ragged", "paged"])
def test_a_query_that_sees_nothing_gives_zeros(on, layout):
    [(out, lse)] = on.run(layout, [on.qkv(150, 10)], causal=True)
    assert (out[:140] == 0).all()
    assert (lse[:, :140] == -torch.inf).all()
    assert lse[:, 140:].isfinite().all()


@pytest.mark.parametrize("layout", ["paged", "decode"])
def test_unused_cache_rows_and_table_entries_may_hold_anything(on, layout):
    n = 1 if layout == "decode" else 20
    qs, ks, vs = zip(*(on.qkv(n, keys) for keys in (1, 3, 70)), strict=True)
    k_pages, v_pages, table, lens = paginate(ks, vs, 16)
    k_pages, v_pages = (torch.cat([torch.full_like(x[:1], torch.nan), x]) for x in (k_pages, v_pages))
    table += 1
    table[0, 1:], table[1, 1:] = -1, 2**31 - 1
    cu_q = None if layout == "decode" else offsets([n] * 3, on.device)
    out, _ = on.paged(torch.cat(qs), k_pages, v_pages, table, lens, cu_seqlens_q=cu_q, return_lse=True)
    for rows, *sequence in zip(out.split(n), qs, ks, vs, strict=True):
        assert_attention(rows, *sequence, causal=True)


@pytest.mark.parametrize("queries", [1, 3, 20])
def test_a_plain_cache_is_one_page_for_each_sequence(on, queries):
    """The cache is [sequences, heads, capacity, dim], and NaN past each length."""
    lengths, rows = [1, 45, 45], [2, 0, 1]
    qs, ks, vs = zip(*(on.qkv(queries, n) for n in lengths), strict=True)
    k_cache, v_cache = on.randn(2, 3, 2, 50, 64).fill_(torch.nan).transpose(2, 3)
    for row, k, v in zip(rows, ks, vs, strict=True):
        k_cache[row, : len(k)], v_cache[row, : len(v)] = k, v
    outs, lses = on.paged(torch.stack(qs), k_cache, v_cache, on.ints(rows)[:, None], on.ints(lengths), return_lse=True)
    for out, lse, *sequence in zip(outs, lses, qs, ks, vs, strict=True):
        assert_attention(out, *sequence, lse, causal=True)


@pytest.mark.parametrize("layout", ["dense", "ragged", "paged", "decode"])
def test_nan_stays_in_its_own_sequence(on, layout):
    n = 1 if layout == "decode" else 21
    sequence = on.qkv(n, 21)
    spoilt = [torch.full_like(x, torch.nan) for x in sequence]
    out, lse = on.run(layout, [spoilt, sequence, spoilt])[1]
    assert_attention(out, *sequence, lse)


def test_empty_and_long_contexts_decode_together(on):
    on.check("decode", [on.qkv(1, keys) for keys in (0, 1, 4096)])


def test_a_late_high_score_outweighs_all_before_it(on):
    q, k, v = on.qkv(20, 400)
    k[-30] = 4 * q[-1, ::2]
    on.check("dense", [(q, k, v)])
    on.check("decode", [(q[-1:], k, v)])


@pytest.mark.parametrize("offset", [-30, 0, 30])
@pytest.mark.parametrize("rise", [-40, -9, -3, 3, 9, 40])
def test_scores_that_rise_or_fall_along_the_keys(on, offset, rise):
    """Hopper raises a row's peak only when a score passes it by a margin, and tests that on the bits of floats."""
    q, k, v = on.qkv(20, 400)
    q[..., 0], k[..., 0] = 8, offset + rise * torch.linspace(-1, 1, 400)[:, None]
    on.check("dense", [(q, k, v)])


def test_later_tokens_change_no_bit_of_earlier_ones(on_gpu_kernels):
    on = on_gpu_kernels
    q, k, v = on.qkv(600, 600, batch=[1])
    before = on.dense(q, k, v, causal=True)
    q[:, 555:] *= 9
    k[:, 555:] *= 9
    assert torch.equal(on.dense(q, k, v, causal=True)[:, :555], before[:, :555])


@pytest.mark.usefixtures("returned_memory")
@pytest.mark.parametrize("layout", ["dense", "ragged", "decode"])
def test_offsets_past_int32(on, layout):
    """The third row along the first axis starts at element 2^31. The memory between is never touched."""
    memory = torch.empty(2**31 + 2**14, dtype=torch.float16, device=on.device)
    shape = (3, 2, 64) if layout == "ragged" else (3, 16, 2, 64)
    strides = (2**30, *torch.empty(shape).stride()[1:])
    k, v = (memory.as_strided(shape, strides, start).copy_(on.randn(*shape)) for start in (0, 2**13))
    if layout == "dense":
        q = on.randn(3, 20, 4, 64, dtype=torch.float16)
        out, _ = on.dense(q, k, v, return_lse=True)
    elif layout == "ragged":
        q = on.randn(20, 4, 64, dtype=torch.float16)
        out, _ = on.ragged(q, k, v, on.ints([0, 20]), on.ints([0, 3]), return_lse=True)
    else:
        q = on.randn(1, 4, 64, dtype=torch.float16)
        out, _ = on.paged(q, k, v, on.ints([[2]]), on.ints([16]), return_lse=True)
        k, v = k[2], v[2]
    assert_attention(out, q, k, v)


@pytest.mark.usefixtures("returned_memory")
@pytest.mark.parametrize("layout", ["dense", "ragged"])
def test_more_sequences_than_a_grid_axis_holds(on, layout):
    if on.interpreted:
        pytest.skip("too slow for the interpreter")
    q, k, v = on.qkv(9, 3, batch=[66_000], dim=4 if on.device.type == "cpu" else 64)
    if layout == "dense":
        out, _ = on.dense(q, k, v, return_lse=True)
    else:
        steps = torch.arange(len(q) + 1, device=on.device)
        out, _ = on.ragged(*(x.flatten(0, 1) for x in (q, k, v)), steps * 9, steps * 3, return_lse=True)
    assert_attention(out.view_as(q), q, k, v)


def test_more_sequences_decode_than_a_grid_axis_holds(on):
    if on.interpreted:
        pytest.skip("too slow for the interpreter")
    dim = 4 if on.device.type == "cpu" else 64
    q, (k, v) = on.randn(66_000, 4, dim), on.randn(2, 7, 16, 2, dim)
    pages = torch.arange(len(q), device=on.device) % 7
    out, _ = on.paged(q, k, v, pages[:, None], torch.full_like(pages, 3), return_lse=True)
    assert_attention(out[:, None], q[:, None], k[pages, :3], v[pages, :3])


@pytest.mark.parametrize("layout", ["fused", "mixed", "broadcast", "unaligned"])
def test_strides(on, layout):
    q, k, v = on.randn(2, 40, 8, 64).split([4, 2, 2], 2)
    if layout == "mixed":
        k, v = on.randn(2, 80, 2, 64)[:, ::2], on.randn(2, 2, 40, 64).transpose(1, 2)
    elif layout == "broadcast":
        k, v = k[:1].expand_as(k), v[:, :, :1].expand_as(v)
    elif layout == "unaligned":
        q, k = on.randn(2, 40, 4, 128)[..., ::2], on.randn(2, 40, 2, 67)[..., 1:65]
        v = on.randn(2, 64, 2, 40).transpose(1, 3)
    out, lse = on.dense(q, k, v, causal=True, return_lse=True)
    assert_attention(out, q, k, v, lse, causal=True)


def test_strided_cache_and_indices(on):
    qs, ks, vs = zip(on.qkv(20, 50), on.qkv(30, 37), strict=True)
    k_pages, v_pages, table, lens = paginate(ks, vs, 16)
    k_pages = k_pages.transpose(1, 2).contiguous().transpose(1, 2)
    v_pages = torch.stack([v_pages, v_pages], 1)[:, 1]
    table, lens = torch.cat([table, table], 1)[:, :4], lens.repeat_interleave(2)[::2]
    cu_q = on.ints([0, 0, 20, 0, 50])[::2]
    out, _ = on.paged(torch.cat(qs), k_pages, v_pages, table, lens, cu_seqlens_q=cu_q, return_lse=True)
    for rows, *sequence in zip(out.split([20, 30]), qs, ks, vs, strict=True):
        assert_attention(rows, *sequence, causal=True)


@pytest.mark.parametrize("layout", ["ragged", "paged"])
@pytest.mark.parametrize("pairs", [[(0, 3), (2, 2)], [(30, 0), (0, 0), (20, 40), (5, 0)], [(4, 0)], [(0, 4)]], ids=str)
def test_empty_sequences(on, layout, pairs):
    on.check(layout, [on.qkv(*pair) for pair in pairs])


def test_one_token_after_empty_sequences(on):
    on.check("ragged", [on.qkv(n, n, heads=(21, 7), dim=120) for n in (0, 0, 0, 1)], causal=True)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_dense_tensors(on, batch, queries, keys):
    q, k, v = on.qkv(queries, keys, batch=[batch])
    out, lse = on.dense(q, k, v, return_lse=True)
    assert_attention(out, q, k, v, lse)


@pytest.mark.parametrize("cuts", [[0, 30, 50], [10, 30, 50], [0]], ids=str)
def test_rows_outside_every_sequence_are_zero(on, cuts):
    q, k, v = on.qkv(200, 200)
    outside = torch.ones(200, dtype=torch.bool, device=on.device)
    outside[cuts[0] : cuts[-1]] = False
    k[outside] = v[outside] = torch.nan
    dirty_the_allocator(q)
    out, lse = on.ragged(q, k, v, on.ints(cuts), return_lse=True)
    assert (out[outside] == 0).all()
    assert (lse[:, outside] == -torch.inf).all()
    for rows in map(slice, cuts, cuts[1:]):
        assert_attention(out[rows], q[rows], k[rows], v[rows], lse[:, rows])


def test_a_wrong_maximum_length_changes_nothing(on):
    q, k, v = on.qkv(200, 200)
    out, lse = on.ragged(q, k, v, on.ints([0, 200]), max_seqlen_q=2, max_seqlen_k=2, return_lse=True)
    assert_attention(out, q, k, v, lse)


@pytest.mark.parametrize("cuts", [[0, 50, 30], [0, 90], [-5, 40], [2**31 - 1, -(2**31), 20]], ids=str)
def test_kernels_stay_inside_the_tensors_whatever_the_offsets(on_gpu_kernels, cuts):
    """A GPU cannot raise without a wait. Around the tensors lies NaN, which any stray read would bring in."""
    on = on_gpu_kernels
    q, k, v = (torch.cat([x * torch.nan, x, x * torch.nan])[80:160] for x in on.qkv(80, 80))
    dirty_the_allocator(q)
    out, _ = on.ragged(q, k, v, on.ints(cuts), return_lse=True)
    assert out.isfinite().all()


@pytest.mark.parametrize("queries", [1, 20])
def test_kernels_stay_inside_the_cache_whatever_the_table(on_gpu_kernels, queries):
    on = on_gpu_kernels
    k, v = (torch.cat([x * torch.nan, x, x * torch.nan])[4:8] for x in on.randn(2, 4, 16, 2, 64))
    cu_q = None if queries == 1 else offsets([queries] * 2, on.device)
    indices = on.ints([[-1, 5], [2**31 - 1, 0]]), on.ints([1000, -7])
    out, _ = on.paged(on.randn(2 * queries, 4, 64), k, v, *indices, cu_seqlens_q=cu_q, return_lse=True)
    assert out.isfinite().all()


@pytest.mark.parametrize("layout", ["dense", "ragged", "decode"])
def test_scores_beyond_the_range_of_fp16(on, layout):
    q, k, v = on.qkv(1 if layout == "decode" else 20, 20, dtype=torch.float16)
    [(out, lse)] = on.run(layout, [(q.fill_(32), k.fill_(32), v.fill_(1))])
    torch.testing.assert_close(out, torch.ones_like(out))
    assert lse.isfinite().all()


def test_fp32_is_not_rounded_to_tf32(on):
    q, k, v = on.qkv(128, 128, batch=[1], heads=(1, 1), dim=32, dtype=torch.float32)
    assert (on.dense(q, k, v, causal=True) - attend(q, k, v, causal=True)[0]).abs().max() < 5e-6


@pytest.mark.parametrize(("layout", "queries"), [("decode", 1), ("paged", 40), ("ragged", 40)])
def test_deterministic_bits_ignore_the_neighbours(on, layout, queries):
    keys, others = (300, 3) if on.interpreted else (2048, 31)
    sequence, short = on.qkv(queries, keys), [on.qkv(min(queries, 1 + i), 5 + i) for i in range(others)]
    batches = [sequence], [*short, sequence], [on.qkv(queries, 2 * keys), sequence]  # the last has a wider table
    alone, *beside = (on.run(layout, batch, causal=True, deterministic=True)[-1] for batch in batches)
    assert_attention(alone[0], *sequence, alone[1], causal=True)
    for out, lse in beside:
        assert torch.equal(out, alone[0])
        assert torch.equal(lse, alone[1])


def test_deterministic_bits_ignore_the_batch_size(on):
    sequences = [on.qkv(40, 200) for _ in range(3)]
    [(alone, _)] = on.run("dense", sequences[-1:], deterministic=True)
    assert torch.equal(on.run("dense", sequences, deterministic=True)[-1][0], alone)
