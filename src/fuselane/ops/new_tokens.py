"""Rotary embeddings, and appending to a KV cache: one launch each on a GPU, and PyTorch's operators elsewhere."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from fuselane.kernels.problems import NewTokens
from fuselane.ops import backends, replays, torch_new_tokens
from fuselane.ops.operators import is_plain
from fuselane.ops.options import FLOATS

_APPEND_FIELDS = NewTokens._fields.index("cu_seqlens")


@cache
def has_kernels(device: torch.device) -> bool:
    return not backends.refusals("portable", device)


def rotate(tokens: Any) -> Tensor:
    """q, turned. It is differentiable. Whatever traces or transforms it sees PyTorch's operators, and can fuse them."""
    q, cos, sin = tokens[:3]
    watched = torch.is_grad_enabled()
    beyond_the_kernel = forward_ad._current_level >= 0 or (watched and (cos.requires_grad or sin.requires_grad))
    if beyond_the_kernel or not (is_plain((*tokens[:4], tokens.cu_seqlens)) and _suits_a_kernel(tokens)):
        result = torch_new_tokens.rotate(tokens)
    elif watched and q.requires_grad:
        result = _Rotate.apply(q, tokens)
    elif not tokens.inplace:
        return _launch("rotate", tokens)[0]
    elif 0 in q.stride():  # its elements may share memory, which `overwrite` refuses
        result = _launch("rotate", tokens._replace(inplace=False))[0]
    else:
        _launch("rotate", tokens)
        increment_version(q)
        return q
    return torch_new_tokens.overwrite(q, result) if tokens.inplace else result


class _Rotate(torch.autograd.Function):
    """The gradient turns the other way."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, tokens: NewTokens) -> Tensor:
        ctx.save_for_backward(tokens.cos, tokens.sin, tokens.starts, tokens.cu_seqlens)
        ctx.interleaved, ctx.conjugate = tokens.interleaved, tokens.conjugate
        return _launch("rotate", tokens._replace(inplace=False) if tokens.inplace else tokens)[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        cos, sin, starts, cu_seqlens = ctx.saved_tensors
        back = NewTokens(d_out, cos, sin, starts, ctx.interleaved, cu_seqlens=cu_seqlens, conjugate=not ctx.conjugate)
        return rotate(back), None


def append(tokens: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Store k and v, and return the queries, page table and lengths to attend with. It has no gradient."""
    if is_plain((*tokens[:4], *tokens[5:12])):
        q, table, lengths = _append(tokens)
    else:
        q, table, lengths = _APPEND(*tokens[:_APPEND_FIELDS])
    given = tokens.page_table is not None and tokens.rows is None and tokens.padding is None
    return tokens.q if tokens.cos is None else q, tokens.page_table if given else table, lengths


def _append(tokens: Any) -> tuple:
    if not _suits_a_kernel(tokens):
        return torch_new_tokens.append(tokens)
    for name in "starts", "page_table", "rows", "padding":
        if (x := getattr(tokens, name)) is not None and x.stride(-1) != 1:
            tokens = tokens._replace(**{name: x.contiguous()})
    if tokens.k is not None:
        increment_version((tokens.k_pages, tokens.v_pages))
    return _launch("append", tokens)


def _suits_a_kernel(tokens: Any) -> bool:
    q, cos, sin = tokens[:3]
    return (
        has_kernels(q.device) and q.dtype in FLOATS and (cos is None or (cos.dtype in FLOATS and sin.dtype in FLOATS))
    )


def _launch(name: str, tokens: NewTokens) -> tuple:
    key, tensors = replays.identify(name, tokens)
    if replay := replays.known.get(key):
        return replays.play(replay, tensors)
    function = getattr(backends.load("portable", "new_tokens"), name)
    return replays.record(key, function, tokens) if replays.serve(tokens.q) else function(tokens)


# The operator's arguments are the leading fields of `NewTokens`. A result that is None has no elements.


def _or_empty(results: tuple) -> tuple[Tensor, ...]:
    return tuple(results[-1].new_empty(0) if x is None else x for x in results)


torch.library.custom_op(
    "fuselane::append",
    lambda *arguments: _or_empty(_append(NewTokens(*arguments))),
    mutates_args=("k_pages", "v_pages"),
    schema="(Tensor q, Tensor? cos, Tensor? sin, Tensor starts, bool interleaved, Tensor? k, Tensor? v, "
    "Tensor(a!) k_pages, Tensor(b!) v_pages, Tensor? page_table, Tensor? rows, Tensor? padding, "
    "SymInt page_step, SymInt row_step, bool advancing) -> (Tensor, Tensor, Tensor)",
).register_fake(lambda *arguments: _or_empty(NewTokens(*arguments).new_results()))
_APPEND = torch.ops.fuselane.append.default
