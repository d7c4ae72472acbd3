"""Ways to time a call. Each returns seconds."""

import math
from collections.abc import Callable, Sequence
from functools import partial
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
    """The median over a burst of calls. On a GPU it is the GPU's time alone, with its cache flushed before each call.

    Events also count any time that the GPU spends waiting for the host, so a call counts only if all of it was queued
    before it began. If the host is too slow for that, more flushes hold the GPU back.
    """
    if device.type == "cpu":
        return median(once(call) for _ in range(max(3, int(_BURST / once(call)))))
    filler = torch.zeros(max(256 << 20, 2 * _cache_size(device)) // 4, dtype=torch.int32, device=device)
    for flushes in 1, 4, 16, 64:
        torch.cuda.synchronize()
        sleep(_REST)
        burst = partial(_burst, call, filler, flushes)
        count = max(3, int(_BURST / (once(partial(burst, 4)) / 4)))
        samples = burst(count + count // 6 + 1)[-count:]  # the first few let the host get ahead
        if len(clean := [seconds for seconds, was_queued in samples if was_queued]) > count / 2:
            return median(clean)
    return median(seconds for seconds, _ in samples)  # the call waits for the GPU, so its host time is part of it


def _burst(call: Call, filler: torch.Tensor, flushes: int, count: int) -> list[tuple[float, bool]]:
    """Each call's time, and whether it was queued before the GPU reached it."""
    spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    queued = []
    for start, end in spans:
        for _ in range(flushes):
            filler.zero_()
        start.record()
        call()
        end.record()
        queued.append(not start.query())
    torch.cuda.synchronize()
    return list(zip((start.elapsed_time(end) / 1e3 for start, end in spans), queued, strict=True))


def host(call: Call, device: torch.device) -> float:
    """How long a call keeps the host. On a CPU that is all of its work."""
    if device.type == "cpu":
        return eager(call, device)
    times: list[float] = []
    for _ in range(20):
        torch.cuda.synchronize()  # launches block once the GPU's queue is full
        times += [once(call) for _ in range(50)]
    torch.cuda.synchronize()
    return median(times)


def copies_to_overflow_cache(nbytes: int, device: torch.device) -> int:
    """How many copies of some data `rotating` needs so that no call finds its own in the cache."""
    if device.type == "cpu":
        return 1
    return min(math.ceil(3 * _cache_size(device) / nbytes), _MOST_COPIES)


def _cache_size(device: torch.device) -> int:
    """AMD's cards have up to 256 MB of Infinity Cache behind L2, which torch does not report."""
    return 256 << 20 if torch.version.hip else torch.cuda.get_device_properties(device).L2_cache_size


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
    with torch.cuda.stream(stream):  # also restores the stream after a failed capture, which `graph` does not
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
