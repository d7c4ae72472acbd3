"""fuselane as an attention implementation of transformers."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils.import_utils import is_tracing

from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.integrations.transformers_masks import Mask, make_mask
from fuselane.integrations.transformers_plans import Plan, Sequences
from fuselane.ops.attention import attention, attention_varlen
from fuselane.ops.shortcuts import with_shortcuts

NAME = "fuselane"

# Sparse attention's choice of keys, and two that need the weights written out.
_REFUSED = frozenset({"indices", "block_indices", "head_mask", "output_attentions"})


def register_transformers() -> None:
    """Let transformers' models take `attn_implementation="fuselane"`."""
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    use_cache: bool | None = None,  # most models pass it, and naming it keeps `others` empty
    **others: Any,
) -> tuple[Tensor, None]:
    """From inputs [batch, heads, length, dim] to an output [batch, queries, heads, dim], and no weights.

    As in eager attention, a mask is the whole pattern: `is_causal` and `sliding_window` stand in for a missing one.
    """
    if others:
        _check_keywords(module, others)
    (q_batch, _, queries, _), (batch, _, keys, _), bias = query.shape, key.shape, position_bias
    if q_batch == 1 != batch:  # learned queries
        query = query.expand(batch, -1, -1, -1)

    if attention_mask is None:
        causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
        reach = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        plan = Plan(causal, reach, None, None, None, causal and queries == keys)
    elif type(attention_mask) is Mask and attention_mask.plan and attention_mask.sizes == (batch, 1, queries, keys):
        plan = attention_mask.plan
    else:
        plan, bias = _general(attention_mask, bias)

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        plan = _divided(plan, cu_seq_lens_q, cu_seq_lens_k, query, plan.keys or keys)
    elif plan.may_be_packed and position_ids is not None and not is_tracing(position_ids):
        # transformers looks for packing only if there is no cache, and most models make one unless told not to.
        plan = _restarted(plan, position_ids, query)
        if isinstance(attention_mask, Mask):
            attention_mask.plan = plan

    causal, window, used, mask, sequences, _ = plan
    if used is not None:
        key, value, bias, keys = key[:, :, :used], value[:, :, :used], None if bias is None else bias[..., :used], used
    settings = causal, scaling, window, softcap, dropout, bool(deterministic)
    if sequences is not None and bias is None:
        k, v, k_offsets = sequences.flatten(key.transpose(1, 2), value.transpose(1, 2))
        q = query.transpose(1, 2).flatten(0, 1)
        out = attention_varlen(q, k, v, sequences.q, k_offsets, sinks=s_aux, **_keywords(settings))
        return out.view(batch, queries, *out.shape[1:]), None
    if sequences is not None and mask is None:
        mask = sequences.as_mask(batch, queries, keys)
    return _dense(query, key, value, mask, bias, s_aux, settings), None


@with_shortcuts
def _dense(q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, sinks: Any, settings: tuple) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return attention(q, k, v, mask=mask, bias=bias, sinks=sinks, **_keywords(settings))


def _keywords(settings: tuple) -> dict[str, Any]:
    return dict(zip(("causal", "scale", "window", "softcap", "dropout", "deterministic"), settings, strict=True))


def _general(mask: Tensor, bias: Tensor | None) -> tuple[Plan, Tensor | None]:
    """The plan and the bias for a mask that is known only by its values."""
    if isinstance(mask, Mask):
        mask = mask.built()
    if mask.is_floating_point():
        return Plan(), mask if bias is None else bias + mask
    if mask.dtype is not torch.bool or mask.ndim != 4:
        raise ArgumentError(
            f"attention_mask reached a layer as {mask.dtype} {list(mask.shape)}; "
            "it must be [batch, heads, queries, keys], and either boolean or of floats to add to the scores"
        )
    return Plan(mask=mask), bias


def _divided(plan: Plan, q_offsets: Tensor | None, k_offsets: Tensor | None, q: Tensor, keys: int) -> Plan:
    """Keep apart the sequences that the offsets name. They replace any that position ids gave."""
    batch, _, queries, _ = q.shape
    if q_offsets is None or (k_offsets is None and queries != keys):
        raise ArgumentError(f"{queries} queries over {keys} keys came with one of cu_seq_lens_q and _k; give both")
    sequences = Sequences(q_offsets.to(q.device), (q_offsets if k_offsets is None else k_offsets).to(q.device))
    if plan.mask is None:
        return plan._replace(sequences=sequences)
    return plan._replace(mask=plan.mask & sequences.as_mask(batch, queries, keys), sequences=None)


def _restarted(plan: Plan, positions: Tensor, q: Tensor) -> Plan:
    """Begin a sequence wherever the position is 0. Positions of any other shape, such as an image's, are not read."""
    batch, _, queries, _ = q.shape
    if positions.shape not in ((1, queries), (batch, queries)):
        return plan._replace(may_be_packed=False)
    return plan.packed((positions.cpu().numpy()[:, 1:] == 0).repeat(batch // len(positions), 0), q.device)


def _check_keywords(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    """Models hand on whatever keywords they were given, so most are meant for something else."""
    for name, value in keywords.items():
        if value is not None and value is not False and _matters(type(module).__module__, name):
            raise UnsupportedError(
                f'{type(module).__name__} was given {name}, which {NAME} cannot apply; use attn_implementation="eager"'
            )


@torch.compiler.assume_constant_result
def _matters(home: str, keyword: str) -> bool:
    return keyword in _REFUSED or keyword in _eager_keywords(home)


@cache
def _eager_keywords(home: str) -> frozenset[str]:
    """The keywords that a model's own eager attention takes by name."""
    eager = getattr(sys.modules.get(home), "eager_attention_forward", None)
    return frozenset(inspect.signature(eager).parameters if eager else ())
