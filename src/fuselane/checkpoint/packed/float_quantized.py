"""compressed-tensors' FP8 weights, for one of a checkpoint's config groups."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fuselane.checkpoint.config import Fields, refuse_unless
from fuselane.checkpoint.packed.scheme import Layout, Scheme, Spec, StoredModule, finite_scales, require, section
from fuselane.checkpoint.part import Part
from fuselane.errors import CheckpointError
from fuselane.kernels.weights import Fp8Weight
from fuselane.model import fp8

FORMATS = ("float-quantized", "naive-quantized")  # the same tensors; the first has settings for activations too
_WHOLE = 1 << 30  # as a side of a block
WHOLE_MATRIX = _WHOLE, _WHOLE


class FloatQuantized(Scheme):
    """Every strategy is a grid of blocks with a scale each, of which the last row and column may be cut short.

    Rounding the activations to FP8 only serves an FP8 product. They keep the model's dtype where there is none, so
    their settings and stored scales are checked, and not held.
    """

    MARKS: tuple[str, ...] = ("weight_scale",)  # the names that a matrix's scales may have
    INPUT_SCALES: tuple[str, ...] = ("input_scale",)
    format = "fp8"

    def __init__(self, group: Fields):
        weights, activations = section(group, "weights"), section(group, "input_activations")
        require(group, output_activations=())
        require({"type": "int", **weights}, type=("float",), num_bits=(8,), symmetric=(True,), dynamic=(False,))
        require(weights, strategy=("tensor", "channel", "group", "block"), actorder=(False, "weight", "static"))
        if activations:
            for name, value in {"type": "float", "num_bits": 8, "symmetric": True}.items():
                label = f"quantization_config.input_activations.{name}"
                refuse_unless({label: {"type": "int", **activations}.get(name)}, label, (value,))
        self.block = _block(weights)
        self.static_inputs = bool(activations) and not activations.get("dynamic")

    def layout(self, module: str, stored: StoredModule, outputs: int, inputs: int) -> Layout:
        def single(name: str, required: bool) -> Spec:
            """One number is stored with up to two axes."""
            return Spec((1,) * len(spec.shape[:2]) if (spec := stored.spec(name)) else (), required=required)

        grid = -(-outputs // self.block[0]), -(-inputs // self.block[1])
        mark = next(filter(stored.spec, self.MARKS), self.MARKS[0])
        scales = single(mark, True) if self.block == WHOLE_MATRIX else Spec(grid)
        specs = {"weight": Spec((outputs, inputs), ("F8_E4M3",)), mark: scales}
        if self.static_inputs:
            specs |= {name: single(name, False) for name in self.INPUT_SCALES}
        return Layout(specs, lambda part, _: fp8.matrix_bytes(*part.shape, -(-part.shape[1] // self._group(part))))

    def read(
        self, module: str, tensors: Mapping[str, Tensor], part: Part, dtype: torch.dtype, device: torch.device
    ) -> tuple[Fp8Weight, None]:
        values, (height, width), size = part.of(tensors["weight"]).to(device, copy=True), self.block, self._group(part)
        [mark] = tensors.keys() & self.MARKS
        scales = torch.atleast_2d(finite_scales(module, tensors[mark], torch.float32))
        by_row = scales.to(device)[torch.arange(part.outputs, device=device) // height]
        return Fp8Weight(values, part.of_groups(by_row, width, size).T.contiguous(), size), None

    def _group(self, part: Part) -> int:
        return part.grain(self.block[1]) or part.shape[1]


def _block(weights: Fields) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    size = weights.get("group_size")
    strategy = (weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")).lower()
    blocks = {"tensor": WHOLE_MATRIX, "channel": [1, _WHOLE], "group": [1, size]}
    name, wanted = ("group_size", "a size") if strategy == "group" else ("block_structure", "two sizes")
    return block_of(blocks.get(strategy, weights.get("block_structure")), weights, name, wanted)


def block_of(sizes: object, settings: Fields, name: str, wanted: str) -> tuple[int, int]:
    """`sizes` came from the setting `name`."""
    match sizes:
        case [int(height), int(width)] if 0 < height <= _WHOLE and 0 < width <= _WHOLE:
            return height, width
    raise CheckpointError(f"config.json: quantization_config.{name} must be {wanted}, not {settings.get(name)!r:.200}")
