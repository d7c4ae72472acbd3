"""Whether a layer's mask is one that lengths can replace.

A window of 4,096 keys does not show on a short input, and a long one through the whole model would cost too much.
So the nodes that make the mask are cut out and run alone, past every length that they mention.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from fuselane.errors import UnsupportedError
from fuselane.onnx.fusion.files import Session
from fuselane.onnx.fusion.graphs import MEASURES, Declined, ancestry, kind
from fuselane.onnx.fusion.inputs import Inputs, Sizes, ragged, unpadded
from fuselane.onnx.fusion.layers import HIDDEN, Mask
from fuselane.onnx.fusion.probe import Probe

_FAR = 8192  # the least length to try
_ENDLESS = 2**24  # from here on, a number stands for "all" or "never", not for a length

# From sizes and real tokens [batch, total] to the keys that each query sees [batch, heads, new, total].
Rule = Callable[[Sizes, np.ndarray], np.ndarray]


def causal_window(model: ir.Model, probe: Probe, inputs: Inputs, masks: tuple[Mask, ...], causal: bool) -> int | None:
    """How many keys a query sees, itself included, or None for all before it. Any other mask is declined."""
    sources = ancestry(mask.value for mask in masks)
    for value in sources:
        if value in inputs.values and value is not inputs.padding:
            raise Declined(f"its mask depends on the input {value.name!r}")
    rule = _isolate(model, probe, inputs, sources, masks, causal)

    far = _farthest(probe, inputs, sources, rule)
    seen = int(rule(far, unpadded(far))[0, 0, -1].sum())
    window = seen if 0 < seen < far.total else None
    for sizes in (far, inputs.fit(1, 2, far.past - 5), inputs.fit(3, 9, 0), inputs.fit(2, 3, 5), inputs.fit(3, 1, 9)):
        distance = np.arange(sizes.past, sizes.total)[:, None] - np.arange(sizes.total)
        band = (distance >= 0) & (distance < (window or sizes.total))
        trials = [unpadded(sizes)]
        if inputs.padding is not None:
            trials += [ragged(sizes), ragged(sizes) | (np.arange(sizes.total) >= sizes.total - 2)]
        for real in trials:
            wrong = rule(sizes, real) != (band & real[:, None, None, :])
            if (wrong & real[:, None, sizes.past :, None]).any():
                raise Declined("its mask is not causal" if real.all() else "its mask does not hide just the padding")
    return window


def _farthest(probe: Probe, inputs: Inputs, sources: list[ir.Value], rule: Rule) -> Sizes:
    """One token on a past that is longer than any number in the mask's nodes, or as long as their tables allow."""
    leaves = [value for value in sources if value.is_initializer() or kind(value.producer()) in ("Constant", *MEASURES)]
    arrays = [probe[value][0] for value in leaves]
    numbers = [abs(float(number)) for array in arrays if array.size <= 8 for number in array.flat]
    table = max((size for array in arrays for size in array.shape), default=0)
    longest = int(max(_FAR, table, *(number for number in numbers if number < _ENDLESS)))
    for total in (longest + 64, table):
        with suppress(Declined):
            if total > 8:
                sizes = inputs.fit(1, 1, total - 1)
                rule(sizes, unpadded(sizes))
                return sizes
    raise Declined("its mask cannot be computed for a long sequence, where a window would show")


def _isolate(
    model: ir.Model, probe: Probe, inputs: Inputs, sources: list[ir.Value], masks: tuple[Mask, ...], causal: bool
) -> Rule:
    shapes = {value: probe.formula(value) for value in sources if kind(value.producer()) in MEASURES}
    padding = [value for value in sources if value is inputs.padding]
    nodes = {value.producer() for value in sources if value not in shapes}
    names = dict.fromkeys(str(mask.value.name) for mask in masks)
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node) for node in model.graph if node in nodes],
        "mask",
        [
            onnx.helper.make_tensor_value_info(str(value.name), ir.DataType.from_numpy(probe.dtype(value)), None)
            for value in (*shapes, *padding)
        ],
        [onnx.helper.make_empty_tensor_value_info(name) for name in names],
        [onnx.numpy_helper.from_array(probe[value][0], value.name) for value in sources if value.is_initializer()],
    )
    opsets = [onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items()]
    alone = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version).SerializeToString()

    def rule(sizes: Sizes, real: np.ndarray) -> np.ndarray:
        feeds = {str(value.name): real.astype(probe.dtype(value)) for value in padding}
        for value, formula in shapes.items():
            dims = [getattr(sizes, each) if isinstance(each, str) else each for each in formula]
            feeds[str(value.name)] = np.array(dims, np.int64).reshape(probe[value][0].shape)
        visible = np.tri(sizes.new, sizes.total, sizes.past if causal else sizes.total, bool)[None, None]
        try:
            arrays = Session(alone, "its mask", optimize=False).run(feeds) if masks else {}
            for mask in masks:
                visible = visible & _visible(arrays[str(mask.value.name)], mask.form)
        except (UnsupportedError, ValueError) as error:
            raise Declined(f"its mask cannot be computed for {sizes.new} tokens after {sizes.past}") from error
        return visible

    return rule


def _visible(array: np.ndarray, form: str) -> np.ndarray:
    if form == "add" and ((array != 0) & ~(array <= HIDDEN)).any():
        raise Declined("it adds a bias to its scores")
    if form == "keys":
        return np.expand_dims(array > 0, tuple(range(1, 5 - array.ndim)))
    return array if form == "keep" else array == 0
