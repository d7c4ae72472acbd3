"""Which pages of the cache each running sequence holds."""

import heapq

import numpy as np

from fuselane.engine.limits import MOST_SEQUENCES, Limits


class PagePool:
    """A running sequence has a lane: a row of `table` that lists its pages.

    The lowest free page is always the next one out, so a large cache is touched only as far as it is needed.
    """

    def __init__(self, limits: Limits):
        self._limits = limits
        self._pages = limits.pages_for(limits.cache_tokens)
        self.table = np.zeros((MOST_SEQUENCES, limits.pages_for(limits.max_context)), np.int32)
        self._held = [0] * MOST_SEQUENCES
        self._free_lanes = list(range(MOST_SEQUENCES))
        self._returned: list[int] = []  # a heap
        self._untouched = 0  # the first page that was never handed out

    @property
    def free(self) -> int:
        return len(self._returned) + self._pages - self._untouched

    def open_lane(self) -> int:
        return self._free_lanes.pop()

    def grow(self, lane: int, tokens: int) -> bool:
        """Give a lane room for `tokens` in all, or return False and change nothing."""
        held, needed = self._held[lane], self._limits.pages_for(tokens)
        if needed > held:
            if needed - held > self.free:
                return False
            self.table[lane, held:needed] = [self._take() for _ in range(held, needed)]
            self._held[lane] = needed
        return True

    def close_lane(self, lane: int) -> None:
        for page in self.table[lane, : self._held[lane]].tolist():
            heapq.heappush(self._returned, page)
        self._held[lane] = 0
        self._free_lanes.append(lane)

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._untouched += 1
        return self._untouched - 1
