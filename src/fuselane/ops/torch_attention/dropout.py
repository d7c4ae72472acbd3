"""The dropout hash of `Attention`. torch has no uint32 arithmetic, but int32 wraps to the same bits."""

import torch
from torch import Tensor

from fuselane.kernels.problems import KEY_STEP, MIXERS, QUERY_STEP
from fuselane.ops.torch_attention.blocks import Block


def kept(block: Block) -> Tensor:
    """Which weights survive: bool [batch, heads, queries, keys]."""
    problem = block.problem
    assert problem.seed is not None
    assert block.origins is not None
    sequence, first_query, first_key = block.origins.T[:, :, None, None, None]
    head, query, key = (
        torch.arange(size, dtype=torch.int32, device=sequence.device)
        for size in (block.heads, block.queries, block.keys)
    )
    stream = _mix(_mix(problem.seed + sequence) + head[:, None, None])
    rows = stream + (first_query + query[:, None]) * _signed(QUERY_STEP)
    return _shift(_mix(rows + (first_key + key) * _signed(KEY_STEP)), 1) >= problem.dropout_threshold


def _mix(x: Tensor) -> Tensor:
    """In place."""
    x.bitwise_xor_(_shift(x, 16)).mul_(_signed(MIXERS[0]))
    return x.bitwise_xor_(_shift(x, 15)).mul_(_signed(MIXERS[1]))


def _shift(x: Tensor, bits: int) -> Tensor:
    """To the right, without the sign."""
    return (x >> bits).bitwise_and_((1 << 32 - bits) - 1)


def _signed(x: int) -> int:
    return x - (x >> 31 << 32)
