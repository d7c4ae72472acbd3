"""The part of a stored matrix that one rank reads."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fuselane.errors import UnsupportedError
from fuselane.kernels.weights import Int4Weight
from fuselane.model.shard import width


class Part(NamedTuple):
    """Some rows and columns of a matrix [outputs, inputs]. For a process that runs alone, all of them."""

    outputs: int
    inputs: int
    rows: slice
    columns: slice

    @classmethod
    def whole(cls, outputs: int, inputs: int) -> Self:
        return cls(outputs, inputs, slice(0, outputs), slice(0, inputs))

    @property
    def shape(self) -> tuple[int, int]:
        return width(self.rows), width(self.columns)

    @property
    def transposed(self) -> "Part":
        return Part(self.inputs, self.outputs, self.columns, self.rows)

    def of(self, matrix: Tensor) -> Tensor:
        """A view, so the rest of a mapped file stays unread."""
        return matrix[self.rows, self.columns]

    def unpack(self, packed: Tensor, unpack: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
        """The same for 4-bit codes that are packed along the rows. `unpack` runs on the device."""
        codes = 2 * packed.itemsize
        first, skipped = divmod(self.columns.start, codes)
        covering = packed[self.rows, first : -(-self.columns.stop // codes)]
        return unpack(covering.to(device))[:, skipped : skipped + self.shape[1]]

    def grain(self, group: int) -> int:
        """The longest runs, from its first column on, that each lie in one stored group. 0 if all of it does."""
        return math.gcd(*range(group - self.columns.start % group, self.shape[1], group))

    def int4_group(self, group: int) -> int:
        """The group in memory of a 4-bit matrix that is stored in groups of `group`, or for 0 in whole rows."""
        grain = math.gcd(group, self.grain(group or self.inputs))
        if sizes := [size for size in Int4Weight.GROUP_SIZES if not grain % size]:
            return max(sizes)
        raise UnsupportedError(
            f"the ranks would cut a matrix at input {self.columns.start}, inside a group of {group}, which 4-bit "
            f"weights allow only at multiples of {min(Int4Weight.GROUP_SIZES)}; use fewer ranks"
        )

    def of_groups(self, by_group: Tensor, group: int, size: int) -> Tensor:
        """From [outputs, stored groups], the same for its rows and each run of `size` of its columns."""
        starts = torch.arange(self.columns.start, self.columns.stop, size, device=by_group.device)
        return by_group[self.rows, starts // group]
