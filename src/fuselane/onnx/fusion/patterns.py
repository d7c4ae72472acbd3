"""The forms that attention takes in a graph, as rules for onnxscript's rewriter.

A pattern has a fixed depth, but scales, caps and masks come in any number and order. So unfused attention becomes an
intermediate node, `Attend(anchor, source, scores)`, which folds them in one at a time until its scores are a product.
`anchor` is the softmax's output. `source` is the layer's result as the graph had it, in case it must be skipped.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.pattern import ANY_VALUE, OrValue, RewriteRule, RewriteRuleSet, Var

from fuselane.onnx.fusion import layers
from fuselane.onnx.fusion.graphs import INTERMEDIATE, MICROSOFT, Declined, kind, operands, readers
from fuselane.onnx.fusion.layers import HIDDEN, Layer, Mask, Scoring
from fuselane.onnx.fusion.rules import HANDOVER, Fusion, Lowering, Rule
from fuselane.onnx.fusion.views import FLAT, View, split

_ATTRIBUTES = {
    *("num_heads", "q_num_heads", "kv_num_heads", "scale", "softcap", "is_causal", "unidirectional"),
    *("mask_filter_value", "softmax_precision", "qk_matmul_output_mode"),
}


def rewrite(model: ir.Model, fusion: Fusion) -> None:
    """Each stage goes over the whole graph. On each node, the first rule whose check passes is applied."""
    unfused = [_Fold.rule(fusion), _MirroredFold.rule(fusion), _Product.rule(fusion), _RESTORE]
    fused = [_Standard.rule(fusion), _MultiHead.rule(fusion)]
    for stage in [_Softmax.rule(fusion)], unfused + fused, [HANDOVER]:
        RewriteRuleSet(stage).apply_to_model(model)
    model.opset_imports.pop(INTERMEDIATE, None)


class _Softmax(Rule):
    """A softmax that weights the values opens an `Attend`."""

    def pattern(self, op: Any, scores: Var, value: Var, fill: Var) -> Any:
        weights, training = op.Softmax(scores, _outputs=["anchor"]), Var("training", can_match_none=True)
        # Casts, dropout that is off and a guard against NaN may follow, in any order.
        for _ in range(8):
            guarded = op.Where(op.IsNaN(weights), fill, weights)
            weights = OrValue([op.Cast(weights), op.Dropout(weights, ANY_VALUE, training), guarded, weights])
        return op.MatMul(weights, value, _outputs=["result"])

    def vet(self, nodes: list[ir.Node], anchor: ir.Value, fill: Any, training: Any = None, **_: Any) -> None:
        if (rank := self.probe[anchor][0].ndim) != 4:
            raise Declined(f"its scores have {rank} axes, not batch, heads, queries and keys")
        if self.node.attributes.get_int("axis", -1) not in (-1, 3):
            raise Declined("its softmax is not over the keys")
        for weights in (node.outputs[0] for node in reversed(nodes[1:])):
            if weights.is_graph_output():
                raise Declined("its weights are an output of the graph")
            for node in readers(weights):
                setting = {"Where": fill, "Dropout": training}.get(kind(node))
                rounds = kind(node) == "Cast" and self.probe.dtype(node.outputs[0]).kind != "f"
                if node not in nodes or rounds or (setting and self.probe.scalar(setting) != 0):
                    raise Declined(layers.astray(weights))

    def rewrite(self, op: Any, anchor: ir.Value, scores: ir.Value, result: Any, fill: Any, **_: Any) -> Any:
        self.fusion.scorings[anchor] = Scoring(self.node, zeroes=fill is not None)
        source = op.MatMul(*result.producer().inputs, _name=result.producer().name)
        return op.Attend(anchor, source, scores, _domain=INTERMEDIATE)


class _Fold(Rule):
    """`Attend` takes in the last step on its scores. Its scale is what they are multiplied by from there on."""

    def steps(self, op: Any, scores: Var, other: Var, mask: Var) -> list[Any]:
        arithmetic = op.Mul(scores, other), op.Div(scores, other), op.Add(scores, other)
        return [*arithmetic, op.Where(mask, scores, other, _outputs=["kept"]), op.Tanh(scores), op.Cast(scores)]

    def pattern(self, op: Any, anchor: Var, source: Var, scores: Var, other: Var, mask: Var) -> Any:
        return op.Attend(anchor, source, OrValue(self.steps(op, scores, other, mask), "step"), _domain=INTERMEDIATE)

    def vet(self, anchor: ir.Value, step: ir.Value, scores: ir.Value, other: Any, mask: Any, **bound: Any) -> None:
        so_far, number = self.fusion.scorings[anchor], (other and self.probe.scalar(other)) or 0.0
        maskable = not so_far.softcap and other is not scores and layers.is_scores(self.probe, scores, step)
        match kind(_sole_producer(step)):
            case "Mul" if number > 0:
                self.folded = replace(so_far, scale=so_far.scale * number)
            case "Div" if number > 0:
                self.folded = replace(so_far, scale=so_far.scale / number)
            case "Add" if maskable and so_far.scale == 1:
                self.folded = replace(so_far, masks=(*so_far.masks, Mask(other, "add")))
            case "Where" if maskable and number * so_far.scale <= HIDDEN:
                self.folded = replace(so_far, masks=(*so_far.masks, Mask(mask, "keep" if "kept" in bound else "drop")))
            case "Tanh" if not so_far.softcap:
                self.folded = replace(so_far, softcap=so_far.scale)
            case "Cast" if self.probe.dtype(step).kind == "f":
                self.folded = so_far
            case _:
                raise _foreign(step)

    def rewrite(self, op: Any, anchor: ir.Value, source: ir.Value, scores: ir.Value, **_: Any) -> Any:
        self.fusion.scorings[anchor] = self.folded
        return op.Attend(anchor, source, scores, _domain=INTERMEDIATE)


class _MirroredFold(_Fold):
    def steps(self, op: Any, scores: Var, other: Var, mask: Var) -> list[Any]:
        return [op.Mul(other, scores), op.Add(other, scores), op.Where(mask, other, scores)]


class _Product(Lowering):
    """An `Attend` with nothing left to fold is a whole layer, if its scores are queries times keys."""

    def pattern(self, op: Any, anchor: Var, query: Var, key: Var, narrow: Var) -> Any:
        source = op.MatMul(ANY_VALUE, OrValue([op.Cast(narrow), ANY_VALUE], "value"))
        scores = OrValue([op.MatMul(query, key), ANY_VALUE], "scores")
        return op.Attend(anchor, source, scores, _domain=INTERMEDIATE, _outputs=["result"])

    def read(self, anchor: ir.Value, scores: ir.Value, query: Any, key: Any, value: Any, **bound: Any) -> Layer:
        probe = self.probe
        if kind(_sole_producer(scores)) != "MatMul":
            raise _foreign(scores)
        if bound["narrow"] and probe.dtype(value).itemsize > probe.dtype(query).itemsize:
            # The values were widened to meet an fp32 softmax. The fused operators sum in fp32 too.
            value = bound["narrow"]
        if any(probe[operand][0].ndim != 4 for operand in (query, key, value)):
            raise Declined("its operands do not all have batch, heads, tokens and head size as their axes")
        if probe[scores][0].shape != probe[anchor][0].shape:
            raise Declined("its mask is larger than its scores")
        views = split(probe, query), split(probe, key, "bnhs"), split(probe, value), split(probe, bound["result"])
        return layers.read(probe, self.fusion.scorings[anchor], views, {})


# An `Attend` that no rule took gives way to the graph's own nodes.
_RESTORE = RewriteRule(
    lambda op, source: op.Attend(ANY_VALUE, source, ANY_VALUE, _domain=INTERMEDIATE), lambda op, source: source
)


class _Standard(Lowering):
    def pattern(self, op: Any, query: Var, key: Var, value: Var) -> Any:
        return op.Attention(query, key, value, *_optional("mask"), _outputs=["anchor"], _allow_other_inputs=True)

    def read(self, anchor: ir.Value, mask: Any, bias: Any = None, padding: Any = None, **bound: Any) -> Layer:
        probe, node, options = self.probe, self.node, self.node.attributes
        unknown = [each.name for each in operands(node) if each not in (mask, bias, padding, *bound.values())]
        if names := unknown or sorted(set(options) - _ATTRIBUTES):
            raise Declined(f"it takes {names[0]!r}, which does not carry over")
        if any(output.uses() or output.is_graph_output() for output in node.outputs[3:]):
            raise Declined("its scores are used elsewhere")
        if not (anchor.uses() or anchor.is_graph_output()):
            raise Declined("only its cache is used")
        if padding and (probe[padding][0].ndim == 1 or options.get_float("mask_filter_value", HIDDEN) > HIDDEN):
            raise Declined("its key_padding_mask holds lengths, or only dims the keys that it hides")

        heads = options.get_int("q_num_heads", options.get_int("num_heads", 0))
        counts = heads, *[options.get_int("kv_num_heads", heads)] * 2, heads
        views = [
            View(each, FLAT, count, shape[2] // count)
            if len(shape := probe[each][0].shape) == 3
            else split(probe, each)
            for each, count in zip((bound["query"], bound["key"], bound["value"], anchor), counts, strict=True)
        ]
        masks = [Mask(padding, "keys")] if padding else []
        masks += [Mask(mask, "keep" if probe.dtype(mask) == np.bool_ else "add")] if mask else []
        scale, softcap = options.get_float("scale") or views[0].dim ** -0.5, options.get_float("softcap", 0.0)
        scoring = Scoring(node, scale, softcap, tuple(masks), zeroes=kind(node) == "Attention")
        causal = bool(options.get_int("is_causal") or options.get_int("unidirectional"))
        past = [each for each in (bound["past_key"], bound["past_value"]) if each]
        return layers.read(probe, scoring, views, {"causal": causal, "bias": bias, "past": past})


class _MultiHead(_Standard):
    def pattern(self, op: Any, query: Var, key: Var, value: Var) -> Any:
        inputs = query, key, value, *_optional("bias", "padding", "mask")
        return op.MultiHeadAttention(*inputs, _domain=MICROSOFT, _outputs=["anchor"], _allow_other_inputs=True)


def _optional(*names: str) -> list[Var]:
    return [Var(name, can_match_none=True) for name in (*names, "past_key", "past_value")]


def _sole_producer(scores: ir.Value) -> ir.Node:
    if (node := scores.producer()) is None or scores.is_graph_output() or len(readers(scores)) != 1:
        raise Declined("its scores are used elsewhere, or come from no product")
    return node


def _foreign(scores: ir.Value) -> Declined:
    node = _sole_producer(scores)
    return Declined(f"its scores come through {kind(node)} {node.name!r}, which is no scale, cap or mask")
