"""Which keys a query sees, and so which blocks of keys a tile may skip or take unmasked."""

from typing import NamedTuple

import triton
import triton.language as tl

from fuselane.kernels.problems import UNBOUNDED

_HIDDEN = tl.constexpr(float("-inf"))


class Window(NamedTuple):
    """Query i sees keys i + behind to i + ahead, among the sequence's `keys`."""

    behind: tl.tensor
    ahead: tl.tensor
    keys: tl.tensor


def reach(side: int | None) -> int:
    return UNBOUNDED if side is None else side


@triton.jit
def window_of(queries: tl.tensor, keys: tl.tensor, left: tl.tensor, right: tl.tensor) -> Window:
    """Aligns the last query with the last key."""
    behind = -queries if left is None else keys - queries - left
    return Window(behind, keys - queries + right, keys)


@triton.jit
def mirrored(window: Window, queries: tl.tensor) -> Window:
    """The same sight with queries and keys exchanged: which queries see a key."""
    return Window(-window.ahead, -window.behind, queries)


@triton.jit
def key_blocks(window: Window, first_query: tl.tensor, last_query: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """Bounds start <= clear_start <= clear_end <= end: some query sees the outer range, all see the inner whole."""
    end = tl.cdiv(tl.maximum(tl.minimum(last_query + window.ahead + 1, window.keys), 0), BLOCK)
    start = tl.minimum(tl.maximum(first_query + window.behind, 0) // BLOCK, end)
    clear_start = tl.minimum(tl.cdiv(tl.maximum(last_query + window.behind, 0), BLOCK), end)
    clear_end = tl.maximum(tl.minimum(first_query + window.ahead + 1, window.keys) // BLOCK, clear_start)
    return start, clear_start, clear_end, end


@triton.jit
def hide(
    scores: tl.tensor,
    window: Window,
    query: tl.tensor,
    first_key: tl.tensor,
    column: tl.tensor,
    SLIDES: tl.constexpr,
    FILL: tl.constexpr = _HIDDEN,
) -> tl.tensor:
    """Mask scores [rows, columns].

    Only two bits of a column depend on the thread. With those moved into the bounds, the rest are immediates.
    """
    fixed, origin = (column & ~6)[None, :], first_key + (column & 6)[None, :]
    seen = fixed <= tl.minimum(query + window.ahead, window.keys - 1)[:, None] - origin
    if SLIDES:
        seen &= fixed >= (query + window.behind)[:, None] - origin
    return tl.where(seen, scores, FILL)
