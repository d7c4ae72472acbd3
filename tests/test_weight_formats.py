"""NF4, FP4 and FP8 weights. Whatever meets them either runs them as what they are, or refuses."""

import pytest
import torch

from fuselane import LLM
from fuselane.bench import reference
from fuselane.bench.e2e.engines import Setup
from fuselane.checkpoint import Checkpoint
from fuselane.engine import memory
from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.model import codebook, fp8
from fuselane.ops import torch_layers
from fuselane.quantize import calibrate, quantize_checkpoint
from tests.fp8 import by_token
from tests.makers import fp8_group, save_bitsandbytes, save_compressed
from tests.model.forward import TEXTS, distance, load, logits, random_rows, reference_logits
from tests.tiny import save_tiny

ROUNDERS = {"nf4": codebook.quantize_nf4, "fp8": fp8.quantize}


@pytest.fixture(scope="module", params=["nf4", "fp4", "fp8"])
def stored(request, tmp_path_factory):
    """The format's name, a checkpoint in it, and a float model of the same weights."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    if name == "fp8":
        return name, folder, save_compressed(folder, fp8_group(), tokenizer=True)
    options = {"quant_type": name, "quant_storage": torch.bfloat16 if name == "fp4" else torch.uint8}
    return name, folder, save_bitsandbytes(folder, options, tokenizer=True)


def test_generation_follows_the_makers_weights(stored):
    _, folder, exact = stored
    llm, rows = LLM(folder, device="cpu"), random_rows(19, 5)
    for row, completion in zip(rows, llm.generate(rows, max_new_tokens=5, ignore_eos=True), strict=True):
        [scores] = reference_logits(exact, [row + completion.token_ids[:-1]])
        assert scores[len(row) - 1 :].argmax(1).tolist() == completion.token_ids


def test_the_benchmarks_name_and_check_the_format(stored):
    name, folder, exact = stored
    assert Setup("", Checkpoint.open(folder), torch.float32, torch.device("cpu")).weight_format == name
    [row] = random_rows(9)
    actual = reference.logits(load(folder), row, 9)
    torch.testing.assert_close(actual, reference_logits(exact, [row])[0], atol=1e-4, rtol=0)


def test_fp8_attention_is_calibrated_on_them(stored, tmp_path):
    (_, folder, exact), rows = stored, random_rows(19)
    (tmp_path / "text").write_text(" ".join(TEXTS * 4))
    calibrate(folder, text=tmp_path / "text", tokens=1024, output=tmp_path / "scales.json", device="cpu")
    actual = LLM(folder, device="cpu", kv_cache="fp8", scales=tmp_path / "scales.json").logits(rows)
    assert 0 < distance(actual, reference_logits(exact, rows)) < 0.1


def test_they_are_not_quantized_again(stored, tmp_path):
    name, folder, _ = stored
    with pytest.raises(ArgumentError, match="already quantized"):
        quantize_checkpoint(folder, tmp_path / "out", device="cpu")
    with pytest.raises(ArgumentError, match="already quantized"):
        LLM(folder, weights="fp8" if name == "fp8" else "nf4", device="cpu")


@pytest.mark.parametrize("name", ROUNDERS)
def test_onnx_refuses_to_round_to_them(name, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    from fuselane.onnx import export

    folder, home = tmp_path / "float", tmp_path / "home"
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    save_tiny(folder)
    attempts = [lambda: export(folder, home, weights=name), lambda: LLM(folder, weights=name, runtime="onnx")]
    for attempt in attempts:
        with pytest.raises(UnsupportedError, match=f"{name} weights do not run on ONNX Runtime"):
            attempt()
    assert not home.exists()


@pytest.mark.parametrize("weights", [None, "int4", "nf4", "fp8"])
def test_memory_is_planned_for_our_kernels_only_if_they_run(tmp_path, monkeypatch, weights):
    plan, asked = memory.plan_limits, []
    monkeypatch.setattr(memory, "plan_limits", lambda *sizes, **options: asked.append(options) or plan(*sizes))
    save_tiny(tmp_path, tokenizer=False)
    assert LLM(tmp_path, weights=weights, device="cpu").weights == weights
    assert [options["quantized"] for options in asked] == [weights is not None]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROUNDERS)
def test_they_run_on_a_gpu_and_in_its_graphs(tmp_path, monkeypatch, name):
    """Allowing twice the error of the CPU's path in the same dtype, against the same codes in fp32.

    With FP8 weights that path rounds its activations too, as the kernels may.
    """
    model = save_tiny(tmp_path, tokenizer=False, hidden_size=256, intermediate_size=384, head_dim=64)
    for module_name, module in model.named_modules():
        if module_name.endswith("_proj"):
            module.weight.data = ROUNDERS[name](module.weight.data.to("cuda", torch.bfloat16)).dequantize().cpu()
    llm, rows = LLM(tmp_path, weights=name, dtype="bfloat16", device="cuda", cache_tokens=2048), random_rows(5, 150, 33)
    exact = reference_logits(model, rows)
    with monkeypatch.context() as patch:
        if name == "fp8":
            normalize = torch_layers.normalize
            patch.setattr(torch_layers, "normalize", lambda *given: by_token(normalize(*given)))
        plain = distance(logits(load(tmp_path, name, torch.bfloat16), rows), exact)
    assert distance(logits(llm.model, rows, 2), exact) <= 2 * plain < (0.1 if name == "nf4" else 0.5)
    for row, completion in zip(rows, llm.generate(rows, max_new_tokens=6, ignore_eos=True), strict=True):
        scores = reference_logits(model, [row + completion.token_ids[:-1]])[0][len(row) - 1 :]
        assert (scores.amax(1) - scores[range(6), completion.token_ids]).max() < 12 * plain
