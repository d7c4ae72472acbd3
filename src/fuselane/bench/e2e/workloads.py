"""The requests that whole models are timed on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MOST_REQUESTS = 1 << 14
MOST_PROMPT_TOKENS = 1 << 20


@dataclass(frozen=True, slots=True)
class Workload:
    """Requests that arrive together. End tokens are ignored."""

    name: str
    prompt_lengths: tuple[int, ...]
    new_tokens: tuple[int, ...]
    # If set, a run with this many new tokens a request is timed too and subtracted, which leaves decode alone.
    baseline: int = 0
    text: tuple[int, ...] = ()  # each prompt is the start of this, or else random

    @property
    def timed_tokens(self) -> int:
        return sum(self.new_tokens) - self.baseline * len(self.new_tokens)

    @property
    def lengths(self) -> list[int]:
        """Of each prompt and its completion together."""
        return [prompt + new for prompt, new in zip(self.prompt_lengths, self.new_tokens, strict=True)]

    @property
    def steps(self) -> int:
        """Of decoding: the first new token comes from the pass over the prompt."""
        return max(self.new_tokens) - 1

    def prompts(self, vocab_size: int, seed: int = 0) -> list[list[int]]:
        if self.text:
            return [list(self.text[:length]) for length in self.prompt_lengths]
        generator = np.random.default_rng(seed)
        return [generator.integers(vocab_size, size=length).tolist() for length in self.prompt_lengths]


def decode(batch: int) -> Workload:
    return Workload(f"decode-{batch}", (128,) * batch, (258,) * batch, baseline=2)


def sweep(
    batches: Sequence[int], lengths: Sequence[int], steps: int, ragged: bool, texts: Mapping[int, tuple[int, ...]]
) -> list[Workload]:
    """Each batch size with each length. A ragged batch has lengths that rise evenly to the one named."""
    return [
        Workload(
            f"{batch}x{length}" + "-ragged" * ragged,
            tuple(-(-length * (i + 1) // batch) if ragged else length for i in range(batch)),
            (steps + 1,) * batch,
            text=texts.get(length, ()),
        )
        for batch in batches
        for length in lengths
    ]


_FOR_GPUS = [
    *map(decode, (1, 16, 64)),
    Workload("first-token", (2048,), (1,)),
    Workload("ragged", tuple(32 + 389 * i % 993 for i in range(128)), tuple(32 + 151 * i % 481 for i in range(128))),
]
_FOR_CPUS = [Workload("batch-1", (128,), (64,)), Workload("ragged-8", tuple(range(16, 129, 16)), (64,) * 8)]
SUITES = {name: {w.name: w for w in suite} for name, suite in [("gpu", _FOR_GPUS), ("cpu", _FOR_CPUS)]}
