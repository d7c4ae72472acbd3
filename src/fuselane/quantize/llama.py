"""Measure, then quantize, for the engine's own LLaMA."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from fuselane.checkpoint import Checkpoint
from fuselane.engine import arguments, memory
from fuselane.engine.engine import Engine
from fuselane.engine.limits import Limits
from fuselane.engine.runner import TorchRunner
from fuselane.engine.scoring import Pair
from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.model.llama import Llama
from fuselane.ops import fp8
from fuselane.ops.forms import Form, Fp8
from fuselane.quantize.attention import Scales, measuring
from fuselane.quantize.calibration import fingerprint
from fuselane.quantize.settings import File, Settings, ambient
from fuselane.quantize.text import read_windows
from fuselane.staging import destination


@dataclass(frozen=True, slots=True)
class CalibrationReport:
    layers: int  # that were measured, or swapped
    tokens: int
    output: Path | None = None  # when measuring
    # Under a QUANTIZE config, on windows of the text that measuring it does not use.
    perplexity_before: float | None = None
    perplexity_after: float | None = None


@dataclass(frozen=True, slots=True)
class Request:
    """FP8 in the engine: the cache alone, or with `products` all of attention."""

    scales: Scales
    products: bool

    @classmethod
    def parse(cls, kv_cache: object, attention: object, scales: File | None, runtime: str) -> Self | None:
        """From the options of `LLM`. None if they ask for no FP8."""
        for name, value in ("kv_cache", kv_cache), ("attention", attention):
            if value not in (None, "fp8"):
                raise ArgumentError(f"{name} is {value!r:.80}; use 'fp8' or None")
            if value is not None and runtime != "torch":
                raise UnsupportedError(f"{name} is 'fp8', which runtime {runtime!r} lacks; use runtime='torch'")
        if kv_cache is not None or attention is not None:
            return cls(Scales.find(scales), attention is not None)
        advice = "without attention='fp8' (--attention fp8) or kv_cache='fp8' (--kv-cache fp8)"
        if scales is not None:
            raise ArgumentError(f"scales is given, but does nothing {advice}")
        if ambient() is not None:  # it may be meant for another program
            warnings.warn(f"QUANT_CONFIG is set, but does nothing {advice}", stacklevel=3)
        return None

    def forms(self, checkpoint: Checkpoint, device: torch.device) -> list[Fp8 | None]:
        """One a layer. No weight is loaded yet."""
        settings, identify, dtype = self.scales.settings, partial(identity, checkpoint), fp8.encoding(None, device)
        forms = self.scales.forms(_names(checkpoint), identify, dtype, self.products, device)
        for cache in "k_cache", "v_cache":
            for name in compress(_names(checkpoint, cache), forms):
                if settings.blocklist.has(name, "KVCache"):
                    raise UnsupportedError(
                        f"{settings.source} has the KVCache {name!r} in blocklist, but a layer in FP8 is cached in "
                        "FP8; block its whole attention, or neither"
                    )
        return forms


def calibrate(
    model: str | os.PathLike[str],
    output: File | None = None,
    *,
    text: File,
    tokens: int = 8192,
    config: File | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
) -> CalibrationReport:
    """Measure a checkpoint's attention, and save the raw maxima that `LLM` takes as `scales`.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        output: A new file, which appears whole or not at all. The default is the config's `dump_stats_path`.
        text: A UTF-8 file like what the model will see.
        tokens: How many of its tokens to use.
        config: A QUANT_CONFIG file. The default is that variable's, if it is set. In QUANTIZE mode nothing is
            measured or written: attention is swapped as it says, and the report has the perplexity before and after.
        dtype, device: As for `LLM`.
    """
    settings, tokens, device = Settings.find(config), arguments.whole("tokens", tokens), arguments.device(device)
    if settings.mode == "QUANTIZE":
        if output is not None:
            raise ArgumentError(f"{settings.source} has the mode QUANTIZE, which writes no output; use MEASURE")
        return _try_scales(Checkpoint.open(model), Request(Scales.of(settings), True), text, tokens, dtype, device)
    if (output := settings.stats if output is None else output) is None:
        raise ArgumentError("there is no output (--output); name a new file for the maxima")
    destination(output)  # a bad one should not wait for the work
    with memory.explained(device):
        checkpoint = Checkpoint.open(model)
        layers = len(settings.select(names := _names(checkpoint)))
        windows, _ = read_windows(text, checkpoint, tokens)
        if windows.numel() < tokens:
            warnings.warn(
                f"the text has only {windows.numel():,} of the {tokens:,} tokens to calibrate on", stacklevel=2
            )
        llama, limits = _load(checkpoint, windows, dtype, device)
        with measuring(names, partial(swap, llama), identity(checkpoint), settings) as calibration:
            # Each window is a context, so the head runs for just one of its tokens.
            Engine(TorchRunner(llama, limits), limits).score([(tuple(ids), (0,)) for ids in windows.tolist()])
        calibration.save(output)
    return CalibrationReport(layers, windows.numel(), Path(output))


def swap(model: Llama, forms: Sequence[Form | None]) -> list[Form | None]:
    """Give each layer a form, and return the old ones. A cache is made for the forms that the model has by then."""
    before = [layer.form for layer in model.layers]
    model.layers[:] = [replace(layer, form=form) for layer, form in zip(model.layers, forms, strict=True)]
    return before


def _try_scales(
    checkpoint: Checkpoint, request: Request, text: File, tokens: int, dtype: object, device: torch.device
) -> CalibrationReport:
    forms, (_, windows) = request.forms(checkpoint, device), read_windows(text, checkpoint, tokens)
    with memory.explained(device):
        llama, limits = _load(checkpoint, windows, dtype, device)
        before = _perplexity(llama, limits, windows)
        swap(llama, forms)
        after = _perplexity(llama, limits, windows)
    return CalibrationReport(len(forms) - forms.count(None), windows.numel(), None, before, after)


def _names(checkpoint: Checkpoint, module: str = "fused_scaled_dot_product_attention") -> list[str]:
    """Those that the modules have in optimum-habana's LLaMA, so that its allow and block lists carry over."""
    return [f"model.layers.{i}.self_attn.{module}" for i in range(checkpoint.config.layers)]


def identity(checkpoint: Checkpoint) -> str:
    """The same for the same weights, wherever they lie."""
    return "random" if checkpoint.folder is None else fingerprint(checkpoint.contents().first_rows())


def _load(checkpoint: Checkpoint, windows: Tensor, dtype: object, device: torch.device) -> tuple[Llama, Limits]:
    chosen, length = arguments.dtype(dtype, checkpoint.dtype, device), windows.shape[1]
    size, quantized = checkpoint.weight_bytes(None, chosen), checkpoint.format(None) is not None
    limits = memory.plan_limits(checkpoint.config, size, chosen, device, length, 4 * length, quantized=quantized)
    return checkpoint.load(None, chosen, device, length), limits


def _perplexity(model: Llama, limits: Limits, windows: Tensor) -> float:
    pairs: list[Pair] = [((first,), tuple(rest)) for first, *rest in windows.tolist()]
    scores = Engine(TorchRunner(model, limits), limits).score(pairs)
    return math.exp(-sum(score.logprob for score in scores) / windows[:, 1:].numel())
