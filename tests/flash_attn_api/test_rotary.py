import pytest
import torch

from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.flash_attn.layers import rotary
from fuselane.flash_attn.ops.triton.rotary import apply_rotary
from tests.flash_attn_api.exact import assert_near, rotate, tables

both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def assert_with_gradient(out, exact, x):
    assert_near(out, exact, roundings=1)
    d_out = torch.randn_like(out)
    assert_near(*(torch.autograd.grad(y, x, d_out.to(y))[0] for y in (out, exact)), roundings=2)


@both_pairings
@pytest.mark.parametrize("pairs", [3, 8])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [4, [7, 0]])
def test_dense_rotation(randn, ints, interleaved, pairs, inplace, offsets):
    x = randn(2, 5, 3, 16).requires_grad_()
    cos, sin = tables(12, pairs, x)
    exact = rotate(x, cos, sin, ints(offsets).view(-1, 1) + ints(list(range(5))), interleaved)
    before = x.detach().clone()
    out = rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets if offsets == 4 else ints(offsets))
    assert torch.equal(x, out if inplace else before)
    assert_with_gradient(out, exact, x)


@pytest.mark.parametrize(("offsets", "positions"), [(2, [2, 3, 2, 3, 4]), ([1, 9, 4], [1, 2, 4, 5, 6])])
def test_ragged_positions_restart(randn, ints, offsets, positions):
    x = randn(5, 3, 16).requires_grad_()
    cos, sin = tables(7, 8, x)
    offsets = offsets if offsets == 2 else ints(offsets)
    out = rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=offsets, cu_seqlens=ints([0, 2, 2, 5]), max_seqlen=3)
    assert_with_gradient(out, rotate(x, cos, sin, ints(positions), False), x)


@both_pairings
def test_the_relatives_agree(interleaved):
    x = torch.randn(2, 5, 3, 16)
    cos, sin = tables(5, 8, x)
    exact = rotate(x, cos, sin, torch.arange(5), interleaved)
    assert_near(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), exact)
    assert_near(apply_rotary(exact.float(), cos, sin, interleaved=interleaved, conjugate=True), x)
    assert_near(rotary.rotate_half(x, interleaved), rotate(x, cos * 0, sin * 0 + 1, torch.arange(5), interleaved))
    assert rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace=True) is x
    assert_near(x, exact)


@both_pairings
@pytest.mark.parametrize("form", ["qkv", "grouped", "kv"])
def test_packed_tensors_turn_in_place_but_for_their_values(interleaved, form):
    x = torch.randn(2, 5, *{"qkv": (3, 2), "grouped": (6,), "kv": (2, 2)}[form], 16, requires_grad=True)
    own, keys, positions = tables(8, 4, x), tables(8, 4, x), torch.arange(3, 8)
    q, k, v = x.flatten(2, -2).split({"qkv": [2, 2, 2], "grouped": [4, 1, 1], "kv": [0, 2, 2]}[form], 2)
    exact = torch.cat([rotate(q, *own, positions, interleaved), rotate(k, *keys, positions, interleaved), v], 2)
    if form == "kv":
        out = rotary.apply_rotary_emb_kv_(x, *keys, interleaved, 3)
    else:
        out = rotary.apply_rotary_emb_qkv_(x, *own, *keys, interleaved, 3, 4 if form == "grouped" else None)
    assert torch.equal(out, x)
    assert_with_gradient(out, exact.view_as(x), x)


def test_the_module_grows_its_tables_and_keeps_them_exact_in_16_bits():
    module = rotary.RotaryEmbedding(8, base=500).bfloat16()
    angles = torch.arange(3000.0).double()[:, None] / 500 ** (torch.arange(4).double() / 4)
    for offset, positions in (0, [0, 1]), (2998, [2998, 2999]), (torch.tensor([7]), [7, 8]):
        qkv = torch.randn(1, 2, 3, 2, 16).bfloat16()
        exact = rotate(qkv[:, :, :2].flatten(2, 3), angles.cos(), angles.sin(), positions, False)
        q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), offset)
        assert_near(module(qkv, seqlen_offset=offset)[:, :, :2].flatten(2, 3), exact, roundings=1)
        assert torch.equal(torch.cat([q[:, :, None], kv], 2), qkv)


def test_positions_past_the_tables_are_refused():
    x = torch.randn(2, 5, 3, 16)
    cos, sin = tables(6, 8, x)
    for offsets in 2, -1, torch.tensor([0, 2]):
        with pytest.raises(ArgumentError, match="rows of cos"):
            rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=offsets)
    with pytest.raises(ArgumentError, match="8 pairs"):
        rotary.apply_rotary_emb(x[..., :8], cos, sin)
    with pytest.raises(UnsupportedError, match="scale_base"):
        rotary.RotaryEmbedding(8, scale_base=512)
