"""compressed-tensors' "pack-quantized" W4A16: what llm-compressor writes, and what `fuselane quantize` does."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.checkpoint.config import Fields
from fuselane.checkpoint.packed.integer import (
    INDICES,
    WORDS,
    Grid,
    IntegerScheme,
    Unpacked,
    group_size,
    nibbles,
    words_for,
)
from fuselane.checkpoint.packed.scheme import Spec, pattern, require, section
from fuselane.checkpoint.part import Part
from fuselane.kernels.weights import Int4Weight

FORMAT = "pack-quantized"


class PackQuantized(IntegerScheme):
    """Codes are packed along the inputs and zero points along the outputs. Both are signed and stored plus 8."""

    def __init__(self, group: Fields):
        """For one of a checkpoint's config groups."""
        weights = section(group, "weights")
        require(group, input_activations=(), output_activations=())
        require({"num_bits": 8, **weights}, type=("int",), num_bits=(4,))
        require(weights, strategy=("group", "channel"), dynamic=(False,))
        size = group_size(-1 if weights.get("strategy") == "channel" else weights.get("group_size"))
        scattered = weights.get("actorder") in ("group", "dynamic", True)
        self.rules = [(pattern(""), Grid(size, bool(weights.get("symmetric", True)), scattered))]

    def specs(self, grid: Grid, outputs: int, inputs: int) -> dict[str, Spec]:
        groups = grid.groups(inputs)
        return {
            "weight_packed": Spec((outputs, words_for(inputs)), WORDS),
            "weight_scale": Spec((outputs, groups)),
            "weight_shape": Spec((2,), INDICES, required=False),
            "weight_g_idx": Spec((inputs,), INDICES, required=grid.act_order),
        } | ({} if grid.symmetric else {"weight_zero_point": Spec((words_for(outputs), groups), WORDS)})

    def unpack(self, module: str, tensors: Mapping[str, Tensor]) -> Unpacked:
        scales, words = tensors["weight_scale"], tensors.get("weight_zero_point")
        zeros = torch.full_like(scales, 8, dtype=torch.uint8) if words is None else nibbles(words.T).T[: len(scales)]
        return Unpacked(scales, zeros, tensors.get("weight_g_idx"))

    def codes(self, tensors: Mapping[str, Tensor], part: Part, device: torch.device) -> Tensor:
        return part.unpack(tensors["weight_packed"], nibbles, device)


def settings_for(size: int) -> dict[str, Any]:
    """The quantization_config of a model whose decoder is stored by `tensors_for`."""
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": size, "symmetric": False}
    return {
        "quant_method": "compressed-tensors",
        "format": FORMAT,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": FORMAT, "weights": weights}},
        "ignore": ["lm_head"],
    }


def tensors_for(weight: Int4Weight, rows: slice) -> dict[str, Tensor]:
    """The module that is some rows of a fused matrix, in whole groups."""
    assert weight.codebook is None
    codes, (scales, zeros) = weight.codes(rows), weight.groups[:, rows].unbind(2)
    return {
        "weight_packed": _words(codes),
        "weight_scale": scales.T,
        "weight_zero_point": _words(zeros.to(torch.uint8)).T,
        "weight_shape": torch.tensor(codes.shape),
    }


def _words(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, -codes.shape[1] % 8))
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)
