"""Compiling a function's kernels side by side. Met in turn, those of a model's first step take up to 40 s."""

import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import Context, copy_context
from typing import Any

import torch
import triton

from fuselane.kernels.toolchain import TRITON, on_device, rehearsing


class _Compilers(ThreadPoolExecutor):
    """A compile sees the device and the context of its launch, which give the target and the assembler."""

    def __init__(self, device: torch.device):
        super().__init__(thread_name_prefix="fuselane-compiler")
        self._device = device

    def submit(self, job: Callable, /, *args: Any, **kwargs: Any) -> Future:
        def run() -> Any:
            with on_device(self._device):
                return job(*args, **kwargs)

        return super().submit(copy_context().run, run)


def rehearse(work: Callable[[], object], device: torch.device) -> None:
    """Call `work`, but only compile the kernels that it launches. It must bear whatever lies in their outputs."""

    def run() -> None:
        rehearsing.set(True)
        compilers = _Compilers(device)
        # Triton 3.6 saves and restores the filters as it compiles, which several threads would leave changed.
        filters = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
        with filters if TRITON < (3, 7) else nullcontext(), triton.AsyncCompileMode(compilers), compilers:
            work()

    Context().run(run)  # neither mode outlives an error
