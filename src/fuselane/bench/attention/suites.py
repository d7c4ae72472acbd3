"""Named sets of cases."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice, product
from typing import Any

import torch

from fuselane.bench.attention.cases import Case
from fuselane.errors import ArgumentError


def suite(name: str, device: torch.device) -> dict[str, Case]:
    suites = {"built-in": _for_cpus if device.type == "cpu" else _for_gpus, "flash": _flash, "seeded": _seeded}
    if name not in suites:
        raise ArgumentError(f"suite is {name!r}; use one of {', '.join(suites)}")
    return {case.name: case for case in suites[name]()}


def _for_gpus() -> list[Case]:
    return [
        *(_dense(*size) for size in [(64, 256), (32, 512), (1, 2048), (8, 2048), (2, 8192)]),
        _dense(8, 2048, 16, 16, causal=False),
        _dense(2, 8192, 16, 16, causal=False),
        _dense(32, 512, 32, 32, 64, causal=False),
        _dense(2, 8192, 32, 32, 64),
        _dense(2, 8192, 8, 8, 256),
        _ragged("mixed", (32 + 389 * i % 993 for i in range(64))),
        _ragged("skewed", [8192] + [32] * 255),
        _ragged("encoder", (8 + 37 * i % 121 for i in range(512)), heads=12, kv_heads=12, dim=64, causal=False),
        _ragged("window", [16384], window=512),
        *(_decode(*size) for size in [(1, 1024), (1, 8192), (16, 2048), (64, 4096), (256, 256)]),
        Case("decode-skewed", "decode", (32768,) + (512,) * 63),
        *(_dense(*size, measure="backward") for size in [(32, 512), (8, 2048), (2, 8192)]),
        _dense(32, 512, 32, 32, 64, causal=False, measure="backward"),
        _dense(4, 4096, 16, 16, causal=False, bias=True),
        _dense(1, 128, measure="host"),
        _in_fp8("all", _dense(2, 8192)),
        *(_in_fp8("cache", _decode(*size)) for size in [(16, 2048), (64, 4096), (256, 256)]),
    ]


def _for_cpus() -> list[Case]:
    cases = [
        _dense(4, 128, 8, 2, 64),
        _dense(1, 1024, 8, 2, 64),
        _ragged("short", (8 + 37 * i % 121 for i in range(16)), heads=8, kv_heads=2, dim=64),
        _ragged("window", [2048], heads=8, kv_heads=2, dim=64, window=128),
        _decode(1, 1024),
        _decode(8, 256),
        _dense(4, 128, 8, 2, 64, measure="backward"),
        _dense(1, 1024, 8, 2, 64, measure="backward"),
        _dense(2, 512, 8, 8, 64, causal=False, bias=True),
        _dense(1, 1, 1, 1, 64, measure="host"),
    ]
    return [replace(case, dtype=torch.float32) for case in cases]


def _flash() -> Iterator[Case]:
    """The sweep of the FlashAttention papers: 16,384 tokens and a width of 2,048, in fp16."""
    lengths = 512, 1024, 2048, 4096, 8192, 16384
    for measure, causal, dim, length in product(("forward", "backward"), (False, True), (64, 128), lengths):
        yield _dense(16384 // length, length, 2048 // dim, 2048 // dim, dim, causal, measure, dtype=torch.float16)


def _seeded() -> Iterator[Case]:
    """40 shapes that no kernel is tuned on. The lengths are odd, so no tile divides them."""
    draw = random.Random(1).random  # the one method whose values Python keeps from version to version

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** draw())

    # Every head size meets every head ratio, and each of them is causal half of the time.
    dims, ratios = (40, 80, 96, 192), (1, 3, 7, 8)
    kinds = [(dims[i], ratios[(i + shift) % 4], (i + shift // 2) % 2 == 0) for shift in range(4) for i in range(4)]
    for dim, ratio, causal in islice(cycle(kinds), 40):
        length, tokens, kv_heads = between(100, 8000) | 1, between(4096, 32768), round(between(12, 48) / ratio)
        case = _dense(max(1, tokens // length), length, kv_heads * ratio, kv_heads, dim, causal, dtype=torch.float16)
        yield replace(case, name=f"{case.name}-h{case.heads}/{kv_heads}")


def _dense(
    batch: int,
    length: int,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    causal: bool = True,
    measure: str = "forward",
    **options: Any,
) -> Case:
    kind = "bias" if options.get("bias") else "dense" if measure == "forward" else measure
    name = f"{kind}-{batch}x{length}-d{dim}" + "-causal" * causal
    return Case(name, "dense", (length,) * batch, heads, kv_heads, dim, causal, measure=measure, **options)


def _ragged(name: str, lengths: Iterable[int], **options: Any) -> Case:
    return Case(f"ragged-{name}", "ragged", tuple(lengths), **options)


def _in_fp8(parts: str, case: Case) -> Case:
    return replace(case, name=f"fp8-{case.name}", fp8=parts)


def _decode(batch: int, length: int) -> Case:
    return Case(f"decode-{batch}x{length}", "decode", (length,) * batch)
