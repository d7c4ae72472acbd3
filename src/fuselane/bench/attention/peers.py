"""Other implementations of attention. None has pages: they decode from a contiguous cache."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial, reduce
from importlib import import_module
from importlib.util import find_spec
from operator import and_
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from fuselane.bench import memory
from fuselane.bench.attention.cases import Case, Inputs
from fuselane.bench.attention.engines import Engine, Prepared, Triple, batched, offsets


def present(device: torch.device) -> dict[str, Engine]:
    """Those that this machine has."""
    flex_lacks = ("dropout", "uneven decode") + ("backward",) * (device.type == "cpu")
    flex = Engine("flex", _flex, flex_lacks, setting=_compiling_afresh)
    return {each.name: each for each in [*_fused(device), Engine("sdpa", _sdpa), flex, Engine("unfused", _unfused)]}


def usual(device: torch.device) -> list[Engine]:
    """Those that run unasked. Flex attention compiles for each case, and unfused PyTorch takes quadratic memory."""
    fused = _fused(device)
    # SDPA would only call one of the fused peers, except in these cases.
    return [*fused, replace(present(device)["sdpa"], only=("bias", "host", "float32") if fused else ())]


def _fused(device: torch.device) -> list[Engine]:
    """ROCm's torch has no cuDNN, and its FA2 is AMD's port, which runs on only some cards."""
    if device.type == "cpu":
        return []
    x = torch.empty(1, 8, 128, 64, dtype=torch.float16, device=device)
    plain, found = SDPAParams(x, x, x, None, 0.0, False, False), []
    if can_use_flash_attention(plain):
        found.append(Engine("fa2", _fa2, ("float32", "bias")))
    if not torch.version.hip and can_use_cudnn_attention(plain):
        found.append(Engine("cudnn", _sdpa, ("float32", "uneven", "window"), setting=_only_cudnn))
    lacks = "float32", "bias", "dropout"
    if find_spec("flash_attn_interface"):
        found.append(Engine("fa3", partial(_fa3, "flash_attn_interface"), lacks))
    elif find_spec("fa3_fwd_interface"):  # a smaller build
        found.append(Engine("fa3", partial(_fa3, "fa3_fwd_interface"), (*lacks, "float16", "window", "backward")))
    return found


def _fa2(case: Case, inputs: Inputs) -> Prepared:
    """torch's copy of FlashAttention-2, by the operator beneath SDPA, which also takes offsets and windows."""
    qkv, bounds = (batched(case, inputs), (None, None)) if case.uniform else (inputs[:3], _both_offsets(case, inputs))
    window = {} if case.window is None else {"window_size_left": case.window - 1, "window_size_right": 0}
    arguments = *bounds, max(case.query_lengths), max(case.lengths), case.dropout, case.causal, False
    operator = torch.ops.aten._flash_attention_forward.default
    return Prepared(lambda q, k, v: operator(q, k, v, *arguments, **window)[0], qkv)


def _fa3(module: str, case: Case, inputs: Inputs) -> Prepared:
    fa3 = import_module(module)
    options = {
        "causal": case.causal,
        "window_size": (-1, -1) if case.window is None else (case.window - 1, 0),
        "num_splits": 0 if case.layout == "decode" else 1,  # 0 lets it choose
    }
    if case.uniform:
        return Prepared(partial(fa3.flash_attn_func, **options), batched(case, inputs), module)
    lengths = *_both_offsets(case, inputs), max(case.query_lengths), max(case.lengths)
    return Prepared(lambda q, k, v: fa3.flash_attn_varlen_func(q, k, v, *lengths, **options), inputs[:3], module)


def _only_cudnn() -> AbstractContextManager[Any]:
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)


def _sdpa(case: Case, inputs: Inputs) -> Prepared:
    def for_length(keys: int) -> Callable[..., Tensor]:
        options: dict[str, Any] = {"dropout_p": case.dropout, "enable_gqa": case.heads > case.kv_heads}
        if case.bias or case.window:
            return partial(F.scaled_dot_product_attention, attn_mask=_mask(case, inputs, keys), **options)
        causal = case.causal and case.layout != "decode"  # torch would show a lone query only the first key
        return partial(F.scaled_dot_product_attention, is_causal=causal, **options)

    return _by_length(case, inputs, for_length)


def _unfused(case: Case, inputs: Inputs) -> Prepared:
    """Two products and a softmax in the inputs' dtype, as a model written in plain PyTorch has them."""

    def attend(mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if case.heads > case.kv_heads:
            k, v = (x.repeat_interleave(case.heads // case.kv_heads, 1) for x in (k, v))
        scores = (q * case.dim**-0.5) @ k.mT
        return F.dropout((scores if mask is None else scores.add_(mask)).softmax(-1), case.dropout) @ v

    scores = case.heads * sum(queries * keys for queries, keys in zip(case.query_lengths, case.lengths, strict=True))
    held = (3 if case.measure == "backward" else 2) + 2 * bool(case.dropout)  # tensors of that size at once
    memory.require(held * scores * case.dtype.itemsize, inputs.q.device)
    return _by_length(case, inputs, lambda keys: partial(attend, _mask(case, inputs, keys)))


def _by_length(case: Case, inputs: Inputs, for_length: Callable[[int], Callable[..., Tensor]]) -> Prepared:
    """For a peer that knows only batches of equal lengths. Unequal ones run one sequence at a time."""
    functions = {keys: for_length(keys) for keys in set(case.lengths)}

    def one_by_one(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        splits = q.split(case.query_lengths, 2), k.split(case.lengths, 2), v.split(case.lengths, 2)
        return torch.cat([functions[n](*qkv) for n, *qkv in zip(case.lengths, *splits, strict=True)], 2)

    function = functions[case.lengths[0]] if case.uniform else one_by_one
    return Prepared(function, _heads_first(case, inputs), heads_first=True)


def _mask(case: Case, inputs: Inputs, keys: int) -> Tensor | None:
    """What to add to the scores of a sequence with so many keys."""
    queries = 1 if case.layout == "decode" else keys
    if not case.causal or (queries == 1 and not case.window):
        return inputs.bias
    memory.require(queries * keys * (2 + case.dtype.itemsize), inputs.q.device)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=inputs.q.device).tril_(keys - queries)
    if case.window:
        visible.triu_(keys - queries - case.window + 1)
    return torch.where(visible, inputs.q.new_zeros(()) if inputs.bias is None else inputs.bias, -torch.inf)


@contextmanager
def _compiling_afresh() -> Iterator[None]:
    """torch.compile gives up on a function after a few shapes, and by default lets a backward pass run only once."""
    torch.compiler.reset()
    with import_module("torch._functorch.config").patch(donated_buffer=False):
        yield


def _flex(case: Case, inputs: Inputs) -> Prepared:
    """Unequal lengths are packed into one sequence, and the block mask keeps them apart."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    qkv = _heads_first(case, inputs)
    bias, window, causal, uneven = inputs.bias, case.window, case.causal, not case.uniform
    queries, keys, device = qkv[0].shape[2], qkv[1].shape[2], inputs.q.device
    owners = torch.repeat_interleave(torch.tensor(case.lengths)).to(device, torch.int32)  # each token's sequence

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        own = query + (keys - queries)
        terms = [owners[query] == owners[key]] if uneven else []
        terms += [key <= own] if causal else []
        terms += [key > own - window] if window else []
        return reduce(and_, terms)

    options: dict[str, Any] = {"enable_gqa": case.heads > case.kv_heads}
    if uneven or window or (causal and queries > 1):
        memory.require(10 * queries * keys, device)  # the whole mask is built first, and summed as int64
        options["block_mask"] = create_block_mask(visible, None, None, queries, keys, device)
    if bias is not None:
        options["score_mod"] = lambda score, batch, head, query, key: score + bias[0, head, query, key]
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return Prepared(partial(compiled, **options), qkv, heads_first=True)


def _heads_first(case: Case, inputs: Inputs) -> Triple:
    """[batch, heads, length, dim], with a batch of one if the lengths are unequal."""
    return tuple(x.transpose(1, 2) for x in (batched(case, inputs) if case.uniform else [x[None] for x in inputs[:3]]))


def _both_offsets(case: Case, inputs: Inputs) -> tuple[Tensor, Tensor]:
    return offsets(case.query_lengths, inputs.q.device), offsets(case.lengths, inputs.q.device)
