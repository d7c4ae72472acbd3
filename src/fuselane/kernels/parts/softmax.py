"""Softmax over keys that arrive a block at a time.

A row's state is its `peak`, the largest scaled score so far, and the `total` of its weights relative to that.

`scale` is positive and includes log2(e), so each weight costs one FMA and one exp2. But the FMA is exact where the
peak is rounded, and for scores such as -1e9 that difference overflows. Those come in natural units, with no `scale`.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The peak before any key. It is finite so that a row of masked scores gives weights of 0, not exp2(-inf + inf).
NO_PEAK = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def weigh(scores: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    if scale is None:
        return tl.exp2((scores - peak[:, None]) * LOG2_E)
    else:
        return tl.exp2(scores * scale - peak[:, None])


@triton.jit
def absorb(scores: tl.tensor, peak: tl.tensor, total: tl.tensor, scale: tl.tensor) -> tuple:
    """Returns the block's weights, the factor by which earlier weights decay, and the new peak and total."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) if scale is None else tl.max(scores, 1) * scale)
    weights = weigh(scores, new_peak, scale)
    decay = tl.exp2((peak - new_peak) * LOG2_E if scale is None else peak - new_peak)
    return weights, decay, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def absorb_parts(state: tl.tuple, sums: tl.tensor, peaks: tl.tensor, totals: tl.tensor, scale: tl.tensor) -> tuple:
    """Attention again, with parts of a row for its keys.

    `state` is the sums [rows, dim], and the peak and total [rows, 1]. The parts' own have an axis 1 for the part.
    """
    weights, decay, peak, _ = absorb(peaks, state[1], state[2], scale)
    return state[0] * decay + tl.sum(weights * sums, 1), peak, state[2] * decay + tl.sum(weights * totals, 1)


@triton.jit
def normalizer(total: tl.tensor) -> tl.tensor:
    """1 / total, and a harmless 1 for a row that saw no key."""
    return 1.0 / tl.where(total == 0, 1.0, total)


@triton.jit
def log_sum_exp(peak: tl.tensor, total: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """In natural units; -inf for a row that saw no key."""
    if scale is None:
        return peak + tl.log2(total) * (1 / LOG2_E)
    else:
        return (peak + tl.log2(total)) * (1 / LOG2_E)


@triton.jit
def level(lse: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A log-sum-exp as `reweigh` takes it. A row that saw no key gets +inf, and so weights of 0."""
    return tl.where(lse == float("-inf"), float("inf"), lse if scale is None else lse * LOG2_E)


@triton.jit
def reweigh(scores: tl.tensor, level: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The normalized weights once more, for the backward pass."""
    if scale is None:  # a huge score may have rounded the other way in the forward pass
        return tl.exp2(tl.minimum(scores - level, 0.0, tl.PropagateNan.ALL) * LOG2_E)
    else:
        return tl.exp2(scores * scale - level)
