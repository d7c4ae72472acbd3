"""The output head, which a tied model also reads its embeddings from."""

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.onnx.nbits import nibbles, product
from fuselane.onnx.writer import Writer

_BLOCK = 64
_SHORTLIST = 64


class FloatHead:
    def __init__(self, writer: Writer, matrix: Tensor):
        self.writer, self.matrix = writer, writer.tensor("head.weight", matrix)

    def rows(self, token_ids: ir.Value) -> ir.Value:
        return self.writer.op("Gather", self.matrix, token_ids)

    def logits(self, hidden: ir.Value, count: ir.Value, greedy: ir.Value) -> ir.Value:
        return self.writer.op("Gemm", hidden, self.matrix, transB=1)


class Int8Head:
    """weight = (16 * coarse + fine) * scale, with the two 4-bit halves stored apart.

    A CPU decodes as fast as it reads, and the head is a third of a small model. Where only the largest logit counts,
    the coarse half picks a shortlist, and the fine half is read for those tokens alone.
    """

    def __init__(self, writer: Writer, matrix: Tensor):
        self.writer, (self.vocab_size, self.hidden_size) = writer, matrix.shape
        parts = zip(("coarse", "fine", "scales"), zip(*map(_round, matrix.split(1024)), strict=True), strict=True)
        self.coarse, self.fine, self.scales = (writer.tensor(f"head.{name}", torch.cat(x)) for name, x in parts)
        self.sixteen = writer.tensor("head.sixteen", matrix.new_tensor(16))

    def rows(self, token_ids: ir.Value, axes: int = 1) -> ir.Value:
        """[the `axes` of token_ids, hidden]"""
        op, whole = self.writer.op, self.writer.whole
        scales = op("Unsqueeze", self.scales, whole([2]))
        coarse, fine = (
            op("GatherBlockQuantized", half, token_ids, scales, bits=4, block_size=_BLOCK, quantize_axis=2)
            for half in (self.coarse, self.fine)
        )
        padded = op("Reshape", op("Add", op("Mul", coarse, self.sixteen), fine), whole([0] * axes + [-1]))
        return op("Slice", padded, whole([0]), whole([self.hidden_size]), whole([axes]))

    def logits(self, hidden: ir.Value, count: ir.Value, greedy: ir.Value) -> ir.Value:
        """Of the first `count` rows. A spare one after them makes a pair, which a shortlist can do without."""
        writer, op = self.writer, self.writer.op

        def first(x: ir.Value, end: ir.Value = count) -> ir.Value:
            return op("Slice", x, writer.whole([0]), end)

        hidden = first(hidden, op("Where", greedy, count, op("Shape", hidden, end=1)))
        rough = self._product(op("Mul", hidden, self.sixteen), self.coarse)

        def every() -> ir.Value:
            return self._refine(first(op("Add", rough, self._product(hidden, self.fine))), first(hidden))

        some = writer.branch("some", lambda: self._refine(rough, hidden))
        return op("If", greedy, then_branch=some, else_branch=writer.branch("every", every))

    def _refine(self, logits: ir.Value, hidden: ir.Value) -> ir.Value:
        """Compute each row's leading logits afresh, in floats. They are then the same whichever way they were found."""
        op, whole = self.writer.op, self.writer.whole
        _, best = self.writer.ops("TopK", [logits, whole([min(_SHORTLIST, self.vocab_size)])], 2, sorted=0)
        exact = op("MatMul", self.rows(best, axes=2), op("Unsqueeze", hidden, whole([2])))
        return op("ScatterElements", logits, best, op("Squeeze", exact, whole([2])), axis=1)

    def _product(self, x: ir.Value, half: ir.Value) -> ir.Value:
        return product(self.writer, x, [half, self.scales], (self.vocab_size, self.hidden_size), _BLOCK, int8=True)


def _round(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each half runs from -8 to 7 and is stored plus 8, so together they reach from -136 to 119."""
    blocks = F.pad(rows, (0, -rows.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    scales = (blocks.abs().amax(2) / 119).clamp_(min=torch.finfo(rows.dtype).tiny)
    codes = (blocks / scales[..., None]).round_().add_(136).to(torch.uint8)
    return nibbles(codes >> 4), nibbles(codes & 15), scales
