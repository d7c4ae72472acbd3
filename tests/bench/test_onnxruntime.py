from dataclasses import replace

import pytest
import torch

pytest.importorskip("onnxruntime")

from fuselane.bench.e2e import engines
from fuselane.bench.e2e.workloads import Workload
from fuselane.checkpoint import Checkpoint
from fuselane.errors import ArgumentError
from tests.onnx.exports import export
from tests.tiny import save_tiny


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    import onnx_ir

    folder = tmp_path_factory.mktemp("tiny")
    model = save_tiny(folder, tokenizer=False, num_hidden_layers=1)
    graph = onnx_ir.load(export(model, folder / "model.onnx", dynamo=False, cache=True, positions=True))
    graph.graph.outputs[0].name = "logits"
    onnx_ir.save(graph, folder / "model.onnx")
    cpu = torch.device("cpu")
    return engines.Setup("tiny", Checkpoint.open(folder), torch.float32, cpu, graph=str(folder / "model.onnx"))


def test_another_tools_export_does_the_same_work(setup):
    ragged = Workload("ragged", (5, 40, 17), (9, 3, 12))
    ours, theirs = (engines.load(name, setup) for name in ("fuselane", "onnxruntime"))
    job = ragged.prompts(264), ragged.new_tokens, 0.0, lambda _: None
    assert theirs.generate(*job) == ours.generate(*job)
    assert (theirs.details()["backend"], theirs.details()["weights"]) == ("unfused", "float32")
    assert theirs.footprint().step == pytest.approx(ours.footprint().step, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": "int4"}, "has float weights"),
        ({"dtype": torch.float16}, "has a cache in torch.float32"),
        ({"share_buffers": True}, "needs GroupQueryAttention"),
    ],
)
def test_a_graph_that_is_not_what_was_asked_for_is_refused(setup, changes, message):
    with pytest.raises(ArgumentError, match=message):
        engines.load("onnxruntime", replace(setup, **changes))
