"""From a checkpoint to a folder that ONNX Runtime runs."""

import gc
import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import fuselane
from fuselane.checkpoint import Checkpoint
from fuselane.checkpoint.folder import TOKENIZER_FILES
from fuselane.engine import arguments
from fuselane.engine.engine import Engine
from fuselane.engine.limits import Limits
from fuselane.engine.runner import Runner, TorchRunner
from fuselane.errors import ArgumentError, CheckpointError
from fuselane.onnx.folder import DATA, FORMAT, GRAPH, Export, activation_type, is_export
from fuselane.onnx.options import exported_format, placement
from fuselane.onnx.runner import OnnxRunner
from fuselane.staging import staged

_CPU = torch.device("cpu")
# By the activations' type. A fault in the graph gives an error near 1.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.int8: 0.25}
_KEPT_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)


def export(
    model: str | os.PathLike[str] | Checkpoint,
    output: str | os.PathLike[str],
    *,
    weights: str | None = None,
    dtype: torch.dtype | str | None = None,
    max_context: int | None = None,
) -> Export:
    """Write a model as one ONNX graph, in a new folder that appears only if the graph agrees with the torch runtime.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        output: A folder that is empty or does not exist.
        weights: "int4" quantizes on the way. None exports the checkpoint as stored, keeping any INT4 codes
            and widening NF4, FP4 and FP8 weights to `dtype`.
        dtype: "float32", the default, is for CPUs. "float16" is for GPUs.
        max_context: The length of the rotary table. The default is the model's whole context.
    """
    import onnx_ir

    from fuselane.onnx.graph import build

    if is_export(model):
        raise ArgumentError(f"model {str(model)!r} is already an ONNX export; give the checkpoint that it came from")
    chosen, _ = placement(dtype, _CPU)
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model)
    context = checkpoint.config.max_context if max_context is None else arguments.whole("max_context", max_context)
    held = exported_format(checkpoint, weights)
    with staged(output, folder=True) as path:
        llama = checkpoint.load(weights, chosen, _CPU, context)
        activations = activation_type(held, chosen)
        path.mkdir()
        onnx_ir.save(build(llama, int8=activations == torch.int8), path / GRAPH, external_data=DATA)
        for name in _KEPT_FILES:
            if checkpoint.folder is not None and (checkpoint.folder.path / name).is_file():
                shutil.copyfile(checkpoint.folder.path / name, path / name)
        size = (path / DATA).stat().st_size
        result = Export(path, llama.config, checkpoint.end_tokens, chosen, held, size)

        limits = Limits(min(context, 48), cache_tokens=1024, page_size=16, step_tokens=48)
        expected = _probe(TorchRunner(llama, limits), limits)
        del llama  # the two runtimes need not fit in memory together
        gc.collect()  # the graph refers to the weights, and to itself
        actual = _probe(OnnxRunner(result, limits, _CPU), limits)
        error = _compare(actual, expected, _TOLERANCES[activations])
        replace(result, error=error).write_manifest()
    return Export.open(output)


def cached_export(checkpoint: Checkpoint, weights: str | None, dtype: torch.dtype) -> Export:
    """Export a checkpoint once. A change to its weights or settings makes it another checkpoint."""
    exported_format(checkpoint, weights)
    files = []
    if (folder := checkpoint.folder) is not None:
        files = [*folder.weight_files(), *sorted(file for file in folder.path.glob("*.json") if file.is_file())]
    stamps = [(str(file.resolve()), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    key = FORMAT, fuselane.__version__, checkpoint.config, sorted(checkpoint.end_tokens), weights, dtype, stamps
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fuselane", "onnx")
    path = home / hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    if not is_export(path):
        try:
            export(checkpoint, path, weights=weights, dtype=dtype)
        except ArgumentError:
            if not is_export(path):  # or else another process finished the same export first
                raise
    return Export.open(path)


def _probe(runner: Runner, limits: Limits) -> list[Tensor]:
    """The logits of a ragged batch, shortest row first.

    Steps of 48 tokens cut it so that a row goes on with one token, as in decoding, and another with several.
    """
    generator = torch.Generator().manual_seed(0)
    lengths = [min(length, limits.max_context) for length in (5, 12, 14, 18, 20, 40)]
    texts = [torch.randint(runner.vocab_size, (length,), generator=generator).tolist() for length in lengths]
    parts: list[Tensor] = []
    Engine(runner, limits).read_logits(texts, lambda _, logits: parts.append(logits.float()))
    return list(torch.cat(parts).split(lengths))


def _compare(actual: list[Tensor], expected: list[Tensor], allowed: float) -> float:
    """The worst row's typical error, as a share of the spread of its logits. Shifting all logits changes nothing."""
    errors = [((a - b).std(1) / b.std(1).clamp(min=1e-6)).mean() for a, b in zip(actual, expected, strict=True)]
    if not (error := torch.stack(errors).max().item()) <= allowed:
        raise CheckpointError(
            f"the export's logits differ from the torch runtime's by {error:.2g} of their spread, where {allowed} is "
            "allowed, so nothing was written; if the model overflows float16, use dtype='float32'"
        )
    return error
