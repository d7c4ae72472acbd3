"""FP8 inputs: the two encodings, their scales on every path, and the rounding of the probabilities."""

import math

import pytest
import torch
from torch.testing import assert_close

import fuselane
from fuselane.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tests.fp8 import AMD, ENCODINGS, LARGEST, NVIDIA, attend_in_fp8, rounded, run
from tests.interpreter import INTERPRETED
from tests.reference import assert_lse, attend

pytestmark = pytest.mark.skipif(INTERPRETED, reason="no kernel runs here")
encodings = pytest.mark.parametrize("encoding", ENCODINGS, ids=["nvidia", "amd"])

Q, K = torch.zeros(1, 8, 4, 16, dtype=NVIDIA), torch.zeros(1, 8, 2, 16, dtype=NVIDIA)
CALL = {"q": Q, "k": K, "v": K, "q_scale": 0.5, "k_scale": 0.25, "v_scale": 0.5}


@encodings
def test_the_cast_rounds_to_nearest_and_saturates(encoding):
    edges = torch.tensor([448, 465, -1000, math.inf, 241, 2**-10, 3 * 2**-10, 17, 19, -0.0])
    x = torch.cat([edges, torch.randn(990) * torch.logspace(-4, 3, 990)]).view(10, 2, 50)
    scale = torch.tensor([1, 0.25])
    assert torch.equal(fuselane.to_fp8(x, scale, encoding).double(), rounded(x / scale[:, None], encoding))
    top = LARGEST[encoding]
    assert fuselane.to_fp8(edges[None, :4], 1.0, encoding).tolist() == [[top, top, -top, top]]


def test_the_cast_refuses_what_it_cannot_use():
    with pytest.raises(ArgumentError, match=r"scale has the value 0.*fuselane calibrate"):
        fuselane.to_fp8(Q.float(), torch.zeros(4))
    with pytest.raises(ArgumentTypeError, match=r"dtype is torch\.float8_e5m2"):
        fuselane.to_fp8(Q.float(), 1.0, torch.float8_e5m2)
    with pytest.raises(ArgumentTypeError, match=r"x is torch\.float8_e4m3fn"):
        fuselane.to_fp8(Q, 1.0)


@pytest.mark.parametrize(("encoding", "expected"), [(NVIDIA, [2, 0]), (AMD, [1, math.nan])])
def test_bytes_are_read_in_their_own_encoding(encoding, expected):
    v = torch.tensor([[[[0x40, 0x80]]]], dtype=torch.uint8).view(encoding)
    k = torch.zeros_like(v)
    out = fuselane.attention(k, k, v, q_scale=1, k_scale=1, v_scale=1)
    assert_close(out.flatten(), torch.tensor(expected).bfloat16(), equal_nan=True)


@encodings
@pytest.mark.parametrize("fp8_queries", [False, True], ids=["cache", "all"])
@pytest.mark.parametrize(
    ("layout", "lengths", "options"),
    [
        ("dense", [(20, 33)] * 2, {"scale": -0.2, "softcap": 4.0}),
        ("dense", [(300, 310)], {"window": (20, 0)}),
        ("ragged", [(9, 9), (0, 4), (30, 21), (3, 0)], {}),
        ("paged", [(17, 50), (1, 20), (5, 5)], {"sinks": [0.0, 1, -2, 3], "alibi_slopes": [0.1, 0.2, 0, 0.03]}),
        ("decode", [(1, 70), (1, 3), (1, 0)], {}),
    ],
)
def test_each_heads_scales_apply_on_every_path(on_torch, layout, lengths, options, encoding, fp8_queries):
    def floats(values):
        return torch.tensor(values, device=on_torch.device)

    options = {"causal": True} | {name: floats(x) if isinstance(x, list) else x for name, x in options.items()}
    scales = floats([0.3, 0.5, 0.2, 0.1] if fp8_queries else [1.0] * 4), floats([0.25, 0.7]), floats([0.5, 0.11])
    given = {"k_scale": scales[1], "v_scale": scales[2]}
    given |= {"q_scale": scales[0], "out_dtype": torch.float32} if fp8_queries else {}
    sequences = [[rounded(2 * x, encoding).float() for x in on_torch.qkv(n, m, dim=16)] for n, m in lengths]
    results = run(
        on_torch, layout, sequences, (encoding if fp8_queries else torch.float32, encoding), **options, **given
    )
    for (out, lse), sequence in zip(results, sequences, strict=True):
        real = [x.double() * scale[:, None] for x, scale in zip(sequence, scales, strict=True)]
        if not len(real[1]):
            assert not out.any()
            continue
        exact, exact_lse = attend_in_fp8(*real, encoding, **options) if fp8_queries else attend(*real, **options)
        assert_lse(lse, exact_lse)
        # A weight within fp32's error of a tie may round the other way, which moves one head of one query.
        errors = (out - exact).abs().amax(-1)
        assert (errors > 1e-4).sum() <= fp8_queries * 2
        assert (errors < real[2].abs().max() / 8).all()  # by one step at most, and never to NaN


def test_the_probabilities_are_rounded():
    """The second key's weight is 0.3 of the first's: 76.8 / 256, which rounds to 80 / 256."""
    q, k, v = (torch.tensor(x).view(1, -1, 1, 1).to(NVIDIA) for x in ([1.0], [0.0, -1.0], [0.0, 1.0]))
    scales = {"k_scale": -math.log(0.3), "v_scale": 1}
    assert fuselane.attention(q.float(), k, v, **scales).item() == pytest.approx(0.3 / 1.3)
    out = fuselane.attention(q, k, v, q_scale=1, out_dtype=torch.float32, **scales)
    assert out.item() == pytest.approx(80 / 256 / 1.3)


@encodings
@pytest.mark.parametrize("keys", [4097, 2**17])
@pytest.mark.parametrize("hot", [0, -1])
def test_many_small_weights_keep_their_mass(on_torch, encoding, keys, hot):
    """Cast as they are, weights of exp(-8) would be 0, and 4,096 of them would leave 0.42."""
    q, k, v = (torch.zeros(1, n, 1, 16, device=on_torch.device) for n in (1, keys, keys))
    q[..., 0], k[..., 0], k[0, hot] = 1, -8, 0
    out = fuselane.attention(*(x.to(encoding) for x in (q, k, v + 1)), scale=1.0, q_scale=1, k_scale=1, v_scale=1)
    assert_close(out, torch.ones_like(out), atol=1e-3, rtol=0)


def test_the_outputs_dtype():
    cache = CALL | {"q_scale": None}
    assert fuselane.attention(**CALL).dtype == torch.bfloat16
    assert fuselane.attention(**CALL, out_dtype=torch.float16, scale=0).dtype == torch.float16
    assert fuselane.attention(**CALL | {"k": K[:, :0], "v": K[:, :0]}).dtype == torch.bfloat16
    assert fuselane.attention(**CALL | {name: CALL[name].to("meta") for name in "qkv"}).dtype == torch.bfloat16
    assert fuselane.attention(**cache | {"q": Q.half()}).dtype == torch.float16
    with torch.autocast("cpu", torch.float16):
        table, lens = torch.tensor([[0]]), torch.tensor([8])
        assert fuselane.attention(**cache | {"q": Q.float()}).dtype == torch.float16
        assert fuselane.attention_paged(Q.float(), K, K, table, lens, k_scale=1, v_scale=1).dtype == torch.float16


def test_it_compiles_to_the_operator():
    def function(q, k, v, k_scale):
        q, k, v = fuselane.to_fp8(q, 0.1), fuselane.to_fp8(k, k_scale), fuselane.to_fp8(v, 0.5)
        return fuselane.attention(q, k, v, q_scale=0.1, k_scale=k_scale, v_scale=0.5, out_dtype=torch.float16)

    tensors = *torch.randn(3, 1, 8, 2, 16), torch.tensor([0.1, 0.2])
    assert torch.equal(torch.compile(function, backend="aot_eager", fullgraph=True)(*tensors), function(*tensors))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q_scale": None}, ArgumentError, "needs q_scale.*fuselane calibrate"),
        ({"v_scale": None}, ArgumentError, "needs v_scale"),
        ({"k_scale": 0}, ArgumentError, "k_scale has the value 0.*fuselane calibrate"),
        ({"k_scale": torch.tensor([1.0, 0])}, ArgumentError, "k_scale has the value 0"),
        ({"v_scale": torch.tensor(math.nan)}, ArgumentError, "v_scale has the value nan"),
        ({"k_scale": torch.ones(4)}, ArgumentError, r"k_scale has shape \[4\].*\[2\]"),
        ({"k_scale": "1"}, ArgumentTypeError, "k_scale is a str"),
        ({"k_scale": torch.ones(2, device="meta")}, ArgumentError, "k_scale is on meta"),
        ({"k_scale": torch.ones(2, requires_grad=True)}, UnsupportedError, "k_scale requires a gradient"),
        ({"q": Q.float()}, ArgumentError, "q_scale is for FP8, but q is torch.float32"),
        ({"q": Q.half(), "k": K.half(), "v": K.half(), "q_scale": None}, ArgumentError, "k_scale is for FP8"),
        ({"k": K.half(), "v": K.half()}, ArgumentTypeError, "all three or the last two"),
        ({"v": K.view(AMD)}, ArgumentTypeError, "float8_e4m3fn and torch.float8_e4m3fnuz"),
        ({"q": Q.view(AMD)}, ArgumentTypeError, "are torch.float8_e4m3fnuz"),
        ({name: CALL[name].view(torch.float8_e5m2) for name in "qkv"}, ArgumentTypeError, "float8_e5m2"),
        ({"out_dtype": NVIDIA}, ArgumentTypeError, "out_dtype is torch.float8_e4m3fn"),
        ({"q": Q.half(), "q_scale": None, "out_dtype": torch.float32}, ArgumentError, "only an FP8 q"),
        ({"q": Q.half().requires_grad_(), "q_scale": None}, UnsupportedError, "FP8 has no gradients"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fuselane.attention(**CALL | change)
