"""Which pages of the cache each running sequence holds."""

import heapq

import numpy as np

from fuselane.engine.limits import MOST_SEQUENCES, Limits
from fuselane.engine.prefixes import Prefixes


class PagePool:
    """A running sequence has a lane: a row of `table` that lists its pages.

    The lowest free page is always the next one out, so a large cache is touched only as far as it is needed.
    Idle kept pages count as free. Up to `kept_tokens` of them go out last, and the rest before any untouched page.
    """

    def __init__(self, limits: Limits):
        self._limits = limits
        self._pages = limits.pages_for(limits.cache_tokens)
        self.table = np.zeros((MOST_SEQUENCES, limits.pages_for(limits.max_context)), np.int32)
        self._held = [0] * MOST_SEQUENCES
        self._free_lanes = list(range(MOST_SEQUENCES))
        self._returned: list[int] = []  # a heap
        self._untouched = 0  # the first page that was never handed out
        self._kept = Prefixes(limits.page_size)

    @property
    def free(self) -> int:
        return len(self._returned) + self._kept.idle + self._pages - self._untouched

    def open_lane(self) -> int:
        return self._free_lanes.pop()

    def resume(self, lane: int, tokens: list[int]) -> int:
        """Start an empty lane on the kept pages that `tokens` open with. Returns how many tokens those hold."""
        pages = self._kept.borrow(tokens)
        self.table[lane, : len(pages)], self._held[lane] = pages, len(pages)
        return len(pages) * self._limits.page_size

    def grow(self, lane: int, tokens: int) -> bool:
        """Give a lane room for `tokens` in all, or return False and change nothing."""
        held, needed = self._held[lane], self._limits.pages_for(tokens)
        if needed > held:
            if needed - held > self.free:
                return False
            self.table[lane, held:needed] = [self._take() for _ in range(held, needed)]
            self._held[lane] = needed
        return True

    def close_lane(self, lane: int, keep: list[int]) -> None:
        """`keep` is the lane's first tokens, whose pages are to be kept: at least those that it resumed on."""
        pages = self.table[lane, : self._held[lane]].tolist()
        for page in self._kept.keep(keep, pages):
            heapq.heappush(self._returned, page)
        self._held[lane] = 0
        self._free_lanes.append(lane)

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        if self._untouched == self._pages or self._kept.idle * self._limits.page_size > self._limits.kept_tokens:
            return self._kept.evict()
        self._untouched += 1
        return self._untouched - 1
