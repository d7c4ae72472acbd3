"""fuselane onnx fuse"""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer


def fuse(
    source: Annotated[Path, typer.Argument(metavar="IN.onnx", help="The graph to read. It is never changed.")],
    output: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="The graph to write. It must not exist.")],
    world_size: Annotated[int, typer.Option(help="The number of ranks that a sharded graph is one of.")] = 1,
    any_padding: Annotated[
        bool, typer.Option("--any-padding", help="Use MultiHeadAttention throughout, which takes left padding too.")
    ] = False,
    device: Annotated[str, typer.Option(help="Where to compare and time the graphs: cpu or cuda.")] = "cpu",
    batch: Annotated[int | None, typer.Option(help="Rows to compare and time on. [default: 4]")] = None,
    length: Annotated[int | None, typer.Option(help="Tokens in the longest row. [default: 24]")] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(help="The difference allowed, as a share of the largest value. [default: 1e-4; in fp16, 2e-2]"),
    ] = None,
) -> None:
    """Fuse the attention in a graph that something else exported, and check the result against it."""
    import fuselane.onnx

    report = fuselane.onnx.fuse(
        source,
        output,
        world_size=world_size,
        any_padding=any_padding,
        device=device,
        batch=batch,
        length=length,
        tolerance=tolerance,
    )
    operators = Counter(layer.operator for layer in report.layers if layer.operator)
    counts = ", ".join(f"{count} {operator}" for operator, count in operators.items())
    print(f"fused {report.fused} of {report.found} attention layers: {counts}")
    for layer in report.layers:
        if layer.reason:
            print(f"  {'fused' if layer.operator else 'skipped'} {layer.name!r}: {layer.reason}")

    print(f"\n{'':24}  batch   new  past  difference  source ms   fused ms")
    for run in report.comparisons:
        times = "".join(f"{seconds * 1e3:11.2f}" for seconds in (run.source_seconds, run.fused_seconds) if seconds)
        print(f"{run.name:24}{run.batch:7}{run.new:6}{run.past:6}{run.difference:12.1e}{times}")
