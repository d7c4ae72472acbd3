"""The launches of recent calls, kept for the next call that differs only in where its tensors lie."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from fuselane.kernels.replay import Replay

Seen = tuple["Replay", list[Tensor], tuple]  # a replay, its inputs and its results

_PLAIN = {bool, int, float}  # far quicker to rule out than Tensor is
_MOST = 512

known: dict[Hashable, Any] = {}
watched: ContextVar[list[Seen] | None] = ContextVar("replays", default=None)
serve = attrgetter("is_cuda")  # whether calls on a tensor are replayed


def identify(name: Hashable, *groups: Iterable) -> tuple[Hashable, list[Tensor]]:
    """A key to everything on which a check or a backend's choice depends, and the tensors among the groups' values."""
    key, tensors, firsts = [name], [], {}  # type: ignore[var-annotated]
    for group in groups:
        for x in group:
            if x is not None and ((kind := type(x)) is Tensor or (kind not in _PLAIN and isinstance(x, Tensor))):
                tensors.append(x)
                address = x.data_ptr()
                place = address % 16, firsts.setdefault(address, len(tensors))  # its alignment, and its first alias
                x = kind, x.shape, x.stride(), x.dtype, x.device, x.requires_grad, place
            key.append(x)
    return tuple(key), tensors


def keep(key: Hashable, value: Any) -> None:
    if len(known) >= _MOST:
        known.clear()
    known[key] = value


def record(key: Hashable, function: Callable[..., tuple], *records: Any) -> tuple:
    """Run a backend's `function` on the records, and make it known. A replay returns a plain tuple."""
    from fuselane.kernels.replay import Replay  # imports Triton
    from fuselane.kernels.toolchain import rehearsing

    if rehearsing.get():  # a replay of that would launch nothing
        return function(*records)
    apart = [each._make(x.detach() if isinstance(x, Tensor) else x for x in each) for each in records]
    tensors = identify(None, *apart)[1]
    replay = Replay(tensors)
    results = replay.record(lambda: function(*apart))
    keep(key, replay)
    return _shown(replay, tensors, results)


def play(replay: "Replay", tensors: list[Tensor]) -> tuple:
    return _shown(replay, tensors, replay(tensors))


def _shown(replay: "Replay", tensors: list[Tensor], results: tuple) -> tuple:
    if (seen := watched.get()) is not None:
        seen.append((replay, tensors, results))
    return results


@contextmanager
def watching() -> Iterator[list[Seen]]:
    """Gather this thread's replays."""
    seen: list[Seen] = []
    token = watched.set(seen)
    try:
        yield seen
    finally:
        watched.reset(token)
