"""The command line under torchrun."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fuselane
from fuselane.cli import main
from tests.ranks import jobs
from tests.ranks.launch import LOOPBACK, launch

BENCH = "bench", "e2e", "--device", "cpu", "-b", "2", "-s", "6", "-g", "2", "--repeats", "1"


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, *capsys.readouterr()


def test_torchrun_prints_what_one_process_does(tiny, capsys):
    arguments = "generate", tiny, "-p", "One", "-p", "And two", "--json", "--device", "cpu", "--max-new-tokens", "8"
    arguments += "--temperature", "0.8", "--seed", "1"
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(fuselane.__file__).parents[1])}
    command = [sys.executable, *torchrun, "-m", "fuselane", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == run(capsys, *arguments)[:2], done.stderr
    assert len(done.stdout.splitlines()) == 2


def test_an_error_on_one_rank_ends_all_and_names_the_rank(tiny):
    first, second = launch(2, jobs.command, "generate", [tiny, "./nowhere"], "-p", "One", "--device", "cpu")
    assert (second.code, second.out, second.err) == (1, "", "error on rank 1: model './nowhere' is not a folder\n")
    assert (first.code, first.out) == (1, "")
    assert first.err.startswith("error: rank 0 lost contact")


def test_bench_e2e_checks_and_saves_one_row_for_each_format(tiny, tmp_path):
    files, engines = [tmp_path / "0.json", tmp_path / "1.json"], ["--engine", "fuselane", "--engine", "fuselane:int4"]
    first, second = launch(2, jobs.command, *BENCH, tiny, *engines, "--json", files)
    assert (first.code, second.code, second.out, second.err) == (0, 0, "", ""), first.err
    assert "ranks 2" in first.out
    rows = json.loads(files[0].read_text())
    assert [(row["weights"], row["ranks"], row["checked"]) for row in rows] == [("float32", 2, True), ("int4", 2, True)]
    assert not files[1].exists()


def test_eval_scores_as_one_process_and_writes_once(tiny, tmp_path):
    pytest.importorskip("lm_eval")
    texts = ["One and one make two.", "Two and two make four."]
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    data = {"data_files": {"test": str(tmp_path / "texts.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "texts", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": ""}
    task |= {"output_type": "loglikelihood", "doc_to_target": "text", "metric_list": [{"metric": "perplexity"}]}
    (tmp_path / "texts.yaml").write_text(json.dumps(task))
    flags = "--tasks", "texts", "--include-path", tmp_path, "--device", "cpu", "-o", tmp_path / "results.json"
    first, second = launch(2, jobs.evaluation, tiny, *flags)
    assert (first.code, second.code, second.out, second.err) == (0, 0, "", ""), first.err
    assert "perplexity" in first.out
    perplexity = json.loads((tmp_path / "results.json").read_text())["results"]["texts"]["perplexity,none"]
    scores = fuselane.LLM(tiny, device="cpu").score([("", text) for text in texts])
    assert math.log(perplexity) == pytest.approx(-sum(score.logprob for score in scores) / 2, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(([name], f"fuselane {name} cannot be split") for name in ("chat", "quantize", "calibrate", "compile")),
        (["onnx", "export"], "fuselane onnx cannot be split"),
        (["bench", "linear"], "fuselane bench linear cannot be split"),
        ([*BENCH, "--random", "llama-3-8b", "--peer", "transformers"], "only the engine fuselane"),
        ([*BENCH, "--random", "llama-3-8b"], "3 ranks cannot split num_attention_heads 32"),
    ],
)
def test_what_cannot_be_sharded_is_refused(capsys, monkeypatch, arguments, message):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("WORLD_SIZE", "3")
    code, out, err = run(capsys, *arguments)
    assert (code, out) == (1, "")
    assert err.startswith(f"error: {message}")
