"""What a graph's inputs mean, and seeded values for them."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fuselane.errors import UnsupportedError
from fuselane.onnx.fusion.files import Arrays
from fuselane.onnx.fusion.graphs import inputs_behind, kind, readers


class Sizes(NamedTuple):
    batch: int
    new: int
    past: int

    @property
    def total(self) -> int:
        return self.past + self.new


class Inputs:
    """Roles come from names and shapes. A wrong guess costs a fusion: the graph fails to run, or a mask to match."""

    def __init__(self, graph: ir.Graph) -> None:
        self.values = [value for value in graph.inputs if not value.is_initializer()]
        for value in self.values:
            if value.shape is None or not isinstance(value.type, ir.TensorType):
                raise UnsupportedError(f"input {value.name!r} is not a tensor of known rank, so it cannot be tried")
        self.pasts = [value for value in self.values if _is_past(value)]
        masks = [value for value in self.values if _named(value, "mask") and len(_shape(value)) == 2]
        self.padding = masks[0] if masks else None
        # The sizes that the graph fixes.
        self.static = {} if self.pasts else {"past": 0}
        for value in self.values:
            for size, role in zip(_shape(value), self.roles(value), strict=True):
                if isinstance(size, int) and role in Sizes._fields and len(_shape(value)) > 1:
                    self.static.setdefault(role, size)

    def roles(self, value: ir.Value) -> list[str]:
        """The attribute of `Sizes` that each axis follows, or "" for a width."""
        rank, past = len(_shape(value)), "past" if value in self.pasts else "new"
        if _named(value, "mask", "bias"):
            choices = {2: ["batch", "total"], 3: ["batch", "new", "total"], 4: ["batch", "", "new", "total"]}
            # Such an input may broadcast.
            roles = zip(_shape(value), choices.get(rank, [""] * rank), strict=True)
            return ["" if size == 1 else role for size, role in roles]
        if rank == 4 and past == "new" and not any(isinstance(size, ir.SymbolicDim) for size in _shape(value)[1:]):
            return ["batch", "", "", ""]
        choices = {1: ["new"], 2: ["batch", "new"], 3: ["batch", past, ""], 4: ["batch", "", past, ""]}
        return choices.get(rank, ["", "batch", "", past, ""] if rank == 5 else [""] * rank)

    def fit(self, batch: int, new: int, past: int) -> Sizes:
        """The nearest sizes that the graph takes."""
        return Sizes(batch, new, past)._replace(**self.static)

    def tokens(self, query: ir.Value) -> tuple[ir.Value, int] | None:
        """An input that the queries come from, and its axis that counts them."""
        behind = inputs_behind(query)
        places = ((value, self.roles(value)) for value in self.values if value in behind and len(_shape(value)) > 1)
        return next(((value, roles.index("new")) for value, roles in places if "new" in roles), None)

    def feeds(self, sizes: Sizes, real: np.ndarray) -> Arrays:
        """`real` [batch, total] is false at padding."""
        random = np.random.default_rng(sizes)
        return {str(value.name): self._fill(value, sizes, real, random) for value in self.values}

    def _fill(self, value: ir.Value, sizes: Sizes, real: np.ndarray, random: np.random.Generator) -> np.ndarray:
        assert value.dtype is not None
        axes = zip(_shape(value), self.roles(value), strict=True)
        shape = [size if isinstance(size, int) else getattr(sizes, role, 1) for size, role in axes]
        floating = value.dtype.is_floating_point()
        array: np.ndarray
        if _named(value, "mask") and len(shape) > 1 and (shape[0], shape[-1]) == real.shape:
            array = np.expand_dims(real, tuple(range(1, len(shape) - 1)))
            array = np.where(array, 0, -1e4) if floating and len(shape) > 2 else array
        elif _named(value, "position") and shape == [sizes.batch, sizes.new]:
            array = (real.cumsum(1) - 1).clip(0)[:, sizes.past :]
        elif _named(value, "position") and shape[-1:] == [sizes.new] and not floating:
            array = np.arange(sizes.past, sizes.total)
        else:
            array = random.standard_normal(shape) if floating else random.integers(_vocabulary(value), size=shape)
        return np.broadcast_to(array, shape).astype(value.dtype.numpy(), order="C")


def ragged(sizes: Sizes) -> np.ndarray:
    """[batch, total], true at real tokens: padded on the right, with the shortest row first."""
    lengths = -(-sizes.total * np.arange(1, sizes.batch + 1) // sizes.batch)
    return np.arange(sizes.total) < lengths[:, None]


def unpadded(sizes: Sizes) -> np.ndarray:
    return np.ones((sizes.batch, sizes.total), bool)


def _shape(value: ir.Value) -> tuple[int | ir.SymbolicDim, ...]:
    return () if value.shape is None else value.shape.dims


def _named(value: ir.Value, *words: str) -> bool:
    return any(word in str(value.name).lower() for word in words)


def _is_past(value: ir.Value) -> bool:
    extended = len(_shape(value)) == 4 and any(kind(node) == "Concat" and slot == 0 for node, slot in value.uses())
    return len(_shape(value)) > 2 and (extended or _named(value, "past", "cache"))


def _vocabulary(ids: ir.Value) -> int:
    """The rows of the table that the ids index, or 2 if none is in sight."""
    for node in readers(ids):
        if kind(node) == "Gather" and (table := node.inputs[0]) is not None and table.const_value is not None:
            return int(table.const_value.shape.numpy()[0])
        if kind(node) in ("Reshape", "Cast"):
            return _vocabulary(node.outputs[0])
    return 2
