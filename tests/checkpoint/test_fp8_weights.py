"""FP8 weights, stored and made while loading, against compressed-tensors itself."""

import pytest
import torch

from fuselane.checkpoint import Checkpoint
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.model import fp8
from fuselane.model.linear import Linear, Unfused
from tests.checkpoint.conftest import UP, Saved, assert_holds, loaded_as_reference
from tests.makers import FP8, fp8_group, save_compressed
from tests.model.forward import load, tensors
from tests.tiny import save_tiny

quantization = pytest.importorskip("compressed_tensors.quantization")
BY_TOKEN = FP8 | {"strategy": "token", "dynamic": True}


def stored(folder, *groups, **options):
    return Saved(folder, save_compressed(folder, *groups, **options))


@pytest.mark.parametrize(
    "group",
    [
        *(quantization.preset_name_to_scheme(name, ["Linear"]) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")),
        fp8_group(strategy="tensor"),
        fp8_group(strategy="group", group_size=32),
        fp8_group(strategy="block", block_structure=[24, 40]),
    ],
    ids=["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "tensor", "group", "cut blocks"],
)
def test_every_strategy_gives_the_makers_weights(tmp_path, group):
    saved = stored(tmp_path, group, hidden_size=256, intermediate_size=160, attention_bias=True, mlp_bias=True)
    model = loaded_as_reference(saved)
    assert_holds(model, saved.reference)
    assert model.layers[0].qkv.weight.format == Checkpoint.open(tmp_path).format(None) == "fp8"
    assert Checkpoint.open(tmp_path).weight_bytes(None, torch.float32) == sum(x.nbytes for x in tensors(model))


def test_16_bit_scales_give_the_makers_weights_in_16_bits(tmp_path):
    reference = save_compressed(tmp_path, fp8_group(), dtype=torch.bfloat16)
    assert_holds(load(tmp_path, dtype=torch.bfloat16), reference)


def test_a_tensors_scale_may_have_no_axis(tmp_path):
    saved = stored(tmp_path, fp8_group(strategy="tensor"))
    saved.store({name: x[0] for name, x in saved.tensors().items() if name.endswith("_scale")})
    assert_holds(load(tmp_path), saved.reference)


def test_each_module_keeps_its_own_format(tmp_path):
    int4 = {"targets": [r"re:.*\.3\..*up_proj"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}
    ignore = [r"re:.*\.1\.mlp", "model.layers.2.self_attn.k_proj"]
    saved = stored(tmp_path, fp8_group(strategy="group", group_size=32), int4, ignore=ignore, num_hidden_layers=11)
    layers = loaded_as_reference(saved).layers
    assert (type(layers[1].down.weight), layers[10].down.weight.format) == (torch.Tensor, "fp8")
    assert (type(layers[1].qkv), type(layers[2].qkv)) == (Linear, Unfused)
    assert (layers[3].gate_up.first.weight.format, layers[3].gate_up.rest.weight.format) == ("fp8", "int4")
    assert Checkpoint.open(tmp_path).format(None) == "fp8+int4"


def test_the_model_outlives_its_files(tmp_path):
    saved = stored(tmp_path, fp8_group())
    model, file = load(tmp_path), tmp_path / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert_holds(model, saved.reference)


def test_weights_fp8_is_the_model_that_the_maker_would_store(tmp_path):
    save_tiny(tmp_path / "float", tokenizer=False)
    assert_holds(load(tmp_path / "float", "fp8"), save_compressed(tmp_path / "made", fp8_group()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rounding_neither_overflows_nor_loses_a_row(dtype):
    matrix = (torch.randn(3000, 64) * torch.logspace(-12, 12, 3000)[:, None]).to(dtype)
    matrix[5] = 0
    weight = fp8.quantize(matrix)
    assert weight.values.float().abs().amax(1).tolist() == [448] * 5 + [0] + [448] * 2994
    # Three bits of mantissa, down to a smallest step of 2^-9.
    assert ((weight.dequantize() - matrix).abs() <= (matrix.float().abs() / 16).maximum(weight.scales.T / 1024)).all()


@pytest.mark.parametrize(
    ("weights", "others", "error", "message"),
    [
        ({"type": "int"}, {}, UnsupportedError, "type 'int'"),
        ({"num_bits": 4}, {}, UnsupportedError, "num_bits 4"),
        ({"symmetric": False}, {}, UnsupportedError, "symmetric False"),
        ({"strategy": "tensor_group"}, {}, UnsupportedError, "strategy 'tensor_group'"),
        ({"actorder": "group"}, {}, UnsupportedError, "actorder 'group'"),
        ({}, {"format": "mxfp8-quantized"}, UnsupportedError, "mxfp8"),
        ({}, {"input_activations": BY_TOKEN | {"type": "int"}}, UnsupportedError, "input_activations.type 'int'"),
        ({}, {"output_activations": BY_TOKEN}, UnsupportedError, "output_activations"),
        ({"strategy": "block", "block_structure": [0, 8]}, {}, CheckpointError, r"block_structure.*not \[0, 8\]"),
        ({"strategy": "group"}, {}, CheckpointError, "group_size must be a size, not None"),
        ({"strategy": None, "group_size": [32]}, {}, CheckpointError, r"group_size must be a size, not \[32\]"),
    ],
)
def test_other_variants_are_refused_by_name(saved, weights, others, error, message):
    groups = {"group_0": fp8_group(**weights) | others}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    saved.edit(quantization_config=settings)
    with pytest.raises(error, match=message):
        Checkpoint.open(saved.path)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({f"{UP}.weight_scale": None}, UnsupportedError, r"up_proj\.weight in .* is F8_E4M3"),
        ({f"{UP}.weight_scale": torch.ones(1)}, CheckpointError, r"weight_scale.*implies \(96, 1\)"),
        ({f"{UP}.weight_scale": torch.full((96, 1), torch.inf)}, CheckpointError, "scales of.*not finite"),
        ({f"{UP}.weight": torch.ones(96, 64).to(torch.float8_e5m2)}, UnsupportedError, "is F8_E5M2"),
        ({f"{UP}.input_scale": torch.ones(1)}, CheckpointError, "input_scale, for which"),
        ({"lm_head.weight_scale": torch.ones(1)}, UnsupportedError, "lm_head is quantized"),
    ],
)
def test_tensors_that_contradict_the_settings_are_named(tmp_path, change, error, message):
    stored(tmp_path, fp8_group()).store(change)
    with pytest.raises(error, match=message):
        load(tmp_path)
