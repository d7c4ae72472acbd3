"""Writing a compressed-tensors checkpoint, a layer at a time."""

import json
import shutil
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from fuselane.checkpoint.folder import INDEX, TOKENIZER_FILES, WEIGHTS, Folder
from fuselane.checkpoint.layout import head_norms, projections
from fuselane.checkpoint.packed.pack_quantized import settings_for, tensors_for
from fuselane.model.config import ModelConfig
from fuselane.model.llama import Layer

SHARD_BYTES = 4 << 30  # and so the most that waits in memory


class Writer:
    def __init__(self, path: Path, config: ModelConfig, dtype: torch.dtype):
        path.mkdir()
        self.path, self.config, self.dtype = path, config, dtype
        self.bytes = 0
        self._waiting: dict[str, Tensor] = {}
        self._homes: dict[str, str] = {}  # the shard of each tensor that is written

    def add(self, name: str, tensor: Tensor) -> None:
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        self._waiting[name] = tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        self.bytes += self._waiting[name].nbytes

    def add_layer(self, index: int, layer: Layer) -> None:
        if sum(tensor.nbytes for tensor in self._waiting.values()) >= SHARD_BYTES:
            self._flush(self._next_shard())
        for name, stored in head_norms(self.config, index).items():
            self.add(stored, getattr(layer, name).weight)
        for name, projection in projections(self.config, index).items():
            linear, edges = getattr(layer, name), pairwise(accumulate(projection.modules.values(), initial=0))
            if projection.norm:
                self.add(projection.norm, linear.norm.weight)
            for i, (module, span) in enumerate(zip(projection.modules, edges, strict=True)):
                rows = slice(i, None, 2) if projection.gated else slice(*span)
                for part, tensor in tensors_for(linear.weight, rows).items():
                    self.add(f"{module}.{part}", tensor)
                if projection.bias:
                    self.add(f"{module}.bias", linear.bias[rows])

    def finish(self, source: Folder, group_size: int, tied: bool) -> None:
        """Write what is left, with the source's settings and tokenizer."""
        if self._homes:
            self._flush(self._next_shard())
            self._write_json(INDEX, {"metadata": {"total_size": self.bytes}, "weight_map": self._homes})
        else:
            self._flush(WEIGHTS)
        changes = {"tie_word_embeddings": tied, "quantization_config": settings_for(group_size)}
        self._write_json("config.json", source.settings("config.json") | changes)
        for name in ("generation_config.json", *TOKENIZER_FILES):
            if (source.path / name).is_file():
                shutil.copyfile(source.path / name, self.path / name)
        for file in self.path.glob("*.safetensors"):  # the library makes them private, whatever the umask
            shutil.copymode(self.path / "config.json", file)

    def _next_shard(self) -> str:
        return f"model-{len(set(self._homes.values())) + 1:05}.safetensors"

    def _flush(self, name: str) -> None:
        try:
            save_file(self._waiting, self.path / name, {"format": "pt"})
        except SafetensorError as error:  # such as a full disk
            raise OSError(str(error)) from error
        self._homes |= dict.fromkeys(self._waiting, name)
        self._waiting = {}

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        (self.path / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
