"""Attention forward on Hopper, for dense, ragged and paged inputs.

A program stays on its processor. Its producer warp claims tiles and copies their queries, keys and values, while
warpgroups of 64 rows each compute. Keys are taken from last to first.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from fuselane.kernels.counters import counters
from fuselane.kernels.hopper.channel import Stream, open_channel, receive, release, reserve, send
from fuselane.kernels.hopper.rows import Rows, addressable, corner, describe_rows, load_rows, store_rows
from fuselane.kernels.parts.arrival import is_last
from fuselane.kernels.parts.softmax import LOG2_E, NO_PEAK, absorb, log_sum_exp, normalizer
from fuselane.kernels.parts.tiles import Extent, Tile, clamp, cut, find_tile, query_span
from fuselane.kernels.parts.visibility import UNBOUNDED, hide, key_blocks, window_of
from fuselane.kernels.problems import Attention
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, gpu_of, launch

_FIELDS = gl.constexpr(len(Tile._fields))


class Settings(NamedTuple):
    consumers: int
    keys: int
    query_stages: int
    key_stages: int
    variant: int = 0


def settings_for(padded_dim: int) -> Settings:
    return {64: Settings(3, 128, 2, 3), 128: Settings(2, 128, 2, 2), 256: Settings(2, 64, 1, 2)}[padded_dim]


def refusals(problem: Attention) -> list[str]:
    q, k, reasons = problem.q, problem.k, []
    if q.dtype not in (torch.float16, torch.bfloat16):
        reasons.append(f"it takes float16 or bfloat16, not {q.dtype}")
    if q.shape[3] > 256 or q.shape[3] % 8:
        reasons.append(f"it takes head sizes that are multiples of 8 up to 256, not {q.shape[3]}")
    if not (addressable(q) and addressable(k) and addressable(problem.v)):
        reasons.append("it takes contiguous heads on 16-byte boundaries, and batches a whole number of rows apart")
    if problem.page_table is not None and k.shape[1] not in (16, 32, 64) and k.shape[1] % 128:
        reasons.append(f"it takes pages of 16, 32, 64 or a multiple of 128, not {k.shape[1]}")
    if problem.decoding:
        reasons.append("so few queries would leave its tiles empty")
    return reasons + problem.kernel_limits()


def forward(problem: Attention) -> tuple[torch.Tensor, torch.Tensor | None]:
    q, k, table, group = problem.q, problem.k, problem.page_table, problem.group
    padded_dim = max(triton.next_power_of_2(q.shape[3]), 64)
    settings = settings_for(padded_dim)
    pack = min(group & -group, 16)  # boxes are powers of two
    page = None if table is None else k.shape[1]
    box_keys = min(page or settings.keys, settings.keys)
    tiles, plan, extent = cut(problem, 64 * settings.consumers, pack)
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
        *(problem.left, UNBOUNDED if problem.right is None else problem.right, problem.scale * LOG2_E),
        *(padded_dim, page, *settings),
        num_warps=4,
        maxnreg=512 // (settings.consumers + 1) // 8 * 8,
    )
    return out, lse


class Shared(NamedTuple):
    """A stage of `q` has a tile for each consumer, which ends by holding its output, and a note of which Tile it is."""

    q: Stream
    notes: gl.shared_memory_descriptor
    k: Stream
    v: Stream


@gluon.jit
def _blocks(tile: Tile, bounds: gl.tuple, ROWS: gl.constexpr, PACK: gl.constexpr, KEYS: gl.constexpr) -> tuple:
    """The tile's window, its last block of keys and their number, and the range of those that need no mask.

    A tile that sees nothing takes one block all the same, and masks it.
    """
    window = window_of(tile.queries, tile.keys, bounds[0], bounds[1])
    first_query, last_query = query_span(tile, ROWS, PACK)
    start, clear_start, clear_end, end = key_blocks(window, first_query, last_query, KEYS)
    return window, gl.maximum(end - 1, 0), gl.maximum(end - start, 1), clear_start, clear_end


@gluon.jit
def _query_corner(x: Rows, tile: Tile, first_row: gl.tensor) -> tuple:
    PACK: gl.constexpr = x.boxes.block_type.shape[3]
    return corner(x, tile.sequence, tile.q_start, tile.queries, first_row // PACK, tile.pack * PACK)


@gluon.jit
def _send_queries(shared: Shared, turn: gl.tensor, q: Rows, tile: Tile, CONSUMERS: gl.constexpr) -> None:
    stage = reserve(shared.q.channel, turn)
    for field in gl.static_range(_FIELDS):
        note = gl.full([1], tile[field], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        shared.notes.index(stage * _FIELDS + field).store(note)
    landed = send(shared.q.channel, stage, CONSUMERS * 64 * shared.q.tiles.shape[2] * 2)
    for consumer in gl.static_range(CONSUMERS):
        at = _query_corner(q, tile, (tile.block * CONSUMERS + consumer) * 64)
        load_rows(q, (at,), landed, shared.q.tiles.index(stage * CONSUMERS + consumer))


@gluon.jit
def _send_keys(stream: Stream, turn: gl.tensor, x: Rows, spans: gl.tuple, head: gl.tensor) -> None:
    """Each span places one box's rows: (batch or page, start, count, row)."""
    stage = reserve(stream.channel, turn)
    landed = send(stream.channel, stage, stream.tiles.shape[1] * stream.tiles.shape[2] * 2)
    corners = ()
    for i in gl.static_range(len(spans)):
        corners += (corner(x, spans[i][0], spans[i][1], spans[i][2], spans[i][3], head),)
    load_rows(x, corners, landed, stream.tiles.index(stage))


@gluon.jit
def _spans(tile: Tile, key: gl.tensor, paging: gl.tuple, PAGE: gl.constexpr, KEYS: gl.constexpr) -> tuple:
    if PAGE is None:
        return ((tile.sequence, tile.k_start, tile.keys, key),)
    else:
        table, table_stride, pages = paging
        table += tile.sequence.to(gl.int64) * table_stride + key // PAGE
        spans = ()
        for i in gl.static_range(max(KEYS // PAGE, 1)):
            count = clamp(tile.keys - (key // PAGE + i) * PAGE, 0, PAGE)
            spans += ((clamp(gl.load(table + i, count > 0, 0), 0, pages - 1), 0, count, key % PAGE),)
        return spans


@gluon.jit
def _produce(
    shared: Shared, sources: gl.tuple, work: gl.tuple, paging: gl.tuple, bounds: gl.tuple, PAGE: gl.constexpr
) -> None:
    q, k, v = sources
    extent, plan, kv_lens, claims, tiles, packs_a_head = work
    CONSUMERS: gl.constexpr = shared.q.tiles.shape[0] // shared.q.channel.full.shape[0]
    PACK: gl.constexpr = q.boxes.block_type.shape[3]
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    tile = find_tile(gl.program_id(0), extent, plan, kv_lens, 64 * CONSUMERS, PACK)
    turn, key_turn = 0, 0
    while tile.queries > 0:
        _send_queries(shared, turn, q, tile, CONSUMERS)
        _, last, count, _, _ = _blocks(tile, bounds, 64 * CONSUMERS, PACK, KEYS)
        head = tile.pack // packs_a_head
        for i in range(count):
            spans = _spans(tile, (last - i) * KEYS, paging, PAGE, KEYS)
            _send_keys(shared.k, key_turn + i, k, spans, head)
            _send_keys(shared.v, key_turn + i, v, spans, head)
        turn, key_turn = turn + 1, key_turn + count
        index = gl.num_programs(0) + gl.atomic_add(claims, 1, sem="relaxed")
        tile = find_tile(gl.minimum(index, tiles - 1), extent, plan, kv_lens, 64 * CONSUMERS, PACK)
        tile = Tile(tile[0], tile[1], gl.where(index < tiles, tile.queries, 0), tile[3], tile[4], tile[5], tile[6])
    _send_queries(shared, turn, q, tile, CONSUMERS)  # of no rows, which tells the consumers to stop
    gl.store(claims, 0, is_last(claims + 1, gl.num_programs(0)))


@gluon.jit
def _receive_tile(shared: Shared, turn: gl.tensor) -> tuple:
    stage = receive(shared.q.channel, turn)
    f = ()
    for field in gl.static_range(_FIELDS):
        f += (gl.sum(shared.notes.index(stage * _FIELDS + field).load(gl.BlockedLayout([1], [32], [4], [0])), 0),)
    return stage, Tile(f[0], f[1], f[2], f[3], f[4], f[5], f[6])


@gluon.jit
def _start_scores(q: gl.shared_memory_descriptor, k: Stream, turn: gl.tensor, unused: gl.tensor) -> gl.tensor:
    keys = k.tiles.index(receive(k.channel, turn))
    return warpgroup_mma(q, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.constexpr_function
def _named_ptx(verb: str, consumer: int) -> str:
    return f"bar.{verb} {12 + consumer}, 256; // $0"


@gluon.jit
def _named(VERB: gl.constexpr, CONSUMER: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_named_ptx(VERB, CONSUMER), "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def _consume(
    shared: Shared, out: Rows, lse: gl.tensor, extent: Extent, bounds: gl.tuple, scale: gl.tensor, ME: gl.constexpr, VARIANT: gl.constexpr
) -> None:
    QUERY_STAGES: gl.constexpr = shared.q.channel.full.shape[0]
    CONSUMERS: gl.constexpr = shared.q.tiles.shape[0] // QUERY_STAGES
    PACK: gl.constexpr = out.boxes.block_type.shape[3]
    KEYS: gl.constexpr = shared.k.tiles.shape[1]
    DIM: gl.constexpr = shared.k.tiles.shape[2]
    SLIDES: gl.constexpr = bounds[0] is not None
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    sum_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, sum_layout, 2)
    by_row: gl.constexpr = gl.SliceLayout(1, score_layout)
    by_sum_row: gl.constexpr = gl.SliceLayout(1, sum_layout)
    unused = gl.zeros([64, KEYS], gl.float32, score_layout)
    column = gl.arange(0, KEYS, gl.SliceLayout(0, score_layout))
    k, v = shared.k, shared.v

    if VARIANT & 4 and ME == CONSUMERS - 1:
        _named("arrive", 0)
    turn, key_turn = 0, 0
    stage, tile = _receive_tile(shared, turn)
    while tile.queries > 0:
        q = shared.q.tiles.index(stage * CONSUMERS + ME)
        pending = _start_scores(q, k, key_turn, unused)
        window, block, count, clear_start, clear_end = _blocks(tile, bounds, 64 * CONSUMERS, PACK, KEYS)
        first_row = (tile.block * CONSUMERS + ME) * 64
        row = gl.arange(0, 64, by_row)
        query = first_row // PACK + row // PACK
        scores = warpgroup_mma_wait(0, (pending,))
        release(k.channel, key_turn)
        scores = hide(scores, window, query, block * KEYS, column, SLIDES)
        peak, total = gl.full([64], NO_PEAK, gl.float32, by_row), gl.zeros([64], gl.float32, by_row)
        weights, decay, peak, total = absorb(scores, peak, total, scale)
        p = gl.convert_layout(weights.to(q.dtype), operand)
        sums = gl.zeros([64, DIM], gl.float32, sum_layout)
        if QUERY_STAGES > 1:  # by now the previous tile's output has left its stage
            tma.store_wait(0)
            release(shared.q.channel, turn - 1, turn > 0)

        # The next block's scores and this block's sums are issued together, so softmax overlaps the second.
        for _block in range(1, count):
            block -= 1
            if VARIANT & 4:
                _named("sync", ME)
            next_scores = _start_scores(q, k, key_turn + 1, unused)
            if VARIANT & 2:
                sums *= gl.convert_layout(decay, by_sum_row)[:, None]
            next_sums = warpgroup_mma(p, v.tiles.index(receive(v.channel, key_turn)), sums, is_async=True)
            if VARIANT & 4:
                _named("arrive", (ME + 1) % CONSUMERS)
            scores = warpgroup_mma_wait(1, (next_scores,))
            release(k.channel, key_turn + 1)
            if block >= clear_end or (SLIDES and block < clear_start):
                scores = hide(scores, window, query, block * KEYS, column, SLIDES)
            weights, decay, peak, total = absorb(scores, peak, total, scale)
            if VARIANT & 1:
                receive(shared.q.channel, turn)
            sums, p = warpgroup_mma_wait(0, (next_sums, p))  # naming p keeps its registers intact until now
            release(v.channel, key_turn)
            p = gl.convert_layout(weights.to(q.dtype), operand)
            if not VARIANT & 2:
                sums *= gl.convert_layout(decay, by_sum_row)[:, None]
            key_turn += 1
        if VARIANT & 2:
            sums *= gl.convert_layout(decay, by_sum_row)[:, None]

        last_sums = warpgroup_mma(p, v.tiles.index(receive(v.channel, key_turn)), sums, is_async=True)
        if lse is not None:
            head = (tile.sequence * (out.batch_rows > 0)).to(gl.int64) * extent.packs + tile.pack
            at = (head * PACK + row % PACK) * extent.q_rows + tile.q_start + query
            gl.store(lse + at, log_sum_exp(peak, total), query < tile.queries)
        factor = gl.convert_layout(normalizer(total), by_sum_row)
        sums, p = warpgroup_mma_wait(0, (last_sums, p))
        release(v.channel, key_turn)
        q.store((sums * factor[:, None]).to(q.dtype))
        fence_async_shared()
        store_rows(out, _query_corner(out, tile, first_row), q)
        if QUERY_STAGES == 1:
            tma.store_wait(0)
            release(shared.q.channel, turn)
        turn, key_turn = turn + 1, key_turn + 1
        stage, tile = _receive_tile(shared, turn)
    tma.store_wait(0)


@gluon.jit
def _stream(dtype: gl.constexpr, shape: gl.tuple, STAGES: gl.constexpr, READERS: gl.constexpr) -> Stream:
    return Stream(gl.allocate_shared_memory(dtype, shape, gl.NVMMASharedLayout(128, 16)), open_channel(STAGES, READERS))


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
    scale: gl.tensor,
    DIM: gl.constexpr,
    PAGE: gl.constexpr,
    CONSUMERS: gl.constexpr,
    KEYS: gl.constexpr,
    QUERY_STAGES: gl.constexpr,
    KEY_STAGES: gl.constexpr,
    VARIANT: gl.constexpr,
) -> None:
    shared = Shared(
        _stream(q.dtype, [QUERY_STAGES * CONSUMERS, 64, DIM], QUERY_STAGES, CONSUMERS),
        gl.allocate_shared_memory(gl.int32, [QUERY_STAGES * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        _stream(q.dtype, [KEY_STAGES, KEYS, DIM], KEY_STAGES, CONSUMERS),
        _stream(q.dtype, [KEY_STAGES, KEYS, DIM], KEY_STAGES, CONSUMERS),
    )
    admit_next_kernel()
    await_inputs()
    extent = Extent(sequences, q_rows, k_rows, packs, cached_keys)
    sources, work = (Rows(q, q_step), Rows(k, k_step), Rows(v, v_step)), (extent, plan, kv_lens, claims, tiles, packs_a_head)
    results = Rows(out, out_step)
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (shared, results, lse, extent, (left, right), scale, 0, VARIANT)),
                (_consume, (shared, results, lse, extent, (left, right), scale, 1, VARIANT)),
                (_produce, (shared, sources, work, (page_table, table_stride, pages), (left, right), PAGE)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, results, lse, extent, (left, right), scale, 0, VARIANT)),
                (_consume, (shared, results, lse, extent, (left, right), scale, 1, VARIANT)),
                (_consume, (shared, results, lse, extent, (left, right), scale, 2, VARIANT)),
                (_produce, (shared, sources, work, (page_table, table_stride, pages), (left, right), PAGE)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
