"""Walking a graph, and adding to one."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

MICROSOFT = "com.microsoft"
# The domain of nodes that last from one rewrite rule to the next.
INTERMEDIATE = "fuselane"
# These read a tensor's shape and none of its elements.
MEASURES = ("Shape", "Size")


class Declined(Exception):
    """Why a layer cannot take a fused operator."""


def kind(node: ir.Node | None) -> str:
    """The operator's name, with its domain if that is not the standard one."""
    return "" if node is None else f"{node.domain}.{node.op_type}".lstrip(".")


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that use the value's elements."""
    return [node for node in value.consumers() if kind(node) not in MEASURES and node.domain != INTERMEDIATE]


def ancestry(values: Iterable[ir.Value], stop: ir.Value | None = None) -> list[ir.Value]:
    """The values, and all whose elements they are computed from: the walk ends at `stop`, and at each shape."""
    found = dict.fromkeys(values)
    pending = list(found)
    while pending:
        value = pending.pop()
        if (node := value.producer()) is not None and value is not stop and kind(node) not in MEASURES:
            # A branch or a loop reads values that are not among its inputs.
            bodies = [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]
            nodes = [node, *(inner for body in bodies for inner in body.all_nodes())]
            new = [operand for each in nodes for operand in operands(each) if operand not in found]
            found |= dict.fromkeys(new)
            pending += new
    return list(found)


def inputs_behind(value: ir.Value) -> list[ir.Value]:
    return [each for each in ancestry([value]) if each.is_graph_input() and not each.is_initializer()]


class Builder:
    """A rewrite rule's `op`, on which numbers, lists and arrays become constants.

    Twins are merged by a later pass, so callers repeat themselves freely.
    """

    def __init__(self, tape: Any) -> None:
        self._tape = tape
        # Values to replace besides the one that the rule matched, each with its replacement.
        self.handovers: dict[ir.Value, ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return lambda *inputs, **options: getattr(self._tape, op_type)(
            *(each if isinstance(each, ir.Value | None) else self.constant(each) for each in inputs), **options
        )

    def constant(self, value: Any) -> ir.Value:
        return self.Constant(value=ir.tensor(np.asarray(value)))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """One dimension, of shape [1]."""
        return self.Gather(self.Shape(value), [axis])

    def integers(self, value: ir.Value) -> ir.Value:
        return self.Cast(value, to=ir.DataType.INT64)
