"""onnxruntime-genai, on the graph that its own builder writes."""

import json
import subprocess
import sys
from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fuselane.bench.rows import Row
from fuselane.errors import UnsupportedError

if TYPE_CHECKING:
    from fuselane.bench.e2e.engines import Setup

_PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class GenAI:
    """One batch, padded on the right, which runs until its longest request ends. It quantizes if fuselane does."""

    def __init__(self, setup: "Setup"):
        import onnxruntime_genai as genai

        if (folder := setup.checkpoint.folder) is None:
            raise UnsupportedError("onnxruntime-genai builds its graph from stored weights; give a model, not --random")
        folder.weight_files()
        self._home = TemporaryDirectory()  # the weights stay mapped from it
        home, precision = self._home.name, setup.weights or _PRECISIONS[setup.dtype]
        flags = ["-i", str(folder.path.resolve()), "-o", home, "-c", home, "-p", precision, "-e", setup.device.type]
        built = subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *flags], capture_output=True)
        if built.returncode:
            raise UnsupportedError(f"its builder failed: {built.stderr.decode(errors='replace').strip()[-300:]}")

        config = genai.Config(home)
        session = {"intra_op_num_threads": torch.get_num_threads()}
        config.overlay(json.dumps({"model": {"pad_token_id": 0, "decoder": {"session_options": session}}}))
        self.genai, self.model = genai, genai.Model(config)
        self.precision = torch.int8 if setup.weights else setup.dtype
        self.details: Row = {"weights": setup.weights, "backend": f"onnxruntime-genai {genai.__version__}"}

    def generate(self, prompts: list[list[int]], new_tokens: Sequence[int]) -> list[list[int]]:
        generator, steps = self._start(prompts, max(new_tokens)), []
        for _ in range(max(new_tokens)):
            generator.generate_next_token()
            steps.append(generator.get_next_tokens().tolist())
        return [list(row[:count]) for row, count in zip(zip(*steps, strict=True), new_tokens, strict=True)]

    def reference_logits(self, token_ids: list[int], last: int) -> Tensor:
        return torch.tensor(self._start([token_ids], 1).get_output("logits")[0, -last:]).float()

    def _start(self, prompts: list[list[int]], new_tokens: int) -> Any:
        width, options = max(map(len, prompts)), self.genai.GeneratorParams(self.model)
        length = width + new_tokens  # as a least length, this keeps end tokens from being chosen
        options.set_search_options(batch_size=len(prompts), min_length=length, max_length=length, do_sample=False)
        generator = self.genai.Generator(self.model, options)
        generator.append_tokens(np.array([prompt + [0] * (width - len(prompt)) for prompt in prompts], np.int32))
        return generator
