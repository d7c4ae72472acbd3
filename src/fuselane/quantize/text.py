"""From a user's text file to windows of token ids."""

import os

import torch
from torch import Tensor

from fuselane.checkpoint import Checkpoint
from fuselane.checkpoint.quantizer import Passage
from fuselane.engine import arguments
from fuselane.errors import ArgumentError, UnsupportedError

_LENGTH = 512
_HELD_OUT = 8  # one window more for every this many, to measure on
_CHARACTERS = 16  # tokenized for each token wanted: several times what a token usually spans


def read_windows(path: str | os.PathLike[str], checkpoint: Checkpoint, tokens: int) -> tuple[Tensor, Tensor]:
    """Windows [count, length] to calibrate on, `tokens` in all if the text has them, and others to measure on.

    They are spread over the whole text, never overlap, and each opens as a prompt would.
    """
    if (tokenizer := checkpoint.tokenizer) is None:
        raise UnsupportedError(
            "text needs a tokenizer, and this model has none; add its tokenizer's files to its folder"
        )
    text, opening = arguments.text_file("text", path), tokenizer.encode("")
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
