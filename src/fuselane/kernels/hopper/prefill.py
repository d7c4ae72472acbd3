"""Attention forward on Hopper for many queries a sequence: dense, ragged or paged.

A program stays on its processor. Its producer warp claims tiles and copies their queries, keys and values, while
two warpgroups of 64 rows each compute. Keys are taken from last to first.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fuselane.kernels.counters import counters
from fuselane.kernels.hopper.channel import Stream, receive, release, reserve, send
from fuselane.kernels.hopper.flash import attend, open_stream, send_blocks
from fuselane.kernels.hopper.rows import Rows, corner, describe_rows, load_rows, store_rows
from fuselane.kernels.parts.arrival import is_last
from fuselane.kernels.parts.options import Options, options_of
from fuselane.kernels.parts.tensors import locate, padded
from fuselane.kernels.parts.tiles import Extent, Tile, cut, find_tile, query_span
from fuselane.kernels.parts.visibility import key_blocks, reach, window_of
from fuselane.kernels.problems import Attention
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch

_FIELDS = gl.constexpr(len(Tile._fields))
_ROWS = gl.constexpr(128)  # 64 for each of two consumers
# By padded head size: keys in a block, stages of queries, and stages of keys. Each nearly fills shared memory.
_SETTINGS = {64: (128, 4, 4), 128: (128, 3, 2), 256: (64, 1, 2)}


def forward(problem: Attention) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, table, group = problem.q, problem.k, problem.page_table, problem.group
    padded_dim = padded(problem.widest, 64)
    keys, query_stages, key_stages = _SETTINGS[padded_dim]
    pack = min(group & -group, 16)  # boxes are powers of two
    box_keys = min(problem.page or keys, keys)
    tiles, plan, extent = cut(problem, _ROWS.value, pack)
    out, lse = problem.new_results()
    launch(
        _forward,
        min(tiles, gpu_of(q.device).processors),
        q.device,
        *(*describe_rows(q, 64 // pack, pack), *describe_rows(out, 64 // pack, pack)),
        *(*describe_rows(k, box_keys, 1), *describe_rows(problem.v, box_keys, 1)),
        *(lse, plan, table, problem.kv_lens, counters(2, q.device), tiles),
        *extent,
        *(k.shape[0], 0 if table is None else table.stride(0), group // pack),
        *(problem.left, reach(problem.right), options_of(problem)),
        *(padded_dim, problem.page, keys, query_stages, key_stages),
        num_warps=4,
        maxnreg=168,
    )
    return out, lse


class Shared(NamedTuple):
    """A stage of `q` has a tile for each consumer, which ends by holding its output, and a note of which Tile it is."""

    q: Stream
    notes: gl.shared_memory_descriptor
    k: Stream
    v: Stream


@gluon.jit
def _blocks(tile: Tile, bounds: gl.tuple, PACK: gl.constexpr, KEYS: gl.constexpr) -> tuple:
    """The tile's window, and its blocks of keys as `attend` takes them. With none to see it takes one, masked."""
    window = window_of(tile.queries, tile.keys, bounds[0], bounds[1])
    first_query, last_query = query_span(tile, _ROWS, PACK)
    start, clear_start, clear_end, end = key_blocks(window, first_query, last_query, KEYS)
    return window, (gl.maximum(end - 1, 0), gl.maximum(end - start, 1), clear_start, clear_end)


@gluon.jit
def _query_corner(x: Rows, tile: Tile, first_row: gl.tensor) -> tuple:
    PACK: gl.constexpr = x.boxes.block_type.shape[3]
    return corner(x, tile.sequence, tile.q_start, tile.queries, first_row // PACK, tile.pack * PACK)


@gluon.jit
def _send_queries(shared: Shared, turn: gl.tensor, q: Rows, tile: Tile) -> None:
    stage = reserve(shared.q.channel, turn)
    for field in gl.static_range(_FIELDS):
        note = gl.full([1], tile[field], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        shared.notes.index(stage * _FIELDS + field).store(note)
    landed = send(shared.q.channel, stage, _ROWS * shared.q.tiles.shape[2] * 2)
    for consumer in gl.static_range(2):
        at = _query_corner(q, tile, (tile.block * 2 + consumer) * 64)
        load_rows(q, (at,), landed, shared.q.tiles.index(stage * 2 + consumer))


@gluon.jit
def _produce(
    shared: Shared, sources: gl.tuple, work: gl.tuple, paging: gl.tuple, bounds: gl.tuple, PAGE: gl.constexpr
) -> None:
    q, k, v = sources
    extent, plan, kv_lens, claims, tiles, packs_a_head = work
    PACK: gl.constexpr = q.boxes.block_type.shape[3]
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    tile = find_tile(gl.program_id(0), extent, plan, kv_lens, _ROWS, PACK)
    turn, key_turn = 0, 0
    while tile.queries > 0:
        _send_queries(shared, turn, q, tile)
        _, blocks = _blocks(tile, bounds, PACK, KEYS)
        send_blocks((shared.k, shared.v), key_turn, (k, v), paging, tile, tile.pack // packs_a_head, blocks, -1, PAGE)
        turn, key_turn = turn + 1, key_turn + blocks[1]
        index = gl.num_programs(0) + gl.atomic_add(claims, 1, sem="relaxed")
        tile = find_tile(gl.minimum(index, tiles - 1), extent, plan, kv_lens, _ROWS, PACK)
        tile = Tile(tile[0], tile[1], gl.where(index < tiles, tile.queries, 0), tile[3], tile[4], tile[5], tile[6])
    _send_queries(shared, turn, q, tile)  # of no rows, which tells the consumers to stop
    gl.store(claims, 0, is_last(claims + 1, gl.num_programs(0)))


@gluon.jit
def _receive_tile(shared: Shared, turn: gl.tensor) -> tuple:
    stage = receive(shared.q.channel, turn)
    f: gl.tuple = ()
    for field in gl.static_range(_FIELDS):
        f += (gl.sum(shared.notes.index(stage * _FIELDS + field).load(gl.BlockedLayout([1], [32], [4], [0])), 0),)
    return stage, Tile(f[0], f[1], f[2], f[3], f[4], f[5], f[6])


@gluon.jit
def _consume(
    shared: Shared, out: Rows, lse: gl.tensor, extent: Extent, bounds: gl.tuple, options: Options, ME: gl.constexpr
) -> None:
    QUERY_STAGES: gl.constexpr = shared.q.channel.full.shape[0]
    PACK: gl.constexpr = out.boxes.block_type.shape[3]
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    WIDE: gl.constexpr = shared.k.tiles.shape[2] > 128
    turn, key_turn = 0, 0
    stage, tile = _receive_tile(shared, turn)
    while tl.condition(tile.queries > 0, disable_licm=WIDE):  # or hoisted addresses would spill
        q, first_row = shared.q.tiles.index(stage * 2 + ME), (tile.block * 2 + ME) * 64
        window, blocks = _blocks(tile, bounds, PACK, KEYS)
        sight, storing = (tile, window, first_row), (shared.q.channel, turn) if QUERY_STAGES > 1 else None
        result = attend(q, (shared.k, shared.v), key_turn, sight, options, blocks, PACK, bounds[0] is not None, storing)
        q.store(result[0].to(q.dtype))
        fence_async_shared()
        store_rows(out, _query_corner(out, tile, first_row), q)
        if lse is not None:
            row = first_row + gl.arange(0, 64, result[1].type.layout)
            _, at, real = locate(extent, tile, gl.where(out.batch_rows > 0, tile.sequence, 0), row, PACK)
            gl.store(lse + at, result[1], real)
        if QUERY_STAGES == 1:
            tma.store_wait(0)
            release(shared.q.channel, turn)
        turn, key_turn = turn + 1, key_turn + blocks[1]
        stage, tile = _receive_tile(shared, turn)
    tma.store_wait(0)


_SIZES = ["q_step", "out_step", "k_step", "v_step", "tiles", "pages", "table_stride", "packs_a_head", "left", "right"]


@gluon.jit(do_not_specialize=[*Extent._fields, *_SIZES])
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
    DIM: gl.constexpr,
    PAGE: gl.constexpr,
    KEYS: gl.constexpr,
    QUERY_STAGES: gl.constexpr,
    KEY_STAGES: gl.constexpr,
) -> None:
    options = given
    shared = Shared(
        open_stream(q.dtype, [QUERY_STAGES * 2, 64, DIM], QUERY_STAGES, 2),
        gl.allocate_shared_memory(gl.int32, [QUERY_STAGES * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        open_stream(q.dtype, [KEY_STAGES, KEYS, DIM], KEY_STAGES, 2),
        open_stream(q.dtype, [KEY_STAGES, KEYS, DIM], KEY_STAGES, 2),
    )
    admit_next_kernel()
    await_inputs()
    extent = Extent(sequences, q_rows, k_rows, packs, cached_keys)
    sources, results = (Rows(q, q_step), Rows(k, k_step), Rows(v, v_step)), Rows(out, out_step)
    work = extent, plan, kv_lens, claims, tiles, packs_a_head
    gl.warp_specialize(
        [
            (_consume, (shared, results, lse, extent, (left, right), options, 0)),
            (_consume, (shared, results, lse, extent, (left, right), options, 1)),
            (_produce, (shared, sources, work, (page_table, table_stride, pages), (left, right), PAGE)),
        ],
        [4, 1],
        [232, 40],
    )
