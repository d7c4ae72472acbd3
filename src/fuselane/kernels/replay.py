"""Repeating a function's launches on other tensors of the same geometry.

Choosing settings, building descriptors and Triton's own dispatch take several times as long as a launch, and longer
than a small kernel runs. None of that depends on where the tensors lie, so it is done once.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from operator import call, itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from fuselane.kernels.counters import are_counters, claim
from fuselane.kernels.driver import PackedLaunch, can_launch
from fuselane.kernels.toolchain import current_stream, noting_launches, on_device

Maker = Callable[[list[Tensor]], Any]  # an argument, from the tensors of this call
Launch = Callable[[list[Tensor], int], None]  # on those tensors and a stream


class Replay:
    """The function may do nothing on the device but launch kernels, on its inputs, counters and new empty tensors.

    A replay holds no tensor. Its inputs must be distinct objects, or it could not tell which went where.
    """

    def __init__(self, inputs: Sequence[Tensor]):
        self._device, self._inputs = inputs[0].device, len(inputs)
        self._places = {id(tensor): place for place, tensor in enumerate(inputs)}
        self._by_address = {tensor.data_ptr(): place for place, tensor in enumerate(inputs) if tensor.itemsize == 1}
        self._allocators: list[Callable[[], Tensor]] = []

    def record(self, function: Callable[[], tuple]) -> tuple:
        with noting_launches() as launches:
            results = function()
        with on_device(self._device):
            self._launches = [self._launch(*launch) for launch in launches]
        self._results = [None if result is None else self._place(result) for result in results]
        return results

    def __call__(self, inputs: Sequence[Tensor]) -> tuple:
        tensors, stream = [*inputs, *map(call, self._allocators)], current_stream(self._device)
        for launch in self._launches:
            launch(tensors, stream)
        return tuple([None if place is None else tensors[place] for place in self._results])

    def returning(self, views: dict[int, Tensor]) -> "Replay":
        """A replay that returns only the results with these indices, each laid out as its view, which covers it."""
        other = copy(self)
        other._allocators, other._results = self._allocators.copy(), [self._results[index] for index in views]
        for place, x in zip(other._results, views.values(), strict=True):
            allocate = partial(torch.empty_strided, tuple(x.shape), x.stride(), dtype=x.dtype, device=self._device)
            other._allocators[cast(int, place) - self._inputs] = allocate
        return other

    def _launch(self, compiled: Any, programs: int, arguments: tuple) -> Launch:
        if hasattr(compiled, "result"):  # a rehearsal was still compiling it
            compiled = compiled.result()
        if can_launch(compiled):
            return PackedLaunch(compiled, programs, arguments, self._place)
        make, device = self._maker(arguments), self._device

        def through_triton(tensors: list[Tensor], stream: int) -> None:
            with on_device(device):
                compiled[programs, 1, 1](*make(tensors), stream=stream)

        return through_triton

    def _maker(self, value: Any) -> Maker:
        if isinstance(value, tuple):
            makers = [self._maker(item) for item in value]
            return lambda tensors: tuple([make(tensors) for make in makers])
        if isinstance(value, Tensor):
            return itemgetter(self._place(value))
        if isinstance(getattr(value, "base", None), Tensor):  # a copy engine's descriptor
            kind, fields, place = type(value), vars(value) | {"base": None}, self._place(value.base)
            return lambda tensors: kind(**fields | {"base": tensors[place]})
        return lambda tensors: value

    def _place(self, tensor: Tensor) -> int:
        if tensor.itemsize == 1 and tensor.data_ptr() in self._by_address:  # an FP8 input may come as its bytes
            return self._by_address[tensor.data_ptr()]
        if id(tensor) not in self._places:
            self._places[id(tensor)] = len(self._places)
            if are_counters(tensor):
                self._allocators.append(partial(claim, len(tensor), self._device))
            else:
                self._allocators.append(partial(torch.empty, *tensor.shape, dtype=tensor.dtype, device=self._device))
        return self._places[id(tensor)]
