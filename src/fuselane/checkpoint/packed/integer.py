"""What the stored integer formats have in common: weight = (code - zero) * scale, eight codes to a word."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselane.checkpoint.packed.scheme import Layout, Scheme, Spec, StoredModule, finite_scales, rule_for
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.kernels.problems import Int4Weight
from fuselane.model import int4

WORDS, INDICES = ("I32",), ("I32", "I64")


class Grid(NamedTuple):
    """How a module was rounded."""

    group_size: int | None  # None is a whole row
    symmetric: bool
    act_order: bool = False  # a group's inputs are scattered, so a stored index must say where

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))

    @property
    def held_size(self) -> int:
        """The group in memory. A stored group that is larger repeats its scale."""
        return max(size for size in Int4Weight.GROUP_SIZES if not (self.group_size or 0) % size)


class Unpacked(NamedTuple):
    codes: Tensor  # [outputs, inputs or a few more] uint8
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # [outputs, groups] uint8
    g_idx: Tensor | None = None  # [inputs]: the group of each; None is in order


class IntegerScheme(Scheme):
    format = "int4"
    rules: list[tuple[re.Pattern[str], Grid]]  # the first that matches a module's name is its grid

    @abstractmethod
    def specs(self, grid: Grid, outputs: int, inputs: int) -> dict[str, Spec]: ...

    @abstractmethod
    def unpack(self, module: str, tensors: Mapping[str, Tensor]) -> Unpacked: ...

    def grid(self, module: str) -> Grid:
        return rule_for(module, self.rules)

    def layout(self, module: str, stored: StoredModule, outputs: int, inputs: int) -> Layout:
        grid = self.grid(module)
        return Layout(self.specs(grid, outputs, inputs), partial(int4.packed_bytes, outputs, inputs, grid.held_size))

    def read(
        self, module: str, tensors: Mapping[str, Tensor], inputs: int, dtype: torch.dtype
    ) -> tuple[Int4Weight, Tensor | None]:
        """Columns are sorted by group."""
        grid, (codes, scales, zeros, index) = self.grid(module), self.unpack(module, tensors)
        codes, order = codes[:, :inputs], None
        in_order = torch.arange(inputs, device=codes.device) // (grid.group_size or inputs)
        if index is not None and not torch.equal(index.long(), in_order):
            index, order = index.long().sort(stable=True)
            if not torch.equal(index, in_order):
                size = grid.group_size or inputs
                raise CheckpointError(f"the g_idx of {module} does not divide its inputs into groups of {size}")
            codes, order = codes.index_select(1, order), order.int()
        scales, held = finite_scales(module, scales, dtype), in_order[:: grid.held_size]
        return Int4Weight.pack(codes.contiguous(), scales[:, held], zeros[:, held], grid.held_size), order


def nibbles(words: Tensor) -> Tensor:
    """[rows, 8 * n] uint8 from int32 [rows, n], each word's lowest nibble first."""
    pairs = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)


def words_for(codes: int) -> int:
    return -(-codes // 8)


def group_size(value: Any) -> int | None:
    if value == -1:
        return None
    if type(value) is not int or not 0 < value < 1 << 30 or value % min(Int4Weight.GROUP_SIZES):
        raise UnsupportedError(
            f"config.json: quantization_config.group_size {value!r:.200} is not supported; "
            f"fuselane takes a multiple of {min(Int4Weight.GROUP_SIZES)}, or -1 for whole rows"
        )
    return value
