"""Every layout, length, window and geometry against float64."""

import random
import weakref

import pytest
import torch

from tests.attention_cases import draw, length
from tests.reference import assert_attention, offsets, paginate

LAYOUTS = ["dense", "ragged", "paged", "decode"]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_lengths_and_windows(on, layout, seed):
    if on.interpreted and seed >= 6:
        pytest.skip("too slow for the interpreter")
    rng = random.Random(f"{layout} {seed}")
    left, right = (rng.choice([0, 1, length(rng, 200)]) for _ in range(2))
    options = [
        {"causal": True},
        {"causal": False},
        {"causal": True, "window": (left, None)},
        {"window": (left, right)},
        {"window": (None, right), "scale": 0.3},
        {"window": (left, None)},
    ][seed % 6]
    on.check(layout, [on.qkv(*pair) for pair in draw(rng, layout, 150 if on.interpreted else 700)], **options)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 300), (3, 130), (8, 5)])
@pytest.mark.parametrize("window", [None, (70, 0)])
def test_dense_with_few_queries(on, queries, keys, window):
    on.check("dense", [on.qkv(queries, keys) for _ in range(2)], causal=True, window=window)


@pytest.mark.parametrize(
    ("layout", "dtype", "heads", "dim", "page_size"),
    [
        ("ragged", torch.bfloat16, (28, 4), 128, None),
        ("decode", torch.bfloat16, (28, 4), 128, 16),
        ("paged", torch.bfloat16, (64, 4), 128, 128),
        ("decode", torch.float16, (40, 2), 64, 256),
        ("paged", torch.bfloat16, (9, 3), 64, 32),
        ("paged", torch.float16, (2, 1), 36, 3),
        ("dense", torch.float16, (2, 2), 256, None),
        ("dense", torch.bfloat16, (5, 1), 80, None),
    ],
    ids=str,
)
def test_geometries(on, layout, dtype, heads, dim, page_size):
    n = 18 if on.interpreted else 150
    pairs = {"dense": [(n, 140)] * 2, "decode": [(1, 300), (1, 7)]}.get(layout, [(n, 140), (1, 33)])
    sequences = [on.qkv(*pair, heads=heads, dim=dim, dtype=dtype) for pair in pairs]
    on.check(layout, sequences, page_size=page_size, causal=True)


@pytest.fixture(params=[1, 2, 3, 4])
def groups(request, monkeypatch):
    """Hopper's tiles get this many groups of 64 rows, or as many as the head size allows. Small calls would get 1."""
    monkeypatch.setattr("fuselane.kernels.hopper.prefill._duration", lambda *given: abs(given[2] - request.param))
    monkeypatch.setattr("fuselane.ops.replays.known", {})
    return request.param


@pytest.mark.parametrize("layout", ["dense", "ragged", "paged"])
@pytest.mark.parametrize("dim", [64, 128])
def test_tiles_of_every_size(on_hopper, groups, layout, dim):
    """Each processor gets several tiles, and the groups of a tile see different blocks of keys, or none."""
    rng = random.Random(f"{groups} {layout} {dim}")
    for window in None, (700, 0), (rng.randint(0, 200), rng.randint(0, 70)):
        pairs = [(length(rng, 600), length(rng, 600)) for _ in range(24)]
        pairs = [(rng.randint(300, 600), rng.randint(100, 600))] * 12 if layout == "dense" else pairs
        on_hopper.check(layout, [on_hopper.qkv(*pair, heads=(12, 12), dim=dim) for pair in pairs], window=window)


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(8, 8), (40, 40), (96, 96), (112, 112), (160, 160), (192, 192), (232, 232), (192, 128), (64, 200)],
)
@pytest.mark.parametrize("causal", [False, True])
def test_heads_that_are_no_power_of_two(on_hopper, dim, value_dim, causal):
    sequences = [on_hopper.qkv(333, 401, heads=(24, 8), dim=dim, value_dim=value_dim) for _ in range(6)]
    on_hopper.check("dense", sequences, causal=causal)


@pytest.mark.parametrize("causal", [False, True])
def test_more_tiles_than_a_gpu_runs_at_once(on, causal):
    if on.device.type == "cpu":
        pytest.skip("sized for a GPU")
    q, k, v = on.qkv(1500, 1500, batch=[3], heads=(16, 4), dim=128, dtype=torch.bfloat16)
    out = on.dense(q, k, v, causal=causal)
    assert_attention(out, q, k, v, causal=causal)
    assert all(torch.equal(on.dense(q, k, v, causal=causal), out) for _ in range(5))


@pytest.mark.parametrize("layout", ["ragged", "decode"])
def test_hundreds_of_sequences(on, layout):
    if on.interpreted:
        pytest.skip("too slow for the interpreter")
    keys = [i * 37 % 121 for i in range(300)]
    on.check(layout, [on.qkv(1 if layout == "decode" else n, n) for n in keys], causal=True)


def test_paged_is_causal_by_default_and_returns_one_tensor(on):
    q, k, v = on.qkv(40, 70)
    out = on.paged(q, *paginate([k], [v], 16), cu_seqlens_q=offsets([40], on.device))
    assert_attention(out, q, k, v, causal=True)


def test_keys_share_the_offsets_of_queries_by_default(on):
    q, k, v = on.qkv(50, 50)
    out, _ = on.ragged(q, k, v, on.ints([0, 20, 50]).long(), return_lse=True)
    for rows in slice(0, 20), slice(20, 50):
        assert_attention(out[rows], q[rows], k[rows], v[rows])


@pytest.mark.parametrize("scale", [1, 0.01, 0, -0.2])
def test_any_finite_scale(on, scale):
    on.check("dense", [on.qkv(20, 30)], causal=True, scale=scale)


def test_a_window_wider_than_int32(on):
    on.check("dense", [on.qkv(20, 30)], window=(2**40, 2**31 - 1))


@pytest.mark.parametrize("queries", [[1, 1], [40, 90]], ids=["decode", "prefill"])
def test_a_graph_follows_new_lengths(on_gpu_kernels, queries):
    on = on_gpu_kernels
    qs, ks, vs = zip(*(on.qkv(n, 900) for n in queries), strict=True)
    q, cache = torch.cat(qs), paginate(ks, vs, 16)
    options = {"cu_seqlens_q": None if queries == [1, 1] else offsets(queries, on.device), "return_lse": True}
    on.paged(q, *cache, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = on.paged(q, *cache, **options)
    for lengths in [900, 95], [41, 700], [0, 900]:
        cache[3].copy_(on.ints(lengths))
        graph.replay()
        for rows, query, k, v, n in zip(out.split(queries), qs, ks, vs, lengths, strict=True):
            assert_attention(rows, query, k[:n], v[:n], causal=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_repeated_geometry_reads_the_new_tensors(on_gpu_kernels, layout):
    on, pairs = on_gpu_kernels, [(1, 700), (1, 90)] if layout == "decode" else [(70, 200)] * 2
    for _ in range(3):
        on.check(layout, [on.qkv(*pair) for pair in pairs], causal=True)


def test_a_repeated_geometry_through_the_launcher_of_triton(on_gpu_kernels, monkeypatch):
    """As on AMD."""
    monkeypatch.setattr("fuselane.kernels.replay.can_launch", lambda compiled: False)
    monkeypatch.setattr("fuselane.ops.replays.known", {})
    for _ in range(3):
        on_gpu_kernels.check_gradients("ragged", [on_gpu_kernels.qkv(70, 200) for _ in range(2)], causal=True)


def test_a_repeated_call_neither_confuses_nor_keeps_tensors(on_gpu_kernels):
    on = on_gpu_kernels
    q, k, v = on.qkv(77, 77, batch=[2], heads=(2, 2))
    first = on.dense(q, q, q)
    assert_attention(on.dense(q, k, v), q, k, v)
    assert_attention(first, q, q, q)
    storages = [weakref.ref(x.untyped_storage()) for x in (q, first)]
    del q, first
    assert [storage() for storage in storages] == [None, None]
