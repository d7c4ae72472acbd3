"""Exported models, fused, against the torch models that they came from."""

import numpy as np
import pytest
import torch

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

import onnx
import onnxruntime

from fuselane.onnx import fuse
from tests.onnx.exports import export, tiny
from tests.onnx.written import nodes, normal, session

IDS = np.array([[5, 9, 2, 7, 11], [8, 3, 1, 6, 4]])


def feeds(graph, ids, mask, past=None):
    mask = np.array(mask)
    given = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]}
    caches = [each for each in graph.get_inputs() if each.name.startswith("past")]
    if past is None:
        past = [np.zeros((len(ids), each.shape[1], 0, each.shape[3]), np.float32) for each in caches]
    given |= {each.name: array for each, array in zip(caches, past, strict=True)}
    return {each.name: given[each.name] for each in graph.get_inputs()}


def assert_rows_equal_solo_runs(model, output, ids, mask, tolerance=2e-5):
    for row, real in enumerate(np.array(mask, bool)):
        with torch.no_grad():
            solo = model(torch.tensor(ids[row, real])[None])[0][0]
        np.testing.assert_allclose(output[row, real], solo.float(), atol=tolerance * solo.abs().max().item())


def fused(folder, model, *, dynamo=False, cache=True, opset=18, **options):
    source = export(model, folder / "in.onnx", dynamo=dynamo, cache=cache, positions=cache, opset=opset)
    return fuse(source, folder / "out.onnx", **options), folder / "out.onnx"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tiny("llama", "sdpa", attention_bias=True)
    _, path = fused(tmp_path_factory.mktemp("llama"), model)
    return model, session(path)


@pytest.mark.parametrize(
    ("family", "attention", "dynamo", "opset"),
    [
        *((family, attention, False, 18) for family in ("llama", "gpt2", "bert") for attention in ("eager", "sdpa")),
        # Each of these exports takes seconds.
        ("llama", "eager", True, 18),
        ("llama", "sdpa", True, 23),
        ("gpt2", "sdpa", True, 18),
        ("bert", "eager", True, 18),
    ],
)
def test_every_layer_fuses(tmp_path, family, attention, dynamo, opset):
    count = 1 if dynamo else 2
    model = tiny(family, attention, num_hidden_layers=count)
    report, path = fused(tmp_path, model, dynamo=dynamo, cache=family != "bert", opset=opset)

    operator = "GroupQueryAttention" if family == "llama" else "MultiHeadAttention"
    assert report.fused == report.found == len(nodes(path, operator)) == count
    assert not any(nodes(path, name) for name in ("Softmax", "Attention", "Neg"))
    assert all(node["kv_num_heads"] == 2 for node in nodes(path, "GroupQueryAttention"))
    onnx.checker.check_model(path)
    before, after = onnx.load(tmp_path / "in.onnx").graph, onnx.load(path).graph
    for old, new in zip([*before.input, *before.output], [*after.input, *after.output], strict=True):
        assert (old.name, old.type) == (new.name, new.type)

    graph = session(path)
    masks = [[[1, 1, 0, 0, 0], [1] * 5], *([[[0, 0, 1, 1, 1], [1, 0, 1, 1, 0]]] if family == "gpt2" else [])]
    for mask in masks:
        assert_rows_equal_solo_runs(model, graph.run(None, feeds(graph, IDS, mask))[0], IDS, mask)


def generate(graph, mask, shared):
    """A prompt of three tokens, then two decode steps."""
    buffers = [onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((2, 2, 32, 16), np.float32)) for _ in range(4)]
    outputs, past = [], None
    for start, end in ((0, 3), (3, 4), (4, 5)):
        given = feeds(graph, IDS[:, start:end].copy(), mask[:, :end], past)
        if shared:
            binding = graph.io_binding()
            for name in [name for name in given if not name.startswith("past")]:
                binding.bind_cpu_input(name, np.ascontiguousarray(given.pop(name)))
            binding.bind_output("output")
            for name, present, buffer in zip(given, graph.get_outputs()[1:], buffers, strict=True):
                binding.bind_ortvalue_input(name, buffer)
                binding.bind_ortvalue_output(present.name, buffer)
            graph.run_with_iobinding(binding)
            outputs.append(binding.copy_outputs_to_cpu()[0])
        else:
            output, *past = graph.run(None, given)
            outputs.append(output)
    return np.concatenate(outputs, axis=1)


@pytest.mark.parametrize("shared", [False, True])
def test_a_ragged_batch_decodes_as_its_rows_do_alone(llama, shared):
    model, graph = llama
    mask = np.array([[1, 1, 1, 1, 1], [1, 0, 0, 1, 1]])
    assert_rows_equal_solo_runs(model, generate(graph, mask, shared), IDS, mask)


def test_positions_taken_from_the_cache_survive_a_shared_buffer(tmp_path):
    model, mask = tiny("llama", "eager"), np.ones((2, 5), np.int64)
    fuse(export(model, tmp_path / "in.onnx", dynamo=False, cache=True), tmp_path / "out.onnx")
    assert_rows_equal_solo_runs(model, generate(session(tmp_path / "out.onnx"), mask, shared=True), IDS, mask)


@pytest.mark.parametrize(
    ("mask", "new", "past", "message"),
    [
        ([[1, 1, 1], [0, 0, 1]], 3, 0, "pad on the right"),
        ([[1, 1, 1], [0, 1, 1]], 1, 2, "pad on the right"),
        ([[1, 1, 1], [0, 0, 0]], 3, 0, "must start with a real token"),
        ([[1, 1, 1], [1, 0, 1]], 3, 0, "must have no gap"),
        ([[1, 1, 1], [1, 1, 0]], 1, 2, "must all be real"),
        ([[1, 1, 1, 1, 0]], 2, 3, "must all be real"),
        ([[1, 1, 1, 1, 1]], 1, 2, "wider than the past"),
        ([[1, 1, 1, 1, 1], [1, 0, 1, 1, 1]], 1, 4, "this graph's own present"),
        ([[1] * 6] * 2, 2, 4, "batch_size must be 1"),
    ],
)
def test_a_mask_that_lengths_cannot_express_fails_at_run_time(llama, mask, new, past, message):
    _, graph = llama
    cache = [normal(len(mask), 2, past, 16) for _ in range(4)]
    with pytest.raises(Exception, match=message):
        graph.run(None, feeds(graph, IDS[: len(mask), :new], mask, cache))


def test_any_padding_takes_left_padding(tmp_path):
    model, mask = tiny("llama", "sdpa"), [[0, 0, 1, 1, 1], [1] * 5]
    report, path = fused(tmp_path, model, any_padding=True)
    assert [layer.operator for layer in report.layers] == ["MultiHeadAttention"] * 2
    graph = session(path)
    assert_rows_equal_solo_runs(model, graph.run(None, feeds(graph, IDS, mask))[0], IDS, mask)


@pytest.mark.parametrize(
    ("family", "settings", "attributes"),
    [
        ("mistral", {"sliding_window": 2}, {"local_window_size": 2}),
        ("mistral", {"sliding_window": 100_000}, {"local_window_size": 100_000}),
        ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}, {"softcap": 2}),
        ("qwen3", {}, {"scale": 0.25}),
        ("phi", {"partial_rotary_factor": 0.5}, {}),
        ("gptj", {"rotary_dim": 8, "num_key_value_heads": 4}, {}),
    ],
)
def test_settings_carry_over(tmp_path, family, settings, attributes):
    model, mask = tiny(family, "eager", num_hidden_layers=1, **settings), [[1, 1, 1, 0, 0], [1] * 5]
    _, path = fused(tmp_path, model)
    [node] = nodes(path, "GroupQueryAttention")
    assert attributes.items() <= node.items()
    graph = session(path)
    assert_rows_equal_solo_runs(model, graph.run(None, feeds(graph, IDS, mask))[0], IDS, mask)


def test_each_layer_keeps_its_own_window(tmp_path):
    model = tiny("gemma2", "eager", head_dim=16, sliding_window=3, layer_types=["full_attention", "sliding_attention"])
    _, path = fused(tmp_path, model)
    assert [node.get("local_window_size") for node in nodes(path, "GroupQueryAttention")] == [None, 3]
    graph, mask = session(path), [[1, 1, 1, 0, 0], [1] * 5]
    assert_rows_equal_solo_runs(model, graph.run(None, feeds(graph, IDS, mask))[0], IDS, mask)
    _, *past = graph.run(None, feeds(graph, IDS[:1, :3], [[1, 0, 0]]))
    with pytest.raises(Exception, match="wider than the window"):
        graph.run(None, feeds(graph, IDS[:1, 3:4], [[1, 0, 0, 1]], past))


def test_a_gap_inside_a_passed_window_fails_at_run_time(tmp_path):
    graph = session(fused(tmp_path, tiny("mistral", "sdpa", num_hidden_layers=1, sliding_window=3))[1])
    _, *past = graph.run(None, feeds(graph, IDS[:1, :3], [[1, 0, 0]]))
    with pytest.raises(Exception, match="wider than the window"):
        graph.run(None, feeds(graph, IDS[:1, 3:4], [[1, 0, 0, 1]], past))


@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("gpt2", "eager")])
def test_fp16(tmp_path, family, attention):
    model, mask = tiny(family, attention, num_hidden_layers=1).half(), [[1, 1, 0, 0, 0], [1] * 5]
    report, path = fused(tmp_path, model)
    assert report.fused == 1
    graph = session(path)
    given = {name: a.astype(np.float16) if a.ndim == 4 else a for name, a in feeds(graph, IDS, mask).items()}
    assert_rows_equal_solo_runs(model.float(), graph.run(None, given)[0], IDS, mask, tolerance=1e-2)


@pytest.mark.gpu
@pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_on_cuda(tmp_path, family):
    report, path = fused(tmp_path, tiny(family, "eager").half(), cache=family != "bert", device="cuda")
    assert report.fused == 2
    if family == "llama":
        graph = onnxruntime.InferenceSession(path, providers=["CUDAExecutionProvider"])
        empty = [np.zeros((2, 2, 0, 16), np.float16)] * 4
        with pytest.raises(Exception, match="pad on the right"):
            graph.run(None, feeds(graph, IDS, [[0, 0, 1, 1, 1], [1] * 5], empty))
