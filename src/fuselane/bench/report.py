"""Rows as a table, JSON or CSV."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from fuselane.bench.rows import Row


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
    headings = (Column(heading, justify="right") for heading in [*figures.values(), "relative time"])
    table = Table(Column("case", overflow="fold"), Column("engine", overflow="fold"), *headings, box=box.SIMPLE_HEAD)
    firsts: dict[str, Row] = {}
    for row in rows:
        first = firsts.setdefault(row["case"], row)
        if "error" in row:
            cells = ["failed"]
        else:
            ratio = "" if "error" in first else f"{row['seconds'] / first['seconds']:.2f}"
            cells = [*(_figure(row.get(name)) for name in figures), ratio]
        table.add_row(*map(Text, [row["case"] if row is first else "", row["engine"], *cells]))
    return table


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
