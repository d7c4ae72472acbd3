"""A lock that Ctrl-C cannot leave held.

In Python 3.14 an interrupt can land between a lock's `__enter__` and the block that would release it.
"""

import threading
from collections.abc import Callable
from typing import Any


class Lock:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # it knows its owner, so it refuses a release that follows no acquire

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function` must not take this lock again."""
        try:
            self._lock.acquire()
            return function(*arguments)
        finally:
            try:  # noqa: SIM105, as an interrupt could land in `suppress`
                self._lock.release()
            except RuntimeError:  # interrupted while it waited
                pass
