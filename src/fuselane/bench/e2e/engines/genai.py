"""onnxruntime-genai, on its own builder's graph: one batch, padded on the right, run until its longest request ends."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuselane.bench import timing
from fuselane.bench.e2e.engines.base import Engine, Footprint, Setup, Tick, from_steps
from fuselane.bench.e2e.engines.graphs import read_graph
from fuselane.bench.rows import Row, name_of, version
from fuselane.errors import UnsupportedError

_PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class GenAI(Engine):
    def __init__(self, setup: Setup):
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime_genai as genai

        self.setup, self._genai, self._graph = setup, genai, Path(setup.scratch, "model.onnx")
        if not self._graph.with_name("genai_config.json").exists():  # an earlier process may have built it
            self.building_seconds = timing.once(partial(_build, setup))
        config = genai.Config(setup.scratch)
        if setup.device.type == "cuda":
            config.set_provider_option("cuda", "device_id", str(setup.device.index))
        session = {"intra_op_num_threads": torch.get_num_threads()}
        config.overlay(json.dumps({"model": {"pad_token_id": 0, "decoder": {"session_options": session}}}))
        self.model, self.precision = genai.Model(config), torch.int8 if setup.weights else setup.dtype

    def generate(
        self, prompts: list[list[int]], new_tokens: Sequence[int], temperature: float, tick: Tick
    ) -> list[list[int]]:
        generator, steps = self._start(prompts, max(new_tokens), temperature), []
        for _ in range(max(new_tokens)):
            generator.generate_next_token()
            steps.append(generator.get_next_tokens().tolist())
            tick(range(len(prompts)))
        return from_steps(steps, new_tokens)

    def details(self) -> Row:
        graph, runtime = read_graph(self._graph), version("onnxruntime", "onnxruntime-gpu")
        versions = f"onnxruntime-genai {self._genai.__version__}, onnxruntime {runtime}"
        return {"weights": graph.weights or name_of(self.setup.dtype), "backend": graph.attention, "version": versions}

    def footprint(self) -> Footprint:
        return read_graph(self._graph).footprint

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        return torch.tensor(self._start([token_ids], 1, 0.0).get_output("logits")[0, -last:]).float()

    def sampling_seconds(self, batch: int, temperature: float) -> float:
        """Its first token takes no pass of the model, as `append_tokens` has left the logits."""

        def first_token(generator: Any) -> None:
            generator.generate_next_token()
            generator.get_next_tokens()

        return median(timing.once(partial(first_token, self._start([[1]] * batch, 2, temperature))) for _ in range(3))

    def _start(self, prompts: list[list[int]], new_tokens: int, temperature: float) -> Any:
        width, options = max(map(len, prompts)), self._genai.GeneratorParams(self.model)
        length = width + new_tokens  # as a least length, this keeps end tokens from being chosen
        search: Row = {"do_sample": bool(temperature), "repetition_penalty": 1.0}
        if temperature:
            search |= {"temperature": temperature, "top_k": 0, "top_p": 1.0, "random_seed": self.setup.seed}
        options.set_search_options(batch_size=len(prompts), min_length=length, max_length=length, **search)
        generator = self._genai.Generator(self.model, options)
        generator.append_tokens(np.array([prompt + [0] * (width - len(prompt)) for prompt in prompts], np.int32))
        return generator


def _build(setup: Setup) -> None:
    if (folder := setup.checkpoint.folder) is None:
        raise UnsupportedError("onnxruntime-genai builds its graph from stored weights; give a model, not --random")
    if setup.weights and setup.dtype != (held := torch.float32 if setup.device.type == "cpu" else torch.float16):
        raise UnsupportedError(f"onnxruntime-genai runs INT4 in {name_of(held)} here; use --dtype {name_of(held)}")
    flags = ["-i", str(folder.path.resolve()), "-o", setup.scratch, "-c", setup.scratch, "-e", setup.device.type]
    flags += ["-p", setup.weights or _PRECISIONS[setup.dtype], "--extra_options", "hf_remote=false"]  # no remote code
    built = subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *flags], capture_output=True)
    if built.returncode:
        raise UnsupportedError(f"its builder failed: {built.stderr.decode(errors='replace').strip()[-300:]}")
