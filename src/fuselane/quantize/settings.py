"""Which attention goes to FP8, and how its scales are chosen: the defaults, or Habana's QUANT_CONFIG file."""

import math
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fuselane.checkpoint.folder import json_object
from fuselane.engine import arguments
from fuselane.errors import ArgumentError, UnsupportedError

File = str | os.PathLike[str]

MODULE = "ModuleFusedSDPA"
_BACKOFF = 0.25  # the share of the encoding's range that the measured maximum takes; the rest is for what it missed
_CHOICES = {  # the default comes first
    "method": ("HOOKS",),
    "mode": ("QUANTIZE", "MEASURE"),
    "observer": ("maxabs",),
    "scale_method": ("maxabs_hw", "maxabs_pow2", "maxabs_arbitrary", "unit_scale"),
    "fp8_config": ("E4M3",),
}
_OLD_NAMES = {"whitelist": "allowlist", "blacklist": "blocklist"}
_KEYS = (*_CHOICES, "allowlist", "blocklist", "dump_stats_path")


class Selection(NamedTuple):
    types: tuple[str, ...] = ()
    names: tuple[re.Pattern[str], ...] = ()

    def has(self, name: str, kind: str = MODULE) -> bool:
        return kind in self.types or any(pattern.search(name) for pattern in self.names)


class Settings(NamedTuple):
    source: str = "the default"  # for messages
    mode: str | None = None  # None if there is no file
    scale_method: str = "maxabs_hw"
    allowlist: Selection = Selection()
    blocklist: Selection = Selection()
    stats: Path | None = None  # the file of maxima

    @classmethod
    def find(cls, config: File | None) -> "Settings":
        name, path = ("QUANT_CONFIG", ambient()) if config is None else ("config", config)
        return cls() if path is None else cls.parse(*read_object(name, path))

    @classmethod
    def parse(cls, source: str, fields: dict[str, Any]) -> "Settings":
        for old, new in _OLD_NAMES.items():
            if old in fields and new in fields:
                raise ArgumentError(f"{source} has both {new} and its old name, {old}; keep one")
        fields = {_OLD_NAMES.get(key, key): value for key, value in fields.items()}
        if unknown := [key for key in fields if key not in _KEYS]:
            raise UnsupportedError(f"{source} sets {', '.join(unknown):.200}; fuselane takes only {', '.join(_KEYS)}")
        chosen = {key: _choice(source, key, fields.get(key, choices[0])) for key, choices in _CHOICES.items()}
        allowlist, blocklist = (_selection(source, key, fields.get(key, {})) for key in ("allowlist", "blocklist"))
        if others := [kind for kind in allowlist.types if kind != MODULE]:
            raise UnsupportedError(f"{source} has {', '.join(others):.200} in allowlist; only {MODULE} goes to FP8")
        if not isinstance(prefix := fields.get("dump_stats_path", "stats"), str) or "\0" in prefix:
            raise ArgumentError(f"{source} has {prefix!r:.80} for dump_stats_path; use the start of a file's path")
        stats = Path(f"{prefix}_fuselane.json")  # Habana's own files, in their own format, have the same prefix
        return cls(source, chosen["mode"], chosen["scale_method"], allowlist, blocklist, stats)

    def require(self, mode: str) -> None:
        if self.mode not in (None, mode):
            raise ArgumentError(
                f"{self.source} has the mode {self.mode}, and this step needs {mode}; calibrate with a MEASURE file, "
                "then run with a QUANTIZE file that has the same dump_stats_path"
            )

    def select(self, names: Collection[str]) -> list[str]:
        if idle := [each.pattern for each in self.allowlist.names if not any(map(each.search, names))]:
            raise UnsupportedError(
                f"{self.source} has {idle[0]!r:.80} in allowlist, but only attention goes to FP8, "
                f"with names like {next(iter(names))!r}"
            )
        allowed = [name for name in names if self.allowlist.has(name) or self.allowlist == Selection()]
        if not (chosen := [name for name in allowed if not self.blocklist.has(name)]):
            raise ArgumentError(f"the allowlist and blocklist of {self.source} leave no attention to quantize")
        return chosen

    def scale(self, maximum: float, dtype: torch.dtype) -> float:
        """No hardware here favours certain powers of two, as Gaudi does, so maxabs_hw takes any."""
        exact = maximum / (torch.finfo(dtype).max * _BACKOFF)
        return exact if self.scale_method == "maxabs_arbitrary" else 2.0 ** math.ceil(math.log2(exact))


def ambient() -> str | None:
    return os.environ.get("QUANT_CONFIG") or None


def read_object(name: str, path: File) -> tuple[str, dict[str, Any]]:
    """What messages should call a JSON file, and its content."""
    text, source = arguments.text_file(name, path), f"{name} {os.fspath(path)!r}"
    return source, json_object(text, source, ArgumentError)


def _choice(source: str, key: str, value: object) -> str:
    for choice in _CHOICES[key]:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    raise UnsupportedError(f"{source} has {value!r:.80} for {key}; use {' or '.join(_CHOICES[key])}")


def _selection(source: str, key: str, value: Any) -> Selection:
    if not (
        isinstance(value, dict)
        and value.keys() <= set(Selection._fields)
        and all(isinstance(items, list) and all(isinstance(x, str) for x in items) for items in value.values())
    ):
        raise ArgumentError(f'{source} has {value!r:.80} for {key}; use {{"types": [...], "names": [...]}} of strings')
    try:
        return Selection(tuple(value.get("types", ())), tuple(map(re.compile, value.get("names", ()))))
    except re.error as error:
        raise ArgumentError(f"{source} has {error.pattern!r:.80} in {key}: no regular expression ({error})") from None
