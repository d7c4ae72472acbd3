"""The flags of ONNX Runtime's benchmark_e2e.py that only its users need, and their meaning for `bench e2e`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from fuselane.cli.console import report
from fuselane.errors import ArgumentError

_TYPE = "pt-eager, pt-compile or ort: sweep that engine in place of fuselane, and write the script's CSV file."
BenchmarkType = Annotated[str | None, Option("--benchmark-type", "-bt", help=_TYPE)]
ModelName = Annotated[str | None, Option("--model-name", "-m", help="The same as MODEL.")]
Folder = Annotated[str | None, Option("--hf-dir-path", help="A folder, which takes the place of --model-name.")]
Precision = Annotated[str | None, Option("--precision", "-p", help="int4, int8, fp16 or fp32: weights and dtype.")]
DeviceId = Annotated[int | None, Option("--device-id", "-id", min=0, help="Which GPU.")]
Auth = Annotated[bool, Option("--auth", "-a", help="Insist on a hub token. One that is saved is always sent.")]
Trust = Annotated[bool, Option("--trust", "-t", help="Only warns: a checkpoint's own code is never run.")]
CacheDir = Annotated[Path | None, Option("--cache-dir", "-c", help="Keep downloads here, not in the hub's cache.")]
BufferShare = Annotated[
    bool, Option("--use_buffer_share", "--use-buffer-share", help="Give the engine onnxruntime a cache that stays put.")
]
AnomalyFiltering = Annotated[
    bool, Option("--anomaly-filtering", help="Leave steps of 10 times the shortest out of the CSV's columns 7 to 12.")
]


def model(argument: str | None, name: str | None, folder: str | None) -> str | None:
    if argument is not None and (name or folder):
        raise ArgumentError(f"the model is given twice, as {argument!r} and as {folder or name!r}; give one")
    return folder or name or argument


def device(name: str | None, index: int | None) -> str | None:
    """The script's default is 0, even on a CPU."""
    if index is None or (index == 0 and name in (None, "cpu")):
        return name
    if name not in (None, "cuda", f"cuda:{index}"):
        raise ArgumentError(f"--device-id is {index}, but --device is {name!r}; use --device cuda, or leave the id out")
    return f"cuda:{index}"


def precision(
    name: str | None, weights: str | None, dtype: str | None, device: str | None
) -> tuple[str | None, str | None]:
    """The weights and the dtype."""
    from fuselane.engine import arguments

    if name is None:
        return weights, dtype
    if weights or dtype:
        raise ArgumentError("--precision sets the weights and the dtype; leave out --weights and --dtype, or it")
    with_int4 = "fp32" if arguments.device(device).type == "cpu" else "fp16"
    known = {"int4": ("int4", with_int4), "int8": ("int8", "fp32"), "fp16": (None, "fp16"), "fp32": (None, "fp32")}
    if name not in known:
        raise ArgumentError(f"--precision is {name!r}; use one of {', '.join(known)}")
    return known[name]


def engine(benchmark_type: str, graph: str | None, dtype: str | None, device: str | None) -> str:
    """To the script, eager means only uncompiled: it takes flash-attn where that runs."""
    from fuselane.engine import arguments
    from fuselane.onnx.folder import is_export

    has_flash = arguments.device(device).type == "cuda" and dtype not in ("fp32", "float32") and find_spec("flash_attn")
    known = {
        "pt-eager": "transformers-flash" if has_flash else "transformers",
        "pt-compile": "transformers-compiled",
        "ort": "fuselane-onnx" if graph is None or is_export(graph) else "onnxruntime",
    }
    if benchmark_type not in known:
        raise ArgumentError(f"--benchmark-type is {benchmark_type!r}; use one of {', '.join(known)}")
    return known[benchmark_type]


def open_hub(auth: bool, trust: bool, cache_dir: Path | None) -> None:
    """Only this process downloads. The engines are given the folder."""
    if trust:
        report("warning", "--trust changes nothing: no engine runs a checkpoint's own code")
    if auth or cache_dir is not None:
        from huggingface_hub import constants, get_token

        if auth and get_token() is None:
            raise ArgumentError("--auth needs a token for the hub; set HF_TOKEN, or run: hf auth login")
        if cache_dir is not None:
            constants.HF_HUB_CACHE = os.path.abspath(os.path.expanduser(cache_dir))
