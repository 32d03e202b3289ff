"""Writes UTF-8 CSV files for spreadsheets, with cells escaped against formula injection."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from mast_ci.files import write_atomically
from mast_ci.reports.sanitize import strip_unprintable

CsvCell = str | int | float | bool | None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[CsvCell]]) -> None:
    """Write `header` and `rows` to `path`. Pass numbers as numbers, or a negative one is escaped as text."""
    buffer = io.StringIO()
    # Strings are quoted so that a spreadsheet that splits on semicolons does not split inside them.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_escape_cell(cell) for cell in row] for row in (header, *rows))
    # Without the byte-order mark, Excel reads the file in a legacy encoding.
    write_atomically(path, f"\ufeff{buffer.getvalue()}")


def _escape_cell(cell: CsvCell) -> CsvCell:
    if isinstance(cell, bool):
        return str(cell).lower()
    if not isinstance(cell, str):
        return cell
    text = strip_unprintable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
