"""One rank's graph of a model that is split by heads."""

import onnx_ir as ir

from fuselane.errors import ArgumentError
from fuselane.onnx.fusion.graphs import MICROSOFT, kind

_COLLECTIVES = (f"{MICROSOFT}.AllReduce", f"{MICROSOFT}.AllGather")
# The attributes that count heads, of which the last counts those of the cache, and the cache's place among the inputs.
_HEADS = {f"{MICROSOFT}.MultiHeadAttention": (["num_heads"], 6), "Attention": (["q_num_heads", "kv_num_heads"], 4)}


def collectives(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if kind(node) in _COLLECTIVES]


def divide_heads(model: ir.Model, world_size: int) -> None:
    """Sharding tools split the weights, and leave the whole model's head counts on the nodes."""
    nodes = [node for node in model.graph if kind(node) in _HEADS and _HEADS[kind(node)][0][0] in node.attributes]
    if not nodes and not collectives(model):
        raise ArgumentError(
            f"world_size is {world_size}, but the graph has no collective and no node that counts heads; "
            "leave it out, as the heads are read from the tensors"
        )
    for node in collectives(model):
        if (ranks := node.attributes.get_int("group_size", world_size)) != world_size:
            raise ArgumentError(f"world_size is {world_size}, but node {node.name!r} gathers from {ranks} ranks")
    for node in nodes:
        names, slot = _HEADS[kind(node)]
        counts = {name: node.attributes.get_int(name, 0) for name in names}
        past = node.inputs[slot] if slot < len(node.inputs) else None
        if past is not None and past.shape is not None and past.shape[1] == counts[names[-1]]:
            if collectives(model):
                continue
            raise ArgumentError(f"world_size is {world_size}, but node {node.name!r} has all its heads; leave it out")
        for name, count in counts.items():
            if count % world_size:
                raise ArgumentError(f"world_size {world_size} does not divide {name} {count} of node {node.name!r}")
            node.attributes[name] = ir.AttrInt64(name, count // world_size)


def alone(model: ir.Model) -> ir.Model:
    """A copy that runs in one process: local nodes of the same shapes stand in for the collectives."""
    copy = model.clone()
    for node in collectives(copy):
        ranks, axis = node.attributes.get_int("group_size", 1), node.attributes.get_int("axis", 1)
        op_type, attributes = ("Concat", {"axis": axis}) if ranks > 1 else ("Identity", {})
        local = [ir.node(op_type, [part] * ranks, attributes) for part in node.inputs]
        wholes = [each.outputs[0] for each in local]
        ir.convenience.replace_nodes_and_values(copy.graph, node, [node], local, node.outputs, wholes)
    return copy
