"""fuselane bench"""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from fuselane.cli import options
from fuselane.cli.console import report
from fuselane.errors import ArgumentError

if TYPE_CHECKING:
    import torch

app = typer.Typer(help="Time fuselane beside its peers. Each result is checked first.", no_args_is_help=True)

Json = Annotated[Path | None, Option("--json", help="Also write the rows to this JSON file.")]
Csv = Annotated[Path | None, Option("--csv", help="Also write the rows to this CSV file.")]
Peers = Annotated[list[str] | None, Option(help="A peer to run, or none. May be repeated. The default is all present.")]


@app.command()
def attention(
    cases: Annotated[list[str] | None, Argument(help="Built-in cases, by name or as in 'decode-*'.")] = None,
    lengths: Annotated[list[str] | None, Option(help="Your own case: 2x8192, or 8192,255x32. May be repeated.")] = None,
    layout: Annotated[str | None, Option(help="dense, ragged or decode.")] = None,
    heads: Annotated[int | None, Option(help="Query heads; 32 in your own case.")] = None,
    kv_heads: Annotated[int | None, Option(help="Key and value heads; 8 in your own case.")] = None,
    dim: Annotated[int | None, Option(help="The size of a head; 128 in your own case.")] = None,
    causal: Annotated[bool | None, Option("--causal/--no-causal", help="Your own case is causal.")] = None,
    window: Annotated[int | None, Option(help="The keys that a query sees, its own included.")] = None,
    page_size: Annotated[int | None, Option(help="For decode. The default is 16.")] = None,
    backend: Annotated[list[str] | None, Option(help="hopper, portable or torch. May be repeated.")] = None,
    peer: Peers = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    json: Json = None,
    csv: Csv = None,
) -> None:
    """Attention forward: dense, ragged, and decode over pages. Shape flags change every chosen case."""
    from fuselane.bench import attention as benchmark
    from fuselane.bench.attention import engines
    from fuselane.bench.attention.cases import built_in, parse
    from fuselane.bench.rows import select
    from fuselane.ops import backends

    dtype_and_device = _place(dtype, device)
    known = built_in(dtype_and_device[1])
    chosen = [known[name] for name in select("case", cases or ([] if lengths else ["*"]), known)]
    shape = {"layout": layout, "heads": heads, "kv_heads": kv_heads, "dim": dim, "causal": causal, "window": window}
    changes = {name: value for name, value in (shape | {"page_size": page_size}).items() if value is not None}
    chosen = [case.changed(**changes) for case in [*chosen, *map(parse, lengths or [])]]
    for name in backend or []:
        backends.check_name(name)
    ours = [engines.ours(name) for name in backend] if backend else [engines.ours(None)]
    peers = _choose_peers(peer, engines.peers(dtype_and_device[1]))
    _show(benchmark.run(chosen, [*ours, *peers.values()], *dtype_and_device), benchmark.FIGURES, json, csv)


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

    chosen_dtype, chosen_device = _place(dtype, device)
    counts = tokens or ([1, 8] if chosen_device.type == "cpu" else [1, 8, 16, 64, 256, 2048])
    engines = benchmark.OURS | _choose_peers(peer, benchmark.peers(chosen_device))
    rows = benchmark.run(Checkpoint.random(model).config, counts, engines, chosen_dtype, chosen_device, each)
    _show((row | {"model": model} for row in rows), benchmark.FIGURES, json, csv)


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
    suite = suite or ("cpu" if _place(dtype, device)[1].type == "cpu" else "gpu")
    if (known := workloads.SUITES.get(suite)) is None:
        raise ArgumentError(f"suite is {suite!r}; use one of {', '.join(workloads.SUITES)}")
    chosen = [*(known[name] for name in select("workload", patterns, known)), *map(workloads.decode, batch or [])]
    peers = _choose_peers(peer or ["none"], engines.PEERS)
    name = random or model or ""
    checkpoint = Checkpoint.open(name) if random is None else Checkpoint.random(name)
    place = _place(dtype, device, checkpoint.dtype)
    if runtime == "onnx":
        require_extra()
        from fuselane.onnx.options import placement

        place = placement(dtype, device)
    setup = engines.Setup(name, checkpoint, *place, weights, cache_tokens, runtime)
    _show(benchmark.run(setup, list(dict.fromkeys(chosen)), list(peers), repeats), benchmark.FIGURES, json, csv)


def _place(dtype: str | None, device: str | None, stored: Any = None) -> tuple["torch.dtype", "torch.device"]:
    """This also makes the device current, since graphs and events belong to the current one."""
    import torch

    from fuselane.engine import arguments

    chosen = arguments.device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    return arguments.dtype(dtype, stored or torch.bfloat16, chosen), chosen


def _choose_peers(patterns: list[str] | None, present: Mapping[str, Any]) -> dict[str, Any]:
    from fuselane.bench.rows import select

    return {name: present[name] for name in select("peer", patterns or ["*"], [*present, "none"]) if name != "none"}


def _show(results: Iterable[dict[str, Any]], figures: Mapping[str, str], json: Path | None, csv: Path | None) -> None:
    """Files are rewritten after each row, so an interrupt loses none. Exits with 1 if a row of fuselane's failed."""
    from rich.console import Console

    from fuselane.bench.report import as_csv, as_json, as_table

    files = [(path, render) for path, render in [(json, as_json), (csv, as_csv)] if path is not None]
    for path, _ in files:
        try:
            path.open("a").close()  # fails before the work, and keeps what is there until a row replaces it
        except OSError as error:
            raise ArgumentError(f"cannot write {str(path)!r}: {error.strerror}") from None
    rows: list[dict[str, Any]] = []
    try:
        for row in results:
            rows.append(row)
            for path, render in files:
                path.write_text(render(rows), encoding="utf-8", newline="")
            if "error" in row:
                report("failed", f"{row['case']}, {row['engine']}: {row['error']}")
            elif sys.stderr.isatty():
                report("timed", f"{row['case']}, {row['engine']}")
    finally:
        if rows:
            Console(width=None if sys.stdout.isatty() else 160).print(as_table(rows, figures))
            names = "device", "threads", "fuselane", "torch", "triton", "cudnn"
            print(", ".join(f"{name} {rows[0][name]}" for name in names if rows[0][name]))
    if any("error" in row and row["engine"].startswith("fuselane") for row in rows):
        raise typer.Exit(1)
