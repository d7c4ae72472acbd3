"""A chat's turn starts on the pages of earlier ones, and says what it would have said without them."""

import io
import itertools
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuselane import LLM
from fuselane.cli.chat import chat as chat_command
from fuselane.engine.engine import Engine
from fuselane.engine.limits import Limits
from fuselane.engine.sequence import Sequence
from fuselane.quantize import calibrate
from tests.engine.chats import computed, converse, watch
from tests.engine.toy import VOCAB, ToyRunner, alone, assert_idle, interrupt_at
from tests.tiny import save_tiny

either_way = pytest.mark.parametrize("ahead", [False, True], ids=["in step", "a step ahead"])


def engine_with(
    ahead=True, max_context=64, cache_tokens=64, page_size=4, step_tokens=512, kept_tokens=1 << 20, **others
):
    limits = Limits(max_context, cache_tokens, page_size, step_tokens, kept_tokens, **others)
    return Engine(ToyRunner(limits, ahead), limits)


def say(engine, prompt, new=1, reuses=True):
    sequence = Sequence(list(prompt), len(prompt) + new, reuses=reuses)
    list(engine.generate([sequence]))
    assert sequence.tokens == alone(prompt, sequence.limit)
    return sequence.tokens


def cost(engine, prompt, **options):
    """The tokens that are computed to answer a prompt with one more."""
    engine.runner.steps.clear()
    say(engine, prompt, **options)
    return computed(engine.runner.steps)


@either_way
@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 100), st.sampled_from([1, 2, 8]), st.integers(1, 64), st.integers(0, 80), st.integers(0, 999))
def test_branching_chats_get_what_they_get_alone(ahead, spare, page_size, step_tokens, kept_tokens, seed):
    engine, rng = engine_with(ahead, 40, 40 + spare, page_size, step_tokens, kept_tokens), random.Random(seed)
    ends, history, calls = frozenset({3, 7}), [[1]], []
    for _ in range(8):
        prompts = [rng.choice(history)[: rng.randint(1, 32)] + rng.choices([0, 1], k=rng.randrange(8)) for _ in "abcd"]
        batch = [Sequence(p, rng.randint(len(p) + 1, 40), end_tokens=ends, reuses=rng.random() < 0.8) for p in prompts]
        calls.append((call := engine.generate(batch), batch, [alone(s.tokens, s.limit, ends) for s in batch]))
        history += calls[-1][2]
        list(itertools.islice(call, rng.randint(1, 30)))  # so some calls are still open when the next begins
        if rng.random() < 0.2:
            calls.pop()[0].close()
    for call, batch, expected in calls:
        list(call)
        assert [sequence.tokens for sequence in batch] == expected
    assert_idle(engine)


@either_way
@pytest.mark.parametrize("keeps_replies", [True, False])
def test_twins_are_preempted_and_cancelled_on_shared_pages(ahead, keeps_replies):
    """Another thread may cancel a sequence while a step is in flight, which leaves a token in the cache unrecorded."""
    restarts = 0
    for seed in range(40):
        rng, history, batch = random.Random(seed), [[1] * 8], []
        engine = engine_with(ahead, 24, rng.randint(24, 48), 2, rng.randint(3, 30), keeps_replies=keeps_replies)
        launch, reached = engine.runner.launch, {}

        def meddle(step, rng=rng, batch=batch, launch=launch):
            if rng.random() < 0.08:
                rng.choice(batch).done = True
            return launch(step)

        engine.runner.launch = meddle
        for _ in range(6):
            prompts = [rng.choice(history)[: rng.randint(3, 18)] for _ in "abc"] * 2
            batch[:] = [Sequence(list(prompt), rng.randint(19, 24), reuses=True) for prompt in prompts]
            list(engine.generate(batch))
            for prompt, sequence in zip(prompts, batch, strict=True):
                assert sequence.tokens == alone(prompt, sequence.limit)[: len(sequence.tokens)]
                history.append([*sequence.tokens, rng.randrange(VOCAB)])
        for step in engine.runner.steps:
            readers = Counter(
                page for row, n in zip(step.page_table, step.kv_lens, strict=True) for page in row[: (n + 1) // 2]
            )
            assert all(readers[page] == 1 for page in step.slots // 2)  # no shared page is written
            for sequence, start, end in zip(
                step.sequences, step.positions[step.cu_seqlens[:-1]], step.kv_lens, strict=True
            ):
                restarts += 0 < start < reached.get(sequence, 0)
                reached[sequence] = end
        assert_idle(engine)
    assert restarts > 10


@either_way
def test_a_turn_computes_under_a_page_of_the_turns_before_it(ahead):
    engine, tokens, turns = engine_with(ahead, 1024, 1024), [], 60
    for turn in range(turns):
        tokens = say(engine, [*tokens, *[turn % VOCAB] * 6], 9)
    assert computed(engine.runner.steps) < len(tokens) + turns * 4


def test_only_whole_pages_before_a_difference_and_the_last_token_are_reused():
    engine, prompt = engine_with(cache_tokens=256), list(range(16))
    assert [cost(engine, each) for each in (prompt, prompt, [*prompt, 0], prompt[:7])] == [16, 4, 1, 3]
    assert cost(engine, [*prompt[:9], 0, *prompt[10:]]) == 8
    assert cost(engine, prompt[4:]) == 12  # the same tokens, in other places


def test_other_sequences_neither_keep_nor_reuse():
    engine, prompt = engine_with(), list(range(9))
    assert [cost(engine, prompt, reuses=reuses) for reuses in (False, True, False, True)] == [9, 9, 9, 1]


@pytest.mark.parametrize(("keeps_replies", "costs"), [(True, [1, 1]), (False, [9, 1])])
def test_a_reply_may_be_left_for_the_next_turn_to_read(keeps_replies, costs):
    engine = engine_with(keeps_replies=keeps_replies)
    turn = say(engine, list(range(9)), 8)
    assert [cost(engine, turn), cost(engine, turn)] == costs


def test_running_chats_share_pages():
    engine, opening = engine_with(), list(range(8))
    say(engine, opening)
    list(engine.generate([Sequence([*opening, token], 10, reuses=True) for token in range(3)]))
    assert engine.runner.steps[-1].page_table.tolist() == [[0, 1, 2], [0, 1, 3], [0, 1, 4]]


def test_the_longest_unused_chat_loses_its_last_pages_first():
    engine, old, recent = engine_with(max_context=32, cache_tokens=32), [1] * 13, [2] * 13
    for prompt in recent, old, recent:
        say(engine, prompt)
    say(engine, [3] * 12, reuses=False)  # three pages, where two hold nothing
    assert (cost(engine, recent), cost(engine, old)) == (1, 5)


def test_old_chats_do_not_fill_a_large_cache():
    engine, rng = engine_with(cache_tokens=1 << 16, kept_tokens=40), random.Random(0)
    for _ in range(200):
        say(engine, rng.choices(range(VOCAB), k=20))
    assert max(step.slots.max() for step in engine.runner.steps) < 40 + 20


@either_way
def test_an_interrupt_anywhere_leaves_no_wrong_page(ahead):
    for point in itertools.count():
        engine = engine_with(ahead, 10, 10, 2, 4)
        first = say(engine, [1, 2, 3], 2)
        try:
            with interrupt_at(point):
                say(engine, [*first, 4], 2)
                say(engine, [5] * 7)
            break
        except KeyboardInterrupt:
            say(engine, [*first, 4, 4], 2)
            say(engine, [5] * 8)
            assert_idle(engine)
    assert point > 300


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 3}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "fp8 cache"])  # the second has a sliding window
def test_turns_equal_fresh_runs(tmp_path, kind, options):
    save_tiny(folder := tmp_path / "model", "mistral" if kind == "mistral" else "llama")
    fp8 = {}
    if kind == "fp8 cache":
        (text := tmp_path / "text").write_text("Rivers reach the sea. " * 100)
        fp8 = {"kv_cache": "fp8", "scales": calibrate(folder, tmp_path / "scales", text=text, tokens=512).output}
    llm = LLM(folder, device="cpu", **fp8)
    steps = watch(llm)
    prompts, said = zip(*converse(llm, ["Hi", "Hello", "Hi"], 5, **options), strict=True)
    assert computed(steps) < sum(map(len, prompts)) / 2
    fresh = llm.generate(prompts, max_new_tokens=6, ignore_eos=True, **options)
    assert list(said) == [completion.token_ids for completion in fresh]


def test_only_conversations_reuse(tiny):
    llm, messages = LLM(tiny, device="cpu"), [{"role": "user", "content": "Tell me all about rivers"}]
    steps, ids = watch(llm), llm.chat_prompt(messages)

    def work(verb, prompt):
        steps.clear()
        list(verb(prompt, max_new_tokens=1))
        return computed(steps)

    assert [work(llm.generate, ids), work(llm.stream, ids), work(llm.chat, messages)] == [len(ids)] * 3
    assert [work(llm.generate, ids), work(llm.stream, ids)] == [len(ids)] * 2
    assert [work(llm.chat, messages), work(llm.stream, messages)] == [len(ids) % 16] * 2
    assert "".join(llm.stream(messages, max_new_tokens=9)) == llm.generate(ids, max_new_tokens=9)[0].text


def test_scores_and_chats_do_not_disturb_each_other(tiny):
    llm, pairs = LLM(tiny, device="cpu"), [("Two and two " * 9, "make four")]
    scores, turns = llm.score(pairs), converse(llm, ["Hi"], 3)
    assert llm.score(pairs) == scores
    assert converse(llm, ["Hi"], 3) == turns
    llm.logits(pairs[0])
    assert converse(llm, ["Hi"], 3) == turns


def test_threads_chat_through_a_small_cache(tiny):
    llm, openings = LLM(tiny, device="cpu", cache_tokens=320), [[f"Please tell me about {i % 4}"] for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        prompts, said = zip(*itertools.chain(*pool.map(converse, [llm] * 8, openings, [3] * 8)), strict=True)
    assert list(said) == [c.token_ids for c in llm.generate(prompts, max_new_tokens=6, ignore_eos=True)]
    assert_idle(llm.engine)


def test_the_chat_command_reuses(tiny, monkeypatch):
    llm = LLM(tiny, device="cpu")
    steps = watch(llm)
    monkeypatch.setattr("fuselane.LLM", lambda *arguments, **options: llm)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nMore\nAnd more\n"))
    chat_command(tiny, max_new_tokens=2)
    assert sum(0 in step.positions for step in steps) == 1
