"""Rotary embeddings in front of a fused node, as one node each: they then need no split into heads.

The node takes the cosines and sines that the graph computes, so positions and scaling rules stay the graph's own.
Other forms, such as a partial rotation, stay as they are.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import RewriteRule, RewriteRuleSet

from fuselane.onnx.fusion.graphs import MEASURES, MICROSOFT, ancestry, kind
from fuselane.onnx.fusion.probe import Probe
from fuselane.onnx.fusion.views import FLAT, HEADS, View, trace

_SHUFFLES = ("Slice", "Split", "Neg", "Concat", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Gather")


def rewrite(model: ir.Model, probe: Probe) -> None:
    rules = [_Rotation(probe, interleaved) for interleaved in (False, True)]
    RewriteRuleSet(
        [RewriteRule(each.pattern, each.rewrite, each.check) for each in rules], commute=True
    ).apply_to_model(model)


class _Rotation:
    def __init__(self, probe: Probe, interleaved: bool) -> None:
        self.probe, self.interleaved = probe, interleaved

    def pattern(self, op: Any, x: Any, turned: Any, cos: Any, sin: Any, shape: Any) -> Any:
        return op.Reshape(op.Transpose(op.Add(op.Mul(x, cos), op.Mul(turned, sin)), perm=[0, 2, 1, 3]), shape)

    def check(self, context: Any, x: ir.Value, turned: ir.Value, cos: ir.Value, sin: ir.Value, **_: Any) -> bool:
        probe = self.probe
        # Only a Reshape that came with a fused node is new to the probe, and that one joins the heads.
        if probe.knows(context.root.outputs[0]) or not all(map(probe.knows, (x, turned, cos, sin))):
            return False
        for value in ancestry([turned], stop=x):
            if value is not x and kind(value.producer()) not in (*_SHUFFLES, *MEASURES) and not probe.fixed(value):
                return False
        return all(map(self._rotates, probe[x], probe[turned], probe[cos], probe[sin]))

    def _rotates(self, x: np.ndarray, turned: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> bool:
        batch, _, length, dim = x.shape if x.ndim == 4 else (0, 0, 0, 1)
        if dim % 2 or turned.shape != x.shape or cos.shape != sin.shape:
            return False
        first, second = (np.s_[..., each] for each in self._halves(dim))
        return cos.shape in ((batch, 1, length, dim), (1, 1, length, dim)) and all(
            np.array_equal(left[first], right[second])
            for left, right in ((turned, -x), (x, turned), (cos, cos), (sin, sin))
        )

    def _halves(self, dim: int) -> tuple[slice, slice]:
        if self.interleaved:
            return slice(0, dim, 2), slice(1, dim, 2)
        return slice(0, dim // 2, 1), slice(dim // 2, dim, 1)

    def rewrite(self, op: Any, x: ir.Value, cos: ir.Value, sin: ir.Value, shape: ir.Value, **_: Any) -> ir.Value:
        def ints(*numbers: int) -> ir.Value:
            return op.Constant(value_ints=numbers)

        heads, dim = self.probe[x][0].shape[1::2]
        flat = trace(self.probe, View(x, HEADS, heads, dim))[-1]
        if (flat.layout, flat.heads) == (FLAT, heads):
            x = flat.value
        else:
            x = op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), shape)

        # Each token gets a row of the tables to itself.
        half = self._halves(dim)[0]
        tables = [
            op.Reshape(op.Slice(table, ints(0), ints(half.stop), ints(3), ints(half.step)), ints(-1, dim // 2))
            for table in (cos, sin)
        ]
        rows = ints(0)
        if any(array.shape[0] > 1 for array in self.probe[cos]):
            grid = op.Gather(op.Shape(cos), ints(0, 2))
            count = op.ReduceProd(grid, keepdims=0)
            rows = op.Reshape(op.Range(op.Constant(value_int=0), count, op.Constant(value_int=1)), grid)
        turned = op.RotaryEmbedding(x, rows, *tables, interleaved=int(self.interleaved), _domain=MICROSOFT)
        # On CUDA, ONNX Runtime folds a rotation into the attention that reads it directly, and drops `rows`.
        return op.Reshape(turned, op.Shape(turned))
