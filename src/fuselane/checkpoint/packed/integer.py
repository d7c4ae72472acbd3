"""What the stored integer formats have in common: weight = (code - zero) * scale, eight codes to a word."""

import math
import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselane.checkpoint.packed.scheme import Layout, Scheme, Spec, StoredModule, finite_scales, rule_for
from fuselane.checkpoint.part import Part
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.kernels.weights import Int4Weight, Weight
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
    def packs(self) -> bool:
        """Whether an `Int4Weight` can hold it. If not, it is held in floats."""
        return not (self.group_size or 0) % min(Int4Weight.GROUP_SIZES)

    def held_size(self, part: Part) -> int:
        """The group in memory, which in floats is one input. A stored group that is larger repeats its scale."""
        return part.int4_group(self.group_size or 0) if self.packs else 1

    def nbytes(self, part: Part, dtype: torch.dtype) -> int:
        if self.packs:
            return int4.packed_bytes(*part.shape, self.held_size(part), dtype)
        return math.prod(part.shape) * dtype.itemsize


class Unpacked(NamedTuple):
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

    @abstractmethod
    def codes(self, tensors: Mapping[str, Tensor], part: Part, device: torch.device) -> Tensor:
        """As uint8, in the part's shape."""

    def grid(self, module: str) -> Grid:
        return rule_for(module, self.rules)

    def layout(self, module: str, stored: StoredModule, outputs: int, inputs: int) -> Layout:
        grid = self.grid(module)
        return Layout(self.specs(grid, outputs, inputs), grid.nbytes)

    def read(
        self, module: str, tensors: Mapping[str, Tensor], part: Part, dtype: torch.dtype, device: torch.device
    ) -> tuple[Weight, Tensor | None]:
        """Columns are sorted by group, and the part is cut from them after that."""
        grid, (scales, zeros, index) = self.grid(module), self.unpack(module, tensors)
        group, size = grid.group_size or part.inputs, grid.held_size(part)
        if (order := _order(module, index, group)) is None:
            codes = self.codes(tensors, part, device)
        else:
            order = order[part.columns].to(device, torch.int32)
            codes = self.codes(tensors, part._replace(columns=slice(0, part.inputs)), device).index_select(1, order)
        scales, zeros = (part.of_groups(x, group, size).to(device) for x in (scales, zeros))
        scales = finite_scales(module, scales, dtype)
        if not grid.packs:
            return (codes.to(dtype) - zeros).mul_(scales).contiguous(), order
        return Int4Weight.pack(codes.contiguous(), scales, zeros, size), order


def _order(module: str, g_idx: Tensor | None, group: int) -> Tensor | None:
    """The inputs sorted by group, unless they are so already."""
    if g_idx is None or torch.equal(g_idx.long(), in_order := torch.arange(len(g_idx), device=g_idx.device) // group):
        return None
    groups, order = g_idx.long().sort(stable=True)
    if not torch.equal(groups, in_order):
        raise CheckpointError(f"the g_idx of {module} does not divide its inputs into groups of {group}")
    return order


def nibbles(words: Tensor) -> Tensor:
    """[rows, 8 * n] uint8 from int32 [rows, n], each word's lowest nibble first."""
    pairs = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)


def words_for(codes: int) -> int:
    return -(-codes // 8)


def group_size(value: Any) -> int | None:
    if value == -1:
        return None
    if type(value) is not int or not 0 < value < 1 << 30:
        raise UnsupportedError(
            f"config.json: quantization_config.group_size {value!r:.200} is not supported; "
            "fuselane takes a positive whole number, or -1 for whole rows"
        )
    return value
