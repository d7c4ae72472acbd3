import itertools
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fuselane
from fuselane.engine.engine import Engine
from fuselane.engine.limits import MOST_SEQUENCES, Limits
from fuselane.engine.pages import PagePool
from fuselane.engine.scheduler import Scheduler
from fuselane.engine.sequence import Sequence
from tests.engine.toy import VOCAB, ToyRunner, alone, assert_idle, interrupt_at

either_way = pytest.mark.parametrize("ahead", [False, True], ids=["in step", "a step ahead"])


def engine_with(ahead=True, max_context=64, cache_tokens=64, page_size=16, step_tokens=512):
    limits = Limits(max_context, cache_tokens, page_size, step_tokens)
    return Engine(ToyRunner(limits, ahead), limits)


def run(engine, requests, end_tokens=frozenset()):
    sequences = [Sequence(list(prompt), limit, end_tokens=end_tokens) for prompt, limit in requests]
    for _ in engine.generate(sequences):
        pass
    return [sequence.tokens for sequence in sequences]


def random_requests(count, longest, seed=0):
    rng = random.Random(seed)
    prompts = [rng.choices(range(VOCAB), k=rng.randrange(1, longest)) for _ in range(count)]
    return [(prompt, rng.randint(len(prompt) + 1, longest)) for prompt in prompts]


def recomputed(engine):
    starts = [
        s
        for step in engine.runner.steps
        for s, at in zip(step.sequences, step.cu_seqlens, strict=False)
        if step.positions[at] == 0
    ]
    return len(starts) - len(set(starts))


@either_way
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 20), st.integers(0, 100), st.sampled_from([1, 4, 16]), st.integers(1, 64), st.integers(0, 999))
def test_every_request_gets_what_it_gets_alone(ahead, count, spare, page_size, step_tokens, seed):
    engine = engine_with(ahead, 40, 40 + spare, page_size, step_tokens)
    requests, ends = random_requests(count, 40, seed), frozenset({3, 7})
    assert run(engine, requests, ends) == [alone(*request, ends) for request in requests]
    assert_idle(engine)


def test_thousands_of_requests_pass_through_a_small_cache():
    engine, requests = engine_with(cache_tokens=512, page_size=2), random_requests(2000, 64)
    assert run(engine, requests) == [alone(*request) for request in requests]
    assert recomputed(engine) > 0
    assert_idle(engine)


def test_a_batch_is_bounded_and_refilled_as_rows_end():
    engine = engine_with(cache_tokens=1 << 16)
    requests = [([i % VOCAB], 3 + i % 9) for i in range(600)]
    assert run(engine, requests) == [alone(*request) for request in requests]
    assert [len(step.sequences) for step in engine.runner.steps[:8]] == [MOST_SEQUENCES] * 8


@either_way
def test_a_request_preempted_at_a_page_boundary_resumes(ahead):
    engine, requests = engine_with(ahead, 48, 48), [([1] * 8, 40), ([2] * 10, 40)]
    assert run(engine, requests) == [alone(*request) for request in requests]
    assert recomputed(engine) == 1


def test_a_long_prompt_is_chunked_beside_running_rows():
    engine = engine_with(step_tokens=16, cache_tokens=128)
    run(engine, [([1], 30), ([2] * 40, 42)])
    assert [step.kv_lens.tolist() for step in engine.runner.steps[:4]] == [[1, 15], [2, 30], [3, 40], [4, 41]]


def test_a_step_is_launched_before_the_last_is_read():
    engine = engine_with()
    run(engine, [([1, 2], 5)])
    assert engine.runner.events == [("launch", 0), ("launch", 1), ("read", 0), ("launch", 2), ("read", 1), ("read", 2)]


@either_way
def test_a_token_computed_past_an_end_token_is_dropped(ahead):
    engine, expected = engine_with(ahead), alone([1, 2], 6)
    assert run(engine, [([1, 2], 60)], frozenset(expected[-1:])) == [expected]
    assert len(engine.runner.steps) == 4 + ahead
    assert run(engine, [([5], 64)]) == [alone([5], 64)]


@either_way
def test_an_interrupt_anywhere_frees_every_page_and_spares_other_calls(ahead):
    requests, interrupted = [([1, 2, 3], 7), ([4], 6)], 0
    for point in itertools.count():
        engine = engine_with(ahead, 8, 12, 2, 4)
        bystander = Sequence([9, 9], 7)
        paused = engine.generate([bystander])
        next(paused)
        try:
            with interrupt_at(point):
                run(engine, requests)
            break
        except KeyboardInterrupt:
            interrupted += 1
        with ThreadPoolExecutor(1) as other_thread:  # which would wait for ever for a lock left held
            other_thread.submit(list, paused).result()
        assert bystander.tokens == alone([9, 9], 7)
        assert run(engine, requests) == [alone(*request) for request in requests]
        assert_idle(engine)
    assert interrupted > 300


@either_way
def test_a_long_prompt_ends_though_the_cache_is_taken_at_every_turn(ahead):
    engine, sequence = engine_with(ahead, step_tokens=16), Sequence([2] * 40, 44)
    for _ in itertools.islice(engine.generate([sequence]), 4):
        engine.score([])  # as another thread may
    assert sequence.tokens == alone([2] * 40, 44)


def test_a_dropped_call_stops_running():
    engine = engine_with()
    steps = engine.generate([Sequence([1], 64) for _ in range(5)])
    next(steps)
    del steps
    assert_idle(engine)


def test_threads_share_steps():
    engine, batches = engine_with(cache_tokens=256), [random_requests(5, 64, seed) for seed in range(24)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(lambda requests: run(engine, requests), batches))
    finally:
        sys.setswitchinterval(interval)
    assert results == [[alone(*request) for request in requests] for requests in batches]
    assert_idle(engine)


def test_the_lowest_free_pages_are_used_first():
    pool = PagePool(Limits(64, 1 << 30, 16, 512))
    first, second = pool.open_lane(), pool.open_lane()
    assert pool.grow(first, 17)
    assert pool.grow(second, 1)
    pool.close_lane(first, [])
    assert pool.grow(second, 64)
    assert pool.table[second].tolist() == [2, 0, 1, 3]


def test_scheduling_needs_no_torch():
    code = f"import sys, {Scheduler.__module__}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=f"{fuselane.__path__[0]}/..").returncode == 0
