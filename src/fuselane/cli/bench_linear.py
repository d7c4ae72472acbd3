"""fuselane bench linear"""

from typing import Annotated

from typer import Argument, Option

from fuselane.cli import options
from fuselane.cli.bench_options import Csv, Json, PeakBandwidth, PeakTflops, Plot, choose_peers, place
from fuselane.cli.bench_output import plot_file, row_files, show

_PEER = "cublas, hipblas, torch, tinygemm, bitsandbytes, humming or none. May be repeated. Default: all present."


def linear(
    model: Annotated[str, Argument(help="A preset or a config.json, which gives the sizes.")] = "llama-3-8b",
    tokens: Annotated[list[int] | None, Option(min=1, help="Rows of the input. May be repeated.")] = None,
    each: Annotated[bool, Option("--each", help="Time the four products one by one.")] = False,
    peer: Annotated[list[str] | None, Option(help=_PEER)] = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    peak_tflops: PeakTflops = None,
    peak_bandwidth: PeakBandwidth = None,
    json: Json = None,
    csv: Csv = None,
    plot: Plot = None,
) -> None:
    """A decoder layer's four products, in each weight format."""
    from fuselane.bench import floor
    from fuselane.bench import linear as benchmark
    from fuselane.bench.linear import engines
    from fuselane.bench.rows import environment
    from fuselane.checkpoint import Checkpoint

    chosen_dtype, chosen_device = place(dtype, device)
    counts = tokens or ([1, 8] if chosen_device.type == "cpu" else [1, 8, 16, 64, 256, 2048])
    chosen = engines.OURS | choose_peers(peer, engines.peers(chosen_device))
    peak = floor.peak(environment(chosen_device)["device"], chosen_dtype.itemsize == 2, peak_tflops, peak_bandwidth)
    files = row_files(json, csv) + plot_file(plot, benchmark.CHART)
    config = Checkpoint.random(model).config
    rows = benchmark.run(config, list(dict.fromkeys(counts)), chosen, chosen_dtype, chosen_device, each, peak)
    show((row | {"model": model} for row in rows), benchmark.FIGURES, files)
