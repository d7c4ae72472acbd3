"""An export's weights come from its own folder. ONNX Runtime enforces that, in every version that fuselane takes."""

import pytest

pytest.importorskip("onnxruntime")

import onnx

from fuselane import LLM
from fuselane.errors import CheckpointError
from fuselane.onnx import export
from fuselane.onnx.folder import DATA, GRAPH
from tests.tiny import save_tiny


def test_a_graph_cannot_read_outside_its_folder(tmp_path):
    save_tiny(tmp_path, tokenizer=False)
    folder, outside = export(tmp_path, tmp_path / "export").path, tmp_path / DATA
    outside.write_bytes((folder / DATA).read_bytes())
    (folder / "link").symlink_to(outside)
    graph = onnx.load(folder / GRAPH, load_external_data=False)
    entries = [entry for tensor in graph.graph.initializer for entry in tensor.external_data if entry.key == "location"]
    for location in f"../{DATA}", str(outside), "link":
        for entry in entries:
            entry.value = location
        (folder / GRAPH).write_bytes(graph.SerializeToString())
        with pytest.raises(CheckpointError, match="External data path"):
            LLM(folder, runtime="onnx", device="cpu")
