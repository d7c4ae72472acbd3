"""Ragged and paged batches as the host sees them: checked, then sorted into dense batches of like lengths."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fuselane.errors import ArgumentError
from fuselane.kernels.problems import Attention

# Sequences share a dense batch until the work spent on padding, in multiply-adds, would pay for another batch.
_BATCH_COST = 2**22
_READ_COST = 4  # fetching a key costs about as much as scoring it for this many queries
_BATCH_ELEMENTS = 2**23  # bounds the copy of a batch's rows, unless one sequence is larger


class Spans(NamedTuple):
    """Where each sequence's queries and keys end, and how many there are. Paged keys count from their own first."""

    q_ends: np.ndarray
    q_lens: np.ndarray
    k_ends: np.ndarray
    k_lens: np.ndarray


class Indices(NamedTuple):
    """A problem's index tensors by value, so that what is planned for one layer serves the next."""

    cu_seqlens_q: bytes | None
    cu_seqlens_k: bytes | None
    page_table: bytes | None
    kv_lens: bytes | None
    q_shape: torch.Size
    k_shape: torch.Size

    @classmethod
    def read(cls, problem: Attention) -> "Indices":
        """This waits for a GPU."""
        tensors = problem.cu_seqlens_q, problem.cu_seqlens_k, problem.page_table, problem.kv_lens
        cu_q, cu_k, table, lens = [None if x is None else x.cpu().numpy().tobytes() for x in tensors]
        return cls(cu_q, cu_k, table, lens, problem.q.shape, problem.k.shape)

    def spans(self) -> Spans:
        """Raises ArgumentError if an index leads outside its tensor."""
        if self.cu_seqlens_q is None:
            cu_q = np.arange(self.q_shape[0] + 1) * self.q_shape[1]
        else:
            cu_q = _offsets("cu_seqlens_q", self.cu_seqlens_q, self.q_shape[1])
        if self.kv_lens is None:
            cu_k = _offsets("cu_seqlens_k", self.cu_seqlens_k, self.k_shape[1])
            return Spans(cu_q[1:], np.diff(cu_q), cu_k[1:], np.diff(cu_k))
        pages, page_size = self.k_shape[:2]
        lens, table = _integers(self.kv_lens), self.table()
        room = table.shape[1] * page_size
        _check_range("kv_lens", lens, 0, room, f"the {table.shape[1]} pages of {page_size} in a row of page_table")
        used = np.arange(table.shape[1]) * page_size < lens[:, None]
        _check_range("page_table", table, 0, pages - 1, f"the {pages} pages of k_pages", used)
        return Spans(cu_q[1:], np.diff(cu_q), lens, lens)

    def table(self) -> np.ndarray:
        sequences, entries = len(_integers(self.kv_lens)), _integers(self.page_table)
        return entries.reshape(sequences, len(entries) // max(sequences, 1))


class Rows(NamedTuple):
    """The queries or keys of a batch, [sequences, length], among the first two axes of the tensor that holds them.

    Sequences are padded in front to one length, which keeps one causal diagonal for them all. Padding repeats a
    sequence's own first row, so no unused memory is ever read.
    """

    shape: tuple[int, int]
    # A rectangle of the two axes, which needs no copy. Otherwise row numbers, such as page * page_size + row.
    where: tuple[slice, slice] | slice | Tensor
    real: Tensor | None  # false on padding

    @classmethod
    def locate(cls, rows: np.ndarray, real: np.ndarray, inner: int, device: torch.device) -> "Rows":
        """From row numbers [sequences, length] in a tensor whose second axis has size `inner`."""
        shape = sequences, length = len(rows), rows.shape[1]
        first = int(rows[0, 0])
        outer, start = divmod(first, inner)
        if not real.all():
            return cls(shape, torch.from_numpy(rows.ravel()).to(device), torch.from_numpy(real).to(device))
        rectangle = first + np.arange(sequences)[:, None] * inner + np.arange(length)
        if start + length <= inner and (rows == rectangle).all():
            return cls(shape, (slice(outer, outer + sequences), slice(start, start + length)), None)
        if (np.diff(rows.ravel()) == 1).all():
            return cls(shape, slice(first, first + rows.size), None)
        return cls(shape, torch.from_numpy(rows.ravel()).to(device), None)

    def take(self, x: Tensor, padding: float | None = None) -> Tensor:
        """[sequences, length, ...], with `padding` in place of the repeated rows. No other row is copied."""
        rows, (outer, inner, *rest) = self.where, x.shape
        if isinstance(rows, tuple):
            return x if self.shape == (outer, inner) else x[rows]
        if outer == 1 or inner == 1 or x.stride(0) == inner * x.stride(1):
            x = x.view(-1, *rest)
            x = x[rows] if isinstance(rows, slice) else x.index_select(0, rows)
        else:
            rows = torch.arange(rows.start, rows.stop, device=x.device) if isinstance(rows, slice) else rows
            x = x[rows // inner, rows % inner]
        x = x.view(*self.shape, *rest)
        if padding is not None and self.real is not None:
            x.masked_fill_(~self.real.view(*self.shape, *[1] * len(rest)), padding)
        return x

    def add(self, total: Tensor, x: Tensor) -> None:
        """The reverse of `take`, into a contiguous tensor. Rows that repeat add up."""
        if isinstance(self.where, Tensor):
            total.flatten(0, 1).index_add_(0, self.where, x.flatten(0, 1).to(total.dtype))
        else:
            self.take(total).add_(x)


class Batch(NamedTuple):
    queries: Rows
    keys: Rows
    bias: Tensor | None  # fp32 [sequences, 1, 1, keys], -inf on padding
    # int32 [sequences, 3]: each one's number, and those of its first query and key here, which padding makes negative.
    origins: Tensor


class Plan(NamedTuple):
    batches: list[Batch]
    # For each row of q, its place among the batches' rows, followed by one row that saw nothing. None keeps the order.
    places: Tensor | None
    shape: tuple[int, int]  # the first two axes of q

    def restore(self, parts: list[Tensor], fill: float) -> Tensor:
        """Put each batch's results [sequences, length, ...] where their queries are."""
        first, *others = parts
        shape = first.shape
        if self.places is None and not others:
            return first if shape[0] == self.shape[0] else first.reshape(*self.shape, *shape[2:])
        rows = [x.flatten(0, 1) for x in parts]
        if self.places is None:
            whole = torch.cat(rows)
        else:
            whole = torch.cat([*rows, first.new_full((1, *shape[2:]), fill)]).index_select(0, self.places)
        return whole.view(*self.shape, *shape[2:])


@lru_cache(maxsize=2)  # a model may alternate between layers with a window and without
def plan(indices: Indices, left: int | None, alone: bool, device: torch.device) -> Plan:
    """Batches that cover every sequence with queries and keys. With `alone`, each has one sequence."""
    q_ends, q_lens, k_ends, all_keys = indices.spans()
    k_lens = all_keys if left is None else np.minimum(all_keys, q_lens + left)
    table, inner = None if indices.kv_lens is None else indices.table(), indices.k_shape[1]
    batch, length, heads, dim = indices.q_shape

    batches, places, done = [], np.full(batch * length, -1), 0
    for members in _like_lengths(q_lens, k_lens, heads * dim, alone) if heads else ():
        q_rows, real_queries = _pad(q_ends[members], q_lens[members])
        k_rows, real_keys = _pad(k_ends[members], k_lens[members])
        if table is not None:
            k_rows = table[members[:, None], k_rows // inner] * inner + k_rows % inner
        origins = np.stack([members, q_lens[members] - q_rows.shape[1], all_keys[members] - k_rows.shape[1]], 1)
        queries, keys = Rows.locate(q_rows, real_queries, length, device), Rows.locate(k_rows, real_keys, inner, device)
        bias = None if keys.real is None else keys.real[:, None, None].float().log_()
        batches.append(Batch(queries, keys, bias, torch.from_numpy(origins.astype(np.int32)).to(device)))
        places[q_rows[real_queries]] = done + np.flatnonzero(real_queries)
        done += q_rows.size
    if np.array_equal(places, np.arange(done)):
        return Plan(batches, None, (batch, length))
    return Plan(batches, torch.from_numpy(np.where(places < 0, done, places)).to(device), (batch, length))


def _like_lengths(q_lens: np.ndarray, k_lens: np.ndarray, width: int, alone: bool) -> Iterator[np.ndarray]:
    """The members of each batch. Python only loops over distinct lengths, never over sequences."""
    order = np.lexsort((-k_lens, -q_lens))
    order = order[(q_lens[order] > 0) & (k_lens[order] > 0)]
    q_lens, k_lens = q_lens[order], k_lens[order]
    starts = np.flatnonzero(np.diff(q_lens, prepend=0) | np.diff(k_lens, prepend=0))
    counts = np.diff(starts, append=len(order))

    cuts: list[int] = []
    queries = keys = waste = 0
    for start, count, n, m in np.stack([starts, counts, q_lens[starts], k_lens[starts]], 1).tolist():
        waste += count * width * ((queries + _READ_COST) * keys - (n + _READ_COST) * m)
        if m > keys or waste > _BATCH_COST:
            cuts.append(start)
            queries, keys, waste = n, m, 0
    for start, stop in zip(cuts, [*cuts[1:], len(order)], strict=False):
        size = 1 if alone else max(1, _BATCH_ELEMENTS // (width * int(q_lens[start] + k_lens[start])))
        yield from np.split(np.sort(order[start:stop]), range(size, stop - start, size))


def _pad(ends: np.ndarray, lens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers [sequences, longest], and which of them are not padding."""
    rows, first = ends[:, None] + np.arange(-lens.max(), 0), (ends - lens)[:, None]
    return np.maximum(rows, first), rows >= first


def _integers(data: bytes | None) -> np.ndarray:
    return np.frombuffer(data or b"", np.int32).astype(np.int64)


def _offsets(name: str, data: bytes | None, tokens: int) -> np.ndarray:
    offsets = _integers(data)
    _check_range(name, offsets, 0, tokens, f"{tokens} tokens")
    if (falls := np.flatnonzero(np.diff(offsets) < 0)).size:
        i = falls[0]
        raise ArgumentError(
            f"{name} falls from {offsets[i]} to {offsets[i + 1]} at index {i + 1}; it must be a running sum of lengths"
        )
    return offsets


def _check_range(name: str, x: np.ndarray, low: int, high: int, limit: str, used: np.ndarray | bool = True) -> None:
    if (bad := ((x < low) | (x > high)) & used).any():
        where = np.argwhere(bad)[0].tolist()
        raise ArgumentError(f"{name}{where} is {x[tuple(where)]}; it must be from {low} to {high}, given {limit}")
