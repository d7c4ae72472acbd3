"""x @ weight.T on a CPU, where decoding is bound by how fast the weights stream through the cores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.problems import Int4Weight

_CHUNK = 2**20  # weights unpacked at once; they are still in cache when they are used
_UNIT_SCALE = 0x3C00  # a scale of 1 and an offset of 0, as two float16


def int4_product(x: Tensor, weight: Int4Weight) -> Tensor:
    """In fp32, whatever the dtype of x. torch's own INT4 product is quick only if x and the scales are bf16."""
    size, padded = weight.group_size, weight.words.shape[1] * 8
    wide = F.pad(x.float(), (0, padded - weight.inputs))
    # Codes unpack in the order in which they are stored, so x is put in that order instead.
    shuffled = wide.unflatten(1, (-1, 4, 4, 2)).permute(0, 1, 3, 4, 2).flatten(1)
    scales, zeros = weight.groups.float().unbind(2)
    rows = max(_CHUNK // padded, len(x))
    parts = [
        F.linear(shuffled, _unpack(words).unflatten(1, (-1, size)).mul_(part[..., None]).flatten(1))
        for words, part in zip(weight.words.split(rows), scales.T.split(rows), strict=True)
    ]
    sums = wide.unflatten(1, (-1, size)).sum(2)
    return torch.cat(parts, 1).addmm_(sums, scales * zeros, alpha=-1).to(x.dtype)


def _unpack(words: Tensor) -> Tensor:
    """Every nibble as fp32, by the one vectorized unpacker that torch has. It wants a scale after each row."""
    return torch.ops.quantized.embedding_bag_4bit_unpack(F.pad(words, (0, 1), value=_UNIT_SCALE).view(torch.uint8))
