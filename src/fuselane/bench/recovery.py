"""Carrying on after a GPU fault, such as an illegal address, which fails every later call of its process."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain

import torch

from fuselane.bench.rows import Row, recording_failure
from fuselane.bench.worker import Worker

Job = tuple[Row, Callable[[], Row]]  # what is known of a row, and a function, fit to pickle, that gives its figures


def complete(jobs: Iterable[Job], device: torch.device) -> Iterator[Row]:
    """Each row, with its figures or its error. Jobs run here until the first fault, and in a new process after each."""
    jobs = iter(jobs)
    yield from _until_a_fault(jobs, partial(_attempt, device))
    for first in jobs:
        with Worker(device) as worker:
            yield from _until_a_fault(chain([first], jobs), partial(worker.call, _attempt))


def _until_a_fault(jobs: Iterable[Job], attempt: Callable[[Callable[[], Row]], Row]) -> Iterator[Row]:
    for known, measure in jobs:
        row = known | attempt(measure)
        usable = row.pop("usable", False)  # a process that died says nothing
        yield row
        if not usable:
            return


def _attempt(device: torch.device, measure: Callable[[], Row]) -> Row:
    row: Row = {}
    with recording_failure(row):
        if device.type == "cuda":
            torch.cuda.set_device(device)
        row |= measure()
    return row | {"usable": "error" not in row or _is_usable(device)}


def _is_usable(device: torch.device) -> bool:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True
