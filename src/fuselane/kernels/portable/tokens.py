"""The two ends of a decode step, where torch's kernels are slow for a few rows: from ids to rows, and back."""

import triton
import triton.language as tl
from torch import Tensor

from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, launch


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    """table[index], for a contiguous matrix and indices that lie within it."""
    width = table.shape[1]
    out, block = table.new_empty(len(index), width), min(triton.next_power_of_2(width), 4096)
    launch(_take_rows, len(index), table.device, table, index, out, width, block)
    return out


@triton.jit
def _take_rows(table: tl.tensor, index: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    admit_next_kernel()
    await_inputs()
    table += tl.load(index + tl.program_id(0)).to(tl.int64) * WIDTH
    out += tl.program_id(0).to(tl.int64) * WIDTH
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        tl.store(out + column, tl.load(table + column, column < WIDTH), column < WIDTH)


def first_largest(x: Tensor, out: Tensor) -> Tensor:
    """Write to `out` the place of the first largest value in each contiguous row of `x`."""
    block = min(triton.next_power_of_2(x.shape[1]), 16384)
    launch(_first_largest, len(x), x.device, x, out, x.shape[1], block, num_warps=max(block // 1024, 1))
    return out


@triton.jit
def _first_largest(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    admit_next_kernel()
    await_inputs()
    x += tl.program_id(0).to(tl.int64) * WIDTH
    lane = tl.arange(0, BLOCK)
    peaks, starts = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in tl.range(0, WIDTH, BLOCK, num_stages=3):
        values = tl.load(x + first + lane, first + lane < WIDTH, float("-inf")).to(tl.float32)
        higher = values > peaks  # never true of NaN, so a row of them still gives a valid place
        peaks, starts = tl.where(higher, values, peaks), tl.where(higher, first, starts)
    tl.store(out + tl.program_id(0), tl.min(tl.where(peaks == tl.max(peaks), starts + lane, WIDTH)))
