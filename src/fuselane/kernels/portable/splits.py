"""Decode has too few tiles to fill a GPU, so long contexts are split, and the last split to finish merges them."""

from typing import NamedTuple

import triton
import triton.language as tl

from fuselane.kernels.parts.softmax import NO_PEAK, absorb, log_sum_exp, normalizer
from fuselane.kernels.parts.tiles import Extent, Tile, clamp

MOST_SEQUENCES = tl.constexpr(256)  # a larger batch fills the GPU unsplit


class Split(NamedTuple):
    """Part `index` of `count`. A sequence's parts have consecutive slots in the scratch tensors."""

    index: tl.tensor
    count: tl.tensor
    first_slot: tl.tensor


@triton.jit
def find_split(extent: Extent, kv_lens: tl.tensor, left: tl.tensor, SHORTEST: tl.constexpr) -> tuple:
    """Share the grid's slots among sequences in proportion to their lengths, so a ragged batch ends evenly.

    Each program works this out for itself: it is one load, and lets a CUDA graph serve any lengths.
    """
    slot, pack = tl.program_id(0) // extent.packs, tl.program_id(0) % extent.packs
    spare = tl.num_programs(0) // extent.packs - extent.sequences  # rounding up costs each sequence a slot at most
    i = tl.arange(0, MOST_SEQUENCES)
    real = i < extent.sequences
    keys = tl.where(real, extent.k_rows, 0) if kv_lens is None else clamp(tl.load(kv_lens + i, real, 0), 0, extent.k_rows)
    work = tl.cdiv(keys if left is None else tl.minimum(keys, left + extent.q_rows), SHORTEST)
    counts = tl.where(real, tl.maximum(tl.cdiv(work, tl.maximum(tl.cdiv(tl.sum(work), spare), 1)), 1), 0)
    ends = tl.cumsum(counts, 0)
    mine = (ends - counts <= slot) & (slot < ends)
    sequence, keys, count, end = tl.reduce(
        (tl.where(mine, i, 0), tl.where(mine, keys, 0), tl.where(mine, counts, 0), tl.where(mine, ends, 0)), 0, _add_four
    )
    tile = Tile(sequence, slot * 0, tl.where(count > 0, extent.q_rows, 0), slot * 0, keys, pack, slot * 0)
    return tile, Split(slot - end + count, count, end - count)


@triton.jit
def _add_four(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, e: tl.tensor, f: tl.tensor, g: tl.tensor, h: tl.tensor
) -> tuple:
    return a + e, b + f, c + g, d + h


@triton.jit
def merge(
    partials: tl.tensor, lses: tl.tensor, count: tl.tensor, stride: tl.tensor, real: tl.tensor, DIM: tl.constexpr
) -> tuple:
    """The output and log-sum-exp of some rows, from `count` partial ones that lie `stride` rows apart.

    This is attention again, with the splits for keys and their log-sum-exps for scores.
    """
    ROWS: tl.constexpr = real.shape[0]
    AT_ONCE: tl.constexpr = max(8192 // (ROWS * DIM), 1)
    peak, total = tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, DIM], tl.float32)
    for first in range(0, count, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)
        row = tl.arange(0, ROWS)[:, None] + split[None, :] * stride
        present = real[:, None] & (split < count)[None, :]
        # Other processors wrote these, so they are read past L1.
        scores = tl.load(lses + row, present, float("-inf"), cache_modifier=".cg")
        parts = tl.load(partials + row[:, :, None] * DIM + tl.arange(0, DIM), present[:, :, None], 0, cache_modifier=".cg")
        weights, decay, peak, total = absorb(scores, peak, total, 1.4426950408889634)
        out = out * decay[:, None] + tl.sum(weights[:, :, None] * parts, 1)
    return out * normalizer(total)[:, None], log_sum_exp(peak, total)
