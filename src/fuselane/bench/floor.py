"""The least time in which a device could do some work."""

import math
from fnmatch import fnmatchcase
from typing import NamedTuple

from fuselane.errors import ArgumentError


class Peak(NamedTuple):
    tflops: float
    terabytes_per_second: float

    def floor(self, flops: float, nbytes: int) -> float:
        """In seconds."""
        return max(flops / self.tflops, nbytes / self.terabytes_per_second) / 1e12


# Dense 16-bit products that accumulate in fp32. Hopper's rate and the H100's bandwidth are what those cards sustain.
# The other figures are their makers', which no kernel quite reaches.
_CARDS = {
    "NVIDIA H100 80GB HBM3": Peak(800, 3.0),
    "NVIDIA H200": Peak(800, 4.8),
    "NVIDIA A100-SXM4-80GB": Peak(312, 2.04),
    "NVIDIA A100-*-40GB": Peak(312, 1.56),
    "AMD Instinct MI210*": Peak(181, 1.6),
    "AMD Instinct MI300X*": Peak(1307, 5.3),
    "AMD Instinct MI350X*": Peak(2310, 8.0),
}


def peak(card: str, sixteen_bit: bool, tflops: float | None, bandwidth: float | None) -> Peak | None:
    """The figures given, completed from those known for the card. None if none is given and not both are known."""
    known = _known(card)
    figures = {"--peak-tflops": tflops, "--peak-bandwidth": bandwidth}
    defaults = (None, None) if known is None else (known.tflops if sixteen_bit else None, known.terabytes_per_second)
    if tflops is None and bandwidth is None:
        return known if sixteen_bit else None
    chosen = []
    for (flag, given), default in zip(figures.items(), defaults, strict=True):
        if (value := default if given is None else given) is None:
            raise ArgumentError(f"the floor needs {flag} too, as it is not known for {card} in this dtype")
        chosen.append(_positive(flag, value))
    return Peak(*chosen)


def bandwidth(card: str, given: float | None) -> float | None:
    """In TB/s: the figure given, or else the one known for the card."""
    if given is not None:
        return _positive("--peak-bandwidth", given)
    return None if (known := _known(card)) is None else known.terabytes_per_second


def _known(card: str) -> Peak | None:
    return next((figures for pattern, figures in _CARDS.items() if fnmatchcase(card, pattern)), None)


def _positive(flag: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ArgumentError(f"{flag} is {value}; use a finite number above 0")
    return value
