"""Standing in for the `flash_attn` package, to `import` and to those who look for it first."""

import re
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any

from fuselane.errors import UnsupportedError

VERSION = "2.8.3"  # the release whose interface this is

_PACKAGE = "fuselane.flash_attn"
_MODULES = "flash_attn_interface", "bert_padding", "layers", "layers.rotary", "ops", "ops.triton", "ops.triton.rotary"
_METADATA = {
    "METADATA": f"Metadata-Version: 2.1\nName: flash-attn\nVersion: {VERSION}\nSummary: Provided by fuselane\n",
    "top_level.txt": "flash_attn\n",
}


def install() -> None:
    """Make `import flash_attn` give this package, in this process. Call it before importing code that does so.

    `importlib.util.find_spec` and `importlib.metadata` then find it too. Nothing is written to disk.
    """
    package = import_module(_PACKAGE)
    present = sys.modules.get("flash_attn")
    if present is package:
        return
    if present is not None:
        raise UnsupportedError(f"{present!r} is already imported; call install() before anything imports flash_attn")
    sys.modules["flash_attn"] = package
    sys.modules.update({f"flash_attn.{name}": import_module(f"{_PACKAGE}.{name}") for name in _MODULES})
    sys.meta_path.insert(0, _Finder())
    _tell_transformers()


def _tell_transformers() -> None:
    """transformers lists the installed packages once, as early as its own import, and remembers each answer."""
    if (module := sys.modules.get("transformers.utils.import_utils")) is None:
        return
    names = vars(module)
    names.get("PACKAGE_DISTRIBUTION_MAPPING", {})["flash_attn"] = ["flash-attn"]
    for name, value in names.items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(value, "cache_clear"):
            value.cache_clear()


class _Distribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _METADATA.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


class _Finder(DistributionFinder):
    def find_spec(self, *_: Any, **__: Any) -> None:
        """The modules are already in `sys.modules`."""

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        if context is None or context.name is None or re.fullmatch(r"flash[-_.]attn", context.name, re.IGNORECASE):
            yield _Distribution()
