"""fuselane bench, and its commands for linear layers and whole models."""

from typing import Annotated

import typer
from typer import Argument, Option

from fuselane.cli import bench_attention, options
from fuselane.cli.bench_options import Csv, Json, choose_peers, place
from fuselane.cli.bench_output import row_files, show
from fuselane.errors import ArgumentError

app = typer.Typer(help="Time fuselane beside its peers. Each result is checked first.", no_args_is_help=True)
app.command()(bench_attention.attention)

Peers = Annotated[list[str] | None, Option(help="A peer to run, or none. May be repeated. The default is all present.")]


@app.command()
def linear(
    model: Annotated[str, Argument(help="A preset or a config.json, which gives the sizes.")] = "llama-3-8b",
    tokens: Annotated[list[int] | None, Option(min=1, help="Rows of the input. May be repeated.")] = None,
    each: Annotated[bool, Option("--each", help="Time the four products one by one.")] = False,
    peer: Peers = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    json: Json = None,
    csv: Csv = None,
) -> None:
    """A decoder layer's four products, in INT4 and in float."""
    from fuselane.bench import linear as benchmark
    from fuselane.checkpoint import Checkpoint

    chosen_dtype, chosen_device = place(dtype, device)
    counts = tokens or ([1, 8] if chosen_device.type == "cpu" else [1, 8, 16, 64, 256, 2048])
    engines = benchmark.OURS | choose_peers(peer, benchmark.peers(chosen_device))
    rows = benchmark.run(Checkpoint.random(model).config, counts, engines, chosen_dtype, chosen_device, each)
    show((row | {"model": model} for row in rows), benchmark.FIGURES, row_files(json, csv))


@app.command()
def e2e(
    model: Annotated[str | None, Argument(help="A name on the Hugging Face hub, or a folder.")] = None,
    random: Annotated[str | None, Option(help="In place of a model: random weights for a preset or config.")] = None,
    suite: Annotated[str | None, Option(help="The gpu or the cpu workloads. The default follows the device.")] = None,
    workload: Annotated[list[str] | None, Option(help="Only these of the suite, by name or as in 'decode-*'.")] = None,
    batch: Annotated[list[int] | None, Option(min=1, help="Time decode at this batch size. May be repeated.")] = None,
    peer: Annotated[list[str] | None, Option(help="transformers or onnxruntime-genai. May be repeated.")] = None,
    repeats: Annotated[int, Option(min=1, help="Timed runs, after one that is checked. The median counts.")] = 2,
    weights: options.Weights = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    runtime: options.Runtime = "torch",
    cache_tokens: options.CacheTokens = None,
    json: Json = None,
    csv: Csv = None,
) -> None:
    """A whole model: decode, time to the first token, and a ragged batch."""
    from fuselane.bench import e2e as benchmark
    from fuselane.bench.e2e import engines, workloads
    from fuselane.bench.rows import select
    from fuselane.checkpoint import Checkpoint
    from fuselane.onnx import require_extra
    from fuselane.onnx.folder import is_export

    if is_export(model):
        raise ArgumentError(f"model {model!r} is an ONNX export; give its checkpoint, to check results against")
    if (model is None) == (random is None):
        raise ArgumentError("give either a model or --random, such as --random llama-3-8b")
    patterns = workload or ([] if batch and not suite else ["*"])
    suite = suite or ("cpu" if place(dtype, device)[1].type == "cpu" else "gpu")
    if (known := workloads.SUITES.get(suite)) is None:
        raise ArgumentError(f"suite is {suite!r}; use one of {', '.join(workloads.SUITES)}")
    chosen = [*(known[name] for name in select("workload", patterns, known)), *map(workloads.decode, batch or [])]
    peers = choose_peers(peer or ["none"], engines.PEERS)
    name = random or model or ""
    checkpoint = Checkpoint.open(name) if random is None else Checkpoint.random(name)
    where = place(dtype, device, checkpoint.dtype)
    if runtime == "onnx":
        require_extra()
        from fuselane.onnx.options import placement

        where = placement(dtype, device)
    setup = engines.Setup(name, checkpoint, *where, weights, cache_tokens, runtime)
    show(
        benchmark.run(setup, list(dict.fromkeys(chosen)), list(peers), repeats), benchmark.FIGURES, row_files(json, csv)
    )
