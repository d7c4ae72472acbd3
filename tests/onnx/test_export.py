import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("onnxruntime")

import onnx_ir as ir
import onnxruntime as ort

from fuselane import LLM
from fuselane.bench import reference
from fuselane.checkpoint import Checkpoint
from fuselane.cli import main
from fuselane.errors import ArgumentError, CheckpointError, NotFoundError, UnsupportedError
from fuselane.onnx import export, graph
from fuselane.staging import staged
from tests.makers import fp8_group, save_bitsandbytes, save_compressed
from tests.packed import save_packed
from tests.tiny import FAMILIES, save_tiny

TEXTS = [[7], list(range(30, 35)), list(range(100, 160)), list(range(17))]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "heads of 10": ("qwen3", {"head_dim": 10}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "one windowed layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return folder, save_tiny(folder, tie_word_embeddings=True)


@pytest.fixture
def exported(source, tmp_path):
    return export(source[0], tmp_path / "out").path


def on_cpu(folder, **options):
    return LLM(folder, runtime="onnx", device="cpu", **options)


def expected_logits(model, text):
    with torch.no_grad():
        return model(torch.tensor([text])).logits[0]


@pytest.mark.parametrize(("family", "overrides"), VARIANTS.values(), ids=VARIANTS)
def test_an_export_agrees_with_transformers(tmp_path, family, overrides):
    model = save_tiny(tmp_path / "source", family, tokenizer=False, **overrides)
    llm = on_cpu(export(tmp_path / "source", tmp_path / "out").path)
    for text, logits in zip(TEXTS, llm.logits(TEXTS), strict=True):
        torch.testing.assert_close(logits, expected_logits(model, text), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("weights", "dtype", "allowed"), [(None, "float16", 0.005), ("int4", "float16", 0.005), ("int4", "float32", 0.04)]
)
@pytest.mark.parametrize("tied", [False, True])
def test_smaller_formats_agree_with_their_own_weights(tmp_path, weights, dtype, allowed, tied):
    save_tiny(tmp_path / "source", "qwen2", tokenizer=False, tie_word_embeddings=tied, hidden_size=96)
    llm = on_cpu(export(tmp_path / "source", tmp_path / "out", weights=weights, dtype=dtype).path)
    model = Checkpoint.open(tmp_path / "source").load(weights, getattr(torch, dtype), "cpu", 64)
    assert (llm.weights, llm.dtype) == (weights, model.dtype)
    for text, logits in zip(TEXTS, llm.logits(TEXTS), strict=True):
        expected = reference.logits(model, text, len(text))
        assert (logits - expected).norm() < allowed * expected.norm()


@pytest.mark.parametrize("zero", [None, 8, 16])
def test_int4_codes_are_kept_exactly(source, zero):
    model = Checkpoint.open(source[0]).load("int4", torch.float32, "cpu", 64)
    for layer in model.layers if zero else []:
        layer.down.weight.groups[..., 1] = zero
    session = ort.InferenceSession(ir.to_proto(graph.build(model, int8=False)).SerializeToString())
    logits = run(session, [TEXTS[3]], [0])["logits"]
    torch.testing.assert_close(torch.tensor(logits), reference.logits(model, TEXTS[3], 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("awq", {"skip": ["0.mlp.up"]}),
        ("compressed-tensors", {"act_order": True}),
        ("gptq", {"act_order": True, "apart": ["k_proj", "gate"], "attention_bias": True, "mlp_bias": True}),
    ],
)
def test_a_quantized_checkpoint_keeps_its_weights(tmp_path, method, options):
    model = save_packed(tmp_path / "source", method, **options)
    llm = on_cpu(export(tmp_path / "source", tmp_path / "out", dtype="float16").path)
    logits, expected = llm.logits(TEXTS[3])[0], expected_logits(model, TEXTS[3])
    assert llm.weights == "int4"
    assert (logits - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("name", ["nf4", "fp4", "fp8"])
@pytest.mark.parametrize(("dtype", "allowed"), [("float32", 1e-5), ("float16", 0.005)])
def test_other_stored_formats_are_widened_to_floats(tmp_path, name, dtype, allowed):
    folder = tmp_path / "source"
    model = save_compressed(folder, fp8_group()) if name == "fp8" else save_bitsandbytes(folder, {"quant_type": name})
    llm = on_cpu(export(folder, tmp_path / "out", dtype=dtype).path)
    logits, expected = llm.logits(TEXTS[3])[0], expected_logits(model, TEXTS[3])
    assert llm.weights is None
    assert (logits - expected).norm() < allowed * expected.norm()


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_layer_has_one_attention_and_a_tied_matrix_is_stored_once(source, tmp_path, weights):
    model = ir.load(export(source[0], tmp_path / "out", weights=weights).path / "model.onnx")
    kinds = [node.op_type for node in model.graph]
    assert (kinds.count("GroupQueryAttention"), kinds.count("MatMulNBits" if weights else "Gemm")) == (2, 9)
    tensors = [value.const_value for value in model.graph.initializers.values()]
    matrices = [tensor for tensor in tensors if tensor.shape.dims[:1] == (264,) and tensor.size > 264]
    assert sum(matrix.size for matrix in matrices) == 264 * 64
    assert {x.location for x in matrices} == {"model.onnx.data"}  # outside the graph, so no limit of 2 GiB applies


def test_greedy_steps_choose_as_the_whole_8_bit_head_would(tmp_path):
    save_tiny(tmp_path / "source", tokenizer=False, vocab_size=4000, hidden_size=96)
    llm = on_cpu(export(tmp_path / "source", tmp_path / "out", weights="int4").path)
    prompts = [[token] for token in range(200)]
    chosen = torch.tensor([completion.token_ids for completion in llm.generate(prompts, max_new_tokens=1)])
    logits = torch.cat(llm.logits(prompts))
    assert (logits.amax(1, keepdim=True) - logits.gather(1, chosen)).max() < 0.005


def run(session, texts, past_lengths, cache=None):
    """As a user of the bare graph would, with no shared buffer."""
    lengths = np.array([len(text) for text in texts])
    feed = {"token_ids": np.concatenate(texts), "new_lengths": lengths, "past_lengths": np.array(past_lengths)}
    feed |= {"wanted": lengths.cumsum() - 1, "greedy": np.array([False])}
    for name in [x.name for x in session.get_inputs() if x.name.startswith("past.")]:
        feed[name] = cache[name.replace("past", "present")] if cache else np.zeros((len(texts), 2, 0, 16), np.float32)
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, feed), strict=True))


def test_the_bare_graph_decodes_a_ragged_batch(source, exported):
    session, texts = ort.InferenceSession(exported / "model.onnx"), [[5], [1, 2, 3]]
    outputs = run(session, texts, [0, 0])
    for token in 8, 9:
        outputs = run(session, [[token]] * 2, [len(text) for text in texts], outputs)
        texts = [[*text, token] for text in texts]
        expected = torch.stack([expected_logits(source[1], text)[-1] for text in texts])
        torch.testing.assert_close(torch.tensor(outputs["logits"]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("new", "past"), [([2, 2], [4, 4]), ([6, 2], [0, 4])])
def test_the_bare_graph_refuses_a_batch_of_chunks_on_a_past(exported, new, past):
    session = ort.InferenceSession(exported / "model.onnx")
    cache = run(session, [[1] * 4] * 2, [0, 0])
    with pytest.raises(Exception, match="batch_size must be 1"):
        run(session, [[1] * count for count in new], past, cache)


def test_the_bare_graph_stays_within_a_rotary_table_shorter_than_its_cache(source, tmp_path):
    session = ort.InferenceSession(export(source[0], tmp_path / "out", max_context=16).path / "model.onnx")
    cache = {x.name: np.zeros((1, 2, 32, 16), np.float32) for x in session.get_outputs()}
    text = list(range(16))
    logits = torch.tensor(run(session, [text], [0], cache)["logits"])
    torch.testing.assert_close(logits, expected_logits(source[1], text)[-1:], atol=1e-4, rtol=1e-4)
    with pytest.raises(Exception, match="cos_cache"):
        run(session, [[*text, 16]], [0], cache)


def test_a_wrong_graph_is_caught_and_nothing_is_written(tmp_path, monkeypatch):
    save_tiny(tmp_path / "source", "mistral", tokenizer=False)
    attend = graph._Builder.attend
    monkeypatch.setattr(graph._Builder, "attend", lambda s, i, layer, x: attend(s, i, replace(layer, window=25), x))
    with pytest.raises(CheckpointError, match="differ from the torch runtime's"):
        export(tmp_path / "source", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_an_export_never_replaces_anything(source, exported):
    before = sorted(source[0].iterdir())
    for taken in source[0], source[0] / "config.json", exported:
        with pytest.raises(ArgumentError, match="already exists"):
            export(source[0], taken)
    assert sorted(source[0].iterdir()) == before


def test_staged_files_move_together_or_not_at_all(tmp_path):
    def write(name):
        with staged(tmp_path / name) as temporary:
            temporary.write_text(name)
            temporary.with_name("data").write_text(name)

    write("first")
    with pytest.raises(ArgumentError, match="data' already exists"):
        write("second")
    with pytest.raises(ArgumentError, match="cannot write"):
        write("first/inside")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"first": "first", "data": "first"}


@pytest.mark.parametrize(
    ("file", "change", "error", "message"),
    [
        ("model.onnx.data", None, NotFoundError, "model.onnx.data is missing"),
        ("model.onnx.data", lambda data: data[:-1], CheckpointError, "bytes, not"),
        ("model.onnx", lambda data: b"<html>", CheckpointError, "cannot load"),
        ("fuselane.json", lambda data: data.replace(b'"format": 2', b'"format": 9'), UnsupportedError, "format 9"),
        ("fuselane.json", lambda data: data.replace(b"kv_heads", b"k"), CheckpointError, "damaged"),
        ("fuselane.json", lambda data: data.replace(b'kv_heads": 2', b'kv_heads": 0'), CheckpointError, "kv_heads is"),
    ],
)
def test_a_damaged_export_says_what_is_wrong(exported, file, change, error, message):
    if change is None:
        (exported / file).unlink()
    else:
        (exported / file).write_bytes(change((exported / file).read_bytes()))
    with pytest.raises(error, match=message):
        on_cpu(exported)


def test_options_are_applied_or_refused(source, tmp_path):
    folder = export(source[0], tmp_path / "out", max_context=16).path
    with pytest.warns(UserWarning, match="holds 16 tokens"):  # the cache stays within the rotary table
        assert len(on_cpu(folder).generate([1, 2, 3], ignore_eos=True)[0].token_ids) == 13
    for options in {"weights": "int4"}, {"dtype": "float16"}, {"max_context": 32}:
        with pytest.raises(ArgumentError, match=next(iter(options))):
            on_cpu(folder, **options)
    with pytest.raises(ArgumentError, match="runtime='onnx'"):
        LLM(folder)
    with pytest.raises(ArgumentError, match="'torch' or 'onnx'"):
        LLM(folder, runtime="ort")
    with pytest.raises(ArgumentError, match="already an ONNX export"):
        export(folder, tmp_path / "again")
    with pytest.raises(UnsupportedError, match="float32 or float16"):
        export(source[0], tmp_path / "again", dtype="bfloat16")


def test_a_missing_or_old_runtime_says_what_to_install(exported, monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.23.2")
    with pytest.raises(UnsupportedError, match=r"install 1\.24 or later"):
        on_cpu(exported)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UnsupportedError, match=r"pip install onnxscript$"):
        on_cpu(exported)


def test_the_commands_export_and_run_a_folder_that_was_moved(source, tmp_path, capsys):
    def command(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(list(map(str, arguments)))
        return capsys.readouterr().out

    assert "2 layers with GroupQueryAttention" in command("onnx", "export", source[0], tmp_path / "out")
    folder = (tmp_path / "out").rename(tmp_path / "moved é")
    flags = "-p", "Hi", "-p", "A longer one", "--chat", "--json", "--max-new-tokens", 5, "--device", "cpu"
    lines = command("generate", folder, "--runtime", "onnx", *flags)
    assert lines == command("generate", source[0], *flags)
    assert len(json.loads(lines.splitlines()[1])["token_ids"]) == 5
