"""x @ weight.T on a CPU, where decoding is bound by how fast the weights stream through the cores."""

from collections.abc import Iterator
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.codebooks import levels
from fuselane.kernels.weights import Fp8Weight, Int4Weight

_CHUNK = 2**21  # weights unpacked at once; they are still in cache when they are used
_UNIT_SCALE = 0x3C00  # a scale of 1 and an offset of 0, as two float16
_FEW_TOKENS = 4
_HAS_MKL_AND_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def float_product(x: Tensor, weight: Tensor) -> Tensor:
    """torch gives fp32 to MKL. On AMD's cores that gives a few tokens only one thread, and trails oneDNN on more."""
    if not (_HAS_MKL_AND_ONEDNN and x.dtype is torch.float32 and x.numel()) or x.requires_grad or weight.requires_grad:
        return F.linear(x, weight)
    (tokens, inputs), threads = x.shape, torch.get_num_threads()
    if tokens <= _FEW_TOKENS and not weight.shape[0] % threads:  # as a batch, each thread streams its share of rows
        shares = torch.bmm(weight.view(threads, -1, inputs), x.T.expand(threads, inputs, tokens))
        return shares.view(1, -1) if tokens == 1 else shares.view(-1, tokens).T.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


def pack(weight: Tensor) -> object:
    """An fp32 weight in half the bytes, for `packed_product`. None if that would lose more than fp32 itself does.

    A checkpoint stored in 16 bits passes: fp16 holds all but the last bits of bf16's tiniest values.
    """
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    lost = torch.stack([(rows.half() - rows).norm() for rows in weight.split(1024)]).norm()
    if not lost <= torch.finfo(torch.float32).eps * weight.norm():
        return None
    return torch.ops.quantized.linear_prepack_fp16(weight, None)


def packed_product(x: Tensor, packed: object) -> Tensor:
    """FBGEMM widens the weights as it reads them, and multiplies in fp32."""
    return torch.ops.quantized.linear_dynamic_fp16.default(x, packed)


def int4_product(x: Tensor, weight: Int4Weight) -> Tensor:
    """In fp32, whatever the dtype of x. torch's own INT4 product is quick only if x and the scales are bf16."""
    size, padded = weight.group_size, weight.words.shape[1] * 8
    wide = F.pad(x.float(), (0, padded - weight.inputs))
    # Codes unpack in the order in which they are stored, so x is put in that order instead.
    wide = wide.unflatten(1, (-1, 4, 4, 2)).permute(0, 1, 3, 4, 2).flatten(1).unflatten(1, (-1, size))
    scales, *zeros = weight.groups.float().unbind(2)  # [groups, outputs]

    def part(words: Tensor, scales: Tensor) -> Tensor:
        codes = (_look_up(words, weight.codebook) if weight.codebook else _unpack(words)).unflatten(1, (-1, size))
        if len(x) <= size // 8:  # each group's sum is scaled, as there are far fewer sums than weights
            return torch.bmm(wide.transpose(0, 1), codes.permute(1, 2, 0)).mul_(scales[:, None]).sum(0)
        return float_product(wide.flatten(1), codes.mul_(scales.T[..., None]).flatten(1))

    rows = max(_CHUNK // padded, len(x), 1)
    y = torch.cat(list(map(part, weight.words.split(rows), scales.split(rows, 1))), 1)
    return (y if weight.codebook else y.addmm_(wide.sum(2), scales * zeros[0], alpha=-1)).to(x.dtype)


def fp8_product(x: Tensor, weight: Fp8Weight) -> Tensor:
    """In fp32, whatever the dtype of x."""
    wide, rows = x.float(), max(_CHUNK // weight.shape[1], len(x), 1)
    return torch.cat([float_product(wide, part) for part in _widen(weight, rows)], 1).to(x.dtype)


def _widen(weight: Fp8Weight, rows: int) -> Iterator[Tensor]:
    """`weight.dequantize`, bit for bit, by way of fp16: torch's own cast from FP8 is not vectorized.

    Each part of `rows` overwrites the last, as faulting in fresh memory would take longer than the arithmetic.
    """
    (outputs, inputs), size = weight.shape, weight.group_size
    whole = inputs // size  # groups; one more may be cut short
    halves = weight.values.new_empty(min(rows, outputs), inputs, dtype=torch.int16)
    floats = torch.empty_like(halves, dtype=torch.float32)
    for start in range(0, outputs, rows):
        taken = slice(start, start + rows)
        codes, scales = weight.values[taken].view(torch.int8), weight.scales[:, taken].T * 256
        if codes.amax() == 0x7F or codes.view(torch.uint8).amax() == 0xFF:  # NaN, which would be read as 480
            yield weight.dequantize(taken)
            continue
        # seeeemmm becomes sseeeemmm0000000, and then s0eeeemmm0000000: an fp16 of 1/256 the value, subnormal or not.
        bits = halves[: len(codes)].copy_(codes).mul_(1 << 7).bitwise_and_(~(1 << 14))
        part = floats[: len(codes)].copy_(bits.view(torch.float16))
        part[:, : whole * size].unflatten(1, (whole, size)).mul_(scales[:, :whole, None])
        part[:, whole * size :].mul_(scales[:, -1:])
        yield part


def _unpack(words: Tensor) -> Tensor:
    """Every nibble as fp32, by the one vectorized unpacker that torch has. It wants a scale after each row."""
    return torch.ops.quantized.embedding_bag_4bit_unpack(F.pad(words, (0, 1), value=_UNIT_SCALE).view(torch.uint8))


def _look_up(words: Tensor, codebook: str) -> Tensor:
    """Every nibble's level, in the order of `_unpack`."""
    pairs = _level_pairs(codebook).index_select(0, words.view(torch.uint8).flatten().int())
    return pairs.view(torch.float32).view(len(words), -1)


@cache
def _level_pairs(codebook: str) -> Tensor:
    """[256] int64: the two fp32 levels of each byte, the low nibble's first."""
    table = levels(codebook, torch.device("cpu"))
    return torch.stack([table.repeat(16), table.repeat_interleave(16)], 1).view(torch.int64).flatten()
