"""Flags that the benchmarks share, and their meaning."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    import torch

Json = Annotated[Path | None, Option("--json", help="Also write the rows to this JSON file.")]
Csv = Annotated[Path | None, Option("--csv", help="Also write the rows to this CSV file.")]
Plot = Annotated[Path | None, Option(help="Also draw the rows in this PNG, SVG or PDF file.")]
PeakTflops = Annotated[float | None, Option(help="The device's TFLOP/s, for the floor.")]
PeakBandwidth = Annotated[float | None, Option(help="The device's TB/s, for the floor.")]


def place(dtype: str | None, device: str | None, stored: Any = None) -> tuple["torch.dtype", "torch.device"]:
    """This also makes the device current, since graphs and events belong to the current one."""
    import torch

    from fuselane.engine import arguments

    chosen = arguments.device(device)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    return arguments.dtype(dtype, stored or torch.bfloat16, chosen), chosen


def choose_peers(patterns: list[str] | None, present: Mapping[str, Any]) -> dict[str, Any]:
    from fuselane.bench.rows import select

    return {name: present[name] for name in select("peer", patterns or ["*"], [*present, "none"]) if name != "none"}
