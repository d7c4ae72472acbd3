"""A benchmark's rows, on their way to the terminal and to files."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from fuselane import torchrun
from fuselane.cli.console import report
from fuselane.errors import ArgumentError
from fuselane.staging import destination, staged

if TYPE_CHECKING:
    from fuselane.bench.chart import Chart

Rows = Sequence[dict[str, Any]]


class File(NamedTuple):
    path: Path
    render: Callable[[Rows], str | bytes]
    slow: bool = False  # too slow to render after each row

    @property
    def draft(self) -> Path:
        """Holds the rows so far. `path` is touched only by a run that ends."""
        return Path(os.path.expanduser(self.path.parent), f"{self.path.stem}.partial{self.path.suffix}")

    def write(self, rows: Rows, path: Path) -> None:
        content = self.render(rows)
        with staged(path, overwrite=True) as file:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())


def row_files(json: Path | None, csv: Path | None) -> list[File]:
    from fuselane.bench.report import as_csv, as_json

    return [File(path, render) for path, render in [(json, as_json), (csv, as_csv)] if path is not None]


def plot_file(path: Path | None, chart: "Chart") -> list[File]:
    from fuselane.bench.chart import renderer

    return [] if path is None else [File(path, renderer(chart, path), slow=True)]


def show(
    results: Iterable[dict[str, Any]], figures: Mapping[str, str], files: Sequence[File], source: Path | None = None
) -> None:
    """Each row is reported and saved to a draft as it comes, so none is lost if the run dies.

    It exits with 1 if one of ours failed, or if all did. No file may replace `source`, which the command has read.
    """
    from fuselane.bench.rows import is_ours

    if torchrun.rank():
        return _follow(results)
    _check_writable([path for file in files for path in (file.path, file.draft)], source)
    rows: list[dict[str, Any]] = []
    try:
        for row in results:
            rows.append(row)
            outcome = row["error"] if "error" in row else _duration(row["seconds"])
            report(row["status"] if "error" in row else "timed", f"{row['case']}, {row['engine']}: {outcome}")
            for file in files:
                if not file.slow:
                    file.write(rows, file.draft)
        for file in files if rows else []:
            file.write(rows, file.path)
            file.draft.unlink(missing_ok=True)
    finally:
        if rows:
            _print(rows, figures)
            for file in files:
                if file.draft.exists():
                    report("unfinished", f"the rows so far are in {file.draft}")
    if any("error" in row and is_ours(row) for row in rows) or all("error" in row for row in rows):
        raise typer.Exit(1)


def _follow(results: Iterable[dict[str, Any]]) -> None:
    """Rank 0 has the rows. Of another rank's failure it learns only that the rank is gone, so that is told at once."""
    for row in results:
        if "error" in row:
            with redirect_stderr(sys.__stderr__):
                report(row["status"], row["error"])
            raise typer.Exit(1)


def _duration(seconds: float) -> str:
    from fuselane.bench.report import figure

    return f"{figure(seconds * 1e6)} us" if seconds < 0.1 else f"{figure(seconds)} s"


def _check_writable(paths: Sequence[Path], source: Path | None) -> None:
    taken = [] if source is None else [source.expanduser().resolve()]
    for path in paths:
        target = destination(path, overwrite=True)
        if target in taken or (target.exists() and any(map(target.samefile, filter(Path.exists, taken)))):
            raise ArgumentError(f"{str(path)!r} is given twice, and one use would overwrite the other; rename one")
        taken.append(target)


def _print(rows: Rows, figures: Mapping[str, str]) -> None:
    from rich.console import Console

    from fuselane.bench.report import as_table, comparisons

    Console(width=None if sys.stdout.isatty() else 200).print(as_table(rows, figures))
    names = "device", "ranks", "threads", "fuselane", "torch", "triton", "cudnn", "rocm"
    print(*comparisons(rows), ", ".join(f"{name} {rows[0][name]}" for name in names if rows[0].get(name)), sep="\n")
