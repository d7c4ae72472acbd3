"""Going straight from a public function's arguments to its launches, when it is called as it was before.

Checks and views take the host longer than the launch does, and their outcome depends only on the arguments' geometry.
So one call is watched. If it came down to one replay, on the arguments' own memory, then later calls are that replay.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fuselane.ops import replays
from fuselane.ops.operators import is_plain


def with_shortcuts[Function: Callable](function: Function) -> Function:
    """For a function that reads no tensor's values, changes nothing, and returns a tensor or a tuple of them."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        shortcut: Any = False
        if args and _suits(args[0]):
            try:
                autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
                key, tensors = replays.identify(
                    (function, autocast, torch.is_grad_enabled(), *kwargs), args, kwargs.values()
                )
                shortcut = replays.known.get(key)
            except (RuntimeError, TypeError):  # a tensor with no strides, or a list for an option
                pass
        if shortcut:
            return shortcut(tensors)
        if shortcut is False:
            return function(*args, **kwargs)
        with replays.watching() as seen:
            result = function(*args, **kwargs)
        replays.keep(key, _shortcut(tensors, seen, result))
        return result

    return cast(Function, call)


def _suits(x: Any) -> bool:
    """Whether a call with this first argument is a plain eager one, and outside any other that is being watched."""
    if not (isinstance(x, Tensor) and is_plain((x,)) and replays.serve(x)):
        return False
    differentiated = (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0
    return not differentiated and replays.watched.get() is None


def _shortcut(tensors: list[Tensor], seen: list[replays.Seen], result: Any) -> Any:
    """False if the call needs gradients, or if anything was copied or drawn on the way in or out."""
    if len(seen) != 1 or not is_plain(tensors) or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return False
    [(replay, inputs, outputs)] = seen
    sources, results = _origins(inputs, tensors), result if isinstance(result, tuple) else (result,)
    places = _origins(results, outputs)
    if (
        sources is None
        or places is None
        or any(x.numel() != outputs[i].numel() for x, i in zip(results, places, strict=True))
    ):
        return False
    laid_out = replay.returning(dict(zip(places, results, strict=True)))
    if isinstance(result, tuple):
        return lambda tensors: laid_out([tensors[i] for i in sources])
    return lambda tensors: laid_out([tensors[i] for i in sources])[0]


def _origins(views: Any, tensors: Any) -> list[int] | None:
    """For each view, the first of the tensors that begins where it does."""
    addresses, wanted = [None if x is None else x.data_ptr() for x in tensors], [x.data_ptr() for x in views]
    return list(map(addresses.index, wanted)) if set(wanted) <= set(addresses) else None
