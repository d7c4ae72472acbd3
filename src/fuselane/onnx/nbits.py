"""Products with 4-bit matrices, by MatMulNBits."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.weights import Int4Weight
from fuselane.onnx.writer import Writer

_INT8_ACTIVATIONS = 4  # an accuracy_level


def store(writer: Writer, name: str, weight: Int4Weight, rows: Tensor | slice) -> list[ir.Value | None]:
    """The same codes, scales and zero points, with the rows in the order given."""
    codes = nibbles(weight.codes()[rows].unflatten(1, (-1, weight.group_size)))
    scales, zeros = weight.groups[:, rows].permute(2, 1, 0)
    stored = [writer.tensor(f"{name}.codes", codes), writer.tensor(f"{name}.scales", scales)]
    if (zeros == 8).all():  # the operator's default
        return [*stored, None]
    fits = zeros.min() >= 0 and zeros.max() <= 15  # only packed ones get the fast kernels
    return [*stored, writer.tensor(f"{name}.zeros", nibbles(zeros.to(torch.uint8)) if fits else zeros)]


def product(
    writer: Writer, x: ir.Value, tensors: Sequence[ir.Value | None], shape: Sequence[int], block: int, int8: bool
) -> ir.Value:
    """`shape` is [outputs, inputs]. With `int8`, each block of x is rounded to 8 bits."""
    sizes = {"N": shape[0], "K": shape[1], "block_size": block}
    return writer.op("MatMulNBits", x, *tensors, bits=4, accuracy_level=_INT8_ACTIVATIONS * int8, **sizes)


def nibbles(codes: Tensor) -> Tensor:
    """Two to a byte along the last axis, the low one first."""
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4
