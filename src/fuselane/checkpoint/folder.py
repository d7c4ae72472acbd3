"""A checkpoint's files, on disk or on the hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fuselane.errors import ArgumentTypeError, CheckpointError, NotFoundError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    *("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
]
_SMALL_FILES = [
    *("config.json", "generation_config.json", "quantize_config.json", "quant_config.json", INDEX),
    *TOKENIZER_FILES,
]


@dataclass(frozen=True, slots=True)
class Folder:
    """Holds every small file. A hub model's weights arrive on request, from the same commit."""

    path: Path
    repository: str | None = None

    @classmethod
    def find(cls, model: str | os.PathLike[str]) -> "Folder":
        path = as_path(model)
        if model and os.path.isdir(path):
            return cls(path)
        if os.path.isfile(path):
            raise NotFoundError(f"model {str(model)!r} is a file; give the folder of the checkpoint or ONNX export")
        if not isinstance(model, str) or model.startswith((".", "/", "~")):
            raise NotFoundError(f"model {str(model)!r} is not a folder")

        with _on_the_hub(f"model {model!r} is not a folder, and the hub did not supply it"):
            return cls(_fetch_small_files(model), model)

    def settings(self, name: str) -> dict[str, Any]:
        """An optional JSON file's content."""
        return read_json(self.path / name) if os.path.lexists(self.path / name) else {}

    def weight_files(self) -> list[Path]:
        names = [WEIGHTS] if (self.path / WEIGHTS).exists() or not (self.path / INDEX).exists() else self._shards()
        return [self._fetch(name) for name in names]

    def _shards(self) -> list[str]:
        homes = self.settings(INDEX).get("weight_map")
        if not (isinstance(homes, dict) and homes and all(isinstance(name, str) for name in homes.values())):
            raise CheckpointError(f"{self.path / INDEX} has no weight_map from tensor names to file names")
        names = sorted(set(homes.values()))
        for name in names:
            # Judged by name, not by where links lead: the hub's cache is made of links out of the folder.
            if Path(name).anchor or ".." in Path(name).parts or not name.endswith(".safetensors"):
                raise CheckpointError(f"{self.path / INDEX} names {name!r}, which is no safetensors file in its folder")
        return names

    def _fetch(self, name: str) -> Path:
        advice = "; only safetensors are read, as other formats can run code" if name == WEIGHTS else ""
        if self.repository is not None:
            from huggingface_hub import hf_hub_download

            with _on_the_hub(f"the hub did not supply {name} of {self.repository!r}{advice}"):
                return Path(hf_hub_download(self.repository, name, revision=self.path.name))
        if not (self.path / name).is_file():
            raise NotFoundError(f"{self.path / name} is missing{advice}")
        return self.path / name


def as_path(model: str | os.PathLike[str]) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise ArgumentTypeError(f"model must be a name or a path, not {type(model).__name__}")
    return Path(os.path.expanduser(model))


def read_text(path: Path) -> str:
    if not os.path.isfile(path):  # a link to a device would be read for ever
        raise NotFoundError(f"{path} is missing, or is not a file")
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"{path} cannot be read as UTF-8 text: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    return json_object(read_text(path), str(path), CheckpointError)


def json_object(text: str, source: str, refusal: type[Exception]) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refusal(f"{source} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise refusal(f"{source} must hold a JSON object, not a {type(content).__name__}")
    return content


def _fetch_small_files(repository: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):  # the hub's bar would appear on every start, even with all files cached
        def __init__(self, *arguments: Any, **options: Any):
            super().__init__(*arguments, **options | {"disable": True})

    return Path(snapshot_download(repository, allow_patterns=_SMALL_FILES, tqdm_class=Silent))


@contextmanager
def _on_the_hub(failure: str) -> Iterator[None]:
    from huggingface_hub import constants

    # A huge timeout is a way to ask for none, but past 24 days the client overflows as it connects.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 7 * 24 * 3600)
    try:
        yield
    except Exception as error:  # the hub client lets its HTTP library's errors through, and they share no base
        raise NotFoundError(f"{failure}: {' '.join(str(error).split())}") from error
