"""A decoder's layers as GroupQueryAttention."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from fuselane.onnx.fusion.graphs import MEASURES, MICROSOFT, Builder, Declined, kind, readers
from fuselane.onnx.fusion.inputs import Inputs
from fuselane.onnx.fusion.layers import Layer, Mask, lengths
from fuselane.onnx.fusion.lengths import Lengths
from fuselane.onnx.fusion.probe import Probe
from fuselane.onnx.fusion.views import FLAT, HEADS, View, nonempty, steps_back, trace


@dataclass(frozen=True, slots=True)
class Cache:
    """The keys or the values of a layer: `present`, an output, is `past`, an input, and then `new`."""

    past: ir.Value
    present: ir.Value
    new: View
    factor: float
    # Everything between `past` and the layer. Only the layer reads these, though others may measure them.
    path: list[ir.Value]


@dataclass(frozen=True, slots=True)
class Plan:
    layer: Layer
    query: View
    key: Cache
    value: Cache
    window: int | None
    shapes: dict[ir.Value, list[int | str]]
    # The name of each present, and of its past.
    caches: dict[str, str]


def plan(
    probe: Probe, inputs: Inputs, layer: Layer, window_of: Callable[[tuple[Mask, ...], bool], int | None]
) -> Plan | None:
    """None if the layer is not in a LLaMA-style decoder with a cache. Declined if it is, and does not fit."""
    key, value = _cache(probe, layer, 0), _cache(probe, layer, 1)
    if key is None or value is None:
        return None
    rotary = key.new.layout != FLAT or kind(key.new.value.producer()).endswith("RotaryEmbedding")
    if not (rotary or layer.past or key.new.heads < layer.query.heads):
        return None

    query = layer.query if layer.bias is not None else trace(probe, layer.query, scaled=True)[-1]
    query = query if query.heads == layer.query.heads else layer.query
    if query.dim % 8 or (key.new.heads, key.new.dim) != (value.new.heads, value.new.dim):
        raise Declined("its head size is no multiple of 8, or its keys and values differ in shape")
    if "past" in inputs.static or inputs.static.get("new", 1) > 1 or inputs.tokens(query.value) is None:
        raise Declined("the graph's lengths are fixed")
    if any(lengths(probe, view) != [sizes.new for sizes in probe.sizes] for view in (query, key.new)):
        raise Declined("it does not have one query and one new key for each token")
    path = key.path + value.path
    if any(
        len(readers(each)) > 1 or (each.is_graph_output() and each not in (key.present, value.present)) for each in path
    ):
        raise Declined("its cache is also read elsewhere")

    window = window_of(layer.masks, layer.causal)
    if window is not None and tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 24):
        raise Declined(f"it has a window, which onnxruntime {onnxruntime.__version__} makes one key too wide")
    measures = [node.outputs[0] for each in path for node in each.consumers() if kind(node) in MEASURES]
    caches = {str(each.present.name): str(each.past.name) for each in (key, value)}
    return Plan(layer, query, key, value, window, {shape: probe.formula(shape) for shape in measures}, caches)


def _cache(probe: Probe, layer: Layer, index: int) -> Cache | None:
    operand = (layer.key, layer.value)[index]
    if layer.past:
        if len(layer.node.outputs) < 3 or readers(present := layer.node.outputs[1 + index]):
            return None
        past, new, factor, path = layer.past[index], operand, 1.0, [present]
    else:
        *_, joined = views = trace(probe, operand, scaled=index == 0)
        concat = joined.value.producer()
        if concat is None or kind(concat) != "Concat" or joined.layout != HEADS or layer.bias is not None:
            return None
        if concat.attributes.get_int("axis") not in (2, -2) or len(parts := nonempty(probe, concat)) != 2:
            return None
        copies = (view.value for view in views if replace(view, value=joined.value) == joined)
        present = next((copy for copy in copies if copy.is_graph_output()), joined.value)
        past, factor = parts[0], joined.factor
        new = View(parts[1], HEADS, joined.heads, joined.dim)
        path = [value for value, _ in steps_back(probe, operand.value, scaled=index == 0)]

    stored = trace(probe, View(past, HEADS, new.heads, new.dim))[-1]
    if not (stored.value.is_graph_input() and present.is_graph_output()):
        return None
    if (stored.layout, stored.heads) != (HEADS, new.heads):
        return None
    if layer.bias is None:
        new = [view for view in trace(probe, new) if view.heads == new.heads][-1]
    return Cache(stored.value, present, new, factor, path + [value for value, _ in steps_back(probe, past)])


def build(op: Builder, probe: Probe, plan: Plan, sizes: Lengths, *, first: bool) -> ir.Value:
    layer, views = plan.layer, (plan.query, plan.key.new, plan.value.new)
    query, key, value = (view.build(op, FLAT) for view in views)
    if layer.bias is not None:
        biases = op.Split(layer.bias, [view.heads * view.dim for view in views], _outputs=3)
        query, key, value = (op.Add(*pair) for pair in zip((query, key, value), biases, strict=True))
    if first:
        value = sizes.blank_padding(value, ir.DataType.from_numpy(probe.dtype(plan.query.value)))

    # Positions and masks often come from the cache's shape, which a shared buffer would falsify.
    for shape, formula in plan.shapes.items():
        dims = [getattr(sizes, dim) if isinstance(dim, str) else [dim] for dim in formula]
        op.handovers[shape] = op.Reshape(op.Concat(*dims, axis=0), np.array(probe[shape][0].shape, np.int64))

    attributes: dict[str, Any] = {"num_heads": plan.query.heads, "kv_num_heads": plan.key.new.heads}
    attributes |= {"scale": layer.scale * plan.query.factor * plan.key.factor, "softcap": layer.softcap}
    if plan.window is not None:
        attributes["local_window_size"] = plan.window
    arguments = query, key, value, plan.key.past, plan.value.past, sizes.seqlens_k, sizes.total_sequence_length
    result, *presents = op.GroupQueryAttention(*arguments, **attributes, _domain=MICROSOFT, _outputs=3)
    op.handovers.update(zip((plan.key.present, plan.value.present), presents, strict=True))
    return result
