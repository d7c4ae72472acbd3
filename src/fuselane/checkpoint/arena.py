"""One allocation for the matrices of all the layers.

Left to torch's GPU allocator, they would settle inside the blocks that fusing and rounding have freed. The rest of such
a block can never be released, which would strand 0.3 GB beside Llama-3-8B in FP8.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fuselane.model.llama import LINEARS, Layer

_ALIGNMENT = 512  # bytes, as in torch's allocator


class Arena:
    """What it has no room for stays where it is."""

    def __init__(self, size: int, device: torch.device):
        torch.cuda.empty_cache()  # or the embedding could settle in an earlier model's arena
        try:
            self._free = torch.empty(size, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:  # the free memory is in pieces, which single matrices may still fit
            self._free = torch.empty(0, dtype=torch.uint8, device=device)

    def hold(self, layer: Layer) -> Layer:
        linears: dict[str, Any] = {name: getattr(layer, name).moved(self._copy) for name in LINEARS}
        return replace(layer, **linears)

    def _copy(self, x: Tensor) -> Tensor:
        if x.nbytes > len(self._free):
            return x
        place, self._free = self._free[: x.nbytes], self._free[x.nbytes + -x.nbytes % _ALIGNMENT :]
        return place.view(x.dtype).view(x.shape).copy_(x)
