"""Scoring many continuations, with the tokens that neighbours share computed once.

Sorted, pairs that open alike are side by side: the choices of a question, or the questions after the same examples.
A lane takes a run of them in turn. For each it winds its sequence back to where that pair parts from the last one,
keeps the keys, values and scores before that point, and overwrites the rest.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby, takewhile
from operator import eq
from typing import NamedTuple

import numpy as np
import torch

from fuselane.engine.limits import MOST_SEQUENCES, Limits
from fuselane.engine.runner import Runner
from fuselane.engine.scheduler import Scheduler, Step
from fuselane.engine.sequence import Sequence
from fuselane.progress import progress

Pair = tuple[tuple[int, ...], tuple[int, ...]]  # neither is empty, and all but the last token fit the context


class Score(NamedTuple):
    logprob: float  # of the whole continuation, in natural units
    is_greedy: bool  # whether greedy decoding would give the continuation


@dataclass(frozen=True, slots=True)
class _Job:
    pair: Pair
    kept: int  # positions that the job before it leaves ready

    @property
    def first(self) -> int:
        """The position that predicts the continuation's first token."""
        return len(self.pair[0]) - 1

    @property
    def end(self) -> int:
        return self.first + len(self.pair[1])


class _Lane:
    def __init__(self, pairs: list[Pair], limits: Limits):
        self._jobs = _chain(pairs)
        self.tokens = sum(job.end - job.kept for job in self._jobs)
        self.sequence = Sequence([], limits.max_context + 1)
        self.scores = np.empty((max(job.end for job in self._jobs), 2))  # a position's logprob, and whether it is top
        self._jobs.reverse()
        self.take_next()

    def take_next(self) -> None:
        self.sequence.done = not self._jobs
        if self._jobs:
            self.job = self._jobs.pop()
            self.sequence.tokens, self.sequence.cached = [*self.job.pair[0], *self.job.pair[1]], self.job.kept


def score(runner: Runner, limits: Limits, pairs: Iterable[Pair]) -> dict[Pair, Score]:
    """This takes the runner's whole cache, so others go through `Engine.score`."""
    lanes, results = _lanes(sorted(set(pairs)), limits), {}
    scheduler = Scheduler(limits)
    scheduler.add(lane.sequence for lane in lanes)
    with progress("Scoring", sum(lane.tokens for lane in lanes)) as advance:
        while lanes := [lane for lane in lanes if not lane.sequence.done]:
            _share_step(lanes, limits.step_tokens)
            step = scheduler.schedule()
            assert step is not None
            _run(runner, step, {lane.sequence: lane for lane in lanes}.__getitem__)
            advance(len(step.token_ids))
            for lane in lanes:
                if lane.sequence.cached == lane.job.end:
                    logprobs, tops = lane.scores[lane.job.first : lane.job.end].T
                    results[lane.job.pair] = Score(float(logprobs.sum()), bool(tops.all()))
                    lane.take_next()
    return results


def _chain(pairs: list[Pair]) -> list[_Job]:
    jobs, before, scored_from = [], tuple[int, ...](), 0
    for pair in pairs:
        tokens, first = pair[0] + pair[1], len(pair[0]) - 1
        # A position's score depends on the next token too, and every job runs at least its last position.
        kept = max(sum(takewhile(bool, map(eq, before, tokens[:-1]))) - 1, 0)
        jobs.append(_Job(pair, kept if scored_from <= first else min(kept, first)))
        before, scored_from = tokens, first
    return jobs


def _lanes(pairs: list[Pair], limits: Limits) -> list[_Lane]:
    """Each lane starts from nothing, so there are just enough to fill a step, and never more than the cache holds."""
    if not (jobs := _chain(pairs)):
        return []
    contexts = [list(group) for _, group in groupby(pairs, lambda pair: pair[0])]
    to_fill = -(-2 * limits.step_tokens * len(jobs) // sum(job.end - job.kept for job in jobs))
    room = limits.pages_for(limits.cache_tokens) // (limits.pages_for(max(job.end for job in jobs)) + 1)
    count = max(min(to_fill, room, len(contexts), limits.step_tokens, MOST_SEQUENCES), 1)
    runs = (contexts[i * len(contexts) // count : (i + 1) * len(contexts) // count] for i in range(count))
    return [_Lane([pair for group in run for pair in group], limits) for run in runs]


def _share_step(lanes: list[_Lane], budget: int) -> None:
    """Every lane gets some of the next step: a runner may drop the cache of a sequence that sits one out."""
    for done, lane in enumerate(sorted(lanes, key=lambda lane: lane.job.end - lane.sequence.cached)):
        sequence = lane.sequence
        sequence.length = min(lane.job.end, sequence.cached + budget // (len(lanes) - done))
        budget -= sequence.length - sequence.cached


def _run(runner: Runner, step: Step, lane_of: Callable[[Sequence], _Lane]) -> None:
    spans: list[tuple[_Lane, int, int]] = []  # the positions to score
    wanted: list[int] = []
    targets: list[int] = []
    for sequence, row in zip(step.sequences, step.cu_seqlens[:-1].tolist(), strict=True):
        lane, begin, stop = lane_of(sequence), int(step.positions[row]), sequence.cached
        start = min(max(begin, lane.job.first), stop)
        spans.append((lane, start, stop))
        wanted += range(row + start - begin, row + stop - begin)
        targets += sequence.tokens[start + 1 : stop + 1]

    left, parts = torch.tensor(targets, dtype=torch.long, device=runner.device), []
    for logits in runner.logits(step, np.array(wanted, np.int32)):
        ids, left = left[: len(logits)], left[len(logits) :]
        logprobs = logits.log_softmax(1, dtype=torch.float32).gather(1, ids[:, None])[:, 0]
        parts.append(torch.stack([logprobs, logits.argmax(1) == ids], 1))
    scores = torch.cat(parts).cpu().numpy() if parts else np.empty((0, 2))
    for lane, start, stop in spans:
        lane.scores[start:stop], scores = scores[: stop - start], scores[stop - start :]
