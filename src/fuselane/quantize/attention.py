"""Measure, then quantize: the two steps for any model's attention, and their public form for PyTorch modules."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch.nn import Module

from fuselane.errors import ArgumentError, ArgumentTypeError, FuselaneError
from fuselane.nn import ModuleFusedSDPA
from fuselane.ops import fp8
from fuselane.ops.forms import Form, Fp8, Measuring
from fuselane.quantize.calibration import HOW_TO_CALIBRATE, Calibration, checked, fingerprint
from fuselane.quantize.settings import File, Settings, ambient, read_object

Swap = Callable[[Sequence[Form | None]], Sequence[Form | None]]  # gives each attention a form; returns the old ones


@contextmanager
def measure(model: Module, *, config: File | None = None) -> Iterator[Calibration]:
    """Record the maxima of every `ModuleFusedSDPA` in a model, while the block runs it on real inputs.

    The result is filled in when the block ends, and the model is then as it was.

    Args:
        model: Any PyTorch module.
        config: A QUANT_CONFIG file in MEASURE mode. The default is that variable's, if it is set.
    """
    modules, settings = _modules(model), Settings.find(config)
    with measuring(modules, partial(_swap, modules), _fingerprint(model), settings) as calibration:
        yield calibration


def convert(model: Module, scales: Calibration | File | None = None, *, dtype: torch.dtype | None = None) -> Module:
    """Swap every measured `ModuleFusedSDPA` for its FP8 form, in place, and return the model.

    Args:
        model: The PyTorch module that was measured.
        scales: What `measure` gave, its file, or a QUANT_CONFIG file in QUANTIZE mode. The default is that variable's.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e4m3fnuz`. The default is the one that the device multiplies.
    """
    modules = _modules(model)
    device = next((x.device for x in model.parameters() if not x.is_meta), torch.device("cpu"))
    dtype, identify = fp8.encoding(dtype, device), partial(_fingerprint, model)
    _swap(modules, Scales.find(scales).forms(modules, identify, dtype, True, device))
    return model


@contextmanager
def measuring(names: Collection[str], swap: Swap, model: str, settings: Settings) -> Iterator[Calibration]:
    settings.require("MEASURE")
    forms = {name: Measuring() for name in settings.select(names)}
    calibration, before = Calibration(model, path=settings.stats), swap([forms.get(name) for name in names])
    try:
        yield calibration
    finally:
        swap(before)
    found = dict.fromkeys(names)
    for name, form in forms.items():
        if (maxima := form.maxima()) is None:
            raise ArgumentError(f"{name!r} never ran while measuring; give it real inputs, or put it in the blocklist")
        found[name] = checked("the calibration", name, maxima)
    calibration.maxima = found


@dataclass(frozen=True, slots=True)
class Scales:
    """What a user's `scales` argument leads to."""

    source: str  # of the maxima, for messages
    settings: Settings
    calibration: Calibration | None  # None for unit scales

    @classmethod
    def find(cls, scales: Calibration | File | None) -> Self:
        if isinstance(scales, Calibration):
            return cls("scales", Settings(), scales)
        name, path = ("QUANT_CONFIG", ambient()) if scales is None else ("scales", scales)
        with _advising():
            if path is None:
                raise ArgumentError("FP8 needs scales (--scales), and none were given")
            source, fields = read_object(name, path)
            if fields.keys() & {"format", "maxima", "Nodes"}:  # the last is in Habana's own measurements
                return cls(source, Settings(), Calibration.parse(source, fields))
        return cls.of(Settings.parse(source, fields))

    @classmethod
    def of(cls, settings: Settings) -> Self:
        settings.require("QUANTIZE")
        if settings.scale_method == "unit_scale":
            return cls(settings.source, settings, None)
        assert settings.stats is not None
        with _advising():
            source, fields = read_object("the file for dump_stats_path", settings.stats)
            return cls(source, settings, Calibration.parse(source, fields))

    def forms(
        self,
        names: Collection[str],
        identify: Callable[[], str],
        dtype: torch.dtype,
        products: bool,
        device: torch.device,
    ) -> list[Fp8 | None]:
        """One for each name. `identify` gives the model's fingerprint."""
        chosen, scales = self.settings.select(names), {}
        if (calibration := self.calibration) is None:
            return [Fp8((1.0, 1.0, 1.0), dtype, products, device) if name in chosen else None for name in names]
        with _advising():
            if calibration.model != identify():
                raise ArgumentError(f"{self.source} was measured on another model, or on other weights")
            for name in chosen:
                if (maxima := calibration.maxima.get(name)) is not None:
                    q, k, v = (self.settings.scale(maximum, dtype) for maximum in maxima[:3])
                    scales[name] = q, k, v
                # With no config, the lists under which it was measured still hold.
                elif self.settings.mode is not None or name not in calibration.maxima:
                    raise ArgumentError(f"{self.source} has no maxima for {name!r}")
            if not scales:
                raise ArgumentError(f"{self.source} has no maxima")
        return [Fp8(scales[name], dtype, products, device) if name in scales else None for name in names]


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except FuselaneError as error:
        raise type(error)(f"{error}. {HOW_TO_CALIBRATE}") from None


def _modules(model: Module) -> dict[str, ModuleFusedSDPA]:
    if not isinstance(model, Module):
        raise ArgumentTypeError(
            f"model is a {type(model).__name__}; use a torch.nn.Module. For a checkpoint, use "
            "fuselane.quantize.calibrate and LLM(attention='fp8', scales=...)"
        )
    if not (found := {name: module for name, module in model.named_modules() if isinstance(module, ModuleFusedSDPA)}):
        raise ArgumentError("model holds no fuselane.nn.ModuleFusedSDPA; make its attention layers call one each")
    return found


def _fingerprint(model: Module) -> str:
    if (weights := list(model.named_parameters())) and all(weight.is_meta for _, weight in weights):
        raise ArgumentError("model has all its weights on the meta device, so scales cannot be tied to it; load some")
    return fingerprint(weights)


def _swap(modules: dict[str, ModuleFusedSDPA], forms: Sequence[Form | None]) -> list[Form | None]:
    before = [module.form for module in modules.values()]
    for module, form in zip(modules.values(), forms, strict=True):
        module.form = form
    return before
