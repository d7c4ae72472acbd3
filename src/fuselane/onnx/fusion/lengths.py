"""GroupQueryAttention's lengths, computed in the graph from the mask, and refused there if they cannot stand for it."""

import onnx_ir as ir

from fuselane.onnx.fusion.graphs import Builder
from fuselane.onnx.fusion.inputs import Inputs

_WAY_OUT = "or fuse with --any-padding"


class Lengths:
    """The operator sees a count for each row, and packs that row's cache to the left. Every size has shape [1]."""

    def __init__(self, op: Builder, inputs: Inputs, query: ir.Value, past_value: ir.Value, window: int | None) -> None:
        self.op = op
        tokens = inputs.tokens(query)
        assert tokens is not None
        self.batch, self.new, capacity = op.size(past_value, 0), op.size(*tokens), op.size(past_value, 2)
        # True at the new tokens that are real: [batch, new].
        self.fresh: ir.Value | None = None
        if inputs.padding is None:
            self.past, self.total = capacity, op.Add(capacity, self.new)
            counts, checked = op.Expand(self.total, self.batch), self.total
        else:
            # The mask gives the length, so the cache may be a longer buffer that past and present share.
            self.total = op.size(inputs.padding, 1)
            self.past = op.Sub(self.total, self.new)
            real = op.integers(op.Cast(inputs.padding, to=ir.DataType.BOOL))
            self.fresh = op.Slice(real, self.past, self.total, [1])
            zero = op.constant([0])
            for message, faults in self._faults(real, past_value, window).items():
                zero = self._zero_unless(faults, message, after=zero)
            counts, checked = op.ReduceSum(real, [1], keepdims=0), op.Add(self.total, zero)
        self.seqlens_k = op.Cast(op.Sub(counts, 1), to=ir.DataType.INT32)
        self.total_sequence_length = op.Cast(op.Squeeze(checked, [0]), to=ir.DataType.INT32)

    def _faults(self, real: ir.Value, past_value: ir.Value, window: int | None) -> dict[str, ir.Value]:
        op = self.op
        # 1 where a real token follows padding: [batch, total - 1].
        resumes = op.integers(op.Greater(op.Slice(real, [1], self.total, [1]), op.Slice(real, [0], [-1], [1])))
        has_past = op.Greater(self.past, 0)
        faults = {
            f"each row of the mask must start with a real token: pad on the right, {_WAY_OUT}": op.Sub(
                1, op.Slice(real, [0], [1], [1])
            ),
            f"a prompt's mask must have no gap, {_WAY_OUT}": op.Mul(resumes, op.integers(op.Not(has_past))),
            f"tokens that follow a past must all be real, {_WAY_OUT}": op.Mul(
                op.Sub(1, self.fresh), op.integers(has_past)
            ),
            "the mask is wider than the past and the new tokens together": op.Greater(
                self.past, op.size(past_value, 2)
            ),
            f"a past with gaps in its mask must be this graph's own present, {_WAY_OUT}": self._unpacked(
                real, resumes, past_value
            ),
        }
        if window is not None:
            # The source's window counts columns, padding included, and the operator's counts tokens.
            beyond = op.integers(op.Greater(self.total, window))
            faults[f"a mask wider than the window must have no gap, {_WAY_OUT}"] = op.Mul(resumes, beyond)
        return faults

    def _unpacked(self, real: ir.Value, resumes: ir.Value, past_value: ir.Value) -> ir.Value:
        """A packed row has zeros after its last token. One laid out like its mask, gap and all, has a token there."""
        op = self.op
        # CUDA cannot sum an empty axis unless it is kept.
        gaps = op.Squeeze(op.ReduceSum(op.Slice(resumes, [0], op.Max(op.Sub(self.past, 1), 0), [1]), [1]), [1])
        counts = op.Squeeze(op.ReduceSum(op.Slice(real, [0], self.past, [1]), [1]), [1])
        rows = op.Transpose(op.NonZero(op.Cast(gaps, to=ir.DataType.BOOL)))
        slots = op.Concat(rows, op.Mul(rows, 0), op.Gather(counts, rows), axis=1)
        return op.Cast(op.GatherND(past_value, slots), to=ir.DataType.BOOL)

    def _zero_unless(self, faults: ir.Value, message: str, after: ir.Value) -> ir.Value:
        """ONNX cannot raise. But one element fills no longer shape, on any provider, and the error names the node."""
        op = self.op
        count = op.ReduceSum(op.Concat(op.Reshape(op.integers(faults), [-1]), after, [1], axis=0))
        return op.Reshape([0], count, _name=f"fuselane: {message}")

    def blank_padding(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Zero [batch, new, width] at padding, as `_unpacked` expects of the one cache that it reads."""
        if self.fresh is None:
            return value
        return self.op.Mul(value, self.op.Cast(self.op.Unsqueeze(self.fresh, [2]), to=dtype))
