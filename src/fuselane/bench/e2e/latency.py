"""When each token arrived, and the figures that follow from that."""

from collections.abc import Sequence
from statistics import fmean, median
from time import perf_counter
from typing import NamedTuple

import numpy as np

from fuselane.bench.rows import Row
from fuselane.model.config import ModelConfig

_ANOMALY = 10  # times the shortest step


class Trace(NamedTuple):
    arrivals: list[np.ndarray]  # for each request, the seconds from the call to each of its tokens
    seconds: float  # until the call returned

    @property
    def prompt_seconds(self) -> float:
        """Until every request had its first token."""
        return float(max(times[0] for times in self.arrivals))


class Clock:
    """It starts when it is made, and leaves all arithmetic until it has stopped."""

    def __init__(self) -> None:
        self._ticks: list[tuple[float, Sequence[int]]] = []
        self._start = perf_counter()

    def tick(self, requests: Sequence[int]) -> None:
        """The host has just received a token of each of these requests."""
        self._ticks.append((perf_counter(), requests))

    def stop(self, new_tokens: Sequence[int]) -> Trace:
        """A padded batch goes on past a request's end. Those tokens are left out."""
        seconds = perf_counter() - self._start
        arrivals: list[list[float]] = [[] for _ in new_tokens]
        for time, requests in self._ticks:
            for request in requests:
                arrivals[request].append(time - self._start)
        return Trace([np.array(times[:count]) for times, count in zip(arrivals, new_tokens, strict=True)], seconds)


def figures(traces: Sequence[Trace], steps: int, filter_anomalies: bool) -> Row:
    """Percentiles are over the tokens of all the runs. Every other figure is the median of the runs'."""
    runs = [_of_one_run(trace, steps, filter_anomalies) for trace in traces]
    row = {name: median(run[name] for run in runs if name in run) for name in dict.fromkeys(n for r in runs for n in r)}
    gaps = np.concatenate([np.diff(times) for trace in traces for times in trace.arrivals]) * 1e3
    if len(gaps):
        row["token_median_ms"], row["token_p99_ms"] = np.percentile(gaps, [50, 99]).tolist()
    return row


def _of_one_run(trace: Trace, steps: int, filter_anomalies: bool) -> dict[str, float]:
    row = {"wall_seconds": trace.seconds, "prompt_ms": 1e3 * trace.prompt_seconds}
    row["first_token_ms"] = 1e3 * fmean(times[0] for times in trace.arrivals)
    gaps = np.full((len(trace.arrivals), max(map(len, trace.arrivals)) - 1), np.nan)
    for request, times in zip(gaps, trace.arrivals, strict=True):
        request[: len(times) - 1] = np.diff(times)
    if not gaps.size:
        return row
    by_step = 1e3 * np.nanmean(gaps, 0)
    if filter_anomalies:
        by_step = by_step[(by_step < _ANOMALY * by_step.min()) | (by_step == by_step.min())]
    counts = {"first_step_ms": 1, "half_steps_ms": steps // 2, "all_steps_ms": steps}
    row |= {name: fmean(by_step[:count]) for name, count in counts.items() if count}
    if (phase := _decoding(trace)) is not None:
        row["decode_tokens_per_second"] = sum(map(len, phase.tokens)) / phase.seconds
    return row


class _Phase(NamedTuple):
    tokens: list[np.ndarray]  # for each request, the places in its completion
    seconds: float


def _decoding(trace: Trace) -> _Phase | None:
    """The part of a run in which no prompt is left to read."""
    start, end = trace.prompt_seconds, float(max(times[-1] for times in trace.arrivals))
    return _Phase([np.flatnonzero(times > start) for times in trace.arrivals], end - start) if end > start else None


def decode_rate(
    trace: Trace, prompt_lengths: Sequence[int], config: ModelConfig, step_bytes: int, token_bytes: int
) -> float | None:
    """The least that decoding can have read, in bytes a second: the matrices each step, and what each token sees."""
    if (phase := _decoding(trace)) is None:
        return None
    keys = np.concatenate([length + places for length, places in zip(prompt_lengths, phase.tokens, strict=True)])
    seen = fmean(int(keys.clip(0, window).sum()) for window in config.windows)
    return (max(map(len, phase.tokens)) * step_bytes + seen * token_bytes) / phase.seconds
