"""Tiny checkpoints in each stored 4-bit format, packed by plain arithmetic with none of fuselane's code."""

import json
import zlib

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import save_tiny

METHODS = ("gptq", "gptq_v2", "awq", "compressed-tensors")


def words(codes, order=range(8)):
    """Pack along the last axis. Nibble i of a word is code order[i] of its eight."""
    eights = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(eights[..., code] << 4 * nibble for nibble, code in enumerate(order)).int()


def tensors_of(method, codes, scales, zeros, g_idx, symmetric, act_order):
    """From codes [outputs, inputs], and scales and zeros [outputs, groups]."""
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}
    if method.startswith("gptq"):
        stored = (zeros - int(method == "gptq")) % 16
        return {"qweight": words(codes).T, "qzeros": words(stored.T), "scales": scales.T, "g_idx": g_idx.int()}
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
    return tensors | ({"weight_g_idx": g_idx.int()} if act_order else {})


def settings_of(method, size=32, symmetric=False, act_order=False):
    if method == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM", "zero_point": True}
    if method.startswith("gptq"):
        fixed = {"quant_method": "gptq", "bits": 4, "checkpoint_format": method}
        return fixed | {"group_size": size, "sym": symmetric, "desc_act": act_order}
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric, "actorder": "group" if act_order else None}
    weights |= {"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": method, "format": "pack-quantized", "config_groups": groups, "ignore": ["lm_head"]}


def save_packed(folder, method, size=32, symmetric=False, act_order=False, skip=(), apart=(), **model):
    """Save random codes, and return a float model that holds exactly their weights.

    Modules whose names have a text of `skip` stay float. Those with one of `apart` get an order of their own.
    """
    reference = save_tiny(folder, **{"tokenizer": False} | model)
    stored = load_file(folder / "model.safetensors")
    for name, module in reference.named_modules():
        if not name.endswith("_proj") or any(text in name for text in skip):
            continue
        outputs, inputs = module.weight.shape
        g_idx = torch.arange(inputs) // (inputs if size == -1 else size)
        if act_order:
            key = name if any(text in name for text in apart) else name.rpartition(".")[0]
            g_idx = g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))]
        shape = outputs, int(g_idx.max()) + 1
        codes, zeros = (
            torch.randint(16, (outputs, inputs)),
            torch.full(shape, 8) if symmetric else torch.randint(16, shape),
        )
        scales = ((torch.rand(shape) + 0.5) * torch.randn(shape).sign() / (7 * inputs**0.5)).half()
        module.weight.data = (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]
        del stored[f"{name}.weight"]
        for part, tensor in tensors_of(method, codes, scales, zeros, g_idx, symmetric, act_order).items():
            stored[f"{name}.{part}"] = tensor
    save_file({name: tensor.contiguous().clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings_of(method, size, symmetric, act_order)
    (folder / "config.json").write_text(json.dumps(config))
    return reference
