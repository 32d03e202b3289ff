"""Reads the rows of a dataset from CSV, JSON Lines or JSON."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from mast_ci.errors import MastError, suggest_name
from mast_ci.files import read_text
from mast_ci.parsing.csv_reader import MAX_BYTES, CsvReader, TableRow
from mast_ci.parsing.json_rows import iter_json_rows, starts_like_json

MAX_ROWS = 100_000

_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


def normalize_column_name(name: str) -> str:
    """Return `name` in snake case, so that `Expected answer` and `expected_answer` are one column."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_rows(file: Path, required_columns: Sequence[str]) -> list[TableRow]:
    """Return the rows of `file`: at least one, each with all `required_columns`. Raises MastError."""
    if file.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise MastError("is a workbook", "Save the sheet as CSV UTF-8.", file=file)
    # Pasted cells can contain no-break spaces, which would not match ordinary spaces.
    text = read_text(file, MAX_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    suffix = file.suffix.lower()
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".csv" and starts_like_json(text))
    row_iterator = (
        _iter_json_rows(text, file)
        if is_json
        else _iter_csv_rows(text, file, {*map(normalize_column_name, required_columns)})
    )
    rows = list(islice(row_iterator, MAX_ROWS + 1))
    if not rows:
        raise MastError("contains no rows", "Add a row for each scenario.", file=file)
    if len(rows) > MAX_ROWS:
        raise MastError(
            f"has more than the limit of {MAX_ROWS:,} rows", "Split it into smaller files.", file=file
        )
    for name in required_columns:
        key = normalize_column_name(name)
        for dotted_row in rows if "." in key else ():
            _add_nested_cell(dotted_row, key)
        if row := next((row for row in rows if key not in row.cells), None):
            exists_elsewhere = any(key in other.cells for other in rows)
            raise row.create_error(
                f"the column '{name}' is missing",
                "Add it." if exists_elsewhere else suggest_name(key, row.cells),
            )
    return rows


def _add_nested_cell(row: TableRow, path: str) -> None:
    """Add the cell `path`, such as `vars.text` or `messages.0.content`, if `row` has that nested field."""
    value: Any = row.cells
    for key in path.split("."):
        fields = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        )
        if not (matches := [item for name, item in fields if normalize_column_name(str(name)) == key]):
            return
        value = matches[0]
    row.cells.setdefault(path, value)


def _iter_json_rows(text: str, file: Path) -> Iterator[TableRow]:
    for row in iter_json_rows(text, file):
        cells = {normalize_column_name(key): value for key, value in row.cells.items()}
        if len(cells) < len(row.cells):
            raise row.create_error("two keys differ only in letter case or spacing", "Rename one.")
        yield replace(row, cells=cells)


def _iter_csv_rows(text: str, file: Path, required_columns: set[str]) -> Iterator[TableRow]:
    reader = CsvReader(text, file, required_columns, normalize_column_name)
    for name in sorted(required_columns) if reader.columns else ():
        if name not in reader.columns:
            remedy = suggest_name(name, filter(None, reader.columns))
            raise reader.header.create_error(f"the header has no column '{name}'", remedy)
        if reader.columns.count(name) > 1:
            raise reader.header.create_error(f"the column '{name}' appears twice", "Rename one.")
    for row in reader:
        if row.has_totals_label and not all(map(row.cells.get, required_columns)):
            raise row.create_error("it is a row of totals, not a scenario", "Remove it.")
        yield row
