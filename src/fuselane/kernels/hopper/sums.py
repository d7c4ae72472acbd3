"""The passes before and after Hopper's backward kernel, which adds the queries' gradients into fp32 sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuselane.kernels.hopper.rows import addressable
from fuselane.kernels.parts.tensors import Strided, elements, offset, padded, read_rows, strided, write_rows
from fuselane.kernels.problems import Backward
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, launch

_ELEMENTS = 4096  # to a program


def start_sums(q: Tensor, given: Backward) -> tuple[Tensor, Tensor, Tensor]:
    """Zeroed sums shaped like q, each row's delta, and `d_out` in a form that the copy engine can address."""
    sums, delta = q.new_empty(q.shape, dtype=torch.float32), given.lse.new_empty(given.lse.shape)
    copy = None if addressable(given.d_out) else q.new_empty(given.d_out.shape)
    width = padded(max(q.shape[3], given.out.shape[3]))
    rows = _ELEMENTS // width
    tensors = strided(given.out), strided(given.d_out), given.d_lse, strided(sums), delta, copy
    launch(_start, len(q) * -(-q.shape[1] * q.shape[2] // rows), q.device, *tensors, *q.shape[1:3], rows, width)
    return sums, delta, given.d_out if copy is None else copy


def finish_sums(sums: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    d_q = sums.new_empty(sums.shape, dtype=dtype)
    launch(_finish, -(-sums.numel() // _ELEMENTS), sums.device, sums, d_q, sums.numel() // 8, scale, _ELEMENTS)
    return d_q


@triton.jit(do_not_specialize=["queries", "heads"])
def _start(
    out: Strided,
    d_out: Strided,
    d_lse: tl.tensor,
    sums: Strided,
    delta: tl.tensor,
    copy: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    admit_next_kernel()
    await_inputs()
    blocks = tl.cdiv(queries * heads, ROWS)
    batch, row = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    query, head, column = row // heads, row % heads, tl.arange(0, WIDTH)
    place = batch * queries * heads + row, (batch * heads + head) * queries + query, query < queries
    outputs = read_rows(out, offset(out, batch, query, head), place[2], column)
    d_outputs = read_rows(d_out, offset(d_out, batch, query, head), place[2], column)
    write_rows(sums.base, tl.zeros([ROWS, WIDTH], tl.float32), place, column, elements(sums, sums.width))
    if copy is not None:
        write_rows(copy, d_outputs, place, column, elements(out, out.width))
    deltas = tl.sum(outputs.to(tl.float32) * d_outputs.to(tl.float32), 1)
    if d_lse is not None:
        deltas -= tl.load(d_lse + place[1], place[2])
    tl.store(delta + place[1], deltas, place[2])


@triton.jit(do_not_specialize=["eights"])
def _finish(sums: tl.tensor, d_q: tl.tensor, eights: tl.tensor, scale: tl.tensor, BLOCK: tl.constexpr) -> None:
    admit_next_kernel()
    await_inputs()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present = at < eights.to(tl.int64) * 8
    tl.store(d_q + at, tl.load(sums + at, present) * scale, present)
