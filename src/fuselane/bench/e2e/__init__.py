"""Whole models through their public `generate`, beside other engines."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import torch

from fuselane.bench import reference, timing
from fuselane.bench.e2e.engines import PEERS, Engine, Fuselane, Setup
from fuselane.bench.e2e.workloads import Workload
from fuselane.bench.rows import Row, environment, recording_failure

FIGURES = {"milliseconds": "ms", "tokens_per_second": "new tokens/s"}
_PAGE_SLACK = 256  # a sequence's last page is partly empty


def run(setup: Setup, workloads: Sequence[Workload], peers: Sequence[str] = (), repeats: int = 2) -> Iterator[Row]:
    """Engines take turns within each repeat, so that a machine's changing load falls on all of them."""
    if peers and setup.cache_tokens is None:  # by default fuselane's cache would take the memory that they need
        needs = (sum(w.prompt_lengths) + sum(w.new_tokens) + _PAGE_SLACK * len(w.new_tokens) for w in workloads)
        setup = replace(setup, cache_tokens=max(needs))
    engines: dict[str, Engine] = {"fuselane": Fuselane(setup)}
    shared = {"model": setup.model, "dtype": str(setup.dtype).removeprefix("torch.")}
    bases: dict[str, Row] = {"fuselane": shared | engines["fuselane"].details}
    for name in peers:
        with recording_failure(bases.setdefault(name, dict(shared))):
            engines[name] = PEERS[name](setup)
            bases[name] |= engines[name].details

    for workload in workloads:
        prompts = workload.prompts(setup.checkpoint.config.vocab_size)
        rows = {name: {"case": workload.name, "engine": name} | base for name, base in bases.items()}
        times: dict[str, list[float]] = {name: [] for name in rows}
        for repeat in range(repeats + 1):
            for name in [name for name in rows if "error" not in rows[name]]:
                with recording_failure(rows[name]):
                    if repeat:
                        times[name].append(_time(engines[name], workload, prompts))
                    else:
                        _warm_up_and_check(engines[name], workload, prompts)
        for name, row in rows.items():
            if "error" not in row:
                seconds = median(times[name])
                row |= {"seconds": seconds, "milliseconds": seconds * 1e3}
                row["tokens_per_second"] = workload.timed_tokens / seconds
            yield row | environment(setup.device)


def _time(engine: Engine, workload: Workload, prompts: list[list[int]]) -> float:
    seconds = timing.once(partial(engine.generate, prompts, workload.new_tokens))
    if workload.baseline:
        seconds -= timing.once(partial(engine.generate, prompts, [workload.baseline] * len(prompts)))
    return seconds


def _warm_up_and_check(engine: Engine, workload: Workload, prompts: list[list[int]]) -> None:
    """Every completion must have its full length, and the first and last must be what the reference would choose."""
    completions = engine.generate(prompts, workload.new_tokens)
    if tuple(map(len, completions)) != workload.new_tokens:
        raise reference.WrongResultError("it gave fewer tokens than were asked for; the context may be too short")
    for i in {0, len(prompts) - 1}:
        with torch.no_grad():
            logits = engine.reference_logits(prompts[i] + completions[i][:-1], len(completions[i]))
        reference.check_greedy(completions[i], logits, engine.precision)
    if workload.baseline:
        engine.generate(prompts, [workload.baseline] * len(prompts))
