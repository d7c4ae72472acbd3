"""FP8 attention on every backend, against float64 over the very numbers that the inputs stand for."""

import math

import pytest
import torch

import fuselane
from fuselane.errors import ArgumentError
from fuselane.ops import backends
from tests.fp8 import AMD, ENCODINGS, LARGEST, NVIDIA, attend_in_fp8, rounded, run
from tests.interpreter import INTERPRETED
from tests.reference import assert_lse, assert_near, attend

either = pytest.mark.parametrize("fp8_queries", [False, True], ids=["cache", "all"])


def check(on, layout, lengths, fp8_queries, *, encoding=NVIDIA, dtype=torch.float16, by_head=False, **options):
    """With FP8 queries a result may be twice as far off as exact rounding of the weights takes it."""
    sizes = {name: options.pop(name) for name in ("heads", "dim", "value_dim") if name in options}
    paging = {"page_size": options.pop("page_size", 16)}
    sequences = [[rounded(8 * x, encoding).float() for x in on.qkv(n, m, **sizes)] for n, m in lengths]
    scales = [0.05 + 0.15 * torch.rand(x.shape[1], device=on.device) for x in sequences[0]]
    scales[0] = scales[0][: None if by_head else 1] if fp8_queries else torch.ones(1, device=on.device)
    scales[1] /= 1 if fp8_queries else 8
    given = {"k_scale": scales[1], "v_scale": scales[2]}
    given |= {"q_scale": scales[0], "out_dtype": dtype} if fp8_queries else {}
    options = {"causal": True} | options
    dtypes = encoding if fp8_queries else dtype, encoding
    for _ in range(1 + (on.device.type == "cuda")):  # the second call is a replay
        results = list(run(on, layout, sequences, dtypes, **paging, **options, **given))
    for (out, lse), sequence in zip(results, sequences, strict=True):
        real = [x.double() * scale[:, None] for x, scale in zip(sequence, scales, strict=True)]
        exact, exact_lse = attend(*real, **options)
        if fp8_queries and len(real[1]):
            coarse, _ = attend_in_fp8(*real, encoding, **options)
        else:
            coarse, _ = attend(*real, **options, dtype=dtype)
        assert out.dtype == dtype
        assert_near("out", out, exact, coarse.to(dtype))
        # FP8 tensor cores sum in 14 bits, and a GPU's tanh has 11.
        assert_lse(lse, exact_lse, 5e-3 if fp8_queries or "softcap" in options else 1e-4)


@either
@pytest.mark.parametrize(
    ("layout", "lengths"),
    [
        ("dense", [(150, 270)] * 2),
        ("ragged", [(9, 9), (0, 4), (140, 131), (3, 0)]),
        ("paged", [(17, 150), (1, 20), (70, 70)]),
        ("decode", [(1, 700), (1, 3), (1, 0), (1, 129)]),
    ],
)
def test_each_heads_scales_apply_on_every_path(on, layout, lengths, fp8_queries):
    check(on, layout, lengths, fp8_queries, by_head=layout != "dense")


@either
@pytest.mark.parametrize("queries", [1, 40])
def test_options(on, queries, fp8_queries):
    slopes, sinks = torch.rand(2, 4, device=on.device)
    options = {"window": (90, 0), "softcap": 4.0, "alibi_slopes": slopes / 10, "sinks": sinks}
    check(on, "dense", [(queries, 200)], fp8_queries, **options)


@either
@pytest.mark.parametrize("layout", ["dense", "decode"])
def test_the_encoding_of_the_mi300(on, layout, fp8_queries):
    check(on, layout, [(1 if layout == "decode" else 40, 70)], fp8_queries, encoding=AMD)


@either
@pytest.mark.parametrize("layout", ["paged", "decode"])
@pytest.mark.parametrize(
    "sizes",
    [{"heads": (32, 8), "dim": 128}, {"heads": (14, 2), "dim": 96, "value_dim": 80}, {"heads": (3, 3), "dim": 16}],
    ids=lambda sizes: str(sizes["dim"]),
)
def test_head_sizes_over_many_blocks(on_gpu_kernels, sizes, layout, fp8_queries):
    lengths = [(1 if layout == "decode" else n, m) for n, m in [(900, 900), (300, 1500), (70, 70)]]
    check(on_gpu_kernels, layout, lengths, fp8_queries, dtype=torch.bfloat16, page_size=64, **sizes)


@pytest.mark.parametrize("queries", [1, 64])
@pytest.mark.parametrize("keys", [4097, 2**17])
@pytest.mark.parametrize("hot", [0, -1])
def test_many_small_weights_keep_their_mass(on_gpu_kernels, queries, keys, hot):
    """Cast as they are, weights of exp(-8) would be 0. Summed by the tensor cores alone, they would stop counting.

    Within the hot key's own block, FP8 tensor cores may still cut each of 127 weights by 2^-13 of that key's.
    """
    on = on_gpu_kernels
    q, k, v = (0 * x for x in on.qkv(queries, keys, batch=(1,)))
    q[..., 0], k[..., 0], k[0, hot] = 1, -8, 0
    scales = dict.fromkeys(["q_scale", "k_scale", "v_scale"], 1.0)
    out = on.dense(*(x.to(NVIDIA) for x in (q, k, v + 1)), scale=1.0, out_dtype=torch.float16, **scales)
    cut = 127 * 2**-13 / (1 + keys * math.exp(-8)) if on.backend == "hopper" and queries > 1 else 0
    torch.testing.assert_close(out, torch.ones_like(out), atol=1e-3 + cut, rtol=0)


def test_a_peak_that_keeps_rising_saturates_no_weight(on):
    """Whichever way the blocks are taken, half of the heads see scores that rise by a little in each."""
    q, k, v = (0 * x.float() for x in on.qkv(64, 1024))
    ramp = torch.arange(1024, device=on.device) // 64
    q[..., 0], k[:, 0, 0], k[:, 1, 0], v[:] = 1, ramp, -ramp, 1
    scales = {"q_scale": 1.0, "k_scale": 0.27, "v_scale": 1.0, "out_dtype": torch.float16}
    out = on.dense(*(x[None].to(NVIDIA) for x in (q, k, v)), scale=1.0, **scales)
    assert (out - 1).abs().max() < 2**-4  # one rounding


@pytest.mark.parametrize("queries", [1, 64])
def test_a_zero_scale_on_a_gpu_is_an_error_or_nan(on_gpu_kernels, queries):
    on = on_gpu_kernels
    q, k, v = on.qkv(queries, 65 + (on.backend == "hopper"), batch=(1,))
    k, v, one = k.to(NVIDIA), v.to(NVIDIA), torch.ones(1, device=on.device)
    with pytest.raises(ArgumentError, match=r"k_scale has the value 0.*fuselane calibrate"):
        on.dense(q, k, v, k_scale=one * 0, v_scale=one * 1)
    assert on.dense(q, k, v, k_scale=one * 1, v_scale=one * 1).isfinite().all()
    assert on.dense(q, k, v, k_scale=one * 0, v_scale=one * 1).isnan().all()
    assert on.dense(q, k, v, k_scale=one * 1, v_scale=one * 0).isnan().all()


@pytest.mark.parametrize("encoding", ENCODINGS, ids=["nvidia", "amd"])
@pytest.mark.parametrize("device", ["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernels_cast_rounds_to_nearest_and_saturates(device, encoding):
    """Every fp16 number, the infinities and NaN among them, through strides."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.float16).view(4, 2, 64, 128)
    x, scale = x.transpose(1, 2), torch.tensor([1, 2.0**-3], device=device)
    cast = backends.load("portable", "layers").to_fp8 if INTERPRETED else fuselane.to_fp8
    expected = rounded(x.double() / scale[:, None], encoding)
    assert expected.nan_to_num().max() == LARGEST[encoding]
    torch.testing.assert_close(cast(x, scale, encoding).double(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=["nvidia", "amd"])
def test_every_byte_is_read_in_its_own_encoding(on, encoding):
    v = torch.arange(256, device=on.device).to(torch.uint8).view(2, 1, 2, 64).view(encoding)
    q, k = on.randn(2, 1, 2, 64), torch.zeros_like(v)
    expected = v.cpu().float()
    assert math.isnan(expected.sum())
    out = on.dense(q, k, v, k_scale=1.0, v_scale=1.0).cpu().float()
    torch.testing.assert_close(out, expected, atol=0, rtol=0, equal_nan=True)
