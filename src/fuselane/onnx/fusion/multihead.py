"""A layer as MultiHeadAttention. It takes the graph's own mask, so it honours any padding, window or bias."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from fuselane.onnx.fusion.graphs import MICROSOFT, Builder, inputs_behind, kind
from fuselane.onnx.fusion.layers import MULTI_HEAD, Layer, Mask, lengths
from fuselane.onnx.fusion.probe import Probe
from fuselane.onnx.fusion.views import FLAT, HEADS, View, trace


def refusal(probe: Probe, layer: Layer) -> str | None:
    if kind(layer.node) == MULTI_HEAD:
        return "it is already MultiHeadAttention"
    if layer.softcap:
        return "MultiHeadAttention cannot cap scores"
    if layer.key.heads != layer.query.heads:
        return "MultiHeadAttention cannot share heads"
    if layer.causal and set(inputs_behind(layer.query.value)) != set(inputs_behind(layer.key.value)):
        return "it is causal, and its queries and keys may differ in number"
    keys = lengths(probe, layer.key)[0] + sum(probe[past][0].shape[2] for past in layer.past[:1])
    if any(probe[mask.value][0].shape[-1:] != (keys,) for mask in layer.masks):
        return "its mask does not have a column for each key"
    return None


def build(op: Builder, probe: Probe, layer: Layer) -> ir.Value:
    heads = layer.query.heads
    query, key, value = (
        [view for view in trace(probe, start, scaled=start is not layer.value) if view.heads == heads][-1]
        for start in (layer.query, layer.key, layer.value)
    )
    layout = FLAT if value.layout == FLAT or layer.past or layer.causal else HEADS
    dtype = probe.dtype(query.value)
    # Low enough to hide a key, with room left to add a score or change the base without reaching -inf, and so NaN.
    floor = np.array(np.finfo(dtype).min / 2, dtype)

    bias = seeing = None
    if layer.masks:
        bias = reduce(op.Add, (_additive(op, probe, mask, dtype) for mask in layer.masks))
        bias = _expand(op, probe, layer, query, bias)
        if layer.zeroes:
            seeing = op.Cast(op.Greater(bias, np.array(-np.inf, dtype)), to=ir.DataType.FLOAT)
            seeing = op.Cast(op.Sign(op.ReduceSum(seeing, [3])), to=ir.DataType.from_numpy(dtype))
        bias = op.Max(bias, floor)

    arguments = query.build(op, FLAT), key.build(op, layout), value.build(op, layout), None, None, bias, *layer.past
    attributes = {"num_heads": heads, "scale": layer.scale * query.factor * key.factor}
    if layer.causal:
        attributes |= {"unidirectional": 1, "mask_filter_value": float(floor)}
    result = op.MultiHeadAttention(*arguments, **attributes, _domain=MICROSOFT, _outputs=len(layer.node.outputs[:3]))
    if len(layer.node.outputs) > 1:
        result, *presents = result
        op.handovers.update(zip(layer.node.outputs[1:], presents, strict=False))

    if seeing is not None and any(probe[mask.value][0].shape[-3:-2] > (1,) for mask in layer.masks):
        split = View(result, FLAT, heads, value.dim).build(op, HEADS)
        result = View(op.Mul(split, seeing), HEADS, heads, value.dim).build(op, FLAT)
    elif seeing is not None:
        result = op.Mul(result, op.Squeeze(seeing, [1]))
    return result


def _additive(op: Builder, probe: Probe, mask: Mask, dtype: np.dtype) -> ir.Value:
    if mask.form == "add":
        same = probe.dtype(mask.value) == dtype
        return mask.value if same else op.Cast(mask.value, to=ir.DataType.from_numpy(dtype))
    shown, hidden = np.array(0, dtype), np.array(-np.inf, dtype)
    return op.Where(mask.value, *((shown, hidden) if mask.form == "keep" else (hidden, shown)))


def _expand(op: Builder, probe: Probe, layer: Layer, query: View, bias: ir.Value) -> ir.Value:
    """The operator broadcasts its bias over batch and heads, but not over queries."""
    for mask in layer.masks:
        if [array.shape[2] if array.ndim == 4 else None for array in probe[mask.value]] == lengths(probe, query):
            return bias
    return op.Expand(bias, op.Concat([1, 1], op.size(query.value, query.layout.index("s")), [1], axis=0))
