"""AWQ, in AutoAWQ's GEMM layout."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fuselane.checkpoint.config import Fields
from fuselane.checkpoint.packed.integer import WORDS, Grid, IntegerScheme, Unpacked, group_size, nibbles, words_for
from fuselane.checkpoint.packed.scheme import Spec, pattern, require
from fuselane.checkpoint.part import Part


class Awq(IntegerScheme):
    """Codes and zero points are both packed along the outputs."""

    MARKS = ("qweight",)

    def __init__(self, settings: Fields):
        require(settings, bits=(4,), w_bit=(4,), version=("gemm",), format=("gemm",), checkpoint_format=("gemm",))
        require(settings, dynamic=({},), adapter=(), rotation=())
        size = group_size(settings.get("group_size", settings.get("q_group_size", 128)))
        self.rules = [(pattern(""), Grid(size, symmetric=False))]

    def specs(self, grid: Grid, outputs: int, inputs: int) -> dict[str, Spec]:
        return {
            "qweight": Spec((inputs, words_for(outputs)), WORDS),
            "qzeros": Spec((grid.groups(inputs), words_for(outputs)), WORDS),
            "scales": Spec((grid.groups(inputs), outputs)),
        }

    def unpack(self, module: str, tensors: Mapping[str, Tensor]) -> Unpacked:
        scales = tensors["scales"].T
        return Unpacked(scales, _outputs(tensors["qzeros"]).T[: len(scales)])

    def codes(self, tensors: Mapping[str, Tensor], part: Part, device: torch.device) -> Tensor:
        return part.transposed.unpack(tensors["qweight"], _outputs, device).T


def _outputs(words: Tensor) -> Tensor:
    """A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    return nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
