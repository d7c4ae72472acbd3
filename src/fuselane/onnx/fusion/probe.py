"""Every value in a graph, seen on a few small inputs.

Exporters spell a change of layout or a constant in many ways. What comes out is the same in all of them.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from fuselane.onnx.fusion import files, shards
from fuselane.onnx.fusion.graphs import MEASURES, Declined, ancestry, inputs_behind, kind, operands
from fuselane.onnx.fusion.inputs import Inputs, Sizes, unpadded

# Each size changes, and no two are alike in both, so a dimension shows which one it follows.
_SIZES = [(2, 3, 7), (3, 5, 4)]
_WEIGHT = 2**16  # elements from which a matrix is too large to keep copies of


class Probe:
    def __init__(self, model: ir.Model, inputs: Inputs, scratch: Path) -> None:
        self.sizes = [inputs.fit(*sizes) for sizes in _SIZES]
        watched = _activations(model.graph)
        copy = shards.alone(model)
        twins = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
        copy.graph.outputs[:] = [twins[str(value.name)] for value in watched]
        session = files.Session(files.save(copy, scratch / "trial.onnx"), "the source graph", optimize=False)
        feeds = [inputs.feeds(sizes, unpadded(sizes)) for sizes in self.sizes]
        runs = [feed | session.run(feed) for feed in feeds]
        # By name, as the rewriter gives a replacement the name of what it replaces.
        self._seen = {value.name: [run[str(value.name)] for run in runs] for value in (*inputs.values, *watched)}

    def __getitem__(self, value: ir.Value) -> list[np.ndarray]:
        """One array for each of `sizes`."""
        if self.knows(value):
            return self._seen[value.name]
        if value.const_value is not None:
            return [value.const_value.numpy()] * len(self.sizes)
        raise Declined(f"it takes the stored tensor {value.name!r} where activations belong")

    def knows(self, value: ir.Value) -> bool:
        return value.name in self._seen

    def dtype(self, value: ir.Value) -> np.dtype:
        return self[value][0].dtype

    def size(self, value: ir.Value) -> int | None:
        return self[value][0].size if self.knows(value) or value.is_initializer() else None

    def fixed(self, value: ir.Value) -> bool:
        """Whether no input can change the value. It may come from widths, such as the head size, but not lengths."""
        steps = [each for each in ancestry([value]) if each is value or kind(each.producer()) not in MEASURES]
        return not inputs_behind(value) and all(
            np.array_equal(self[each][0], self[each][1]) for each in steps if self.knows(each)
        )

    def scalar(self, value: ir.Value) -> float | None:
        return float(self[value][0].item()) if self.size(value) == 1 and self.fixed(value) else None

    def formula(self, shape: ir.Value) -> list[int | str]:
        """Each element of a measured shape, as a number or as the attribute of `Sizes` that it follows."""
        roles = {tuple(getattr(each, role) for each in self.sizes): role for role in (*Sizes._fields, "total")}
        seen = list(zip(*(array.reshape(-1).tolist() for array in self[shape]), strict=True))
        if any(first != second and (first, second) not in roles for first, second in seen):
            raise Declined(f"the size {shape.name!r} is neither fixed, nor the batch or a length")
        return [first if first == second else roles[first, second] for first, second in seen]


def _activations(graph: ir.Graph) -> list[ir.Value]:
    """Every node's outputs, less weights that are only being transposed or unpacked."""
    tensors = {value: value.const_value for value in graph.initializers.values() if value.const_value is not None}
    constant, weights = set(tensors), {value for value, tensor in tensors.items() if tensor.size >= _WEIGHT}
    for node in graph:
        if constant.issuperset(operands(node)):
            constant.update(node.outputs)
            if weights.intersection(operands(node)):
                weights.update(node.outputs)
    return [value for node in graph for value in node.outputs if value.name and value not in weights]
