"""A checkpoint runs no code, reaches no further than its folder, and cannot ask for absurd memory."""

import os

import pytest
import torch

import fuselane
from fuselane import LLM, FuselaneError
from fuselane.bench import memory
from fuselane.checkpoint import Checkpoint
from fuselane.cli import main
from fuselane.errors import CheckpointError, NotFoundError, OutOfMemoryError
from tests.bench.inline import run_inline


def test_a_tokenizers_own_code_is_not_run(saved):
    (saved.path / "mine.py").write_text(f"open({str(saved.path / 'ran')!r}, 'w')")
    saved.edit("tokenizer_config.json", tokenizer_class="Mine", auto_map={"AutoTokenizer": ["mine.Mine", "mine.Mine"]})
    assert LLM(saved.path, device="cpu").generate("a", max_new_tokens=1)
    (saved.path / "tokenizer.json").rename(saved.path / "vocab.json")  # for transformers to convert
    with pytest.raises(CheckpointError, match="did not convert"):
        LLM(saved.path)
    assert not (saved.path / "ran").exists()


def test_a_peer_runs_no_code_of_the_checkpoints_even_if_it_is_trusted(saved, capsys, monkeypatch):
    run_inline(monkeypatch)
    (saved.path / "custom_generate").mkdir()
    for name in "mine.py", "custom_generate/generate.py":
        (saved.path / name).write_text(f"open({str(saved.path / 'ran')!r}, 'w')")
    saved.edit(auto_map={"AutoConfig": "mine.Mine"})
    command = "bench e2e --trust --engine transformers -d cpu -b 1 -s 4 -g 1"
    with pytest.raises(SystemExit) as stop:
        main([*command.split(), str(saved.path)])
    assert not (saved.path / "ran").exists()
    assert stop.value.code == 0
    assert "--trust changes nothing" in capsys.readouterr().err


def test_a_chat_template_cannot_reach_python(saved):
    (saved.path / "chat_template.jinja").write_text("{{ cycler.__init__.__globals__.os.getcwd() }}")
    with pytest.raises(FuselaneError, match="unsafe"):
        LLM(saved.path, device="cpu").chat([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    "command", ["bench e2e --engine transformers", "eval --no-flash-attention --tasks piqa"], ids=["bench", "eval"]
)
def test_transformers_is_given_no_pickle(saved, capsys, monkeypatch, command):
    if command.startswith("eval"):
        pytest.importorskip("lm_eval")
        monkeypatch.setattr("fuselane.integrations.evaluation._find", lambda *_: (None, []))  # listing tasks is slow
    torch.save(saved.tensors(), saved.path / "pytorch_model.bin")
    (saved.path / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match="1"):
        main([*command.split(), str(saved.path), "--device", "cpu"])
    assert "only safetensors are read" in capsys.readouterr().err


def test_a_setting_that_is_no_file_is_not_waited_for(saved):
    (saved.path / "config.json").unlink()
    os.mkfifo(saved.path / "config.json")
    with pytest.raises(NotFoundError, match="is not a file"):
        Checkpoint.open(saved.path)


@pytest.mark.parametrize(
    "sizes",
    [
        {"vocab_size": 1 << 24, "hidden_size": 1 << 17},
        {"intermediate_size": 1 << 20, "num_hidden_layers": 1 << 10},
        {"num_attention_heads": 4096, "num_key_value_heads": 4096, "head_dim": 4096},
    ],
    ids=["embedding", "layers", "heads"],
)
def test_sizes_that_are_each_possible_are_refused_together(saved, tmp_path, sizes):
    saved.edit(**sizes)

    def attempts():
        for attempt in LLM, LLM.random, lambda path: fuselane.quantize.quantize_checkpoint(path, tmp_path / "out"):
            with pytest.raises((OutOfMemoryError, CheckpointError), match=r"needs|lacks|implies"):
                attempt(saved.path)

    assert memory.peak(attempts, torch.device("cpu")) < 1 << 20


def test_a_context_whose_angles_do_not_fit_is_refused(saved, monkeypatch):
    saved.edit(max_position_embeddings=1 << 24)
    monkeypatch.setattr("fuselane.checkpoint.checkpoint.free_memory", lambda device: 1 << 30)
    with pytest.raises(OutOfMemoryError, match=r"RoPE for 16,777,216 tokens needs 2\.68 GB; lower max_context"):
        Checkpoint.open(saved.path).load(None, torch.float32, "cpu", 1 << 24)


def test_the_linear_benchmark_refuses_a_layer_that_cannot_fit(saved, capsys):
    saved.edit(intermediate_size=1 << 20, hidden_size=1 << 17)
    with pytest.raises(SystemExit, match="1"):
        main(["bench", "linear", str(saved.path), "--tokens", "1", "--peer", "none", "--device", "cpu"])
    assert "it needs 1,649.4 GB" in capsys.readouterr().err
