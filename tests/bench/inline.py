"""A stand-in for the benchmarks' worker that starts no process, since each costs seconds."""

import os

from fuselane.bench.e2e import contender
from fuselane.bench.rows import recording_failure


def run_inline(monkeypatch):
    """Returns a list of what happens: each engine's calls, by name."""
    log = []

    class Inline:
        def __init__(self, host):
            self.host, self.pid = host, os.getpid()

        def call(self, function, *arguments):
            log.append((self.host.name, function.__name__))
            with recording_failure(row := {}):
                row |= function(self.host, *arguments)
            return row

        def close(self):
            log.append((self.host.name, "close"))

    monkeypatch.setattr(contender, "Worker", Inline)
    monkeypatch.setattr("fuselane.bench.e2e.session.gc.collect", lambda: 0)  # slow in a process full of other tests
    return log
