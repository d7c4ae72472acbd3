"""Zeroed counters, by which the programs of one launch share out work or learn who finished last.

Every kernel leaves its counters at zero, so they are cleared once rather than by a launch before each use.
"""

import torch
from torch import Tensor

from fuselane import threads
from fuselane.kernels.toolchain import current_stream
from fuselane.locks import Lock

_FOR_A_STREAM = 1 << 12
_FOR_GRAPHS = 1 << 21

_lock = Lock()
_of_stream: dict[tuple[torch.device, int], Tensor] = {}
_stocks: list[Tensor] = []  # kept for good: captured graphs point into them
_unclaimed: dict[torch.device, Tensor] = {}


def counters(count: int, device: torch.device) -> Tensor:
    """`count` int32 zeros that no concurrent launch uses."""
    zeros = claim(count, device)[:count]
    vars(zeros)["counts"] = True
    return zeros


def are_counters(tensor: Tensor) -> bool:
    return "counts" in vars(tensor)


def claim(count: int, device: torch.device) -> Tensor:
    """At least `count` counters."""
    if device.index is not None and count <= _FOR_A_STREAM:
        if (lasting := _lock.run(_claim_lasting, count, device)) is not None:
            return lasting
    return torch.zeros(count, dtype=torch.int32, device=device)


def _claim_lasting(count: int, device: torch.device) -> Tensor | None:
    if not torch._C._cuda_isCurrentStreamCapturing():
        return _for_stream(device)
    # Graphs may be replayed side by side on any streams, so each captured launch owns its counters.
    count += -count % 4  # keeps the next claim aligned
    if device not in _unclaimed or len(_unclaimed[device]) < count:
        return None
    claimed, _unclaimed[device] = _unclaimed[device][:count], _unclaimed[device][count:]
    return claimed


def _for_stream(device: torch.device) -> Tensor:
    """Launches on one stream take turns, so they share. This also restocks for graphs, which a capture cannot."""
    if device not in _unclaimed or _unclaimed[device].numel() < _FOR_GRAPHS // 8:
        _stocks.append(_lasting_zeros(_FOR_GRAPHS, device))
        _unclaimed[device] = _stocks[-1]
    key = device, current_stream(device)
    if key not in _of_stream:
        _of_stream[key] = _lasting_zeros(_FOR_A_STREAM, device)
    return _of_stream[key]


def _lasting_zeros(count: int, device: torch.device) -> Tensor:
    """Allocated on another thread. While torch.compile warms up a graph, this one draws on the graph's pool."""
    stream = torch.cuda.current_stream(device)

    def allocate() -> Tensor:
        with torch.cuda.stream(stream):
            return torch.zeros(count, dtype=torch.int32, device=device)

    return threads.start(allocate).result()
