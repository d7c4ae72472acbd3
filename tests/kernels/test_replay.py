"""Replays with a stand-in for the compiled kernel. tests/ops repeats real calls on a GPU."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from fuselane.kernels import replay, toolchain
from fuselane.kernels.counters import counters


@dataclass
class Descriptor:
    base: torch.Tensor
    box: int


class Kernel:
    """Compiled for AMD, whose launches go through Triton."""

    metadata = SimpleNamespace(target=SimpleNamespace(backend="hip"))

    def __init__(self):
        self.launches = []

    def __getitem__(self, grid):
        return lambda *arguments, stream: self.launches.append((grid, arguments))


def test_a_replay_swaps_inputs_and_makes_new_results_and_counters():
    old, new, kernel = [torch.zeros(2), torch.zeros(3)], [torch.ones(2), torch.ones(3)], Kernel()

    def function():
        out = torch.empty(4, 5, dtype=torch.float16)
        toolchain._noted.get().append((kernel, 7, (old[1], (Descriptor(old[0], 64), 9), out, counters(3, out.device))))
        return out, None

    recorded = replay.Replay(old)
    first, _ = recorded.record(function)
    out, nothing = recorded(new)

    [(grid, (second, (descriptor, nine), written, zeros))] = kernel.launches
    assert (grid, nine, nothing, descriptor.box) == ((7, 1, 1), 9, None, 64)
    assert second is new[1]
    assert descriptor.base is new[0]
    assert written is out is not first
    assert (out.shape, out.dtype, zeros.tolist()) == (first.shape, first.dtype, [0, 0, 0])
