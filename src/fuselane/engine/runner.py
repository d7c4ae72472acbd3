"""Running a step: what the engine asks of a runtime, and PyTorch's answer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fuselane.engine import sampling
from fuselane.engine.exchange import Arrays, Exchange
from fuselane.engine.graphs import MOST_TOKENS, Graphs, Work, bucket, prompt_bucket
from fuselane.engine.limits import MOST_SEQUENCES, Limits
from fuselane.engine.scheduler import Step
from fuselane.model.batch import Batch, KVCache
from fuselane.model.llama import Llama
from fuselane.model.screen import Screen
from fuselane.ops.attention import explain
from fuselane.ops.forms import Measuring

Tensors = dict[str, Tensor]

_LOGITS_AT_ONCE = 1 << 25
_MOST_SCREENED = 32  # rows; with many more, arithmetic bounds the head, and a screen doubles that
_PADDING = {"slots": -1, "temperature": 1}  # every other array pads with 0


class Runner(Protocol):
    device: torch.device
    vocab_size: int
    asynchronous: bool  # whether `launch` returns early. Only then does a step hold tokens that the host has not seen.

    def launch(self, step: Step) -> Callable[[], list[int]]:
        """Start a step. The function returned waits for the next token of each row."""

    def logits(self, step: Step, wanted: np.ndarray) -> Iterator[Tensor]:
        """Run a step, and give the logits of the `wanted` tokens, a bounded number of rows at a time."""

    def wait(self) -> None:
        """Return once everything that was started has ended."""


class TorchRunner:
    def __init__(self, model: Llama, limits: Limits, screen: Screen | None = None):
        self.model, self.screen, self.device, self.vocab_size = model, screen, model.device, model.config.vocab_size
        self.asynchronous = self.device.type == "cuda"
        pages, width = limits.pages_for(limits.cache_tokens), limits.pages_for(limits.max_context)
        forms = [layer.form for layer in model.layers]
        self.cache = KVCache(model.config, pages, limits.page_size, model.dtype, self.device, forms)
        # Five arrays have an entry a token. Those with an entry a sequence take under 16 words, alignment included.
        self._exchange = Exchange(5 * limits.step_tokens + MOST_SEQUENCES * (16 + width), self.device)
        self._graph_table = torch.zeros(MOST_SEQUENCES, width, dtype=torch.int32, device=self.device)
        self._in_graph_table: np.ndarray | None = None
        measured = any(isinstance(form, Measuring) for form in forms)
        self.graphs = Graphs(self.device) if not measured and self._has_kernels() else None
        self._rehearses, self._ran_long_step = self.graphs is not None, False

    @torch.inference_mode()
    def launch(self, step: Step) -> Callable[[], list[int]]:
        by_token, by_row = _inputs(step), {"kv_lens": step.kv_lens} | sampling.controls(step)
        if not step.decoding:
            by_row["wanted"] = step.cu_seqlens[1:] - 1
        if self.graphs is not None and len(step.token_ids) <= MOST_TOKENS:
            self._replay(self.graphs, step, by_token, by_row)
        else:
            offsets = {} if step.decoding else {"cu_seqlens_q": step.cu_seqlens}
            tensors = self._send(by_token | by_row | offsets | {"page_table": step.page_table})
            if not self._ran_long_step:
                self._rehearse(tensors)
            self._ran_long_step = True
            self._choose(tensors)
        return self._exchange.fetch(step.answered)

    @torch.inference_mode()
    def logits(self, step: Step, wanted: np.ndarray) -> Iterator[Tensor]:
        self.wait()  # nothing is fetched, so nothing else tells when a mirror is free again
        extra = {"kv_lens": step.kv_lens, "page_table": step.page_table, "cu_seqlens_q": step.cu_seqlens}
        extra["wanted"] = wanted if len(wanted) else np.zeros(1, np.int32)  # the kernels take no empty batch
        hidden = self._hidden(**self._send(_inputs(step) | extra))
        rows = max(_LOGITS_AT_ONCE // self.vocab_size, 1)
        for start in range(0, len(wanted), rows):
            yield self._head(hidden[start : start + rows])

    def wait(self) -> None:
        self._exchange.wait()

    def _send(self, arrays: Arrays) -> Tensors:
        self._exchange.send(arrays)
        return self._exchange.tensors(arrays)

    def _replay(self, graphs: Graphs, step: Step, by_token: Arrays, by_row: Arrays) -> None:
        """A graph reads a table wide enough for any length. Only the part in use is written, and only on a change."""
        table, rows = step.page_table, bucket(len(step.sequences))
        tokens = rows if step.decoding else prompt_bucket(len(step.token_ids))
        arrays = {name: _padded(array, tokens, _PADDING.get(name, 0)) for name, array in by_token.items()}
        arrays |= {name: _padded(array, rows, _PADDING.get(name, 0)) for name, array in by_row.items()}
        if not step.decoding:
            arrays["cu_seqlens_q"] = _padded(step.cu_seqlens, rows + 1, len(step.token_ids))
        if self._in_graph_table is not None and np.array_equal(table, self._in_graph_table):
            self._exchange.send(arrays)
        else:
            self._in_graph_table = None
            self._graph_table[: len(table), : table.shape[1]] = self._send(arrays | {"table": table})["table"]
            self._in_graph_table = table

        def prepare() -> Work:
            tensors = self._exchange.tensors(arrays) | {"page_table": self._graph_table[:rows]}
            self._rehearse(tensors)
            return partial(self._choose, tensors)

        graphs.run((rows, tokens, *arrays), prepare)

    def _rehearse(self, tensors: Tensors) -> None:
        """Compile a step's kernels together. A sampler would write over tokens that the step has yet to read."""
        if self._rehearses:
            from fuselane.kernels.rehearsal import rehearse  # imports Triton

            rehearse(partial(self._run, tensors, lambda *_, **__: None), self.device)

    def _choose(self, tensors: Tensors) -> None:
        self._run(tensors, sampling.sample)

    def _run(self, tensors: Tensors, sample: Callable[..., object]) -> None:
        controls = {name: x for name, x in tensors.items() if name in sampling.CONTROLS}
        hidden = self._hidden(**{name: x for name, x in tensors.items() if name not in controls})
        chosen = self._exchange.buffer[: len(hidden)]
        if self.screen is not None and not controls and len(hidden) <= _MOST_SCREENED:
            self.screen.choose(hidden, chosen)
        else:
            sample(self._head(hidden), chosen, **controls)

    def _hidden(self, known: Tensor, sources: Tensor, **batch: Tensor) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.model(Batch(self._exchange.buffer.index_select(0, sources), **batch), self.cache)

    def _head(self, hidden: Tensor) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.model.head(hidden)

    def _has_kernels(self) -> bool:
        """The PyTorch path reads lengths on the host, which a graph cannot do."""
        k = torch.empty_like(self.cache.layers[0][0][:1], dtype=self.model.dtype)
        q, table = k.new_empty(1, self.model.config.heads, k.shape[3]), self._graph_table[:1]
        return explain(q, k, k, page_table=table, kv_lens=table[0, :1]).backend != "torch"


def _inputs(step: Step) -> Arrays:
    """`sources` finds each token in the exchange's buffer: among those just chosen, or in `known`, which is next."""
    ids = step.token_ids
    sources = np.where(ids < 0, ~ids, np.arange(MOST_SEQUENCES, MOST_SEQUENCES + len(ids), dtype=np.int32))
    return {"known": ids, "sources": sources, "positions": step.positions, "slots": step.slots}


def _padded(array: np.ndarray, rows: int, fill: int) -> np.ndarray:
    if len(array) == rows:
        return array
    padded = np.full(rows, fill, array.dtype)
    padded[: len(array)] = array
    return padded
