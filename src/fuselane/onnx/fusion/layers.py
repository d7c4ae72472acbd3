"""Counting the layers of attention in a graph, and what each one computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import onnx_ir as ir

from fuselane.onnx.fusion.graphs import MICROSOFT, Declined, kind, operands, readers
from fuselane.onnx.fusion.probe import Probe
from fuselane.onnx.fusion.views import View, heads_first

MULTI_HEAD = f"{MICROSOFT}.MultiHeadAttention"
# A score this low leaves a key no weight. It is the mildest value that models use.
HIDDEN = -1e4

_FUSED = (f"{MICROSOFT}.GroupQueryAttention", f"{MICROSOFT}.Attention")
_PRODUCTS = ("MatMul", "Einsum", f"{MICROSOFT}.FusedMatMul")
_ON_SCORES = ("Add", "Mul", "Div", "Where", "Tanh", "Cast")


class Mask(NamedTuple):
    """Added to the scores; true where a key is kept, or dropped; or MultiHeadAttention's, which has no head axis."""

    value: ir.Value
    form: Literal["add", "keep", "drop", "keys"]


@dataclass
class Scoring:
    """softmax(softcap(scale * scores) + masks), whichever way the graph spells it."""

    node: ir.Node
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[Mask, ...] = ()
    # Whether a query that sees no key gets zeros.
    zeroes: bool = False


@dataclass(kw_only=True)
class Layer(Scoring):
    """The scoring of query @ key, times value."""

    query: View
    key: View
    value: View
    result: View
    # What only a fused node has: a causal rule of its own, the three projections' biases, and a cache inside.
    causal: bool = False
    bias: ir.Value | None = None
    past: Sequence[ir.Value] = ()


def find(graph: ir.Graph) -> list[ir.Node]:
    """One node for each layer of attention: a fused operator, or a softmax that weights other activations."""
    return [
        node
        for node in graph.all_nodes()
        if kind(node) in ("Attention", MULTI_HEAD, *_FUSED) or (kind(node) == "Softmax" and _weights(node.outputs[0]))
    ]


def _weights(value: ir.Value, reach: int = 5) -> bool:
    return reach > 0 and any(
        not any(operand.is_initializer() for operand in operands(node))
        if kind(node) in _PRODUCTS
        else _weights(node.outputs[0], reach - 1)
        for node in readers(value)
    )


def out_of_reach(node: ir.Node, graph: ir.Graph) -> str | None:
    """The reason to skip a layer, if it shows without running the graph."""
    if node.graph is not graph:
        return "it is inside an If or a Loop; export that branch as a graph of its own"
    return f"it is already {node.op_type}" if kind(node) in _FUSED else None


def astray(weights: ir.Value, *, onward: bool = False) -> str:
    """The reason to skip a layer for what reads its weights. `onward` looks past what the rules would accept."""
    kinds = sorted(map(kind, readers(weights)))
    if onward and kinds in (["Cast"], ["Dropout"], ["IsNaN", "Where"]):
        return astray(max(readers(weights), key=kind).outputs[0], onward=True)
    return f"its weights go to {' and '.join(kinds)}, not straight to a MatMul with the values"


def is_scores(probe: Probe, value: ir.Value, like: ir.Value) -> bool:
    """Tells the scores from the mask, as either may be a node's first operand."""
    if (node := value.producer()) is None or not probe.knows(value) or probe[value][0].shape != probe[like][0].shape:
        return False
    return kind(node) in _PRODUCTS or (
        kind(node) in _ON_SCORES and any(is_scores(probe, operand, like) for operand in operands(node))
    )


def read(probe: Probe, scoring: Scoring, views: Sequence[View], extras: dict[str, Any]) -> Layer:
    """The layer of these queries, keys, values and result, if a fused operator could take them."""
    layer = Layer(**vars(scoring), query=views[0], key=views[1], value=views[2], result=views[3], **extras)
    if layer.causal and lengths(probe, layer.query) != lengths(probe, layer.key):
        raise Declined("its causal rule is aligned to the first key, though there are more keys than queries")
    dtypes = sorted({probe.dtype(view.value).name for view in views[:3]})
    if dtypes not in (["float32"], ["float16"]):
        raise Declined(f"it computes in {' and '.join(dtypes)}, not in one of float32 and float16")
    query, key, value = (heads_first(probe[view.value][0], view.layout, view.dim).shape for view in views[:3])
    if query[0] != key[0] or key[:3] != value[:3] or query[1] % key[1]:
        raise Declined("its operands broadcast over the batch, or its queries over the heads")
    return layer


def lengths(probe: Probe, view: View) -> list[int]:
    return [array.shape[view.layout.index("s")] for array in probe[view.value]]
