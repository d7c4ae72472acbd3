"""What an engine is given, and the few calls that timing it needs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fuselane import torchrun
from fuselane.bench import timing
from fuselane.bench.rows import Row, name_of
from fuselane.checkpoint import Checkpoint
from fuselane.checkpoint.checkpoint import preset_or_file
from fuselane.model.config import ModelConfig
from fuselane.model.shard import Shard

Tick = Callable[[Sequence[int]], None]  # told of the requests that have just gained a token


@dataclass(frozen=True, slots=True)
class Setup:
    """The model that every engine loads, and how."""

    model: str
    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    weights: str | None = None
    cache_tokens: int | None = None  # for fuselane and vLLM
    runtime: str = "torch"  # for fuselane
    temperature: float = 0.0
    seed: int = 0
    longest: int | None = None  # the context that the workloads need
    graph: str | None = None  # for onnxruntime: a model file. For fuselane on ONNX Runtime: an exported folder.
    share_buffers: bool = False  # for onnxruntime
    scratch: str = ""  # a folder that lasts as long as the engine

    @property
    def weight_format(self) -> str:
        return self.weights or self.checkpoint.format(None) or name_of(self.dtype)

    def own_config(self) -> ModelConfig:
        """Under torchrun, that of this rank's shard."""
        return Shard(torchrun.rank(), torchrun.count()).config(self.checkpoint.config)

    def random_config(self) -> Row:
        """The content of config.json, for a model that has no stored weights."""
        return dict(preset_or_file(self.model))

    def embedding_bytes(self) -> int:
        """What decoding leaves unread. A tied table is read as the head."""
        config = self.checkpoint.config
        return 0 if config.tied_embeddings else config.vocab_size * config.hidden_size * self.dtype.itemsize


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    step: int  # of the weights, those that every decode step reads
    cache: int = 0  # taken in advance, whatever the workload


class Engine(ABC):
    setup: Setup
    precision: torch.dtype  # the coarsest type that its activations take
    building_seconds = 0.0  # of its loading, what a user would spend only once
    can_be_checked = True

    @abstractmethod
    def generate(
        self, prompts: list[list[int]], new_tokens: Sequence[int], temperature: float, tick: Tick
    ) -> list[list[int]]:
        """Past any end token, and with no top-k or top-p."""

    @abstractmethod
    def details(self) -> Row:
        """What really runs: "weights", "backend" for attention, and "version"."""

    @abstractmethod
    def footprint(self) -> Footprint: ...

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        """The last few rows for one sequence, from the same weights, in one pass and with no batch."""
        raise NotImplementedError

    def prepare(self, batch: int, length: int) -> None:
        """Until the next call of this, every batch has this size, and at most this length when padded."""
        return None

    def sampler(self, logits: Tensor, temperature: float) -> Callable[[], object]:
        """Its way to choose tokens from logits [batch, vocabulary]."""
        return lambda: choose(logits.float(), temperature)

    @torch.inference_mode()
    def sampling_seconds(self, batch: int, temperature: float) -> float | None:
        """Timed apart, since within a run it would take a wait for the device."""
        setup = self.setup
        logits = torch.randn(batch, setup.checkpoint.config.vocab_size, dtype=setup.dtype, device=setup.device)
        call = self.sampler(logits, temperature)
        call()
        return timing.eager(call, setup.device)

    def close(self) -> None:
        """End any processes of its own."""
        return None


def choose(logits: Tensor, temperature: float) -> Tensor:
    return (logits / temperature).softmax(-1).multinomial(1)[:, 0] if temperature else logits.argmax(-1)


def from_steps(steps: Sequence[Sequence[int]], new_tokens: Sequence[int]) -> list[list[int]]:
    """Each request's tokens, from those of a batch that ran until its longest request ended."""
    return [list(row[:count]) for row, count in zip(zip(*steps, strict=True), new_tokens, strict=True)]
