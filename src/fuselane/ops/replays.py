"""The launches of recent calls, kept for the next call that differs only in where its tensors lie."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from fuselane.kernels.replay import Replay

_MOST = 512
_PLAIN = {type(None), bool, int, float}  # far quicker to rule out than Tensor is

known: dict[Hashable, "Replay"] = {}


def identify(backend: str | None, *records: Any) -> tuple[Hashable, list[Tensor]]:
    """Everything on which a backend's choices depend, and the records' tensors."""
    key: list[Hashable] = [backend, records[0].q.device]
    tensors = []
    for record in records:
        for x in record:
            if type(x) not in _PLAIN and isinstance(x, Tensor):
                tensors.append(x)
                x = x.shape, x.stride(), x.dtype, x.data_ptr() % 16
            key.append(x)
    return tuple(key), tensors


def record(key: Hashable, function: Callable[..., tuple], *records: Any) -> tuple:
    """Run a backend's `function` on the records, and make it known. A replay returns a plain tuple."""
    from fuselane.kernels.replay import Replay  # imports Triton

    apart = [each._make(x.detach() if isinstance(x, Tensor) else x for x in each) for each in records]
    replay = Replay(identify(None, *apart)[1])
    results = replay.record(lambda: function(*apart))
    if len(known) >= _MOST:
        known.clear()
    known[key] = replay
    return results
