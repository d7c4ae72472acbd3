"""What the attention rules share: how they refuse a layer, and what they put in its place."""

from abc import abstractmethod
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import MatchContext, MatchResult, RewriteRule, RewriteRuleClassBase

from fuselane.onnx.fusion import grouped, masks, multihead
from fuselane.onnx.fusion.graphs import INTERMEDIATE, Builder, Declined
from fuselane.onnx.fusion.inputs import Inputs
from fuselane.onnx.fusion.layers import Layer, Scoring, astray
from fuselane.onnx.fusion.lengths import Lengths
from fuselane.onnx.fusion.probe import Probe
from fuselane.onnx.fusion.report import Outcome
from fuselane.onnx.fusion.views import place_result


class Fusion:
    """What the rules know of a graph, and what they have done to it."""

    def __init__(self, model: ir.Model, nodes: list[ir.Node], probe: Probe, inputs: Inputs, any_padding: bool) -> None:
        self.probe, self.inputs, self.any_padding = probe, inputs, any_padding
        self.window_of = cache(partial(masks.causal_window, model, probe, inputs))
        # A layer keeps this reason only if no pattern matches it. Otherwise the last check has the last word.
        self.outcomes = {node: Outcome(str(node.name), None, astray(node.outputs[0], onward=True)) for node in nodes}
        self.scorings: dict[ir.Value, Scoring] = {}
        self.plans: list[grouped.Plan] = []
        self.dtypes: set[np.dtype] = set()
        self._lengths: dict[int | None, Lengths] = {}

    def group(self, op: Builder, plan: grouped.Plan) -> ir.Value:
        """Layers with the same window share their lengths, and the first layer's cache is checked for all."""
        self.plans.append(plan)
        first = self.plans[0]
        if plan.window not in self._lengths:
            self._lengths[plan.window] = Lengths(op, self.inputs, first.query.value, first.value.past, plan.window)
        return grouped.build(op, self.probe, plan, self._lengths[plan.window], first=plan is first)


class Rule(RewriteRuleClassBase):
    """The pattern binds `anchor` to the first output of the node that the layer is known by."""

    def __init__(self, fusion: Fusion) -> None:
        # Others may still measure what was matched, so nodes go only when nothing reads them.
        super().__init__(remove_nodes=False)
        self.fusion, self.probe = fusion, fusion.probe

    @abstractmethod
    def vet(self, *_: Any, **bound: Any) -> None:
        """Raise Declined, or keep what `rewrite` needs."""

    def check(self, context: MatchContext, **bound: Any) -> MatchResult:  # type: ignore[override]
        result, self.node = MatchResult(), bound["anchor"].producer()
        if self.node not in self.fusion.outcomes:
            return result.fail("it is not one of the source's layers, or is out of reach")
        try:
            self.vet(nodes=list(context.nodes), **bound)
        except Declined as reason:
            self.fusion.outcomes[self.node] = Outcome(self.node.name, None, result.fail(str(reason)).reason)
        return result


class Lowering(Rule):
    """A whole layer becomes GroupQueryAttention if it can, or else MultiHeadAttention."""

    @abstractmethod
    def read(self, *_: Any, **bound: Any) -> Layer: ...

    def vet(self, **bound: Any) -> None:
        self.layer, self.plan, self.reason = self.read(**bound), None, None
        try:
            if not self.fusion.any_padding:
                self.plan = grouped.plan(self.probe, self.fusion.inputs, self.layer, self.fusion.window_of)
        except Declined as reason:
            self.reason = f"not GroupQueryAttention, as {reason}"
        if self.plan is None and (refusal := multihead.refusal(self.probe, self.layer)):
            raise Declined("; ".join(filter(None, [self.reason, refusal])))

    def rewrite(self, op: Any, **_: Any) -> ir.Value:
        op, operator = Builder(op), "GroupQueryAttention" if self.plan else "MultiHeadAttention"
        self.fusion.outcomes[self.node] = Outcome(self.node.name, operator, self.reason)
        self.fusion.dtypes.add(dtype := self.probe.dtype(self.layer.query.value))
        flat = self.fusion.group(op, self.plan) if self.plan else multihead.build(op, self.probe, self.layer)
        result = place_result(op, self.probe, self.layer.result, flat, dtype)
        for old, new in op.handovers.items():
            result = op.Handover(result, old, new, _domain=INTERMEDIATE)
        return result


# A rule replaces a fixed number of values, but a layer may also give a cache, its sizes and its joined heads. So each
# of these rides on the layer's result, as `Handover(result, old, new)`, until every layer has been read.
HANDOVER = RewriteRule(
    lambda op, result, old, new: (op.Handover(result, old, new, _domain=INTERMEDIATE), old),
    lambda op, result, old, new: (result, new),
    remove_nodes=False,
)
