"""Finding the last of several programs to finish, which then combines their results with no second launch."""

import triton
import triton.language as tl

from fuselane.kernels.toolchain import await_stores


@triton.jit
def is_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Count this program in. The last one sees what the others stored, and leaves the counter at zero."""
    await_stores()  # one thread counts for all
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def sum_splits(
    y: tl.tensor, place: tl.tensor, scratch: tl.tuple, tile: tl.tensor, split: tl.tensor, SPLITS: tl.constexpr
) -> tuple:
    """Add up a tile's `y` over its splits, in a fixed order. Returns whether this split holds the sum, and it.

    `place` numbers the elements of `y`.
    """
    partials, arrivals = scratch
    partials += tile * SPLITS * y.numel
    tl.store(partials + split * y.numel + place, y)
    last = is_last(arrivals + tile, SPLITS)
    if last:
        y = tl.load(partials + place, cache_modifier=".cg")  # past L1, since other processors wrote them
        for other in tl.static_range(1, SPLITS):
            y += tl.load(partials + other * y.numel + place, cache_modifier=".cg")
    return last, y
