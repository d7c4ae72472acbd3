"""The forms in which a matrix is held, whatever format stored it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fuselane.kernels.codebooks import levels


@dataclass(frozen=True, slots=True)
class Int4Weight:
    """The one in-memory form of a 4-bit matrix [outputs, inputs]: weight = (code - zero) * scale.

    Four words hold 32 inputs of one output. In word c, bits 4i and 16 + 4i start the codes of inputs 8i + 2c and
    8i + 2c + 1. One shift and one mask thus give a pair of 16-bit lanes, and it is the very pair that thread c of a
    quad feeds to the tensor cores. Inputs are padded to whole groups.

    With a `codebook`, weight = levels[code] * scale, in fp32. A group is then one fp32 scale, in the 32 bits that a
    16-bit scale and zero point would take. Whatever decodes the words or the groups must look at `codebook` first.
    """

    words: Tensor  # [outputs, padded inputs / 8] int32
    groups: Tensor  # [padded inputs / group_size, outputs, 2]: scale and whole zero point, in the activations' dtype
    inputs: int
    codebook: str | None = None  # one of CODEBOOKS; `groups` is then [.., outputs, 1]

    GROUP_SIZES = (32, 64, 128)

    @property
    def format(self) -> str:
        return self.codebook or "int4"

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.inputs

    @property
    def group_size(self) -> int:
        return self.words.shape[1] * 8 // self.groups.shape[0]

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.groups.nbytes

    def packed_groups(self) -> Tensor:
        """[groups, outputs], each group as one integer: the kernels fetch a scale and its zero point together."""
        return self.groups.view(torch.int32 if self.groups.itemsize == 2 or self.codebook else torch.int64)[..., 0]

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, zeros: Tensor, group_size: int) -> "Int4Weight":
        """From codes [outputs, inputs] in 0..15, and scales and zeros [outputs, ceil(inputs / group_size)]."""
        groups = torch.stack([scales.T, zeros.T.to(scales.dtype)], -1).contiguous()
        return cls(cls._words(codes, group_size), groups, codes.shape[1])

    @classmethod
    def pack_codebook(cls, codes: Tensor, scales: Tensor, codebook: str, group_size: int) -> "Int4Weight":
        """The same, from fp32 scales alone."""
        return cls(cls._words(codes, group_size), scales.T.contiguous()[..., None], codes.shape[1], codebook)

    @staticmethod
    def _words(codes: Tensor, group_size: int) -> Tensor:
        outputs, inputs = codes.shape
        codes = torch.nn.functional.pad(codes.to(torch.uint8), (0, -inputs % group_size))
        nibbles = codes.view(outputs, -1, 2, 2, 4, 2).permute(0, 1, 4, 5, 2, 3)  # [.., c, lane, i / 2, i % 2]
        return (nibbles[..., 0] | nibbles[..., 1] << 4).contiguous().view(outputs, -1).view(torch.int32)

    def codes(self, outputs: slice = slice(None)) -> Tensor:
        """The uint8 codes [outputs, padded inputs], in their natural order."""
        pairs = self.words[outputs].view(torch.uint8).unflatten(1, (-1, 4, 2, 2)).permute(0, 1, 4, 2, 3).contiguous()
        return torch.stack([pairs & 15, pairs >> 4], 3).flatten(1)

    def dequantize(self, outputs: slice = slice(None)) -> Tensor:
        """The matrix, or some of its rows, in the scales' dtype and rounded just as the kernels round it."""
        scales, *zeros = self.groups[:, outputs].permute(2, 1, 0)[..., None]
        codes = self.codes(outputs).unflatten(1, (-1, self.group_size))
        if self.codebook is None:
            units = codes.to(scales.dtype).sub_(zeros[0])
        else:
            units = levels(self.codebook, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)
        return units.mul_(scales).flatten(1)[:, : self.inputs]


@dataclass(frozen=True, slots=True)
class Fp8Weight:
    """The one in-memory form of an FP8 matrix [outputs, inputs]: weight = value * scale, in fp32.

    Every output has scales of its own, so that rows can be fused and reordered. A stored scale that spans several
    outputs is repeated.
    """

    values: Tensor  # [outputs, inputs] in DTYPE, on every device
    scales: Tensor  # [ceil(inputs / group_size), outputs] fp32
    group_size: int  # at most the inputs, and usually all of them; the last group may be cut short

    DTYPE = torch.float8_e4m3fn
    format = "fp8"

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @property
    def by_row(self) -> bool:
        """Whether an output has just one scale."""
        return len(self.scales) == 1

    def dequantize(self, outputs: slice = slice(None)) -> Tensor:
        """The matrix, or some of its rows, in fp32."""
        scales = self.scales[:, outputs].T
        if not self.by_row:
            scales = scales.repeat_interleave(self.group_size, 1)[:, : self.shape[1]]
        return self.values[outputs].float().mul_(scales)


Weight = Tensor | Int4Weight | Fp8Weight
