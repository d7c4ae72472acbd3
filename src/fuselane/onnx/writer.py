"""Writing a graph a node at a time, with torch tensors for weights."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

_MICROSOFT = "com.microsoft"
_CONTRIB_OPS = (
    "GatherBlockQuantized",
    "GroupQueryAttention",
    "MatMulNBits",
    "QuickGelu",
    "SkipSimplifiedLayerNormalization",
)


class Writer:
    def __init__(self, dtype: torch.dtype):
        self.type = {torch.float32: ir.DataType.FLOAT, torch.float16: ir.DataType.FLOAT16}[dtype]
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, _MICROSOFT: 1}, name="main")
        self._scope = self.graph  # where nodes go

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.ops(kind, inputs, 1, **attributes)[0]

    def ops(self, kind: str, inputs: Sequence[ir.Value | None], outputs: int, **attributes: Any) -> Sequence[ir.Value]:
        node = ir.node(kind, inputs, attributes, domain=_MICROSOFT * (kind in _CONTRIB_OPS), num_outputs=outputs)
        node.name = f"{self._scope.name}.{len(self._scope)}.{kind}"
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}.{index}"
        self._scope.append(node)
        return node.outputs

    def branch(self, name: str, write: Callable[[], ir.Value]) -> ir.Graph:
        """The nodes that `write` makes, as a branch of an If."""
        branch = self._scope = ir.Graph([], [], nodes=[], name=name)
        branch.outputs.append(write())
        self._scope = self.graph
        return branch

    def input(self, name: str, kind: ir.DataType, shape: Sequence[Any]) -> ir.Value:
        self.graph.inputs.append(ir.val(name, kind, shape))
        return self.graph.inputs[-1]

    def output(self, name: str, value: ir.Value, shape: Sequence[Any]) -> None:
        value.name, value.dtype, value.shape = name, self.type, ir.Shape(shape)
        self.graph.outputs.append(value)

    def whole(self, value: int | list[int]) -> ir.Value:
        name = f"int64 {value}"
        return self.graph.initializers.get(name) or self._constant(ir.tensor(np.array(value, np.int64), name=name))

    def tensor(self, name: str, tensor: Tensor) -> ir.Value:
        return self._constant(ir.tensor(tensor.contiguous().numpy(), name=name))

    def lazy(self, name: str, shape: Sequence[int], make: Callable[[], Tensor]) -> ir.Value:
        """Made only while it is written, so that a second copy of the weights never exists."""
        return self._constant(ir.LazyTensor(lambda: ir.tensor(make().numpy()), self.type, ir.Shape(shape), name=name))

    def _constant(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=tensor.name, const_value=tensor)
        self.graph.register_initializer(value)
        return value
