"""Importing this readies Triton's interpreter, if TRITON_INTERPRET=1 asks for it."""

import os
from dataclasses import replace

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if INTERPRETED:
    import triton.language as tl
    from triton.runtime import interpreter

    from fuselane.kernels import toolchain

    _patch_tensor = interpreter._patch_lang_tensor

    def _patch_tensor_for_numpy(tensor, scope):
        """Triton 3.6 calls int() on an array of one element for each loop bound, which new NumPy refuses."""
        _patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_tensor_for_numpy

    # The interpreter takes every `tl.condition` for true, so a loop on one would run past its tensors.
    tl.condition.__bool__ = lambda self: bool(self.condition)

    # In the interpreter, a constexpr divided by a tensor would come out as a constexpr that holds a tensor.
    _floordiv = tl.constexpr.__floordiv__
    tl.constexpr.__floordiv__ = lambda self, x: self.value // x if isinstance(x, tl.tensor) else _floordiv(self, x)

    _binary_op = interpreter.InterpreterBuilder.binary_op

    def _binary_op_with_boolean_results(builder, *operands):
        """A comparison keeps its operands' dtype, so a scalar one would be spread into a mask of integers."""
        result = _binary_op(builder, *operands)
        return replace(result, dtype=tl.int1) if result.data.dtype == bool else result

    interpreter.InterpreterBuilder.binary_op = _binary_op_with_boolean_results

    # The interpreter runs programs one by one, so it stands in for a GPU with few processors.
    toolchain._query = lambda device: replace(toolchain.H100, processors=4)
