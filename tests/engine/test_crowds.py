"""Thousands of requests through a cache that holds a few dozen, and calls without end."""

import gc
import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from fuselane import LLM
from fuselane.engine.scheduler import Scheduler
from tests.engine.toy import assert_idle
from tests.model.test_gpu import SIZES
from tests.tiny import save_tiny


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("tiny"))
    return LLM(folder, device="cpu", cache_tokens=512)


def requests(llm, count):
    """Most end soon. Now and then a dozen in a row grow by pages, which is more than the scheduler keeps spare."""
    rng, page = random.Random(0), llm.engine.limits.page_size
    prompts = [rng.choices(range(256), k=rng.randint(1, 2 * page)) for _ in range(count)]
    return prompts, [rng.randint(2 * page, 4 * page) if i % 700 < 12 else rng.randint(1, 4) for i in range(count)]


def generate(llm, prompts, counts):
    return [completion.token_ids for completion in llm.generate(prompts, max_new_tokens=counts, ignore_eos=True)]


def crowd(llm, prompts, counts):
    """All finish, though some are preempted, and they return every page."""
    with mock.patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt:
        completions = generate(llm, prompts, counts)
    assert list(map(len, completions)) == counts
    assert preempt.call_args.args == (llm.engine._scheduler,)  # a new scheduler would have all pages anyway
    assert_idle(llm.engine)
    return completions


def test_in_fp32_each_equals_its_solo_run(llm):
    prompts, counts = requests(llm, 2000)
    solo = [generate(llm, [prompt], count)[0] for prompt, count in zip(prompts, counts, strict=True)]
    assert crowd(llm, prompts, counts) == solo


@pytest.mark.parametrize(("device", "count"), [("cpu", 40), pytest.param("cuda", 2000, marks=pytest.mark.gpu)])
def test_in_bf16_each_token_is_within_rounding_of_the_best(tmp_path, device, count):
    reference = save_tiny(tmp_path, tokenizer=False, **SIZES).to(device)
    llm = LLM(tmp_path, dtype="bf16", device=device, cache_tokens=2048 if device == "cuda" else 512)  # 32 pages
    prompts, counts = requests(llm, count)
    completions = crowd(llm, prompts, counts)

    # Padding on the right leaves each row a solo run. Position i predicts token i + 1.
    rows = [torch.tensor(prompt + new) for prompt, new in zip(prompts, completions, strict=True)]
    marks = [torch.arange(1, len(row)) >= len(prompt) for row, prompt in zip(rows, prompts, strict=True)]
    ids, is_new = (pad_sequence(each, batch_first=True).to(device) for each in (rows, marks))
    for ids_part, new_part in zip(ids.split(250), is_new.split(250), strict=True):
        with torch.no_grad():
            exact = reference(ids_part[:, :-1]).logits
            with torch.autocast(device, torch.bfloat16):
                rounding = (reference(ids_part[:, :-1]).logits - exact).abs().amax((1, 2))
        shortfall = exact.amax(2) - exact.gather(2, ids_part[:, 1:, None])[..., 0]
        # Each logit may be twice as far off as plain bf16's worst in its row, and both the chosen and the best may be.
        assert (shortfall / rounding[:, None])[new_part].max() <= 2 * 2

    if device == "cuda":  # the same lengths need the same graphs
        held = torch.cuda.memory_allocated()
        crowd(llm, [prompt[::-1] for prompt in prompts], counts)
        assert torch.cuda.memory_allocated() <= held


def every_verb(llm, seed):
    prompts = [random.Random(seed).choices(range(256), k=length) for length in (5, 20 + seed, 60)]
    return (
        llm.generate(prompts, max_new_tokens=3, temperature=1.0, seed=seed),
        llm.chat([{"role": "user", "content": str(seed)}], max_new_tokens=2),
        next(llm.stream(prompts[0]), None),  # and abandoned
        llm.score([(prompt, [1, 2]) for prompt in prompts]),
        [logits.tolist() for logits in llm.logits([prompts[0][:3]])],
    )


def test_memory_stays_flat_over_calls_of_every_kind(llm):
    def held_after(seeds):
        for seed in seeds:
            every_verb(llm, seed)
        gc.collect()
        sys._clear_internal_caches()  # which keep thousands of the attribute names that torch looks up
        return sum(type(each) is torch.Tensor for each in gc.get_objects()), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (tensors, size), (later_tensors, later_size) = held_after(range(10)), held_after(range(10, 40))
    finally:
        tracemalloc.stop()
    assert later_tensors <= tensors
    assert later_size - size < 20_000  # less than the prompts of those calls


def test_threads_may_mix_calls_of_every_kind(llm):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(every_verb, [llm] * 24, range(24))) == [every_verb(llm, seed) for seed in range(24)]
    assert_idle(llm.engine)
