"""fuselane and its peers, each as a way to turn a case's inputs into a call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fuselane.bench.attention.cases import Case, Inputs
from fuselane.ops.attention import attention, attention_paged, attention_varlen, explain


class Prepared(NamedTuple):
    call: Callable[[], Tensor]  # gives [..., heads, dim], with the tokens in order
    backend: str | None = None


@dataclass(frozen=True, slots=True)
class Engine:
    name: str
    prepare: Callable[[Case, Inputs], Prepared]
    takes: Callable[[Case], bool] = lambda case: True
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # held around the calls, so it is not timed


def ours(backend: str | None) -> Engine:
    return Engine(f"fuselane {backend}" if backend else "fuselane", partial(_fuselane, backend))


def peers(device: torch.device) -> dict[str, Engine]:
    """Those that this machine has. None has pages: they decode from a contiguous cache."""
    if device.type == "cpu":
        return {"sdpa": Engine("sdpa", _sdpa, lambda case: case.window is None)}
    found = [Engine("fa2", _fa2)]
    if not torch.version.hip:
        only_cudnn = partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)
        found.append(Engine("cudnn", _sdpa, lambda case: case.uniform and case.window is None, only_cudnn))
    if find_spec("flash_attn_interface"):
        found.append(Engine("fa3", partial(_fa3, "flash_attn_interface")))
    elif find_spec("fa3_fwd_interface"):  # a build without windows
        found.append(Engine("fa3", partial(_fa3, "fa3_fwd_interface"), lambda case: case.window is None))
    return {engine.name: engine for engine in found}


def _fuselane(backend: str | None, case: Case, inputs: Inputs) -> Prepared:
    window = None if case.window is None else (case.window - 1, 0)
    options: dict[str, Any] = {"causal": case.causal, "window": window, "backend": backend}
    function: Callable[..., Tensor] = attention
    if case.layout == "dense":
        inputs = _batched(case, inputs)
    elif case.layout == "ragged":
        function, options["cu_seqlens_q"] = attention_varlen, _offsets(case.lengths, inputs.q.device)
    else:
        function, (inputs, options["page_table"]) = attention_paged, _paged(case, inputs)
        options["kv_lens"] = _offsets(case.lengths, inputs.q.device).diff()
    return Prepared(partial(function, *inputs, **options), explain(*inputs, **options).backend)


def _sdpa(case: Case, inputs: Inputs) -> Prepared:
    """Unequal lengths run one sequence at a time."""
    causal = case.causal and case.layout != "decode"  # torch would show a lone query only the first key
    run = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=case.heads > case.kv_heads)
    if case.uniform:
        q, k, v = (x.transpose(1, 2) for x in _batched(case, inputs))
        return Prepared(lambda: run(q, k, v).transpose(1, 2))
    lengths = case.query_lengths, case.lengths, case.lengths
    qs, ks, vs = (x[None].transpose(1, 2).split(n, 2) for x, n in zip(inputs, lengths, strict=True))
    return Prepared(lambda: torch.cat(list(map(run, qs, ks, vs)), 2).transpose(1, 2))


def _fa2(case: Case, inputs: Inputs) -> Prepared:
    """torch's copy of FlashAttention-2, by the operator beneath SDPA, which also takes offsets and windows."""
    tensors = (*_batched(case, inputs), None, None) if case.uniform else (*inputs, *_both_offsets(case, inputs))
    window = {} if case.window is None else {"window_size_left": case.window - 1, "window_size_right": 0}
    arguments = *tensors, max(case.query_lengths), max(case.lengths), 0.0, case.causal, False
    return Prepared(lambda: torch.ops.aten._flash_attention_forward.default(*arguments, **window)[0])


def _fa3(module: str, case: Case, inputs: Inputs) -> Prepared:
    fa3 = import_module(module)
    options = {
        "causal": case.causal,
        "window_size": (-1, -1) if case.window is None else (case.window - 1, 0),
        "num_splits": 0 if case.layout == "decode" else 1,  # 0 lets it choose
    }
    if case.uniform:
        return Prepared(partial(fa3.flash_attn_func, *_batched(case, inputs), **options), module)
    lengths = *_both_offsets(case, inputs), max(case.query_lengths), max(case.lengths)
    return Prepared(partial(fa3.flash_attn_varlen_func, *inputs, *lengths, **options), module)


def _batched(case: Case, inputs: Inputs) -> Inputs:
    return Inputs(*(x.unflatten(0, (len(case.lengths), -1)) for x in inputs))


def _offsets(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)


def _both_offsets(case: Case, inputs: Inputs) -> tuple[Tensor, Tensor]:
    return _offsets(case.query_lengths, inputs.q.device), _offsets(case.lengths, inputs.q.device)


def _paged(case: Case, inputs: Inputs) -> tuple[Inputs, Tensor]:
    """Keys and values over shuffled pages, and the page table."""
    size, lengths = case.page_size, torch.tensor(case.lengths)
    present = torch.arange(max(case.lengths) + -max(case.lengths) % size) < lengths[:, None]
    used = present[:, ::size]
    order = torch.randperm(int(used.sum()), generator=torch.Generator().manual_seed(0))
    table = torch.zeros(used.shape, dtype=torch.int64).masked_scatter_(used, order)
    slots = (table[..., None] * size + torch.arange(size)).flatten(1)[present].to(inputs.k.device)
    k, v = (x.new_zeros(len(order) * size, *x.shape[1:]).index_copy_(0, slots, x) for x in inputs[1:])
    return Inputs(inputs.q, k.unflatten(0, (-1, size)), v.unflatten(0, (-1, size))), table.int().to(k.device)
