"""Weights are packed for a CPU only where the logits stay those of fp32."""

import pytest
import torch

from fuselane.model.cpu import pack_weights
from fuselane.ops import cpu_products
from tests.model.forward import load, logits, reference_logits
from tests.tiny import save_tiny

pytestmark = pytest.mark.skipif(cpu_products.pack(torch.ones(1, 1)) is None, reason="needs FBGEMM")
ROWS = [[5, 9, 200, 31, 7, 7, 90], [3, 1, 4]]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_only_16_bit_checkpoints_are_packed(tmp_path, stored, tied):
    reference = save_tiny(tmp_path, "qwen2", tie_word_embeddings=tied)
    for parameter in reference.parameters():
        parameter.data = parameter.data.to(stored).float()
    reference.save_pretrained(tmp_path)
    model = pack_weights(load(tmp_path))
    for linear in model.head, model.layers[0].qkv, model.layers[-1].down:
        assert (linear.packed is None) == (stored == torch.float32)
    torch.testing.assert_close(logits(model, ROWS, decoded=2), reference_logits(reference, ROWS), atol=2e-5, rtol=0)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_weights_outside_the_range_of_fp16_are_left_alone(size):
    assert cpu_products.pack((torch.randn(8, 8) * size).bfloat16().float()) is None


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 1, 1), (3, 37, 515), (130, 1001, 24)])
def test_any_shape(tokens, outputs, inputs):
    x, weight = torch.randn(tokens, 2 * inputs)[:, ::2], torch.randn(outputs, inputs).bfloat16().float()
    y = cpu_products.packed_product(x, cpu_products.pack(weight))
    torch.testing.assert_close(y.double(), x.double() @ weight.double().T, atol=1e-4, rtol=0)
