"""fuselane, on either runtime."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

import fuselane
from fuselane.bench import reference
from fuselane.bench.e2e.engines.base import Engine, Footprint, Setup, Tick
from fuselane.bench.e2e.engines.graphs import read_graph
from fuselane.bench.rows import Row, version
from fuselane.checkpoint import Checkpoint
from fuselane.engine import sampling
from fuselane.engine.runner import TorchRunner
from fuselane.engine.sequence import Sequence as Request
from fuselane.llm import LLM
from fuselane.model.batch import KVCache
from fuselane.onnx.folder import GRAPH, activation_type, is_export
from fuselane.ops.attention import explain


class Fuselane(Engine):
    def __init__(self, setup: Setup, runtime: str | None = None):
        self.setup, runtime, folder = setup, runtime or setup.runtime, setup.checkpoint.folder
        model: str | Checkpoint
        if runtime == "onnx" and setup.graph is not None and is_export(setup.graph):
            model = setup.graph
        else:  # opened again, as that is part of starting
            model = Checkpoint.random(setup.model) if folder is None else Checkpoint.open(folder.path)
        options = {"weights": setup.weights, "dtype": setup.dtype, "device": setup.device, "runtime": runtime}
        self.llm = LLM(model, **options, cache_tokens=setup.cache_tokens)  # type: ignore[arg-type]
        self.precision = activation_type(self.llm.weights, setup.dtype) if runtime == "onnx" else setup.dtype
        self._steps = self.llm.engine.generate

    def generate(
        self, prompts: list[list[int]], new_tokens: Sequence[int], temperature: float, tick: Tick
    ) -> list[list[int]]:
        self.llm.engine.generate = partial(self._watched_steps, tick)  # type: ignore[method-assign]
        completions = self.llm.generate(
            prompts, max_new_tokens=list(new_tokens), temperature=temperature, seed=self.setup.seed, ignore_eos=True
        )
        return [completion.token_ids for completion in completions]

    def _watched_steps(self, tick: Tick, sequences: list[Request]) -> Generator[list[Request], None, None]:
        """`LLM.generate` says nothing until it ends, so the steps are seen on their way to it."""
        places = {sequence: place for place, sequence in enumerate(sequences)}
        with closing(self._steps(sequences)) as steps:
            for news in steps:
                tick([places[sequence] for sequence in news])
                yield news

    def details(self) -> Row:
        row = {"weights": self.llm.weights or self.setup.weight_format, "version": f"fuselane {fuselane.__version__}"}
        if not isinstance(runner := self.llm.engine.runner, TorchRunner):
            return row | {
                "backend": "onnxruntime",
                "version": f"onnxruntime {version('onnxruntime', 'onnxruntime-gpu')}",
            }
        (k, v), table = runner.cache.layers[0], torch.zeros(1, 1, dtype=torch.int32, device=runner.device)
        q = k.new_empty(1, runner.model.config.heads, k.shape[3])
        return row | {"backend": explain(q, k, v, page_table=table, kv_lens=table[0]).backend}

    def footprint(self) -> Footprint:
        llm = self.llm
        if llm.runtime == "onnx":
            return read_graph(llm.engine.runner.export.path / GRAPH).footprint  # type: ignore[attr-defined]
        # On a CPU, a page takes memory only once it is written.
        tokens = llm.cache_tokens if llm.device.type == "cuda" else 0
        cache = tokens * KVCache.bytes_per_token(llm.model.config, llm.dtype)
        return Footprint(llm.weight_bytes, llm.weight_bytes - self.setup.embedding_bytes(), cache)

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        if self.llm.runtime == "onnx":  # an export is checked against the torch runtime when it is written
            return self.llm.logits([token_ids])[0][-last:]
        return reference.logits(self.llm.model, token_ids, last)

    def sampler(self, logits: Tensor, temperature: float) -> Callable[[], object]:
        if self.llm.runtime == "onnx" and logits.is_cpu and not temperature:
            return partial(logits.numpy().argmax, 1)
        rows = torch.arange(len(logits), device=logits.device)
        controls = {"temperature": torch.full_like(rows, temperature, dtype=torch.float32), "counters": rows}
        return partial(sampling.sample, logits, rows.int(), **controls if temperature else {})
