"""From a user's text file to windows of token ids."""

import os
from pathlib import Path

import torch
from torch import Tensor

from fuselane.checkpoint import Checkpoint
from fuselane.checkpoint.quantizer import Passage
from fuselane.errors import ArgumentError, ArgumentTypeError, NotFoundError, UnsupportedError

_LENGTH = 512
_HELD_OUT = 8  # one window more for every this many, to measure on
_CHARACTERS = 16  # tokenized for each token wanted: several times what a token usually spans


def read_windows(path: str | os.PathLike[str], checkpoint: Checkpoint, tokens: int) -> tuple[Tensor, Tensor]:
    """Windows [count, length] to calibrate on, `tokens` in all if the text has them, and others to measure on.

    They are spread over the whole text, never overlap, and each opens as a prompt would.
    """
    if (tokenizer := checkpoint.tokenizer) is None:
        raise UnsupportedError("text needs a tokenizer, and this model has none; quantize it without text")
    text, opening = _read(path), tokenizer.encode("")
    length = max(min(_LENGTH, checkpoint.config.max_context) // Passage.PAGE, 1) * Passage.PAGE
    used = -(-tokens // length)
    count, span = used + -(-used // _HELD_OUT), length - len(opening)

    # A long text is sampled before it is tokenized.
    reach = span * _CHARACTERS
    pieces = [text[start : start + reach] for start in range(0, len(text), max(len(text) // count, reach))]
    ids = torch.tensor([token for piece in tokenizer.encode_batch(pieces) for token in piece[len(opening) :]]).long()
    if (count := min(count, len(ids) // span)) < 2:
        raise ArgumentError(f"text {os.fspath(path)!r} has {len(ids)} tokens; it needs {2 * span}, and more is better")
    if ids.max() >= checkpoint.config.vocab_size:
        raise ArgumentError(f"text {os.fspath(path)!r} has the token id {ids.max()}, which this model lacks")
    windows = ids.unfold(0, span, len(ids) // count)[:count]
    windows = torch.cat([ids.new_tensor(opening).expand(count, -1), windows], 1)
    held = torch.arange(count) % (_HELD_OUT + 1) == 0
    return windows[~held], windows[held]


def _read(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"text must be the path of a file, not {type(path).__name__}")
    name = f"text {os.fspath(path)!r:.200}"
    try:
        text = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise NotFoundError(f"{name} does not exist; give the path of a UTF-8 file") from None
    except OSError as error:
        raise ArgumentError(f"{name} cannot be read ({error.strerror}); give the path of a UTF-8 file") from None
    except UnicodeError as error:
        raise ArgumentError(f"{name} is not UTF-8 ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise ArgumentError(f"{name} holds NUL bytes, so it is not plain text; save it as UTF-8")
    return text
