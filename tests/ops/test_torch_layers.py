"""The PyTorch twins of the layer kernels, against float64."""

import pytest
import torch

from fuselane.kernels.codebooks import CODEBOOKS
from fuselane.kernels.problems import Norm, Product, Rotation
from fuselane.kernels.weights import Fp8Weight, Int4Weight
from fuselane.ops import layers, torch_layers


def normalized(x, norm):
    x = x.double()
    return x if norm is None else x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight


def draw_weight(outputs, inputs, group_size, dtype):
    """The weight, and its exact matrix."""
    if group_size is None:
        matrix = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
        return matrix, matrix.double()
    codes, zeros = torch.randint(16, (outputs, inputs)), torch.randint(16, (outputs, -(-inputs // group_size)))
    scales, group = (torch.randn(zeros.shape) * inputs**-0.5 / 6).to(dtype), torch.arange(inputs) // group_size
    return Int4Weight.pack(codes, scales, zeros, group_size), (codes - zeros[:, group]) * scales[:, group].double()


@pytest.mark.parametrize("tokens", [0, 1, 2, 8, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("outputs", "inputs", "group_size"), [(192, 64, None), (1538, 576, None), (6, 40, 32), (3400, 576, 128)]
)
@pytest.mark.parametrize("fused", [False, True])
def test_linear(tokens, dtype, outputs, inputs, group_size, fused):
    weight, matrix = draw_weight(outputs, inputs, group_size, dtype)
    x, bias, residual = (torch.randn(shape).to(dtype) for shape in [(tokens, inputs), outputs, (tokens, outputs // 2)])
    if fused:
        norm = Norm(torch.rand(inputs).to(dtype), 1e-5)
        gates, values = (normalized(x, norm) @ matrix.T + bias).unflatten(1, (-1, 2)).unbind(2)
        product, exact = Product(x, weight, bias, norm, True, residual), gates * gates.sigmoid() * values + residual
    else:
        product, exact = Product(x, weight), x.double() @ matrix.T
    y = layers.linear(product)
    assert (y.dtype, y.shape, y.is_contiguous()) == (dtype, exact.shape, True)
    assert (y - exact).norm() <= max(torch.finfo(dtype).eps, 2e-6) * exact.norm()


@pytest.mark.parametrize("tokens", [0, 1, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "outputs", "inputs", "size"),
    [("nf4", 3700, 576, 64), ("fp4", 6, 96, 32), ("fp8", 3700, 576, 576), ("fp8", 6, 100, 48)],
)
def test_formats_with_no_kernel(monkeypatch, tokens, dtype, name, outputs, inputs, size):
    scales, group = torch.randn(outputs, -(-inputs // size)), torch.arange(inputs) // size
    if name == "fp8":
        units = torch.randn(outputs, inputs).mul(50).to(Fp8Weight.DTYPE)
        weight = Fp8Weight(units, scales.T.contiguous(), size)
    else:
        codes = torch.randint(16, (outputs, inputs))
        units, weight = torch.tensor(CODEBOOKS[name])[codes], Int4Weight.pack_codebook(codes, scales, name, size)
    x = torch.randn(tokens, inputs).to(dtype)
    exact = x.double() @ (units.double() * scales[:, group]).T
    monkeypatch.setattr(torch_layers, "_GPU_CHUNK", outputs * inputs * 2 // 3)
    for y in layers.linear(Product(x, weight)), torch_layers.widened_product(x, weight):  # a CPU's, and a GPU's
        assert (y.dtype, y.shape, y.is_contiguous()) == (dtype, exact.shape, True)
        assert (y - exact).norm() <= max(torch.finfo(dtype).eps, 2e-6) * exact.norm()


@pytest.mark.parametrize("size", [254, 127, 100, 1])
def test_every_fp8_code_keeps_its_bits(size):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    values = torch.stack([codes, codes.flip(0), codes.roll(7)]).view(Fp8Weight.DTYPE)
    scales = torch.randn(3, -(-254 // size)) * torch.tensor([1e-20, 1, 1e20])[:, None]
    y = layers.linear(Product(torch.eye(254), Fp8Weight(values, scales.T.contiguous(), size)))
    assert torch.equal(y.T, values.float() * scales[:, torch.arange(254) // size])


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("tokens", [1, 9])
def test_an_fp8_nan_spoils_only_its_own_output(code, tokens):
    values = torch.randn(3700, 576).to(Fp8Weight.DTYPE)
    values.view(torch.uint8)[3690, 5] = code
    y = layers.linear(Product(torch.randn(tokens, 576), Fp8Weight(values, torch.ones(1, 3700), 576)))
    assert y.isnan().nonzero().tolist() == [[token, 3690] for token in range(tokens)]


@pytest.mark.parametrize("slots", [[5, 0, 7], [5, -1, 2], []], ids=str)
@pytest.mark.parametrize("norms", [False, True])
def test_rotate(slots, norms):
    qkv, angles = torch.randn(len(slots), 4 + 2 + 2, 8), torch.randn(len(slots), 4)
    q_norm, k_norm = (Norm(torch.rand(8), 1e-6) if norms else None for _ in range(2))
    pages = torch.zeros(2, 2, 4, 2, 8)

    def turned(x, norm):
        z = torch.complex(*normalized(x, norm).chunk(2, -1)) * (1j * angles.double()[:, None]).exp()
        return torch.cat([z.real, z.imag], -1).float()

    expected = torch.zeros(2, 8, 2, 8)
    for slot, k, v in zip(slots, turned(qkv[:, 4:6], k_norm), qkv[:, 6:], strict=True):
        if slot >= 0:
            expected[:, slot] = torch.stack([k, v])
    turns = torch.cat([angles.cos(), angles.sin()], 1)
    q = layers.rotate(Rotation(qkv, turns, torch.tensor(slots, dtype=torch.int32), *pages, q_norm, k_norm))
    torch.testing.assert_close(q, turned(qkv[:, :4], q_norm))
    torch.testing.assert_close(pages.flatten(1, 2), expected)
