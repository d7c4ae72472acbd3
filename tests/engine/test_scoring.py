import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fuselane import LLM
from fuselane.engine.limits import Limits
from fuselane.engine.scoring import score
from tests.model.forward import random_rows
from tests.tiny import save_tiny

TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=8).map(tuple)  # two ids, so that many pairs open alike


class Counted:
    def __init__(self, runner):
        self.runner, self.device, self.tokens = runner, runner.device, 0

    def logits(self, step, wanted):
        self.tokens += len(step.token_ids)
        return self.runner.logits(step, wanted)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, tokenizer=False, num_hidden_layers=1)
    return LLM(folder, device="cpu", cache_tokens=2048)


def scored_alone(llm, pairs):
    """Each pair's logprob and whether it is greedy, from its own logits."""
    logprobs, greedy = [], []
    for (_, ids), logits in zip(pairs, llm.logits([a + b[:-1] for a, b in pairs]), strict=True):
        rows = logits[-len(ids) :].cpu().double()
        logprobs.append(rows.log_softmax(1)[range(len(ids)), ids].sum().item())
        greedy.append(tuple(rows.argmax(1).tolist()) == ids)
    return logprobs, greedy


def assert_as_if_alone(llm, limits, pairs):
    scores, (logprobs, greedy) = score(llm.engine.runner, limits, pairs), scored_alone(llm, pairs)
    assert [scores[pair].logprob for pair in pairs] == pytest.approx(logprobs, abs=1e-4)
    return [scores[pair].is_greedy for pair in pairs], greedy


def questions():
    examples, *rows = map(tuple, random_rows(100, *[7, 3, 5, 4] * 6))
    return [(examples + rows[i], choice) for i in range(0, 24, 4) for choice in rows[i + 1 : i + 4]]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(TOKENS, TOKENS), max_size=14), st.sampled_from([16, 64, 256]), st.sampled_from([1, 5, 64]))
def test_sharing_changes_no_score(llm, pairs, cache_tokens, step_tokens):
    actual, expected = assert_as_if_alone(llm, Limits(16, cache_tokens, 16, step_tokens), pairs)
    assert actual == expected


def test_greedy_continuations_are_recognised(llm):
    best = tuple(llm.generate([5, 6], max_new_tokens=4, ignore_eos=True)[0].token_ids)
    pairs = [((5, 6), best), ((5, 6), (*best[:3], best[3] ^ 1)), ((5, 6), best[:2])]
    assert assert_as_if_alone(llm, llm.engine.limits, pairs)[0] == [True, False, True]


@pytest.mark.parametrize(("step_tokens", "copies"), [(4, 1), (512, 6)])
def test_a_context_is_computed_once_and_examples_once_a_lane(llm, step_tokens, copies):
    runner, pairs = Counted(llm.engine.runner), questions()
    score(runner, Limits(512, 2048, 16, step_tokens), pairs)
    assert runner.tokens <= 100 * copies + 6 * 7 + sum(len(choice) for _, choice in pairs)


def test_generation_that_is_under_way_survives_scoring(llm):
    options = {"max_new_tokens": 8, "ignore_eos": True}
    expected, stream = llm.generate([5, 6, 7], **options)[0].token_ids, llm.stream([5, 6, 7], **options)
    first, pairs = next(stream), questions()[2::-1] * 2
    scores = llm.engine.score(pairs)
    assert [first, *stream] == expected
    assert [x.logprob for x in scores] == pytest.approx(scored_alone(llm, pairs)[0], abs=1e-4)


def test_onnx_runtime_can_be_wound_back_too(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    save_tiny(tmp_path / "model", tokenizer=False, num_hidden_layers=1)
    llm = LLM(tmp_path / "model", device="cpu", runtime="onnx")
    assert_as_if_alone(llm, Limits(512, 2048, 16, 24), questions())


@pytest.mark.gpu
def test_sharing_on_the_gpu_is_as_close_as_not_sharing(tmp_path):
    save_tiny(tmp_path, tokenizer=False, hidden_size=256, intermediate_size=384, head_dim=64)
    llm, pairs = LLM(tmp_path, dtype="bfloat16", device="cuda", cache_tokens=4096), questions()
    shared = torch.tensor([x.logprob for x in llm.engine.score(pairs)])
    alone, exact = (torch.tensor(scored_alone(m, pairs)[0]) for m in (llm, LLM(tmp_path, device="cpu")))
    assert (shared - exact).norm() <= 2 * (alone - exact).norm()
