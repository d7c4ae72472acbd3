"""Attention as a module, with Gaudi's arguments."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fuselane import FuselaneError
from fuselane.errors import UnsupportedError
from fuselane.nn import ModuleFusedSDPA


def qkv(queries=6, keys=6):
    return [torch.randn(3, heads, n, 8) for heads, n in [(4, queries), (2, keys), (2, keys)]]


def torchs(*tensors, **options):
    return F.scaled_dot_product_attention(*tensors, **options, enable_gqa=True)


def test_the_calls_that_gaudis_llama_makes():
    module, mask = ModuleFusedSDPA(), torch.randn(3, 1, 1, 6)
    decode, prefill = qkv(1), qkv(4)
    assert_close(module(*decode, mask, 0.0, False, None, "None", False, None, "None"), torchs(*decode, attn_mask=mask))
    out = module(*prefill, None, 0.0, True, 0.2, "fast", True, None, "left")
    assert_close(out, torchs(*prefill, is_causal=True, scale=0.2))
    assert not module.state_dict()


def test_the_constructor_gives_defaults():
    module, tensors = ModuleFusedSDPA(None, 0.05, 1.0, False, False), qkv()
    assert not module(*tensors).any()
    assert_close(module(*tensors, dropout_p=0.0, scale=0.3), torchs(*tensors, scale=0.3))
    assert_close(module.eval()(*tensors), torchs(*tensors, scale=0.05))
    with pytest.raises(FuselaneError, match=r"no scales.*measure"):
        ModuleFusedSDPA(flash_attention_fp8=True)(*tensors)


@pytest.mark.parametrize("side", ["left", "Right"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_padding_is_never_seen(side, device):
    lengths, tensors, expected = [6, 2, 0], qkv(), torch.zeros(3, 4, 6, 8)
    for i, n in enumerate(lengths):
        real, padding = (slice(6 - n, 6), slice(6 - n)) if side == "left" else (slice(n), slice(n, 6))
        if n:
            expected[i, :, real] = torchs(*(x[i, :, real] for x in tensors), is_causal=True)
        for x in tensors:
            x[i, :, padding] = torch.nan
    tensors, lengths = [x.to(device) for x in tensors], torch.tensor(lengths, device=device)
    out = ModuleFusedSDPA()(*tensors, is_causal=True, valid_sequence_lengths=lengths, padding_side=side)
    assert_close(out.cpu(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"softmax_mode": "quick"}, "softmax_mode is 'quick'"),
        ({"recompute_mode": "yes"}, "recompute_mode is 'yes'"),
        ({"padding_side": "None"}, "padding_side is 'None'"),
        ({"is_causal": False}, "needs is_causal=True"),
        ({"is_causal": "False"}, "is_causal is 'False'"),
        ({"attn_mask": torch.zeros(6, 6)}, "no attn_mask"),
        ({"valid_sequence_lengths": torch.tensor([6, 7, 1])}, r"valid_sequence_lengths\[1\] is 7"),
        ({"valid_sequence_lengths": torch.tensor([6])}, "batch = 3"),
        ({"query": torch.zeros(3, 4, 1, 8)}, "one batch and one length"),
    ],
)
def test_bad_arguments(change, message):
    call = dict(zip(("query", "key", "value"), qkv(), strict=True))
    with pytest.raises(FuselaneError, match=message):
        ModuleFusedSDPA()(**call | {"is_causal": True, "valid_sequence_lengths": torch.tensor([6, 2, 1])} | change)


def test_an_hpu_tensor_goes_to_habanas_function():
    """With stand-ins for both: this checks the order of the arguments, and no more."""

    class OnGaudi(torch.Tensor):
        device = torch.device("hpu")

    q, k, v = (x.as_subclass(OnGaudi) for x in qkv())
    call = q, k, v, None, 0.1, True, 0.2, "fast", True, torch.tensor([6, 2, 1]), "right"
    passed = ModuleFusedSDPA(SimpleNamespace(apply=lambda *arguments: arguments))(*call)
    assert list(map(id, passed)) == list(map(id, call))
    with pytest.raises(UnsupportedError, match="install habana_frameworks"):
        ModuleFusedSDPA()(*call)
