"""Rows as a table, JSON or CSV."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from fuselane.bench.rows import Row, by_case, is_ours


def as_json(rows: Sequence[Row]) -> str:
    return json.dumps(rows, indent=1) + "\n"


def as_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def as_table(rows: Sequence[Row], figures: Mapping[str, str]) -> Table:
    """`figures` maps fields to headings. The last column is each row's time over that of its case's first row."""
    figures = {name: text for name, text in figures.items() if any(row.get(name) is not None for row in rows)}
    headings = (Column(heading, justify="right", overflow="fold") for heading in [*figures.values(), "relative time"])
    table = Table(Column("case", overflow="fold"), Column("engine", overflow="fold"), *headings, box=box.SIMPLE_HEAD)
    for first, row in [(members[0], row) for members in by_case(rows).values() for row in members]:
        if "error" in row:
            cells = [row["status"]]
        else:
            ratio = "" if "error" in first else f"{row['seconds'] / first['seconds']:.2f}"
            cells = [*(figure(row.get(name)) for name in figures), ratio]
        table.add_row(*map(Text, [row["case"] if row is first else "", row["engine"], *cells]))
    return table


def comparisons(rows: Sequence[Row]) -> list[str]:
    """A line for each of fuselane's engines: its speed over that of the fastest peer in each case."""
    ratios: dict[str, dict[str, float]] = {}
    for case, members in by_case(rows).items():
        timed = [row for row in members if "error" not in row]
        if peers := [row["seconds"] for row in timed if not is_ours(row)]:
            for row in filter(is_ours, timed):
                ratios.setdefault(row["engine"], {})[case] = min(peers) / row["seconds"]
    return [
        f"{engine} over the best peer, on {len(found)} of {len(by_case(rows))} cases: geometric mean "
        f"{geometric_mean(found.values()):.3f}, least {min(found.values()):.3f} ({min(found, key=found.__getitem__)})"
        for engine, found in ratios.items()
    ]


def figure(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
