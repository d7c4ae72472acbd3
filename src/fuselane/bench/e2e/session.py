"""One engine, in its own process. Each method is a call that the benchmark makes from outside."""

import gc
from collections.abc import Sequence

import torch

from fuselane.bench import reference
from fuselane.bench.e2e import engines
from fuselane.bench.e2e.engines import Setup
from fuselane.bench.e2e.latency import Clock, Trace
from fuselane.bench.e2e.workloads import Workload
from fuselane.bench.rows import Row

_FIRST_PROMPT = 128


class Session:
    def __init__(self, name: str, setup: Setup):
        self.name, self.setup = name, setup

    def start(self) -> Row:
        """Load the model, and get one token from it."""
        if self.setup.device.type == "cuda":
            torch.cuda.set_device(self.setup.device)
        torch.manual_seed(self.setup.seed)
        self.engine = engines.load(self.name, self.setup)
        longest = self.setup.longest or self.setup.checkpoint.config.max_context
        self._take(Workload("", (min(_FIRST_PROMPT, longest - 1),), (1,)))
        self._run(self.workload.new_tokens, self.setup.temperature)
        return {"building_seconds": self.engine.building_seconds}

    def describe(self) -> Row:
        return {"details": self.engine.details(), "footprint": self.engine.footprint()}

    def prepare(self, workload: Workload) -> Row:
        """This also gives back the memory that earlier work left with torch, so that it does not count again."""
        self._take(workload)
        gc.collect()
        torch.cuda.empty_cache()
        return {}

    def warm_up(self) -> Row:
        self.completions, _ = self._run(self.workload.new_tokens, self.setup.temperature)
        if self.workload.baseline:
            self._time(self.workload.baseline)
        return {}

    def time(self) -> Row:
        _, trace = self._run(self.workload.new_tokens, self.setup.temperature)
        baseline = self._time(self.workload.baseline).seconds if self.workload.baseline else 0.0
        return {"trace": trace, "seconds": trace.seconds - baseline}

    def time_prompts(self, runs: int) -> Row:
        return {"seconds": [self._time(1).prompt_seconds for _ in range(runs)]}

    def check(self) -> Row:
        """The first and last completions must be what the reference would choose. Draws are checked as greedy runs."""
        if not self.engine.can_be_checked:
            return {"checked": False}
        completions = self._run(self.workload.new_tokens, 0.0)[0] if self.setup.temperature else self.completions
        for i in {0, len(self.prompts) - 1}:
            with torch.no_grad():
                logits = self.engine.reference_logits(self.prompts[i] + completions[i][:-1], len(completions[i]))
            reference.check_greedy(completions[i], logits, self.engine.precision)
        return {"checked": True}

    def time_sampling(self) -> Row:
        seconds = self.engine.sampling_seconds(len(self.prompts), self.setup.temperature)
        return {"sampling_ms": seconds and seconds * 1e3}

    def close(self) -> None:
        if hasattr(self, "engine"):
            self.engine.close()

    def _take(self, workload: Workload) -> None:
        self.workload = workload
        self.prompts = workload.prompts(self.setup.checkpoint.config.vocab_size, self.setup.seed)
        self.engine.prepare(len(self.prompts), max(workload.prompt_lengths) + max(workload.new_tokens))

    def _time(self, new_tokens: int) -> Trace:
        return self._run([new_tokens] * len(self.prompts), self.setup.temperature)[1]

    def _run(self, new_tokens: Sequence[int], temperature: float) -> tuple[list[list[int]], Trace]:
        clock = Clock()
        completions = self.engine.generate(self.prompts, new_tokens, temperature, clock.tick)
        trace = clock.stop(new_tokens)
        if not list(new_tokens) == list(map(len, completions)) == list(map(len, trace.arrivals)):
            raise reference.WrongResultError("it gave fewer tokens than were asked for; the context may be too short")
        return completions, trace
