"""The memory that a call, or a process, takes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from threading import Event, Thread

import psutil
import torch

from fuselane.bench.timing import Call
from fuselane.errors import OutOfMemoryError
from fuselane.ops.device import free_memory


def peak(call: Call, device: torch.device) -> int:
    """The most bytes of new tensors that it holds at once, its results included."""
    if device.type == "cpu":  # the CPU's allocator keeps no totals, but tells the profiler of each change
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and its search for GPUs
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        return max(accumulate((e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())), initial=0))
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def taken_on(gpu: torch.device) -> int:
    """By every process, as the driver counts: contexts, graphs and each library's own allocations included."""
    free, total = torch.cuda.mem_get_info(gpu)
    return total - free


def resident(pid: int | None) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.NoSuchProcess:
        return 0


@contextmanager
def watching(read: Callable[[], int]) -> Iterator[list[int]]:
    """A list that gains a reading every 5 ms, and one at the end."""
    readings, done = [], Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(read())

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()
    readings.append(read())


def require(nbytes: int, device: torch.device) -> None:
    """On a CPU, asking for too much would get the process killed rather than raise."""
    if nbytes > (free := free_memory(device)):
        raise OutOfMemoryError(f"it needs {nbytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free")
