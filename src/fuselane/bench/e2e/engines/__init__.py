"""The engines by name. Each is imported only in its own process, so none pays for another's libraries."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from fuselane import torchrun
from fuselane.bench.e2e.engines.base import Engine, Footprint, Setup
from fuselane.bench.rows import select
from fuselane.checkpoint import WEIGHT_FORMATS
from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.onnx.folder import is_export

__all__ = ["KINDS", "Engine", "Footprint", "Setup", "check", "choose", "load", "reads_checkpoint"]

STORED = "stored"


class Kind(NamedTuple):
    adapter: str  # module.Class, in this package
    package: str  # what must be installed
    formats: Sequence[str | None]  # the first is its default, and None is the model as stored
    options: dict[str, Any] | None = None  # for the adapter


_BITSANDBYTES = (None, "nf4", "int8")
KINDS = {
    "fuselane": Kind("ours.Fuselane", "fuselane", (None, *WEIGHT_FORMATS)),
    "fuselane-onnx": Kind("ours.Fuselane", "onnxruntime", (None, "int4"), {"runtime": "onnx"}),
    "transformers": Kind("transformers.Transformers", "transformers", _BITSANDBYTES),
    "transformers-compiled": Kind("transformers.Transformers", "transformers", (None,), {"compiled": True}),
    "transformers-flash": Kind("transformers.Transformers", "transformers", _BITSANDBYTES, {"flash": True}),
    "onnxruntime": Kind("onnxruntime.OnnxRuntime", "onnxruntime", (None, "int4", "int8")),
    "onnxruntime-genai": Kind("genai.GenAI", "onnxruntime-genai", (None, "int4")),
    "vllm": Kind("vllm.VLLM", "vllm", (None, "int4", "fp8")),
    **{
        f"vllm-{kernel}": Kind("vllm.VLLM", "vllm", ("int4",), {"kernel": kernel})
        for kernel in ("marlin", "machete", "humming")
    },
}


def choose(patterns: Sequence[str]) -> list[str]:
    """From NAME or NAME:FORMAT. A name may be a pattern, which stands for the installed engines that it matches."""
    present = [name for name, kind in KINDS.items() if find_spec(kind.package.replace("-", "_")) is not None]
    chosen = []
    for pattern, colon, weights in (text.partition(":") for text in patterns if text != "none"):
        if pattern in KINDS and pattern not in present:
            raise UnsupportedError(f"engine {pattern} is not installed; run: pip install {KINDS[pattern].package}")
        chosen += [name + colon + weights for name in select("engine", [pattern], present)]
    return list(dict.fromkeys(chosen))


def check(names: Sequence[str], setup: Setup) -> None:
    """Refuse now, before the work, a format that an engine lacks or an option that no engine takes."""
    kinds = {name.partition(":")[0] for name in names}
    if not names:
        raise ArgumentError("there is no engine to run; give one with --engine")
    for name in names:
        _configure(name, setup)
    if torchrun.count() > 1:
        if kinds != {"fuselane"} or setup.runtime != "torch":
            raise UnsupportedError(
                "only the engine fuselane, on torch, is split among ranks; time others without torchrun"
            )
        setup.own_config()
    exported = is_export(setup.graph)
    for flag, is_given, takers in [
        ("--runtime", setup.runtime != "torch", {"fuselane"}),
        (
            "--cache-tokens",
            setup.cache_tokens is not None,
            {name for name in KINDS if name.startswith(("fuselane", "vllm"))},
        ),
        ("this --onnx-model-path", setup.graph is not None, _graph_takers(setup)),
        ("--use_buffer_share", setup.share_buffers and not exported, {"onnxruntime"}),  # an export always shares
    ]:
        if is_given and kinds.isdisjoint(takers):
            raise ArgumentError(f"{flag} is for the engine {' or '.join(sorted(takers))}; add that, or leave it out")
    if "onnxruntime" in kinds and (setup.graph is None or exported):
        raise ArgumentError("engine onnxruntime runs another tool's export; give that file with --onnx-model-path")


def reads_checkpoint(name: str, setup: Setup) -> bool:
    return setup.graph is None or name.partition(":")[0] not in _graph_takers(setup)


def _graph_takers(setup: Setup) -> set[str]:
    if not is_export(setup.graph):
        return {"onnxruntime"}
    return {"fuselane-onnx", "fuselane"} if setup.runtime == "onnx" else {"fuselane-onnx"}


def _configure(name: str, setup: Setup) -> Setup:
    """With the weight format that this engine is to run. It is refused if the engine has none such."""
    kind, colon, given = name.partition(":")
    formats = KINDS[kind].formats
    weights = (None if given == STORED else given) if colon else setup.weights or formats[0]
    if weights == "int4" and not colon and "int4" not in formats:
        weights = "nf4"  # its own 4-bit format
    if weights not in formats:
        known = ", ".join(f"{kind}:{each or STORED}" for each in formats)
        raise ArgumentError(f"engine {kind} has no weights {given if colon else setup.weights!r}; use {known}")
    return replace(setup, weights=weights)


def load(name: str, setup: Setup) -> Engine:
    kind = KINDS[name.partition(":")[0]]
    module, adapter = kind.adapter.split(".")
    return getattr(import_module(f"{__name__}.{module}"), adapter)(_configure(name, setup), **kind.options or {})
