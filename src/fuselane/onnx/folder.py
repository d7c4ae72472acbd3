"""An exported model on disk."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch

from fuselane.checkpoint import Tokenizer
from fuselane.checkpoint.folder import Folder, as_path, read_json
from fuselane.engine import arguments
from fuselane.errors import CheckpointError, NotFoundError, UnsupportedError
from fuselane.model.config import ModelConfig

FORMAT = 2  # rises whenever a folder and a fuselane of different ages would not work together as documented
MANIFEST, GRAPH, DATA = "fuselane.json", "model.onnx", "model.onnx.data"
DTYPES = {"float32": torch.float32, "float16": torch.float16}


@dataclass(frozen=True, slots=True)
class Export:
    """A folder with a graph, its weights, a manifest, and the tokenizer's files if the model has any."""

    path: Path
    config: ModelConfig
    end_tokens: frozenset[int]
    dtype: torch.dtype
    weights: str | None  # "int4", whether stored so or quantized on the way
    weight_bytes: int  # the size of DATA
    error: float = 0.0  # of the logits when it was checked, as a share of their spread

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        path = as_path(path)
        fields = read_json(path / MANIFEST)
        if (found := fields.get("format")) != FORMAT:
            raise UnsupportedError(
                f"{path / MANIFEST} has format {found!r}, and this fuselane reads format {FORMAT}; "
                "export the model again, or use the fuselane that wrote it"
            )
        try:
            sizes: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in fields["config"].items()}
            config = ModelConfig(**sizes)
            for name in "vocab_size", "hidden_size", "mlp_size", "heads", "kv_heads", "head_dim", "layers":
                arguments.whole(name, getattr(config, name))
            ends, dtype = frozenset(fields["end_tokens"]), DTYPES[fields["dtype"]]
            export = cls(path, config, ends, dtype, fields["weights"], int(fields["weight_bytes"]), fields["error"])
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path / MANIFEST} is damaged ({error!r}); export the model again") from error
        for file in path / GRAPH, path / DATA:
            if not file.is_file():
                raise NotFoundError(f"{file} is missing; copy the whole folder, or export the model again")
        if (size := (path / DATA).stat().st_size) != export.weight_bytes:
            raise CheckpointError(
                f"{path / DATA} has {size:,} bytes, not {export.weight_bytes:,}; copy or export the model again"
            )
        return export

    @property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.open(Folder(self.path))

    def write_manifest(self) -> None:
        fields: dict[str, Any] = {"format": FORMAT} | asdict(self)
        fields |= {"end_tokens": sorted(self.end_tokens), "dtype": str(self.dtype).removeprefix("torch.")}
        del fields["path"]
        (self.path / MANIFEST).write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")


def is_export(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and bool(model) and os.path.lexists(as_path(model) / MANIFEST)


def activation_type(weights: str | None, dtype: torch.dtype) -> torch.dtype:
    """What the linear layers multiply. A CPU's fast INT4 kernels round their inputs to 8 bits, block by block."""
    return torch.int8 if weights is not None and dtype == torch.float32 else dtype


def cache_names(tense: str, layer: int) -> tuple[str, str]:
    """Of the graph's inputs if `tense` is "past", and of its outputs if it is "present"."""
    return f"{tense}.{layer}.key", f"{tense}.{layer}.value"


def padded_head_dim(config: ModelConfig) -> int:
    """GroupQueryAttention rotates only heads of a multiple of 16."""
    return config.head_dim + -config.head_dim % 16
