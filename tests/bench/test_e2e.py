import os
import signal
from dataclasses import replace

import psutil
import pytest
import torch

from fuselane.bench import e2e
from fuselane.bench.e2e import contender, engines, latency, workloads
from fuselane.bench.e2e.engines import ours
from fuselane.bench.e2e.workloads import Workload
from fuselane.checkpoint import Checkpoint
from tests.bench.inline import run_inline
from tests.packed import save_packed
from tests.tiny import save_tiny

CPU = torch.device("cpu")
RAGGED = Workload("ragged", (5, 40, 17), (9, 3, 12))
SHORT = Workload("short", (4,), (3,))


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, tokenizer=False)
    return engines.Setup(str(folder), Checkpoint.open(folder), torch.float32, CPU)


@pytest.fixture
def log(monkeypatch):
    return run_inline(monkeypatch)


def completions(name, setup, temperature=0.0):
    return engines.load(name, setup).generate(RAGGED.prompts(264), RAGGED.new_tokens, temperature, lambda _: None)


def test_a_killed_process_loses_only_the_row_that_it_was_on(setup):
    before = set(psutil.Process().children())
    rows = e2e.run(setup, [SHORT, RAGGED], repeats=1)
    first = next(rows)
    [worker] = [child for child in set(psutil.Process().children()) - before if "spawn_main" in str(child.cmdline())]
    assert first["peak_gigabytes"] == pytest.approx(worker.memory_info().rss / 1e9, rel=0.2)
    os.kill(worker.pid, signal.SIGKILL)
    [second] = rows
    assert (first["status"], first["checked"], first["backend"], first["weights"]) == ("ok", True, "torch", "float32")
    assert (second["case"], second["status"], second["backend"]) == ("ragged", "out of memory", "torch")
    assert not worker.is_running()


def test_every_engine_does_the_same_work(setup):
    assert completions("fuselane", setup) == completions("transformers", setup)
    assert completions("fuselane", setup) == completions("transformers-flash", setup)


@pytest.mark.parametrize("name", ["fuselane", "transformers"])
def test_a_temperature_draws_and_the_check_is_of_a_greedy_run(setup, log, name):
    assert completions(name, setup, 5.0) != completions(name, setup)
    [row] = e2e.run(replace(setup, temperature=5.0), [RAGGED], [name], 1)
    assert (row["status"], row["checked"], row["temperature"]) == ("ok", True, 5.0)


def test_a_stored_int4_model_is_labelled_so(tmp_path):
    save_packed(tmp_path, "awq")
    setup = engines.Setup(str(tmp_path), Checkpoint.open(tmp_path), torch.float32, CPU)
    assert engines.load("fuselane", setup).details()["weights"] == "int4"


def test_both_count_the_same_bytes_of_the_same_weights(setup):
    matrices = 2 * 64 * (128 + 64 + 3 * 96) + 5 * 64 + 264 * 64
    for name in "fuselane", "transformers":
        assert engines.load(name, setup).footprint() == (4 * (matrices + 264 * 64), 4 * matrices, 0)


def test_decode_leaves_out_the_prompt(setup, log, monkeypatch):
    stop = latency.Clock.stop
    monkeypatch.setattr(latency.Clock, "stop", lambda self, new: stop(self, new)._replace(seconds=7 + 0.5 * new[0]))
    decode = Workload("decode", (8, 8, 8), (6, 6, 6), baseline=2)
    rows = e2e.run(setup, [decode], ["fuselane", "transformers"], 1)
    assert [(row["engine"], row["tokens_per_second"]) for row in rows] == [("fuselane", 6), ("transformers", 6)]


@pytest.mark.parametrize(("free", "order"), [(1 << 40, [0, 1, 0, 1]), (1 << 20, [0, 0, 1, 1])])
def test_engines_take_turns_if_they_fit_together(setup, log, monkeypatch, free, order):
    monkeypatch.setattr(e2e, "free_memory", lambda device: free)
    names = ["fuselane", "transformers"]
    assert len(list(e2e.run(setup, [SHORT], names, 2))) == 2
    assert [names.index(name) for name, call in log if call == "time"] == order
    assert (log.index(("fuselane", "close")) < log.index(("transformers", "start"))) == (order[1] == 0)


def test_failures_are_recorded_and_the_rest_go_on(setup, log, monkeypatch):
    generate = ours.Fuselane.generate

    def faulty(self, prompts, *others):
        if len(prompts) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return generate(self, [prompt[::-1] for prompt in prompts] if len(prompts) == 3 else prompts, *others)

    monkeypatch.setattr(ours.Fuselane, "generate", faulty)
    chosen = [Workload("long", (600,), (1,)), Workload("large", (4, 4), (2, 2)), RAGGED, SHORT]
    rows = list(e2e.run(setup, chosen, ["fuselane", "vllm"], 1))
    assert [(row["status"], row.get("error", "")[:16]) for row in rows[0::2]] == [
        *(("failed", "it needs a conte"), ("out of memory", "OutOfMemoryError")),
        *(("failed", "WrongResultError"), ("ok", "")),
    ]
    assert all("only on a GPU" in row["error"] for row in rows[3::2])
    assert [log.count((name, "start")) for name in ("fuselane", "vllm")] == [3, 1]


def test_the_memory_beyond_weights_and_cache(setup, log, monkeypatch):
    monkeypatch.setattr(contender.memory, "resident", lambda pid: 10**7)
    [row] = e2e.run(setup, [RAGGED], repeats=1, method=e2e.Method(bandwidth=0.5))
    cache = (62 + 24) * 2 * 2 * 2 * 16 * 4  # tokens, layers, key and value, heads, dim, bytes
    assert 1e9 * row["extra_gigabytes"] == pytest.approx(
        10**7 - setup.checkpoint.weight_bytes(None, setup.dtype) - cache
    )
    assert row["percent_of_roof"] == pytest.approx(200 * row["terabytes_per_second"])


def test_a_sweep_is_equal_or_ragged_and_cuts_its_text():
    assert [w.prompt_lengths for w in workloads.sweep([1, 2], [8, 3], 4, False, {})] == [(8,), (3,), (8, 8), (3, 3)]
    [ragged] = workloads.sweep([4], [3], 4, True, {3: (7, 8, 9)})
    assert (ragged.prompts(264), ragged.new_tokens) == ([[7], [7, 8], [7, 8, 9], [7, 8, 9]], (5,) * 4)
