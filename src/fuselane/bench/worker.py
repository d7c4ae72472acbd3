"""A process to measure in, so that whatever happens there, the benchmark lives to record it."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, Self

import psutil

from fuselane.bench.rows import FAILED, OUT_OF_MEMORY, Row, recording_failure

_PATIENCE = 20.0  # seconds that it has to end by itself


class Worker:
    """`host` moves to the new process, and stays there until it is closed. All that is sent must be fit to pickle."""

    def __init__(self, host: Any):
        context = get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, host))
        self._process.start()
        theirs.close()
        self.pid, self._busy = self._process.pid, False

    def call(self, function: Callable[..., Row], *arguments: Any) -> Row:
        """What `function(host, *arguments)` returns there, or else the error."""
        self._busy = True
        try:
            self._pipe.send((function, arguments))
            row = self._pipe.recv()
        except (EOFError, ConnectionError):
            row = self._death()
        self._busy = False
        return row

    def _death(self) -> Row:
        self._process.join(_PATIENCE)
        if os.name == "posix" and self._process.exitcode == -signal.SIGKILL:
            return {"status": OUT_OF_MEMORY, "error": "its process was killed, which the system does to free memory"}
        return {"status": FAILED, "error": f"its process died with exit code {self._process.exitcode}"}

    def close(self) -> None:
        """Once this returns, its memory is free. A call that was interrupted is not waited for."""
        family = []
        if self._process.is_alive():
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(self.pid).children(recursive=True)
        self._pipe.close()
        self._process.join(0 if self._busy else _PATIENCE)
        self._process.kill()
        self._process.join()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=3)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(pipe: Connection, host: Any) -> None:
    os.dup2(2, 1)  # some engines log to standard output, which is for results
    sys.stdout = sys.stderr
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            function, arguments = pipe.recv()
            row: Row = {}
            with recording_failure(row):
                row |= function(host, *arguments)
            pipe.send(row)
    if hasattr(host, "close"):
        host.close()
