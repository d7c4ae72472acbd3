"""Splitting a step into runs of the graph. A range of a sequence's positions is a span, or a piece of one."""

from collections.abc import Iterator

from fuselane.engine.limits import Limits
from fuselane.model.config import ModelConfig

_WIDEST = 128  # tokens. The untiled attention kernel holds every score of a run, and products gain nothing from more.


def fewest_keys(config: ModelConfig, limits: Limits) -> int:
    """Attention sums a score 128 products at a time, unless there are 64 keys or fewer."""
    return min(65, limits.max_context) if config.head_dim > 128 else 0


def cut(span: range, prompt_length: int, reach: int) -> list[range]:
    """Pieces that give each token the same bits, wherever the steps begin and end.

    Attention sums for a lone query in another order than for several. So a prompt's token never runs alone: the one
    before it runs again. A generated token always runs alone, even when its lost cache is rebuilt.

    A piece of a prompt goes on to position `reach` at least. Any tokens will do there, as no earlier one sees them.
    """
    end = min(span.stop, prompt_length)
    prompt = [range(start, max(min(start + _WIDEST, end), reach)) for start in range(span.start, end, _WIDEST)]
    if prompt and len(last := prompt[-1]) == 1:
        prompt[-1] = range(max(last.start - 1, 0), last.stop)  # the first token has one key, and so nothing to sum
    return prompt + [range(at, at + 1) for at in range(max(span.start, end), span.stop)]


def passes(pieces: list[list[range]], most_padding: int) -> Iterator[tuple[range, list[range]]]:
    """Runs that the operator takes, as rows and a piece of each: one token each, or first prompts, or a lone row.

    First prompts are padded to their longest, so they are split too before that adds over `most_padding` tokens.
    Only a row's first piece shares a run.
    """
    firsts = [row[0] for row in pieces]
    begin, tokens, width, fresh = 0, 0, 0, True
    for row, piece in enumerate(firsts):
        tokens, width, fresh = tokens + len(piece), max(width, len(piece)), fresh and not piece.start
        if row > begin and width > 1 and not (fresh and (row - begin + 1) * width <= tokens + most_padding):
            yield range(begin, row), firsts[begin:row]
            begin, tokens, width, fresh = row, len(piece), len(piece), not piece.start
    yield range(begin, len(firsts)), firsts[begin:]
    for row, (_, *later) in enumerate(pieces):
        for piece in later:
            yield range(row, row + 1), [piece]
