"""How much an engine holds at once."""

from dataclasses import dataclass

MOST_SEQUENCES = 256


@dataclass(frozen=True, slots=True)
class Limits:
    max_context: int  # tokens of one sequence, prompt and completion together; at most cache_tokens
    cache_tokens: int  # tokens of all running sequences
    page_size: int
    step_tokens: int  # tokens of one forward pass; a longer prompt takes several
    kept_tokens: int = 0  # tokens of finished chats that the cache may grow to keep; with 0, none are ever reused
    keeps_replies: bool = True  # if not, only the pages of prompts are kept and reused

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
