"""From what users pass to values that the engine can trust."""

import math
import os
from collections.abc import Iterable, Mapping, Set
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch

from fuselane import torchrun
from fuselane.engine.sequence import Sampling
from fuselane.errors import ArgumentError, ArgumentTypeError, NotFoundError, UnsupportedError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def device(value: Any) -> torch.device:
    """With its index, if it is a GPU. Under torchrun, the default index is this rank's."""
    if value is None:
        value = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(value)
    except (RuntimeError, TypeError):
        raise ArgumentError(f"device is {value!r}; use 'cpu', 'cuda' or one such as 'cuda:1'") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise UnsupportedError(f"device is {value!r}; models run on 'cpu', and on 'cuda' for NVIDIA and AMD GPUs")
    if (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ArgumentError(
            f"device is {value!r}, but torch finds {count} GPUs; use 'cpu'" + " or 'cuda'" * bool(count)
        )
    if chosen.index is not None:
        return chosen
    return torch.device("cuda", torchrun.local_rank() % count if torchrun.count() > 1 else torch.cuda.current_device())


def dtype(value: Any, stored: torch.dtype, device: torch.device) -> torch.dtype:
    if value is None:
        return torch.float32 if device.type == "cpu" else stored if stored.itemsize == 2 else torch.bfloat16
    name = str(value).removeprefix("torch.")
    if (chosen := _DTYPES.get(_SHORT_DTYPES.get(name, name))) is None:
        raise ArgumentError(f"dtype is {value!r}; use one of {', '.join(_DTYPES)}")
    return chosen


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole(name: str, value: Any, least: int | None = 1) -> int:
    if not is_whole(value):
        raise ArgumentTypeError(f"{name} is {value!r:.80}; use a whole number")
    if least is not None and value < least:
        raise ArgumentError(f"{name} is {value}; use {least} or more")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} is {value!r:.80}; use True or False")
    return value


def items(name: str, value: Any, wanted: str) -> list[Any]:
    """A new list, from anything ordered: arrays and tensors too."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | bytearray | Mapping | Set):
        raise ArgumentTypeError(f"{name} is {value!r:.80}; use {wanted}")
    return list(value)


def each(name: str, value: Any, prompts: int) -> list[Any]:
    """One value a prompt, from one for all or one for each."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | range):
        return [value] * prompts
    if len(value) != prompts:
        raise ArgumentError(f"{name} has {len(value)} values for {prompts} prompts; give one number, or one a prompt")
    return list(value)


def token_ids(name: str, value: Any, vocab_size: int) -> list[int]:
    ids = items(name, value, "text or a list of token ids")
    if not ids:
        raise ArgumentError(f"{name} is empty; it needs at least one token")
    if set(map(type, ids)) != {int}:
        ids = [whole(f"token {i} of {name}", token, None) for i, token in enumerate(ids)]
    if min(ids) < 0 or max(ids) >= vocab_size:
        bad = next(token for token in ids if not 0 <= token < vocab_size)
        raise ArgumentError(f"{name} has the token id {bad}; this model's run from 0 to {vocab_size - 1}")
    return ids


def sampling(temperature: Any, top_k: Any, top_p: Any) -> Sampling:
    """In the cheapest form that means the same."""
    if not 0 <= (temperature := _real("temperature", temperature)) < math.inf:
        raise ArgumentError(f"temperature is {temperature}; use 0 for greedy, or a finite number above it")
    if top_p is not None and not 0 < (top_p := _real("top_p", top_p)) <= 1:
        raise ArgumentError(f"top_p is {top_p}; use a number above 0 and at most 1")
    top_k = None if top_k is None else min(whole("top_k", top_k), 1 << 31)
    if temperature == 0 or top_k == 1:
        return Sampling()
    return Sampling(temperature, top_k, None if top_p == 1 else top_p)


def stop_strings(value: Any) -> list[str]:
    stops = [] if value is None else [value] if isinstance(value, str) else items("stop", value, "a list of strings")
    for stop in stops:
        if not isinstance(stop, str):
            raise ArgumentTypeError(f"stop holds {stop!r:.80}; use a string or a list of strings")
        if not stop:
            raise ArgumentError("stop holds an empty string, which would end every completion at once; remove it")
    return stops


def text_file(name: str, path: Any) -> str:
    """The content, without a byte-order mark, and with every line ending as a newline."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{name} must be the path of a file, not {type(path).__name__}")
    name = f"{name} {os.fspath(path)!r:.200}"
    try:
        text = Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise NotFoundError(f"{name} does not exist; give the path of a UTF-8 file") from None
    except OSError as error:
        raise ArgumentError(f"{name} cannot be read ({error.strerror}); give the path of a UTF-8 file") from None
    except UnicodeError as error:
        raise ArgumentError(f"{name} is not UTF-8 ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise ArgumentError(f"{name} holds NUL bytes, so it is not plain text; save it as UTF-8")
    return text


def _real(name: str, value: Any) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} is {value!r:.80}; use a number")
    return float(value)
