"""Checkpoints whose method is "fp8", rounded by transformers and held against the model that it loads from them."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from fuselane.checkpoint import Checkpoint
from fuselane.errors import CheckpointError
from tests.checkpoint.conftest import UP, assert_holds, loaded_as_reference
from tests.model.forward import load, tensors

pytest.importorskip("accelerate")


def quantize(saved, **settings):
    config = transformers.FineGrainedFP8Config(**settings)
    matrices = {name: matrix for name, matrix in saved.tensors().items() if name.endswith("_proj.weight")}
    saved.store(Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(matrices))
    saved.edit(quantization_config=config.to_dict() | {"dequantize": True})
    saved.reference = transformers.AutoModelForCausalLM.from_pretrained(saved.path, dtype=torch.float32)
    saved.edit(quantization_config=config.to_dict())
    return [name.removesuffix(".weight") for name in matrices]


@pytest.mark.parametrize("block", [(32, 32), (16, 32), (1, 16), None], ids=str)
def test_blocks_give_the_makers_weights(saved, block):
    quantize(saved, weight_block_size=block)
    model, checkpoint = loaded_as_reference(saved), Checkpoint.open(saved.path)
    assert_holds(model, saved.reference)
    assert checkpoint.format(None) == "fp8"
    assert checkpoint.weight_bytes(None, torch.float32) == sum(x.nbytes for x in tensors(model))


def test_matrices_that_the_maker_passes_over_stay_float(saved):
    quantize(saved, weight_block_size=(64, 64))  # which divides only the queries' and the output's
    layer = loaded_as_reference(saved).layers[0]
    assert (layer.output.weight.format, type(layer.down.weight)) == ("fp8", torch.Tensor)


@pytest.mark.parametrize(
    ("scale", "input_scale"), [("weight_scale_inv", "activation_scale"), ("weight_scale", "input_scale")]
)
def test_static_scales_have_transformers_names_or_autofp8s(saved, scale, input_scale):
    modules, stored = quantize(saved, weight_block_size=None), saved.tensors()
    saved.store(
        {f"{module}.weight_scale_inv": None for module in modules}
        | {f"{module}.{scale}": stored[f"{module}.weight_scale_inv"].squeeze() for module in modules}
        | {f"{module}.{input_scale}": torch.tensor(0.25) for module in modules}
    )
    saved.edit(quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    assert_holds(load(saved.path), saved.reference)


def test_scales_that_contradict_the_settings_are_named(saved):
    quantize(saved, weight_block_size=(32, 32))
    saved.store({f"{UP}.weight_scale": torch.ones(3, 2)})
    for block, message in [
        ([32, 32], "weight_scale, for which"),
        ([32, 16], r"weight_scale_inv.*implies \(2, 6\)"),
        (None, r"weight_scale_inv.*implies \(1, 1\)"),
        ([32], r"weight_block_size must be two sizes, not \[32\]"),
    ]:
        saved.edit(quantization_config={"quant_method": "fp8", "weight_block_size": block})
        with pytest.raises(CheckpointError, match=message):
            load(saved.path)
