"""fuselane and its peers, each behind the few calls that timing a model needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from fuselane.bench import reference
from fuselane.bench.e2e.genai import GenAI
from fuselane.bench.rows import Row
from fuselane.checkpoint import PRESETS, Checkpoint
from fuselane.llm import LLM
from fuselane.model.llama import Llama
from fuselane.onnx.folder import activation_type
from fuselane.ops import backends


@dataclass(frozen=True, slots=True)
class Setup:
    """The model that every engine loads. Only fuselane takes `cache_tokens` and `runtime`."""

    model: str
    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    weights: str | None = None
    cache_tokens: int | None = None
    runtime: str = "torch"

    @property
    def stored_weights(self) -> str | None:
        return None if self.checkpoint.scheme is None else "int4"


class Engine(Protocol):
    details: Row  # what really runs
    precision: torch.dtype  # the coarsest type that its activations take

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
            runtime=setup.runtime,
            cache_tokens=setup.cache_tokens,
        )
        self.setup, on_onnx = setup, setup.runtime == "onnx"
        self.precision = activation_type(self.llm.weights, setup.dtype) if on_onnx else setup.dtype
        backend = "onnxruntime" if on_onnx else backends.usable(setup.device)[0]
        self.details: Row = {"weights": self.llm.weights or setup.stored_weights, "backend": backend}

    def generate(self, prompts: list[list[int]], new_tokens: Sequence[int]) -> list[list[int]]:
        completions = self.llm.generate(prompts, max_new_tokens=list(new_tokens), ignore_eos=True)
        return [completion.token_ids for completion in completions]

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        return reference.logits(self._model, token_ids, last)

    @cached_property
    def _model(self) -> Llama:
        if (setup := self.setup).runtime == "torch":
            return self.llm.model
        return setup.checkpoint.load(setup.weights, setup.dtype, "cpu", self.llm.max_context)  # as the export did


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
        self.precision = setup.dtype
        self.details: Row = {"weights": setup.stored_weights, "backend": self.model.config._attn_implementation}

    def generate(self, prompts: list[list[int]], new_tokens: Sequence[int]) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=self.model.device)
        rows = self.model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=max(new_tokens))
        return [row[width : width + count] for row, count in zip(rows.tolist(), new_tokens, strict=True)]

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        ids = torch.tensor([token_ids], device=self.model.device)
        return self.model(ids, use_cache=False, logits_to_keep=last).logits[0].float()


Loader = Callable[[Setup], Engine]
PEERS: dict[str, Loader] = {"transformers": Transformers, "onnxruntime-genai": GenAI}
