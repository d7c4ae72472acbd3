"""The CSV of ROCm flash-attention's benchmark: a shape in each row, which is timed forward and backward."""

import csv
import io
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fuselane.bench.attention.cases import MOST_SEQUENCES, Case
from fuselane.bench.report import as_csv
from fuselane.bench.rows import Row, is_ours
from fuselane.engine import arguments
from fuselane.errors import ArgumentError

_COLUMNS = ("dtype", "batch size", "seqlen", "nheads", "embedding dim", "causal", "dropout")
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
# A spreadsheet writes truth values in its user's language.
_TRUE = ("true", "yes", "y", "1", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
_FALSE = ("false", "no", "n", "0", "falsch", "faux", "falso", "onwaar")


class Entry(NamedTuple):
    cells: dict[str, Any]  # the row's values, as they are written back
    forward: Case
    backward: Case


def read(path: str | os.PathLike[str]) -> list[Entry]:
    """Empty rows, rows above the headings, and other columns are passed over."""
    name = f"input CSV {os.fspath(path)!r}"
    text = arguments.text_file("input CSV", path)
    try:
        # Whichever separator a spreadsheet chose, the headings are the row that names the most columns.
        tables = [list(csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)) for mark in ",;\t"]
    except csv.Error as error:
        raise ArgumentError(f"{name} cannot be read: {error}") from None
    found = [(table, i, [_heading(cell) for cell in row]) for table in tables for i, row in enumerate(table[:100])]
    table, top, headings = max(found, key=lambda each: len({*_COLUMNS} & {*each[2]}), default=([], 0, []))
    for column in _COLUMNS:
        if (count := headings.count(column)) != 1:
            raise ArgumentError(f"{name} has {count or 'no'} columns named {column!r}; it needs one each of {_COLUMNS}")

    entries = []
    for number, row in enumerate(table[top + 1 :], top + 2):
        if any(cell.strip() for cell in row[len(headings) :]):
            raise ArgumentError(f"{name}, row {number}, has more cells than headings; put quotes around a list")
        if any(cell.strip() for cell in row):
            entries.append(_entry(name, number, dict(zip(headings, row, strict=False))))
    if not entries:
        raise ArgumentError(f"{name} has no rows below its headings; add one for each shape")
    return entries


def render(entries: Sequence[Entry], rows: Sequence[Row]) -> str:
    """The entries that have been reached, with fuselane's times. A pass that has none leaves its cells empty."""
    seconds = {row["case"]: row.get("seconds") for row in rows if is_ours(row)}
    lines = []
    for cells, *cases in entries:
        if any(case.name in seconds for case in cases):
            (forward, backward), work = (
                (seconds.get(case.name) for case in cases),
                [case.flops / 1e12 for case in cases],
            )
            figures = {
                "fwd(ms)": forward and forward * 1e3,
                "bwd(ms)": backward and backward * 1e3,
                "fwd(tflops)": forward and work[0] / forward,
                "bwd(tflops)": backward and work[1] / backward,
                "fwd+bwd(tflops)": forward and backward and sum(work) / (forward + backward),
            }
            lines.append(cells | {name: "" if value is None else f"{value:.4f}" for name, value in figures.items()})
    return as_csv(lines)


def _heading(cell: str) -> str:
    return " ".join(cell.lower().replace("_", " ").split())


def _entry(name: str, number: int, row: dict[str, str]) -> Entry:
    def cell(column: str, parse: Callable[[str], Any]) -> Any:
        text = row.get(column, "").strip()
        try:
            return parse(text.lower())
        except ArgumentError as wanted:
            came = f"{text!r:.60}" if text else "empty"
            raise ArgumentError(f"{name}, row {number}, column {column!r} is {came}; use {wanted}") from None

    dtype, length = cell("dtype", _dtype), cell("seqlen", _whole)
    batch = cell("batch size", lambda text: _batch(text, length))
    heads, dim = cell("nheads", _whole), cell("embedding dim", _whole)
    causal, dropout = cell("causal", _truth), cell("dropout", _share)
    if isinstance(batch, int):
        layout, lengths, size = "dense", (length,) * batch, f"{batch}x{length}"
    else:
        layout, lengths, size = "ragged", tuple(b - a for a, b in pairwise(batch) if b > a), f"ragged{length}"
        batch = ",".join(map(str, batch))
    shape = f"{size}-d{dim}" + "-causal" * causal
    forward = Case(f"row{number}-forward-{shape}", layout, lengths, heads, heads, dim, causal)
    forward = replace(forward, dropout=dropout, dtype=dtype)
    backward = replace(forward, name=f"row{number}-backward-{shape}", measure="backward")
    cells = str(dtype), batch, length, heads, dim, str(causal).upper(), dropout
    return Entry(dict(zip(_COLUMNS, cells, strict=True)), forward, backward)


# Each of these reads a cell in lower case, or raises an error that holds only what would work.


def _dtype(text: str) -> torch.dtype:
    if (dtype := _DTYPES.get(text.removeprefix("torch."))) is None:
        raise ArgumentError(f"one of {', '.join(map(str, _DTYPES.values()))}")
    return dtype


def _whole(text: str) -> int:
    """As in 2048, 2048.0 or 2,048."""
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ArgumentError("plain digits, as that mark may be for thousands or for decimals")
    match = re.fullmatch(r"([1-9]\d{0,8}|[1-9]\d{0,2}(?:[.,'\s]\d{3}){1,2})(?:[.,]0{1,2})?", text)
    if not match:
        raise ArgumentError("a whole number from 1 to 999999999")
    return int(re.sub(r"\D", "", match[1]))


def _batch(text: str, tokens: int) -> int | list[int]:
    """A count, or the offsets of packed sequences."""
    if re.fullmatch(r"0(\s*,\s*\d{1,9})+", text):
        ends = [int(part) for part in text.split(",")]
        if ends != sorted(ends) or ends[-1] != tokens:
            raise ArgumentError(f"offsets that rise from 0 to this row's seqlen, which is {tokens}")
        return ends
    # 128,256 is no count: it is what a spreadsheet makes of 0,128,256.
    if not re.fullmatch(r"[1-9]\d{0,6}([.,]0{1,2})?", text) or _whole(text) > MOST_SEQUENCES:
        raise ArgumentError(f"a count from 1 to {MOST_SEQUENCES} in plain digits, or offsets such as 0,300,512")
    return _whole(text)


def _truth(text: str) -> bool:
    if text not in _TRUE + _FALSE:
        raise ArgumentError("TRUE or FALSE")
    return text in _TRUE


def _share(text: str) -> float:
    """As in 0.1, 0,1 or 10%."""
    match = re.fullmatch(r"((?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?)\s*(%?)", text)
    share = float(match[1].replace(",", ".")) / (100 if match[2] else 1) if match else 1
    if share >= 1:
        raise ArgumentError("a number from 0 to below 1")
    return share
