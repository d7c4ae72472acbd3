"""Attention forward, beside other implementations."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fuselane.bench import reference, timing
from fuselane.bench.attention.cases import Case, Inputs
from fuselane.bench.attention.engines import Engine
from fuselane.bench.rows import Row, environment, recording_failure

FIGURES = {"microseconds": "us", "tflops": "TFLOP/s", "terabytes_per_second": "TB/s"}


def run(cases: Iterable[Case], engines: Sequence[Engine], dtype: torch.dtype, device: torch.device) -> Iterator[Row]:
    for case in cases:
        for engine in engines:
            if engine.takes(case):
                row = {"case": case.name, "engine": engine.name, **_describe(case, dtype)}
                with recording_failure(row), torch.no_grad(), engine.setting():
                    row |= _measure(case, engine, dtype, device)
                yield row | environment(device)


def _describe(case: Case, dtype: torch.dtype) -> Row:
    sizes = {"sequences": len(case.lengths), "keys": sum(case.lengths), "dtype": str(dtype).removeprefix("torch.")}
    return sizes | {name: getattr(case, name) for name in ("layout", "heads", "kv_heads", "dim", "causal", "window")}


def _measure(case: Case, engine: Engine, dtype: torch.dtype, device: torch.device) -> Row:
    """Dense cases are timed as eager calls. The others are often shorter than a launch, so they run in a graph."""
    generator, nbytes = torch.Generator(device).manual_seed(0), case.elements * dtype.itemsize
    inputs = case.draw(dtype, generator)
    call, backend = engine.prepare(case, inputs)
    _check(case, inputs, call())
    if case.layout == "dense" or (backend == "torch" and device.type == "cuda"):  # that backend waits for the GPU
        seconds = timing.eager(call, device)
    else:
        more = timing.copies_to_overflow_cache(nbytes, device) - 1
        calls = [call, *(engine.prepare(case, case.draw(dtype, generator)).call for _ in range(more))]
        seconds = timing.rotating(calls, device)
    return {
        "backend": backend,
        "seconds": seconds,
        "microseconds": seconds * 1e6,
        "tflops": case.flops / seconds / 1e12,
        "terabytes_per_second": nbytes / seconds / 1e12,
    }


def _check(case: Case, inputs: Inputs, out: Tensor) -> None:
    """Some queries of some sequences, the first and last of each among them."""
    out = out.reshape(inputs.q.shape)
    q_ends, k_ends = list(accumulate(case.query_lengths)), list(accumulate(case.lengths))
    for i in _spread(len(case.lengths), 6).tolist():
        queries, keys = case.query_lengths[i], case.lengths[i]
        before_end = _spread(queries, 48).to(out.device) - queries
        rows, span = q_ends[i] + before_end, slice(k_ends[i] - keys, k_ends[i])
        positions = keys + before_end if case.causal else None
        expected = reference.attend(inputs.q[rows], inputs.k[span], inputs.v[span], positions, case.window)
        reference.check_rows(out[rows], expected)


def _spread(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()
