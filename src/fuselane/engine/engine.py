"""The loop: schedule a step, run it, record the one before."""

from collections import deque
from collections.abc import Callable, Generator

import numpy as np
from torch import Tensor

from fuselane.engine.limits import Limits
from fuselane.engine.runner import Runner
from fuselane.engine.scheduler import Scheduler, Step
from fuselane.engine.scoring import Pair, Score, score
from fuselane.engine.sequence import Sequence
from fuselane.locks import Lock


class Engine:
    """Calls share one scheduler, and whichever call holds the lock takes a step for them all.

    An interrupt can land anywhere, so nothing is repaired. The scheduler is trusted only after work that ran to its
    end. Otherwise the next caller starts a new one, with every page free, from the tokens of the open calls.
    """

    def __init__(self, runner: Runner, limits: Limits):
        self.runner, self.limits = runner, limits
        self._lock = Lock()
        self._calls: dict[object, list[Sequence]] = {}
        self._scheduler: Scheduler | None = None
        self._in_flight: tuple[Step, Callable[[], list[int]]] | None = None

    def generate(self, sequences: list[Sequence]) -> Generator[list[Sequence], None, None]:
        """Run sequences until they are done, yielding those that gained tokens as they do.

        The lock is free while this is suspended, and closing it takes no lock, so it can be dropped at any time.
        """
        call, open_ones, news = object(), deque(sequences), list[Sequence]()
        for sequence in sequences:
            sequence.news = news
        try:
            self._lock.run(self._open, call, sequences)
            while open_ones or news:
                yield self._lock.run(self._advance, news)
                while open_ones and open_ones[0].done:
                    open_ones.popleft()
        finally:
            self._calls.pop(call, None)
            for sequence in open_ones:
                sequence.done = True

    def read_logits(self, texts: list[list[int]], read: Callable[[slice, Tensor], None]) -> None:
        """Pass `read` the logits of every token, some rows at a time.

        Rows are numbered through all the texts in order, and the slice says which of them a tensor holds.
        """
        self._lock.run(self._read_logits, texts, read)

    def score(self, pairs: list[Pair]) -> list[Score]:
        """How likely each continuation is after its context. Pairs that open alike share that work."""
        return self._lock.run(self._score, pairs)

    def _open(self, call: object, sequences: list[Sequence]) -> None:
        scheduler = self._take_scheduler()
        self._calls[call] = sequences
        scheduler.add(sequences)
        self._scheduler = scheduler

    def _advance(self, news: list[Sequence]) -> list[Sequence]:
        # The lock is kept until someone gains a token. Scoring takes the cache, and could starve a long prompt.
        while not news and self._step():
            pass
        latest = news.copy()
        news.clear()
        return latest

    def _read_logits(self, texts: list[list[int]], read: Callable[[slice, Tensor], None]) -> None:
        self._scheduler = None  # this takes the whole cache
        scheduler, done = Scheduler(self.limits), 0
        scheduler.add(Sequence(text, len(text) + 1) for text in texts)
        while step := scheduler.schedule():  # nothing grows, so nothing is preempted and the order holds
            for logits in self.runner.logits(step, np.arange(len(step.token_ids), dtype=np.int32)):
                read(slice(done, done + len(logits)), logits)
                done += len(logits)

    def _score(self, pairs: list[Pair]) -> list[Score]:
        self._scheduler = None  # this takes the whole cache
        scores = score(self.runner, self.limits, pairs)
        return [scores[pair] for pair in pairs]

    def _step(self) -> bool:
        """Returns whether work is under way that has given no token yet."""
        scheduler = self._take_scheduler()
        step = scheduler.schedule()
        launched = None if step is None else (step, self.runner.launch(step))
        if self.runner.asynchronous:  # the device works on this step while the host deals with the last
            launched, self._in_flight = self._in_flight, launched
        if launched is not None:
            ended, tokens = launched
            ended.record(tokens())
        self._scheduler = scheduler
        return step is not None and (launched is None or not ended.answered)

    def _take_scheduler(self) -> Scheduler:
        """The caller puts it back once it has finished with it."""
        scheduler, self._scheduler = self._scheduler, None
        if scheduler is None:
            self.runner.wait()
            scheduler, self._in_flight = Scheduler(self.limits), None
            for sequences in list(self._calls.values()):
                for sequence in sequences:
                    if sequence.complete:
                        sequence.done = True
                scheduler.add(sequences)
        return scheduler
