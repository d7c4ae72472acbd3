"""Attention forward on Hopper for many queries a sequence: dense, ragged or paged.

A program stays on its processor. Its producer warp claims tiles and copies their queries, keys and values. A tile is
several groups of 64 rows, and each goes to a consumer warpgroup. Keys are taken from last to first. Two more
warps recode what is in FP8.
"""

from math import ceil
from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fuselane.kernels.counters import counters
from fuselane.kernels.hopper.assembler import on_ptxas_12
from fuselane.kernels.hopper.blocks import open_stream, send_blocks
from fuselane.kernels.hopper.channel import Stream, open_channel, receive, release, reserve, send, send_nothing
from fuselane.kernels.hopper.columns import allocate, holding, nbytes, pick
from fuselane.kernels.hopper.dialect import REGISTERS, divide_work
from fuselane.kernels.hopper.recode import WARPS, recode
from fuselane.kernels.hopper.rows import Rows, corner, describe_rows, load_rows, store_rows
from fuselane.kernels.hopper.wide import Shape, attend, skip
from fuselane.kernels.parts.arrival import is_last
from fuselane.kernels.parts.options import Options, options_of, tile_scales
from fuselane.kernels.parts.tensors import locate
from fuselane.kernels.parts.tiles import Extent, Tile, cut, find_tile, query_span
from fuselane.kernels.parts.visibility import key_blocks, reach, window_of
from fuselane.kernels.problems import Attention
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch

# By the largest head size that each serves, the end of a Shape. Shared memory and registers allow little more.
_SETTINGS = {
    64: (4, 64, True, 3, 8, 8),
    128: (3, 64, True, 2, 4, 4),
    192: (2, 64, True, 2, 3, 2),
    256: (2, 64, False, 1, 2, 2),
}
_LONG_BLOCKS = 3, 128, False, 2, 2, 2
_FP8_BLOCKS = 3, 128, False, 2, 2, 4
_WIDENED_BLOCKS = 3, 64, True, 2, 2, 2
_BRIEF = gl.constexpr(128)  # keys. A tile with no more is over before a claim could return.
_RAW_STAGES = gl.constexpr(2)
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))  # of the producer
_NOTES = gl.constexpr(len(Tile._fields) + 3)


def forward(problem: Attention) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, v, table, group = problem.q, problem.k, problem.v, problem.page_table, problem.group
    pack = min(group & -group, 16)  # boxes are powers of two
    settings = _settings(problem)
    shape = Shape(q.shape[3] + -q.shape[3] % 16, v.shape[3] + -v.shape[3] % 16, pack, problem.page, *settings)
    box_keys, processors = min(problem.page or shape.keys, shape.keys), gpu_of(q.device).processors
    groups = min(range(1, shape.consumers + 1), key=lambda groups: _duration(problem, pack, groups, processors))
    tiles, plan, extent = cut(problem, 64 * groups, pack)
    out, lse = problem.new_results()
    with on_ptxas_12() as options:
        launch(
            _forward,
            min(tiles, processors),
            q.device,
            *(*describe_rows(q, 64 // pack, pack), *describe_rows(out, 64 // pack, pack)),
            *(*describe_rows(k, box_keys, 1), *describe_rows(v, box_keys, 1)),
            *(lse, plan, table, problem.kv_lens, counters(2, q.device), tiles, groups),
            *extent,
            *(k.shape[0], 0 if table is None else table.stride(0), group // pack),
            *(problem.left, reach(problem.right), options_of(problem)),
            shape,
            num_warps=4,
            maxnreg=REGISTERS[shape.consumers][0],
            **options,
        )
    return out, lse


def _settings(problem: Attention) -> tuple[int, int, bool, int, int, int]:
    """Long blocks save instructions, but waste more on a diagonal, and leave no registers for options or pages."""
    if problem.k_scale is not None:
        return _FP8_BLOCKS if problem.q_scale is not None else _WIDENED_BLOCKS
    extras = problem.left, problem.right, problem.page, problem.softcap, problem.alibi_slopes, problem.seed
    if 64 < problem.widest <= 128 and all(extra is None for extra in extras):
        return _LONG_BLOCKS
    return next(settings for dim, settings in _SETTINGS.items() if problem.widest <= dim)


def _duration(problem: Attention, pack: int, groups: int, processors: int) -> float:
    """Roughly, with tiles of so many groups. Larger tiles are more efficient, but may leave processors idle."""
    batch, queries, heads, _ = problem.q.shape
    waves = batch * heads // pack * ceil(queries * pack / 64) / groups / processors
    # Causal or ragged tiles are half as long as the longest, on average, and fill the last wave between them.
    uneven = problem.right is not None or problem.cu_seqlens_q is not None
    return (groups + 0.8) * (max(waves / 2, 1) if uneven else ceil(waves))


class Job(NamedTuple):
    """A tile whose `block` counts groups, and how many it has. Its keys are `blocks` blocks, down from `end`."""

    tile: Tile
    groups: gl.tensor  # 0 tells the consumers to stop
    end: gl.tensor
    blocks: gl.tensor


class Shared(NamedTuple):
    """A stage of `q` has a tile for each group, which ends by holding its output, and notes of the Job."""

    q: Stream
    notes: gl.shared_memory_descriptor
    k: Stream
    v: Stream
    copied: gl.tuple  # the streams that the producer fills: k and v, or those that are recoded into them


@gluon.jit
def _group(tile: Tile, block: gl.tensor) -> Tile:
    return Tile(tile.sequence, tile.q_start, tile.queries, tile.k_start, tile.keys, tile.pack, block)


@gluon.jit
def _job(tile: Tile, real: gl.tensor, groups: gl.tensor, bounds: gl.tuple, SHAPE: gl.constexpr) -> Job:
    """Tiles end where their sequence does. The one that lacks groups is then the first, which sees the fewest keys."""
    last = tile.block * groups + (gl.cdiv(tile.queries * SHAPE.pack, 64) - 1) % groups
    first, real = gl.maximum(last + 1 - groups, 0), real & (tile.queries > 0)
    queries = query_span(_group(tile, first), 64, SHAPE.pack)[0], query_span(_group(tile, last), 64, SHAPE.pack)[1]
    window = window_of(tile.queries, tile.keys, bounds[0], bounds[1])
    start, _, _, end = key_blocks(window, queries[0], queries[1], SHAPE.keys)
    return Job(_group(tile, first), gl.where(real, last + 1 - first, 0), end, gl.where(real, end - start, 0))


@gluon.jit
def _query_corner(x: Rows, tile: Tile, group: gl.tensor) -> tuple:
    BOX: gl.constexpr = x.boxes.block_type.shape
    return corner(x, tile.sequence, tile.q_start, tile.queries, (tile.block + group) * BOX[2], tile.pack * BOX[3])


@gluon.jit
def _send_job(shared: Shared, turn: gl.tensor, q: Rows, job: Job, CONSUMERS: gl.constexpr) -> None:
    stage = reserve(shared.q.channel, turn)
    for i in gl.static_range(_NOTES):
        note = job.tile[i] if i < _NOTES - 3 else job[i - _NOTES]
        shared.notes.index(stage * _NOTES + i).store(gl.full([1], note, gl.int32, _LANES))
    for group in range(job.groups):
        queries = holding(pick(shared.q.tiles, stage * CONSUMERS + group), q.boxes.dtype)
        load_rows(q, (_query_corner(q, job.tile, group),), send(shared.q.channel, stage, nbytes(queries)), queries)
    for group in gl.static_range(CONSUMERS):
        send_nothing(shared.q.channel, stage, group >= job.groups)


@gluon.jit
def _receive_job(shared: Shared, turn: gl.tensor) -> tuple:
    stage = receive(shared.q.channel, turn)
    everywhere: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    f: gl.tuple = ()
    for i in gl.static_range(_NOTES):
        f += (gl.sum(shared.notes.index(stage * _NOTES + i).load(everywhere), 0),)
    return stage, Job(Tile(f[0], f[1], f[2], f[3], f[4], f[5], f[6]), f[7], f[8], f[9])


@gluon.jit
def _claim(claims: gl.tensor, when: gl.tensor) -> gl.tensor:
    """The first lane gets the number. A scalar would have to be shared out, and so waited for, at once."""
    lane = gl.arange(0, 32, _LANES)
    return gl.where(lane == 0, gl.atomic_add(claims + lane, lane * 0 + 1, (lane == 0) & when, sem="relaxed"), 0)


@gluon.jit
def _produce(
    shared: Shared, sources: gl.tuple, work: gl.tuple, paging: gl.tuple, bounds: gl.tuple, SHAPE: gl.constexpr
) -> None:
    q, k, v = sources
    extent, plan, kv_lens, claims, tiles, groups, packs_a_head = work
    index, turn, key_turn, going = gl.program_id(0), 0, 0, True
    while going:
        tile = find_tile(gl.minimum(index, tiles - 1), extent, plan, kv_lens, 64 * groups, SHAPE.pack)
        job = _job(tile, index < tiles, groups, bounds, SHAPE)
        going, brief = job.groups > 0, job.blocks <= _BRIEF // SHAPE.keys
        claimed = _claim(claims, going & brief)
        _send_job(shared, turn, q, job, SHAPE.consumers)
        blocks, head = (job.end - 1, job.blocks), tile.pack // packs_a_head
        send_blocks(shared.copied, key_turn, (k, v), paging, tile, head, blocks, -1, SHAPE.page)
        if not brief:  # a late claim goes to whichever program is really free
            claimed = _claim(claims, True)
        index, turn, key_turn = gl.num_programs(0) + gl.sum(claimed, 0), turn + 1, key_turn + job.blocks
    gl.store(claims, 0, is_last(claims + 1, gl.num_programs(0)))


@gluon.jit
def _recode(shared: Shared) -> None:
    turn, key_turn, going = 0, 0, True
    while going:
        _, job = _receive_job(shared, turn)
        release(shared.q.channel, turn)
        for block in range(key_turn, key_turn + job.blocks):
            if not shared.k.tiles[0].dtype.is_fp8():
                recode(shared.copied[0], shared.k, block)
            recode(shared.copied[1], shared.v, block)
        turn, key_turn, going = turn + 1, key_turn + job.blocks, job.groups > 0


@gluon.jit
def _consume(
    shared: Shared,
    out: Rows,
    lse: gl.tensor,
    extent: Extent,
    bounds: gl.tuple,
    given: Options,
    SHAPE: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    turn, key_turn, streams = 0, 0, (shared.k, shared.v)
    stage, job = _receive_job(shared, turn)
    while tl.condition(job.groups > 0, disable_licm=True):  # or hoisted addresses would spill
        taken = key_turn
        if job.groups > GROUP:
            tile, slot = _group(job.tile, job.tile.block + GROUP), stage * SHAPE.consumers + GROUP
            scales = tile_scales(given, tile.pack * SHAPE.pack)
            options = Options(scales[0], scales[1], *given[2:])
            level, taken = attend((shared.q.tiles, slot), streams, (key_turn, job.end), tile, bounds, options, SHAPE)
            fence_async_shared()
            store_rows(out, _query_corner(out, tile, 0), pick(shared.q.tiles, slot))
            if lse is not None:
                row = tile.block * 64 + gl.arange(0, 64, level.type.layout)
                place = locate(extent, tile, gl.where(out.batch_rows > 0, tile.sequence, 0), row, SHAPE.pack)
                gl.store(lse + place[1], level, place[2])
        skip(streams, taken, key_turn + job.blocks)
        tma.store_wait(0)
        release(shared.q.channel, turn)
        turn, key_turn = turn + 1, key_turn + job.blocks
        stage, job = _receive_job(shared, turn)


_SIZES = ["q_step", "out_step", "k_step", "v_step", "tiles", "groups", "pages", "table_stride", "packs_a_head"]


@gluon.jit(do_not_specialize=[*Extent._fields, *_SIZES, "left", "right"])
def _forward(
    q: gl.tensor,
    q_step: gl.tensor,
    out: gl.tensor,
    out_step: gl.tensor,
    k: gl.tensor,
    k_step: gl.tensor,
    v: gl.tensor,
    v_step: gl.tensor,
    lse: gl.tensor,
    plan: gl.tensor,
    page_table: gl.tensor,
    kv_lens: gl.tensor,
    claims: gl.tensor,
    tiles: gl.tensor,
    groups: gl.tensor,
    sequences: gl.tensor,
    q_rows: gl.tensor,
    k_rows: gl.tensor,
    packs: gl.tensor,
    cached_keys: gl.tensor,
    pages: gl.tensor,
    table_stride: gl.tensor,
    packs_a_head: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    given: Options,
    SHAPE: gl.constexpr,
) -> None:
    options = given
    N: gl.constexpr = SHAPE.consumers
    STAGES: gl.constexpr = SHAPE.query_stages
    RECODES: gl.constexpr = k.dtype.is_fp8()
    slots = allocate(out.dtype, STAGES * N, 64, max(SHAPE.dim, SHAPE.value_dim))
    queries = Stream(slots, open_channel(STAGES, N + RECODES, N))
    notes = gl.allocate_shared_memory(gl.int32, [STAGES * _NOTES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    keys = open_stream(q.dtype, SHAPE.key_stages, SHAPE.keys, SHAPE.dim, N)
    if q.dtype.is_fp8():  # the values are transposed
        values = open_stream(q.dtype, SHAPE.value_stages, 64 if SHAPE.value_dim <= 64 else 128, SHAPE.keys, N)
    else:  # FP8 widens more cheaply to fp16, which holds any weight
        values = open_stream(gl.float16 if RECODES else q.dtype, SHAPE.value_stages, SHAPE.keys, SHAPE.value_dim, N)
    copied = (
        keys if k.dtype == q.dtype else open_stream(k.dtype, _RAW_STAGES, SHAPE.keys, SHAPE.dim, 1),
        open_stream(k.dtype, _RAW_STAGES, SHAPE.keys, SHAPE.value_dim, 1) if RECODES else values,
    )
    shared = Shared(queries, notes, keys, values, copied)
    admit_next_kernel()
    await_inputs()
    extent, bounds = Extent(sequences, q_rows, k_rows, packs, cached_keys), (left, right)
    sources, paging = (Rows(q, q_step), Rows(k, k_step), Rows(v, v_step)), (page_table, table_stride, pages)
    work = extent, plan, kv_lens, claims, tiles, groups, packs_a_head
    divide_work(
        (_consume, (shared, Rows(out, out_step), lse, extent, bounds, options, SHAPE)),
        N,
        ((_produce, (shared, sources, work, paging, bounds, SHAPE)), (_recode, (shared,))),
        (1, WARPS if RECODES else 0),
    )
