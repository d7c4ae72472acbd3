"""The backward pass against float64, over lengths, windows and geometries."""

import random

import pytest
import torch

import fuselane
from tests.attention_cases import OPTIONS, compiled, draw, length, options_for, uninterpreted
from tests.reference import assert_gradient, attend_each, differentiate, paginate

WIDE = {"heads": (28, 4), "dim": 128, "dtype": torch.bfloat16}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("geometry", [{}, WIDE], ids=["dim 64", "dim 128"])
@pytest.mark.parametrize("layout", ["dense", "ragged"])
def test_random_lengths_and_windows(on, layout, geometry, seed):
    if on.device.type == "cpu" and (geometry or seed >= (2 if on.interpreted else 6)):
        pytest.skip("sized for a GPU")
    rng = random.Random(f"{layout} {len(geometry)} {seed}")
    left, right = rng.choice([1, length(rng, 200)]), rng.choice([0, 1, length(rng, 200)])
    options = [
        {"causal": True},
        {"window": (left, right)},
        {"causal": False},
        {"causal": True, "window": (left, None)},
        {"window": (None, right), "scale": 0.2},
        {"window": (left, None)},
    ][seed % 6]
    pairs = draw(rng, layout, 130 if on.interpreted else 700)
    on.check_gradients(layout, [on.qkv(n, max(m, 2), **geometry) for n, m in pairs], **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("geometry", [{}, WIDE], ids=["dim 64", "dim 128"])
def test_every_pair_of_lengths_around_a_tile(on, geometry, causal):
    if on.interpreted or (on.device.type == "cpu" and geometry):
        pytest.skip("sized for a GPU")
    lengths = [63, 64, 65, 128, 129] if on.device.type == "cpu" else [63, 64, 65, 127, 128, 129, 192, 257]
    on.check_gradients("ragged", [on.qkv(n, m, **geometry) for n in lengths for m in lengths], causal=causal)


@pytest.mark.parametrize(("queries", "keys"), [compiled(1, 300), compiled(3, 130), (5, 2)])
def test_few_queries(on, queries, keys):
    on.check_gradients("dense", [on.qkv(queries, keys) for _ in range(1 if on.interpreted else 8)], causal=True)


@pytest.mark.parametrize("layout", [compiled("dense"), "ragged"])
def test_through_the_log_sum_exp(on, layout):
    n, m = (40, 30) if on.interpreted else (200, 150)
    sequences = [on.qkv(n, m), on.qkv(n, m) if layout == "dense" else on.qkv(m, n)]
    on.check_gradients(layout, sequences, through_lse=True, causal=True)


@uninterpreted
def test_halves_merged_by_their_log_sum_exp_equal_the_whole(on):
    def merged(q, k, v, **options):
        outs, lses = zip(*(on.dense(q, k[:, keys], v[:, keys], **options) for keys in halves), strict=True)
        lse = torch.logaddexp(*lses)
        out = sum(part * (own - lse).exp().mT[..., None] for part, own in zip(outs, lses, strict=True))
        return out.to(q.dtype), lse

    halves = slice(0, 25), slice(25, None)
    on.check_gradients(merged, [on.qkv(30, 60, batch=[1])])


@pytest.mark.parametrize(
    ("layout", "dtype", "heads", "dim", "value_dim"),
    [
        ("dense", torch.float16, (4, 2), 1, 1),
        ("ragged", torch.float16, (3, 3), 17, 17),
        ("dense", torch.float16, (4, 2), 40, 40),
        ("ragged", torch.bfloat16, (28, 4), 96, 96),
        ("dense", torch.float16, (2, 2), 192, 192),
        ("dense", torch.float16, (2, 2), 256, 256),
        ("ragged", torch.bfloat16, (2, 2), 192, 128),
        ("dense", torch.float16, (4, 2), 32, 80),
        ("dense", torch.float16, (4, 4), 64, 64),
        ("dense", torch.float16, (4, 4), 128, 128),
        ("ragged", torch.bfloat16, (64, 4), 128, 128),
        ("dense", torch.bfloat16, (5, 1), 64, 64),
        ("ragged", torch.float32, (4, 2), 128, 128),
        ("dense", torch.float32, (2, 1), 255, 255),
    ],
    ids=str,
)
def test_geometries(on, layout, dtype, heads, dim, value_dim):
    if on.interpreted and (heads[0] > 5 or dim in (64, 128, 256)):
        pytest.skip("too slow for the interpreter")
    n, m = (18, 21) if on.device.type == "cpu" else (150, 270)
    pairs = [(n, m)] * 2 if layout == "dense" else [(n, m), (m, m)]
    sequences = [on.qkv(*pair, heads=heads, dim=dim, value_dim=value_dim, dtype=dtype) for pair in pairs]
    on.check_gradients(layout, sequences[: 1 if on.interpreted else 2], causal=True)


@pytest.mark.parametrize(
    ("layout", "dim", "value_dim", "page_size"),
    [("dense", 512, 512, 16), ("decode", 320, 512, 16), ("decode", 192, 128, 1), ("paged", 32, 80, 1)],
)
def test_geometries_of_the_forward_pass(on, layout, dim, value_dim, page_size):
    n, m = (18, 40) if on.interpreted else (150, 270)
    pairs = [(1, 2 * m), (1, 7)] if layout == "decode" else [(n, m)]
    sequences = [on.qkv(*pair, dim=dim, value_dim=value_dim) for pair in pairs]
    on.check(layout, sequences, page_size=page_size, causal=True)


def test_fp32_is_not_rounded_to_tf32(on):
    """TF32 would be off by about 1e-3."""
    n = 40 if on.interpreted else 128
    sequences = [on.qkv(n, n, heads=(1, 1), dim=32, dtype=torch.float32)]
    d_outs = [torch.randn_like(sequences[0][0])]
    exact = differentiate(attend_each, sequences, d_outs, wide=True, causal=True)
    for name, [ours] in on.gradients("dense", sequences, d_outs, causal=True).items():
        assert (ours - exact[name][0]).abs().max() < 1e-5, name


@pytest.mark.usefixtures("returned_memory")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("geometry", [{}, WIDE], ids=["dim 64", "dim 128"])
def test_more_tiles_than_a_gpu_runs_at_once(on_gpu_kernels, geometry, causal):
    """The later rounds meet whatever the first one left behind."""
    on = on_gpu_kernels
    for _ in range(3):
        on.check_gradients(
            "dense", [on.qkv(900, 1100, **geometry) for _ in range(4 if geometry else 12)], causal=causal
        )


def test_hundreds_of_sequences(on):
    if on.device.type == "cpu":
        pytest.skip("sized for a GPU")
    on.check_gradients("ragged", [on.qkv(n, n) for n in (i * 37 % 121 for i in range(300))], causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "dim"), [("paged", 64), ("dense", 512)])
def test_torch_finds_the_gradients_that_no_kernel_does(layout, dim):
    """A kernel still runs the forward pass."""

    def attention(sequences):
        [(q, k, v)] = sequences
        if layout == "dense":
            return list(zip(*fuselane.attention(q[None], k[None], v[None], causal=True, return_lse=True), strict=True))
        cu_q = torch.tensor([0, len(q)], device="cuda")
        return [fuselane.attention_paged(q, *paginate([k], [v], 16), cu_seqlens_q=cu_q, return_lse=True)]

    q, k, v, d_out = (torch.randn(150, heads, dim, device="cuda", dtype=torch.float16) for heads in (4, 2, 2, 4))
    inputs = [(q, k, v)], [d_out]
    exact = differentiate(attend_each, *inputs, wide=True, causal=True)
    theirs = differentiate(attend_each, *inputs, dtype=torch.float16, causal=True)
    ours = differentiate(attention, *inputs)
    for name in "d_q", "d_k", "d_v":
        assert_gradient(name, ours[name][0], exact[name][0], theirs[name][0])


def assert_same_bits(found, expected):
    """Those of the last sequence."""
    for name, tensors in expected.items():
        assert torch.equal(found[name][-1], tensors[-1]), name


@pytest.mark.parametrize("layout", ["dense", "ragged"])
@uninterpreted
def test_deterministic_bits_ignore_the_neighbours(on, layout):
    n, others = (300, 3) if on.device.type == "cpu" else (1100, 31)
    sequence, options = on.qkv(n, n), {"causal": True, "deterministic": True}
    lengths = [n] * others if layout == "dense" else [3 + 7 * i for i in range(others)]
    sequences = [*(on.qkv(m, m) for m in lengths), sequence]
    d_outs = [torch.randn_like(q) for q, _, _ in sequences]
    alone = on.gradients(layout, sequences[-1:], d_outs[-1:], **options)
    for _ in range(3):
        assert_same_bits(on.gradients(layout, sequences, d_outs, **options), alone)
    on.check_gradients(layout, [sequence], **options)


@uninterpreted
def test_deterministic_bits_with_every_option(on):
    """The gradients of the bias and the sinks are sums over the batch."""
    sequences = [on.qkv(131, 259) for _ in range(2 if on.device.type == "cpu" else 16)]
    d_outs, options = [torch.randn_like(q) for q, _, _ in sequences], options_for(OPTIONS, sequences)
    options["bias"] = options["bias"][:1]

    def gradients():
        torch.manual_seed(1)
        return on.gradients("dense", sequences, d_outs, deterministic=True, **options)

    first = gradients()
    for _ in range(3):
        assert_same_bits(gradients(), first)


@pytest.mark.usefixtures("returned_memory")
@pytest.mark.parametrize("names", [(), ("mask", "bias")], ids=["plain", "broadcast"])
def test_memory_is_linear_in_length(on, names):
    if on.device.type == "cpu":
        pytest.skip("only a GPU's allocator keeps count")
    n = 2**15
    sequences, options = [on.qkv(n, n)], options_for(names, [on.qkv(1, n)])
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    found = on.gradients("dense", sequences, [sequences[0][0]], causal=True, **options)
    assert torch.cuda.max_memory_allocated() - before < n * n  # a byte for each score of one head
    assert found["d_k"][0].isfinite().all()
