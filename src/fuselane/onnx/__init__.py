"""ONNX graphs with fused attention, and running them on ONNX Runtime."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from fuselane.errors import UnsupportedError

if TYPE_CHECKING:
    from fuselane.onnx.exporter import export
    from fuselane.onnx.fusion import fuse

__all__ = ["export", "fuse"]

_HOMES = {"export": "fuselane.onnx.exporter", "fuse": "fuselane.onnx.fusion"}


def require_extra() -> None:
    """Call this before importing a module of this package."""
    if missing := [name for name in ("onnx_ir", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise UnsupportedError(f"ONNX support needs {', '.join(missing)}; run: pip install 'fuselane[onnx]'")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fuselane.onnx' has no attribute {name!r}")
    require_extra()
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
