"""What ONNX Runtime can run, and where."""

from pathlib import Path
from typing import Any

import onnxruntime as ort
import torch

from fuselane.checkpoint import Checkpoint
from fuselane.engine import arguments
from fuselane.errors import ArgumentError, CheckpointError, UnsupportedError
from fuselane.onnx.folder import DTYPES, Export

_CUDA = "CUDAExecutionProvider"
_OLDEST = (1, 24)  # before it, a window held one key more


def placement(dtype: Any, device: Any) -> tuple[torch.dtype, torch.device]:
    """The default is a GPU only if the provider is there and takes the dtype."""
    if tuple(map(int, ort.__version__.split(".")[:2])) < _OLDEST:
        raise UnsupportedError(f"onnxruntime is {ort.__version__}; install {'.'.join(map(str, _OLDEST))} or later")
    place = arguments.device(device)
    if (chosen := arguments.dtype(dtype, torch.float16, place)) not in DTYPES.values():
        raise UnsupportedError(f"dtype is {dtype!r}; on ONNX Runtime use {' or '.join(DTYPES)}")
    if place.type == "cuda" and (refusal := _cuda_refusal(chosen)):
        if device is not None:
            raise UnsupportedError(f"device is {device!r}, but {refusal}, or use device='cpu'")
        return placement(dtype, "cpu")
    return chosen, place


def _cuda_refusal(dtype: torch.dtype) -> str | None:
    if _CUDA not in ort.get_available_providers():
        return "this onnxruntime has no CUDA provider; install onnxruntime-gpu in its place"
    return None if dtype == torch.float16 else "the CUDA provider's attention has no float32; export in float16"


def open_session(graph: Path, device: torch.device, options: ort.SessionOptions) -> ort.InferenceSession:
    """On as many threads as torch has."""
    options.intra_op_num_threads = torch.get_num_threads()
    provider, settings = (_CUDA, {"device_id": device.index}) if device.type == "cuda" else ("CPUExecutionProvider", {})
    try:
        session = ort.InferenceSession(graph, options, [(provider, settings)], enable_fallback=False)
    except Exception as error:  # its errors share no narrower base
        raise CheckpointError(f"onnxruntime cannot load {graph}: {error}") from error
    if provider not in session.get_providers():
        raise UnsupportedError("onnxruntime's CUDA provider did not start; check its CUDA version, or use device='cpu'")
    return session


def exported_format(checkpoint: Checkpoint, weights: str | None) -> str | None:
    """INT4 stays as it is. Every other stored format is widened to floats, so rounding to one would save nothing."""
    held = checkpoint.format(weights)
    if weights not in (None, "int4"):
        raise UnsupportedError(
            f"{weights} weights do not run on ONNX Runtime, which takes float and INT4 ones; "
            "use weights='int4', or runtime='torch'"
        )
    return "int4" if "int4" in (held or "").split("+") else None


def check_fixed(export: Export, weights: str | None, dtype: torch.dtype) -> None:
    """An export's formats were chosen when it was written."""
    for name, asked, held in ("weights", weights or export.weights, export.weights), ("dtype", dtype, export.dtype):
        if asked != held:
            raise ArgumentError(
                f"{name} is {asked!r}, but {export.path} was exported with {held!r}; leave it out, or export again"
            )
