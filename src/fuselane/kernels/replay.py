"""Repeating a function's launches on other tensors of the same geometry.

Choosing settings, building descriptors and Triton's own dispatch take several times as long as a launch, and longer
than a small kernel runs. None of that depends on where the tensors lie, so it is done once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fuselane.kernels.counters import are_counters, counters
from fuselane.kernels.toolchain import noting_launches, relaunch

Maker = Callable[[list[Tensor]], Any]  # an argument, from the tensors of this call


class Replay:
    """The function may do nothing on the device but launch kernels, on its inputs, counters and new empty tensors.

    A replay holds no tensor. Its inputs must be distinct objects, or it could not tell which went where.
    """

    def __init__(self, inputs: Sequence[Tensor]):
        self._device = inputs[0].device
        self._places = {id(tensor): place for place, tensor in enumerate(inputs)}
        self._allocators: list[Callable[[], Tensor]] = []

    def record(self, function: Callable[[], tuple]) -> tuple:
        with noting_launches() as launches:
            results = function()
        self._launches = [(kernel, programs, self._maker(args)) for kernel, programs, args in launches]
        self._results = self._maker(results)
        return results

    def __call__(self, inputs: Sequence[Tensor]) -> tuple:
        tensors = [*inputs, *[allocate() for allocate in self._allocators]]
        for kernel, programs, arguments in self._launches:
            relaunch(kernel, programs, self._device, arguments(tensors))
        return self._results(tensors)

    def _maker(self, values: tuple) -> Maker:
        makers = [(i, maker) for i, value in enumerate(values) if (maker := self._maker_if_needed(value))]
        varying = dict(makers)
        fixed = [None if i in varying else value for i, value in enumerate(values)]

        def make(tensors: list[Tensor]) -> tuple:
            made = fixed.copy()
            for i, maker in makers:
                made[i] = maker(tensors)
            return tuple(made)

        return make

    def _maker_if_needed(self, value: Any) -> Maker | None:
        if isinstance(value, tuple):
            return self._maker(value)
        if isinstance(value, Tensor):
            return itemgetter(self._place(value))
        if isinstance(getattr(value, "base", None), Tensor):
            return partial(_descriptor, type(value), vars(value) | {"base": None}, self._place(value.base))
        return None

    def _place(self, tensor: Tensor) -> int:
        if id(tensor) not in self._places:
            self._places[id(tensor)] = len(self._places)
            if are_counters(tensor):
                self._allocators.append(partial(counters, len(tensor), self._device))
            else:
                self._allocators.append(partial(torch.empty, tensor.shape, dtype=tensor.dtype, device=self._device))
        return self._places[id(tensor)]


def _descriptor(kind: Any, fields: dict[str, Any], place: int, tensors: list[Tensor]) -> Any:
    """A copy engine's descriptor, which was validated when it was recorded."""
    descriptor = object.__new__(kind)
    vars(descriptor).update(fields, base=tensors[place])
    return descriptor
