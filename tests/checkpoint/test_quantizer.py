from dataclasses import replace

import pytest
import torch

from fuselane.checkpoint.quantizer import enlarge
from fuselane.model import int4
from fuselane.model.llama import LINEARS
from tests.model.forward import SMOLLM, TEXTS, distance, load, logits, open_or_skip, random_rows, tensors
from tests.tiny import FAMILIES, save_tiny

ROWS = random_rows(40, 7)


def with_matrices(model, change):
    for index, layer in enumerate(model.layers):
        linears = {name: getattr(layer, name) for name in LINEARS}
        model.layers[index] = replace(layer, **{n: replace(x, weight=change(x.weight)) for n, x in linears.items()})
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_enlarging_columns_leaves_the_function_alone(tmp_path, family):
    save_tiny(tmp_path, family, **{"attention_bias": True, "mlp_bias": True} if family == "llama" else {})
    model = load(tmp_path)
    expected = logits(model, ROWS)
    for index, layer in enumerate(model.layers):
        wanted = {name: 1 + 7 * torch.rand(getattr(layer, name).weight.shape[1]) for name in LINEARS}
        model.layers[index], factors = enlarge(layer, wanted, model.config)
        torch.testing.assert_close(model.layers[index].output.weight, layer.output.weight * factors["output"])
    torch.testing.assert_close(logits(model, ROWS), expected)


def test_inputs_that_are_always_large_are_found_and_protected(saved):
    embedding = saved.tensors()["model.embed_tokens.weight"]
    embedding[:, [5, 40]] += 3
    saved.store({"model.embed_tokens.weight": embedding})
    blind = with_matrices(load(saved.path), lambda matrix: int4.quantize(matrix, 64))
    exact, ours, blind = (
        [model.layers[0].qkv(embedding)[:, :64]] for model in (load(saved.path), load(saved.path, "int4"), blind)
    )
    assert distance(ours, exact) < 0.6 * distance(blind, exact)


def test_a_pruned_layer_stays_finite(saved):
    saved.store({name: tensor * 0 for name, tensor in saved.tensors().items() if "0.mlp" in name or "0.input" in name})
    assert all(tensor.isfinite().all() for tensor in tensors(load(saved.path, "int4", torch.float16)))


def test_quantizing_is_repeatable(saved):
    torch.testing.assert_close(tensors(load(saved.path, "int4")), tensors(load(saved.path, "int4")), rtol=0, atol=0)


@pytest.mark.hub
def test_a_real_model_stays_closer_than_with_nf4():
    bnb = pytest.importorskip("bitsandbytes.functional")
    checkpoint = open_or_skip(SMOLLM)
    rows = checkpoint.tokenizer.encode_batch(TEXTS)

    def predictions(model):
        return torch.cat(logits(model, rows)).log_softmax(-1)

    model = checkpoint.load(None, torch.float32, "cpu", 128)
    exact = predictions(model)
    nf4 = with_matrices(model, lambda w: bnb.dequantize_4bit(*bnb.quantize_4bit(w, blocksize=64, quant_type="nf4")))
    ours = checkpoint.load("int4", torch.float32, "cpu", 128)
    divergences = [(exact.exp() * (exact - predictions(model))).sum() for model in (ours, nf4)]
    assert divergences[0] < divergences[1]
