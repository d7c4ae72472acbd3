"""Carrying on after a GPU fault, such as an illegal address, which fails every later call of its process."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from itertools import chain
from multiprocessing import get_context

import torch

from fuselane.bench.rows import Row, recording_failure

Job = tuple[Row, Callable[[], Row]]  # what is known of a row, and a function, fit to pickle, that gives its figures


def complete(jobs: Iterable[Job], device: torch.device) -> Iterator[Row]:
    """Each row, with its figures or its error. Jobs run here until the first fault, and in a new process after each."""
    jobs = iter(jobs)
    for job in jobs:
        row, usable = _attempt(job, device)
        yield row
        if not usable:
            break
    for first in jobs:
        with ProcessPoolExecutor(1, get_context("spawn")) as worker:
            for job in chain([first], jobs):
                try:
                    row, usable = worker.submit(_attempt, job, device).result()
                except BrokenExecutor:
                    row, usable = job[0] | {"error": "its process died"}, False
                yield row
                if not usable:
                    break


def _attempt(job: Job, device: torch.device) -> tuple[Row, bool]:
    row, measure = job
    with recording_failure(row):
        if device.type == "cuda":
            torch.cuda.set_device(device)
        row |= measure()
    return row, "error" not in row or _is_usable(device)


def _is_usable(device: torch.device) -> bool:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True
