"""An engine turns a case's inputs into a call. This has the form of one, and fuselane's own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselane.bench.attention.cases import FP8_PARTS, FP8_SCALE, Case, Inputs
from fuselane.ops.attention import attention, attention_paged, attention_varlen, explain

Triple = tuple[Tensor, ...]  # q, k and v


class Backward(NamedTuple):
    out: Tensor
    d_out: Tensor
    call: Callable[[], Sequence[Tensor]]  # gives the gradients of q, k and v, as often as it is called


class Prepared(NamedTuple):
    """A function of q, k and v, and those three as it wants them, so that no change of layout is timed."""

    function: Callable[..., Tensor]
    qkv: Triple
    backend: str | None = None
    heads_first: bool = False  # its tensors are [batch, heads, length, dim], not [..., heads, dim]

    @property
    def forward(self) -> Callable[[], Tensor]:
        return partial(self.function, *self.qkv)

    def backward(self, generator: torch.Generator) -> Backward:
        """This runs the forward pass."""
        out = self.forward()
        d_out = torch.empty_like(out).normal_(generator=generator)
        return Backward(out, d_out, partial(torch.autograd.grad, out, self.qkv, d_out, retain_graph=True))

    def pack(self, x: Tensor) -> Tensor:
        """An output or a gradient, as [tokens, heads, dim]."""
        return (x.transpose(1, 2) if self.heads_first else x).flatten(0, -3)


@dataclass(frozen=True, slots=True)
class Engine:
    """It must be fit to pickle, to run in a new process after a GPU fault."""

    name: str
    prepare: Callable[[Case, Inputs], Prepared]
    lacks: tuple[str, ...] = ()  # it skips a case with any of these traits
    only: tuple[str, ...] = ()  # and, if there are some, a case with none of these
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # held around a case, so it is not timed

    def takes(self, case: Case) -> bool:
        return case.traits.isdisjoint(self.lacks) and not (self.only and case.traits.isdisjoint(self.only))


def ours(backend: str | None) -> Engine:
    return Engine(f"fuselane {backend}" if backend else "fuselane", partial(_fuselane, backend))


def _fuselane(backend: str | None, case: Case, inputs: Inputs) -> Prepared:
    window = None if case.window is None else (case.window - 1, 0)
    given = {"window": window, "bias": inputs.bias, "dropout": case.dropout or None, "backend": backend}
    options: dict[str, Any] = {"causal": case.causal} | {name: x for name, x in given.items() if x is not None}
    function: Callable[..., Tensor]
    if case.layout == "dense":
        function, qkv = attention, batched(case, inputs)
    elif case.layout == "ragged":
        function, qkv = attention_varlen, inputs[:3]
        options["cu_seqlens_q"] = offsets(case.lengths, inputs.q.device)
    else:
        function, (qkv, options["page_table"]) = attention_paged, _paged(case, inputs)
        options["kv_lens"] = offsets(case.lengths, inputs.q.device).diff()
    qkv = case.narrowed(qkv)
    options |= {f"{name}_scale": torch.full((1,), FP8_SCALE, device=qkv[0].device) for name in FP8_PARTS[case.fp8]}
    options |= {"out_dtype": case.dtype} if case.fp8 == "all" else {}
    plan = explain(*qkv, **options)
    return Prepared(partial(function, **options), qkv, plan.backward if case.measure == "backward" else plan.backend)


def batched(case: Case, inputs: Inputs) -> Triple:
    """[batch, length, heads, dim], for equal lengths."""
    return tuple(x.unflatten(0, (len(case.lengths), -1)) for x in inputs[:3])


def offsets(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)


def _paged(case: Case, inputs: Inputs) -> tuple[Triple, Tensor]:
    """Keys and values over shuffled pages, and the page table."""
    size, lengths = case.page_size, torch.tensor(case.lengths)
    present = torch.arange(max(case.lengths) + -max(case.lengths) % size) < lengths[:, None]
    used = present[:, ::size]
    order = torch.randperm(int(used.sum()), generator=torch.Generator().manual_seed(0))
    table = torch.zeros(used.shape, dtype=torch.int64).masked_scatter_(used, order)
    slots = (table[..., None] * size + torch.arange(size)).flatten(1)[present].to(inputs.k.device)
    k, v = (x.new_zeros(len(order) * size, *x.shape[1:]).index_copy_(0, slots, x) for x in (inputs.k, inputs.v))
    return (inputs.q, k.unflatten(0, (-1, size)), v.unflatten(0, (-1, size))), table.int().to(k.device)
