"""With 8-bit activations, a last bit that depends on the batch grows until tokens differ. So these compare bits."""

import random
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytest.importorskip("onnxruntime")

from fuselane import LLM
from fuselane.bench.e2e.workloads import Workload
from fuselane.onnx import export
from tests.model.forward import SMOLLM, TEXTS, open_or_skip
from tests.onnx.limits import limited
from tests.packed import save_packed
from tests.tiny import save_tiny

SOURCES = {
    "windowed": lambda folder: save_tiny(folder, "mistral", tokenizer=False, tie_word_embeddings=True),
    "heads of 128": lambda folder: save_tiny(folder, "qwen3", tokenizer=False, head_dim=128),
    "heads of 256": lambda folder: save_tiny(folder, "llama", tokenizer=False, head_dim=256),
    "groups of 32 and a float layer": lambda folder: save_packed(folder, "awq", skip=["0.mlp.up"]),
}


@pytest.fixture(scope="module", params=SOURCES)
def llm(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    SOURCES[request.param](folder / "source")
    weights = None if "float" in request.param else "int4"
    return LLM(export(folder / "source", folder / "out", weights=weights).path, runtime="onnx", device="cpu")


def decode(llm, prompts, budgets, **options):
    """For each prompt, its new tokens and the largest logit behind each."""
    runner, peaks = llm.engine.runner, {tuple(prompt): [] for prompt in prompts}
    run = runner._run

    def watched(step, *arguments, **settings):
        logits = run(step, *arguments, **settings)
        for sequence, row in zip(step.sequences[: step.answered], logits, strict=False):
            peaks[tuple(sequence.tokens[: sequence.prompt_length])].append(row.max().item())
        return logits

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_run", watched)
        completions = llm.generate(prompts, max_new_tokens=budgets, ignore_eos=True, **options)
    return [(done.token_ids, peaks[tuple(prompt)]) for prompt, done in zip(prompts, completions, strict=True)]


def alone(llm, prompts, budgets, **options):
    return [decode(llm, [prompt], budget, **options)[0] for prompt, budget in zip(prompts, budgets, strict=True)]


def distinct_prompts(lengths):
    return [[row, *prompt[1:]] for row, prompt in enumerate(Workload("", tuple(lengths), ()).prompts(264))]


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    requests=st.lists(st.tuples(st.integers(1, 140), st.integers(1, 20)), min_size=1, max_size=7),
    cache_tokens=st.sampled_from([176, 4096]),
    step_tokens=st.sampled_from([7, 32, 512]),
    temperature=st.sampled_from([0.0, 1.0]),
)
@example([(1, 9), (33, 5), (129, 2), (290, 9)], 4096, 32, 0.0)  # lone tokens at either end of a prompt
@example([(9, 60), (5, 60), (20, 60)], 112, 512, 0.0)  # rows lose their cache after many new tokens
@example([(1, 2)] * 129, 4096, 512, 0.0)  # one row more than a tile of the product
def test_int4_rows_generate_as_they_would_alone(llm, requests, cache_tokens, step_tokens, temperature):
    lengths, budgets = zip(*requests, strict=True)
    prompts, options = distinct_prompts(lengths), {"temperature": temperature, "seed": 1}
    expected = alone(llm, prompts, budgets, **options)
    with limited(llm, cache_tokens, step_tokens):
        assert decode(llm, prompts, budgets, **options) == expected


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([176, 4096]), st.sampled_from([7, 32, 512]), st.sampled_from([32, 8192]), st.integers(0, 999))
def test_int4_turns_equal_fresh_solo_runs(llm, cache_tokens, step_tokens, kept_tokens, seed):
    """A prompt goes on from an earlier turn and its reply, or parts from it. Some end a token past a page."""
    rng, history, turns = random.Random(seed), distinct_prompts([40]), []
    with limited(llm, cache_tokens, step_tokens, kept_tokens=kept_tokens), pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm, "_prepare", partial(llm._prepare, reuse=True))  # as `chat` does, which needs a tokenizer
        for _ in range(4):
            prompts = [[*rng.choice(history[-4:])[: rng.choice([16, 47, 64, 130])], row] for row in range(3)]
            budgets = [rng.randint(1, 40) for _ in prompts]
            turns.append((prompts, budgets, said := decode(llm, prompts, budgets)))
            history += [prompt + tokens for prompt, (tokens, _) in zip(prompts, said, strict=True)]
    for prompts, budgets, said in turns:
        assert said == alone(llm, prompts, budgets)


@pytest.mark.parametrize("step_tokens", [7, 32, 512])
def test_int4_logits_and_scores_are_those_of_solo_runs(llm, step_tokens):
    texts = distinct_prompts([1, 33, 129, 2, 290])
    pairs = [(context, ending) for context in texts for ending in ([4], [4, 5, 6], [4, 7])]
    logits, scores = [llm.logits([text])[0] for text in texts], [llm.score([pair])[0] for pair in pairs]
    with limited(llm, 4096, step_tokens):
        torch.testing.assert_close(llm.logits(texts), logits, atol=0, rtol=0)
        assert llm.score(pairs) == scores


def test_a_greedy_row_is_the_same_beside_one_that_samples(llm):
    """A step that samples reads the whole head, and one that does not reads a shortlist."""
    prompts = distinct_prompts([5, 12])
    assert decode(llm, prompts, 9, temperature=1.0, top_k=1) == decode(llm, prompts, 9)


def test_int4_rows_equal_their_solo_runs_on_more_threads_than_heads(tmp_path):
    """The tiled attention kernel would give the spare threads a share of a lone row's keys."""
    geometry = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128, "max_position_embeddings": 2048}
    save_tiny(tmp_path / "source", tokenizer=False, **geometry)
    folder = export(tmp_path / "source", tmp_path / "out", weights="int4").path
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 2)
        llm = LLM(folder, runtime="onnx", device="cpu")
    prompts = distinct_prompts([1100, 3])
    assert decode(llm, prompts, 20) == alone(llm, prompts, [20, 20])


@pytest.mark.hub
def test_smollm2_in_int4_generates_each_row_as_it_would_alone(tmp_path):
    llm = LLM(export(open_or_skip(SMOLLM), tmp_path / "out", weights="int4").path, runtime="onnx", device="cpu")
    prompts, budgets = [llm.tokenizer.encode(text) for text in ["Once", *TEXTS]], [24, 40, 8, 32]
    expected = alone(llm, prompts, budgets)
    assert decode(llm, prompts, budgets) == expected
    with limited(llm, 112, 16):
        assert decode(llm, prompts[::-1], budgets[::-1]) == expected[::-1]
