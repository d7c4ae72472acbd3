"""Keys and values as GroupQueryAttention wants them: a row a sequence, in rectangles that follow the batch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuselane.engine.limits import Limits
from fuselane.engine.sequence import Sequence
from fuselane.model.config import ModelConfig
from fuselane.onnx.folder import padded_head_dim
from fuselane.onnx.passes import fewest_keys

_HEADROOM = 128  # tokens. A repack costs about as much as a few steps' attention, so this makes it rare enough.


@dataclass(slots=True, eq=False)
class Shelf:
    """Its sequences fill its first rows."""

    rows: int
    capacity: int
    sequences: list[Sequence]
    layers: list[Tensor] = field(default_factory=list)  # each [2, rows, kv_heads, capacity, dim]
    bindings: dict[range, Any] = field(default_factory=dict)  # the runner's pointers into `layers`, which die with them


class RowCache:
    """All sequences share one shelf, and so one pass, unless a long one would make the others' rows too wasteful.

    Rows do not outlive their sequences, so each page that the scheduler may keep is copied out as it fills. The
    scheduler alone knows which copies are current, and starts a sequence on no others.
    """

    def __init__(self, config: ModelConfig, limits: Limits, dtype: torch.dtype, device: torch.device):
        self.config, self.limits, self.dtype, self.device = config, limits, dtype, device
        self.shelves: list[Shelf] = []
        self.pages: dict[int, Tensor] = {}  # by the scheduler's numbers; each [layers, 2, kv_heads, page_size, dim]

    def arrange(self, spans: dict[Sequence, range], page_table: np.ndarray) -> None:
        """Give each sequence a row with room for its span of positions, and the keys and values before that span.

        A step holds every running sequence, so the rows of all others are given up. `page_table` is in the order of
        `spans`.
        """
        shelves, self.shelves = self.shelves, []  # an interrupt leaves nothing half moved, and all then start over
        for shelf in shelves:
            for row in reversed(range(len(shelf.sequences))):
                if not spans.get(shelf.sequences[row], range(0)).start:
                    _vacate(shelf, row, spans)
        new = spans.keys() - (sequence for shelf in shelves for sequence in shelf.sequences)
        fits = all(spans[sequence].stop <= shelf.capacity for shelf in shelves for sequence in shelf.sequences)
        if not (fits and all(self._seat(shelves, sequence) for sequence in spans if sequence in new)):
            shelves = self._repack(shelves, spans, new)
        self.shelves = [shelf for shelf in shelves if shelf.sequences]
        for (sequence, span), numbers in zip(spans.items(), page_table, strict=True):
            if span.start and sequence in new:
                pages = [self.pages[number] for number in numbers[: span.start // self.limits.page_size].tolist()]
                for index, layer in enumerate(self._row(sequence)):
                    layer[:, :, : span.start] = torch.cat([page[index] for page in pages], 2)

    def keep(self, spans: dict[Sequence, range], page_table: np.ndarray) -> None:
        """Once the spans have run, copy out the pages that they completed."""
        size = self.limits.page_size
        for (sequence, span), numbers in zip(spans.items(), page_table, strict=True):
            for page in range(span.start // size, min(span.stop, sequence.keepable(self.limits)) // size):
                parts = [layer[:, :, page * size : (page + 1) * size] for layer in self._row(sequence)]
                self.pages[int(numbers[page])] = torch.stack(parts)

    def _row(self, sequence: Sequence) -> list[Tensor]:
        """Views of its keys and values: for each layer, [2, kv_heads, capacity, dim]."""
        shelf = next(shelf for shelf in self.shelves if sequence in shelf.sequences)
        row = shelf.sequences.index(sequence)
        return [layer[:, row] for layer in shelf.layers]

    def _room_for(self, sequence: Sequence) -> int:
        room = min(len(sequence.tokens) + _HEADROOM, sequence.limit, self.limits.max_context)
        return max(room, fewest_keys(self.config, self.limits))

    def _seat(self, shelves: list[Shelf], sequence: Sequence) -> bool:
        for shelf in reversed(shelves):  # the narrowest first
            if len(shelf.sequences) < shelf.rows and self._room_for(sequence) <= shelf.capacity:
                shelf.sequences.append(sequence)
                return True
        return False

    def _repack(self, old: list[Shelf], spans: dict[Sequence, range], new: set[Sequence]) -> list[Shelf]:
        shelves: list[Shelf] = []
        waste = 0
        for sequence in sorted(spans, key=self._room_for, reverse=True):
            room = self._room_for(sequence)
            if not shelves or (waste := waste + shelves[-1].capacity - room) > self.limits.cache_tokens // 8:
                shelves.append(Shelf(0, room, []))
                waste = 0
            shelves[-1].sequences.append(sequence)
        order = {sequence: index for index, sequence in enumerate(spans)}
        for shelf in shelves:
            shelf.sequences.sort(key=order.__getitem__)  # those that decode come first, side by side
            shelf.rows = len(shelf.sequences) * 5 // 4

        homes = {sequence: (i, row) for i, shelf in enumerate(old) for row, sequence in enumerate(shelf.sequences)}
        for _ in range(self.config.layers):  # a layer at a time, so that the cache never exists twice
            sources = [shelf.layers.pop(0) for shelf in old]
            for shelf in shelves:
                shape = 2, shelf.rows, self.config.kv_heads, shelf.capacity, padded_head_dim(self.config)
                shelf.layers.append(torch.zeros(shape, dtype=self.dtype, device=self.device))
                for row, sequence in enumerate(shelf.sequences):
                    if sequence not in new:
                        (source, source_row), past = homes[sequence], spans[sequence].start
                        shelf.layers[-1][:, row, :, :past] = sources[source][:, source_row, :, :past]
        return shelves


def _vacate(shelf: Shelf, row: int, spans: dict[Sequence, range]) -> None:
    """The last row moves into the gap."""
    last = shelf.sequences.pop()
    if row < len(shelf.sequences):
        shelf.sequences[row], past = last, spans[last].start
        for layer in shelf.layers:
            layer[:, row, :, :past] = layer[:, len(shelf.sequences), :, :past]
