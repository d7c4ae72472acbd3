"""A producer sends blocks of keys and values, and for prefill a warpgroup folds them into 64 rows.

Both sides take `blocks` as (first, count, clear_start, clear_end). Those from clear_start to clear_end need no mask.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from fuselane.kernels.hopper.channel import Stream, open_channel, receive, release, reserve, send
from fuselane.kernels.hopper.rows import Rows, corner, load_rows
from fuselane.kernels.parts.options import Options, Pairs, conclude, drop, score, softmax_scale
from fuselane.kernels.parts.softmax import NO_PEAK, absorb, log_sum_exp, normalizer
from fuselane.kernels.parts.tiles import Tile, clamp
from fuselane.kernels.parts.visibility import hide


@gluon.jit
def open_stream(dtype: gl.constexpr, shape: gl.tuple, STAGES: gl.constexpr, READERS: gl.constexpr) -> Stream:
    return Stream(gl.allocate_shared_memory(dtype, shape, gl.NVMMASharedLayout(128, 16)), open_channel(STAGES, READERS))


@gluon.jit
def _look_up(paging: gl.tuple, tile: Tile, key: gl.tensor, PAGE: gl.constexpr, KEYS: gl.constexpr) -> tuple:
    """The page table's entries for the block at `key`, unchecked."""
    entries: gl.tuple = ()
    if PAGE is not None:
        table = paging[0] + tile.sequence.to(gl.int64) * paging[1] + key // PAGE
        for i in gl.static_range(max(KEYS // PAGE, 1)):
            entries += (gl.load(table + i, (key >= 0) & (key + i * PAGE < tile.keys), 0),)
    return entries


@gluon.jit
def _send_block(
    stream: Stream,
    turn: gl.tensor,
    x: Rows,
    tile: Tile,
    place: gl.tuple,
    entries: gl.tuple,
    PAGE: gl.constexpr,
    ONCE: gl.constexpr,
) -> None:
    key, head, pages = place
    corners: gl.tuple = ()
    if PAGE is None:
        corners += (corner(x, tile.sequence, tile.k_start, tile.keys, key, head),)
    else:
        for i in gl.static_range(len(entries)):
            filled = clamp(tile.keys - (key // PAGE + i) * PAGE, 0, PAGE)
            corners += (corner(x, clamp(entries[i], 0, pages - 1), 0, filled, key % PAGE, head),)
    stage = reserve(stream.channel, turn)
    landed = send(stream.channel, stage, stream.tiles.shape[1] * stream.tiles.shape[2] * 2)
    load_rows(x, corners, landed, stream.tiles.index(stage), ONCE)


@gluon.jit
def send_blocks(
    streams: gl.tuple,
    turn: gl.tensor,
    sources: gl.tuple,
    paging: gl.tuple,
    tile: Tile,
    head: gl.tensor,
    blocks: gl.tuple,
    STEP: gl.constexpr,
    PAGE: gl.constexpr,
    ONCE: gl.constexpr = False,
) -> None:
    """Going up or down by STEP. ONCE says that no other tile reads these blocks."""
    KEYS: gl.constexpr = streams[0].tiles.shape[1]
    key = blocks[0] * KEYS
    entries = _look_up(paging, tile, key, PAGE, KEYS)
    for i in range(blocks[1]):
        upcoming = _look_up(paging, tile, key + STEP * KEYS, PAGE, KEYS)  # a block ahead, to hide the wait for it
        for side in gl.static_range(2):
            _send_block(streams[side], turn + i, sources[side], tile, (key, head, paging[2]), entries, PAGE, ONCE)
        key, entries = key + STEP * KEYS, upcoming


@gluon.jit
def _start_scores(q: gl.tensor, k: Stream, turn: gl.tensor, unused: gl.tensor) -> gl.tensor:
    keys = k.tiles.index(receive(k.channel, turn))
    return warpgroup_mma(q, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def attend(
    q: gl.tensor,
    streams: gl.tuple,
    turn: gl.tensor,
    sight: gl.tuple,
    options: Options,
    blocks: gl.tuple,
    PACK: gl.constexpr,
    SLIDES: gl.constexpr,
    storing: gl.tuple,
) -> tuple:
    """The output [64, dim] and log-sum-exp for `q`, going down the blocks.

    `sight` is the tile, its window, and the first of these rows in it.
    `storing` is a channel and a turn: the turn before it is still being copied out, and is released on the way.
    """
    k, v = streams
    tile, window, first_row = sight
    block, count, clear_start, clear_end = blocks
    KEYS: gl.constexpr = k.tiles.shape[1]
    DIM: gl.constexpr = k.tiles.shape[2]
    by_row: gl.constexpr = gl.SliceLayout(1, mma_layout(KEYS))
    by_sum_row: gl.constexpr = gl.SliceLayout(1, mma_layout(DIM))
    operand: gl.constexpr = gl.DotOperandLayout(0, mma_layout(DIM), 2)
    unused = gl.zeros([64, KEYS], gl.float32, mma_layout(KEYS))

    pending = _start_scores(q, k, turn, unused)
    query = first_row // PACK + gl.arange(0, 64, by_row) // PACK
    column = gl.arange(0, KEYS, gl.SliceLayout(0, mma_layout(KEYS)))
    head = tile.pack if PACK == 1 else tile.pack * PACK + gl.arange(0, 64, by_row)[:, None] % PACK
    pairs, scale = Pairs(tile, head, query[:, None], block * KEYS + column[None, :]), softmax_scale(options)
    products = warpgroup_mma_wait(0, (pending,))
    release(k.channel, turn)
    scores, _ = score(products, options, pairs, q.dtype)
    scores = hide(scores, window, query, block * KEYS, column, SLIDES)
    total = gl.zeros([64], gl.float32, by_row)
    weights, decay, peak, total = absorb(scores, total + NO_PEAK, total, scale)
    p = gl.convert_layout(drop(weights, options, pairs).to(q.dtype), operand)
    sums = gl.zeros([64, DIM], gl.float32, mma_layout(DIM))
    if storing is not None:
        tma.store_wait(0)
        release(storing[0], storing[1] - 1, storing[1] > 0)

    # The next block's scores and this block's sums are issued together, and the sums decay in between.
    for _block in range(1, count):
        block -= 1
        next_scores = _start_scores(q, k, turn + 1, unused)
        sums *= gl.convert_layout(decay, by_sum_row)[:, None]
        next_sums = warpgroup_mma(p, v.tiles.index(receive(v.channel, turn)), sums, is_async=True)
        products = warpgroup_mma_wait(1, (next_scores,))
        release(k.channel, turn + 1)
        pairs = Pairs(tile, head, query[:, None], block * KEYS + column[None, :])
        scores, _ = score(products, options, pairs, q.dtype)
        if block >= clear_end or (SLIDES and block < clear_start):
            scores = hide(scores, window, query, block * KEYS, column, SLIDES)
        weights, decay, peak, total = absorb(scores, peak, total, scale)
        sums, p = warpgroup_mma_wait(0, (next_sums, p))  # naming p keeps its registers intact until now
        release(v.channel, turn)
        p = gl.convert_layout(drop(weights, options, pairs).to(q.dtype), operand)
        turn += 1

    sums *= gl.convert_layout(decay, by_sum_row)[:, None]
    last_sums = warpgroup_mma(p, v.tiles.index(receive(v.channel, turn)), sums, is_async=True)
    factor = gl.convert_layout(normalizer(total), by_sum_row)
    sums, p = warpgroup_mma_wait(0, (last_sums, p))
    release(v.channel, turn)
    lse = gl.convert_layout(log_sum_exp(peak, total, scale), by_sum_row)
    head = tile.pack * PACK + gl.arange(0, 64, by_sum_row) % PACK
    return conclude(sums * factor[:, None], lse, options, head, True)
