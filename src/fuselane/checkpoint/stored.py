"""Weights from safetensors files."""

import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fuselane.checkpoint.layout import EMBEDDING, HEAD, Projection, matrix_shapes, tensor_shapes
from fuselane.checkpoint.packed.scheme import FLOATS, Layout, Scheme, Spec, StoredModule
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.kernels.problems import Norm
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear, Unfused, fuse

_MOST_MAPPED = 256 << 20  # bytes


class Entry(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Contents:
    """Where each tensor is, once it is certain that the files hold just what the config describes."""

    def __init__(self, files: list[Path], config: ModelConfig, scheme: Scheme | None):
        self.config, self.scheme, self.entries = config, scheme, _read_headers(files)
        self.packed: dict[str, Layout] = {}  # of each quantized module
        self._open, self._mapped = cache(safe_open), 0  # opening a file parses the entries of all its tensors
        specs = {name: Spec(shape) for name, shape in tensor_shapes(config).items()}
        if config.tied_embeddings and HEAD in self.entries:
            specs[HEAD] = specs[EMBEDDING]
            # safetensors' save_model keeps either name of a shared tensor.
            self.entries.setdefault(EMBEDDING, self.entries[HEAD])
        if scheme is not None:
            self._expect_packed(scheme, specs)
        self._check(specs, files[0].parent)

    @property
    def dtype(self) -> torch.dtype:
        return FLOATS[self.entries[EMBEDDING].dtype]

    def __getitem__(self, name: str) -> Tensor:
        """Files are mapped anew now and then, so that the pages already read leave the process."""
        tensor = self._open(self.entries[name].file, "pt").get_tensor(self.entries[name].name)
        self._mapped += tensor.nbytes
        if self._mapped > _MOST_MAPPED:
            self._open.cache_clear()
            self._mapped = 0
        return tensor

    def first_rows(self) -> Iterator[tuple[str, Tensor]]:
        """A sample of every tensor but the head, which a tied model may or may not store."""
        for file in {entry.file for entry in self.entries.values()}:
            with safe_open(file, "pt") as stored:
                for name, entry in self.entries.items():
                    if entry.file == file and name != HEAD:
                        whole = len(entry.shape) < 2
                        yield name, stored.get_tensor(entry.name) if whole else stored.get_slice(entry.name)[:1]

    def _expect_packed(self, scheme: Scheme, specs: dict[str, Spec]) -> None:
        def is_quantized(module: str) -> bool:
            return any(f"{module}.{mark}" in self.entries for mark in scheme.MARKS)

        for module in (name.removesuffix(".weight") for name in (EMBEDDING, HEAD)):
            if is_quantized(module):
                raise UnsupportedError(f"{module} is quantized; fuselane takes only the decoder's layers quantized")
        for module, shape in matrix_shapes(self.config).items():
            if not is_quantized(module):
                continue
            self.packed[module] = scheme.layout(module, self._module(module), *shape)
            del specs[f"{module}.weight"]
            specs |= {f"{module}.{name}": spec for name, spec in self.packed[module].specs.items()}
            # AutoGPTQ stores a bias of zeros where the model has none.
            if (bias := f"{module}.bias") in self.entries and bias not in specs and not self[bias].any():
                del self.entries[bias]

    def _module(self, module: str) -> StoredModule:
        def spec(name: str) -> Spec | None:
            entry = self.entries.get(f"{module}.{name}")
            return None if entry is None else Spec(entry.shape, (entry.dtype,))

        return StoredModule(spec, lambda name: self[f"{module}.{name}"])

    def _check(self, specs: dict[str, Spec], folder: Path) -> None:
        for name, entry in self.entries.items():
            if (spec := specs.get(name)) is None:
                continue
            if entry.dtype not in spec.dtypes:
                raise UnsupportedError(
                    f"{name} in {entry.file} is {entry.dtype}; fuselane reads {', '.join(spec.dtypes)}"
                )
            if entry.shape != spec.shape:
                raise CheckpointError(f"{name} in {entry.file} is {entry.shape}, but config.json implies {spec.shape}")
        if missing := {name for name, spec in specs.items() if spec.required} - self.entries.keys():
            raise CheckpointError(f"{folder} lacks {_some(missing)}, which config.json calls for")
        if extra := self.entries.keys() - specs.keys():
            raise CheckpointError(f"{folder} holds {_some(extra)}, for which config.json has no place")


def _read_headers(files: list[Path]) -> dict[str, Entry]:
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
    return entries


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class StoredWeights:
    """A Source that keeps each module's format: float stays float, and no quantized matrix is rounded again."""

    def __init__(self, contents: Contents, dtype: torch.dtype, device: torch.device):
        self.contents, self.dtype, self.device = contents, dtype, device

    def gain(self, name: str, size: int) -> Tensor:
        return self._read(name)

    def linear(self, projection: Projection, norm: Norm | None) -> Linear | Unfused:
        return fuse([self._module(module, projection, norm) for module in projection.modules], projection.gated)

    def embedding_and_head(self) -> tuple[Tensor, Tensor]:
        contents, embedding = self.contents, self._read(EMBEDDING)
        if contents.config.tied_embeddings:
            if HEAD not in contents.entries or torch.equal(contents[HEAD], contents[EMBEDDING]):
                return embedding, embedding
            warnings.warn(f"config.json ties {HEAD} to the embedding, but it differs: using it as stored", stacklevel=2)
        return embedding, self._read(HEAD)

    def _module(self, module: str, projection: Projection, norm: Norm | None) -> Linear:
        contents, part = self.contents, projection.parts[module]
        bias = self._read(f"{module}.bias", part.rows) if projection.bias else None
        if contents.scheme is None or module not in contents.packed:
            return Linear(self._read(f"{module}.weight", part.rows, part.columns), bias, norm)
        names = [name for name in contents.packed[module].specs if f"{module}.{name}" in contents.entries]
        tensors = {name: contents[f"{module}.{name}"] for name in names}
        weight, order = contents.scheme.read(module, tensors, part, self.dtype, self.device)
        if norm is not None and order is not None:
            norm = Norm(norm.weight[order], norm.eps)
        return Linear(weight, bias, norm, order=order)

    def _read(self, name: str, *spans: slice) -> Tensor:
        # Always a copy: the model must outlive any change to its files.
        return self.contents[name][spans].to(self.device, self.dtype, copy=True)
