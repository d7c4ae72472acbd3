"""Rows as bars: a panel for each figure or kind of case, and a colour for each engine."""

import io
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from fuselane.bench.report import figure
from fuselane.bench.rows import Row, by_case, is_ours
from fuselane.errors import ArgumentError
from fuselane.extras import require


class Panel(NamedTuple):
    title: str
    field: str
    unit: str
    takes: Callable[[Row], bool] = lambda row: True


class Chart(NamedTuple):
    subject: str  # the title's first words, with fields of the first row in braces
    panels: Sequence[Panel]


_Part = tuple[Panel, list[list[Row]]]  # with the rows of each case

_FORMATS = ("png", "svg", "pdf")
_CASES_A_LINE = 12
_OUR_COLOURS = ("#d6451b", "#f2a03d", "#8c2d04", "#e8897a")
_PEER_COLOURS = ("#9aa7b4", "#4878a8", "#2f3e4e", "#6aa58b", "#9a86b8", "#c9c29a", "#8fc7dd", "#3d6b52")


def renderer(chart: Chart, path: Path) -> Callable[[Sequence[Row]], bytes]:
    """For the format that the path names. It is refused now, before the work, if it cannot be drawn."""
    if (suffix := path.suffix[1:].lower()) not in _FORMATS:
        raise ArgumentError(f"plot is {str(path)!r}; use a name that ends in .{', .'.join(_FORMATS)}")
    require("bench", "a plot", "matplotlib")
    return partial(_render, chart, suffix)


def _render(chart: Chart, suffix: str, rows: Sequence[Row]) -> bytes:
    content = io.BytesIO()
    draw(chart, rows).savefig(content, format=suffix, dpi=130)
    return content.getvalue()


def draw(chart: Chart, rows: Sequence[Row]) -> Any:
    """A matplotlib figure."""
    from matplotlib.figure import Figure  # type: ignore[import-not-found]

    ours = dict.fromkeys(row["engine"] for row in rows if is_ours(row))
    peers = dict.fromkeys(row["engine"] for row in rows if not is_ours(row))
    colours = dict(zip(ours, cycle(_OUR_COLOURS))) | dict(zip(peers, cycle(_PEER_COLOURS)))
    lines = _arrange(chart.panels, rows)
    page = Figure((max(7, 1 + max(map(_width, lines))), 0.8 + 2.8 * len(lines)), layout="constrained")
    handles: dict[str, Any] = {}
    for line, holder in zip(lines, page.subfigures(len(lines), 1, squeeze=False)[:, 0], strict=True):
        all_axes = holder.subplots(1, len(line), squeeze=False, width_ratios=[len(cases) for _, cases in line])[0]
        for axes, (panel, cases) in zip(all_axes, line, strict=True):
            handles |= _draw_panel(axes, panel, cases, colours)
    dtypes = ", ".join(dict.fromkeys(row["dtype"] for row in rows))
    title = f"{chart.subject.format_map(rows[0])} on {rows[0]['device']}: {dtypes}, torch {rows[0]['torch']}"
    page.suptitle(title.replace("$", r"\$"), wrap=True)  # a model's name is no formula
    columns = min(len(handles), int(page.get_figwidth() / 1.7))
    formats = {row["engine"]: row["weights"] for row in rows if row.get("weights", "") not in row["engine"]}
    names = [f"{name}, {formats[name]}" if name in formats else name for name in handles]
    page.legend(handles.values(), names, loc="outside lower center", ncols=columns, frameon=False)
    return page


def _arrange(panels: Sequence[Panel], rows: Sequence[Row]) -> list[list[_Part]]:
    """Lines of panels, with at most _CASES_A_LINE cases in each."""
    lines: list[list[_Part]] = [[]]
    for panel in panels:
        cases = list(by_case(filter(panel.takes, rows)).values())
        for start in range(0, len(cases), _CASES_A_LINE):
            part = panel, cases[start : start + _CASES_A_LINE]
            if _width([*lines[-1], part]) > _CASES_A_LINE:
                lines.append([])
            lines[-1].append(part)
    return lines


def _width(line: list[_Part]) -> int:
    return sum(len(cases) for _, cases in line)


def _draw_panel(axes: Any, panel: Panel, cases: list[list[Row]], colours: dict[str, str]) -> dict[str, Any]:
    """Returns what the legend should show, by name."""
    field, width, handles = panel.field, 0.84 / max(map(len, cases)), {}
    for place, rows in enumerate(cases):
        for i, row in enumerate(rows):
            at = place + (i - (len(rows) - 1) / 2) * width
            bar = handles[row["engine"]] = axes.bar(at, row.get(field) or 0, width, color=colours[row["engine"]])
            axes.bar_label(bar, [figure(row.get(field, row.get("status")))], padding=2, fontsize=6.5, rotation=90)
        if limit := next((100 * row[field] / row["percent_of_floor"] for row in rows if "percent_of_floor" in row), 0):
            handles["floor"] = axes.hlines(limit, place - 0.42, place + 0.42, "gray", "dotted", linewidth=1)
    axes.set_xticks(range(len(cases)), [re.sub("[- ]", "\n", rows[0]["case"]) for rows in cases], fontsize=8)
    axes.set(title=panel.title, ylabel=panel.unit, xlim=(-0.5, len(cases) - 0.5))
    axes.margins(y=0.18)
    axes.spines[["top", "right"]].set_visible(False)
    return handles
