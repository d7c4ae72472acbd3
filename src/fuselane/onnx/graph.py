"""A Llama as one ONNX graph, for prefill and decode alike.

Tokens stay packed end to end. Only GroupQueryAttention, which wants a rectangle, sees them padded on the right.

Rounding activations to 8 bits turns a difference in the last bit into a few percent of the logits' spread. So a graph
that rounds them keeps to kernels whose order of summation does not depend on the batch: see `paired` and `address`.
"""

from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

import fuselane
from fuselane.kernels.problems import Norm
from fuselane.kernels.weights import Int4Weight, Weight
from fuselane.model.linear import Linear, Unfused
from fuselane.model.llama import Layer, Llama
from fuselane.onnx import nbits
from fuselane.onnx.folder import cache_names, padded_head_dim
from fuselane.onnx.head import FloatHead, Int8Head
from fuselane.onnx.writer import Writer


def build(model: Llama, int8: bool) -> ir.Model:
    """With `int8`, quantized products round their activations to 8 bits, and the head is rounded to 8 bits too."""
    return _Builder(model, int8).build()


class _Builder(Writer):
    def __init__(self, model: Llama, int8: bool):
        super().__init__(model.dtype)
        self.model, self.config, self.int8 = model, model.config, int8
        self.head_dim = padded_head_dim(self.config)

    def build(self) -> ir.Model:
        token_ids = self.input("token_ids", ir.DataType.INT64, ["tokens"])
        new, past = (self.input(name, ir.DataType.INT64, ["batch"]) for name in ("new_lengths", "past_lengths"))
        wanted = self.input("wanted", ir.DataType.INT64, ["wanted"])
        greedy = self.input("greedy", ir.DataType.BOOL, [1])
        self.address(new, past)
        token_ids, kept = self.paired(token_ids), self.paired(wanted)

        embedding, matrix = self.model.embedding, self.model.head.weight
        assert isinstance(matrix, Tensor)
        head = Int8Head(self, matrix) if self.int8 else FloatHead(self, matrix)
        tied = matrix.data_ptr() == embedding.data_ptr()
        x = head.rows(token_ids) if tied else self.op("Gather", self.tensor("embedding", embedding), token_ids)
        update = None  # what is still to be added to x: the next norm does that
        for index, layer in enumerate(self.model.layers):
            at = f"layers.{index}"
            x, normed = self.add_and_norm(f"{at}.qkv", x, update, layer.qkv)
            attended = self.attend(index, layer, self.linear(f"{at}.qkv", normed, layer.qkv))
            if layer is self.model.layers[-1]:  # from here on, no token affects another
                x, attended = self.op("Gather", x, kept), self.op("Gather", attended, kept)
            update = self.linear(f"{at}.output", attended, layer.output)
            x, normed = self.add_and_norm(f"{at}.gate_up", x, update, layer.gate_up)
            update = self.linear(f"{at}.down", self.linear(f"{at}.gate_up", normed, layer.gate_up), layer.down)
        _, normed = self.add_and_norm("head", x, update, self.model.head)
        self.output("logits", head.logits(normed, self.op("Shape", wanted), greedy), ["wanted", self.config.vocab_size])
        return ir.Model(self.graph, ir_version=10, producer_name="fuselane", producer_version=fuselane.__version__)

    def address(self, new: ir.Value, past: ir.Value) -> None:
        """What every layer's attention shares: the lengths, the maps to and from the rectangle, and the angles."""
        op, zero, one = self.op, self.whole(0), self.whole(1)
        width = op("ReduceMax", new, keepdims=0)
        columns, counts = op("Range", zero, width, one), op("Unsqueeze", new, self.whole([1]))
        starts = op("CumSum", counts, zero, exclusive=1)
        # [batch, width]: the token in each cell. Padding repeats its row's last token, and so stays finite.
        self.spread = op("Add", starts, op("Min", columns, op("Sub", counts, one)))
        # [tokens, 2]: each token's cell
        self.collect = self.paired(op("Transpose", op("NonZero", op("Less", columns, counts))))
        # The operator takes a total equal to the width for first prompts. This sum equals it only if no row has a
        # past, so a batch that the operator would misread is one that it refuses.
        total = op("Add", op("ReduceMax", past, keepdims=0), width)
        last = op("Sub", op("Add", past, new), one)
        self.lengths = [op("Cast", value, to=ir.DataType.INT32) for value in (last, total)]
        turns, self.scale, self.sinks = self.model.turns, self.config.head_dim**-0.5, []
        if self.int8:
            # A sink that takes no weight rules out the CPU's tiled kernel, which sums by how many heads and queries
            # there are. The plain one is the faster at decoding if its scale is 1, so rotary scales q and k instead.
            self.sinks = [None, None, self.tensor("sinks", torch.full((self.config.heads,), -torch.inf))]
            turns, self.scale = turns * self.scale**0.5, 1.0
        tables = (F.pad(half, (0, self.head_dim // 2 - half.shape[1])) for half in turns.chunk(2, 1))
        self.turns = [self.tensor(n, x.to(self.model.dtype)) for n, x in zip(("cos", "sin"), tables, strict=True)]

    def paired(self, rows: ir.Value) -> ir.Value:
        """For 8-bit activations, an odd number of rows gains a copy of the first.

        MatMulNBits takes rows in pairs and adds the zero points' share last. A row that is alone in its tile of 128
        goes to another kernel, which subtracts them first.
        """
        if not self.int8:
            return rows
        odd = self.op("Mod", self.op("Shape", rows, end=1), self.whole([2]))
        return self.op("Concat", rows, self.op("Slice", rows, self.whole([0]), odd), axis=0)

    def attend(self, index: int, layer: Layer, qkv: ir.Value) -> ir.Value:
        config, op = self.config, self.op
        if layer.q_norm is not None:
            heads = op("Reshape", qkv, self.whole([0, -1, config.head_dim]))
            sizes = self.whole([config.heads, config.kv_heads, config.kv_heads])
            q, k, v = self.ops("Split", [heads, sizes], 3, axis=1)
            q, k = self.norm(f"layers.{index}.q", q, layer.q_norm), self.norm(f"layers.{index}.k", k, layer.k_norm)
            qkv = op("Reshape", op("Concat", q, k, v, axis=1), self.whole([0, -1]))

        shape = ["batch", config.kv_heads, "capacity", self.head_dim]
        pasts = [self.input(name, self.type, shape) for name in cache_names("past", index)]
        padded = op("Gather", self.resize_heads(qkv, config.head_dim, self.head_dim), self.spread)
        attended, *presents = self.ops(
            "GroupQueryAttention",
            [padded, None, None, *pasts, *self.lengths, *self.turns, *self.sinks],
            3,
            num_heads=config.heads,
            kv_num_heads=config.kv_heads,
            scale=self.scale,
            do_rotary=1,
            local_window_size=layer.window or -1,
        )
        for present, name in zip(presents, cache_names("present", index), strict=True):
            self.output(name, present, shape)
        return self.resize_heads(op("GatherND", attended, self.collect), self.head_dim, config.head_dim)

    def resize_heads(self, x: ir.Value, size: int, new_size: int) -> ir.Value:
        """Add zeros to each half of every head, or take them off. The halves are what rotary pairs up."""
        if size == new_size:
            return x
        halves = self.op("Reshape", x, self.whole([0, -1, size // 2]))
        resized = self.op("Pad", halves, self.whole([0, 0, 0, 0, 0, (new_size - size) // 2]))
        return self.op("Reshape", resized, self.whole([0, -1]))

    def linear(self, name: str, x: ir.Value, linear: Linear | Unfused) -> ir.Value:
        """All of a projection but its norm."""
        if isinstance(linear, Unfused):
            halves = [self.linear(f"{name}.first", x, linear.first), self.linear(f"{name}.rest", x, linear.rest)]
            return self.gate(*halves) if linear.gated else self.op("Concat", *halves, axis=1)
        if linear.order is not None:
            x = self.op("Gather", x, self.tensor(f"{name}.order", linear.order), axis=1)
        weight, outputs = linear.weight, linear.weight.shape[0]
        rows: Any = torch.arange(outputs).view(-1, 2).T.flatten() if linear.gated else slice(None)  # gates, then ups
        if isinstance(weight, Int4Weight) and weight.codebook is None:
            tensors = nbits.store(self, name, weight, rows)
            y = nbits.product(self, x, tensors, weight.shape, weight.group_size, self.int8)
        else:
            matrix = self.lazy(f"{name}.weight", weight.shape, lambda: self.widen(weight)[rows])
            y = self.op("Gemm", x, matrix, transB=1)
        if linear.bias is not None:  # apart, as not every provider's MatMulNBits takes one
            y = self.op("Add", y, self.tensor(f"{name}.bias", linear.bias[rows]))
        return self.gate(*self.ops("Split", [y], 2, axis=1, num_outputs=2)) if linear.gated else y

    def widen(self, weight: Weight) -> Tensor:
        return weight if isinstance(weight, Tensor) else weight.dequantize().to(self.model.dtype)

    def gate(self, gate: ir.Value, up: ir.Value) -> ir.Value:
        return self.op("Mul", self.op("QuickGelu", gate, alpha=1.0), up)  # x * sigmoid(alpha * x)

    def add_and_norm(
        self, name: str, x: ir.Value, update: ir.Value | None, reader: Linear | Unfused
    ) -> tuple[ir.Value, ...]:
        """The sum, and the sum under the norm of the projection that reads it."""
        norm = _norm_of(reader)
        if update is None:
            return x, self.norm(name, x, norm)
        inputs = [x, update, self.tensor(f"{name}.gain", norm.weight)]
        normed, mean, deviation, x = self.ops("SkipSimplifiedLayerNormalization", inputs, 4, epsilon=norm.eps)
        mean.name = deviation.name = ""  # not wanted
        return x, normed

    def norm(self, name: str, x: ir.Value, norm: Norm | None) -> ir.Value:
        assert norm is not None
        gain = self.tensor(f"{name}.gain", norm.weight)
        return self.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=norm.eps, stash_type=1)


def _norm_of(linear: Linear | Unfused) -> Norm:
    """With its gains in the order of the inputs."""
    linear = linear.first if isinstance(linear, Unfused) else linear
    assert linear.norm is not None
    gains, eps = linear.norm
    return Norm(gains if linear.order is None else gains[linear.order.argsort()], eps)
