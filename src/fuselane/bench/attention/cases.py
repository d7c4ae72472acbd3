"""The shapes that attention is timed on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselane.engine import arguments
from fuselane.errors import ArgumentError

LAYOUTS = ("dense", "ragged", "decode")
_MOST_SEQUENCES = 1 << 20


class Inputs(NamedTuple):
    """Sequences packed end to end, [tokens, heads, dim]. Each engine lays them out as it needs, untimed."""

    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    layout: str
    lengths: tuple[int, ...]  # the keys of each sequence. It has as many queries, or one in decode.
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    causal: bool = True
    window: int | None = None  # the keys that a query sees, its own included
    page_size: int = 16

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ArgumentError(f"layout is {self.layout!r}; use one of {', '.join(LAYOUTS)}")
        for name in ("heads", "kv_heads", "dim", "page_size", *["window"] * (self.window is not None)):
            arguments.whole(name, getattr(self, name))
        if self.heads % self.kv_heads:
            raise ArgumentError(f"heads is {self.heads}; use a multiple of kv_heads, which is {self.kv_heads}")
        if self.layout == "dense" and not self.uniform:
            raise ArgumentError("the dense layout needs equal lengths; use ragged or decode")
        if self.window is not None and not self.causal:
            raise ArgumentError(f"a window needs causal attention, and {self.name} is not causal")

    @property
    def uniform(self) -> bool:
        return len(set(self.lengths)) == 1

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return (1,) * len(self.lengths) if self.layout == "decode" else self.lengths

    @property
    def flops(self) -> float:
        """By the usual convention, a causal mask halves the square."""
        reaches = [(n, min(n, self.window or n)) for n in self.lengths]
        if self.layout == "decode":
            return 4 * self.heads * self.dim * sum(reach for _, reach in reaches)
        return 4 * self.heads * self.dim * sum(reach * (n - self.causal * reach / 2) for n, reach in reaches)

    @property
    def elements(self) -> int:
        """Those that must be read or written."""
        keys = sum(min(n, self.window or n) if self.layout == "decode" else n for n in self.lengths)
        return 2 * self.dim * (sum(self.query_lengths) * self.heads + keys * self.kv_heads)

    def draw(self, dtype: torch.dtype, generator: torch.Generator) -> Inputs:
        shapes = [(sum(self.query_lengths), self.heads)] + [(sum(self.lengths), self.kv_heads)] * 2
        options: dict[str, Any] = {"dtype": dtype, "device": generator.device, "generator": generator}
        return Inputs(*(torch.randn(*shape, self.dim, **options) for shape in shapes))

    def changed(self, **changes: Any) -> "Case":
        """Its name lists the changes."""
        if "page_size" in changes and changes.get("layout", self.layout) != "decode":
            raise ArgumentError(f"page_size applies to decode, which {self.name} is not")
        return replace(self, name=" ".join([self.name, *(f"{k}={v}" for k, v in changes.items())]), **changes)


def parse(lengths: str) -> Case:
    """From a list such as "2x8192" or "8192,255x32". It is dense if the lengths are equal, else ragged."""
    parsed: list[int] = []
    for part in lengths.split(","):
        match = re.fullmatch(r"(?:([1-9]\d{0,8})x)?([1-9]\d{0,8})", part.strip())
        if not match or len(parsed) + int(match[1] or 1) > _MOST_SEQUENCES:
            raise ArgumentError(
                f"lengths is {lengths!r}; use a list such as 2x8192 or 8192,255x32, of {_MOST_SEQUENCES:,} at most"
            )
        parsed += [int(match[2])] * int(match[1] or 1)
    return Case(lengths, "dense" if len(set(parsed)) == 1 else "ragged", tuple(parsed))


def _dense(batch: int, length: int, heads: int = 32, kv_heads: int = 8, dim: int = 128, causal: bool = True) -> Case:
    name = f"dense-{batch}x{length}-d{dim}" + "-causal" * causal
    return Case(name, "dense", (length,) * batch, heads, kv_heads, dim, causal)


def _ragged(name: str, lengths: Iterable[int], **options: Any) -> Case:
    return Case(f"ragged-{name}", "ragged", tuple(lengths), **options)


def _decode(batch: int, length: int) -> Case:
    return Case(f"decode-{batch}x{length}", "decode", (length,) * batch)


_FOR_GPUS = [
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
]
_FOR_CPUS = [
    _dense(4, 128, 8, 2, 64),
    _dense(1, 1024, 8, 2, 64),
    _ragged("short", (8 + 37 * i % 121 for i in range(16)), heads=8, kv_heads=2, dim=64),
    _decode(1, 1024),
    _decode(8, 256),
]


def built_in(device: torch.device) -> dict[str, Case]:
    return {case.name: case for case in (_FOR_CPUS if device.type == "cpu" else _FOR_GPUS)}
