"""Readying a model to decode on a CPU, where its speed is that of reading its weights."""

from dataclasses import replace

import torch
from torch import Tensor

from fuselane.model.linear import Linear
from fuselane.model.llama import LINEARS, Llama
from fuselane.ops import cpu_products


def pack_weights(model: Llama) -> Llama:
    """Halve the bytes that an fp32 model reads, wherever that changes nothing. It works in place, a layer at a time."""
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return model

    def packed(linear: Linear) -> Linear:
        if not isinstance(linear.weight, Tensor) or (copy := cpu_products.pack(linear.weight)) is None:
            return linear
        tied = linear.weight.data_ptr() == model.embedding.data_ptr()
        return replace(linear, weight=linear.weight if tied else linear.weight.half(), packed=copy)

    for i, layer in enumerate(model.layers):
        parts = {name: getattr(layer, name) for name in LINEARS}
        changes: dict = {name: packed(part) for name, part in parts.items() if isinstance(part, Linear)}
        model.layers[i] = replace(layer, **changes)
    model.head = packed(model.head)
    return model
