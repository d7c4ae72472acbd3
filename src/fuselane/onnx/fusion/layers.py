"""Finding attention in a graph, and reading what each layer computes."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from fuselane.onnx.fusion.graphs import MICROSOFT, Declined, kind, operands, readers
from fuselane.onnx.fusion.probe import Probe
from fuselane.onnx.fusion.views import FLAT, HEADS, View, as_scaling, heads_first

MULTI_HEAD = f"{MICROSOFT}.MultiHeadAttention"
# A score this low leaves a key no weight. It is the mildest value that models use.
HIDDEN = -1e4

_FUSED = (f"{MICROSOFT}.GroupQueryAttention", f"{MICROSOFT}.Attention")
_PRODUCTS = ("MatMul", "Einsum", f"{MICROSOFT}.FusedMatMul")
_ON_SCORES = ("Add", "Mul", "Div", "Where", "Tanh", "Cast")
_ATTRIBUTES = {
    *("num_heads", "q_num_heads", "kv_num_heads", "scale", "softcap", "is_causal", "unidirectional"),
    *("mask_filter_value", "softmax_precision", "qk_matmul_output_mode"),
}


class Mask(NamedTuple):
    """Added to the scores; true where a key is kept, or dropped; or MultiHeadAttention's, which has no head axis."""

    value: ir.Value
    form: Literal["add", "keep", "drop", "keys"]


@dataclass(slots=True)
class Layer:
    """softmax(softcap(scale * query @ key) + masks) @ value, whichever way the graph spells it."""

    node: ir.Node
    query: View
    key: View
    value: View
    result: View
    scale: float = 1.0
    softcap: float = 0.0
    masks: list[Mask] = field(default_factory=list)
    # Whether a query that sees no key gets zeros.
    zeroes: bool = False
    # What only a fused node has: a causal rule of its own, the three projections' biases, and a cache inside.
    causal: bool = False
    bias: ir.Value | None = None
    past: list[ir.Value] = field(default_factory=list)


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


def read(probe: Probe, node: ir.Node) -> Layer:
    layer = _read_unfused(probe, node) if kind(node) == "Softmax" else _read_fused(probe, node)
    views = layer.query, layer.key, layer.value
    dtypes = sorted({probe.dtype(view.value).name for view in views})
    if dtypes not in (["float32"], ["float16"]):
        raise Declined(f"it computes in {' and '.join(dtypes)}, not in one of float32 and float16")
    query, key, value = (heads_first(probe[view.value][0], view.layout, view.dim).shape for view in views)
    if query[0] != key[0] or key[:3] != value[:3] or query[1] % key[1]:
        raise Declined("its operands broadcast over the batch, or its queries over the heads")
    return layer


def _read_unfused(probe: Probe, softmax: ir.Node) -> Layer:
    if (rank := probe[softmax.outputs[0]][0].ndim) != 4:
        raise Declined(f"its scores have {rank} axes, not batch, heads, queries and keys")
    if softmax.attributes.get_int("axis", -1) not in (-1, 3):
        raise Declined("its softmax is not over the keys")
    mix, zeroes = _follow_weights(probe, softmax.outputs[0])

    # Walk back from the softmax. `scale` is what the scores are multiplied by from here to there.
    scores, scale, softcap, masks = operands(softmax)[0], 1.0, 0.0, []
    while True:
        if (node := scores.producer()) is None or scores.is_graph_output() or len(readers(scores)) != 1:
            raise Declined("its scores are used elsewhere, or come from no product")
        sources = [operand for operand in operands(node) if _is_scores(probe, operand, scores)]
        others = [operand for operand in operands(node) if operand not in sources[:1]]
        match kind(node):
            case "MatMul":
                break
            case "Cast" if probe.dtype(scores).kind == "f":
                scores = operands(node)[0]
            case "Mul" | "Div" if scaling := as_scaling(probe, node):
                scores, scale = scaling[0], scale * scaling[1]
            case "Tanh" if not softcap:
                scores, softcap = operands(node)[0], scale
            case "Add" if sources and others and scale == 1 and not softcap:
                scores = sources[0]
                masks.append(Mask(others[0], "add"))
            case "Where" if sources and (probe.scalar(others[-1]) or 0) * scale <= HIDDEN and not softcap:
                scores = sources[0]
                masks.append(Mask(others[0], "keep" if scores is node.inputs[1] else "drop"))
            case other:
                raise Declined(f"its scores come through {other} {node.name!r}, which is no scale, cap or mask")

    (query, key), value = operands(node), operands(mix)[1]
    if (
        (cast := value.producer())
        and kind(cast) == "Cast"
        and probe.dtype(value).itemsize > probe.dtype(query).itemsize
    ):
        # The values were widened to meet an fp32 softmax. The fused operators sum in fp32 too.
        value = operands(cast)[0]
    if any(probe[operand][0].ndim != 4 for operand in (query, key, value)):
        raise Declined("its operands do not all have batch, heads, tokens and head size as their axes")
    if probe[scores][0].shape != probe[softmax.outputs[0]][0].shape:
        raise Declined("its mask is larger than its scores")
    views = _split(probe, query), _split(probe, key, "bnhs"), _split(probe, value), _split(probe, mix.outputs[0])
    return Layer(softmax, *views, scale, softcap, masks, zeroes)


def _is_scores(probe: Probe, value: ir.Value, like: ir.Value) -> bool:
    if (node := value.producer()) is None or not probe.knows(value) or probe[value][0].shape != probe[like][0].shape:
        return False
    return kind(node) in _PRODUCTS or (
        kind(node) in _ON_SCORES and any(_is_scores(probe, operand, like) for operand in operands(node))
    )


def _follow_weights(probe: Probe, weights: ir.Value) -> tuple[ir.Node, bool]:
    """The product of the weights with the values, and whether NaNs are turned to zeros on the way."""
    zeroes = False
    while True:
        nodes = sorted(readers(weights), key=kind)
        if weights.is_graph_output():
            raise Declined("its weights are an output of the graph")
        match [kind(node) for node in nodes], operands(nodes[-1]):
            case ["MatMul"], [first, _] if first is weights:
                return nodes[0], zeroes
            case ["Cast"], _ if probe.dtype(nodes[0].outputs[0]).kind == "f":
                pass
            case ["Dropout"], [_, *options] if len(options) < 2 or probe.scalar(options[1]) == 0:
                pass
            case ["IsNaN", "Where"], [test, fill, _] if test.producer() is nodes[0] and probe.scalar(fill) == 0:
                zeroes = True
            case kinds, _:
                raise Declined(f"its weights go to {' and '.join(kinds)}, not straight to a MatMul with the values")
        weights = nodes[-1].outputs[0]


def _read_fused(probe: Probe, node: ir.Node) -> Layer:
    options, standard = node.attributes, kind(node) == "Attention"
    query, key, value = operands(node)[:3]
    rest = [*node.inputs[3:], *[None] * 5]
    if standard:
        mask, past_key, past_value, *unknown = rest
        bias, padding = None, None
    else:
        bias, padding, mask, past_key, past_value, *unknown = rest
    if names := [each.name for each in unknown if each is not None] or sorted(set(options) - _ATTRIBUTES):
        raise Declined(f"it takes {names[0]!r}, which does not carry over")
    if any(output.uses() or output.is_graph_output() for output in node.outputs[3:]):
        raise Declined("its scores are used elsewhere")
    if padding is not None and (probe[padding][0].ndim == 1 or options.get_float("mask_filter_value", HIDDEN) > HIDDEN):
        raise Declined("its key_padding_mask holds lengths, or only dims the keys that it hides")

    heads = options.get_int("q_num_heads", options.get_int("num_heads", 0))
    counts = heads, *[options.get_int("kv_num_heads", heads)] * 2, heads
    views = [
        View(each, FLAT, count, probe[each][0].shape[2] // count) if probe[each][0].ndim == 3 else _split(probe, each)
        for each, count in zip((query, key, value, node.outputs[0]), counts, strict=True)
    ]
    layer = Layer(node, *views, zeroes=standard, bias=bias)  # type: ignore[misc, arg-type]
    layer.scale = options.get_float("scale") or layer.query.dim**-0.5
    layer.softcap = options.get_float("softcap", 0.0)
    layer.causal = bool(options.get_int("is_causal") or options.get_int("unidirectional"))
    layer.past = [each for each in (past_key, past_value) if each is not None]
    layer.masks = [] if padding is None else [Mask(padding, "keys")]
    if mask is not None:
        layer.masks.append(Mask(mask, "keep" if probe.dtype(mask) == np.bool_ else "add"))
    if layer.causal and lengths(probe, layer.query) != lengths(probe, layer.key):
        raise Declined("its causal rule is aligned to the first key, though there are more keys than queries")
    return layer


def lengths(probe: Probe, view: View) -> list[int]:
    return [array.shape[view.layout.index("s")] for array in probe[view.value]]


def _split(probe: Probe, value: ir.Value, layout: str = HEADS) -> View:
    shape = probe[value][0].shape
    return View(value, layout, shape[1], shape[layout.index("h")])
