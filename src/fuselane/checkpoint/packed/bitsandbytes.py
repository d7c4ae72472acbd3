"""bitsandbytes' NF4 and FP4."""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fuselane.checkpoint.config import Fields
from fuselane.checkpoint.packed.scheme import Layout, Scheme, Spec, StoredModule, finite_scales, require
from fuselane.checkpoint.part import Part
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.kernels.codebooks import CODEBOOKS, levels
from fuselane.kernels.weights import Int4Weight
from fuselane.model import codebook

_STATES = {f"weight.quant_state.bitsandbytes__{name}": name for name in CODEBOOKS}
# For the sake of sharded training, the codes' bytes may be stored as any of these. Each is given with its size.
_STORAGE = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_BYTES, _SINGLE = ("U8",), ("F32",)


class _State(NamedTuple):
    """A module's own settings, which are stored as JSON in a tensor of bytes."""

    name: str  # of that tensor
    codebook: str
    shape: tuple[int, ...]
    block: int
    nested_block: int | None  # with double quantization, the scales are 8-bit codes, in blocks of this many
    offset: float  # and this is added to each once it is decoded


class Bitsandbytes(Scheme):
    """Codes fill the flattened matrix two to a byte, the high nibble first.

    Each module describes itself. The rest of quantization_config is about how to round and run a float model.
    """

    MARKS = ("weight.absmax", *_STATES)

    def __init__(self, settings: Fields):
        require(settings, load_in_8bit=(False,), _load_in_8bit=(False,), bnb_4bit_quant_type=tuple(CODEBOOKS))
        self.format = (settings.get("bnb_4bit_quant_type") or "fp4").lower()

    def layout(self, module: str, stored: StoredModule, outputs: int, inputs: int) -> Layout:
        state = _state(module, {name: stored.tensor(name) for name in _STATES if stored.spec(name)})
        if state.shape != (outputs, inputs):
            raise CheckpointError(f"{module}.weight is {state.shape}, but config.json implies {(outputs, inputs)}")
        group = codebook.group_size(inputs, state.block)
        blocks, codes = -(-outputs * inputs // state.block), stored.spec("weight")
        unit = _STORAGE.get(codes.dtypes[0], 1) if codes else 1
        specs = {
            "weight": Spec((outputs * inputs // 2 // unit, 1), tuple(_STORAGE)),
            "weight.absmax": Spec((blocks,), _BYTES if state.nested_block else _SINGLE),
            "weight.quant_map": Spec((16,), _SINGLE),
            state.name: Spec(tuple(stored.tensor(state.name).shape), _BYTES),
        }
        if state.nested_block:
            specs["weight.nested_absmax"] = Spec((-(-blocks // state.nested_block),), _SINGLE)
            specs["weight.nested_quant_map"] = Spec((256,), _SINGLE)
        return Layout(specs, lambda part, _: codebook.packed_bytes(*part.shape, part.int4_group(group)))

    def read(
        self, module: str, tensors: Mapping[str, Tensor], part: Part, dtype: torch.dtype, device: torch.device
    ) -> tuple[Int4Weight, None]:
        state, table, scales = _state(module, tensors), tensors["weight.quant_map"], tensors["weight.absmax"]
        # Some of bitsandbytes' kernels read this table and others their own, so another would have no one meaning.
        if not torch.allclose(table, levels(state.codebook, table.device), rtol=0, atol=1e-6):
            raise UnsupportedError(f"{module}.weight.quant_map is not the table of {state.codebook}, the only one read")
        if state.nested_block:
            outer = tensors["weight.nested_absmax"][
                torch.arange(len(scales), device=scales.device) // state.nested_block
            ]
            scales = tensors["weight.nested_quant_map"][scales.int()] * outer + state.offset
        scales = finite_scales(module, scales.to(device), torch.float32)
        scales, group = codebook.by_group(scales, part.outputs, part.inputs, state.block)
        codes = part.unpack(tensors["weight"].flatten().view(torch.uint8).view(part.outputs, -1), _nibbles, device)
        size = part.int4_group(group)
        return Int4Weight.pack_codebook(codes, part.of_groups(scales, group, size), state.codebook, size), None


def _nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs >> 4, pairs & 15], 2).flatten(1)


def _state(module: str, tensors: Mapping[str, Tensor]) -> _State:
    if len(names := [name for name in _STATES if name in tensors]) != 1:
        raise CheckpointError(f"{module} must have one of {' and '.join(_STATES)}, and has {len(names)}")
    [name] = names
    try:
        fields = json.loads(bytes(tensors[name].tolist()))
        nested = "nested_blocksize" in fields
        blocks = [fields["blocksize"], *([fields["nested_blocksize"]] if nested else [])]
        offset, shape = float(fields["nested_offset"]) if nested else 0.0, tuple(fields["shape"])
        if not all(type(block) is int and 0 < block < 1 << 16 for block in blocks) or not math.isfinite(offset):
            raise ValueError(f"its block sizes are {blocks!r:.80}, and its offset is {offset}")
        if fields["quant_type"] != _STATES[name]:
            raise ValueError(f"its quant_type is {fields['quant_type']!r:.80}")
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{module}.{name} is damaged: {reason}") from error
    if nested and (kind := fields.get("nested_dtype")) != "float32":
        raise UnsupportedError(f"{module}.{name} has nested_dtype {kind!r:.80}; fuselane takes 'float32'")
    return _State(name, _STATES[name], shape, blocks[0], blocks[1] if nested else None, offset)
