"""ONNX graphs with fused attention, and running them on ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fuselane.extras import require

if TYPE_CHECKING:
    from fuselane.onnx.exporter import export
    from fuselane.onnx.fusion import fuse

__all__ = ["export", "fuse"]

_HOMES = {"export": "fuselane.onnx.exporter", "fuse": "fuselane.onnx.fusion"}


def require_extra() -> None:
    """Call this before importing a module of this package."""
    require("onnx", "ONNX support", "onnx_ir", "onnxruntime", "onnxscript")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fuselane.onnx' has no attribute {name!r}")
    require_extra()
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
