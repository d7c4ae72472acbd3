"""Whole pages that outlive their sequence, for a later one that opens with the same tokens."""

import hashlib
from array import array
from collections import Counter, OrderedDict


class Prefixes:
    """A page is named by a hash of every token up to its end, which is all that its keys and values depend on.

    A kept page is full, so it is never written again, and any number of lanes can read it. With none, it is idle.
    """

    def __init__(self, page_size: int):
        self._page_size = page_size
        self._pages: dict[bytes, int] = {}
        self._readers: Counter[bytes] = Counter()
        self._idle: OrderedDict[bytes, int] = OrderedDict()  # the longest unused first

    @property
    def idle(self) -> int:
        return len(self._idle)

    def borrow(self, tokens: list[int]) -> list[int]:
        """The pages that hold the longest opening of `tokens`. They must come back through `keep`."""
        pages = []
        for name in self._names(tokens):
            if name not in self._pages:
                break
            pages.append(self._pages[name])
            self._readers[name] += 1
            self._idle.pop(name, None)
        return pages

    def keep(self, tokens: list[int], pages: list[int]) -> list[int]:
        """Take a lane's pages, which open with `tokens`. Returns those that these do not fill, or that are copies."""
        names = self._names(tokens)
        spare = pages[len(names) :]
        # Last to first, so that a page is evicted before those that lead to it.
        for name, page in reversed(list(zip(names, pages, strict=False))):
            if self._pages.setdefault(name, page) != page:
                spare.append(page)
            elif self._readers[name]:
                self._readers[name] -= 1
            if not self._readers[name]:
                del self._readers[name]
                self._idle[name] = self._pages[name]
                self._idle.move_to_end(name)
        return spare

    def evict(self) -> int:
        name, page = self._idle.popitem(last=False)
        del self._pages[name]
        return page

    def _names(self, tokens: list[int]) -> list[bytes]:
        names, running = [], hashlib.blake2b(digest_size=16)
        for end in range(self._page_size, len(tokens) + 1, self._page_size):
            running.update(array("i", tokens[end - self._page_size : end]))
            names.append(running.digest())
        return names
