"""Bad arguments are refused by name, and `explain` tells which backend runs the good ones."""

import pytest
import torch

import fuselane
from fuselane.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from fuselane.ops import backends

Q, K = torch.zeros(2, 8, 4, 16), torch.zeros(2, 8, 2, 16)
DENSE = {"q": Q, "k": K, "v": K}
RAGGED = {"q": Q[0], "k": K[0], "v": K[0], "cu_seqlens_q": torch.tensor([0, 3, 8])}
TABLE, LENS = torch.tensor([[0], [1]]), torch.tensor([8, 3])
PAGED = {"q": Q[0, :2], "k_pages": K, "v_pages": K, "page_table": TABLE, "kv_lens": LENS}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q.numpy()}, ArgumentTypeError, "q is a ndarray"),
        ({"q": Q[0]}, ArgumentError, r"q has shape \[8, 4, 16\].*batch, length, heads, dim"),
        ({"k": K.half()}, ArgumentTypeError, "float32, torch.float16 and"),
        ({"q": Q.int(), "k": K.int(), "v": K.int()}, ArgumentTypeError, "int32"),
        ({"k": K.to("meta")}, ArgumentError, "use one device"),
        ({"v": K[:, :7]}, ArgumentError, r"v has \[2, 7, 2, 16\]"),
        ({"q": Q[..., :8]}, ArgumentError, "q has dim 8 and k has 16"),
        ({"q": Q[:, :, :3]}, ArgumentError, "3 heads, which is no multiple of the 2"),
        ({"q": Q[:1]}, ArgumentError, "batch of 1"),
        ({"causal": "yes"}, ArgumentTypeError, "causal is 'yes'"),
        ({"scale": float("nan")}, ArgumentError, "scale is nan"),
        ({"scale": torch.tensor(1.0)}, ArgumentTypeError, "scale is a Tensor"),
        ({"window": 4}, ArgumentTypeError, "window is 4; use a pair"),
        ({"window": (1.5, 0)}, ArgumentTypeError, "whole number"),
        ({"window": (-1, -1)}, ArgumentError, "None for unbounded"),
        ({"v": K[..., :0]}, ArgumentError, "last axis, which must be above 0"),
        ({"mask": [[True]]}, ArgumentTypeError, "mask is a list"),
        ({"mask": torch.zeros(8, 8)}, ArgumentTypeError, "mask is torch.float32.*go in `bias`"),
        ({"mask": torch.ones(2, 8).bool()}, ArgumentError, r"mask has shape \[2, 8\].*here \[2, 4, 8, 8\]"),
        ({"mask": torch.ones(1, 1, 1, 8, 8).bool()}, ArgumentError, r"mask has shape \[1, 1, 1, 8, 8\]"),
        ({"mask": torch.ones(8, device="meta").bool()}, ArgumentError, "mask is on meta; move it to cpu"),
        ({"bias": torch.ones(8).bool()}, ArgumentTypeError, "bias is torch.bool.*go in `mask`"),
        ({"bias": torch.ones(2, 8, 8)}, ArgumentError, r"bias has shape \[2, 8, 8\]"),
        ({"softcap": 0.0}, ArgumentError, "softcap is 0.0.*None for no cap"),
        ({"softcap": float("inf")}, ArgumentError, "softcap is inf"),
        ({"softcap": 1e39}, ArgumentError, "softcap is 1e.39"),
        ({"scale": 1e-50}, ArgumentError, "scale is 1e-50"),
        ({"softcap": "30"}, ArgumentTypeError, "softcap is a str"),
        ({"alibi_slopes": [0.5] * 4}, ArgumentTypeError, "alibi_slopes is a list"),
        ({"alibi_slopes": torch.ones(3, 4)}, ArgumentError, r"alibi_slopes has shape \[3, 4\].*\[4\] or \[2, 4\]"),
        ({"alibi_slopes": torch.ones(4, requires_grad=True)}, UnsupportedError, "alibi_slopes requires a gradient"),
        ({"sinks": torch.ones(2)}, ArgumentError, r"sinks has shape \[2\].*here \[4\]"),
        ({"sinks": torch.ones(4).int()}, ArgumentTypeError, "sinks is torch.int32"),
        ({"sinks": torch.ones(4, device="meta")}, ArgumentError, "sinks is on meta"),
        ({"dropout": 1.5}, ArgumentError, "dropout is 1.5; use a probability"),
        ({"dropout": float("nan")}, ArgumentError, "dropout is nan"),
        ({"dropout": None}, ArgumentTypeError, "dropout is a NoneType"),
        ({"backend": "cudnn"}, ArgumentError, "backend is 'cudnn'.*'portable'"),
        ({"backend": "hopper"}, UnsupportedError, "backend 'hopper' cannot run this call: ."),
    ],
)
def test_dense(change, error, message):
    with pytest.raises(error, match=message):
        fuselane.attention(**DENSE | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens_q": [0, 8]}, ArgumentTypeError, "cu_seqlens_q is a list"),
        ({"cu_seqlens_q": torch.tensor([0.0, 8])}, ArgumentTypeError, "use int32 or int64"),
        ({"cu_seqlens_q": torch.tensor([0, 8], device="meta")}, ArgumentError, "move it to cpu"),
        ({"cu_seqlens_q": torch.tensor([], dtype=torch.int32)}, ArgumentError, "is empty"),
        ({"cu_seqlens_q": torch.tensor([0, 5, 3])}, ArgumentError, "falls from 5 to 3"),
        ({"cu_seqlens_q": torch.tensor([0, 9])}, ArgumentError, r"cu_seqlens_q\[1\] is 9"),
        ({"cu_seqlens_q": torch.tensor([0, 2**32 + 8])}, ArgumentError, "from 0 to 8"),
        ({"cu_seqlens_k": torch.tensor([0, 8])}, ArgumentError, "2 offsets; it needs 3"),
        ({"alibi_slopes": torch.ones(8, 4)}, ArgumentError, r"\[4\] or \[2, 4\]"),
        ({"q": Q[0, :5]}, ArgumentError, "cu_seqlens_k is needed"),
    ],
)
def test_ragged(change, error, message):
    with pytest.raises(error, match=message):
        fuselane.attention_varlen(**RAGGED | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k_pages": K[0]}, "k_pages has shape.*pages, page_size"),
        ({"q": Q[0]}, "q without cu_seqlens_q gives 8"),
        ({"q": Q[:1]}, "q without cu_seqlens_q gives 1"),
        ({"q": Q, "cu_seqlens_q": torch.tensor([0, 3, 8])}, r"it must be \[tokens, heads, dim\]"),
        ({"kv_lens": LENS[:1]}, "kv_lens has 1"),
        ({"kv_lens": LENS + 1}, r"kv_lens\[0\] is 9; it must be from 0 to 8"),
        ({"kv_lens": -LENS}, r"kv_lens\[0\] is -8"),
        ({"page_table": TABLE + 1}, r"page_table\[1, 0\] is 2; it must be from 0 to 1"),
    ],
)
def test_paged(change, message):
    with pytest.raises(ArgumentError, match=message):
        fuselane.attention_paged(**PAGED | change)


def test_explain_on_a_cpu():
    paged = {"q": PAGED["q"], "k": K, "v": K, "page_table": TABLE, "kv_lens": LENS}
    for arguments in DENSE, RAGGED, paged:
        explanation = fuselane.explain(**arguments)
        assert explanation.backend == "torch"
        assert list(explanation.reasons) == ["hopper", "portable"]
        assert "not portable: it needs an NVIDIA or AMD GPU" in str(explanation)
    assert fuselane.explain(**DENSE, backend="hopper").backend is None
    with pytest.raises(ArgumentError, match="give its lengths as kv_lens"):
        fuselane.explain(**paged, cu_seqlens_k=LENS)
    with pytest.raises(ArgumentError, match="bias goes with dense batches"):
        fuselane.explain(**RAGGED, bias=torch.zeros(8))


def test_explain_draws_no_random_number():
    state = torch.get_rng_state()
    assert fuselane.explain(**DENSE, dropout=0.5).backend == "torch"
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_explain_on_a_gpu():
    """`on` skips what the Hopper kernels decline, so this holds that they do not decline everything."""
    q = torch.zeros(2, 256, 4, 64, dtype=torch.bfloat16, device="cuda")
    fastest, cuts = backends.usable(q.device)[0], torch.tensor([0, 100, 256], device="cuda")
    table, lens, pages = cuts.new_zeros(2, 16), cuts[1:], q.view(-1, 16, 4, 64)
    assert fastest != "torch"
    assert fuselane.explain(q, q, q).backend == fastest
    assert fuselane.explain(q[0], q[0], q[0], cu_seqlens_q=cuts).backend == fastest
    assert fuselane.explain(q[0], pages, pages, cu_seqlens_q=cuts, page_table=table, kv_lens=lens).backend == fastest
    assert fuselane.explain(q[:, 0], pages, pages, page_table=table, kv_lens=lens).backend == fastest
    assert fuselane.explain(q.float(), q.float(), q.float()).backend == "portable"
    assert "float64" in fuselane.explain(q.double(), q.double(), q.double()).reasons["portable"][0]
    assert fuselane.explain(q.requires_grad_(), q, q).backward == fastest
    assert fuselane.explain(q, q, q, deterministic=True).backward == "portable"
    assert fuselane.explain(q[:, 0], pages, pages, page_table=table, kv_lens=lens).backward == "torch"
    assert fuselane.explain(q, q, q, backend="torch").backend == "torch"
