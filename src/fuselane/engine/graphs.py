"""CUDA graphs of the steps that are too short for the host to launch in time, each captured when it is first needed."""

import gc
from collections.abc import Callable, Hashable

import torch

from fuselane.locks import Lock

Work = Callable[[], None]
MOST_TOKENS = 1024  # a longer step keeps a GPU busy for about as long as its launches take

_capturing = Lock()  # torch allows a process one capture at a time


def bucket(rows: int) -> int:
    """The batch size of the graph that serves `rows`: 1, 2, 4, 8, 16, 32, 48, 64, 96, 128 and so on."""
    if rows <= 16:
        return 1 << (rows - 1).bit_length()
    return rows + -rows % (16 if rows <= 64 else 32)


def prompt_bucket(tokens: int) -> int:
    """The same for the tokens of a step that holds a prompt: 16, 32, 64, 128, 256, 384 and so on."""
    return max(1 << (tokens - 1).bit_length(), 16) if tokens <= 128 else tokens + -tokens % 128


class Graphs:
    """They share one memory pool, so work must leave its results in tensors that were made beforehand."""

    def __init__(self, device: torch.device):
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def run(self, key: Hashable, prepare: Callable[[], Work]) -> None:
        """Do the work that goes by `key`, once. Only the first time is `prepare` asked what that work is."""
        if key in self._graphs:
            self._graphs[key].replay()
            return
        work, caller = prepare(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                self._graphs[key] = _capturing.run(self._capture, work)
        finally:
            caller.wait_stream(self._stream)

    def clear(self) -> None:
        self._graphs.clear()

    def _capture(self, work: Work) -> torch.cuda.CUDAGraph:
        """Unlike torch.cuda.graph, this neither waits for the device nor empties the allocator's cache."""
        work()  # a capture runs nothing, and can neither compile kernels nor set up cuBLAS
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self._graphs.values()), None)  # a pool dies with its last graph
        collecting = gc.isenabled()
        try:
            gc.disable()  # destroying some dead graph would spoil the capture
            graph.capture_begin(pool, capture_error_mode="thread_local")
            work()
        finally:
            if collecting:
                gc.enable()
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
        return graph
