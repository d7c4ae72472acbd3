import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from fuselane.checkpoint import Checkpoint
from fuselane.cli import main
from fuselane.errors import ArgumentError, FuselaneError, UnsupportedError
from fuselane.model import int4
from fuselane.quantize import quantize_checkpoint, weights, writer
from fuselane.quantize.gptq import compensated
from fuselane.quantize.text import read_windows
from tests.model.forward import distance, load, logits, random_rows, reference_logits, tensors
from tests.tiny import BOS, save_tiny

ROWS = random_rows(21, 6)
SHORT = {"max_position_embeddings": 64}


def prose(words, seed=0):
    choices = ["the", "cat", "sat", "on", "a", "warm", "mat", "café", "and", "slept.\n"]
    return " ".join(random.Random(seed).choices(choices, k=words))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float")
    save_tiny(folder, **SHORT)
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text(prose(600), encoding="utf-8")
    return file


def errors_without_and_with_text(model, text, tmp_path, device):
    rows = [[BOS, *prose(10, seed).encode()] for seed in (1, 2, 3)]
    for name, given in ("plain", None), ("calibrated", text):
        quantize_checkpoint(model, tmp_path / name, text=given, device=device)
    return [distance(logits(load(tmp_path / x), rows), logits(load(model), rows)) for x in ("plain", "calibrated")]


def test_without_text_it_stores_what_loading_in_int4_gives(tmp_path):
    save_tiny(tmp_path / "in", "qwen3", intermediate_size=128, attention_bias=True).bfloat16().save_pretrained(
        tmp_path / "in"
    )
    report = quantize_checkpoint(tmp_path / "in", tmp_path / "out", device="cpu")
    stored, direct = load(tmp_path / "out", None, torch.bfloat16), load(tmp_path / "in", "int4", torch.bfloat16)
    torch.testing.assert_close(tensors(stored), tensors(direct), rtol=0, atol=0)
    assert (report.group_size, report.bits, report.perplexity_after) == (64, 4.3125, None)
    assert report.bytes == sum(x.nbytes for x in load_file(tmp_path / "out" / "model.safetensors").values())


@pytest.mark.parametrize(
    ("family", "traits", "shard_bytes"),
    [("llama", {"mlp_bias": True, "tie_word_embeddings": True}, 1 << 30), ("qwen2", {}, 1)],
)
def test_transformers_reads_the_same_model(tmp_path, text, monkeypatch, family, traits, shard_bytes):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(writer, "SHARD_BYTES", shard_bytes)
    save_tiny(tmp_path / "in", family, **SHORT, **traits)
    quantize_checkpoint(tmp_path / "in", tmp_path / "out", text=text, device="cpu")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == (2 if shard_bytes == 1 else 1)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(load(tmp_path / "out"), ROWS), reference_logits(theirs, ROWS), atol=1e-4, rtol=0)
    assert Checkpoint.open(tmp_path / "out").tokenizer.chat_template


def test_what_release_0_1_wrote_still_opens():
    """The folder is never regenerated. Its logits are transformers'."""
    folder = Path(__file__).with_name("release-0.1")
    expected = load_file(folder / "logits.safetensors")
    [actual] = logits(load(folder), [expected["ids"].tolist()])
    torch.testing.assert_close(actual, expected["logits"], atol=1e-4, rtol=0)


def test_calibration_brings_the_model_closer_on_like_text(model, text, tmp_path):
    plain, calibrated = errors_without_and_with_text(model, text, tmp_path, "cpu")
    assert calibrated < 0.6 * plain


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_quantizing_on_the_gpu_is_as_good(text, tmp_path, dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
    save_tiny(tmp_path / "in", **SHORT, **sizes).to(dtype).save_pretrained(tmp_path / "in")
    on_gpu, on_cpu = (errors_without_and_with_text(tmp_path / "in", text, tmp_path / x, x) for x in ("cuda", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.2)


def test_reported_perplexities_are_those_of_the_two_checkpoints(text, tmp_path):
    save_tiny(tmp_path / "in", "qwen2", **SHORT).bfloat16().save_pretrained(tmp_path / "in")
    report = quantize_checkpoint(tmp_path / "in", tmp_path / "out", text=text, device="cpu")
    _, held = read_windows(text, Checkpoint.open(tmp_path / "in"), report.calibration_tokens)
    for name, reported in ("in", report.perplexity_before), ("out", report.perplexity_after):
        scores = torch.stack(logits(load(tmp_path / name), held.tolist()))[:, :-1]
        assert torch.nn.functional.cross_entropy(scores.mT, held[:, 1:]).exp() == pytest.approx(reported, rel=1e-4)


def test_compensation_beats_rounding_and_survives_idle_inputs():
    x = torch.randn(2000, 24) @ torch.randn(24, 320) + torch.randn(2000, 320)
    x[:, 7], matrix = 0, torch.randn(16, 320)
    ours = compensated(matrix, x.T @ x, torch.zeros_like(matrix), 64, torch.bfloat16)
    ours, plain = (((w.dequantize() - matrix) @ x.T).norm() for w in (ours, int4.quantize(matrix, 64)))
    assert ours < 0.5 * plain
    unseen = compensated(matrix, torch.zeros(320, 320), torch.zeros_like(matrix), 64, torch.float32)
    torch.testing.assert_close(unseen.dequantize(), int4.quantize(matrix, 64).dequantize())


@pytest.mark.parametrize("numbers", [400, 40_000])
def test_windows_span_the_text_and_never_overlap(model, tmp_path, numbers):
    (tmp_path / "text").write_text(" ".join(f"{i:05}" for i in range(numbers)), encoding="utf-8-sig")
    used, held = read_windows(tmp_path / "text", Checkpoint.open(model), 512)
    assert (used.shape, held.shape) == ((8, 64), (1, 64))
    assert (used[:, 0] == BOS).all()
    seen = [int(word) for row in torch.cat([used, held]).tolist() for word in bytes(row[1:]).split()[1:-1]]
    assert len(set(seen)) == len(seen)
    assert max(seen) - min(seen) > 0.8 * numbers


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "has 0 tokens"),
        (b"too short", {}, "has 9 tokens; it needs 126"),
        ("café ".encode("cp1252") * 99, {}, "not UTF-8"),
        ("text ".encode("utf-16-le") * 99, {}, "NUL"),
        (None, {"text": "absent.txt"}, "does not exist"),
        (None, {"tokens": 5}, "no text"),
        (None, {"tokens": 0}, "tokens is 0"),
        (None, {"group_size": 64}, r"group_size is 64.*\[32\]"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(model, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
        options = {"text": tmp_path / "text"}
    with pytest.raises(FuselaneError, match=message):
        quantize_checkpoint(model, tmp_path / "new" / "out", device="cpu", **options)
    assert not list(tmp_path.glob("new/*"))


def test_rows_that_no_group_divides_are_refused(tmp_path):
    save_tiny(tmp_path / "in", intermediate_size=72)
    with pytest.raises(UnsupportedError, match=r"\[64, 72\] inputs"):
        quantize_checkpoint(tmp_path / "in", tmp_path / "out", device="cpu")


def test_the_source_is_never_replaced_and_an_interrupt_leaves_nothing(model, tmp_path, monkeypatch):
    before = {file: file.read_bytes() for file in model.iterdir()}
    with pytest.raises(ArgumentError, match="already exists"):
        quantize_checkpoint(model, model, device="cpu")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    monkeypatch.setattr(weights.Writer, "finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(model, tmp_path / "out", device="cpu")
    assert not list(tmp_path.iterdir())
    assert {file: file.read_bytes() for file in model.iterdir()} == before


def test_the_command_reports_and_warns_of_a_short_text(model, text, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["quantize", *map(str, arguments), "--device", "cpu"])
        return exit.value.code, *capsys.readouterr()

    code, out, err = run(model, tmp_path / "out", "--text", text, "--tokens", 99_999, "--group-size", 32)
    assert code == 0
    assert "groups of 32" in out
    assert "perplexity on held-out text" in out
    assert "of the 99,999 tokens" in err
    assert json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["ignore"] == ["lm_head"]
    code, _, err = run(tmp_path / "out", tmp_path / "again")
    assert code == 1
    assert "already quantized" in err
