"""ONNX Runtime on a decoder that something else exported: one batch, padded on the right, with the cache on the device.

The graph takes input_ids, attention_mask, perhaps position_ids, and past_key_values.N.key and .value. It gives logits,
and present.N.key and .value.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from fuselane.bench.e2e.engines.base import Engine, Footprint, Setup, Tick, choose, from_steps
from fuselane.bench.e2e.engines.graphs import read_graph
from fuselane.bench.rows import Row, name_of, version
from fuselane.errors import ArgumentError
from fuselane.onnx.options import open_session

_TYPES = {"float": torch.float32, "float16": torch.float16, "int64": torch.int64, "int32": torch.int32}
_PAST = "past_key_values."


class OnnxRuntime(Engine):
    def __init__(self, setup: Setup):
        assert setup.graph is not None
        self.setup, self.session = setup, open_session(Path(setup.graph), setup.device, ort.SessionOptions())
        self._graph = read_graph(Path(setup.graph))
        ends = [*self.session.get_inputs(), *self.session.get_outputs()]
        self._types = {end.name: _TYPES.get(end.type.removeprefix("tensor(").removesuffix(")")) for end in ends}
        self._caches = {name: name.replace(_PAST, "present.") for name in self._types if name.startswith(_PAST)}
        self._refuse_a_misfit()
        self.precision = torch.int8 if self._graph.weights else setup.dtype

    def _refuse_a_misfit(self) -> None:
        setup, graph, name = self.setup, self._graph, f"the graph {self.setup.graph!r}"
        if missing := {"input_ids", "attention_mask", f"{_PAST}0.key", "logits", "present.0.key"} - set(self._types):
            raise ArgumentError(f"{name} has no {', '.join(sorted(missing))}; give a decoder with a cache")
        if (dtype := self._types["present.0.key"]) != setup.dtype:
            raise ArgumentError(f"{name} has a cache in {dtype}, not {setup.dtype}; give the --dtype that it has")
        if setup.weights not in (None, graph.weights):
            raise ArgumentError(f"{name} has {graph.weights or 'float'} weights; give a file in {setup.weights}")
        if setup.share_buffers and graph.attention != "GroupQueryAttention":
            raise ArgumentError(f"--use_buffer_share needs GroupQueryAttention, which {name} lacks; leave it out")

    def generate(
        self, prompts: list[list[int]], new_tokens: Sequence[int], temperature: float, tick: Tick
    ) -> list[list[int]]:
        width, device, steps = max(map(len, prompts)), self.setup.device, []
        ids = torch.tensor([prompt + [-1] * (width - len(prompt)) for prompt in prompts], device=device)
        mask, cache = (ids >= 0).long(), self._new_cache(len(prompts), width + max(new_tokens))
        ids, positions = ids.clamp(min=0), mask.cumsum(1) - 1
        for step in range(max(new_tokens)):
            logits = self._pass(ids, mask, positions, cache)
            last = logits[:, 0] if step else logits[range(len(prompts)), positions[:, -1]]
            ids, positions = choose(last.float(), temperature)[:, None], positions[:, -1:] + 1
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            steps.append(ids[:, 0].tolist())
            tick(range(len(prompts)))
        return from_steps(steps, new_tokens)

    def details(self) -> Row:
        backend = self._graph.attention + ", shared" * self.setup.share_buffers
        runtime = f"onnxruntime {version('onnxruntime', 'onnxruntime-gpu')}"
        return {"weights": self._graph.weights or name_of(self.setup.dtype), "backend": backend, "version": runtime}

    def footprint(self) -> Footprint:
        return self._graph.footprint

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        ids = torch.tensor([token_ids], device=self.setup.device)
        mask = torch.ones_like(ids)
        return self._pass(ids, mask, mask.cumsum(1) - 1, self._new_cache(1, len(token_ids)))[0, -last:].float()

    def _new_cache(self, batch: int, room: int) -> dict[str, Tensor]:
        setup, config = self.setup, self.setup.checkpoint.config
        shape = batch, config.kv_heads, room if setup.share_buffers else 0, config.head_dim
        return {name: torch.zeros(shape, dtype=setup.dtype, device=setup.device) for name in self._caches}

    def _pass(self, ids: Tensor, mask: Tensor, positions: Tensor, cache: dict[str, Tensor]) -> Tensor:
        """The logits of every token. `cache` gains their keys and values."""
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        inputs = {
            name: x.to(self._types[name]).contiguous() for name, x in given.items() if name in self._types
        } | cache
        if not self.setup.share_buffers:
            cache |= {name: x.new_empty(*x.shape[:2], mask.shape[1], x.shape[3]) for name, x in cache.items()}
        logits = ids.new_empty(*ids.shape, self.setup.checkpoint.config.vocab_size, dtype=self._types["logits"])
        outputs = {"logits": logits} | {self._caches[name]: x for name, x in cache.items()}
        binding = self.session.io_binding()
        for bind, tensors in (binding.bind_input, inputs), (binding.bind_output, outputs):
            for name, x in tensors.items():
                bind(name, x.device.type, x.device.index or 0, np.dtype(name_of(x.dtype)), x.shape, x.data_ptr())
        if logits.is_cuda:  # the session has a stream of its own, and waits for it before returning
            torch.cuda.synchronize()
        self.session.run_with_iobinding(binding)
        return logits
