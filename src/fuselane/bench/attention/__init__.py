"""Attention, beside other implementations."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from fuselane.bench import memory, recovery, timing
from fuselane.bench.attention import checks
from fuselane.bench.attention.cases import Case, Inputs
from fuselane.bench.attention.engines import Engine, Prepared
from fuselane.bench.chart import Chart, Panel
from fuselane.bench.floor import Peak
from fuselane.bench.rows import Row, environment, name_of

FIGURES = {
    "backend": "backend",
    "microseconds": "us",
    "tflops": "TFLOP/s",
    "terabytes_per_second": "TB/s",
    "peak_megabytes": "peak MB",
    "percent_of_floor": "% of floor",
}
CHART = Chart(
    "Attention",
    [
        Panel("Forward", "tflops", "TFLOP/s", lambda row: (row["measure"], row["layout"]) == ("forward", "dense")),
        Panel("Ragged", "tflops", "TFLOP/s", lambda row: (row["measure"], row["layout"]) == ("forward", "ragged")),
        Panel("Backward", "tflops", "TFLOP/s", lambda row: row["measure"] == "backward"),
        Panel("Decode", "terabytes_per_second", "TB/s", lambda r: (r["measure"], r["layout"]) == ("forward", "decode")),
        Panel("Host time", "microseconds", "µs", lambda row: row["measure"] == "host"),
    ],
)


def run(
    cases: Iterable[Case], engines: Sequence[Engine], device: torch.device, peak: Peak | None = None
) -> Iterator[Row]:
    machine = environment(device)  # a GPU cannot be asked once it has faulted
    jobs = (
        ({"case": case.name, "engine": engine.name, **_describe(case)}, partial(_measure, case, engine, device, peak))
        for case in cases
        for engine in engines
        if engine.takes(case)
    )
    return (row | machine for row in recovery.complete(jobs, device))


def _describe(case: Case) -> Row:
    names = "measure", "layout", "heads", "kv_heads", "dim", "causal", "window", "bias", "dropout", "fp8"
    sizes = {"sequences": len(case.lengths), "keys": sum(case.lengths), "dtype": name_of(case.dtype)}
    return sizes | {name: getattr(case, name) for name in names}


def _measure(case: Case, engine: Engine, device: torch.device, peak: Peak | None) -> Row:
    memory.require(case.nbytes, device)
    generator = torch.Generator(device).manual_seed(0)
    with torch.set_grad_enabled(case.measure == "backward"), engine.setting():
        inputs = case.draw(generator)
        # No two engines drop the same probabilities, so the check runs without dropout.
        prepared = engine.prepare(replace(case, dropout=0.0), inputs)
        _check(case, inputs, prepared, generator)
        if case.dropout:
            prepared = engine.prepare(case, inputs)
        call = prepared.backward(generator).call if case.measure == "backward" else prepared.forward
        call()  # compiles what is left to compile
        nbytes = memory.peak(call, device)
        if case.measure == "host":
            seconds = timing.host(call, device)
        elif _suits_a_graph(case, prepared, device):
            more = timing.copies_to_overflow_cache(case.nbytes, device) - 1
            calls = [call, *(engine.prepare(case, case.draw(generator)).forward for _ in range(more))]
            seconds = timing.rotating(calls, device)
        else:
            seconds = timing.eager(call, device)
    row = {"backend": prepared.backend, "seconds": seconds, "microseconds": seconds * 1e6}
    return row | {"peak_megabytes": nbytes / 1e6} | ({} if case.measure == "host" else _rates(case, seconds, peak))


def _check(case: Case, inputs: Inputs, prepared: Prepared, generator: torch.Generator) -> None:
    if case.measure != "backward":
        return checks.output(case, inputs, prepared.pack(prepared.forward()))
    out, d_out, call = prepared.backward(generator)
    checks.output(case, inputs, prepared.pack(out))
    checks.gradients(case, inputs, prepared.pack(d_out), [prepared.pack(gradient) for gradient in call()])


def _suits_a_graph(case: Case, prepared: Prepared, device: torch.device) -> bool:
    """Ragged and decode calls are served from graphs, and some are so short that timing each would add to it."""
    waits = prepared.backend == "torch" and device.type == "cuda"  # that backend reads the offsets on the host
    return case.measure == "forward" and case.layout != "dense" and not (case.dropout or waits)


def _rates(case: Case, seconds: float, peak: Peak | None) -> Row:
    rates = {"tflops": case.flops / seconds / 1e12, "terabytes_per_second": case.nbytes / seconds / 1e12}
    if peak is None:
        return rates
    floor = peak.floor(case.flops / (2 if case.fp8 == "all" else 1), case.nbytes)
    return rates | {"floor_microseconds": floor * 1e6, "percent_of_floor": 100 * floor / seconds}
