"""Running the source and the fused graph on the same padded inputs."""

from dataclasses import dataclass
from statistics import median
from time import perf_counter

import numpy as np

from fuselane.errors import UnsupportedError
from fuselane.onnx.fusion.files import Arrays, Session
from fuselane.onnx.fusion.inputs import Inputs, Sizes, ragged, unpadded

_REPEATS = 7


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    sizes: Sizes
    real: np.ndarray
    # Whether packed caches come from the step before. Every other past is random.
    follows: bool = False
    timed: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    outputs: Arrays
    seconds: float | None


def steps(inputs: Inputs, batch: int, length: int, *, packed: bool, window: int | None) -> list[Step]:
    sizes = inputs.fit(batch, length, 0)
    real = ragged(sizes) if inputs.padding is not None or not packed else unpadded(sizes)
    plan = [Step("padded on the right", sizes, real, timed=True)]
    if not packed:
        plan.append(Step("padded on the left", sizes, real[:, ::-1]))
    if "past" in inputs.static:
        return plan

    # A packed cache refuses gaps once the window is passed.
    follows = window is None or sizes.total + 2 <= window
    for name in ("first decode step", "second decode step"):
        sizes = inputs.fit(batch, 1, sizes.total)
        real = np.pad(real, [(0, 0), (0, sizes.new)], constant_values=True) if follows else unpadded(sizes)
        plan.append(Step(name, sizes, real, follows, timed=name.startswith("second")))
    sizes = inputs.fit(1, 3, 5)
    # The operator takes several tokens on top of a past only for one row.
    return plan if packed and sizes.batch > 1 else [*plan, Step("several tokens on a past", sizes, unpadded(sizes))]


def run(session: Session, inputs: Inputs, plan: list[Step], caches: dict[str, str]) -> list[Run]:
    """`caches` maps each packed present to its past."""
    runs: list[Run] = []
    for step in plan:
        feeds = inputs.feeds(step.sizes, step.real)
        if step.follows:
            feeds |= {past: runs[-1].outputs[present] for present, past in caches.items()}
        outputs = session.run(feeds)
        runs.append(Run(outputs, median(_time(session, feeds) for _ in range(_REPEATS)) if step.timed else None))
    return runs


def _time(session: Session, feeds: Arrays) -> float:
    start = perf_counter()
    session.run(feeds)
    return perf_counter() - start


def difference(step: Step, source: Run, fused: Run, caches: dict[str, str], tolerance: float) -> float:
    """The largest difference at a real token, as a share of the largest value in its output."""
    shares = []
    for name, expected in source.outputs.items():
        if np.shape(expected) != np.shape(fused.outputs[name]):
            raise UnsupportedError(f"the fused graph changes the shape of {name!r} ({step.name}); nothing was written")
        before, after = (_real_part(np.asarray(run.outputs[name]), step) for run in (source, fused))
        if name in caches:
            after = _real_part(fused.outputs[name], step, packed=True)
        if not (finite := np.isfinite(before)).any():
            continue
        share = np.abs(after[finite] - before[finite]).max() / (np.abs(before[finite]).max() or 1)
        if not share <= tolerance:
            raise UnsupportedError(
                f"the fused graph's {name!r} differs from the source's by {share:.1e} of its largest value "
                f"({step.name}), and the tolerance is {tolerance:g}; nothing was written"
            )
        shares.append(float(share))
    if not shares:
        raise UnsupportedError(f"the source graph gives no finite output to compare ({step.name}); nothing was written")
    return max(shares)


def _real_part(array: np.ndarray, step: Step, *, packed: bool = False) -> np.ndarray:
    real = np.sort(step.real, axis=1)[:, ::-1] if packed else step.real
    if array.ndim == 4 and array.shape[::2] == real.shape:
        array = array.swapaxes(1, 2)[real]
    elif array.ndim > 2 and array.shape[:2] == (step.sizes.batch, step.sizes.new):
        array = array[real[:, step.sizes.past :]]
    return array.astype(np.float32, copy=False)
