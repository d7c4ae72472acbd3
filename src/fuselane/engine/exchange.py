"""A step's traffic with the device: one copy in, one copy out, and the host waits for neither."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fuselane.engine.limits import MOST_SEQUENCES

Arrays = dict[str, np.ndarray]

_DTYPES = {np.dtype(np.int32): torch.int32, np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}


class _Mirror:
    """The host's copy of the buffer."""

    def __init__(self, words: int, device: torch.device):
        self.tensor = torch.zeros(words, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self.array = self.tensor.numpy()
        self.fetched = torch.cuda.Event() if device.type == "cuda" else None


class Exchange:
    """`buffer` starts with the tokens that the latest step chose, and goes on with the arrays that were sent last.

    Two mirrors take turns, so a step's tokens must be read before the second step after it is sent.
    """

    def __init__(self, words: int, device: torch.device):
        self.buffer = torch.zeros(MOST_SEQUENCES + words, dtype=torch.int32, device=device)
        self._mirrors = [_Mirror(len(self.buffer), device) for _ in range(2)]
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def send(self, arrays: Arrays) -> None:
        if self._stream is not None and (stream := torch.cuda.current_stream(self.buffer.device)) != self._stream:
            stream.wait_stream(self._stream)  # steps stay in order, whatever streams the callers are on
            self._stream = stream
        self._mirrors.reverse()
        mirror = self._mirrors[0]
        for _, array, place in _layout(arrays):
            mirror.array[place] = array.ravel().view(np.int32)
        used = slice(MOST_SEQUENCES, place.stop)
        self.buffer[used].copy_(mirror.tensor[used], non_blocking=True)

    def tensors(self, arrays: Arrays) -> dict[str, Tensor]:
        """Where the arrays land. That depends only on their sizes and order."""
        return {name: self.buffer[at].view(_DTYPES[x.dtype]).view(x.shape) for name, x, at in _layout(arrays)}

    def fetch(self, rows: int) -> Callable[[], list[int]]:
        """Start copying the chosen tokens. The function returned waits for them, and for no later work."""
        mirror = self._mirrors[0]
        mirror.tensor[:rows].copy_(self.buffer[:rows], non_blocking=True)
        if mirror.fetched is not None:
            mirror.fetched.record(self._stream)

        def tokens() -> list[int]:
            if mirror.fetched is not None:
                mirror.fetched.synchronize()
            return mirror.array[:rows].tolist()

        return tokens

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()


def _layout(arrays: Arrays) -> Iterator[tuple[str, np.ndarray, slice]]:
    start = MOST_SEQUENCES
    for name, array in arrays.items():
        stop = start + array.nbytes // 4
        yield name, array, slice(start, stop)
        start = stop + -stop % 4  # Triton compiles anew for a pointer that is off a 16-byte boundary
