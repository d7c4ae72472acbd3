"""A model small enough to check by hand: its next token is a checksum of everything that its cache holds for it."""

import sys
import zlib
from contextlib import contextmanager
from copy import deepcopy

import numpy as np

import fuselane

VOCAB = 50


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % VOCAB


def alone(prompt, limit, end_tokens=()):
    tokens = list(prompt)
    while len(tokens) < limit:
        tokens.append(next_token(tokens))
        if tokens[-1] in end_tokens:
            break
    return tokens


class ToyRunner:
    """It caches tokens in place of keys, and reads them back through the page table, so any slip changes its answer."""

    def __init__(self, limits, asynchronous):
        self.limits, self.asynchronous = limits, asynchronous
        self.cache = np.full((limits.pages_for(limits.cache_tokens), limits.page_size), 255)
        self.chosen, self.steps, self.events = [], [], []

    def launch(self, step):
        ids = [self.chosen[~token] if token < 0 else token for token in step.token_ids.tolist()]
        assert len(ids) <= self.limits.step_tokens
        assert len(set(step.slots.tolist())) == len(ids)
        spans = zip(step.kv_lens, np.diff(step.cu_seqlens), strict=True)
        assert step.positions.tolist() == [at for end, count in spans for at in range(end - count, end)]
        self.cache.ravel()[step.slots] = ids
        rows = zip(step.page_table, step.kv_lens, strict=True)
        chosen = self.chosen = [next_token(self.cache[pages].ravel()[:length].tolist()) for pages, length in rows]
        number = len(self.steps)
        self.steps.append(step)
        self.events.append(("launch", number))

        def tokens():
            self.events.append(("read", number))
            return chosen

        return tokens

    def wait(self):
        pass


def assert_idle(engine):
    scheduler = engine._take_scheduler()
    assert scheduler.schedule() is None
    assert scheduler.pages.free == engine.limits.pages_for(engine.limits.cache_tokens)
    assert not engine._calls
    pool, copy = scheduler.pages, deepcopy(scheduler.pages)
    if pool.free <= 1000:  # each page is there once, kept or not
        assert sorted(copy._take() for _ in range(pool.free)) == list(range(pool.free))


@contextmanager
def interrupt_at(point):
    """Press Ctrl-C at one of the places in fuselane where Python looks for signals: as calls begin and return."""
    countdown = iter(range(point))

    def hook(frame, event, argument):
        ours = frame.f_code.co_filename.startswith(fuselane.__path__[0])
        # Python swallows whatever is raised while it finalizes a generator expression.
        if ours and event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>":  # noqa: SIM102
            if next(countdown, None) is None:
                raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)
