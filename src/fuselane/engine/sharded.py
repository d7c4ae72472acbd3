"""Running a step on several ranks. Each schedules for itself, and comes to the same step from the same tokens."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

import numpy as np
from torch import Tensor

from fuselane.engine import sampling
from fuselane.engine.limits import MOST_SEQUENCES, Limits
from fuselane.engine.runner import Tensors, TorchRunner
from fuselane.engine.scheduler import Step
from fuselane.model.llama import Llama
from fuselane.model.screen import Screen
from fuselane.ranks import Ranks, digest


class ShardedRunner(TorchRunner):
    def __init__(self, model: Llama, limits: Limits, screen: Screen | None, ranks: Ranks):
        super().__init__(model, limits, screen)
        self._ranks, self._name = ranks, ranks.random().to_bytes(8)  # the ranks may share other models too
        self._rehearses = False  # a rank that rehearsed a step when another did not would pair the wrong sums
        if not ranks.on_nccl:
            self.graphs = None
        if self.graphs is not None:
            weakref.finalize(self, self.graphs.clear)  # at exit, NCCL would wait for the graphs that use it

    def launch(self, step: Step) -> Callable[[], list[int]]:
        key = self._key(step, *sampling.controls(step).values())
        tokens, wait = self._ranks.together(key, partial(super().launch, step)), self._ranks.mark()

        def watched() -> list[int]:
            wait()
            return tokens()

        return watched

    def logits(self, step: Step, wanted: np.ndarray) -> Iterator[Tensor]:
        parts = super().logits(step, wanted)
        first = self._ranks.together(self._key(step, wanted, step.kv_lens), lambda: list(islice(parts, 1)))
        self.wait()
        return chain(first, parts)  # the first ran the model, and the rest take only the head

    def wait(self) -> None:
        self._ranks.mark()()
        super().wait()

    def _choose(self, tensors: Tensors) -> None:
        """Ranks may round the head or the sampler's sums differently, so all take the tokens of the first."""
        super()._choose(tensors)
        self._ranks.from_first(self._exchange.buffer[:MOST_SEQUENCES])

    def _key(self, step: Step, *others: np.ndarray) -> int:
        arrays = step.token_ids, step.positions, step.slots, step.cu_seqlens, *others
        return digest(self._name, *(array.tobytes() for array in arrays))
