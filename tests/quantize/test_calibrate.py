"""FP8 in the engine, against transformers' model with an attention that rounds in float64."""

import json
import math
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from fuselane import LLM, FuselaneError
from fuselane.checkpoint import Checkpoint
from fuselane.cli import main
from fuselane.engine import memory
from fuselane.ops.fp8 import encoding
from fuselane.quantize import calibrate
from fuselane.quantize.text import read_windows
from tests.fp8 import NVIDIA, attend_in_fp8, rounded
from tests.model.forward import TEXTS, distance, random_rows, reference_logits
from tests.reference import attend
from tests.tiny import save_tiny


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    home = tmp_path_factory.mktemp("fp8")
    folder, text, scales = home / "model", home / "text.txt", home / "scales.json"
    reference = save_tiny(folder, "qwen3", max_position_embeddings=64)
    text.write_text("\n".join(TEXTS))
    calibrate(folder, scales, text=text, tokens=192, device="cpu")
    maxima = list(json.loads(scales.read_text())["maxima"].values())
    return SimpleNamespace(folder=folder, text=text, scales=scales, reference=reference, maxima=maxima)


def logits_with(reference, attention, rows):
    """`attention(layer, q, k, v)` takes and gives [batch, length, heads, dim]."""

    def forward(module, *tensors, **_):
        return attention(module.layer_idx, *(x.transpose(1, 2) for x in tensors[:3])).float(), None

    transformers.AttentionInterface.register("rounding", forward)
    reference.set_attn_implementation("rounding")
    return reference_logits(reference, rows)


def command(capsys, *words):
    with pytest.raises(SystemExit) as exit:
        main([*map(str, words), "--device", "cpu"])
    return exit.value.code, "".join(capsys.readouterr())


def test_the_file_holds_each_layers_maxima(tiny):
    seen = [[], []]

    def watch(layer, q, k, v):
        out, _ = attend(q, k, v, causal=True)
        seen[layer].append([x.abs().max() for x in (q, k, v, torch.ones(1), out)])
        return out

    logits_with(tiny.reference, watch, read_windows(tiny.text, Checkpoint.open(tiny.folder), 192)[0].tolist())
    for maxima, expected in zip(tiny.maxima, torch.tensor(seen).amax(1).tolist(), strict=True):
        assert list(maxima) == ["q", "k", "v", "probabilities", "output"]
        assert list(maxima.values()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("options", [["kv_cache"], ["attention"], ["attention", "kv_cache"]], ids="+".join)
def test_the_engine_rounds_what_it_is_asked_to(tiny, options):
    def rounding(layer, q, k, v):
        scales = [2 ** math.ceil(math.log2(tiny.maxima[layer][name] / 112)) for name in "qkv"]
        q8, k, v = (rounded(x / scale, NVIDIA) * scale for x, scale in zip((q, k, v), scales, strict=True))
        return (
            attend_in_fp8(q8, k, v, NVIDIA, causal=True) if "attention" in options else attend(q, k, v, causal=True)
        )[0]

    llm, rows = LLM(tiny.folder, device="cpu", scales=tiny.scales, **dict.fromkeys(options, "fp8")), random_rows(30, 3)
    expected = logits_with(tiny.reference, rounding, rows)
    assert distance(llm.logits(rows), expected) < distance(LLM(tiny.folder, device="cpu").logits(rows), expected) / 50
    assert {x.dtype for pair in llm.engine.runner.cache.layers for x in pair} == {NVIDIA}
    for row, completion in zip(rows, llm.generate(rows, max_new_tokens=6, ignore_eos=True), strict=True):
        [whole] = logits_with(tiny.reference, rounding, [row + completion.token_ids[:-1]])
        assert completion.token_ids == whole[-6:].argmax(1).tolist()


def test_the_cache_holds_twice_the_tokens_of_16_bits(tiny, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 3 << 20)
    plain = LLM(tiny.folder, device="cpu", dtype="bfloat16")
    halved = LLM(tiny.folder, device="cpu", dtype="bfloat16", kv_cache="fp8", scales=tiny.scales)
    assert halved.cache_tokens == pytest.approx(2 * plain.cache_tokens, abs=16)
    assert halved.logits([1, 2, 3])[0].isfinite().all()


def test_measure_then_quantize_by_quant_config(tiny, tmp_path, monkeypatch, capsys):
    def use(mode):
        config = {"mode": mode, "dump_stats_path": str(tmp_path / "m"), "blocklist": {"names": ["layers.0.self_attn"]}}
        (tmp_path / mode).write_text(json.dumps(config))
        monkeypatch.setenv("QUANT_CONFIG", str(tmp_path / mode))

    use("MEASURE")
    calibration = "calibrate", tiny.folder, "--text", tiny.text, "--tokens", 192
    expected = f"{tmp_path / 'm_fuselane.json'}: the maxima of 1 layers, over 192 tokens\n"
    assert command(capsys, *calibration) == (0, expected)
    assert list(json.loads((tmp_path / "m_fuselane.json").read_text())["maxima"].values()) == [None, tiny.maxima[1]]

    use("QUANTIZE")
    code, out = command(capsys, *calibration)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", out).groups())
    assert code == 0
    assert 0 < abs(after / before - 1) < 0.05
    llm = LLM(tiny.folder, device="cpu", attention="fp8")
    assert [k.dtype for k, _ in llm.engine.runner.cache.layers] == [torch.float32, NVIDIA]
    code, out = command(capsys, "generate", tiny.folder, "-p", "a", "--max-new-tokens=9", "--json", "--attention=fp8")
    assert (code, json.loads(out)["token_ids"]) == (0, llm.generate("a", max_new_tokens=9)[0].token_ids)
    with pytest.warns(UserWarning, match="QUANT_CONFIG is set, but does nothing"):
        LLM(tiny.folder, device="cpu")


@pytest.mark.parametrize("words", [["generate", "-p", "a"], ["chat"]], ids=lambda words: words[0])
@pytest.mark.parametrize("flag", ["--kv-cache", "--attention"])
def test_the_flags_reach_the_engine(tiny, capsys, words, flag):
    code, out = command(capsys, *words, tiny.folder, flag, "fp8", "--scales", tiny.text)
    assert code == 1
    assert re.search(r"text\.txt' is not valid JSON.*fuselane calibrate", out)


def test_scales_follow_the_weights_and_not_the_path(tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path / "copy")
    assert LLM(tmp_path / "copy", device="cpu", weights="int4", attention="fp8", scales=tiny.scales).kv_cache == "fp8"
    tuned = save_tiny(tmp_path / "tuned", "qwen3", max_position_embeddings=64)
    tuned.model.layers[1].self_attn.v_proj.weight.data *= 1.02
    tuned.save_pretrained(tmp_path / "tuned")
    with pytest.raises(FuselaneError, match=r"another model.*fuselane calibrate"):
        LLM(tmp_path / "tuned", device="cpu", attention="fp8", scales=tiny.scales)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": None}, "needs scales.*fuselane calibrate"),
        ({"scales": "absent.json"}, "does not exist.*fuselane calibrate"),
        ({"scales": 1.0}, "must be the path of a file.*fuselane calibrate"),
        ({"kv_cache": None}, "scales is given, but does nothing"),
        ({"attention": "int8"}, "attention is 'int8'"),
        ({"runtime": "onnx"}, "kv_cache is 'fp8', which runtime 'onnx' lacks"),
    ],
)
def test_what_the_engine_refuses(tiny, change, message):
    with pytest.raises(FuselaneError, match=message):
        LLM(tiny.folder, **{"device": "cpu", "kv_cache": "fp8", "scales": tiny.scales} | change)


@pytest.mark.parametrize("blocklist", [{"types": ["KVCache"]}, {"names": ["lm_head", "v_cache"]}], ids=["type", "name"])
def test_a_cache_cannot_be_blocked_alone(tiny, tmp_path, blocklist):
    (config := tmp_path / "config.json").write_text(json.dumps({"scale_method": "unit_scale", "blocklist": blocklist}))
    with pytest.raises(FuselaneError, match=r"KVCache 'model\.layers\.0\.self_attn\.._cache' in blocklist"):
        LLM(tiny.folder, device="cpu", attention="fp8", scales=config)


def test_a_failed_calibration_writes_and_replaces_nothing(tiny, tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    with pytest.raises(FuselaneError, match="has 0 tokens"):
        calibrate(tiny.folder, tmp_path / "scales.json", text=empty, device="cpu")
    with pytest.raises(FuselaneError, match="already exists"):
        calibrate(tiny.folder, empty, text=tiny.text, device="cpu")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("empty.txt", "")]


@pytest.mark.gpu
def test_a_gpu_measures_what_a_cpu_does(tiny, tmp_path):
    calibrate(tiny.folder, tmp_path / "scales.json", text=tiny.text, tokens=192, dtype="float16", device="cuda")
    measured = json.loads((tmp_path / "scales.json").read_text())["maxima"].values()
    assert list(measured) == [pytest.approx(maxima, rel=0.02) for maxima in tiny.maxima]


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["kv_cache", "attention"])
def test_the_kernels_and_their_graphs_lose_no_more_than_the_cpu_does(tmp_path, option):
    folder, scales, rows = tmp_path / "model", tmp_path / "scales.json", random_rows(5, 150, 33)
    model = save_tiny(folder, "qwen3", hidden_size=256, intermediate_size=384, head_dim=64)
    (text := tmp_path / "text.txt").write_text(" ".join(TEXTS * 4))
    calibrate(folder, scales, text=text, tokens=1024, device="cpu")
    options = {option: "fp8", "scales": scales, "dtype": "bfloat16", "cache_tokens": 2048}
    llm, exact = LLM(folder, device="cuda", **options), reference_logits(model, rows)
    plain = distance(LLM(folder, device="cpu", **options).logits(rows), exact)
    assert llm.engine.runner.graphs is not None
    assert {x.dtype for pair in llm.engine.runner.cache.layers for x in pair} == {encoding(None, llm.device)}
    assert distance([x.cpu() for x in llm.logits(rows)], exact) <= 1.5 * plain
    for row, completion in zip(rows, llm.generate(rows, max_new_tokens=6, ignore_eos=True), strict=True):
        scores = reference_logits(model, [row + completion.token_ids[:-1]])[0][len(row) - 1 :]
        assert (scores.amax(1) - scores[range(6), completion.token_ids]).max() < 6 * plain
