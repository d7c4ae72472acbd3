"""Tiny checkpoints written by bitsandbytes and compressed-tensors, each with a float model of the same weights."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny import save_tiny

FP8 = {"type": "float", "num_bits": 8}


def bitsandbytes_tensors(matrix, **options):
    """A module's tensors, and the matrix that they stand for."""
    bnb = pytest.importorskip("bitsandbytes.functional")
    codes, state = bnb.quantize_4bit(matrix, **{"quant_type": "nf4"} | options)
    tensors = {"weight": codes} | {f"weight.{name}": x.clone() for name, x in state.as_dict(packed=True).items()}
    return tensors, bnb.dequantize_4bit(codes, state)


def save_bitsandbytes(folder, options=None, own=None, **model):
    """A module whose name has a key of `own` takes those options instead, or for None stays float."""
    reference = save_tiny(folder, **{"tokenizer": False} | model)
    stored, options = load_file(folder / "model.safetensors"), options or {}
    for name, module in reference.named_modules():
        chosen = next((value for text, value in (own or {}).items() if text in name), options)
        if name.endswith("_proj") and chosen is not None:
            tensors, module.weight.data = bitsandbytes_tensors(module.weight.data, **chosen)
            stored |= {f"{name}.{part}": tensor for part, tensor in tensors.items()}
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"load_in_4bit": True, "bnb_4bit_quant_type": options.get("quant_type", "nf4")}
    (folder / "config.json").write_text(json.dumps(config))
    return reference


def fp8_group(**weights):
    return {"targets": ["Linear"], "weights": FP8 | {"strategy": "channel"} | weights}


def save_compressed(folder, *groups, ignore=(), dtype=torch.float32, **model):
    """Each of `groups` is a config group. Scales come from the weights' ranges."""
    ct = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    reference = save_tiny(folder, **{"tokenizer": False} | model).to(dtype)
    made, named = copy.deepcopy(reference), {f"group_{i}": group for i, group in enumerate(groups)}
    apply_quantization_config(made, QuantizationConfig(config_groups=named, ignore=["lm_head", *ignore]))
    modules = {name: module for name, module in made.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        _observe(module)
    compressor = ct.ModelCompressor.from_pretrained_model(made)
    compressor.compress_model(made)
    made.config.save_pretrained(folder)
    save_file({name: x.contiguous().clone() for name, x in made.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(made)
    for name, module in modules.items():
        reference.get_submodule(name).weight.data = module.weight.data
    return reference


def _observe(module):
    from compressed_tensors.quantization.utils import calculate_qparams

    settings, (outputs, inputs) = module.quantization_scheme.weights, module.weight.shape
    rows = outputs if settings.strategy == "tensor" else 1
    block = settings.block_structure or (rows, settings.group_size or inputs)
    largest = torch.nn.functional.max_pool2d(module.weight.data.abs()[None], block, ceil_mode=True)[0]
    scales, _ = calculate_qparams(-largest, largest, settings)
    module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(0.25)
