"""Addressing a KV cache by lengths and indices that only the device can read.

Any of them may be wrong. torch has no masked write, and a GPU's assertion on an index ends the process, so a token
that has no place is sent somewhere that it changes nothing.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Cache(NamedTuple):
    """A contiguous cache is one with a single page for each sequence."""

    k: Tensor  # [pages, page_size, kv_heads, dim]
    v: Tensor
    table: Tensor  # [batch, pages of a sequence]
    in_order: bool = False  # sequence i has page i and no other

    @classmethod
    def of(cls, k: Tensor, v: Tensor, batch: int, batch_idx: Tensor | None, block_table: Tensor | None) -> "Cache":
        if block_table is None:
            if batch_idx is None:
                return cls(k, v, torch.arange(batch, dtype=torch.int32, device=k.device)[:, None], True)
            return cls(k, v, batch_idx[:, None])
        if batch_idx is None:
            return cls(k, v, block_table)
        row = batch_idx.clamp(0, len(block_table) - 1)
        return cls(k, v, block_table[row].masked_fill_((row != batch_idx)[:, None], -1))

    @property
    def capacity(self) -> int:
        """The tokens that one sequence can hold."""
        return self.table.shape[1] * self.k.shape[1]

    def write_run(self, k: Tensor, v: Tensor, start: int) -> None:
        """Store k and v [batch, tokens, kv_heads, dim] from one position, where they fit, in a cache `in_order`."""
        self.k[: len(k), start : start + k.shape[1]] = k
        self.v[: len(v), start : start + v.shape[1]] = v

    def write(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        """Store the tokens that have a place. Positions [batch, tokens] are consecutive, and at most `capacity`."""
        if self.in_order:
            self._write_in_order(k, v, positions)
        else:
            self._write_anywhere(k, v, positions)

    def _write_in_order(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        """A token without a place wraps round to a row that no other token has, and writes back what was there."""
        positions = positions[:, :, None, None]
        rows = positions % self.capacity
        fits = rows == positions
        for cache, new in (self.k, k), (self.v, v):
            index = rows.expand(new.shape)
            cache.scatter_(1, index, new.where(fits, cache.gather(1, index)))

    def _write_anywhere(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        """A token without a place repeats the write of one that has. If none has, all write back what was there.

        Writing back is not safe in general here, since another sequence's token may be bound for the same row.
        """
        pages, page_size = self.k.shape[:2]
        inside = positions.clamp(0, self.capacity - 1)
        if self.table.shape[1] == 1:
            wanted, row = self.table.expand_as(inside), inside
        else:
            wanted, row = self.table.gather(1, inside // page_size), inside % page_size
        page = wanted.long().clamp(0, pages - 1)
        fits = ((inside == positions) & (page == wanted)).flatten()
        any_fits, stand_in = fits.max(0)
        token = torch.arange(len(fits), device=fits.device).where(fits, stand_in)
        place = page.take(token), row.take(token)
        for cache, new in (self.k, k), (self.v, v):
            cache[place] = new.flatten(0, 1).index_select(0, token).where(any_fits, cache[place])

    def without_padding(self, padding: Tensor, lengths: Tensor) -> tuple["Cache", Tensor]:
        """The same memory in pages of one row, each sequence's table starting after its padding, and the lengths."""
        k, v, (pages, page_size) = self.k, self.v, self.k.shape[:2]
        steps = _steps(k)
        if steps != _steps(v) or pages * steps[0] + page_size * steps[1] >= 2**31:  # one int32 table must serve both
            k, v = k.contiguous(), v.contiguous()
            steps = _steps(k)
        padding = padding.clamp(0, self.capacity).int()
        position = padding[:, None] + torch.arange(self.capacity, dtype=torch.int32, device=k.device)
        page = self.table if self.in_order else self.table.clamp(0, pages - 1).int()
        if page.shape[1] > 1:
            page = page.gather(1, (position // page_size).clamp(max=page.shape[1] - 1).long())
            position = position % page_size
        table = torch.add(page * steps[0], position, alpha=steps[1])
        return Cache(_as_rows(k), _as_rows(v), table), (lengths.clamp(max=self.capacity) - padding).relu_()


def _strides(x: Tensor) -> tuple[int, int, int]:
    """From page to page, from row to row, and the longest stride that divides both."""
    page, row = (x.stride(axis) if x.shape[axis] > 1 else 0 for axis in (0, 1))
    return page, row, math.gcd(page, row) or x.stride(1) or 1


def _steps(x: Tensor) -> tuple[int, int]:
    """How many pages of `_as_rows` lie between two pages of x, and between two of its rows."""
    page, row, unit = _strides(x)
    return page // unit, row // unit


def _as_rows(x: Tensor) -> Tensor:
    page, row, unit = _strides(x)
    count = ((x.shape[0] - 1) * page + (x.shape[1] - 1) * row) // unit + 1
    return x.as_strided((count, 1, *x.shape[2:]), (unit, unit, *x.stride()[2:]))
