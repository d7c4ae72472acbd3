"""Rotary embeddings in front of a fused node, as one node each: they then need no split into heads.

The node takes the cosines and sines that the graph computes, so positions and scaling rules stay the graph's own.
Other forms, such as a partial rotation, stay as they are.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import RewriteRuleClassBase, RewriteRuleSet

from fuselane.onnx.fusion.graphs import MEASURES, MICROSOFT, Builder, ancestry, kind
from fuselane.onnx.fusion.probe import Probe
from fuselane.onnx.fusion.views import FLAT, split, trace

_SHUFFLES = ("Slice", "Split", "Neg", "Concat", "Reshape", "Unsqueeze", "Squeeze", "Flatten", "Gather")


def rewrite(model: ir.Model, probe: Probe) -> None:
    rules = [_Rotation.rule(probe, interleaved) for interleaved in (False, True)]
    RewriteRuleSet(rules, commute=True).apply_to_model(model)


class _Rotation(RewriteRuleClassBase):
    def __init__(self, probe: Probe, interleaved: bool) -> None:
        super().__init__()
        self.probe, self.interleaved = probe, interleaved

    def pattern(self, op: Any, x: Any, turned: Any, cos: Any, sin: Any, shape: Any) -> Any:
        return op.Reshape(op.Transpose(op.Add(op.Mul(x, cos), op.Mul(turned, sin)), perm=[0, 2, 1, 3]), shape)

    def check(self, context: Any, x: ir.Value, turned: ir.Value, cos: ir.Value, sin: ir.Value, **_: Any) -> bool:  # type: ignore[override]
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

    def rewrite(self, op: Any, x: ir.Value, cos: ir.Value, sin: ir.Value, **_: Any) -> ir.Value:
        op, start = Builder(op), split(self.probe, x)
        flat = trace(self.probe, start)[-1]
        x = (flat if (flat.layout, flat.heads) == (FLAT, start.heads) else start).build(op, FLAT)

        # Each token gets a row of the tables to itself.
        half = self._halves(start.dim)[0]
        tables = [
            op.Reshape(op.Slice(each, [0], [half.stop], [3], [half.step]), [-1, start.dim // 2]) for each in (cos, sin)
        ]
        rows: Any = [0]
        if any(array.shape[0] > 1 for array in self.probe[cos]):
            grid = op.Gather(op.Shape(cos), [0, 2])
            rows = op.Reshape(op.Range(0, op.ReduceProd(grid, keepdims=0), 1), grid)
        turned = op.RotaryEmbedding(x, rows, *tables, interleaved=int(self.interleaved), _domain=MICROSOFT)
        # On CUDA, ONNX Runtime folds a rotation into the attention that reads it directly, and drops `rows`.
        return op.Reshape(turned, op.Shape(turned))
