"""An engine as the benchmark sees it: a process to start, watch and replace, and the row that it is filling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean, median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from fuselane import torchrun
from fuselane.bench import memory
from fuselane.bench.e2e import latency
from fuselane.bench.e2e.engines import Footprint, Setup
from fuselane.bench.e2e.session import Session
from fuselane.bench.e2e.workloads import Workload
from fuselane.bench.rows import FAILED, Row, environment, name_of
from fuselane.bench.worker import Worker
from fuselane.model.batch import KVCache


@dataclass(frozen=True, slots=True)
class Method:
    steps: int = 256  # how many decode steps the script's averages cover
    prompt_warm_ups: int = 0
    prompt_runs: int = 0  # with none, the prompt's time comes from the whole runs
    filter_anomalies: bool = False
    bandwidth: float | None = None  # TB/s


class _CallFailedError(Exception):
    """Holds the status and the error, for the row."""


class Contender:
    """`begin` a workload, `time` it some times, and `finish` for its row. After a failure, they skip to the row."""

    def __init__(self, name: str, setup: Setup, method: Method):
        self._name, self._setup, self._method = name, setup, method
        self._worker: Worker | None = None
        self._scratch = TemporaryDirectory(prefix="fuselane-")  # held here, as the process may be killed
        self._machine = environment(setup.device)
        self._facts: Row = {}  # what really runs, or why it could not be loaded

    def begin(self, workload: Workload) -> None:
        self._workload, self._row, self._runs = workload, Row(), list[Row]()
        if (length := max(workload.lengths)) > (context := self._setup.checkpoint.config.max_context):
            self._row = {"status": FAILED, "error": f"it needs a context of {length}, and the model's is {context}"}
            return
        if self._worker is None and "error" not in self._facts:
            with self._recording():
                self._start()
            self._facts |= self._row
        if "error" not in self._facts:
            with self._recording():
                self._warm_up()

    def time(self) -> None:
        if self._is_running:
            with self._recording():
                self._runs.append(self._call(Session.time))

    def finish(self) -> Row:
        if self._is_running:
            with self._recording():
                self._row = self._figures()
        workload, setup = self._workload, self._setup
        row = {"case": workload.name, "engine": self._name, "status": "ok", "model": setup.model}
        sizes = {"batch_size": len(workload.lengths), "prompt_length": max(workload.prompt_lengths)}
        sizes |= {"prompt_tokens": sum(workload.prompt_lengths), "new_tokens": sum(workload.new_tokens)}
        settings = {"dtype": name_of(setup.dtype), "temperature": setup.temperature}
        if torchrun.count() > 1:
            settings["ranks"] = torchrun.count()
        return row | sizes | settings | self._facts | self._row | self._machine

    def close(self) -> None:
        self._stop()
        self._scratch.cleanup()

    @property
    def _is_running(self) -> bool:
        return "error" not in self._facts and "error" not in self._row

    def _start(self) -> None:
        setup = replace(self._setup, scratch=self._scratch.name)
        self._taken_before = memory.taken_on(setup.device) if setup.device.type == "cuda" else 0
        start = perf_counter()
        self._worker = Worker(Session(self._name, setup))
        building = self._call(Session.start)["building_seconds"]
        seconds = perf_counter() - start - building
        described = self._call(Session.describe)
        self._footprint: Footprint = described["footprint"]
        self._facts = described["details"] | {"startup_seconds": seconds}

    def _warm_up(self) -> None:
        """Memory is watched now, so that watching costs the timed runs nothing."""
        self._call(Session.prepare, self._workload)
        with memory.watching(self._memory) as readings:
            self._call(Session.warm_up)
        self._peak = max(readings)
        self._call(Session.time_prompts, self._method.prompt_warm_ups)

    def _memory(self) -> int:
        if self._setup.device.type == "cuda":
            return memory.taken_on(self._setup.device) - self._taken_before
        assert self._worker is not None
        return memory.resident(self._worker.pid)

    def _figures(self) -> Row:
        method, workload = self._method, self._workload
        seconds, traces = median(run["seconds"] for run in self._runs), [run["trace"] for run in self._runs]
        row = {"seconds": seconds, "milliseconds": seconds * 1e3, "tokens_per_second": workload.timed_tokens / seconds}
        row |= latency.figures(traces, method.steps, method.filter_anomalies)
        if method.prompt_runs:
            row["prompt_ms"] = 1e3 * fmean(self._call(Session.time_prompts, method.prompt_runs)["seconds"])
        return row | self._memory_figures(traces) | self._call(Session.time_sampling) | self._call(Session.check)

    def _memory_figures(self, traces: list[latency.Trace]) -> Row:
        config, workload, footprint = self._setup.own_config(), self._workload, self._footprint
        token_bytes = KVCache.bytes_per_token(config, self._setup.dtype)
        cache = footprint.cache or sum(workload.lengths) * token_bytes
        sizes = {"peak": self._peak, "weight": footprint.weights, "cache": cache}
        sizes["extra"] = self._peak - footprint.weights - cache
        row: Row = {f"{name}_gigabytes": nbytes / 1e9 for name, nbytes in sizes.items()}
        found = (latency.decode_rate(t, workload.prompt_lengths, config, footprint.step, token_bytes) for t in traces)
        if rates := [rate / 1e12 for rate in found if rate is not None]:
            row["terabytes_per_second"] = median(rates)
            row["percent_of_roof"] = self._method.bandwidth and 100 * median(rates) / self._method.bandwidth
        return row

    def _call(self, method: Callable[..., Row], *arguments: Any) -> Row:
        assert self._worker is not None
        if "error" in (answer := self._worker.call(method, *arguments)):
            raise _CallFailedError(answer)
        return answer

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """A failure may leave a GPU faulted or requests queued, so the next workload gets a new process."""
        try:
            yield
        except _CallFailedError as failure:
            self._row = failure.args[0]
            self._stop()

    def _stop(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None
