"""A KV cache seen as pages of one token, so that a page table can start each sequence after its left padding."""

import math

import torch
from torch import Tensor


def steps(k: Tensor, v: Tensor) -> tuple[int, int]:
    """How many pages of `as_rows` lie between two pages of the cache, and between two of its rows."""
    return _steps(k) if _share_a_table(k, v) else (k.shape[1], 1)


def as_rows(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The same memory, unless one int32 table could not serve both."""
    if _share_a_table(k, v):
        return _as_rows(k), _as_rows(v)
    return k.flatten(0, 1).unsqueeze(1), v.flatten(0, 1).unsqueeze(1)


def _share_a_table(k: Tensor, v: Tensor) -> bool:
    if torch.compiler.is_compiling():  # Inductor may lay a tensor out anew once it is written, so strides mean nothing
        return False
    page, row = _steps(k)
    return (page, row) == _steps(v) and k.shape[0] * page + k.shape[1] * row < 2**31


def _strides(x: Tensor) -> tuple[int, int, int]:
    """From page to page, from row to row, and the longest stride that divides both."""
    shape, strides = x.shape, x.stride()
    page, row = strides[0] if shape[0] > 1 else 0, strides[1] if shape[1] > 1 else 0
    return page, row, math.gcd(page, row) or strides[1] or 1


def _steps(x: Tensor) -> tuple[int, int]:
    page, row, unit = _strides(x)
    return page // unit, row // unit


def _as_rows(x: Tensor) -> Tensor:
    page, row, unit = _strides(x)
    count = ((x.shape[0] - 1) * page + (x.shape[1] - 1) * row) // unit + 1
    return x.as_strided((count, 1, *x.shape[2:]), (unit, unit, *x.stride()[2:]))
