"""From what users pass as prompts to token ids that a model can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from fuselane.checkpoint import Tokenizer
from fuselane.engine import arguments
from fuselane.engine.scoring import Pair
from fuselane.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from fuselane.model.config import ModelConfig

Conversation = Sequence[Mapping[str, Any]]


def is_conversation(value: object) -> TypeGuard[Conversation]:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


@dataclass(frozen=True, slots=True)
class Encoder:
    config: ModelConfig
    tokenizer: Tokenizer | None
    max_context: int  # the limit in force, which may be under the model's

    def prompts(self, name: str, prompts: Any, longest: int) -> list[list[int]]:
        listed = arguments.items(name, [prompts] if isinstance(prompts, str) else prompts, "a list of prompts")
        listed = [listed] if listed and arguments.is_whole(listed[0]) else listed
        if any(map(is_conversation, [listed, *listed])):
            raise ArgumentTypeError(f"{name} holds chat messages; use chat, or chat_prompt for a conversation's ids")
        labels = ["the prompt"] if len(listed) == 1 else [f"{name}[{i}]" for i in range(len(listed))]
        if texts := {i: prompt for i, prompt in enumerate(listed) if isinstance(prompt, str) and prompt}:
            for i, text in texts.items():
                self._check_opening(labels[i], text)
            for i, ids in zip(texts, self.tokenizer_for("text").encode_batch(list(texts.values())), strict=True):
                listed[i] = ids
        for i, (label, prompt) in enumerate(zip(labels, listed, strict=True)):
            listed[i] = arguments.token_ids(label, [] if isinstance(prompt, str) else prompt, self.config.vocab_size)
            self._check_length(label, len(listed[i]), longest)
        return listed

    def pair(self, name: str, pair: Any) -> Pair:
        parts = arguments.items(name, pair, "a (context, continuation) pair")
        if len(parts) != 2 or isinstance(parts[0], str) != isinstance(parts[1], str):
            raise ArgumentTypeError(f"{name} is {pair!r:.80}; use two texts, or two lists of token ids")
        if isinstance(parts[0], str):
            self._check_opening(name, "".join(parts))
            parts = list(self.tokenizer_for("text").encode_pair(*parts))
        context = arguments.token_ids(f"the context of {name}", parts[0], self.config.vocab_size)
        continuation = arguments.token_ids(f"the continuation of {name}", parts[1], self.config.vocab_size)
        self._check_length(name, len(context) + len(continuation), self.max_context + 1)  # the last is only predicted
        return tuple(context), tuple(continuation)

    def tokenizer_for(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UnsupportedError(f"{purpose} needs a tokenizer, and this model has none; work with token ids")
        return self.tokenizer

    def describe_context(self) -> str:
        advice = f" (max_context and cache_tokens can raise it to {self.config.max_context})"
        return f"the context holds {self.max_context} tokens" + advice * (self.max_context < self.config.max_context)

    def _check_opening(self, name: str, text: str) -> None:
        """Refuse a huge text without tokenizing all of it. Cutting a text changes only the tokens near the cut."""
        size = max(16 * self.max_context, 1 << 17)
        if len(text) > size and (count := len(self.tokenizer_for("text").encode(text[:size]))) > 2 * self.max_context:
            raise ArgumentError(
                f"{name} has {count} tokens in its first {size} characters, but {self.describe_context()}"
            )

    def _check_length(self, name: str, length: int, longest: int) -> None:
        if length > longest:
            raise ArgumentError(f"{name} has {length} tokens; shorten it to {longest}, as {self.describe_context()}")
