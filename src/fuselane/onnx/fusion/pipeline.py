"""Load, recognise, rewrite, compare, and only then keep."""

import os
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common as passes

from fuselane.errors import ArgumentError, ArgumentTypeError, CheckpointError, UnsupportedError
from fuselane.onnx.fusion import files, grouped, layers, patterns, rotary, shards, trial
from fuselane.onnx.fusion.inputs import Inputs
from fuselane.onnx.fusion.probe import Probe
from fuselane.onnx.fusion.report import Comparison, Outcome, Report
from fuselane.onnx.fusion.rules import Fusion
from fuselane.staging import staged

_OLDEST_OPSET = 13
_TOLERANCES = {np.dtype(np.float32): 1e-4, np.dtype(np.float16): 2e-2}


def fuse(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    world_size: int = 1,
    any_padding: bool = False,
    device: str = "cpu",
    batch: int | None = None,
    length: int | None = None,
    tolerance: float | None = None,
) -> Report:
    """Write `source` with its attention fused to `output`, or raise and write nothing.

    A LLaMA-style decoder with a cache gets GroupQueryAttention, which wants padding on the right, unless `any_padding`
    is set. Other attention gets MultiHeadAttention. `world_size` is the number of ranks that a sharded graph is one of.

    Both graphs then run on `device`, on `batch` padded rows of `length` tokens. Their outputs must agree to within
    `tolerance` of their largest value.
    """
    _check_options(world_size, device, batch, length, tolerance)
    path = files.find(source)
    with staged(output) as target, TemporaryDirectory(dir=target.parent) as folder:
        model, scratch = _load(path), Path(folder)
        if world_size > 1:
            shards.divide_heads(model, world_size)
        if world_size > 1 or shards.collectives(model):
            path = files.save(shards.alone(model), scratch / "source.onnx")
        # From here on the graph can be trusted to be well formed.
        files.Session(path, "the source graph")
        inputs = Inputs(model.graph)
        for name, role, size in (("batch", "batch", batch), ("length", "new", length)):
            if size is not None and inputs.static.get(role, size) != size:
                raise ArgumentError(f"{name} is {size}, but the graph fixes it at {inputs.static[role]}")

        outcomes, plans, default_tolerance = _rewrite(model, inputs, scratch, any_padding)
        files.save(model, target)
        fused = files.save(shards.alone(model), scratch / "trial.onnx") if shards.collectives(model) else target

        caches = {present: past for plan in plans for present, past in plan.caches.items()}
        window = min((plan.window for plan in plans if plan.window is not None), default=None)
        steps = trial.steps(inputs, batch or 4, length or 24, packed=bool(plans), window=window)
        before = trial.run(files.Session(path, "the source graph", device), inputs, steps, caches)
        after = trial.run(files.Session(fused, "the fused graph", device), inputs, steps, caches)
        comparisons = []
        for step, old, new in zip(steps, before, after, strict=True):
            difference = trial.difference(step, old, new, caches, default_tolerance if tolerance is None else tolerance)
            comparisons.append(Comparison(step.name, *step.sizes, difference, old.seconds, new.seconds))
    return Report(outcomes, comparisons)


def _check_options(
    world_size: int, device: str, batch: int | None, length: int | None, tolerance: float | None
) -> None:
    for name, count in (("world_size", world_size), ("batch", batch), ("length", length)):
        if count is not None or name == "world_size":
            if not isinstance(count, int) or isinstance(count, bool):
                raise ArgumentTypeError(f"{name} must be an integer, not {type(count).__name__}")
            if count < 1:
                raise ArgumentError(f"{name} must be 1 or more, not {count}")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
        raise ArgumentError(f"tolerance must be a number from 0 up to 1, not {tolerance!r}")
    if device not in tuple(files.PROVIDERS):
        raise ArgumentError(f"device must be 'cpu' or 'cuda', not {device!r}")
    if files.PROVIDERS[device] not in onnxruntime.get_available_providers():
        raise UnsupportedError(f"device {device!r} needs the onnxruntime-gpu package in place of onnxruntime")


def _load(path: Path) -> ir.Model:
    model = files.load(path)
    if (opset := model.opset_imports.get("", _OLDEST_OPSET)) < _OLDEST_OPSET:
        raise UnsupportedError(f"{path} uses opset {opset}; export it with opset {_OLDEST_OPSET} or later")
    model.opset_imports.setdefault("", _OLDEST_OPSET)
    try:
        passes.InlinePass()(model)
        _tidy(model)
        # Only copying finds a node input that nothing defines.
        return model.clone()
    except (ValueError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"{path} is not a valid ONNX graph: {str(error)[:200]}") from error


def _tidy(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)
    passes.TopologicalSortPass()(model)
    passes.IdentityEliminationPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def _rewrite(
    model: ir.Model, inputs: Inputs, scratch: Path, any_padding: bool
) -> tuple[list[Outcome], list[grouped.Plan], float]:
    """Also returns the tolerance that suits the fused layers' precision."""
    nodes = layers.find(model.graph)
    outcomes = {node: Outcome(str(node.name), None, layers.out_of_reach(node, model.graph)) for node in nodes}
    if not (nodes := [node for node in nodes if outcomes[node].reason is None]):
        raise _nothing_fused(list(outcomes.values()))
    probe = Probe(model, inputs, scratch)
    patterns.rewrite(model, fusion := Fusion(model, nodes, probe, inputs, any_padding))
    outcomes |= fusion.outcomes
    if not fusion.dtypes:
        raise _nothing_fused(list(outcomes.values()))
    _tidy(model)
    rotary.rewrite(model, probe)
    _tidy(model)
    return list(outcomes.values()), fusion.plans, max(_TOLERANCES[dtype] for dtype in fusion.dtypes)


def _nothing_fused(outcomes: list[Outcome]) -> UnsupportedError:
    names = defaultdict(list)
    for outcome in outcomes:
        names[outcome.reason].append(repr(outcome.name))
    reasons = " ".join(f"Skipped {', '.join(group)}: {reason}." for reason, group in names.items())
    reasons = reasons or "The graph has no attention node, and no softmax that weights a product."
    return UnsupportedError(f"fused 0 of {len(outcomes)} attention layers, so nothing was written. {reasons}")
