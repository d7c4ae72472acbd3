"""What a reader of a stored quantized format provides, and the checks that all of them share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselane.checkpoint.config import Fields, refuse_unless
from fuselane.checkpoint.part import Part
from fuselane.errors import CheckpointError
from fuselane.kernels.weights import Weight

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Spec(NamedTuple):
    """What a stored tensor must be."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = tuple(FLOATS)
    required: bool = True


class StoredModule(NamedTuple):
    """A module's tensors before they are checked, for formats whose settings are not all in config.json."""

    spec: Callable[[str], Spec | None]  # just what a tensor is, if it is there
    tensor: Callable[[str], Tensor]


class Layout(NamedTuple):
    """What a quantized module must store, and what it will take in memory."""

    specs: dict[str, Spec]
    nbytes: Callable[[Part, torch.dtype], int]  # of a part, given the activations' dtype


class Scheme(ABC):
    """A format with one checkpoint's settings. Its tensors are named from their module on, as in "scales"."""

    MARKS: tuple[str, ...]  # a module is quantized if it has one of these tensors, whatever the settings say
    format: str  # by the settings: "int4", "nf4", "fp4", "fp8", or several joined by "+"

    @abstractmethod
    def __init__(self, settings: Fields):
        """Refuses every setting that it cannot honour."""

    @abstractmethod
    def layout(self, module: str, stored: StoredModule, outputs: int, inputs: int) -> Layout: ...

    @abstractmethod
    def read(
        self, module: str, tensors: Mapping[str, Tensor], part: Part, dtype: torch.dtype, device: torch.device
    ) -> tuple[Weight, Tensor | None]:
        """The part, and if the matrix's columns are out of order, the input of each of the part's.

        `tensors` fit the layout. They map their files, so codes outside the part are not read.
        """


def rule_for[Rule](module: str, rules: Sequence[tuple[re.Pattern[str], Rule]]) -> Rule:
    """The first that matches."""
    for names, rule in rules:
        if names.match(module):
            return rule
    raise CheckpointError(f"{module} is stored quantized, but quantization_config has no settings for it")


def finite_scales(module: str, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if not (scales := scales.to(dtype)).isfinite().all():
        advice = "" if dtype == torch.float32 else "; if they are in float32, use that"
        raise CheckpointError(f"the scales of {module} are not finite in {dtype}{advice}")
    return scales


def require(settings: Fields, **supported: tuple[Any, ...]) -> None:
    """Each setting must be absent, null or one of its supported values."""
    for name, values in supported.items():
        label, value = f"quantization_config.{name}", settings.get(name)
        refuse_unless({label: value.lower() if isinstance(value, str) else value}, label, values)


def section(settings: Fields, name: str) -> Fields:
    if not isinstance(value := settings.get(name) or {}, Mapping):
        raise CheckpointError(f"config.json: {name} must be an object, not {value!r:.200}")
    return value


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise CheckpointError(f"config.json: quantization_config has a broken pattern {text!r:.200}: {error}") from None
