"""Softmax over keys that arrive a block at a time, in base 2.

A row's state is its `peak`, the largest scaled score so far, and the `total` of its weights relative to that.
"""

import triton
import triton.language as tl

LOG2_E = 1.4426950408889634
# The peak before any key. It is finite so that a row of masked scores gives weights of 0, not exp2(-inf + inf).
NO_PEAK = tl.constexpr(-1e38)


@triton.jit
def absorb(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, scale: tl.tensor) -> tuple:
    """Returns the block's weights, the factor by which earlier weights decay, and the new peak and total.

    `scale` is positive and includes log2(e), so each weight costs one FMA and one exp2.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def normalizer(total: tl.tensor) -> tl.tensor:
    """1 / total, and a harmless 1 for a row that saw no key."""
    return 1.0 / tl.where(total == 0, 1.0, total)


@triton.jit
def log_sum_exp(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """In natural units; -inf for a row that saw no key."""
    return (peak + tl.log2(total)) * 0.6931471805599453
