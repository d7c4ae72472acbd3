"""One request, and how far it has come."""

import hashlib
import secrets
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from fuselane.engine.limits import Limits


class Sampling(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    key: int = 0  # with a token's position, this fixes its random draw


def random_key(seed: int | None, prompt: list[int]) -> int:
    """64 bits. The prompt is mixed in, so that different prompts under one seed draw independently."""
    if seed is None:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.blake2b(f"{seed:x}:".encode() + array("i", prompt).tobytes(), digest_size=8).digest())


@dataclass(slots=True, eq=False)
class Sequence:
    """`tokens` only grows, and is all that is needed to carry on. The scheduler's notes can be thrown away."""

    tokens: list[int]  # the prompt, then each new token once the host has seen it
    limit: int  # the length at which it ends
    sampling: Sampling = field(default=Sampling())
    end_tokens: frozenset[int] = frozenset()
    reuses: bool = False  # whether it may start on kept pages, and leaves its own to be kept
    done: bool = False  # any thread may set this, to cancel
    news: list["Sequence"] = field(default_factory=list, repr=False)  # shared by a call: who has gained a token
    prompt_length: int = field(init=False)

    # The scheduler's notes
    length: int = 0  # counts a token that is still being computed
    cached: int = 0  # tokens whose keys and values are in the cache, or on their way
    lane: int = 0  # its row in the page table, while it runs
    row: int = 0  # its row in the latest step that it was part of

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def at_end_token(self) -> bool:
        return len(self.tokens) > self.prompt_length and self.tokens[-1] in self.end_tokens

    @property
    def complete(self) -> bool:
        return len(self.tokens) >= self.limit or self.at_end_token

    def keepable(self, limits: Limits) -> int:
        """How many of its first tokens may come from kept pages, and be left in them."""
        if not (self.reuses and limits.kept_tokens):
            return 0
        return self.limit if limits.keeps_replies else self.prompt_length

    def record(self, token: int) -> None:
        """A token that was computed past the end is dropped."""
        if not self.done:
            self.news.append(self)  # first: an interrupt may then cause needless news, but never lose any
            self.tokens.append(token)
            if self.complete:
                self.done = True
