"""Reading a graph that someone else wrote, and running graphs."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from fuselane.errors import ArgumentTypeError, CheckpointError, NotFoundError, UnsupportedError

Arrays = dict[str, np.ndarray]

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# Protobuf stops at 2 GiB. The rest is room for the nodes.
_INLINE_BYTES = 2**31 - 2**27


def find(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(f"source must be a path, not {type(source).__name__}")
    path = Path(os.path.expanduser(source)).absolute()
    if not os.path.isfile(path):
        raise NotFoundError(f"source {os.fspath(source)!r} is not a file; give an .onnx file")
    return path


def load(path: Path) -> ir.Model:
    """The graph, with its external data checked and left on disk."""
    try:
        model = ir.from_proto(onnx.load(path, format="protobuf", load_external_data=False))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except (DecodeError, ValueError, ir.serde.SerdeError) as error:
        raise CheckpointError(f"{path} is not an ONNX model, or is damaged: {error}") from error
    if not model.graph.outputs:
        raise CheckpointError(f"{path} is not an ONNX model: it holds no graph")

    folder = Path(os.path.realpath(path.parent))
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _check_data(tensor, folder, f"{path} keeps weights in {os.fspath(tensor.location)!r}")
            tensor.base_dir = folder
    return model


def _check_data(tensor: ir.ExternalTensor, folder: Path, subject: str) -> None:
    location = Path(tensor.location)
    if location.anchor or ".." in location.parts or "\0" in str(location):
        raise CheckpointError(f"{subject}, which is outside its folder")
    file = Path(os.path.realpath(folder / location))
    if not file.is_relative_to(folder):
        raise CheckpointError(f"{subject}, a link out of its folder; put a copy there instead")
    if not os.path.isfile(file):
        raise NotFoundError(f"{subject}, which is missing; put that file beside it")
    if file.stat().st_nlink > 1:
        raise CheckpointError(f"{subject}, a hard link, which ONNX does not follow; put a copy there instead")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise CheckpointError(f"{subject}, which is cut short")


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
            for attribute in (each for node in graph for each in node.attributes.values() if not each.is_ref()):
                if attribute.type == ir.AttributeType.TENSOR:
                    yield attribute.value
                elif attribute.type == ir.AttributeType.TENSORS:
                    yield from attribute.value


def save(model: ir.Model, path: Path) -> Path:
    """Weights go beside the graph if they came that way, or if they must."""
    tensors = list(_tensors(model))
    external = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    data = f"{path.name}.data" if external or sum(tensor.nbytes for tensor in tensors) > _INLINE_BYTES else None
    try:
        ir.save(model, path, "protobuf", data, size_threshold_bytes=1024, convert_attributes=data is not None)
    except ir.serde.SerdeError as error:
        raise CheckpointError("the source graph is damaged: it holds a name or a type that cannot be saved") from error
    return path


class Session:
    """ONNX Runtime on one graph. `subject` names the graph in errors."""

    def __init__(self, graph: Path | bytes, subject: str, device: str = "cpu", *, optimize: bool = True) -> None:
        self.subject = subject
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Idle threads would otherwise spin on after each run, at the cost of the next session.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # TF32 is on by default, and its rounding would hide a small fault.
        provider = (PROVIDERS[device], {"use_tf32": "0"} if device == "cuda" else {})
        try:
            self._session = onnxruntime.InferenceSession(graph, options, [provider], enable_fallback=False)
        except Exception as error:  # The runtime's errors share no narrower base.
            raise UnsupportedError(f"ONNX Runtime cannot load {subject}: {error}") from error
        if PROVIDERS[device] not in self._session.get_providers():
            raise UnsupportedError(f"ONNX Runtime cannot start its {device} provider; check its CUDA libraries")
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        try:
            return dict(zip(self._outputs, self._session.run(None, dict(feeds)), strict=True))
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in list(feeds.items())[:5])
            raise UnsupportedError(f"ONNX Runtime cannot run {self.subject} on {shapes}: {error}") from error
