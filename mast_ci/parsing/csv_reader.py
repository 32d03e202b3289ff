"""The CSV reader for datasets and label files, as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from mast_ci.errors import MastError
from mast_ci.files import MIB

MAX_BYTES = 64 * MIB
_TOTALS_LABEL = re.compile(r"(?i)(grand |sub-?)?totals?:?")

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50


@dataclass(frozen=True)
class TableRow:
    """One row of a CSV, JSON Lines or JSON file."""

    cells: dict[str, Any]
    """Values by normalized column name. Only JSON has values other than strings."""
    file: Path
    number: int
    """The row number that a spreadsheet shows or, in JSON, the 1-based index in the list."""
    line: int | None

    @property
    def has_totals_label(self) -> bool:
        """Whether the first non-empty cell is a label such as `Total`."""
        return bool(_TOTALS_LABEL.fullmatch(next(filter(None, self.cells.values()), "")))

    def create_error(self, cause: str, remedy: str) -> MastError:
        """Return an error that names this row's file, line and number."""
        return MastError(f"row {self.number}: {cause}", remedy, file=self.file, line=self.line)


class CsvReader:
    """Finds the header and the delimiter of `text`, and iterates over the data rows.

    The header is the row, among the first 50, with the most `known_columns`, since a title may precede it.
    `normalize_column` maps a heading to its column name.
    """

    def __init__(
        self, text: str, file: Path, known_columns: Collection[str], normalize_column: Callable[[str], str]
    ) -> None:
        csv.field_size_limit(MAX_BYTES)
        self._text, self._file, self._normalize_column = text, file, normalize_column
        self.header = TableRow({}, file, 1, 1)
        self.columns: list[str] = []
        self._delimiter = ","
        best_score = (0, 0)
        for delimiter in _DELIMITERS:
            with suppress(MastError):
                for number, line, cells in islice(
                    self._parse_rows(text[:MIB], delimiter, strict=False), _MAX_TITLE_ROWS
                ):
                    columns = list(map(normalize_column, cells))
                    # Without a known column, errors refer to the first row that has several cells.
                    score = (len({*known_columns} & {*columns}), min(sum(map(bool, columns)), 2))
                    if score > best_score:
                        best_score, self.columns, self._delimiter = score, columns, delimiter
                        self.header = TableRow({}, file, number, line)

    def __iter__(self) -> Iterator[TableRow]:
        """Yield each data row, skipping empty rows and repeated headers. Raises MastError."""
        rows = self._parse_rows(self._text, self._delimiter, strict=True)
        for number, line, cells in islice(rows, self.header.number, None):
            # A row of backticks is the code fence of a table that was copied from Markdown.
            if not "".join(cells).strip("`") or list(map(self._normalize_column, cells)) == self.columns:
                continue
            row = TableRow(dict(zip(self.columns, cells, strict=False)), self._file, number, line)
            if any(cells[len(self.columns) :]):
                remedy = f"Quote each cell that contains {self._delimiter!r}."
                raise row.create_error("it has more cells than the header", remedy)
            yield row

    def _parse_rows(self, text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, int, list[str]]]:
        """Yield the row number, the first line number and the stripped cells of each row of `text`."""
        stream = io.StringIO(text, newline=None)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for number, cells in enumerate(reader, 1):
                yield number, line, [cell.strip() for cell in cells]
                line = reader.line_num + 1
        except csv.Error as error:
            cause = f"cannot be read as CSV: {error}"
            raise MastError(cause, "Check its quotes.", file=self._file, line=line) from error
