"""The two ends of a decode step, where torch's kernels are slow for a few rows: from ids to rows, and back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuselane.kernels.counters import counters
from fuselane.kernels.parts.arrival import is_last
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, launch

NOWHERE = tl.constexpr(1 << 30)  # past every place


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
    rows, width = x.shape
    parts = -(-width // 4096)
    scratch = x.new_empty(rows * parts, dtype=torch.float32), out.new_empty(rows * parts), counters(rows, x.device)
    launch(_first_largest, rows * parts, x.device, x, out, scratch, width, 4096, parts)
    return out


@triton.jit
def leader(values: tl.tensor, places: tl.tensor) -> tuple:
    peak = tl.max(values)
    return peak, tl.min(tl.where(values == peak, places, NOWHERE))


@triton.jit
def elect(peak: tl.tensor, place: tl.tensor, scratch: tl.tuple, out: tl.tensor, PARTS: tl.constexpr) -> None:
    """Enter this program's leader. The last of a row's PARTS programs writes the place of the first best to `out`."""
    peaks, places, arrivals = scratch
    row = tl.program_id(0) // PARTS
    tl.store(peaks + tl.program_id(0), peak)
    tl.store(places + tl.program_id(0), place)
    if is_last(arrivals + row, PARTS):
        part = row * PARTS + tl.minimum(tl.arange(0, triton.next_power_of_2(PARTS)), PARTS - 1)
        _, first = leader(tl.load(peaks + part, cache_modifier=".cg"), tl.load(places + part, cache_modifier=".cg"))
        tl.store(out + row, first)


@triton.jit
def _first_largest(
    x: tl.tensor, out: tl.tensor, scratch: tl.tuple, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr
) -> None:
    admit_next_kernel()
    await_inputs()
    row, column = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row.to(tl.int64) * WIDTH + column, column < WIDTH, float("-inf")).to(tl.float32)
    peak, place = leader(tl.where(values == values, values, float("-inf")), column)  # NaN must give a valid place
    elect(peak, place, scratch, out, PARTS)
