"""A model that is described but not yet loaded."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from fuselane.checkpoint.arena import Arena
from fuselane.checkpoint.config import DTYPES, end_tokens, parse_config, refuse_unless, stored_dtype
from fuselane.checkpoint.folder import Folder, as_path, read_json
from fuselane.checkpoint.formats import weight_format
from fuselane.checkpoint.layout import Source, assemble, matrix_parts, tensor_shapes
from fuselane.checkpoint.packed import Scheme, find_scheme
from fuselane.checkpoint.presets import PRESETS
from fuselane.checkpoint.stored import Contents, StoredWeights
from fuselane.checkpoint.tokenizer import Tokenizer
from fuselane.errors import ArgumentError, ArgumentTypeError, NotFoundError, OutOfMemoryError
from fuselane.model.config import ModelConfig
from fuselane.model.llama import Llama
from fuselane.model.shard import WHOLE, Shard
from fuselane.ops.device import free_memory


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """Opening one reads only small files; `load` reads or draws the weights."""

    config: ModelConfig
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int]
    dtype: torch.dtype  # as stored
    folder: Folder | None = None  # None has random weights
    scheme: Scheme | None = None  # None is stored as floats

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "Checkpoint":
        """From a folder, or else a name on the hub."""
        folder = Folder.find(model)
        fields = read_json(folder.path / "config.json")
        config, scheme, tokenizer = parse_config(fields), find_scheme(fields, folder), Tokenizer.open(folder)
        ends = end_tokens(fields, folder.settings("generation_config.json"))
        if tokenizer is not None and tokenizer.end_token is not None:
            ends |= {tokenizer.end_token}
        dtype = stored_dtype(fields) or Contents(folder.weight_files(), config, scheme).dtype
        return cls(config, tokenizer, ends, dtype, folder, scheme)

    @classmethod
    def random(cls, model: str | os.PathLike[str] | Mapping[str, Any]) -> "Checkpoint":
        """From a preset's name, or a config.json: its path, its folder or its content."""
        fields = model if isinstance(model, Mapping) else preset_or_file(model)
        refuse_unless(fields, "quantization_config", ())
        return cls(parse_config(fields), None, end_tokens(fields, {}), stored_dtype(fields) or torch.bfloat16)

    def contents(self) -> Contents:
        """The stored tensors. A hub model's are downloaded now."""
        assert self.folder is not None
        return Contents(self.folder.weight_files(), self.config, self.scheme)

    def format(self, weights: str | None) -> str | None:
        """The name of the format in which the decoder's matrices will be held. None is float."""
        weight_format(weights)
        if self.scheme is None:
            return weights
        if weights is not None:
            raise ArgumentError(f"weights is {weights!r}, but this model is already quantized; leave weights out")
        return self.scheme.format

    def weight_bytes(self, weights: str | None, dtype: torch.dtype, shard: Shard = WHOLE) -> int:
        """What the loaded weights will occupy."""
        self.format(weights)
        config, matrix_bytes = self.config, weight_format(weights).matrix_bytes
        packed = {} if self.scheme is None else self.contents().packed
        size = sum(map(math.prod, tensor_shapes(shard.config(config)).values())) * dtype.itemsize
        for module, part in matrix_parts(config, shard).items():
            held = packed[module].nbytes(part, dtype) if module in packed else matrix_bytes(*part.shape, config, dtype)
            size += held - math.prod(part.shape) * dtype.itemsize
        return size

    def load(
        self,
        weights: str | None,
        dtype: torch.dtype,
        device: torch.device | str,
        max_context: int,
        shard: Shard = WHOLE,
    ) -> Llama:
        """The model on `device`. Files and memory are checked before anything large is allocated."""
        chosen, device = weight_format(weights), torch.device(device)
        if dtype not in DTYPES.values():
            raise ArgumentTypeError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        if type(max_context) is not int or not 1 <= max_context <= self.config.max_context:
            raise ArgumentError(f"max_context must be from 1 to {self.config.max_context}, not {max_context!r}")
        if (table := 10 * max_context * self.config.head_dim) > free_memory(device):  # while it is computed
            raise OutOfMemoryError(f"RoPE for {max_context:,} tokens needs {table / 1e9:,.2f} GB; lower max_context")
        config = replace(self.config, max_context=max_context)

        needed, free = self.weight_bytes(weights, dtype, shard), free_memory(device)
        if needed > free:
            smaller = ""
            if weights is None and self.scheme is None:
                smaller = f"; weights='int4' needs {self.weight_bytes('int4', dtype, shard) / 1e9:,.2f} GB"
            raise OutOfMemoryError(
                f"the weights need {needed / 1e9:,.2f} GB, but {device} has {free / 1e9:,.2f} GB free{smaller}"
            )
        source: Source
        if self.folder is None:
            source, converter = chosen.random(config, dtype, device), None
        else:
            source, converter = StoredWeights(self.contents(), dtype, device), chosen.converter
        ends = (1 if config.tied_embeddings else 2) * config.vocab_size * config.hidden_size * dtype.itemsize
        try:
            return assemble(
                config, source, shard, converter, Arena(needed - ends, device) if device.type == "cuda" else None
            )
        except torch.OutOfMemoryError:
            pass  # raised outside this block, or the error would keep the half-built model alive
        raise OutOfMemoryError(f"{device} ran out of memory while loading {needed / 1e9:,.2f} GB of weights")


def preset_or_file(model: str | os.PathLike[str]) -> Mapping[str, Any]:
    """The content of a config.json."""
    path = as_path(model)
    if isinstance(model, str) and model in PRESETS:
        return PRESETS[model]
    if not model or not os.path.exists(path):
        raise NotFoundError(f"model {str(model)!r} is neither a config.json nor a preset: {', '.join(PRESETS)}")
    return read_json(path / "config.json" if path.is_dir() else path)
