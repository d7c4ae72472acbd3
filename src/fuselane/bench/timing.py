"""Ways to time a call. Each returns seconds."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from time import perf_counter, sleep

import torch

Call = Callable[[], object]

_BURST = 0.03  # seconds: too short for a GPU to throttle
_REST = 0.1
_MOST_COPIES = 256


def once(call: Call) -> float:
    """Wall time, for a call that waits for its own result."""
    start = perf_counter()
    call()
    return perf_counter() - start


def eager(call: Call, device: torch.device) -> float:
    """The median over a burst of calls. On a GPU, L2 is flushed before each."""
    if device.type == "cpu":
        return median(once(call) for _ in range(max(3, int(_BURST / once(call)))))
    from triton.testing import do_bench

    sleep(_REST)
    return do_bench(call, warmup=5, rep=_BURST * 1e3, return_mode="median") / 1e3


def copies_to_overflow_cache(nbytes: int, device: torch.device) -> int:
    """How many copies of some data `rotating` needs so that no call finds its own in L2."""
    if device.type == "cpu":
        return 1
    return min(math.ceil(3 * torch.cuda.get_device_properties(device).L2_cache_size / nbytes), _MOST_COPIES)


def rotating(calls: Sequence[Call], device: torch.device) -> float:
    """The time of one of these calls, which do the same work on different data. A GPU runs them in a CUDA graph."""

    def rotate() -> None:
        for call in calls:
            call()

    if device.type == "cpu":
        return eager(rotate, device) / len(calls)
    rounds = math.ceil(8 / len(calls))  # spreads the cost of launching the graph
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        rotate()  # libraries set up their workspaces for each stream, which a capture cannot
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(rounds):
            rotate()
    replays = min(max(3, int(_BURST / _replay(graph, 1)[0])), 100)
    sleep(_REST)
    return median(_replay(graph, replays)) / (rounds * len(calls))


def _replay(graph: torch.cuda.CUDAGraph, times: int) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
    for mark in marks:  # the first replay is not timed: it lets the host get ahead
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(marks)]
