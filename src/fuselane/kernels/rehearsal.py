"""Compiling a function's kernels side by side. A model's first step has some fifteen, and each takes seconds."""

import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from contextvars import Context, copy_context
from functools import partial
from typing import NamedTuple

import torch
import triton

from fuselane import threads
from fuselane.kernels.toolchain import TRITON, on_device, rehearsing


class _Compilers(NamedTuple):
    """An executor. A compile sees the device and the context of its launch, which give the target and the assembler."""

    device: torch.device

    def submit(self, job: Callable[[], object]) -> Future:
        return threads.start(partial(copy_context().run, self._run, job))

    def _run(self, job: Callable[[], object]) -> object:
        with on_device(self.device):
            return job()


def rehearse(work: Callable[[], object], device: torch.device) -> None:
    """Call `work`, but only compile the kernels that it launches. It must bear whatever lies in their outputs."""

    def run() -> None:
        rehearsing.set(True)
        # Triton 3.6 saves and restores the filters as it compiles, which several threads would leave changed.
        filters = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
        with filters if TRITON < (3, 7) else nullcontext(), triton.AsyncCompileMode(_Compilers(device)):
            work()

    Context().run(run)  # neither mode outlives an error
