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
    """A step with a past continues the one before it."""

    name: str
    sizes: Sizes
    real: np.ndarray
    timed: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    outputs: Arrays
    seconds: float | None


def steps(inputs: Inputs, batch: int, length: int, *, packed: bool, window: int | None) -> list[Step]:
    sizes = inputs.fit(batch, length, 0)
    real = ragged(sizes) if inputs.padding is not None or not packed else unpadded(sizes)
    plan = [] if packed else [Step("padded on the left", sizes, real[:, ::-1])]
    plan.append(Step("padded on the right", sizes, real, timed=True))
    if "past" in inputs.static:
        return plan

    def follow(name: str, new: int, *, timed: bool = False) -> None:
        last = plan[-1]
        sizes = inputs.fit(last.sizes.batch, new, last.sizes.total)
        plan.append(Step(name, sizes, np.pad(last.real, [(0, 0), (0, sizes.new)], constant_values=True), timed))

    # A packed cache refuses gaps once the window is passed, and several tokens on a past for more than one row.
    if window is not None and window < sizes.total + 2:
        plan.append(Step("not padded", sizes, unpadded(sizes)))
    follow("first decode step", 1)
    follow("second decode step", 1, timed=True)
    if (sizes := inputs.fit(1, 5, 0)).batch == 1:
        plan.append(Step("one row", sizes, unpadded(sizes)))
        follow("more tokens on its past", 3)
    return plan


def run(session: Session, inputs: Inputs, plan: list[Step], caches: dict[str, str]) -> list[Run]:
    """`caches` maps each packed present to its past."""
    runs: list[Run] = []
    for step in plan:
        feeds = inputs.feeds(step.sizes, step.real)
        if runs and step.sizes.past and "past" not in inputs.static:
            feeds |= _carry(runs[-1].outputs, feeds, inputs, caches)
        outputs = session.run(feeds)
        runs.append(Run(outputs, median(_time(session, feeds) for _ in range(_REPEATS)) if step.timed else None))
    return runs


def _carry(outputs: Arrays, feeds: Arrays, inputs: Inputs, caches: dict[str, str]) -> Arrays:
    """A trained model magnifies rounding on a random past, so the other pasts take outputs too, paired by order."""
    pasts = [str(value.name) for value in inputs.pasts if value.name not in caches.values()]
    presents = [name for name, array in outputs.items() if np.ndim(array) > 3 and name not in caches]
    return {
        past: outputs[present].astype(feeds[past].dtype, copy=False)
        for present, past in (*caches.items(), *zip(presents, pasts, strict=False))
        if outputs[present].shape == feeds[past].shape
    }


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
