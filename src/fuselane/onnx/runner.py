"""Running the engine's steps on ONNX Runtime."""

from collections.abc import Callable, Iterator

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from fuselane.engine import sampling
from fuselane.engine.limits import Limits
from fuselane.engine.scheduler import Step
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.onnx.cache import RowCache, Shelf
from fuselane.onnx.folder import GRAPH, Export, cache_names
from fuselane.onnx.options import CUDA

_NUMPY = {torch.float32: np.float32, torch.float16: np.float16}
_MOST_BINDINGS = 4


class OnnxRunner:
    """The cache and the logits are torch tensors, which the session reads and writes where they lie."""

    asynchronous = False

    def __init__(self, export: Export, limits: Limits, device: torch.device):
        self.export, self.device, self.vocab_size = export, device, export.config.vocab_size
        self.session = _open_session(export, device)
        self.cache = RowCache(export.config, limits, export.dtype, device)

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], list[int]]:
        logits, controls = self._run(step, step.cu_seqlens[1:] - 1), sampling.controls(step)
        if logits.is_cpu and not controls:  # torch would wake its threads, which then spin against the session's
            return logits.numpy().argmax(1).tolist
        tokens = torch.empty(len(logits), dtype=torch.int32, device=self.device)
        sampling.sample(logits, tokens, **{name: torch.from_numpy(x).to(self.device) for name, x in controls.items()})
        return tokens.tolist

    @torch.inference_mode()
    def logits(self, step: Step, wanted: np.ndarray) -> Iterator[Tensor]:
        logits = self._run(step, wanted)
        if len(wanted):
            yield logits

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _run(self, step: Step, wanted: np.ndarray) -> Tensor:
        """The logits of the `wanted` tokens."""
        starts, new = step.cu_seqlens[:-1], np.diff(step.cu_seqlens).astype(np.int64)
        past = step.kv_lens - new
        self.cache.arrange(dict(zip(step.sequences, map(range, past.tolist(), step.kv_lens.tolist()), strict=True)))
        row_of = {sequence: row for row, sequence in enumerate(step.sequences)}
        places = np.full(len(step.token_ids), -1)  # of each token among the wanted
        places[wanted] = np.arange(len(wanted))

        logits = torch.empty(len(wanted), self.vocab_size, dtype=self.export.dtype, device=self.device)
        for shelf in self.cache.shelves:
            members = np.array([row_of[sequence] for sequence in shelf.sequences])
            for rows in passes(past[members].tolist(), new[members].tolist()):
                chosen = members[rows.start : rows.stop]
                counts = new[chosen]
                tokens = np.arange(counts.sum()) + (starts[chosen] - counts.cumsum() + counts).repeat(counts)
                asked = np.flatnonzero(places[tokens] >= 0)
                inputs = {"token_ids": step.token_ids[tokens], "new_lengths": counts, "past_lengths": past[chosen]}
                self._pass(shelf, rows, inputs, asked, logits, places[tokens[asked]])
        return logits

    def _pass(
        self, shelf: Shelf, rows: range, inputs: dict[str, np.ndarray], asked: np.ndarray, out: Tensor, at: np.ndarray
    ) -> None:
        """Run some rows of a shelf, and write the logits of their tokens `asked` to `out[at]`."""
        binding = self._binding(shelf, rows)
        wanted = asked if len(asked) else np.zeros(1)  # the kernels take no empty batch
        arrays = {name: array.astype(np.int64) for name, array in (inputs | {"wanted": wanted}).items()}
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        in_place = len(at) > 0 and (np.diff(at) == 1).all()
        logits = out[at[0] : at[-1] + 1] if in_place else out.new_empty(len(wanted), self.vocab_size)
        _bind(binding.bind_output, "logits", logits)
        if self.device.type == "cuda":  # the session has a stream of its own, and waits for it before returning
            self.wait()
            binding.synchronize_inputs()
        self.session.run_with_iobinding(binding)
        if not in_place:
            out[at] = logits[: len(at)]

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


def passes(past: list[int], new: list[int]) -> Iterator[range]:
    """Split rows into runs that the operator takes: one token each, or first prompts, or a lone row.

    First prompts are padded to their longest, so they are split too before padding outgrows them.
    """
    first, tokens, width, fresh = 0, 0, 0, True
    for row, (cached, count) in enumerate(zip(past, new, strict=True)):
        tokens, width, fresh = tokens + count, max(width, count), fresh and not cached
        if row > first and width > 1 and not (fresh and (row - first + 1) * width <= 2 * tokens):
            yield range(first, row)
            first, tokens, width, fresh = row, count, count, not cached
    yield range(first, len(new))


def _open_session(export: Export, device: torch.device) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors
    options.enable_mem_pattern = False  # it would keep a plan for every number of tokens
    providers = [(CUDA, {"device_id": device.index})] * (device.type == "cuda")
    try:
        session = ort.InferenceSession(
            export.path / GRAPH, options, providers or ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # its errors share no narrower base
        raise CheckpointError(f"onnxruntime cannot load {export.path / GRAPH}: {error}") from error
    if providers and CUDA not in session.get_providers():
        raise UnsupportedError("onnxruntime's CUDA provider did not start; check its CUDA version, or use device='cpu'")
    return session


def _bind(bind: Callable[..., None], name: str, tensor: Tensor) -> None:
    bind(name, tensor.device.type, tensor.device.index or 0, _NUMPY[tensor.dtype], tensor.shape, tensor.data_ptr())
