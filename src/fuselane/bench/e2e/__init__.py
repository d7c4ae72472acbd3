"""Whole models through their public `generate`, beside other engines. Each engine has a process of its own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from fuselane import torchrun
from fuselane.bench.chart import Chart, Panel
from fuselane.bench.e2e.contender import Contender, Method
from fuselane.bench.e2e.engines import Setup, reads_checkpoint
from fuselane.bench.e2e.workloads import Workload
from fuselane.bench.rows import Row
from fuselane.ops.device import free_memory

FIGURES = {
    "weights": "weights",
    "backend": "attention",
    "milliseconds": "ms",
    "tokens_per_second": "new\ntok/s",
    "decode_tokens_per_second": "decode\ntok/s",
    "first_token_ms": "first\ntoken ms",
    "token_median_ms": "token\np50 ms",
    "token_p99_ms": "token\np99 ms",
    "peak_gigabytes": "peak\nGB",
    "extra_gigabytes": "extra\nGB",
    "percent_of_roof": "% of\nroof",
    "startup_seconds": "start\ns",
}
CHART = Chart(
    "{model}",
    [
        Panel("Batch 1", "tokens_per_second", "new tokens/s", lambda row: row["new_tokens"] > row["batch_size"] == 1),
        Panel("Batches", "tokens_per_second", "new tokens/s", lambda row: row["new_tokens"] > row["batch_size"] > 1),
        Panel("First token", "first_token_ms", "ms"),
    ],
)


def run(
    setup: Setup,
    workloads: Sequence[Workload],
    engines: Sequence[str] = ("fuselane",),
    repeats: int = 2,
    method: Method | None = None,
) -> Iterator[Row]:
    """A row for each workload and engine, whatever goes wrong. `engines` are names, each with or without `:format`.

    Under torchrun the first failure is the last row, as ranks cannot agree to start over once one is gone.
    """
    method, checkpoint = method or Method(), setup.checkpoint
    if checkpoint.folder is not None and any(reads_checkpoint(name, setup) for name in engines):
        checkpoint.folder.weight_files()  # a download is no part of an engine's start
    context = checkpoint.config.max_context
    longest = max((length for w in workloads if (length := max(w.lengths)) <= context), default=context)
    setup = replace(setup, checkpoint=replace(checkpoint, tokenizer=None), longest=longest)
    for group in [engines] if _can_take_turns(setup, len(engines)) else [[name] for name in engines]:
        with ExitStack() as stack:
            contenders = [stack.enter_context(closing(Contender(name, setup, method))) for name in group]
            for workload in workloads:
                for contender in contenders:
                    contender.begin(workload)
                for _ in range(repeats):
                    for contender in contenders:
                        contender.time()
                for contender in contenders:
                    yield (row := contender.finish())
                    if "error" in row and torchrun.count() > 1:
                        return


def _can_take_turns(setup: Setup, engines: int) -> bool:
    """A CPU's load changes, and turns let that fall on every engine. A GPU's memory goes to one engine at a time."""
    if setup.device.type != "cpu" or torchrun.count() > 1:  # ranks could see different amounts free
        return False
    return 2 * engines * setup.checkpoint.weight_bytes(None, setup.dtype) < free_memory(setup.device)
