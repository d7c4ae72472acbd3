"""4-bit matrices as bitsandbytes rounds them: a code picks a level, and a block of the flattened matrix has a scale."""

import torch
from torch import Tensor

from fuselane.errors import UnsupportedError
from fuselane.kernels.codebooks import levels
from fuselane.kernels.weights import Int4Weight
from fuselane.model.int4 import rows_at_once

NF4_BLOCK = 64  # what transformers asks of bitsandbytes


def group_size(inputs: int, block: int) -> int:
    """The group in memory. Blocks run on from row to row, so it must divide both, and then repeats their scales."""
    if sizes := [size for size in Int4Weight.GROUP_SIZES if not inputs % size and not block % size]:
        return max(sizes)
    raise UnsupportedError(
        f"NF4 and FP4 weights need rows and blocks that are multiples of {min(Int4Weight.GROUP_SIZES)}, "
        f"and this model has rows of {inputs} in blocks of {block}; weights='int4' takes any float model"
    )


def matrix_bytes(outputs: int, inputs: int) -> int:
    return packed_bytes(outputs, inputs, group_size(inputs, NF4_BLOCK))


def packed_bytes(outputs: int, inputs: int, size: int) -> int:
    return outputs * -(-inputs // size) * (size // 2 + torch.float32.itemsize)


def by_group(scales: Tensor, outputs: int, inputs: int, block: int) -> tuple[Tensor, int]:
    """From the scale of each block: scales [outputs, groups], and the size of a group."""
    size = group_size(inputs, block)
    return scales.repeat_interleave(block // size)[: outputs * inputs // size].view(outputs, -1), size


def quantize_nf4(matrix: Tensor) -> Int4Weight:
    """Round [outputs, inputs], which must be whole blocks, to the nearest level."""
    table = levels("nf4", matrix.device)
    borders = (table[:-1] + table[1:]) / 2
    codes, scales = [], []
    for chunk in matrix.reshape(-1, NF4_BLOCK).split(rows_at_once(NF4_BLOCK, matrix.device)):
        blocks = chunk.float()
        scales.append(blocks.abs().amax(1))
        # Dividing would round otherwise than bitsandbytes does, and move a few weights across a border.
        units = blocks * scales[-1].clamp(min=1e-38).reciprocal_()[:, None]
        codes.append(torch.bucketize(units, borders, out_int32=True).to(torch.uint8))
    held, size = by_group(torch.cat(scales), matrix.shape[0], matrix.shape[1], NF4_BLOCK)
    return Int4Weight.pack_codebook(torch.cat(codes).view(matrix.shape), held, "nf4", size)
