"""Compiling sample calls for GPUs that need not be present, and judging the kernels that come out."""

import multiprocessing
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.kernels.resources import Resources, resources
from fuselane.kernels.samples import Sample
from fuselane.kernels.targets import TARGETS, family
from fuselane.kernels.toolchain import INTERPRETED, compiling_for

_MOST_WORKERS = 16  # each holds a copy of torch


class Job(NamedTuple):
    target: str
    backend: str
    sample: Sample


class Finding(NamedTuple):
    kernel: str  # "" for a kernel that did not compile or fit
    used: Resources | None
    fault: str | None


def plan(targets: Sequence[str], samples: Sequence[Sample]) -> list[Job]:
    """Each sample on each backend of each target. "all" stands for every target."""
    if INTERPRETED:
        raise UnsupportedError("TRITON_INTERPRET is set, and Triton's interpreter compiles nothing; unset it")
    if unknown := [name for name in targets if name not in (*TARGETS, "all")]:
        raise ArgumentError(f"target is {unknown[0]!r}; use 'all' or one of {', '.join(TARGETS)}")
    return [
        Job(target, backend, sample)
        for target in (TARGETS if "all" in targets else dict.fromkeys(targets))
        for backend in (["hopper", "portable"] if family(TARGETS[target]) == "sm90" else ["portable"])
        for sample in samples
    ]


def examine_all(jobs: Sequence[Job]) -> Iterator[list[Finding]]:
    """Each job's findings, in order. Processes share the work, since Triton's target is global."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A fork server's children skip Python's teardown, in which Triton 3.9 prints the objects that Gluon leaked.
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    with ProcessPoolExecutor(min(cores, _MOST_WORKERS), context) as pool:
        try:
            yield from pool.map(examine, jobs)
        except BrokenProcessPool:
            raise UnsupportedError("a compiling process died: memory ran out, or Triton crashed") from None


def examine(job: Job) -> list[Finding]:
    """A finding for each kernel that the call would launch, up to the first that it could not."""
    failures = []
    with compiling_for(TARGETS[job.target]) as kernels:
        try:
            job.sample.launch(job.backend)
        except OutOfResources as error:
            failures.append(f"does not fit: it needs {error.required:,} of {error.name}, and there is {error.limit:,}")
        except Exception as error:  # the compiler's stages share no class of error
            failures.append(f"does not compile: {_root_cause(error)}")
    return [_judge(kernel, job.sample) for kernel in kernels] + [Finding("", None, fault) for fault in failures]


def _judge(compiled: Any, sample: Sample) -> Finding:
    used = resources(compiled)
    # Only CDNA has matrix instructions for true fp32. Gluon has no TTIR.
    multiplies = re.search(r"tt\.dot|warp_group_dot", compiled.asm.get("ttir") or compiled.asm["ttgir"])
    lacking = multiplies and sample.dtype != torch.float32 and not used.matrix_instructions
    return Finding(compiled.name.lstrip("_"), used, "has no matrix instructions" if lacking else None)


def _root_cause(error: BaseException) -> str:
    """Triton raises anew from each enclosing function, and ends each message with its point."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
