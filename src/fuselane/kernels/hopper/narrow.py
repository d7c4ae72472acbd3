"""The attention loop for up to 16 rows of queries, which would leave wgmma's tiles nearly empty.

Keys take the long side of the smaller tensor core instruction instead. Each warp keeps a softmax of its own over 16
keys of every block, so the warps exchange nothing until the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from fuselane.kernels.hopper.channel import Stream, receive, release, release_after_loads
from fuselane.kernels.hopper.columns import nbytes
from fuselane.kernels.hopper.dialect import reinterpret, relabel
from fuselane.kernels.hopper.recode import as_pairs, part_pairs
from fuselane.kernels.parts.fp8 import leading_bit, widen
from fuselane.kernels.parts.options import Options, Pairs, drop, score, softmax_scale
from fuselane.kernels.parts.softmax import NO_PEAK, absorb, absorb_parts
from fuselane.kernels.parts.visibility import hide

WARPS = gl.constexpr(8)
KEYS = gl.constexpr(16 * WARPS.value)


@gluon.constexpr_function
def parts_layout(dim: int) -> gl.BlockedLayout:
    """For [rows, warps, dim]: a warp has a row, and a thread all the parts of its own columns."""
    return gl.BlockedLayout([1, 1, dim // 32], [1, 1, 32], [WARPS.value, 1, 1], [2, 1, 0])


@gluon.jit
def _deal(
    block: gl.shared_memory_descriptor, queries: gl.tensor, mma: gl.constexpr, KEY: gl.constexpr, COLUMN: gl.constexpr
) -> gl.tensor:
    """Each warp's 16 keys or values as the left operand, with the keys along axis KEY and the rest along COLUMN.

    They get the queries' dtype and width. From FP8, the even columns come first, and then the odd ones.
    """
    left: gl.constexpr = gl.DotOperandLayout(0, mma, 2)
    DIM: gl.constexpr = queries.shape[1]
    source = as_pairs(block, DIM) if block.dtype.is_fp8() else block
    WIDTH: gl.constexpr = source.shape[1]
    like = gl.zeros([WARPS, 16, WIDTH] if KEY == 1 else [WARPS, WIDTH, 16], gl.int16, left).permute([0, KEY, COLUMN])
    dealt = source.load(like.reshape([KEYS, WIDTH]).type.layout)
    if block.dtype.is_fp8():
        even, odd = part_pairs(dealt)
        dealt = gl.join(widen(even, queries.dtype), widen(odd, queries.dtype)).permute([0, 2, 1])
    return relabel(dealt.reshape([WARPS, 16, DIM]).permute([0, KEY, COLUMN]), left)


@gluon.jit
def attend_by_warp(
    queries: gl.tensor, streams: gl.tuple, turn: gl.tensor, sight: gl.tuple, options: Options, GROUP: gl.constexpr
) -> tuple:
    """Each warp's sums [warps, dim, rows], and its peaks and totals [warps * rows]. The last keys stay reserved."""
    k, v = streams
    tile, window, segment, left = sight
    ROWS: gl.constexpr = queries.shape[0]
    DIM: gl.constexpr = queries.shape[1]
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    right: gl.constexpr = gl.DotOperandLayout(1, mma, 2)
    unit = 1.0
    if k.tiles[0].dtype.is_fp8():  # which widens to fp16 in one instruction, and to bf16 in four
        if queries.dtype == gl.bfloat16:  # times its scale's power of two, a query is about as large as a score
            unit = leading_bit(options.scale)
        queries = (widen(queries, gl.float32) * unit).to(gl.float16)
        queries = queries.reshape([ROWS, DIM // 2, 2]).permute([0, 2, 1]).reshape([ROWS, DIM])
    columns = gl.convert_layout(queries.permute([1, 0]), gl.SliceLayout(0, right))[None, :, :]
    columns = gl.broadcast(columns, gl.zeros([WARPS, DIM, ROWS], columns.dtype, right))[0]

    # The softmax sees one matrix of 16 columns, in which each warp has its own copy of the rows.
    no_products = gl.zeros([WARPS, 16, ROWS], gl.float32, mma)
    flat: gl.constexpr = no_products.permute([0, 2, 1]).reshape([WARPS * ROWS, 16]).type.layout
    row, column = gl.arange(0, WARPS * ROWS, gl.SliceLayout(1, flat)), gl.arange(0, 16, gl.SliceLayout(0, flat))
    query, head = row % ROWS // GROUP, (tile.pack * GROUP + row % ROWS % GROUP)[:, None]
    total = gl.zeros([WARPS * ROWS], gl.float32, gl.SliceLayout(1, flat))
    sums, peak = gl.zeros([WARPS, DIM, ROWS], gl.float32, mma), total + NO_PEAK
    end = segment.first_block + segment.blocks
    for block in range(segment.first_block, end):
        first_key = block * KEYS + (row // ROWS * 16)[:, None]
        pairs = Pairs(tile, head, query[:, None], first_key + column[None, :])
        products = mma_v2(_deal(k.tiles[0].index(receive(k.channel, turn)), queries, mma, 1, 2), columns, no_products)
        products = products.permute([0, 2, 1]).reshape([WARPS * ROWS, 16]) * (1 / unit)
        scores, _ = score(products, options, pairs, columns.dtype)
        scores = hide(scores, window, query, first_key, column, left is not None)
        weights, decay, peak, total = absorb(scores, peak, total, softmax_scale(options))
        p = drop(weights, options, pairs).to(columns.dtype).reshape([WARPS, ROWS, 16]).permute([0, 2, 1])
        sums *= gl.convert_layout(decay.reshape([WARPS, ROWS]), gl.SliceLayout(1, mma), assert_trivial=True)[:, None, :]
        values = _deal(v.tiles[0].index(receive(v.channel, turn)), queries, mma, 2, 1)
        sums = mma_v2(values, gl.convert_layout(p, right), sums)
        release_after_loads(v.channel, turn)
        release(k.channel, turn, block < end - 1)
        turn += 1
    if k.tiles[0].dtype.is_fp8():
        sums = sums.reshape([WARPS, 2, DIM // 2, ROWS]).permute([0, 2, 1, 3]).reshape([WARPS, DIM, ROWS])
    return sums, peak, total


@gluon.jit
def absorb_warps(state: gl.tuple, warps: gl.tuple, k: Stream, turn: gl.tensor) -> tuple:
    """Add the warps' results to `state`, and release the turn's keys.

    The sums meet where those keys lay, since memory of their own would leave no room for another kernel.
    """
    sums, peak, total = warps
    DIM: gl.constexpr = sums.shape[1]
    ROWS: gl.constexpr = sums.shape[2]
    parts: gl.constexpr = parts_layout(DIM)
    unconflicted: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
    stage = k.tiles[0].index(turn % k.tiles[0].shape[0])
    ROOM: gl.constexpr = nbytes((stage,)) // (4 * sums.numel)
    if ROOM > 0:
        meeting = reinterpret(stage, gl.float32, [ROOM, WARPS * ROWS, DIM], unconflicted).index(0)
    else:
        meeting = gl.allocate_shared_memory(gl.float32, [WARPS * ROWS, DIM], unconflicted)
    meeting.store(sums.permute([0, 2, 1]).reshape([WARPS * ROWS, DIM]))
    peak = gl.convert_layout(peak.reshape([WARPS, ROWS]).permute([1, 0]), gl.SliceLayout(2, parts))
    total = gl.convert_layout(total.reshape([WARPS, ROWS]).permute([1, 0]), gl.SliceLayout(2, parts))
    like = gl.zeros([ROWS, WARPS, DIM], gl.float32, parts).permute([1, 0, 2]).reshape([WARPS * ROWS, DIM])
    sums = meeting.load(like.type.layout).reshape([WARPS, ROWS, DIM]).permute([1, 0, 2])
    release_after_loads(k.channel, turn)
    sums = gl.convert_layout(sums, parts, assert_trivial=True)
    return absorb_parts(state, sums, peak[:, :, None], total[:, :, None], 1.0)
