"""Attention on Hopper for a few queries a sequence, which takes as long as the cache takes to read.

A KV head's queries fill only the top of a tile, but wgmma has time to spare. A program is small enough to start beside
the kernel before it, and where the caller allows it has its first keys in hand by the time the queries exist.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fuselane.kernels.hopper.flash import attend, mma_layout, open_stream, send_blocks
from fuselane.kernels.hopper.rows import Rows, describe_rows
from fuselane.kernels.parts.options import Options, options_of
from fuselane.kernels.parts.splits import (
    MOST_SEQUENCES,
    finish_segment,
    segment_scratch,
    splittable,
    start_walk,
    take_segment,
)
from fuselane.kernels.parts.tensors import Strided, load_queries, padded, strided
from fuselane.kernels.parts.tiles import Extent, cut
from fuselane.kernels.parts.visibility import key_blocks, reach, window_of
from fuselane.kernels.problems import Attention
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch

# Four stages are over half a processor's shared memory. So no processor gets two programs, however the small kernel
# before this one was placed, and the kernels after it find one place on each.
_STAGES = 4
_MERGE = gl.constexpr(4)  # a merge takes about as long as this many blocks


def refusals(problem: Attention) -> list[str]:
    if problem.widest > 128 or not splittable(problem):
        return [f"it decodes up to {MOST_SEQUENCES.value} sequences with heads up to 128, and not deterministically"]
    return []


def forward(problem: Attention) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, table = problem.q, problem.k, problem.page_table
    padded_dim = padded(problem.widest, 64)
    keys, programs = 8192 // padded_dim, gpu_of(q.device).processors
    box_keys = min(problem.page or keys, keys)
    results = problem.new_results()
    launch(
        _decode,
        programs,
        q.device,
        *(strided(q), *describe_rows(k, box_keys, 1), *describe_rows(problem.v, box_keys, 1)),
        *(results, table, problem.kv_lens, segment_scratch(problem, programs, padded_dim)),
        *cut(problem, 64, problem.group).extent,
        *(k.shape[0], 0 if table is None else table.stride(0)),
        *(problem.left, reach(problem.right), options_of(problem)),
        *(problem.group, q.shape[3], problem.v.shape[3], padded_dim, problem.page, problem.settled, keys, _STAGES),
        num_warps=4,
        maxnreg=128,
    )
    return results


@gluon.jit
def _start(extent: Extent, kv_lens: gl.tensor, bounds: gl.tuple, KEYS: gl.constexpr) -> tuple:
    in_every_warp: gl.constexpr = gl.BlockedLayout([MOST_SEQUENCES // 32], [32], [gl.num_warps()], [0])
    return start_walk(gl.arange(0, MOST_SEQUENCES, in_every_warp), extent, kv_lens, bounds, KEYS, _MERGE)


@gluon.jit
def _produce(
    streams: gl.tuple,
    sources: gl.tuple,
    paging: gl.tuple,
    extent: Extent,
    kv_lens: gl.tensor,
    bounds: gl.tuple,
    PAGE: gl.constexpr,
    SETTLED: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = streams[0].tiles.shape[1]
    walk, turn = _start(extent, kv_lens, bounds, KEYS), 0
    while walk.at < walk.stop:
        tile, segment, walk = take_segment(walk, extent, kv_lens, bounds, KEYS)
        send_blocks(streams, turn, sources, paging, tile, tile.pack, segment, 1, PAGE, SETTLED)
        turn += segment.blocks


@gluon.jit
def _consume(
    streams: gl.tuple,
    q: Strided,
    results: gl.tuple,
    scratch: gl.tuple,
    options: Options,
    extent: Extent,
    kv_lens: gl.tensor,
    bounds: gl.tuple,
    GROUP: gl.constexpr,
    VALUE_DIM: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = streams[0].tiles.shape[1]
    PADDED_DIM: gl.constexpr = streams[0].tiles.shape[2]
    operand: gl.constexpr = gl.DotOperandLayout(0, mma_layout(KEYS), 2)
    merging: gl.constexpr = gl.BlockedLayout([4, 16], [32, 1], [4, 1], [0, 1])
    walk, turn = _start(extent, kv_lens, bounds, KEYS), 0
    while walk.at < walk.stop:
        tile, segment, walk = take_segment(walk, extent, kv_lens, bounds, KEYS)
        window = window_of(tile.queries, tile.keys, bounds[0], bounds[1])
        _, clear_start, clear_end, _ = key_blocks(window, 0, tile.queries - 1, KEYS)
        blocks = segment.first_block, segment.blocks, clear_start, clear_end
        await_inputs()
        row, column = gl.arange(0, 64, gl.SliceLayout(1, operand)), gl.arange(0, PADDED_DIM, gl.SliceLayout(0, operand))
        queries = load_queries(q, tile, tile.sequence, row, column, GROUP)
        sight = tile, window, 0, segment.index == 0
        result = attend(queries, streams, turn, sight, options, blocks, 1, GROUP, bounds[0] is not None)
        indices = (
            gl.arange(0, 64, gl.SliceLayout(1, mma_layout(PADDED_DIM))),
            gl.arange(0, PADDED_DIM, gl.SliceLayout(0, mma_layout(PADDED_DIM))),
            gl.arange(0, 512, gl.SliceLayout(1, merging)),
            gl.arange(0, 16, gl.SliceLayout(0, merging)),
        )
        finish_segment(result, results, scratch, (extent, tile, segment), indices, VALUE_DIM, GROUP)
        turn += segment.blocks
    await_inputs()  # even with no work: the next kernel waits for this one alone


@gluon.jit(do_not_specialize=[*Extent._fields, "k_step", "v_step", "pages", "table_stride", "left", "right"])
def _decode(
    q: Strided,
    k: gl.tensor,
    k_step: gl.tensor,
    v: gl.tensor,
    v_step: gl.tensor,
    results: gl.tuple,
    page_table: gl.tensor,
    kv_lens: gl.tensor,
    scratch: gl.tuple,
    sequences: gl.tensor,
    q_rows: gl.tensor,
    k_rows: gl.tensor,
    packs: gl.tensor,
    cached_keys: gl.tensor,
    pages: gl.tensor,
    table_stride: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    given: Options,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    PADDED_DIM: gl.constexpr,
    PAGE: gl.constexpr,
    SETTLED: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    options = given
    q = Strided(q.base, q.batch, q.row, q.head, q.column, DIM * 2)  # a constant width leaves less to do after the wait
    admit_next_kernel()
    keys = open_stream(k.dtype, [STAGES, KEYS, PADDED_DIM], STAGES, 1)
    streams = keys, open_stream(k.dtype, [STAGES, KEYS, PADDED_DIM], STAGES, 1)
    extent, sources = Extent(sequences, q_rows, k_rows, packs, cached_keys), (Rows(k, k_step), Rows(v, v_step))
    paging = page_table, table_stride, pages
    if not SETTLED:
        await_inputs()
    gl.warp_specialize(
        [
            (_consume, (streams, q, results, scratch, options, extent, kv_lens, (left, right), GROUP, VALUE_DIM)),
            (_produce, (streams, sources, paging, extent, kv_lens, (left, right), PAGE, SETTLED)),
        ],
        [1],
        [48],
    )
