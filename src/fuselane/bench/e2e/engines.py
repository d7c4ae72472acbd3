"""fuselane and its peers, each behind the few calls that timing a model needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fuselane.bench import reference
from fuselane.bench.rows import Row
from fuselane.checkpoint import PRESETS, Checkpoint
from fuselane.llm import LLM
from fuselane.ops import backends


@dataclass(frozen=True, slots=True)
class Setup:
    """The model that every engine loads. Only fuselane takes `weights` and `cache_tokens`."""

    model: str
    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    weights: str | None = None
    cache_tokens: int | None = None


class Engine(Protocol):
    details: Row  # what really runs

    def generate(self, prompts: list[list[int]], new_tokens: Sequence[int]) -> list[list[int]]:
        """Greedily, past any end token."""

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        """The last few rows for one sequence, from the same weights, with no cache and no batch."""


class Fuselane:
    def __init__(self, setup: Setup):
        self.llm = LLM(
            setup.checkpoint,
            weights=setup.weights,
            dtype=setup.dtype,
            device=setup.device,
            cache_tokens=setup.cache_tokens,
        )
        self.details: Row = {"weights": setup.weights, "backend": backends.usable(setup.device)[0]}

    def generate(self, prompts: list[list[int]], new_tokens: Sequence[int]) -> list[list[int]]:
        completions = self.llm.generate(prompts, max_new_tokens=list(new_tokens), ignore_eos=True)
        return [completion.token_ids for completion in completions]

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        return reference.logits(self.llm.model, token_ids, last)


class Transformers:
    """One batch, padded on the left, which runs until its longest request ends."""

    def __init__(self, setup: Setup):
        from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

        if setup.checkpoint.folder is not None:
            self.model = AutoModelForCausalLM.from_pretrained(setup.checkpoint.folder.path, dtype=setup.dtype)
        else:
            preset = PRESETS.get(setup.model)
            config = AutoConfig.for_model(**preset) if preset else AutoConfig.from_pretrained(setup.model)
            with setup.device:
                self.model = AutoModelForCausalLM.from_config(config, dtype=setup.dtype)
        self.model.to(setup.device).eval()
        self.model.generation_config = GenerationConfig()  # drops the checkpoint's end tokens and sampling
        self.details: Row = {"weights": None, "backend": self.model.config._attn_implementation}

    def generate(self, prompts: list[list[int]], new_tokens: Sequence[int]) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device)
        rows = self.model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=max(new_tokens))
        return [row[width : width + count] for row, count in zip(rows.tolist(), new_tokens, strict=True)]

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        ids = torch.tensor([token_ids], device=self.model.device)
        return self.model(ids, use_cache=False, logits_to_keep=last).logits[0].float()


Loader = Callable[[Setup], Engine]
PEERS: dict[str, Loader] = {"transformers": Transformers}
