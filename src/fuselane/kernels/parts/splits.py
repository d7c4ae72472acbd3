"""Decode has too few tiles to fill a GPU, and they differ in length, so programs share out blocks of keys instead.

The blocks of all tiles form one line, and each program takes an equal stretch of it. The part of a tile within a
stretch is a segment. A tile's last segment to finish merges them all, so there is no second launch. Programs work
all this out from the lengths, which lets one CUDA graph serve any.

Up to four programs walk abreast, each on its own KV head. Those heads lie side by side, and memory is faster when
neighbouring bytes are asked for together.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fuselane.kernels.counters import counters
from fuselane.kernels.parts.arrival import is_last
from fuselane.kernels.parts.softmax import NO_PEAK, absorb_parts, log_sum_exp, normalizer
from fuselane.kernels.parts.tensors import locate, store_result
from fuselane.kernels.parts.tiles import Extent, Tile, clamp
from fuselane.kernels.parts.visibility import key_blocks, window_of
from fuselane.kernels.problems import Attention

MOST_SEQUENCES = tl.constexpr(256)  # a larger batch fills the GPU unsplit


def splittable(problem: Attention) -> bool:
    """Where a tile is cut depends on the rest of the batch, and so do the last bits of its result."""
    return problem.decoding and problem.sequences <= MOST_SEQUENCES.value and not problem.deterministic


def segment_scratch(problem: Attention, programs: int, padded_dim: int) -> tuple[torch.Tensor, ...]:
    """Room for partial outputs and log-sum-exps, of which a program leaves two at most, and counters."""
    rows = 2 * programs * problem.q.shape[1] * problem.group
    partials = problem.q.new_empty(rows, padded_dim, dtype=torch.float32)
    return partials, partials.new_empty(rows), counters(programs, partials.device)


class Walk(NamedTuple):
    """A program's way along the line, counted in blocks. It is `at` within `tile`, which begins at `tile_start`.

    Programs that walk abreast have the same, as their tiles count as one.
    """

    at: tl.tensor
    stop: tl.tensor
    stretch: tl.tensor
    tile: tl.tensor
    tile_start: tl.tensor


class Segment(NamedTuple):
    """Part `index` of the `parts` of a tile, which meet in the scratch of the program counted as `owner`."""

    first_block: tl.tensor
    blocks: tl.tensor
    index: tl.tensor
    parts: tl.tensor
    owner: tl.tensor


@triton.jit
def _blocks(
    sequence: tl.tensor, extent: Extent, kv_lens: tl.tensor, bounds: tl.tuple, KEYS: tl.constexpr, GUESS: tl.constexpr
) -> tuple:
    """A sequence's keys, and the first and the number of its blocks. With no keys it still takes one, masked."""
    keys = extent.k_rows + sequence * 0
    if kv_lens is not None:
        length = tl.load(kv_lens + sequence, sequence < extent.sequences, 0, cache_modifier=".cg" if GUESS else "")
        keys = clamp(length, 0, keys)
    start, _, _, end = key_blocks(window_of(extent.q_rows, keys, bounds[0], bounds[1]), 0, extent.q_rows - 1, KEYS)
    return keys, start, tl.maximum(end - start, 1)


@triton.jit
def _abreast(extent: Extent) -> tl.tensor:
    """The base-two logarithm of how many programs walk together. They divide both the programs and the KV heads."""
    counts = extent.packs | tl.num_programs(0)
    return (counts & 1 == 0).to(tl.int32) + (counts & 3 == 0).to(tl.int32)


@triton.jit
def start_walk(
    i: tl.tensor,
    extent: Extent,
    kv_lens: tl.tensor,
    bounds: tl.tuple,
    KEYS: tl.constexpr,
    MERGE: tl.constexpr,
    GUESS: tl.constexpr = False,
) -> Walk:
    """`i` counts to MOST_SEQUENCES. A merge takes about as long as MERGE blocks do. A GUESS leaves no length in L1."""
    shift = _abreast(extent)
    program, programs, packs = tl.program_id(0) >> shift, tl.num_programs(0) >> shift, extent.packs >> shift
    blocks = tl.where(i < extent.sequences, _blocks(i, extent, kv_lens, bounds, KEYS, GUESS)[2], 0)
    total = tl.sum(blocks, 0) * packs
    stretch = tl.cdiv(total, programs)
    if (extent.sequences * packs <= programs) & (tl.max(blocks, 0) <= stretch + MERGE):  # a tile each is quicker
        at, tile, tile_start = program * 0, program, program * 0
        stop = tl.sum(tl.where(i == program // packs, blocks, 0), 0)
        stretch = stop
    else:
        at = program * stretch
        stop = tl.minimum(at + stretch, total)
        passed = tl.cumsum(blocks, 0) * packs <= at
        sequence, first = tl.sum(passed.to(tl.int32), 0), tl.sum(tl.where(passed, blocks, 0), 0) * packs
        length = tl.maximum(tl.sum(tl.where(i == sequence, blocks, 0), 0), 1)
        pack = (at - first) // length
        tile, tile_start = sequence * packs + pack, first + pack * length
    return Walk(at, stop, stretch, tile, tile_start)


@triton.jit
def take_segment(
    walk: Walk, extent: Extent, kv_lens: tl.tensor, bounds: tl.tuple, KEYS: tl.constexpr, GUESS: tl.constexpr = False
) -> tuple:
    """The tile and segment that the walk is at, and the walk after them."""
    shift, zero = _abreast(extent), walk.tile * 0
    place = tl.program_id(0) & (1 << shift) - 1
    tile = walk.tile << shift | place
    sequence = tile // extent.packs
    keys, first_block, blocks = _blocks(sequence, extent, kv_lens, bounds, KEYS, GUESS)
    tile_end, owner = walk.tile_start + blocks, walk.tile_start // walk.stretch
    end, parts = tl.minimum(tile_end, walk.stop), (tile_end - 1) // walk.stretch - owner + 1
    index, owner = walk.at // walk.stretch - owner, place * (tl.num_programs(0) >> shift) + owner
    return (
        Tile(sequence, zero, extent.q_rows, zero, keys, tile % extent.packs, zero),
        Segment(first_block + walk.at - walk.tile_start, end - walk.at, index, parts, owner),
        Walk(end, walk.stop, walk.stretch, walk.tile + 1, tile_end),
    )


@triton.jit
def finish_segment(
    result: tl.tuple,
    results: tl.tuple,
    scratch: tl.tuple,
    where: tl.tuple,
    indices: tl.tuple,
    dim: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """Deliver a segment's output [rows, padded dim] and log-sum-exp [rows], merging if its tile has others.

    `indices` number the output's rows and columns. Their third is what a merge takes at a time: rows [rows, 1],
    parts [1, parts] and columns [1, padded dim].
    """
    extent, tile, segment = where
    row, column, block = indices
    if segment.parts == 1:
        store_result(result, results, locate(extent, tile, tile.sequence, row, GROUP), column, dim)
    else:
        PADDED_DIM: tl.constexpr = column.shape[0]
        rows = tile.queries * GROUP
        lses, partials = scratch[1] + 2 * segment.owner * rows, scratch[0] + 2 * segment.owner * rows * PADDED_DIM
        mine = segment.index * rows + row
        tl.store(partials + mine[:, None] * PADDED_DIM + column[None, :], result[0], (row < rows)[:, None])
        tl.store(lses + mine, result[1], row < rows)
        if is_last(scratch[2] + segment.owner, segment.parts):
            for first in range(0, rows, block[0].shape[0]):
                out, lse = _merge(partials, lses, (first + block[0], block[1], block[2]), rows, segment.parts)
                in_out, in_lse, real = locate(extent, tile, tile.sequence, first + block[0][:, :, None], GROUP)
                place = block[2][:, None, :]
                tl.store(results[0] + in_out * dim + place, out[:, None, :], real & (place < dim))
                if results[1] is not None:
                    tl.store(results[1] + in_lse, lse[:, None, :], real)


@triton.jit
def _merge(partials: tl.tensor, lses: tl.tensor, block: tl.tuple, rows: tl.tensor, parts: tl.tensor) -> tuple:
    row, part, column = block
    total = tl.max(row[:, :, None] * 0, 1).to(tl.float32)
    state = total + (column * 0).to(tl.float32), total + NO_PEAK, total
    for first in range(0, parts, part.shape[1]):
        at, present = (first + part) * rows + row, (row < rows) & (first + part < parts)
        # Other processors wrote these, so they are read past L1.
        scores = tl.load(lses + at, present, float("-inf"), cache_modifier=".cg")
        values = tl.load(
            partials + at[:, :, None] * column.shape[1] + column[:, None, :],
            present[:, :, None],
            0,
            cache_modifier=".cg",
        )
        state = absorb_parts(state, values, scores[:, :, None], 1.0, None)
    return state[0] * normalizer(state[2]), log_sum_exp(state[1], state[2], None)
