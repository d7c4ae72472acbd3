"""fuselane bench e2e"""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fuselane.cli import bench_script, options
from fuselane.cli.bench_options import Csv, Json, PeakBandwidth, Plot, place
from fuselane.cli.bench_output import File, plot_file, row_files, show
from fuselane.errors import ArgumentError, NotFoundError

if TYPE_CHECKING:
    import torch

    from fuselane.bench.e2e.engines import Setup
    from fuselane.bench.e2e.workloads import Workload
    from fuselane.checkpoint import Checkpoint

_ENGINE = (
    "fuselane (the default), fuselane-onnx, transformers, transformers-compiled, transformers-flash, onnxruntime,"
    " onnxruntime-genai, vllm, or vllm-marlin, -machete or -humming. Add :int4, :nf4, :fp8 or :stored for its weights."
    " May be repeated."
)
_WEIGHTS = (
    "int4 gives each engine its own 4-bit format; nf4 and fp8 are exact names. The default runs the model as stored."
)
_BATCHES = Option("--batch-sizes", "-b", help='Sweep these, as in "1 4 16". The default for a sweep is "1 2".')
_LENGTHS = Option("--prompt-lengths", "-s", help='Sweep these. The default for a sweep is "16 64 256 1024".')
_STEPS = Option("--generation-length", "-g", min=1, help="Decode steps after a sweep's first token; 256 by default.")
_PROMPTS = Option("--prompts-file", "-f", help="A JSON object from token counts to texts. The default is random ids.")
_WARM_UPS = Option("--warmup-runs", "-w", min=0, help="Untimed runs of the prompts, after a whole untimed run.")
_RUNS = Option("--num-runs", "-n", min=1, help="Time the prompts alone this many times, for the CSV's third column.")
_GRAPH = Option("--onnx-model-path", "-o", help="A decoder for the engine onnxruntime, or an export for fuselane-onnx.")
_DEVICE = Option("--device", "-d", help="cpu, cuda or cuda:N. The default is the GPU, if there is one.")


def e2e(
    model: Annotated[str | None, Argument(help="A name on the Hugging Face hub, or a folder.")] = None,
    random: Annotated[str | None, Option(help="In place of a model: random weights for a preset or config.")] = None,
    engine: Annotated[list[str] | None, Option(help=_ENGINE)] = None,
    peer: Annotated[list[str] | None, Option(help="An engine to run beside fuselane. May be repeated.")] = None,
    suite: Annotated[str | None, Option(help="The gpu or the cpu workloads. The default follows the device.")] = None,
    workload: Annotated[list[str] | None, Option(help="Only these of the suite, by name or as in 'decode-*'.")] = None,
    batch: Annotated[list[int] | None, Option(min=1, help="Time decode at this batch size. May be repeated.")] = None,
    batch_sizes: Annotated[list[str] | None, _BATCHES] = None,
    prompt_lengths: Annotated[list[str] | None, _LENGTHS] = None,
    generation_length: Annotated[int | None, _STEPS] = None,
    ragged: Annotated[bool, Option("--ragged", help="Sweep with prompts that rise evenly to each length.")] = False,
    prompts_file: Annotated[Path | None, _PROMPTS] = None,
    temperature: options.Temperature = 0.0,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="For the random prompts and the draws.")] = 0,
    repeats: Annotated[int, Option(min=1, help="Timed runs, after one that is checked. The median counts.")] = 2,
    warmup_runs: Annotated[int, _WARM_UPS] = 0,
    num_runs: Annotated[int | None, _RUNS] = None,
    weights: Annotated[str | None, Option(help=_WEIGHTS)] = None,
    dtype: options.Dtype = None,
    device: Annotated[str | None, _DEVICE] = None,
    runtime: options.Runtime = "torch",
    cache_tokens: options.CacheTokens = None,
    onnx_model_path: Annotated[Path | None, _GRAPH] = None,
    peak_bandwidth: PeakBandwidth = None,
    json: Json = None,
    csv: Csv = None,
    plot: Plot = None,
    benchmark_type: bench_script.BenchmarkType = None,
    model_name: bench_script.ModelName = None,
    hf_dir_path: bench_script.Folder = None,
    precision: bench_script.Precision = None,
    device_id: bench_script.DeviceId = None,
    auth: bench_script.Auth = False,
    trust: bench_script.Trust = False,
    cache_dir: bench_script.CacheDir = None,
    use_buffer_share: bench_script.BufferShare = False,
    anomaly_filtering: bench_script.AnomalyFiltering = False,
) -> None:
    """A whole model, beside other engines. It also takes the flags of ONNX Runtime's benchmark_e2e.py."""
    from fuselane.bench import e2e as benchmark
    from fuselane.bench import floor
    from fuselane.bench.e2e import engines, script
    from fuselane.bench.rows import environment
    from fuselane.engine import arguments

    arguments.sampling(temperature, None, None)
    device = bench_script.device(device, device_id)
    weights, dtype = bench_script.precision(precision, weights, dtype, device)
    graph = _graph(onnx_model_path)
    usual = [] if benchmark_type is None else [bench_script.engine(benchmark_type, graph, dtype, device)]
    names = engines.choose([*([*usual, *(engine or [])] or ["fuselane"]), *(peer or [])])
    bench_script.open_hub(auth, trust, cache_dir)
    source, checkpoint = _checkpoint(bench_script.model(model, model_name, hf_dir_path), random)
    where = _place(names, runtime, dtype, device, checkpoint)
    setup = engines.Setup(source, checkpoint, *where, weights, cache_tokens, runtime, temperature, seed)
    # As in the script, PyTorch ignores the flag for sharing: its cache has no other form.
    share_buffers = use_buffer_share and (graph is not None or benchmark_type is None)
    setup = replace(setup, graph=graph, share_buffers=share_buffers)
    engines.check(names, setup)

    is_sweep = any([batch_sizes, prompt_lengths, generation_length, ragged, prompts_file, benchmark_type])
    chosen = _of_suite(suite, workload, batch, is_sweep, setup)
    if is_sweep:
        chosen += _sweep(batch_sizes, prompt_lengths, generation_length or 256, ragged, prompts_file, checkpoint)
    steps = min((each.steps for each in chosen if each.steps), default=1)
    bandwidth = floor.bandwidth(environment(setup.device)["device"], peak_bandwidth)
    method = benchmark.Method(steps, warmup_runs, num_runs or 0, anomaly_filtering, bandwidth)

    files = row_files(json, None) + plot_file(plot, benchmark.CHART)
    if (csv := csv or (None if benchmark_type is None else script.csv_path(benchmark_type))) is not None:
        files.append(File(csv, partial(script.as_csv, steps)))
    rows = benchmark.run(setup, list(dict.fromkeys(chosen)), names, repeats, method)
    show(rows, benchmark.FIGURES, files, prompts_file)


def _checkpoint(model: str | None, random: str | None) -> tuple[str, "Checkpoint"]:
    from fuselane.checkpoint import Checkpoint
    from fuselane.onnx.folder import is_export

    if is_export(model):
        raise ArgumentError(f"model {model!r} is an ONNX export; give its checkpoint, and the export with -o")
    if model is None and random is not None:
        return random, Checkpoint.random(random)
    if model is not None and random is None:
        return model, Checkpoint.open(model)
    raise ArgumentError("give either a model or --random, such as --random llama-3-8b")


def _graph(path: Path | None) -> str | None:
    """The folder if fuselane exported it, and else the model file."""
    from fuselane.onnx.folder import GRAPH, is_export

    if path is None:
        return None
    path = Path(os.path.expanduser(path))
    if not (file := path / GRAPH if path.is_dir() else path).is_file():
        raise NotFoundError(f"--onnx-model-path {str(file)!r} does not exist; give an ONNX model file")
    return str(file.parent if file.name == GRAPH and is_export(file.parent) else file)


def _place(
    names: list[str], runtime: str, dtype: str | None, device: str | None, checkpoint: "Checkpoint"
) -> tuple["torch.dtype", "torch.device"]:
    """One dtype and device for all the engines. ONNX Runtime is the choosiest."""
    if runtime == "onnx" or any("onnx" in name for name in names):
        from fuselane.onnx import require_extra

        require_extra()
        from fuselane.onnx.options import placement

        return placement(dtype, device)
    return place(dtype, device, checkpoint.dtype)


def _of_suite(
    suite: str | None, patterns: list[str] | None, batches: list[int] | None, is_sweep: bool, setup: "Setup"
) -> list["Workload"]:
    from fuselane.bench.e2e import workloads
    from fuselane.bench.rows import select

    patterns = patterns or ([] if (batches or is_sweep) and not suite else ["*"])
    suite = suite or ("cpu" if setup.device.type == "cpu" else "gpu")
    if (known := workloads.SUITES.get(suite)) is None:
        raise ArgumentError(f"suite is {suite!r}; use one of {', '.join(workloads.SUITES)}")
    sizes = _numbers("--batch", list(map(str, batches)), workloads.MOST_REQUESTS) if batches else []
    return [*(known[name] for name in select("workload", patterns, known)), *map(workloads.decode, sizes)]


def _sweep(
    batches: list[str] | None,
    lengths: list[str] | None,
    steps: int,
    ragged: bool,
    prompts_file: Path | None,
    checkpoint: "Checkpoint",
) -> list["Workload"]:
    from fuselane.bench.e2e import script, workloads

    sizes = _numbers("--batch-sizes", batches or ["1 2"], workloads.MOST_REQUESTS)
    counts = _numbers("--prompt-lengths", lengths or ["16 64 256 1024"], workloads.MOST_PROMPT_TOKENS)
    texts = {}
    if prompts_file is not None:
        if checkpoint.tokenizer is None:
            raise ArgumentError(
                "--prompts-file needs a tokenizer, and this model has none; leave it out for random ids"
            )
        texts = script.read_prompts(prompts_file, counts, checkpoint.tokenizer)
    return workloads.sweep(sizes, counts, steps, ragged, texts)


def _numbers(flag: str, texts: list[str], most: int) -> list[int]:
    words = " ".join(texts).replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[1-9]\d{0,9}", word) and int(word) <= most for word in words):
        raise ArgumentError(f'{flag} is {" ".join(texts)!r:.80}; use whole numbers from 1 to {most}, as in "1 4 16"')
    return list(dict.fromkeys(map(int, words)))
