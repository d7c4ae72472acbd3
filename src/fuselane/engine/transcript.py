"""A sequence's new tokens as its caller sees them: in order, as text, and no further than a stop string."""

from typing import Literal, Protocol

from fuselane.engine.sequence import Sequence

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
