"""fuselane bench attention"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fuselane.cli import options
from fuselane.cli.bench_options import Csv, Json, PeakBandwidth, PeakTflops, Plot, choose_peers, place
from fuselane.cli.bench_output import File, plot_file, row_files, show
from fuselane.cli.console import report
from fuselane.errors import ArgumentError

if TYPE_CHECKING:
    import torch

    from fuselane.bench.attention.cases import Case
    from fuselane.bench.attention.engines import Engine

_PEER = "fa2, cudnn, fa3, sdpa, flex, unfused or none. May be repeated. Flex and unfused run only if asked for."
_INPUT = Option("--input-csv", "--input_csv", help="Time the rows of a CSV for ROCm flash-attention's benchmark.")
_OUTPUT = Option("--output-csv", "--output_csv", help="Write fuselane's times for those rows, in that format.")


def attention(
    cases: Annotated[list[str] | None, Argument(help="Cases of the suite, by name or as in 'decode-*'.")] = None,
    suite: Annotated[str | None, Option(help="built-in (the default), flash or seeded.")] = None,
    lengths: Annotated[list[str] | None, Option(help="Your own case: 2x8192, or 8192,255x32. May be repeated.")] = None,
    layout: Annotated[str | None, Option(help="dense, ragged or decode.")] = None,
    heads: Annotated[int | None, Option(help="Query heads; 32 in your own case.")] = None,
    kv_heads: Annotated[int | None, Option(help="Key and value heads; 8 in your own case.")] = None,
    dim: Annotated[int | None, Option(help="The size of a head; 128 in your own case.")] = None,
    causal: Annotated[bool | None, Option("--causal/--no-causal", help="Your own case is causal.")] = None,
    window: Annotated[int | None, Option(help="The keys that a query sees, its own included.")] = None,
    page_size: Annotated[int | None, Option(help="For decode. The default is 16.")] = None,
    bias: Annotated[bool | None, Option("--bias/--no-bias", help="Add a [1, heads, length, length] bias.")] = None,
    dropout: Annotated[float | None, Option(help="The share of probabilities to drop.")] = None,
    fp8: Annotated[str | None, Option("--fp8", help="What is in FP8: cache, or all.")] = None,
    measure: Annotated[str | None, Option(help="forward, backward, or host: the host's time for a call.")] = None,
    backend: Annotated[list[str] | None, Option(help="hopper, portable or torch. May be repeated.")] = None,
    peer: Annotated[list[str] | None, Option(help=_PEER)] = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    peak_tflops: PeakTflops = None,
    peak_bandwidth: PeakBandwidth = None,
    json: Json = None,
    csv: Csv = None,
    plot: Plot = None,
    input_csv: Annotated[Path | None, _INPUT] = None,
    output_csv: Annotated[Path | None, _OUTPUT] = None,
) -> None:
    """Attention: forward, backward, ragged, and decode over pages. Shape flags change every chosen case."""
    from fuselane.bench import attention as benchmark
    from fuselane.bench import floor
    from fuselane.bench.attention import rocm_csv, suites
    from fuselane.bench.attention.cases import parse
    from fuselane.bench.rows import environment, select

    chosen_dtype, chosen_device = place(dtype, device)
    changes = _given(layout=layout, heads=heads, kv_heads=kv_heads, dim=dim, causal=causal, window=window)
    changes |= _given(page_size=page_size, bias=bias, dropout=dropout, fp8=fp8, measure=measure)
    files = row_files(json, csv) + plot_file(plot, benchmark.CHART)
    if output_csv is not None and (input_csv is None or len(backend or []) > 1):
        raise ArgumentError("--output-csv needs --input-csv, and one backend; use --csv for the rows of any run")

    if input_csv is None:
        known = suites.suite(suite or "built-in", chosen_device)
    elif others := changes | _given(suite=suite, lengths=lengths, dtype=dtype):
        raise ArgumentError(f"--input-csv gives every shape; leave out --{next(iter(others)).replace('_', '-')}")
    else:
        entries = rocm_csv.read(input_csv)
        known = {case.name: case for entry in entries for case in (entry.forward, entry.backward)}
        if output_csv is not None:
            files.append(File(output_csv, partial(rocm_csv.render, entries)))

    chosen = [known[name] for name in select("case", cases or ([] if lengths and not suite else ["*"]), known)]
    chosen = [replace(case, dtype=chosen_dtype) if dtype else case for case in chosen]
    chosen += [parse(text, chosen_dtype) for text in dict.fromkeys(lengths or [])]
    chosen = [case.changed(**changes) for case in chosen]
    sixteen_bit = all(case.dtype.itemsize == 2 for case in chosen)
    peak = floor.peak(environment(chosen_device)["device"], sixteen_bit, peak_tflops, peak_bandwidth)
    rows = benchmark.run(chosen, _engines(backend, peer, chosen, chosen_device), chosen_device, peak)
    show(rows, benchmark.FIGURES, files, input_csv)


def _given(**flags: object) -> dict[str, object]:
    return {name: value for name, value in flags.items() if value is not None}


def _engines(
    backend: list[str] | None, peer: list[str] | None, cases: list["Case"], device: "torch.device"
) -> list["Engine"]:
    from fuselane.bench.attention import engines, peers
    from fuselane.ops import backends

    for name in backend or []:
        backends.check_name(name)
    ours = [engines.ours(name) for name in dict.fromkeys(backend)] if backend else [engines.ours(None)]
    if not peer:
        return [*ours, *peers.usual(device)]
    asked = choose_peers(peer, peers.present(device))
    for name, engine in asked.items():
        if not any(map(engine.takes, cases)):
            lacking = {trait for case in cases for trait in case.traits if trait in engine.lacks}
            report("warning", f"{name} runs none of these cases: it lacks {', '.join(sorted(lacking))}")
    return [*ours, *asked.values()]
