"""A decoder layer's four products, beside other implementations."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from fuselane.bench import memory, recovery, reference, timing
from fuselane.bench.chart import Chart, Panel
from fuselane.bench.floor import Peak
from fuselane.bench.linear.engines import Engine, Prepared
from fuselane.bench.rows import Row, environment, name_of
from fuselane.checkpoint.layout import Projection, projections
from fuselane.checkpoint.seeded import RandomInt4Weights
from fuselane.kernels.weights import Int4Weight
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear

FIGURES = {
    "weights": "weights",
    "microseconds": "us",
    "tflops": "TFLOP/s",
    "terabytes_per_second": "TB/s of weights",
    "floor_microseconds": "floor us",
}
CHART = Chart(
    "Linear layers of {model}",
    [
        Panel("Up to 64 tokens", "microseconds", "µs", lambda row: row["tokens"] <= 64),
        Panel("More tokens", "tflops", "TFLOP/s", lambda row: row["tokens"] > 64),
    ],
)


def run(
    config: ModelConfig,
    token_counts: Sequence[int],
    engines: Mapping[str, Engine],
    dtype: torch.dtype,
    device: torch.device,
    each: bool = False,
    peak: Peak | None = None,
) -> Iterator[Row]:
    """The four products together, with no norm, gate or residual; or with `each`, one by one."""
    machine, shapes = environment(device), projections(config, 0)
    parts = {name: [shape] for name, shape in shapes.items()} if each else {"layer": list(shapes.values())}
    jobs = (
        (
            {"case": f"{part} x {tokens}", "engine": name, "tokens": tokens, "dtype": name_of(dtype)},
            partial(_measure, config, members, tokens, engine, dtype, device, peak),
        )
        for tokens in token_counts
        for part, members in parts.items()
        for name, engine in engines.items()
    )
    return (row | machine for row in recovery.complete(jobs, device))


@torch.no_grad()
def _measure(
    config: ModelConfig,
    shapes: list[Projection],
    tokens: int,
    engine: Engine,
    dtype: torch.dtype,
    device: torch.device,
    peak: Peak | None,
) -> Row:
    memory.require(tokens * sum(shape.inputs + shape.outputs for shape in shapes) * dtype.itemsize, device)
    memory.require(sum(shape.inputs * shape.outputs for shape in shapes) * 4, device)  # the reference is fp32
    source = RandomInt4Weights(config, dtype, device)
    weights = [cast(Int4Weight, source.weight(shape)) for shape in shapes]
    xs = [torch.randn(tokens, shape.inputs, dtype=dtype, device=device, generator=source.generator) for shape in shapes]

    def multiply(layer: list[Prepared]) -> list[Tensor]:
        return [product.multiply(x) for product, x in zip(layer, xs, strict=True)]

    first = [engine(weight) for weight in weights]
    for y, x, weight, product in zip(multiply(first), xs, weights, first, strict=True):
        expected = reference.project(x, Linear((product.matrix or weight.dequantize)()))
        reference.check_rows(y, expected, fp8=product.coarse)
    nbytes = sum(product.nbytes for product in first)
    more = [[engine(weight) for weight in weights] for _ in range(timing.copies_to_overflow_cache(nbytes, device) - 1)]
    seconds = timing.rotating([partial(multiply, layer) for layer in [first, *more]], device)
    flops = 2 * tokens * sum(shape.inputs * shape.outputs for shape in shapes)
    return {
        "weights": first[0].weights,
        "version": first[0].version,
        "seconds": seconds,
        "microseconds": seconds * 1e6,
        "tflops": flops / seconds / 1e12,
        "terabytes_per_second": nbytes / seconds / 1e12,
        "floor_microseconds": peak and 1e6 * peak.floor(flops / (2 if first[0].coarse else 1), nbytes),
    }
