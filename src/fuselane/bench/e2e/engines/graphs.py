"""What an ONNX model file says of how it will run."""

from pathlib import Path
from typing import NamedTuple

from fuselane.bench.e2e.engines.base import Footprint

_INT8_PRODUCTS = {"MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QLinearMatMul"}


class Graph(NamedTuple):
    attention: str  # its operator
    weights: str | None  # None is floats
    footprint: Footprint


def read_graph(path: Path) -> Graph:
    import onnx_ir

    graph = onnx_ir.load(path).graph  # external weights stay on disk
    sizes = {value: value.const_value.nbytes for value in graph.initializers.values() if value.const_value is not None}
    # A tied head is the embedding table, transposed.
    products = [node for node in graph if "MatMul" in node.op_type or node.op_type in ("Gemm", "Transpose")]
    multiplied = {value for node in products for value in node.inputs if value in sizes}
    bits = [node.attributes.get_int("bits", 4) for node in products if node.op_type == "MatMulNBits"]
    bits += [8 for node in products if node.op_type in _INT8_PRODUCTS]
    return Graph(
        next((node.op_type for node in graph if node.op_type.endswith("Attention")), "unfused"),
        f"int{min(bits)}" if bits else None,
        Footprint(sum(sizes.values()), sum(sizes[value] for value in multiplied)),
    )
