"""Running the engine's steps on ONNX Runtime."""

from collections.abc import Callable, Iterator

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from fuselane.engine import sampling
from fuselane.engine.limits import Limits
from fuselane.engine.scheduler import Step
from fuselane.engine.sequence import Sequence
from fuselane.onnx.cache import RowCache, Shelf
from fuselane.onnx.folder import GRAPH, Export, activation_type, cache_names
from fuselane.onnx.options import open_session
from fuselane.onnx.passes import cut, fewest_keys, passes

_NUMPY = {torch.float32: np.float32, torch.float16: np.float16}
_MOST_BINDINGS = 4
_MOST_PADDING = {"cpu": 64, "cuda": 2048}  # tokens whose attention costs about as much as another pass


class OnnxRunner:
    """The cache and the logits are torch tensors, which the session reads and writes where they lie."""

    asynchronous = False

    def __init__(self, export: Export, limits: Limits, device: torch.device):
        self.export, self.device, self.vocab_size = export, device, export.config.vocab_size
        options = ort.SessionOptions()
        options.log_severity_level = 3  # errors
        options.enable_mem_pattern = False  # it would keep a plan for every number of tokens
        self.session = open_session(export.path / GRAPH, device, options)
        self.cache = RowCache(export.config, limits, export.dtype, device)
        self._rounds_activations = activation_type(export.weights, export.dtype) == torch.int8
        self._reach = fewest_keys(export.config, limits)

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], list[int]]:
        controls = sampling.controls(step)
        prompt_lengths = [sequence.prompt_length for sequence in step.sequences]
        logits = self._run(step, step.cu_seqlens[1:] - 1, prompt_lengths, greedy=not controls)
        if logits.is_cpu and not controls:  # torch would wake its threads, which then spin against the session's
            return logits.numpy().argmax(1).tolist
        tokens = torch.empty(len(logits), dtype=torch.int32, device=self.device)
        sampling.sample(logits, tokens, **{name: torch.from_numpy(x).to(self.device) for name, x in controls.items()})
        return tokens.tolist

    @torch.inference_mode()
    def logits(self, step: Step, wanted: np.ndarray) -> Iterator[Tensor]:
        logits = self._run(step, wanted, prompt_lengths=step.kv_lens.tolist(), greedy=False)
        if len(wanted):
            yield logits

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _run(self, step: Step, wanted: np.ndarray, prompt_lengths: list[int], greedy: bool) -> Tensor:
        """The logits of the `wanted` tokens. If `greedy`, all but the largest of each row may be rough."""
        offsets, ends = step.cu_seqlens.tolist(), step.kv_lens.tolist()
        places = {token: place for place, token in enumerate(wanted.tolist())}
        asked: dict[tuple[Sequence, int], int] = {}  # from a position in a sequence to its row of the logits
        spans, pieces = {}, {}
        for row, sequence in enumerate(step.sequences):
            tokens = range(offsets[row], offsets[row + 1])
            span = spans[sequence] = range(ends[row] - len(tokens), ends[row])
            pieces[sequence] = cut(span, prompt_lengths[row], self._reach) if self._rounds_activations else [span]
            asked |= {(sequence, at): places[token] for at, token in zip(span, tokens, strict=True) if token in places}
        self.cache.arrange(spans, step.page_table)

        logits = torch.empty(len(places), self.vocab_size, dtype=self.export.dtype, device=self.device)
        for shelf in self.cache.shelves:
            for rows, parts in passes([pieces[s] for s in shelf.sequences], _MOST_PADDING[self.device.type]):
                taken = [(shelf.sequences[row], at) for row, part in zip(rows, parts, strict=True) for at in part]
                found = {index: asked[token] for index, token in enumerate(taken) if token in asked}
                inputs: dict[str, list] = {
                    "token_ids": [sequence.tokens[at % len(sequence.tokens)] for sequence, at in taken],  # see `cut`
                    "new_lengths": [len(part) for part in parts],
                    "past_lengths": [part.start for part in parts],
                    "wanted": list(found) or [0],  # the kernels take no empty batch
                    "greedy": [greedy],
                }
                self._pass(self._binding(shelf, rows), inputs, logits, list(found.values()))
        self.cache.keep(spans, step.page_table)
        return logits

    def _pass(self, binding: ort.IOBinding, inputs: dict[str, list], out: Tensor, places: list[int]) -> None:
        """Run the graph once, and write its logits to `out[places]`."""
        arrays = {name: np.array(values) for name, values in inputs.items()}  # alive until the run ends
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        whole = bool(places) and places == list(range(out.shape[0]))
        logits = out if whole else out.new_empty(len(inputs["wanted"]), self.vocab_size)
        _bind(binding.bind_output, "logits", logits)
        if self.device.type == "cuda":  # the session has a stream of its own, and waits for it before returning
            self.wait()
            binding.synchronize_inputs()
        self.session.run_with_iobinding(binding)
        if places and not whole:
            out[places] = logits

    def _binding(self, shelf: Shelf, rows: range) -> ort.IOBinding:
        """Past and present are the same memory, so the operator appends in place."""
        if rows not in shelf.bindings:
            if len(shelf.bindings) == _MOST_BINDINGS:
                shelf.bindings.clear()
            binding = self.session.io_binding()
            for index, layer in enumerate(shelf.layers):
                names = cache_names("past", index), cache_names("present", index)
                for tensor, past, present in zip(layer[:, rows.start : rows.stop], *names, strict=True):
                    _bind(binding.bind_input, past, tensor)
                    _bind(binding.bind_output, present, tensor)
            shelf.bindings[rows] = binding
        return shelf.bindings[rows]


def _bind(bind: Callable[..., None], name: str, tensor: Tensor) -> None:
    bind(name, tensor.device.type, tensor.device.index or 0, _NUMPY[tensor.dtype], tensor.shape, tensor.data_ptr())
