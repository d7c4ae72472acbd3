"""The raw maxima of one model's attention, and their file."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.ops.forms import Maxima
from fuselane.quantize.settings import File
from fuselane.staging import staged

FORMAT = "fuselane-fp8-maxima"
VERSION = 1  # rises whenever an older fuselane would misread the file
HOW_TO_CALIBRATE = (
    "To calibrate, run `fuselane calibrate MODEL --text FILE --output SCALES`, "
    "or for a PyTorch module fuselane.quantize.measure"
)
_SMALLEST, _LARGEST = 1e-12, 1e12  # maxima whose scales attention takes


@dataclass(slots=True)
class Calibration:
    model: str  # its fingerprint
    maxima: dict[str, Maxima | None] = field(default_factory=dict)  # by module; None was left out on purpose
    path: Path | None = None  # where a config wants it saved

    def save(self, path: File | None = None) -> None:
        """Write a new file, whole or not at all. The default place is the config's `dump_stats_path`."""
        if not self.maxima:
            raise ArgumentError("there are no maxima yet; save after the `with` block of measure has ended")
        if (path := self.path if path is None else path) is None:
            raise ArgumentError("path is None, and no config gives a dump_stats_path; name a new file")
        maxima = {name: None if each is None else each._asdict() for name, each in self.maxima.items()}
        content = {"format": FORMAT, "version": VERSION, "model": self.model, "maxima": maxima}
        with staged(path) as file:
            file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def parse(cls, source: str, fields: dict[str, Any]) -> Self:
        if fields.get("format") != FORMAT:
            raise ArgumentError(f"{source} is not a file of fuselane's maxima")
        if (version := fields.get("version")) != VERSION:
            raise UnsupportedError(f"{source} has version {version!r:.80}, and this fuselane reads version {VERSION}")
        model, listed = fields.get("model"), fields.get("maxima")
        if not isinstance(model, str) or not isinstance(listed, dict):
            raise ArgumentError(f"{source} is damaged: it lacks its model or its maxima")
        maxima: dict[str, Maxima | None] = dict.fromkeys(listed)
        for name, each in listed.items():
            if each is not None:
                if not (isinstance(each, dict) and each.keys() == set(Maxima._fields)):
                    raise ArgumentError(f"{source} is damaged: {name!r} needs just {', '.join(Maxima._fields)}")
                maxima[name] = checked(source, name, Maxima(**each))
        return cls(model, maxima)


def checked(source: str, name: str, maxima: Maxima) -> Maxima:
    for part, value in maxima._asdict().items():
        if type(value) not in (int, float) or not _SMALLEST <= value <= _LARGEST:
            raise ArgumentError(
                f"{source} has {value!r:.80} as the maximum of {part} in {name!r}; "
                "a scale needs one from 1e-12 to 1e12, measured on real inputs"
            )
    return maxima


def fingerprint(weights: Iterable[tuple[str, Tensor]]) -> str:
    """From each weight's name and first row, which is quick and tells a fine-tuned model from its base.

    Floats keep only what both 16-bit dtypes hold, so a 16-bit checkpoint is the same in whatever dtype it is loaded.
    """
    digest = hashlib.sha256()
    for name, weight in sorted(weights, key=lambda item: item[0]):
        digest.update(name.encode())
        if not weight.is_meta:  # as offloaded ones are
            row = (weight[:1] if weight.ndim > 1 else weight).detach().cpu()
            digest.update((row.bfloat16().half() if row.is_floating_point() else row.long()).numpy().tobytes())
    return digest.hexdigest()
