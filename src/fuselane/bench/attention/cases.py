"""One thing to time: its shape, its options, and the work that it needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselane.bench.rows import name_of
from fuselane.engine import arguments
from fuselane.errors import ArgumentError
from fuselane.ops.attention import to_fp8

LAYOUTS = ("dense", "ragged", "decode")
MEASURES = ("forward", "backward", "host")
MOST_SEQUENCES = 1 << 20
FP8_PARTS = {None: "", "cache": "kv", "all": "qkv"}
FP8_SCALE = 1 / 32  # a power of two, so that 16 bits hold the same numbers


class Inputs(NamedTuple):
    """Sequences packed end to end, [tokens, heads, dim]. Each engine lays them out as it needs, untimed."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # [1, heads, length, length]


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
    bias: bool = False  # one for the whole batch. It takes no gradient.
    dropout: float = 0.0
    measure: str = "forward"
    dtype: torch.dtype = torch.bfloat16
    fp8: str | None = None  # one of FP8_PARTS. A peer with no FP8 gets the same numbers in `dtype`.

    def __post_init__(self) -> None:
        for name, choices in ("layout", LAYOUTS), ("measure", MEASURES):
            if getattr(self, name) not in choices:
                raise ArgumentError(f"{name} is {getattr(self, name)!r}; use one of {', '.join(choices)}")
        for name in ("heads", "kv_heads", "dim", "page_size", *["window"] * (self.window is not None)):
            arguments.whole(name, getattr(self, name))
        if self.heads % self.kv_heads:
            raise ArgumentError(f"heads is {self.heads}; use a multiple of kv_heads, which is {self.kv_heads}")
        if self.layout == "dense" and not self.uniform:
            raise ArgumentError("the dense layout needs equal lengths; use ragged or decode")
        if self.window is not None and not self.causal:
            raise ArgumentError(f"a window needs causal attention, and {self.name} is not causal")
        if self.bias and self.layout != "dense":
            raise ArgumentError(f"a bias needs the dense layout, and {self.name} is {self.layout}")
        if not 0 <= self.dropout < 1:
            raise ArgumentError(f"dropout is {self.dropout}; use a number from 0 to below 1")
        if self.fp8 not in FP8_PARTS:
            raise ArgumentError(f"fp8 is {self.fp8!r}; use cache or all")
        if self.fp8 and self.measure == "backward":
            raise ArgumentError(f"FP8 has no backward pass; leave out {self.name}")
        if self.layout == "decode" and self.measure == "backward":
            raise ArgumentError(f"decode has no backward pass; leave out {self.name}")

    @property
    def uniform(self) -> bool:
        return len(set(self.lengths)) == 1

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return (1,) * len(self.lengths) if self.layout == "decode" else self.lengths

    @property
    def traits(self) -> set[str]:
        """Names for what an engine must support to run this."""
        optional = {"window": self.window, "bias": self.bias, "dropout": self.dropout, "uneven": not self.uniform}
        optional["uneven decode"] = self.layout == "decode" and not self.uniform
        return {self.measure, name_of(self.dtype), *(name for name, present in optional.items() if present)}

    @property
    def flops(self) -> float:
        """The forward pass has two products of the scores' size, and the backward pass five."""
        return (10 if self.measure == "backward" else 4) * self.dim * self._scores

    @property
    def nbytes(self) -> int:
        """What must be read or written. The backward pass has a gradient beside each of q, k, v and the output."""
        keys = sum(min(n, self.window or n) if self.layout == "decode" else n for n in self.lengths)
        rows = dict.fromkeys("qo", sum(self.query_lengths) * self.heads) | dict.fromkeys("kv", keys * self.kv_heads)
        size = self.dim * sum(n * (1 if x in FP8_PARTS[self.fp8] else self.dtype.itemsize) for x, n in rows.items())
        bias = int(self._scores / len(self.lengths)) if self.bias else 0
        return (2 if self.measure == "backward" else 1) * size + bias * self.dtype.itemsize

    @property
    def _scores(self) -> float:
        """By the usual convention, a causal mask halves the square."""
        reaches = [(n, min(n, self.window or n)) for n in self.lengths]
        if self.layout == "decode":
            return self.heads * sum(reach for _, reach in reaches)
        return self.heads * sum(reach * (n - self.causal * reach / 2) for n, reach in reaches)

    def draw(self, generator: torch.Generator) -> Inputs:
        randn = partial(torch.randn, dtype=self.dtype, device=generator.device, generator=generator)
        shapes = [(sum(self.query_lengths), self.heads)] + [(sum(self.lengths), self.kv_heads)] * 2
        q, k, v = (randn((*shape, self.dim), requires_grad=self.measure == "backward") for shape in shapes)
        for x, narrow in zip((q, k, v), self.narrowed((q, k, v)), strict=True):
            if narrow is not x:
                x.copy_(narrow).mul_(FP8_SCALE)
        return Inputs(q, k, v, randn((1, self.heads, self.lengths[0], self.lengths[0])) if self.bias else None)

    def narrowed(self, qkv: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """With those in FP8 that the case has so."""
        parts = FP8_PARTS[self.fp8]
        return tuple(to_fp8(x, FP8_SCALE) if name in parts else x for name, x in zip("qkv", qkv, strict=True))

    def changed(self, **changes: Any) -> "Case":
        """Its name lists the changes."""
        if "page_size" in changes and changes.get("layout", self.layout) != "decode":
            raise ArgumentError(f"page_size applies to decode, which {self.name} is not")
        return replace(self, name=" ".join([self.name, *(f"{k}={v}" for k, v in changes.items())]), **changes)


def parse(lengths: str, dtype: torch.dtype) -> Case:
    """From a list such as "2x8192" or "8192,255x32". It is dense if the lengths are equal, else ragged."""
    parsed: list[int] = []
    for part in lengths.split(","):
        match = re.fullmatch(r"(?:([1-9]\d{0,8})x)?([1-9]\d{0,8})", part.strip())
        if not match or len(parsed) + int(match[1] or 1) > MOST_SEQUENCES:
            raise ArgumentError(
                f"lengths is {lengths!r}; use a list such as 2x8192 or 8192,255x32, of {MOST_SEQUENCES:,} at most"
            )
        parsed += [int(match[2])] * int(match[1] or 1)
    return Case(lengths, "dense" if len(set(parsed)) == 1 else "ragged", tuple(parsed), dtype=dtype)
