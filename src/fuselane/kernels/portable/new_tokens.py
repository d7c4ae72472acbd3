"""Rotary embeddings, alone or on the way into a KV cache. A program moves a block of one token's heads."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fuselane.kernels.parts.tensors import Strided, elements, offset, padded, strided
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, launch

_BLOCK, _WARPS = 1024, 2  # elements to a program: 16 bytes of each half of a head to a thread


def rotate(tokens: Any) -> tuple[Tensor]:
    x, cu_seqlens = tokens.q, tokens.cu_seqlens
    out, (batch, length, heads, dim) = x if tokens.inplace else x.new_empty(x.shape), x.shape
    block, width = _tile(dim)
    if x.numel():
        launch(
            *(_rotate, batch * length * -(-heads // block), x.device),
            *(strided(x), strided(out), _angles(tokens.cos), _angles(tokens.sin), tokens.starts, cu_seqlens),
            *(length, heads, len(tokens.cos), 0 if cu_seqlens is None else len(cu_seqlens) - 1),
            *(-1.0 if tokens.conjugate else 1.0, tokens.interleaved, block, width),
            num_warps=_WARPS,
        )
    return (out,)


def append(tokens: Any) -> tuple[Tensor | None, Tensor | None, Tensor]:
    q, table, lengths = tokens.new_results()
    batch, (pages, page_size, kv_heads, dim), given = len(lengths), tokens.k_pages.shape, tokens.page_table
    queries, heads = (0, 0) if q is None else q.shape[1:3]
    new, entries = 0 if tokens.k is None else tokens.k.shape[1], 0 if table is None else table.shape[1]
    block, width = _tile(max(dim, tokens.v_pages.shape[3]) if new else 1)
    each = queries * -(-heads // block) + 2 * new * -(-kv_heads // block) + max(-(-entries // _BLOCK), 1)
    turning = [None] * 4 if q is None else [strided(tokens.q), strided(q), _angles(tokens.cos), _angles(tokens.sin)]
    storing = [strided(x) if new else None for x in (tokens.k, tokens.v, tokens.k_pages, tokens.v_pages)]
    if batch:
        launch(
            *(_append, batch * each, lengths.device),
            *turning,
            *storing,
            *(tokens.starts, given, tokens.rows, tokens.padding, table, lengths),
            *(each, queries, heads, new, kv_heads, 0 if q is None else len(tokens.cos), int(tokens.advancing)),
            *(pages, page_size, *((pages, 1, 0) if given is None else (*given.shape, given.stride(0)))),
            *(entries, tokens.page_step, tokens.row_step, tokens.interleaved and q is not None, block, width, _BLOCK),
            num_warps=_WARPS,
        )
    return q, table, lengths


def _tile(dim: int) -> tuple[int, int]:
    width = padded(dim, 64)
    return max(_BLOCK // width, 1), width


def _angles(x: Tensor) -> Strided:
    return Strided(x, 0, x.stride(0) * x.itemsize, 0, x.stride(1), x.shape[1] * x.itemsize)


@triton.jit(do_not_specialize=["length", "heads", "angles", "sequences"])
def _rotate(
    x: Strided,
    out: Strided,
    cos: Strided,
    sin: Strided,
    starts: tl.tensor,
    cu_seqlens: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    angles: tl.tensor,
    sequences: tl.tensor,
    sign: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    admit_next_kernel()
    await_inputs()
    row, head = _token_and_heads(tl.program_id(0), heads, HEADS)
    batch, token = row // length, row % length
    position = token.to(tl.int64)
    if cu_seqlens is not None:
        position = _ragged_position(position, cu_seqlens, starts, sequences)
    elif starts is not None:
        position += tl.load(starts + batch)
    source, target = offset(x, batch, token, head), offset(out, batch, token, head)
    _move(x, source, out, target, head < heads, cos, sin, _nearest(position, angles), sign, INTERLEAVED, WIDTH)


@triton.jit
def _ragged_position(token: tl.tensor, cu_seqlens: tl.tensor, starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(cu_seqlens + middle) <= token
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first, end = tl.load(cu_seqlens + low, sequences > 0, 0), tl.load(cu_seqlens + high, sequences > 0, 0)
    position = token - first
    if starts is not None:
        position += tl.load(starts + low, sequences > 0, 0)
    return tl.where((first <= token) & (token < end), position, 0)


_COUNTS = ["each", "queries", "heads", "new", "kv_heads", "angles", "advancing", "pages", "page_size"]
_COUNTS += ["table_rows", "columns", "table_stride", "entries", "page_step", "row_step"]


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=["starts", "table", "rows", "padding"])
def _append(
    q: Strided,
    q_out: Strided,
    cos: Strided,
    sin: Strided,
    k: Strided,
    v: Strided,
    k_pages: Strided,
    v_pages: Strided,
    starts: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    padding: tl.tensor,
    table_out: tl.tensor,
    lengths: tl.tensor,
    each: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    new: tl.tensor,
    kv_heads: tl.tensor,
    angles: tl.tensor,
    advancing: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    table_rows: tl.tensor,
    columns: tl.tensor,
    table_stride: tl.tensor,
    entries: tl.tensor,
    page_step: tl.tensor,
    row_step: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """A sequence has `each` programs: for its queries, its keys, its values, and last its length and page table."""
    admit_next_kernel()
    await_inputs()
    sequence, job = tl.program_id(0) // each, tl.program_id(0) % each
    q_jobs, k_jobs = queries * tl.cdiv(heads, HEADS), new * tl.cdiv(kv_heads, HEADS)
    start, row = tl.load(starts + sequence).to(tl.int64), sequence.to(tl.int64)
    if rows is not None:
        row = tl.load(rows + sequence).to(tl.int64)
    capacity = tl.where((row >= 0) & (row < table_rows), columns.to(tl.int64) * page_size, 0)

    if job < q_jobs:
        if q is not None:
            token, head = _token_and_heads(job, heads, HEADS)
            source, target = offset(q, sequence, token, head), offset(q_out, sequence, token, head)
            angle = _nearest(start + token * advancing, angles)
            _move(q, source, q_out, target, head < heads, cos, sin, angle, 1.0, INTERLEAVED, WIDTH)
    elif job < q_jobs + 2 * k_jobs:
        if k is not None:
            token, head = _token_and_heads((job - q_jobs) % k_jobs, kv_heads, HEADS)
            page, line = _place(start + token, row, table, table_stride, capacity, pages, page_size)
            present, angle = head < tl.where(page >= 0, kv_heads, 0), _nearest(start + token, angles)
            if job < q_jobs + k_jobs:
                source, target = offset(k, sequence, token, head), offset(k_pages, page, line, head)
                _move(k, source, k_pages, target, present, cos, sin, angle, 1.0, INTERLEAVED, WIDTH)
            else:
                source, target = offset(v, sequence, token, head), offset(v_pages, page, line, head)
                _move(v, source, v_pages, target, present, None, None, angle, 1.0, INTERLEAVED, WIDTH)
    else:
        part, length = job - q_jobs - 2 * k_jobs, tl.minimum(tl.maximum(start + new, 0), capacity)
        entry = part.to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
        if padding is None:
            position = entry * page_size
        else:
            skipped = tl.minimum(tl.maximum(tl.load(padding + sequence).to(tl.int64), 0), capacity)
            position, length = skipped + entry, tl.maximum(length - skipped, 0)
        tl.store(lengths + sequence, length.to(tl.int32), part == 0)
        if table_out is not None:
            ids, lines = _place(position, row, table, table_stride, capacity, pages, page_size)
            ids = tl.where(ids >= 0, ids * page_step + lines * row_step, -1)
            tl.store(table_out + sequence.to(tl.int64) * entries + entry, ids.to(tl.int32), entry < entries)


@triton.jit
def _token_and_heads(job: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr) -> tuple:
    blocks = tl.cdiv(heads, HEADS)
    return job // blocks, job % blocks * HEADS + tl.arange(0, HEADS)


@triton.jit
def _nearest(position: tl.tensor, angles: tl.tensor) -> tl.tensor:
    """A row of the angles, or -1 if they have none."""
    return tl.minimum(tl.maximum(position, 0), angles - 1)


@triton.jit
def _place(
    position: tl.tensor,
    row: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    capacity: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> tuple:
    """A position's page, or -1 if it has none, and its line there."""
    inside = (position >= 0) & (position < capacity)
    if table is None:
        page, line = tl.where(inside, row, -1), position
    else:
        near = tl.where(inside, position, 0).to(tl.uint32)  # a 64-bit division is a long routine
        column = (near // tl.maximum(page_size, 1).to(tl.uint32)).to(tl.int64)
        page = tl.load(table + row * table_stride + column, inside, -1).to(tl.int64)
        line = near.to(tl.int64) - column * page_size
    return tl.where((page >= 0) & (page < pages), page, -1), line


@triton.jit
def _move(
    x: Strided,
    source: tl.tensor,
    out: Strided,
    target: tl.tensor,
    present: tl.tensor,
    cos: Strided,
    sin: Strided,
    angle: tl.tensor,
    sign: tl.tensor,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Copy heads from the offsets `source` to `target`, turning their leading pairs if there are angles."""
    column, pair = tl.arange(0, WIDTH)[None, :], tl.arange(0, WIDTH // 2)[None, :]
    source, target, present = source[:, None], target[:, None], present[:, None]
    rest = present & (column < elements(x, x.width))
    if cos is not None:
        pairs = elements(cos, cos.width)
        known = present & (pair < tl.where(angle >= 0, pairs, 0))  # each thread loads its own angles
        c = _read(cos, angle * elements(cos, cos.row), pair, known)
        s = _read(sin, angle * elements(sin, sin.row), pair, known) * sign
        if INTERLEAVED:
            turning = present & (column < 2 * pairs)
            a, b = tl.split(tl.reshape(_read(x, source, column, turning), (source.shape[0], WIDTH // 2, 2)))
        else:
            turning = present & (pair < pairs)
            a, b = _read(x, source, pair, turning), _read(x, source, pairs + pair, turning)
        a, b = a * c - b * s, b * c + a * s
        if INTERLEAVED:
            tl.store(_at(out, target, column), tl.reshape(tl.join(a, b), (source.shape[0], WIDTH)), turning)
        else:
            tl.store(_at(out, target, pair), a, turning)
            tl.store(_at(out, target, pairs + pair), b, turning)
        rest &= ~(column < 2 * pairs)
    tl.store(_at(out, target, column), tl.load(_at(x, source, column), rest), rest)


@triton.jit
def _at(x: Strided, offsets: tl.tensor, column: tl.tensor) -> tl.tensor:
    return x.base + offsets + column.to(tl.int64) * x.column


@triton.jit
def _read(x: Strided, offsets: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In fp32 or better."""
    values = tl.load(_at(x, offsets, column), mask, 0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values
