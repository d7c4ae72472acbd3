"""A decoder layer's four products, beside other implementations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.bench import reference, timing
from fuselane.bench.rows import Row, environment, recording_failure
from fuselane.checkpoint.layout import projections
from fuselane.checkpoint.seeded import RandomInt4Weights
from fuselane.kernels.problems import Int4Weight
from fuselane.model.config import ModelConfig
from fuselane.model.llama import Linear

FIGURES = {"microseconds": "us", "tflops": "TFLOP/s", "terabytes_per_second": "TB/s of weights"}


class Prepared(NamedTuple):
    multiply: Callable[[Tensor], Tensor]
    nbytes: int  # of its own copy of the weight


Engine = Callable[[Int4Weight], Prepared]


def _int4(weight: Int4Weight) -> Prepared:
    return Prepared(Linear(replace(weight, words=weight.words.clone(), groups=weight.groups.clone())), weight.nbytes)


def _float(weight: Int4Weight) -> Prepared:
    matrix = weight.dequantize().contiguous()
    return Prepared(Linear(matrix), matrix.nbytes)


def _blas(weight: Int4Weight) -> Prepared:
    matrix = weight.dequantize().contiguous()
    return Prepared(lambda x: F.linear(x, matrix), matrix.nbytes)


def _tinygemm(weight: Int4Weight) -> Prepared:
    """torch's INT4 product. Its weight is (code - 8) * scale + offset, and even inputs take the high nibble."""
    codes, (scales, zeros), size = weight.codes(), weight.groups.unbind(2), weight.group_size
    packed = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], size // 16)
    groups = torch.stack([scales, (8 - zeros) * scales], 2)
    return Prepared(lambda x: torch._weight_int4pack_mm(x, packed, size, groups), weight.nbytes)


OURS: dict[str, Engine] = {"fuselane int4": _int4, "fuselane float": _float}


def peers(device: torch.device) -> dict[str, Engine]:
    if device.type == "cpu":
        return {"torch": _blas}
    card = torch.cuda.get_device_properties(device)
    has_tinygemm = card.gcnArchName.startswith(("gfx90a", "gfx942", "gfx950")) if torch.version.hip else card.major >= 8
    blas: dict[str, Engine] = {"hipblas" if torch.version.hip else "cublas": _blas}
    return blas | {"tinygemm": _tinygemm} if has_tinygemm else blas


def run(
    config: ModelConfig,
    token_counts: Sequence[int],
    engines: Mapping[str, Engine],
    dtype: torch.dtype,
    device: torch.device,
    each: bool = False,
) -> Iterator[Row]:
    """The four products together, with no norm, gate or residual; or with `each`, one by one."""
    source = RandomInt4Weights(config, dtype, device)
    weights = {name: cast(Int4Weight, source.weight(shape)) for name, shape in projections(config, 0).items()}
    parts = {name: [weight] for name, weight in weights.items()} if each else {"layer": list(weights.values())}
    for tokens in token_counts:
        for part, members in parts.items():
            for name, engine in engines.items():
                row: Row = {"case": f"{part} x {tokens}", "engine": name, "tokens": tokens}
                row["dtype"] = str(dtype).removeprefix("torch.")
                with recording_failure(row), torch.no_grad():
                    row |= _measure(members, tokens, engine, dtype, device)
                yield row | environment(device)


def _measure(weights: list[Int4Weight], tokens: int, engine: Engine, dtype: torch.dtype, device: torch.device) -> Row:
    generator = torch.Generator(device).manual_seed(0)
    xs = [torch.randn(tokens, weight.shape[1], dtype=dtype, device=device, generator=generator) for weight in weights]

    def multiply(layer: list[Prepared]) -> list[Tensor]:
        return [product.multiply(x) for product, x in zip(layer, xs, strict=True)]

    first = [engine(weight) for weight in weights]
    for y, x, weight in zip(multiply(first), xs, weights, strict=True):
        reference.check_rows(y, reference.project(x, Linear(weight)))
    nbytes = sum(product.nbytes for product in first)
    more = [[engine(weight) for weight in weights] for _ in range(timing.copies_to_overflow_cache(nbytes, device) - 1)]
    seconds = timing.rotating([partial(multiply, layer) for layer in [first, *more]], device)
    return {
        "seconds": seconds,
        "microseconds": seconds * 1e6,
        "tflops": 2 * tokens * sum(weight.shape[0] * weight.shape[1] for weight in weights) / seconds / 1e12,
        "terabytes_per_second": nbytes / seconds / 1e12,
    }
