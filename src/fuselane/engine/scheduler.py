"""Continuous batching: which tokens the next forward pass takes."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fuselane.engine.limits import MOST_SEQUENCES, Limits
from fuselane.engine.pages import PagePool
from fuselane.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass: the next tokens of some sequences, packed end to end. Arrays are int32."""

    sequences: list[Sequence]
    answered: int  # rows whose next token counts: all, or all but a last one that is in mid-prompt
    token_ids: np.ndarray  # [tokens]; ~row stands for the token that the step before is choosing in that row
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [tokens]
    cu_seqlens: np.ndarray  # [sequences + 1]
    kv_lens: np.ndarray  # [sequences]
    page_table: np.ndarray  # [sequences, pages of the longest]

    @property
    def decoding(self) -> bool:
        return len(self.token_ids) == len(self.sequences)

    def record(self, tokens: list[int]) -> None:
        for sequence, token in zip(self.sequences[: self.answered], tokens, strict=False):
            sequence.record(token)


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives up its own and is later recomputed.

    Scheduling needs no token's value, so it may run one step ahead of `Step.record`. A page can be handed on while a
    step still uses it, because steps run in order.
    """

    def __init__(self, limits: Limits):
        self.limits, self.pages = limits, PagePool(limits)
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    def add(self, sequences: Iterable[Sequence]) -> None:
        """Each must have a limit of at most max_context + 1. The oldest can then always finish."""
        for sequence in sequences:
            sequence.length, sequence.cached = len(sequence.tokens), 0
            self._waiting.append(sequence)

    def schedule(self) -> Step | None:
        self._retire()
        counts: list[int] = []
        budget = self.limits.step_tokens
        while budget and (len(counts) < len(self._running) or self._admit()):
            sequence = self._running[len(counts)]
            if self.pages.grow(sequence.lane, sequence.length):
                counts.append(min(sequence.length - sequence.cached, budget))
                budget -= counts[-1]
            else:
                self._preempt()
        return self._plan(self._running[: len(counts)], counts) if counts else None

    def _retire(self) -> None:
        running = []
        for sequence in self._running:
            if sequence.done or sequence.length == sequence.limit:
                self._release(sequence)
            else:
                running.append(sequence)
        self._running = running

    def _admit(self) -> bool:
        while self._waiting and self._waiting[0].done:
            self._waiting.popleft()
        if not self._waiting or len(self._running) == MOST_SEQUENCES:
            return False
        # A spare page for each running sequence keeps a newcomer from being preempted at once.
        if self.limits.pages_for(self._waiting[0].length) + len(self._running) > self.pages.free:
            return False
        sequence = self._waiting.popleft()
        sequence.lane = self.pages.open_lane()
        most = min(len(sequence.tokens) - 1, sequence.keepable(self.limits))  # the last token runs, for its logits
        sequence.cached = self.pages.resume(sequence.lane, sequence.tokens[:most])
        self._running.append(sequence)
        return True

    def _preempt(self) -> None:
        sequence = self._running.pop()
        self._release(sequence)
        sequence.cached = 0
        self._waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pages.close_lane(sequence.lane, sequence.tokens[: min(sequence.cached, sequence.keepable(self.limits))])

    def _plan(self, sequences: list[Sequence], counts: list[int]) -> Step:
        token_ids, kv_lens, lanes, answered = [], [], [], 0
        for row, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
            end = sequence.cached + count
            token_ids += sequence.tokens[sequence.cached : end]
            if end > len(sequence.tokens):
                token_ids.append(~sequence.row)
            if end == sequence.length:
                sequence.length += 1
                answered += 1
            sequence.cached, sequence.row = end, row
            kv_lens.append(end)
            lanes.append(sequence.lane)

        page_table = self.pages.table[lanes, : self.limits.pages_for(max(kv_lens))]
        lens, cu_seqlens = np.array(kv_lens, np.int32), np.array([0, *counts]).cumsum(dtype=np.int32)
        rows = np.arange(len(counts)).repeat(counts)
        positions = np.arange(len(token_ids), dtype=np.int32) + (lens - cu_seqlens[1:])[rows]
        page, offset = np.divmod(positions, self.limits.page_size)
        slots = page_table[rows, page] * self.limits.page_size + offset
        return Step(sequences, answered, np.array(token_ids, np.int32), positions, slots, cu_seqlens, lens, page_table)
