"""compressed-tensors checkpoints, in which each config group has a format of its own."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from fuselane.checkpoint.config import Fields
from fuselane.checkpoint.packed import float_quantized, pack_quantized
from fuselane.checkpoint.packed.scheme import Layout, Scheme, StoredModule, pattern, require, rule_for, section
from fuselane.checkpoint.part import Part
from fuselane.errors import CheckpointError
from fuselane.kernels.weights import Weight

_FORMATS = (pack_quantized.FORMAT, *float_quantized.FORMATS)
_MIXED = "mixed-precision"


class CompressedTensors(Scheme):
    MARKS = ("weight_packed", "weight_scale")

    def __init__(self, settings: Fields):
        require(settings, format=(*_FORMATS, _MIXED), kv_cache_scheme=(), transform_config=({},))
        require({"sparsity_config": section(settings, "sparsity_config").get("format")}, sparsity_config=("dense",))
        groups, schemes = section(settings, "config_groups"), dict[str, Scheme]()
        for group in (section(groups, name) for name in groups):
            if not isinstance(targets := group.get("targets"), list):
                raise CheckpointError(
                    f"config.json: quantization_config's targets must be a list, not {targets!r:.200}"
                )
            schemes |= dict.fromkeys(map(str, targets), _scheme(group, settings.get("format")))
        # A module's own name outranks a pattern, which outranks its class.
        ranked = sorted(schemes, key=lambda target: (target == "Linear", target.startswith("re:"), target))
        self.rules = [(_pattern(target), schemes[target]) for target in ranked]
        self.format = "+".join(sorted({scheme.format for scheme in schemes.values()})) or "int4"

    def layout(self, module: str, stored: StoredModule, outputs: int, inputs: int) -> Layout:
        return rule_for(module, self.rules).layout(module, stored, outputs, inputs)

    def read(
        self, module: str, tensors: Mapping[str, Tensor], part: Part, dtype: torch.dtype, device: torch.device
    ) -> tuple[Weight, Tensor | None]:
        return rule_for(module, self.rules).read(module, tensors, part, dtype, device)


def _scheme(group: Fields, default: str | None) -> Scheme:
    require(group, format=_FORMATS)
    name = (group.get("format") or default or _MIXED).lower()
    floats = section(group, "weights").get("type") == "float" if name == _MIXED else name in float_quantized.FORMATS
    return float_quantized.FloatQuantized(group) if floats else pack_quantized.PackQuantized(group)


def _pattern(target: str) -> re.Pattern[str]:
    return pattern("" if target == "Linear" else target[3:] if target.startswith("re:") else re.escape(target) + "$")
