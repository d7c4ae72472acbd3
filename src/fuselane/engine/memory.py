"""Choosing limits that fit the device, before anything is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fuselane.engine.limits import MOST_SEQUENCES, Limits
from fuselane.errors import ArgumentError, OutOfMemoryError
from fuselane.model.batch import Forms, KVCache
from fuselane.model.config import ModelConfig
from fuselane.ops.device import free_memory
from fuselane.ranks import Ranks

_MOST_SLOTS = 1 << 30  # slots are int32
_MOST_KEPT = 8192  # tokens, in a cache that takes memory as it fills, so that old chats do not fill it


def plan_limits(
    config: ModelConfig,
    weight_bytes: int,
    dtype: torch.dtype,
    device: torch.device,
    max_context: int | None = None,
    cache_tokens: int | None = None,
    paged: bool = True,
    quantized: bool = False,
    forms: Forms = (),
    ranks: Ranks | None = None,
) -> Limits:
    """A limit that is given is kept or refused. One that is not shrinks to what memory allows.

    A cache that is not `paged` keeps a row a sequence, with room to spare, and a copy of each chat's prompt. It is
    allowed three times the memory. With `ranks`, the config and the weights are this rank's shard, and all of them get
    the limits of the tightest.
    """
    check_limits(config, max_context, cache_tokens)
    page_size, step_tokens, share = (64, 4096, 0.75) if device.type == "cuda" else (16, 512, 0.5)
    if not paged:  # ONNX Runtime gives the logits of a whole step at once
        step_tokens, share = min(step_tokens, 2048), 0.75
    free = free_memory(device) // (1 if ranks is None else ranks.sharers)

    activations = _activation_bytes(config, dtype)
    if not quantized and step_tokens * activations > 512 << 20:  # our own kernels never store a gate and its value
        step_tokens = min(step_tokens, 2048)
    while step_tokens > MOST_SEQUENCES and 4 * step_tokens * activations > free - weight_bytes:
        step_tokens //= 2
    token_bytes = KVCache.bytes_per_token(config, dtype, forms) * (1 if paged else 3)
    fixed = weight_bytes + step_tokens * activations
    room = (free - fixed) // (token_bytes * page_size) * page_size

    context = max_context or min(config.max_context, cache_tokens or config.max_context)
    tokens = cache_tokens or max(int(room * share) // page_size * page_size, max_context or page_size)
    tokens = min(tokens, MOST_SEQUENCES * (context + -context % page_size), _MOST_SLOTS)  # the rest would lie idle
    if tokens > room:
        advice = "lower max_context and cache_tokens" if room > 0 else "try weights='int4', or a smaller model"
        raise OutOfMemoryError(
            f"{device} has {_gb(free)} free, but the model needs {_gb(fixed)} and a cache of {tokens:,} tokens needs "
            f"{_gb(tokens * token_bytes)}; {advice}" + f" to at most {room:,}" * (room > 0)
        )
    if ranks is not None:
        tokens, step_tokens = min(ranks.gather("tokens", tokens)), min(ranks.gather("step_tokens", step_tokens))
    kept = tokens if paged and device.type == "cuda" else _MOST_KEPT
    # ONNX Runtime rounds a generated token's keys otherwise than a prompt's, so a later turn must read a reply anew.
    return Limits(min(context, tokens), tokens, page_size, step_tokens, kept, keeps_replies=paged)


def can_spare(
    size: int, config: ModelConfig, limits: Limits, dtype: torch.dtype, device: torch.device, forms: Forms = ()
) -> bool:
    """With the weights loaded, whether `size` bytes are at most a fifth of what the cache and a step will leave."""
    cache = limits.cache_tokens * KVCache.bytes_per_token(config, dtype, forms)
    return 5 * size <= free_memory(device) - cache - limits.step_tokens * _activation_bytes(config, dtype)


def _activation_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    """A token's largest tensors: the gate and value with their product, or the queries, keys and values with theirs."""
    return (3 * config.mlp_size + 4 * config.heads * config.head_dim + 3 * config.hidden_size) * dtype.itemsize


def check_limits(config: ModelConfig, max_context: int | None, cache_tokens: int | None) -> None:
    if max_context is not None and max_context > config.max_context:
        raise ArgumentError(f"max_context is {max_context}; this model takes at most {config.max_context}")
    if max_context is not None and cache_tokens is not None and max_context > cache_tokens:
        raise ArgumentError(f"max_context is {max_context}, which needs cache_tokens that large, not {cache_tokens}")


def require(size: int, device: torch.device, what: str, advice: str) -> None:
    if size > (free := free_memory(device)):
        raise OutOfMemoryError(f"{what} would take {_gb(size)}, but {device} has {_gb(free)} free; {advice}")


@contextmanager
def explained(device: torch.device) -> Iterator[None]:
    """Turn torch's failure to allocate, which on a CPU is a plain RuntimeError, into advice."""
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        raise OutOfMemoryError(f"{device} ran out of memory; lower cache_tokens to leave more of it free") from error


def _gb(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
