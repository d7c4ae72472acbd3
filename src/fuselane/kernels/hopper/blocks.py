"""A producer warp sends a tile's blocks of keys and values, from a tensor or from pages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fuselane.kernels.hopper.channel import Stream, open_channel, reserve, send
from fuselane.kernels.hopper.columns import allocate, nbytes, pick
from fuselane.kernels.hopper.rows import Rows, corner, load_rows
from fuselane.kernels.parts.tiles import Tile, clamp


@gluon.jit
def open_stream(
    dtype: gl.constexpr, STAGES: gl.constexpr, KEYS: gl.constexpr, DIM: gl.constexpr, READERS: gl.constexpr
) -> Stream:
    return Stream(allocate(dtype, STAGES, KEYS, DIM), open_channel(STAGES, READERS))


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
    block = pick(stream.tiles, stage)
    load_rows(x, corners, send(stream.channel, stage, nbytes(block)), block, ONCE)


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
    """`blocks` is the first and their number, going by STEP. ONCE says that no other tile reads them."""
    KEYS: gl.constexpr = streams[0].tiles[0].shape[1]
    key = blocks[0] * KEYS
    entries = _look_up(paging, tile, key, PAGE, KEYS)
    for i in range(blocks[1]):
        upcoming = _look_up(paging, tile, key + STEP * KEYS, PAGE, KEYS)  # a block ahead, to hide the wait for it
        for side in gl.static_range(2):
            _send_block(streams[side], turn + i, sources[side], tile, (key, head, paging[2]), entries, PAGE, ONCE)
        key, entries = key + STEP * KEYS, upcoming
