"""The earlier forms of attention's operands: before they were split into heads, repeated, transposed or scaled."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fuselane.onnx.fusion.graphs import Builder, kind, operands, readers
from fuselane.onnx.fusion.probe import Probe

# Layouts name their axes: batch, sequence, number of heads, head size, and d for the last two as one.
FLAT, HEADS = "bsd", "bnsh"
_LAYOUTS = (FLAT, HEADS, "bsnh", "bnhs")
# Where these put an element depends on shapes alone. Slice is left out: it may start to cut at any length.
_MOVES = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Expand", "Tile", "Identity")


@dataclass(frozen=True, slots=True)
class View:
    """The operand is `factor * value`, with each head repeated in place as often as needed."""

    value: ir.Value
    layout: str
    heads: int
    dim: int
    factor: float = 1.0

    def build(self, op: Builder, layout: str) -> ir.Value:
        if layout == self.layout:
            return self.value
        value = op.Reshape(self.value, [0, 0, self.heads, self.dim]) if self.layout == FLAT else self.value
        source, target = (each.replace("d", "nh") for each in (self.layout, layout))
        if source != target:
            value = op.Transpose(value, perm=[source.index(axis) for axis in target])
        return op.Reshape(value, [0, 0, self.heads * self.dim]) if layout == FLAT else value


def split(probe: Probe, value: ir.Value, layout: str = HEADS) -> View:
    shape = probe[value][0].shape
    return View(value, layout, shape[1], shape[layout.index("h")])


def heads_first(array: np.ndarray, layout: str, dim: int) -> np.ndarray:
    array = array.reshape(*array.shape[:2], -1, dim) if layout == FLAT else array
    return array.transpose([layout.replace("d", "nh").index(axis) for axis in HEADS])


def trace(probe: Probe, start: View, *, scaled: bool = False) -> list[View]:
    """The views of an operand, from itself back to the earliest."""
    targets = [heads_first(array, start.layout, start.dim) for array in probe[start.value]]
    found = (_view(probe, value, factor, targets) for value, factor in steps_back(probe, start.value, scaled=scaled))
    return [start, *(view for view in found if view is not None and view.value is not start.value)]


def place_result(op: Builder, probe: Probe, result: View, flat: ir.Value, dtype: np.dtype) -> ir.Value:
    """A fused node's output in the result's layout. Where the graph joins the heads again, it goes in as it is."""
    targets = [heads_first(array, result.layout, result.dim) for array in probe[result.value]]
    if dtype != targets[0].dtype:
        flat = op.Cast(flat, to=ir.DataType.from_numpy(targets[0].dtype))
    value = result.value
    while result.layout != FLAT and len(nodes := readers(value)) == 1 and kind(nodes[0]) in _MOVES:
        if not probe.knows(value := nodes[0].outputs[0]):
            break
        if (view := _view(probe, value, 1.0, targets)) and (view.layout, view.heads) == (FLAT, result.heads):
            op.handovers[value] = flat
            break
    return View(flat, FLAT, result.heads, result.dim).build(op, result.layout)


def steps_back(probe: Probe, value: ir.Value, *, scaled: bool = False) -> Iterator[tuple[ir.Value, float]]:
    """The value and those that it is a rearrangement of, each with the factor that has been applied since."""
    factor = 1.0
    while probe.knows(value):
        yield value, factor
        if (node := value.producer()) is None:
            return
        if scaled and (scaling := as_scaling(probe, node)):
            value, factor = scaling[0], factor * scaling[1]
        elif kind(node) in _MOVES or (kind(node) == "Cast" and probe.dtype(operands(node)[0]) == probe.dtype(value)):
            value = operands(node)[0]
        elif kind(node) == "Concat" and len(parts := nonempty(probe, node)) == 1:
            value = parts[0]
        else:
            return


def as_scaling(probe: Probe, node: ir.Node) -> tuple[ir.Value, float] | None:
    """What the node multiplies by a positive constant, and the constant."""
    if kind(node) in ("Mul", "Div"):
        left, right = operands(node)
        if (number := probe.scalar(right)) and number > 0:
            return left, number if kind(node) == "Mul" else 1 / number
        if kind(node) == "Mul" and (number := probe.scalar(left)) and number > 0:
            return right, number
    return None


def nonempty(probe: Probe, concat: ir.Node) -> list[ir.Value]:
    return [part for part in operands(concat) if probe.size(part) != 0 or not probe.fixed(part)]


def _view(probe: Probe, value: ir.Value, factor: float, targets: list[np.ndarray]) -> View | None:
    arrays, (_, heads, _, dim) = probe[value], targets[0].shape
    for layout in _LAYOUTS:
        if any(array.ndim != len(layout) or (layout == FLAT and array.shape[2] % dim) for array in arrays):
            continue
        own = [heads_first(array, layout, dim) for array in arrays]
        repeated = (array.repeat(heads // own[0].shape[1], axis=1) for array in own)
        if all(_same(array, factor, target) for array, target in zip(repeated, targets, strict=True)):
            return View(value, layout, own[0].shape[1], dim, factor)
    return None


def _same(array: np.ndarray, factor: float, target: np.ndarray) -> bool:
    if factor == 1:
        return np.array_equal(array, target)
    # The factor is known. This only tells one order of the elements from another, through fp16's rounding.
    return array.shape == target.shape and np.allclose(array.astype(float) * factor, target, rtol=1e-2, atol=1e-7)
