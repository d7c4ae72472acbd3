"""The layer kernels against float64: on a GPU, or the portable ones in Triton's interpreter."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fuselane.kernels.codebooks import levels
from fuselane.kernels.problems import Attention, Norm, Product, Rotation
from fuselane.kernels.weights import Fp8Weight, Int4Weight
from fuselane.ops import backends
from fuselane.ops.forms import Fp8
from fuselane.ops.layers import attend, linear
from tests import reference
from tests.fp8 import AMD, NVIDIA, by_token, rounded
from tests.interpreter import INTERPRETED

DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
pytestmark = [] if INTERPRETED else pytest.mark.gpu


@pytest.fixture(params=["portable"] if INTERPRETED else ["hopper", "portable"])
def layers(request):
    if reasons := backends.refusals(request.param, DEVICE, True):
        pytest.skip(reasons[0])
    return backends.load(request.param, "layers")


def randn(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def weights(outputs, inputs, group, dtype):
    """A weight, and its exact value. `group` is INT4's size, or another format and its size."""
    if isinstance(group, tuple):
        name, size = group[0], group[1] or inputs
        scales = (1 + torch.rand(outputs, -(-inputs // size), device=DEVICE)) * inputs**-0.5
        if name == "fp8":
            units, scales = rounded(randn(outputs, inputs, dtype=torch.float32) * 64, NVIDIA), scales / 96
            weight = Fp8Weight(units.to(NVIDIA), scales.T.contiguous(), size)
        else:
            codes = torch.randint(16, (outputs, inputs), device=DEVICE)
            units, weight = levels(name, DEVICE).double()[codes], Int4Weight.pack_codebook(codes, scales, name, size)
        return weight, units * scales.repeat_interleave(size, 1)[:, :inputs]
    if group is None:
        weight = randn(outputs, inputs, dtype=dtype) * inputs**-0.5
        return weight, weight.double()
    groups = -(-inputs // group)
    codes, zeros = (torch.randint(16, (outputs, n), device=DEVICE) for n in (inputs, groups))
    scales = (randn(outputs, groups, dtype=torch.float32) * inputs**-0.5 / 6).to(dtype)
    zero, scale = (x.double().repeat_interleave(group, 1)[:, :inputs] for x in (zeros, scales))
    return Int4Weight.pack(codes, scales, zeros, group), (codes - zero) * scale


def normalized(x, norm):
    x = x.double()
    return x if norm is None else x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight


def random_product(tokens, inputs, outputs, group, dtype, steps):
    weight, exact = weights(outputs, inputs, group, dtype)
    product = Product(
        randn(tokens, inputs, dtype=dtype),
        weight,
        randn(outputs, dtype=dtype) if "bias" in steps else None,
        Norm(randn(inputs, dtype=dtype), 1e-2) if "norm" in steps else None,
        "gate" in steps,
        randn(tokens, outputs // (2 if "gate" in steps else 1), dtype=dtype) if "residual" in steps else None,
    )
    return product, exact


def run_and_check(layers, product, exact_weight):
    """A row may be as far off as the roundings of its input, weights, sums and result allow."""
    if reasons := layers.linear_refusals(product):
        pytest.skip(reasons[0])

    def multiplied(x):
        y = x @ exact_weight.T + (0 if product.bias is None else product.bias)
        y = F.silu(y[:, 0::2]) * y[:, 1::2] if product.gated else y
        return y + (0 if product.residual is None else product.residual)

    x = normalized(product.x, product.norm)
    y, out = multiplied(x), layers.linear(product)
    assert (out.shape, out.dtype) == (y.shape, product.x.dtype)
    allowed = max(torch.finfo(out.dtype).eps * (3 if product.gated else 1.5), 2e-6)
    errors = (out - y).norm(dim=1) / y.norm(dim=1)
    if isinstance(product.weight, Fp8Weight) and errors.max() > allowed:  # it may round x, and then sums in 14 bits
        errors, allowed = (out - multiplied(by_token(x))).norm(dim=1) / y.norm(dim=1), max(allowed, 2**-7)
    assert errors.max() <= allowed
    return out


SMALL = [
    (576, 200, 32, torch.bfloat16, "norm bias"),  # SmolLM2's 576 is no multiple of a chunk
    (712, 136, 64, torch.float16, "norm gate"),  # nor is this of a group
    (1152, 72, 128, torch.bfloat16, "residual"),
    (200, 100, None, torch.float16, "norm bias gate residual"),
]
LARGE = [
    (4096, 9000, 128, torch.bfloat16, "norm gate"),  # several tiles a program
    (14336, 1024, 128, torch.float16, "bias residual"),  # many laps of a ring, and splits
    (2048, 9001, None, torch.bfloat16, "norm"),
]


@pytest.mark.parametrize("tokens", [1, 20] if INTERPRETED else [1, 2, 7, 13, 50, 100, 300])
@pytest.mark.parametrize("case", SMALL if INTERPRETED else SMALL + LARGE, ids=lambda case: f"{case[0]}x{case[1]}")
def test_linear_matches_float64(layers, tokens, case):
    run_and_check(layers, *random_product(tokens, *case))


OTHER_FORMATS = [
    (576, 200, ("nf4", 64), torch.bfloat16, "norm bias"),
    (352, 136, ("fp4", 32), torch.float16, "norm gate"),
    (592, 200, ("fp8", None), torch.bfloat16, "norm bias gate"),
    (1168, 72, ("fp8", 128), torch.float16, "norm residual"),
    (200, 24, ("fp8", 20), torch.float32, "bias"),
    (4096, 9000, ("nf4", 64), torch.bfloat16, "norm gate"),
    (14336, 1024, ("fp8", None), torch.bfloat16, "norm residual"),
    (4096, 9000, ("fp8", None), torch.float16, "norm gate"),
][: 5 if INTERPRETED else None]


@pytest.mark.parametrize("tokens", [3] if INTERPRETED else [1, 3, 13, 100, 700])
@pytest.mark.parametrize("case", OTHER_FORMATS, ids=lambda case: f"{case[2][0]}-{case[0]}x{case[1]}")
def test_codebooks_and_fp8_match_float64(layers, tokens, case):
    run_and_check(layers, *random_product(tokens, *case))


def test_fp8_weights_with_no_norm_and_a_token_of_zeros(layers):
    product, exact = random_product(20, 592, 200, ("fp8", None), torch.bfloat16, "bias")
    product.x[:] *= torch.logspace(-8, 8, 20, device=DEVICE)[:, None]
    product.x[:, 0] = 1.3 * product.x.abs().amax(1)
    x = product.x[3].clone()
    product.x[3] = 0
    assert torch.equal(layers.linear(product)[3], product.bias)
    product.x[3] = x
    run_and_check(layers, product, exact)


def test_inputs_off_a_16_byte_boundary():
    product, exact = random_product(20, *SMALL[3])
    product = replace(product, x=randn(20 * 200 + 1, dtype=torch.float16)[1:].view(20, 200), norm=None)
    run_and_check(SimpleNamespace(linear=linear, linear_refusals=lambda _: []), product, exact)


def test_int4_in_float32(layers):
    run_and_check(layers, *random_product(5, 576, 40, 32, torch.float32, "norm bias residual"))


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bf16_activations_of_any_size(layers, size):
    product, exact = random_product(1, *SMALL[2])
    run_and_check(layers, replace(product, x=product.x * size, residual=product.residual * size), exact)


@pytest.mark.parametrize("tokens", [3, 13])
def test_a_bad_token_spoils_only_itself(layers, tokens):
    product, _ = random_product(tokens, *SMALL[0])
    clean = layers.linear(product)
    product.x[1] = torch.nan
    others = torch.arange(tokens) != 1
    assert torch.equal(layers.linear(product)[others], clean[others])


@pytest.mark.skipif(INTERPRETED, reason="the interpreter runs one program at a time")
@pytest.mark.parametrize("tokens", [1, 13, 300])
def test_a_chain_in_a_graph_gives_the_same_bits_every_time(layers, tokens):
    """Kernels start before their inputs exist, and share counters: a race would show here."""
    up, _ = random_product(tokens, 4096, 2 * 5120, 128, torch.bfloat16, "norm gate")
    down, _ = random_product(tokens, 5120, 4096, 128, torch.bfloat16, "residual")

    def chain(pause):
        x = up.x
        for _ in range(4):
            hidden = layers.linear(replace(up, x=x))
            pause()
            x = layers.linear(replace(down, x=hidden, residual=x))
            pause()
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(20):
        out.zero_()
        graph.replay()
        assert torch.equal(out, expected)


def turned(x, norm, angles):
    z = torch.complex(*normalized(x, norm).chunk(2, -1)) * torch.exp(1j * angles.double())[:, None]
    return torch.cat([z.real, z.imag], -1)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "with_norms"),
    [(9, 3, 64, torch.bfloat16, False), (28, 4, 128, torch.float16, True), (4, 2, 24, torch.float32, True)],
)
def test_rotation_matches_float64_and_writes_only_its_slots(heads, kv_heads, dim, dtype, with_norms):
    slots = torch.tensor([5, -1, 0, 30], dtype=torch.int32, device=DEVICE)
    qkv, angles = randn(4, heads + 2 * kv_heads, dim, dtype=dtype), randn(4, dim // 2, dtype=torch.float32)
    cache = randn(2, 2, 16, kv_heads, dim, dtype=dtype)
    norms = [Norm(randn(dim, dtype=dtype), 1e-2) if with_norms else None for _ in "qk"]
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    expected, kept = cache.double().flatten(1, 2), slots >= 0
    expected[0, slots[kept]], expected[1, slots[kept]] = turned(k, norms[1], angles)[kept], v[kept].double()
    rotation = Rotation(qkv, torch.cat([angles.cos(), angles.sin()], 1), slots, *cache, *norms)
    out = backends.load("portable", "layers").rotate(rotation)
    tolerance = {"rtol": torch.finfo(dtype).eps, "atol": 2e-6}
    torch.testing.assert_close(out.double(), turned(q, norms[0], angles), **tolerance)
    torch.testing.assert_close(cache.double().flatten(1, 2), expected, **tolerance)


def assert_rounded(stored, exact, encoding):
    """A number within fp32's error of a tie may go either way."""
    low, high = (rounded(exact + margin, encoding) for margin in (-1e-4, 1e-4))
    assert ((low <= stored.double()) & (stored.double() <= high)).all()


@pytest.mark.parametrize("encoding", [NVIDIA, AMD], ids=["nvidia", "amd"])
def test_rotation_into_fp8(encoding):
    qkv, angles = randn(3, 8, 64, dtype=torch.float16), randn(3, 32, dtype=torch.float32)
    cache, scales = torch.zeros(2, 1, 3, 2, 64, dtype=encoding, device=DEVICE), torch.tensor([[0.1], [0.2], [0.005]])
    turns, slots = torch.cat([angles.cos(), angles.sin()], 1), torch.arange(3, dtype=torch.int32, device=DEVICE)
    rotation = Rotation(qkv, turns, slots, *cache, None, None, *scales.to(DEVICE))
    q, k, v = qkv.split([4, 2, 2], 1)
    stored = backends.load("portable", "layers").rotate(rotation), *cache[:, 0]
    for actual, exact, scale in zip(stored, (turned(q, None, angles), turned(k, None, angles), v), scales, strict=True):
        assert actual.dtype == encoding
        assert_rounded(actual, exact.double() / scale.item(), encoding)


@pytest.mark.skipif(INTERPRETED, reason="only Hopper has a kernel for both steps")
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (9, 3, 64)])
def test_a_new_token_meets_an_fp8_cache(heads, kv_heads, dim):
    lengths, dtype = [1, 129, 3000], torch.bfloat16
    qkv, angles = randn(3, heads + 2 * kv_heads, dim, dtype=dtype), randn(3, dim // 2, dtype=torch.float32)
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    keys, values = ([randn(length, kv_heads, dim, dtype=dtype) * 10 for length in lengths] for _ in "kv")
    *pages, table, kv_lens = reference.paginate(keys, values, 64)
    pages, slots = [x.to(NVIDIA) for x in pages], table[range(3), (kv_lens - 1) // 64] * 64 + (kv_lens - 1) % 64
    rotation = Rotation(qkv, torch.cat([angles.cos(), angles.sin()], 1), slots, *pages)
    problem = Attention(q[:, None], *pages, page_table=table, kv_lens=kv_lens, scale=dim**-0.5, right=0)
    out = attend(rotation, problem, Fp8((1.0, 0.125, 0.0625), NVIDIA, False, DEVICE))

    k_pages, v_pages = (x.double() for x in pages)
    assert_rounded(k_pages.flatten(0, 1)[slots], turned(k, None, angles) * 8, NVIDIA)
    assert_rounded(v_pages.flatten(0, 1)[slots], v.double() * 16, NVIDIA)
    for i, length in enumerate(lengths):
        seen = (x[table[i, : -(-length // 64)]].flatten(0, 1)[:length] for x in (k_pages / 8, v_pages / 16))
        exact, _ = reference.attend(turned(q, None, angles)[i, None], *seen)
        assert (out[i] - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.skipif(INTERPRETED, reason="only Hopper has a kernel for both steps")
@pytest.mark.parametrize("lengths", [[1], [129], [3000], [2, 128, 0, 257, 700, *[0] * 40], [5, 130, 64] * 50], ids=len)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "with_norms", "left"),
    [
        (32, 8, 128, torch.bfloat16, False, None),
        (14, 2, 64, torch.float16, True, 100),
        (3, 3, 96, torch.bfloat16, False, None),
        (4, 2, 64, torch.bfloat16, False, 0),
        (12, 1, 128, torch.float16, False, None),
    ],
)
def test_a_new_token_is_turned_cached_and_attended_to(lengths, heads, kv_heads, dim, dtype, with_norms, left):
    """Its slot holds NaN until then. A length of 0 is padding."""
    qkv = randn(len(lengths), heads + 2 * kv_heads, dim, dtype=dtype)
    angles = randn(len(lengths), dim // 2, dtype=torch.float32)
    norms = [Norm(randn(dim, dtype=dtype), 1e-2) if with_norms else None for _ in "qk"]
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    keys, values = ([randn(length, kv_heads, dim, dtype=dtype) for length in lengths] for _ in "kv")
    for cached in *keys, *values:
        cached[-1:] = torch.nan
    *pages, table, kv_lens = reference.paginate(keys, values, 64)
    last = (kv_lens - 1).clamp(min=0)
    slots = torch.where(kv_lens > 0, table[range(len(lengths)), last // 64] * 64 + last % 64, -1)
    expected, kept = [x.double().flatten(0, 1) for x in pages], slots >= 0
    expected[0][slots[kept]], expected[1][slots[kept]] = turned(k, norms[1], angles)[kept], v[kept].double()

    rotation = Rotation(qkv, torch.cat([angles.cos(), angles.sin()], 1), slots, *pages, *norms)
    problem = Attention(q[:, None], *pages, page_table=table, kv_lens=kv_lens, scale=dim**-0.5, left=left, right=0)
    out, eps = attend(rotation, problem), torch.finfo(dtype).eps

    for actual, exact in zip(pages, expected, strict=True):
        torch.testing.assert_close(actual.double().flatten(0, 1), exact, rtol=eps, atol=2e-6, equal_nan=True)
    queries = turned(q, norms[0], angles)
    assert not out[~kept].any()
    for i in kept.nonzero()[:, 0].tolist():
        seen = (x[table[i, : -(-lengths[i] // 64)]].flatten(0, 1)[: lengths[i]] for x in pages)
        exact, _ = reference.attend(queries[i, None], *seen, window=(left, None))
        assert (out[i] - exact).norm() <= 2 * eps * exact.norm()


@pytest.mark.parametrize("width", [40, 5000])
def test_take_rows(width):
    table, index = randn(7, width, dtype=torch.bfloat16), torch.tensor([6, 0, 6, 3], dtype=torch.int32, device=DEVICE)
    assert torch.equal(backends.load("portable", "tokens").take_rows(table, index), table[index])


@pytest.mark.parametrize("width", [100, 49157])
def test_first_largest(width):
    x = randn(5, width, dtype=torch.bfloat16)
    x[1, -1], x[2, [width // 2, width // 3, -1]], x[3], x[4] = 9, 9, -torch.inf, torch.nan
    out = backends.load("portable", "tokens").first_largest(x, torch.empty(5, dtype=torch.int32, device=DEVICE))
    assert out.tolist() == [x[0].argmax(), width - 1, width // 3, 0, 0]
