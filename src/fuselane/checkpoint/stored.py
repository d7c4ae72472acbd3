"""Weights from safetensors files."""

import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fuselane.checkpoint.layout import EMBEDDING, HEAD, Projection, tensor_shapes
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.kernels.problems import Weight
from fuselane.model.config import ModelConfig

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Entry(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def read_headers(files: list[Path], config: ModelConfig) -> dict[str, Entry]:
    """Where each tensor is, once it is certain that the files hold just what the config describes."""
    entries: dict[str, Entry] = {}
    for file in files:
        try:
            with safe_open(file, "pt") as stored:
                slices = {name: stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118 (not a dict)
                found = {name: Entry(file, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{file} is cut short or is no safetensors file ({error}); fetch it again") from error
        if repeated := found.keys() & entries.keys():
            raise CheckpointError(f"{file} repeats {_some(repeated)} from another shard")
        # Older checkpoints carry RoPE tables, which the config determines.
        entries |= {name: entry for name, entry in found.items() if ".rotary_emb." not in name}

    shapes = tensor_shapes(config)
    if config.tied_embeddings and HEAD in entries:
        shapes[HEAD] = shapes[EMBEDDING]
        entries.setdefault(EMBEDDING, entries[HEAD])  # safetensors' save_model keeps either name of a shared tensor
    for name, entry in entries.items():
        if name in shapes and entry.dtype not in _FLOATS:
            raise UnsupportedError(f"{name} in {entry.file} is {entry.dtype}; fuselane reads {', '.join(_FLOATS)}")
        if entry.shape != shapes.get(name, entry.shape):
            raise CheckpointError(f"{name} in {entry.file} is {entry.shape}, but config.json implies {shapes[name]}")
    if missing := shapes.keys() - entries.keys():
        raise CheckpointError(f"{files[0].parent} lacks {_some(missing)}, which config.json calls for")
    if extra := entries.keys() - shapes.keys():
        raise CheckpointError(f"{files[0].parent} holds {_some(extra)}, for which config.json has no place")
    return entries


def float_dtype(entries: dict[str, Entry]) -> torch.dtype:
    return _FLOATS[entries[EMBEDDING].dtype]


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class StoredWeights:
    """A Source of float matrices. A reader of a packed format differs only in `weight`."""

    def __init__(self, entries: dict[str, Entry], config: ModelConfig, dtype: torch.dtype, device: torch.device):
        self.entries, self.config, self.dtype, self.device = entries, config, dtype, device

    def gain(self, name: str, size: int) -> Tensor:
        return self._read(name)

    def weight(self, projection: Projection) -> Weight:
        return self._fuse(projection, "weight")

    def bias(self, projection: Projection) -> Tensor:
        return self._fuse(projection, "bias")

    def embedding_and_head(self) -> tuple[Tensor, Tensor]:
        embedding = self._read(EMBEDDING)
        if self.config.tied_embeddings:
            if HEAD not in self.entries or torch.equal(self._map(HEAD), self._map(EMBEDDING)):
                return embedding, embedding
            warnings.warn(f"config.json ties {HEAD} to the embedding, but it differs: using it as stored", stacklevel=2)
        return embedding, self._read(HEAD)

    def _fuse(self, projection: Projection, kind: str) -> Tensor:
        parts = [self._read(f"{module}.{kind}") for module in projection.modules]
        if len(parts) == 1:
            return parts[0]
        return torch.stack(parts, 1).flatten(0, 1) if projection.gated else torch.cat(parts)

    def _read(self, name: str) -> Tensor:
        # Always a copy: the model must outlive any change to its files.
        return self._map(name).to(self.device, self.dtype, copy=True)

    def _map(self, name: str) -> Tensor:
        """The file is mapped anew for each tensor, so that the pages already read leave the process."""
        with safe_open(self.entries[name].file, "pt") as stored:
            return stored.get_tensor(self.entries[name].name)
