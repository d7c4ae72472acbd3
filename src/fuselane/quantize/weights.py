"""From a float checkpoint to an INT4 one."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.checkpoint import Checkpoint
from fuselane.checkpoint.layout import EMBEDDING, FINAL_NORM, HEAD, matrix_shapes, read_ends, read_layer
from fuselane.checkpoint.quantizer import Int4Quantizer
from fuselane.checkpoint.stored import StoredWeights
from fuselane.engine import arguments, memory
from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.kernels.weights import Int4Weight
from fuselane.model import int4
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear
from fuselane.model.llama import Layer
from fuselane.progress import progress
from fuselane.quantize.gptq import CalibratedQuantizer
from fuselane.quantize.text import read_windows
from fuselane.quantize.writer import Writer
from fuselane.staging import staged


@dataclass(frozen=True, slots=True)
class Report:
    group_size: int
    bits: float  # stored for each weight of the decoder's matrices, scales and zero points included
    bytes: int  # of all stored tensors
    calibration_tokens: int = 0
    # On windows of the text that calibration did not use. None without text.
    perplexity_before: float | None = None
    perplexity_after: float | None = None


def quantize_checkpoint(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    text: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    group_size: int | None = None,
    device: torch.device | str | None = None,
) -> Report:
    """Write an INT4 checkpoint in the compressed-tensors format. Only one layer at a time is on the device.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        output: A new or empty folder. It appears whole or not at all.
        text: A UTF-8 file to calibrate on. Without it, weights are rounded as by `weights="int4"`.
        tokens: How many tokens of the text to calibrate on. The default is 8 times the MLP's width, 65,536 at most.
        group_size: 32, 64 or 128 inputs to a scale. The default is that of `weights="int4"`, if it divides every row.
        device: The default is the current GPU, if there is one.
    """
    device = arguments.device(device)
    if tokens is not None:
        tokens = arguments.whole("tokens", tokens)
        if text is None:
            raise ArgumentError(f"tokens is {tokens}, but there is no text to take them from; give text too")
    with staged(output, folder=True) as temporary, memory.explained(device), torch.inference_mode():
        checkpoint = Checkpoint.open(model)
        if checkpoint.scheme is not None:
            raise ArgumentError(f"model {os.fspath(model)!r} is already quantized; give its float original")
        config, stored, size = checkpoint.config, checkpoint.dtype, _group_size(checkpoint.config, group_size)
        windows = None if text is None else _windows(text, checkpoint, tokens, device)
        source = StoredWeights(checkpoint.contents(), stored if windows is None else torch.float32, device)
        embedding, head = read_ends(config, source)

        quantizer: Callable[[Layer], Layer]
        if windows is None:
            quantizer = Int4Quantizer(config, embedding, size)
        else:
            quantizer = CalibratedQuantizer(config, embedding, torch.cat(windows), len(windows[0]), size, stored)
        writer = Writer(temporary, config, stored)
        with progress("Quantizing", config.layers) as advance:
            for index in range(config.layers):
                writer.add_layer(index, quantizer(read_layer(config, source, index)))
                advance(1)

        assert checkpoint.folder is not None
        assert isinstance(head.weight, Tensor)
        assert head.norm is not None
        writer.add(EMBEDDING, embedding)
        writer.add(FINAL_NORM, head.norm.weight)
        if not (tied := head.weight is embedding):
            writer.add(HEAD, head.weight)
        writer.finish(checkpoint.folder, size, tied)

        bits = 4 + (8 * stored.itemsize + 4) / size
        if windows is None:
            return Report(size, bits, writer.bytes)
        assert isinstance(quantizer, CalibratedQuantizer)
        used, held = windows
        before, after = (_perplexity(head, x[used.numel() :], held) for x in quantizer.passage.x.chunk(2))
        return Report(size, bits, writer.bytes, used.numel(), before, after)


def _group_size(config: ModelConfig, wanted: int | None) -> int:
    """The format's other readers take whole groups only."""
    widths = sorted({inputs for _, inputs in matrix_shapes(config).values()})
    fitting = [size for size in Int4Weight.GROUP_SIZES if not any(width % size for width in widths)]
    if not fitting:
        raise UnsupportedError(
            f"this model's rows have {widths} inputs, and a stored one needs multiples of "
            f"{min(Int4Weight.GROUP_SIZES)}; load it with weights='int4' instead"
        )
    if wanted is None:
        return min(int4.group_size(config), max(fitting))
    if arguments.whole("group_size", wanted) not in fitting:
        raise ArgumentError(f"group_size is {wanted}; for rows of {widths} inputs, use one of {fitting}")
    return int(wanted)


def _windows(
    text: str | os.PathLike[str], checkpoint: Checkpoint, tokens: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    config = checkpoint.config
    wanted = tokens or min(8 * config.mlp_size, 1 << 16)
    used, held = read_windows(text, checkpoint, wanted)
    if used.numel() < wanted:
        warnings.warn(f"the text has only {used.numel():,} of the {wanted:,} tokens to calibrate on", stacklevel=3)
    # In fp32: two copies of each token's activations, the embedding and head, and the MLP's matrices and Hessians.
    activations = 2 * (used.numel() + held.numel()) * (config.mlp_size + 8 * config.hidden_size)
    weights = 2 * config.vocab_size * config.hidden_size + config.mlp_size * 12 * (config.hidden_size + config.mlp_size)
    memory.require(4 * (activations + weights), device, "calibration", "lower tokens, or quantize without text")
    return used, held


def _perplexity(head: Linear, hidden: Tensor, windows: Tensor) -> float:
    pairs = zip(hidden.split(windows.shape[1]), windows.to(hidden.device), strict=True)
    return torch.stack([F.cross_entropy(head(x[:-1]), ids[1:]) for x, ids in pairs]).mean().exp().item()
