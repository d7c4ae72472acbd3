"""The requests that whole models are timed on."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Workload:
    """Requests that arrive together. Decoding is greedy, and end tokens are ignored."""

    name: str
    prompt_lengths: tuple[int, ...]
    new_tokens: tuple[int, ...]
    # If set, a run with this many new tokens a request is timed too and subtracted, which leaves decode alone.
    baseline: int = 0

    @property
    def timed_tokens(self) -> int:
        return sum(self.new_tokens) - self.baseline * len(self.new_tokens)

    def prompts(self, vocab_size: int) -> list[list[int]]:
        generator = np.random.default_rng(0)
        return [generator.integers(vocab_size, size=length).tolist() for length in self.prompt_lengths]


def decode(batch: int) -> Workload:
    return Workload(f"decode-{batch}", (128,) * batch, (258,) * batch, baseline=2)


_FOR_GPUS = [
    *map(decode, (1, 16, 64)),
    Workload("first-token", (2048,), (1,)),
    Workload("ragged", tuple(32 + 389 * i % 993 for i in range(128)), tuple(32 + 151 * i % 481 for i in range(128))),
]
_FOR_CPUS = [Workload("batch-1", (128,), (64,)), Workload("ragged-8", tuple(range(16, 129, 16)), (64,) * 8)]
SUITES = {name: {w.name: w for w in suite} for name, suite in [("gpu", _FOR_GPUS), ("cpu", _FOR_CPUS)]}
