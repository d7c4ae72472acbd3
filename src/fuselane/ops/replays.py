"""The launches of recent attention calls, kept for the next call that differs only in where its tensors lie."""

from collections.abc import Callable, Hashable
from dataclasses import fields, replace
from operator import attrgetter
from typing import TYPE_CHECKING

from torch import Tensor

from fuselane.kernels.problems import Attention

if TYPE_CHECKING:
    from fuselane.kernels.replay import Replay

_TENSORS = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "page_table", "kv_lens")
_tensors_of = attrgetter(*_TENSORS)
_options_of = attrgetter(*(field.name for field in fields(Attention) if field.name not in _TENSORS))
_MOST = 512

known: dict[Hashable, "Replay"] = {}


def identify(problem: Attention, backend: str | None) -> tuple[Hashable, list[Tensor]]:
    """Everything on which a backend's choices depend, and the problem's tensors."""
    tensors = _tensors_of(problem)
    geometry = [None if x is None else (x.shape, x.stride(), x.data_ptr() % 16) for x in tensors]
    key = backend, problem.q.dtype, problem.q.device, _options_of(problem), *geometry
    return key, [x for x in tensors if x is not None]


def record(problem: Attention, backend: str | None, forward: Callable[[Attention], tuple]) -> tuple:
    """Run `forward`, and make it known."""
    from fuselane.kernels.replay import Replay  # imports Triton

    apart = {name: x.detach() for name, x in zip(_TENSORS, _tensors_of(problem), strict=True) if x is not None}
    replay = Replay(list(apart.values()))
    results = replay.record(lambda: forward(replace(problem, **apart)))
    if len(known) >= _MOST:
        known.clear()
    known[identify(problem, backend)[0]] = replay
    return results
