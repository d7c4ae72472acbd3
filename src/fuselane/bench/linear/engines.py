"""An engine turns an INT4 weight into a product of its own. Each is a plain function, and so fit to pickle."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.bench.rows import name_of, version
from fuselane.kernels.weights import Fp8Weight, Int4Weight
from fuselane.model import codebook, fp8
from fuselane.model.linear import Linear


class Prepared(NamedTuple):
    multiply: Callable[[Tensor], Tensor]
    nbytes: int  # of its own copy of the weight
    weights: str = "int4"
    version: str | None = None  # of its package, if that is not fuselane or torch
    matrix: Callable[[], Tensor] | None = None  # what it multiplies by, if its format cannot hold the weight given
    coarse: bool = False  # whether it may round the activations to FP8


Engine = Callable[[Int4Weight], Prepared]


def _int4(weight: Int4Weight) -> Prepared:
    return Prepared(Linear(replace(weight, words=weight.words.clone(), groups=weight.groups.clone())), weight.nbytes)


def _rounded_again(quantize: Callable[[Tensor], Int4Weight | Fp8Weight], weight: Int4Weight) -> Prepared:
    own = quantize(weight.dequantize().contiguous())
    return Prepared(Linear(own), own.nbytes, own.format, matrix=own.dequantize, coarse=isinstance(own, Fp8Weight))


def _float(weight: Int4Weight) -> Prepared:
    matrix = weight.dequantize().contiguous()
    return Prepared(Linear(matrix), matrix.nbytes, name_of(matrix.dtype))


def _blas(weight: Int4Weight) -> Prepared:
    matrix = weight.dequantize().contiguous()
    return Prepared(lambda x: F.linear(x, matrix), matrix.nbytes, name_of(matrix.dtype))


def _tinygemm(weight: Int4Weight) -> Prepared:
    """torch's INT4 product. Its weight is (code - 8) * scale + offset, and even inputs take the high nibble."""
    codes, (scales, zeros), size = weight.codes(), weight.groups.unbind(2), weight.group_size
    packed = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], size // 16)
    groups = torch.stack([scales, (8 - zeros) * scales], 2)
    return Prepared(lambda x: torch._weight_int4pack_mm(x, packed, size, groups), weight.nbytes)


def _bitsandbytes(weight: Int4Weight) -> Prepared:
    """The matrix rounded again, to NF4 with quantized scales, as transformers would load it."""
    import bitsandbytes as bnb

    codes, state = bnb.functional.quantize_4bit(
        weight.dequantize().contiguous(), quant_type="nf4", compress_statistics=True
    )
    nbytes, package = codes.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes, f"bitsandbytes {bnb.__version__}"
    matrix = partial(bnb.functional.dequantize_4bit, codes, state)
    return Prepared(lambda x: bnb.matmul_4bit(x, codes.t(), state), nbytes, "nf4", package, matrix)


def _humming(weight: Int4Weight) -> Prepared:
    """The same codes and scales, with every zero point at 8: its fastest form. Even inputs take the low nibble."""
    from humming.layer import HummingLayer  # type: ignore[import-not-found]

    (outputs, inputs), scales = weight.shape, weight.groups[..., 0]
    settings = {"dtype": "uint4", "group_size": weight.group_size}
    layer = HummingLayer(
        outputs, inputs, settings, pad_n_to_multiple=256, pad_k_to_multiple=128, torch_dtype=scales.dtype
    )
    codes = weight.codes()[:, :inputs]
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)
    layer.to(scales.device).load_from_tensors({"weight": packed, "weight_scale": scales.T})
    layer.transform()
    symmetric = replace(weight, groups=torch.stack([scales, torch.full_like(scales, 8)], 2))
    package = f"humming-kernels {version('humming-kernels')}"
    return Prepared(layer, packed.nbytes + scales.nbytes, "int4 symmetric", package, symmetric.dequantize)


OURS: dict[str, Engine] = {
    "fuselane int4": _int4,
    "fuselane nf4": partial(_rounded_again, codebook.quantize_nf4),
    "fuselane fp8": partial(_rounded_again, fp8.quantize),
    "fuselane float": _float,
}


def peers(device: torch.device) -> dict[str, Engine]:
    """Those that are installed, and that the device runs."""
    found: dict[str, Engine] = {
        "torch" if device.type == "cpu" else "hipblas" if torch.version.hip else "cublas": _blas
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        if card.gcnArchName.startswith(("gfx90a", "gfx942", "gfx950")) if torch.version.hip else card.major >= 8:
            found["tinygemm"] = _tinygemm
    if find_spec("bitsandbytes") is not None:
        found["bitsandbytes"] = _bitsandbytes
    if device.type == "cuda" and not torch.version.hip and find_spec("humming") is not None:
        found["humming"] = _humming
    return found
