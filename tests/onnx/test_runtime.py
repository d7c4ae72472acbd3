import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("onnxruntime")

import onnxruntime as ort

from fuselane import LLM
from fuselane.bench import e2e, reference
from fuselane.bench.e2e.engines import Setup
from fuselane.bench.e2e.workloads import Workload
from fuselane.checkpoint import Checkpoint
from fuselane.onnx import cache, export, exporter
from fuselane.onnx.passes import cut, passes
from tests.bench.inline import run_inline
from tests.onnx.limits import limited
from tests.tiny import save_tiny

PROMPTS = Workload("", (1, 9, 70, 30, 2), ()).prompts(264)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return folder, save_tiny(folder, "mistral")


@pytest.fixture(scope="module")
def llm(source, tmp_path_factory):
    return LLM(export(source[0], tmp_path_factory.mktemp("export")).path, runtime="onnx", device="cpu")


@pytest.fixture(autouse=True)
def exports(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "fuselane" / "onnx"


def check_greedy(model, prompts, completions):
    for prompt, completion in zip(prompts, completions, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + completion.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        chosen = logits[range(len(logits)), completion.token_ids]
        torch.testing.assert_close(chosen, logits.amax(1), atol=1e-4, rtol=0)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    requests=st.lists(st.tuples(st.integers(1, 60), st.integers(1, 20)), min_size=1, max_size=9),
    step_tokens=st.sampled_from([5, 32, 512]),
    cache_tokens=st.sampled_from([96, 256, 4096]),
    headroom=st.sampled_from([0, 3, 128]),
)
def test_every_row_equals_its_solo_run(source, llm, requests, step_tokens, cache_tokens, headroom):
    """Small steps cut prompts into chunks, a small cache preempts, and little headroom makes rows move."""
    lengths, budgets = zip(*requests, strict=True)
    prompts = Workload("", lengths, ()).prompts(264)
    with limited(llm, cache_tokens, step_tokens, max_context=80), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "_HEADROOM", headroom)
        completions = llm.generate(prompts, max_new_tokens=budgets, ignore_eos=True)
    assert tuple(len(completion.token_ids) for completion in completions) == budgets
    check_greedy(source[1], prompts, completions)


@given(st.lists(st.tuples(*map(st.sampled_from, ([0, 0, 1, 7], [1, 1, 2, 50, 129], [1, 8, 400]))), min_size=1))
def test_passes_cover_the_rows_in_forms_that_the_operator_takes(rows):
    reached = [past for past, _, _ in rows]
    runs = list(passes([cut(range(past, past + new), prompt, 0) for past, new, prompt in rows], 60))
    for run, pieces in runs:
        counts = list(map(len, pieces))
        assert len(run) == 1 or max(counts) == 1 or not any(piece.start for piece in pieces)
        assert len(run) * max(counts) <= sum(counts) + 60
        for row, piece in zip(run, pieces, strict=True):
            assert reached[row] in piece[:2]
            reached[row] = piece.stop
    assert reached == [past + new for past, new, _ in rows]
    assert len(runs) == 1 or not all(new == 1 and past >= prompt for past, new, prompt in rows)


def test_sampling_and_scores_match_the_torch_runtime(source, llm):
    twin, options = LLM(source[0], device="cpu"), {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "seed": 3}
    assert llm.generate(PROMPTS, max_new_tokens=8, **options) == twin.generate(PROMPTS, max_new_tokens=8, **options)
    pairs = [(prompt, [4, 5, 6]) for prompt in [[3] * 500, [9] * 500, [2] * 100, *PROMPTS]]
    assert [x.logprob for x in llm.score(pairs)] == pytest.approx([x.logprob for x in twin.score(pairs)], abs=1e-3)


def test_one_long_sequence_does_not_widen_every_row(source, llm, monkeypatch):
    limits = replace(llm.engine.limits, cache_tokens=2048)
    rows = cache.RowCache(llm.config, limits, llm.dtype, llm.device)
    monkeypatch.setattr(llm.engine.runner, "cache", rows)
    prompts = [[1] * 400, *[[i] for i in range(60)]]
    check_greedy(source[1], prompts, llm.generate(prompts, max_new_tokens=3, ignore_eos=True))
    assert 400 < sum(shelf.rows * shelf.capacity for shelf in rows.shelves) < 2048


def test_an_interrupt_or_another_call_leaves_a_stream_right(source, llm, monkeypatch):
    [expected] = llm.generate("Hello", max_new_tokens=30, ignore_eos=True)
    stream = llm.stream("Hello", max_new_tokens=30, ignore_eos=True)
    text = next(stream)
    check_greedy(source[1], PROMPTS, llm.generate(PROMPTS, max_new_tokens=2))
    llm.logits(PROMPTS)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(cache.torch, "zeros", interrupt)  # in the middle of a repack
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS * 4)
    assert text + "".join(stream) == expected.text


def test_a_checkpoint_is_exported_once_until_it_changes(tmp_path, exports, monkeypatch):
    def load(**options):
        return LLM(tmp_path / "model", runtime="onnx", device="cpu", **options)

    model = save_tiny(tmp_path / "model", tokenizer=False)
    load()
    with monkeypatch.context() as patch:
        patch.setattr(exporter, "export", None)
        check_greedy(model, PROMPTS, load(max_context=100).generate(PROMPTS, max_new_tokens=3))
    model.lm_head.weight.data.neg_()
    model.save_pretrained(tmp_path / "model")
    check_greedy(model, PROMPTS, load().generate(PROMPTS, max_new_tokens=3))
    assert load(weights="int4").weights == "int4"
    assert len(os.listdir(exports)) == 3


def test_the_benchmark_checks_and_times_the_runtime(source, monkeypatch):
    run_inline(monkeypatch)
    setup = Setup("tiny", Checkpoint.open(source[0]), torch.float32, torch.device("cpu"), "int4", runtime="onnx")
    [row] = e2e.run(setup, [Workload("ragged", (5, 40), (9, 3))], repeats=1)
    assert (row.get("error"), row["backend"], row["weights"]) == (None, "onnxruntime", "int4")


@pytest.mark.gpu
@pytest.mark.skipif("CUDAExecutionProvider" not in ort.get_available_providers(), reason="needs onnxruntime-gpu")
@pytest.mark.parametrize("weights", [None, "int4"])
def test_the_cuda_provider_runs_a_ragged_batch(tmp_path, weights):
    save_tiny(tmp_path / "model", "mistral", tokenizer=False, head_dim=64)
    llm = LLM(tmp_path / "model", runtime="onnx", device="cuda", weights=weights)
    model = Checkpoint.open(tmp_path / "model").load(weights, torch.float16, "cpu", 512)
    for prompt, completion in zip(PROMPTS, llm.generate(PROMPTS, max_new_tokens=200, ignore_eos=True), strict=True):
        logits = reference.logits(model, prompt + completion.token_ids[:-1], 200)
        reference.check_greedy(completion.token_ids, logits, torch.float16)
