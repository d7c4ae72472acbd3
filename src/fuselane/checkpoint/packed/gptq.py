"""GPTQ, as AutoGPTQ, GPTQModel and Optimum store it."""

from collections.abc import Mapping

import torch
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
from fuselane.errors import CheckpointError

_VERSIONS = ("gptq", "gptq_v2")


class Gptq(IntegerScheme):
    """Codes are packed along the inputs and zero points along the outputs. Version 1 stores zero points less one."""

    MARKS = ("qweight",)

    def __init__(self, settings: Fields):
        require(settings, checkpoint_format=_VERSIONS, format=_VERSIONS, is_marlin_format=(False,))
        require(settings, pack_dtype=("int32",), adapter=(), rotation=())
        self.version = (settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        # GPTQModel subtracts the ones from a whole word at once, so a zero point of 0 borrows from its neighbour.
        self.borrows = "gptqmodel" in str(section(settings, "meta").get("quantizer"))
        dynamic = section(settings, "dynamic")
        changes = {name.removeprefix("+:"): section(dynamic, name) for name in dynamic if not name.startswith("-:")}
        self.rules = [(pattern(name), _grid({**settings, **own})) for name, own in [*changes.items(), ("", {})]]

    def specs(self, grid: Grid, outputs: int, inputs: int) -> dict[str, Spec]:
        groups = grid.groups(inputs)
        return {
            "qweight": Spec((words_for(inputs), outputs), WORDS),
            "qzeros": Spec((groups, words_for(outputs)), WORDS),
            "scales": Spec((groups, outputs)),
            "g_idx": Spec((inputs,), INDICES, required=grid.act_order and groups > 1),
        }

    def unpack(self, module: str, tensors: Mapping[str, Tensor]) -> Unpacked:
        scales, words = tensors["scales"].T, tensors["qzeros"]
        if self.version == "gptq_v2":
            zeros = nibbles(words)
        else:
            zeros = nibbles(words + 0x11111111) if self.borrows else nibbles(words) + 1 & 15
        zeros = zeros.T[: len(scales)]
        if self.grid(module).symmetric and (zeros != 8).any():
            other = _VERSIONS[self.version == "gptq"]
            raise CheckpointError(
                f"{module} is symmetric, but as {self.version!r} it has a zero point of {zeros[zeros != 8][0]}, not 8; "
                f"quantization_config is mislabelled: it may need checkpoint_format {other!r}, or sym false"
            )
        return Unpacked(scales, zeros, tensors.get("g_idx"))

    def codes(self, tensors: Mapping[str, Tensor], part: Part, device: torch.device) -> Tensor:
        return part.unpack(tensors["qweight"].T, nibbles, device)


def _grid(settings: Fields) -> Grid:
    require(settings, bits=(4,))
    scattered = bool(settings.get("desc_act")) and not settings.get("static_groups")
    return Grid(group_size(settings.get("group_size", -1)), bool(settings.get("sym")), scattered)
