"""A sequence's new tokens as its caller sees them: in order, as text, and no further than a stop string."""

from collections.abc import Generator
from contextlib import closing
from typing import Literal, Protocol

from fuselane.engine import memory
from fuselane.engine.engine import Engine
from fuselane.engine.sequence import Sequence
from fuselane.progress import progress

FinishReason = Literal["stop", "length"]


class Decoder(Protocol):
    def push(self, token_id: int) -> str: ...

    def flush(self) -> str: ...


class Transcript:
    """Streamed and final text are the same pieces. Text that may yet become a stop string is held back."""

    def __init__(self, sequence: Sequence, decoder: Decoder | None, stops: list[str]):
        self.sequence, self._decoder, self._stops = sequence, decoder, stops
        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        self.finish_reason: FinishReason | None = None
        self._held = ""

    def catch_up(self) -> None:
        """Another thread's steps may have run the sequence past a stop string. Those tokens are left out."""
        sequence = self.sequence
        for token in sequence.tokens[sequence.prompt_length + len(self.token_ids) :]:
            if self.finish_reason is not None:
                break
            self.token_ids.append(token)
            if token in sequence.end_tokens:
                self.finish_reason = "stop"
            elif sequence.prompt_length + len(self.token_ids) == sequence.limit:
                self.finish_reason = "length"
            if self._decoder is not None:
                text = "" if self.finish_reason == "stop" else self._decoder.push(token)
                self._release(text + self._decoder.flush() if self.finish_reason else text)

    def _release(self, text: str) -> None:
        if self._stops:
            text = self._held + text
            if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
                text, self.finish_reason, self.sequence.done = text[: min(found)], "stop", True
            elif self.finish_reason is None:
                safe = next(at for at in range(len(text) + 1) if any(s.startswith(text[at:]) for s in self._stops))
                text, self._held = text[:safe], text[safe:]
        if text:
            self.pieces.append(text)


def follow(engine: Engine, transcripts: list[Transcript]) -> Generator[int, None, None]:
    """Yield after each step how many tokens it settled, counting those that an early end made needless."""
    of = {transcript.sequence: transcript for transcript in transcripts}
    with memory.explained(engine.runner.device), closing(engine.generate(list(of))) as steps:
        for news in steps:
            settled = len(news)
            for sequence in news:
                of[sequence].catch_up()
                if sequence.done:
                    settled += sequence.limit - len(sequence.tokens)
            yield settled


def finish(engine: Engine, transcripts: list[Transcript]) -> None:
    """Run them all to their ends, under a progress bar."""
    total = sum(t.sequence.limit - t.sequence.prompt_length for t in transcripts)
    with progress("Generating", total) as advance, closing(follow(engine, transcripts)) as steps:
        for settled in steps:
            advance(settled)
