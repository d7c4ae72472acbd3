"""Rows as bars: a panel for each kind of case, and a colour for each engine."""

import io
import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fuselane.bench.report import figure
from fuselane.bench.rows import Row, by_case, is_ours
from fuselane.errors import ArgumentError, UnsupportedError

Panel = tuple[str, list[list[Row]]]  # a title, and the rows of each case

_FORMATS = ("png", "svg", "pdf")
_CASES_A_LINE = 12
_PANELS = {  # the field to draw, and its unit
    "Forward": ("tflops", "TFLOP/s"),
    "Ragged": ("tflops", "TFLOP/s"),
    "Backward": ("tflops", "TFLOP/s"),
    "Decode": ("terabytes_per_second", "TB/s"),
    "Host time": ("microseconds", "µs"),
}
_OUR_COLOURS = ("#d6451b", "#f2a03d", "#8c2d04")
_PEER_COLOURS = ("#9aa7b4", "#4878a8", "#2f3e4e", "#6aa58b", "#9a86b8", "#c9c29a")


def renderer(path: Path) -> Callable[[Sequence[Row]], bytes]:
    """For the format that the path names. It is refused now, before the work, if it cannot be drawn."""
    if (suffix := path.suffix[1:].lower()) not in _FORMATS:
        raise ArgumentError(f"plot is {str(path)!r}; use a name that ends in .{', .'.join(_FORMATS)}")
    if find_spec("matplotlib") is None:
        raise UnsupportedError("a plot needs matplotlib; run: pip install 'fuselane[bench]'")
    return partial(_render, suffix)


def _render(suffix: str, rows: Sequence[Row]) -> bytes:
    content = io.BytesIO()
    draw(rows).savefig(content, format=suffix, dpi=130)
    return content.getvalue()


def draw(rows: Sequence[Row]) -> Any:
    """A matplotlib figure."""
    from matplotlib.figure import Figure  # type: ignore[import-not-found]

    ours = dict.fromkeys(row["engine"] for row in rows if is_ours(row))
    peers = dict.fromkeys(row["engine"] for row in rows if not is_ours(row))
    colours = dict(zip(ours, _OUR_COLOURS, strict=False)) | dict(zip(peers, _PEER_COLOURS, strict=False))
    lines = _arrange(rows)
    chart = Figure((max(7, 1 + max(map(_width, lines))), 0.8 + 2.8 * len(lines)), layout="constrained")
    handles: dict[str, Any] = {}
    for line, holder in zip(lines, chart.subfigures(len(lines), 1, squeeze=False)[:, 0], strict=True):
        all_axes = holder.subplots(1, len(line), squeeze=False, width_ratios=[len(cases) for _, cases in line])[0]
        for axes, (title, cases) in zip(all_axes, line, strict=True):
            handles |= _draw_panel(axes, title, cases, colours)
    dtypes = ", ".join(dict.fromkeys(row["dtype"] for row in rows))
    chart.suptitle(f"Attention on {rows[0]['device']}: {dtypes}, torch {rows[0]['torch']}")
    chart.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return chart


def _arrange(rows: Sequence[Row]) -> list[list[Panel]]:
    """Lines of panels, with at most _CASES_A_LINE cases in each."""
    lines: list[list[Panel]] = [[]]
    for title in _PANELS:
        cases = list(by_case(row for row in rows if _panel(row) == title).values())
        for start in range(0, len(cases), _CASES_A_LINE):
            panel = title, cases[start : start + _CASES_A_LINE]
            if _width([*lines[-1], panel]) > _CASES_A_LINE:
                lines.append([])
            lines[-1].append(panel)
    return lines


def _width(line: list[Panel]) -> int:
    return sum(len(cases) for _, cases in line)


def _panel(row: Row) -> str:
    forward, ragged, backward, decode, host = _PANELS
    by_layout = {"dense": forward, "ragged": ragged, "decode": decode}
    return {"backward": backward, "host": host}.get(row["measure"], by_layout[row["layout"]])


def _draw_panel(axes: Any, title: str, cases: list[list[Row]], colours: dict[str, str]) -> dict[str, Any]:
    """Returns what the legend should show, by name."""
    (field, unit), width, handles = _PANELS[title], 0.84 / max(map(len, cases)), {}
    for place, rows in enumerate(cases):
        for i, row in enumerate(rows):
            at = place + (i - (len(rows) - 1) / 2) * width
            bar = handles[row["engine"]] = axes.bar(at, row.get(field, 0), width, color=colours[row["engine"]])
            axes.bar_label(bar, [figure(row.get(field, "failed"))], padding=2, fontsize=6.5, rotation=90)
        if limit := next((100 * row[field] / row["percent_of_floor"] for row in rows if "percent_of_floor" in row), 0):
            handles["floor"] = axes.hlines(limit, place - 0.42, place + 0.42, "gray", "dotted", linewidth=1)
    axes.set_xticks(range(len(cases)), [re.sub("[- ]", "\n", rows[0]["case"]) for rows in cases], fontsize=8)
    axes.set(title=title, ylabel=unit, xlim=(-0.5, len(cases) - 0.5))
    axes.margins(y=0.18)
    axes.spines[["top", "right"]].set_visible(False)
    return handles
