"""The GPU's way of decoding: a step ahead, in padded graphs. On a CPU, a stand-in plays the graphs."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fuselane import LLM
from fuselane.engine.graphs import bucket
from tests.engine.chats import computed, converse, watch
from tests.tiny import save_tiny

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Replays:
    """Like a graph, it goes on using the tensors that it was given the first time."""

    def __init__(self):
        self._graphs = {}

    def run(self, key, prepare):
        if key not in self._graphs:
            self._graphs[key] = prepare()
        self._graphs[key]()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny(folder, hidden_size=256, intermediate_size=512)


@pytest.fixture
def load(saved, device):
    def load(**options):
        llm = LLM(saved[0], device=device, **{"cache_tokens": 4096} | options)
        runner = llm.engine.runner
        if device == "cpu":
            runner.graphs, runner.asynchronous = Replays(), True
        for pages in runner.cache.layers:
            for tensor in pages:
                tensor.fill_(torch.nan)
        return llm

    return load


def prompts_of(*lengths):
    return [random.Random(length).choices(range(256), k=length) for length in lengths]


def generate(llm, prompts, count, **options):
    return [c.token_ids for c in llm.generate(prompts, max_new_tokens=count, ignore_eos=True, **options)]


@pytest.fixture
def assert_among_best(saved, device):
    """Each token is among the fp32 reference's best, within twice the error that bf16 gives the reference itself."""
    reference = saved[1]

    def check(prompts, completions, top_k=1):
        for prompt, new in zip(prompts, completions, strict=True):
            ids = torch.tensor([prompt + new[:-1]])
            with torch.no_grad():
                logits = reference(ids).logits[0, len(prompt) - 1 :]
                with torch.autocast("cpu", torch.bfloat16, enabled=device == "cuda"):
                    error = (reference(ids).logits[0, len(prompt) - 1 :] - logits).abs().max()
            shortfall = logits.topk(top_k).values[:, -1] - logits[range(len(new)), new]
            assert shortfall.max() <= 2 * 2 * error  # both the chosen logit and the best may be off

    return check


def test_graphs_serve_rows_as_they_come_and_go(load, assert_among_best):
    llm, prompts, counts = load(), prompts_of(3, 64, 130, 15, 62), [70, 4, 30, 12, 50]
    for _ in range(2):  # capturing, then only replaying
        completions = generate(llm, prompts, counts)
        assert [len(new) for new in completions] == counts
        assert_among_best(prompts, completions)
        assert sorted(key[:2] for key in llm.engine.runner.graphs._graphs) == [(1, 1), (2, 2), (4, 4), (8, 8), (8, 384)]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "seed": 1}], ids=len)
def test_graphs_equal_eager_steps(load, options):
    """Four rows of 256 tokens in all need no padding, so both run the same kernels."""
    graphed, eager, prompts = load(), load(), prompts_of(3, 64, 130, 59)
    eager.engine.runner.graphs, eager.engine.runner.asynchronous = None, False
    assert generate(graphed, prompts, 70, **options) == generate(eager, prompts, 70, **options)


def test_padding_rows_write_nothing(load, assert_among_best):
    llm, prompts = load(cache_tokens=512), prompts_of(3, 9, 20)
    assert_among_best(prompts, generate(llm, prompts, 6))
    for keys, values in llm.engine.runner.cache.layers:
        assert keys[..., 0, 0].isfinite().sum() == values[..., 0, 0].isfinite().sum() == 3 + 9 + 20 + 3 * 5


def test_preempted_rows_resume(load, assert_among_best, monkeypatch):
    llm, prompts, starts = load(cache_tokens=256), prompts_of(60, 50, 40), []
    launch = llm.engine.runner.launch
    monkeypatch.setattr(llm.engine.runner, "launch", lambda step: starts.extend(step.positions == 0) or launch(step))
    assert_among_best(prompts, generate(llm, prompts, 90))
    assert sum(starts) > len(prompts)


@pytest.mark.parametrize("cache_tokens", [4096, 384], ids=["roomy", "evicting"])
def test_chats_start_on_kept_pages(load, assert_among_best, cache_tokens):
    llm, opening = load(cache_tokens=cache_tokens), "Both chats open with these words, which fill a page of the cache. "
    steps = watch(llm)
    prompts, completions = zip(*converse(llm, [opening + "Hi", opening + "Hello"], 4), strict=True)
    assert_among_best(prompts, completions)
    assert computed(steps) < 0.7 * sum(map(len, prompts))


def test_one_token_after_kept_pages_is_a_decode_step(load, assert_among_best):
    llm = load()
    messages, steps = [{"role": "user", "content": "x" * 111}], watch(llm)
    prompt = llm.chat_prompt(messages)
    for _ in range(2):
        steps.clear()
        assert_among_best([prompt], [llm.chat(messages, max_new_tokens=8, ignore_eos=True)[0].token_ids])
    assert [step.positions.tolist() for step in steps] == [[at] for at in range(128, 136)]


def test_a_full_batch_of_full_contexts_fits_the_buffers(load, assert_among_best):
    llm, prompts = load(max_context=20, cache_tokens=1 << 15), prompts_of(17) * 260
    completions = generate(llm, prompts, 3, temperature=1.0, top_k=3, top_p=0.99, seed=range(260))
    assert_among_best(prompts[::37], completions[::37], top_k=3)
    assert bucket(256) == 256


def test_sampling_in_graphs_follows_the_seed(load, assert_among_best):
    llm, prompts = load(), prompts_of(3, 9, 20)
    first, again, other = (generate(llm, prompts, 24, temperature=1.0, top_k=5, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert_among_best(prompts, first, top_k=5)


def test_an_end_token_ends_a_row_that_has_run_ahead(load):
    llm, prompts = load(), prompts_of(9)
    [whole] = generate(llm, prompts, 20)
    llm.end_tokens = frozenset({whole[10]})
    assert llm.generate(prompts)[0].token_ids == whole[: whole.index(whole[10]) + 1]
    assert generate(llm, prompts, 20) == [whole]


@pytest.mark.parametrize("call", [1, 2, 3], ids=["prefill", "first decode", "capture"])
def test_an_interrupted_step_leaves_the_graphs_usable(load, assert_among_best, monkeypatch, call):
    llm, prompts, calls = load(), prompts_of(9, 20), iter(range(call - 1))
    head = llm.model.head

    def interrupted(hidden):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return head(hidden)

    with monkeypatch.context() as patch:
        patch.setattr(llm.model, "head", interrupted)
        with pytest.raises(KeyboardInterrupt):
            generate(llm, prompts, 8)
    assert_among_best(prompts, generate(llm, prompts, 8))


def test_threads_and_streams_share_the_graphs(load, assert_among_best, device):
    llm, prompts = load(), prompts_of(3, 64, 130, 15, 62, 9)

    def work(prompt):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            llm.score([(prompt, [1, 2])])
            return generate(llm, [prompt], 30)[0]

    with ThreadPoolExecutor(3) as pool:
        assert_among_best(prompts, list(pool.map(work, prompts)))
