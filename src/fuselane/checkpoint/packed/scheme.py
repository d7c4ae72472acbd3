"""What the stored 4-bit formats have in common: weight = (code - zero) * scale, eight codes to a word."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselane.checkpoint.config import Fields, refuse_unless
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.kernels.problems import Int4Weight

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
WORDS, INDICES = ("I32",), ("I32", "I64")


class Spec(NamedTuple):
    """What a stored tensor must be."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = tuple(FLOATS)
    required: bool = True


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


class Scheme(ABC):
    """A format with one checkpoint's settings. Its tensors are named from their module on, as in "scales"."""

    CODES: str  # a module is packed if it has this tensor, whatever the settings say
    rules: list[tuple[re.Pattern[str], Grid]]  # the first that matches a module's name is its grid

    @abstractmethod
    def __init__(self, settings: Fields):
        """Refuses every setting that it cannot honour."""

    @abstractmethod
    def specs(self, grid: Grid, outputs: int, inputs: int) -> dict[str, Spec]: ...

    @abstractmethod
    def unpack(self, module: str, tensors: Mapping[str, Tensor]) -> Unpacked: ...

    def grid(self, module: str) -> Grid:
        for pattern, grid in self.rules:
            if pattern.match(module):
                return grid
        raise CheckpointError(f"{module} is stored quantized, but quantization_config has no settings for it")

    def read(
        self, module: str, tensors: Mapping[str, Tensor], inputs: int, dtype: torch.dtype
    ) -> tuple[Int4Weight, Tensor | None]:
        """The matrix with its columns sorted by group, and the input of each column if that moved any."""
        grid, (codes, scales, zeros, index) = self.grid(module), self.unpack(module, tensors)
        codes, order = codes[:, :inputs], None
        in_order = torch.arange(inputs, device=codes.device) // (grid.group_size or inputs)
        if index is not None and not torch.equal(index.long(), in_order):
            index, order = index.long().sort(stable=True)
            if not torch.equal(index, in_order):
                size = grid.group_size or inputs
                raise CheckpointError(f"the g_idx of {module} does not divide its inputs into groups of {size}")
            codes, order = codes.index_select(1, order), order.int()
        if not (scales := scales.to(dtype)).isfinite().all():
            raise CheckpointError(f"the scales of {module} are not finite in {dtype}; if they are in float32, use that")
        held = in_order[:: grid.held_size]
        return Int4Weight.pack(codes.contiguous(), scales[:, held], zeros[:, held], grid.held_size), order


def nibbles(words: Tensor) -> Tensor:
    """[rows, 8 * n] uint8 from int32 [rows, n], each word's lowest nibble first."""
    pairs = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)


def words_for(codes: int) -> int:
    return -(-codes // 8)


def require(settings: Fields, **supported: tuple[Any, ...]) -> None:
    """Each setting must be absent, null or one of its supported values."""
    for name, values in supported.items():
        label, value = f"quantization_config.{name}", settings.get(name)
        refuse_unless({label: value.lower() if isinstance(value, str) else value}, label, values)


def section(settings: Fields, name: str) -> Fields:
    if not isinstance(value := settings.get(name) or {}, Mapping):
        raise CheckpointError(f"config.json: {name} must be an object, not {value!r:.200}")
    return value


def group_size(value: Any) -> int | None:
    if value == -1:
        return None
    if type(value) is not int or not 0 < value < 1 << 30 or value % min(Int4Weight.GROUP_SIZES):
        raise UnsupportedError(
            f"config.json: quantization_config.group_size {value!r:.200} is not supported; "
            f"fuselane takes a multiple of {min(Int4Weight.GROUP_SIZES)}, or -1 for whole rows"
        )
    return value


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise CheckpointError(f"config.json: quantization_config has a broken pattern {text!r:.200}: {error}") from None
