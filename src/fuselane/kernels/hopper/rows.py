"""Copying rows of q, k, v or the output, clipped at the end of their sequence or page rather than of the tensor.

Whatever lies beyond may be NaN, or another sequence's output. The copy engine clips only at a descriptor's edge, so
ours has 2^30 rows, and two more axes shift it until its last row is the last real one. Its addresses wrap at 2^64,
which lets the first of those axes step back by 2^30 rows.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fuselane.kernels.hopper.dialect import async_add, async_store, copyable, describe, reinterpret
from fuselane.kernels.hopper.eviction import load_box

_BOX_BYTES = 128  # a box is one swizzle pattern wide, so that boxes of few rows stack into a tile
_EDGE = gl.constexpr(1 << 30)


class Rows(NamedTuple):
    """A tensor [batch or page, row, head, dim]."""

    boxes: gl.tensor
    batch_rows: gl.tensor  # the first stride, counted in rows


def addressable(x: Tensor) -> bool:
    batch, row = x.stride()[:2]
    return copyable(x) and 0 < row < 1 << 34 and batch % row == 0 and (len(x) - 1) * batch // row + x.shape[1] < 1 << 30


def describe_rows(x: Tensor, rows: int, heads: int) -> tuple[TensorDescriptor, int]:
    """The fields of `Rows`, for boxes of `rows` by `heads`."""
    batch, row, head, _ = x.stride()
    shape, strides = [_EDGE.value + 1, _EDGE.value, _EDGE.value, *x.shape[2:]], [(1 << 34) - row, row, row, head, 1]
    return describe(x, [1, 1, rows, heads, _BOX_BYTES // x.itemsize], shape, strides), batch // row if len(x) > 1 else 0


@gluon.jit
def corner(x: Rows, batch: gl.tensor, start: gl.tensor, count: gl.tensor, row: gl.tensor, head: gl.tensor) -> tuple:
    """The first four coordinates of `row` among the `count` rows from `start`."""
    return _EDGE, batch * x.batch_rows + start + count, _EDGE - count + row, head


@gluon.jit
def _as_boxes(tile: gl.shared_memory_descriptor, x: Rows) -> gl.shared_memory_descriptor:
    """A tile [rows, dim] as the boxes that make it up: down its first columns, then down the next."""
    BOX: gl.constexpr = x.boxes.block_type
    return reinterpret(tile, tile.dtype, [tile.numel // BOX.numel] + BOX.shape, x.boxes.layout)


@gluon.jit
def load_rows(
    x: Rows,
    corners: gl.tuple,
    landed: gl.shared_memory_descriptor,
    tile: gl.tuple,
    ONCE: gl.constexpr = False,
) -> None:
    """Fill the parts of `tile` from the top down, with a box's worth of rows from each corner."""
    COLUMNS: gl.constexpr = x.boxes.block_type.shape[4]
    for part in gl.static_range(len(tile)):
        for down in gl.static_range(len(corners)):
            for i in gl.static_range(tile[part].shape[1] // COLUMNS):
                at = corners[down] + (gl.to_tensor(part * tile[0].shape[1] + i * COLUMNS),)
                load_box(x.boxes, at, landed, _as_boxes(tile[part], x).index(i * len(corners) + down), ONCE)


@gluon.jit
def store_rows(x: Rows, at: gl.tuple, tile: gl.tuple, ADD: gl.constexpr = False, first_column: gl.tensor = 0) -> None:
    COLUMNS: gl.constexpr = x.boxes.block_type.shape[4]
    for part in gl.static_range(len(tile)):
        for i in gl.static_range(tile[part].shape[1] // COLUMNS):
            column, box = first_column + part * tile[0].shape[1] + i * COLUMNS, _as_boxes(tile[part], x).index(i)
            if ADD:
                async_add(x.boxes, at + (column,), box)
            else:
                async_store(x.boxes, at + (column,), box)
