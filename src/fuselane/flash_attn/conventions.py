"""Where flash-attn's arguments and results differ from fuselane's."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fuselane.errors import ArgumentTypeError

WindowSize = Sequence[Any] | Tensor


def window(window_size: WindowSize) -> tuple[int | None, int | None] | None:
    """A negative side is unbounded. The pair, or either side, may be a tensor."""
    try:
        left, right = window_size.tolist() if isinstance(window_size, Tensor) else window_size
        left, right = _reach(left), _reach(right)
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"window_size is {window_size!r}; use two whole numbers (left, right), with -1 for unbounded"
        ) from None
    return None if left is None and right is None else (left, right)


def _reach(side: Any) -> int | None:
    return None if side is None or side < 0 else operator.index(side)


def cap(softcap: float | None) -> float | None:
    return None if softcap is None or softcap <= 0 else softcap


def bound(max_seqlen: int | Tensor | None) -> int | None:
    """No result depends on a maximum length, so one in a tensor is not worth waiting for."""
    return None if isinstance(max_seqlen, Tensor) else max_seqlen


def log_sum_exp(lse: Tensor) -> Tensor:
    """A row that sees no key has +inf."""
    return lse.nan_to_num(math.nan, math.inf, math.inf)
