"""Reads label files, in CSV, JSON Lines or JSON, which give the known outcome and modes of each run."""

import re
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from mast_ci.errors import MastError
from mast_ci.files import read_text
from mast_ci.parsing.csv_reader import MAX_BYTES, CsvReader, TableRow
from mast_ci.parsing.field_types import Date
from mast_ci.parsing.json_rows import iter_json_rows, starts_like_json
from mast_ci.parsing.validation import DeferredModel, describe_validation_error, reject_surrogates
from mast_ci.taxonomy import parse_mode

NO_MODES = "none"
NOT_LABELLED = "?"

_UNKNOWN_VALUES = ("", NOT_LABELLED, "unknown", "null", "n/a", "na", "nan", "#n/a")
_OUTCOME_VALUES = dict.fromkeys(("true", "yes", "y", "1", "1.0", "pass", "passed"), True)
_OUTCOME_VALUES |= dict.fromkeys(("false", "no", "n", "0", "0.0", "fail", "failed"), False)
_FORMAT_HINT = "Write one JSON object per line, or a CSV with a header such as: trace,passed,modes."


def _is_unknown(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _UNKNOWN_VALUES)


def _convert_unknown_to_none(value: object) -> object:
    return None if _is_unknown(value) else value


def _parse_index(value: object) -> object:
    """Return `value` as an integer if it is a whole number in exponent notation, and None if unknown."""
    if isinstance(value, str) and re.fullmatch(r"(?i)\d(\.\d{1,20})?e\+?\d\d?", value):
        return int(number) if (number := Decimal(value)) == int(number) else value
    return _convert_unknown_to_none(value)


def _strip_text(value: object) -> object:
    return value.strip() or None if isinstance(value, str) else value


def _parse_outcome(value: object) -> bool | None:
    if _is_unknown(value):
        return None
    if (word := str(value).strip().lower()) not in _OUTCOME_VALUES:
        raise ValueError(f"'{value}' is not an outcome. Write true or false, or leave it empty.")
    return _OUTCOME_VALUES[word]


def _parse_modes(value: object) -> list[str] | None:
    if isinstance(value, str) and value.strip().lower() in (NO_MODES, "-"):
        return []
    if _is_unknown(value):
        return None
    items = value if isinstance(value, list) else re.split(r"[,;|\n]", str(value).strip("[] "))
    names = (str(item).strip(" \r\"'") for item in items)
    return sorted({mode for name in names if name for mode in _parse_mode_names(name)})


def _parse_mode_names(text: str) -> list[str]:
    """Parse `text` as one mode id or name, or as several space-separated ids."""
    try:
        return [parse_mode(text)]
    except ValueError:
        if all(re.match(r"(?i)(fm-?)?\d|x-", word) for word in text.split()):
            return [parse_mode(word) for word in text.split()]
        raise


_OptionalText = Annotated[str | None, BeforeValidator(_strip_text)]
_ModeList = Annotated[list[str] | None, BeforeValidator(_parse_modes)]
_OptionalIndex = Annotated[Annotated[int, Field(ge=0)] | None, BeforeValidator(_parse_index)]


class Label(DeferredModel):
    """One row of a label file. Unknown columns, such as notes, are ignored."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    trace: Path | None = None
    """Resolved relative to the label file. None for a postmortem without a trace."""
    task_id: _OptionalText = None
    trial: _OptionalIndex = None
    passed: Annotated[bool | None, BeforeValidator(_parse_outcome)] = None
    met: Annotated[bool | None, BeforeValidator(_parse_outcome)] = None
    """Whether the run meets its scenario's rubric, if that differs from `passed`."""
    system: _OptionalText = None
    modes: _ModeList = None
    """Empty if the run has no failure mode, and None if its modes were not labelled."""
    modes_assessed: _ModeList = None
    """The modes that the labeller assessed. None means all modes."""
    step: _OptionalIndex = None
    """The root-cause step, as a 0-based index into the source file's list."""
    shown_step: Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_parse_index)] = None
    """The root-cause step as `show` and the reports number it, from 1. An alternative to `step`."""
    agent: _OptionalText = None
    date: Annotated[Date | None, BeforeValidator(_convert_unknown_to_none)] = None
    line: int = 0
    """The line in the label file or, in a JSON list, the 1-based index. It identifies the label."""


_COLUMNS = {name.replace("_", ""): name for name in Label.model_fields if name != "line"}
_COLUMNS |= {"mode": "modes", "failuremodes": "modes"}


def read_labels(path: Path) -> list[Label]:
    """Return the labels in `path`. Raises MastError if the file is invalid or has no labels."""
    text = read_text(path, MAX_BYTES)
    rows = _iter_json_rows(text, path) if starts_like_json(text) else _iter_csv_rows(text, path)
    labels = list(map(_parse_label, rows))
    if not labels:
        raise MastError("contains no labels", _FORMAT_HINT, file=path)
    return labels


def _resolve_column(heading: str) -> str | None:
    return _COLUMNS.get(re.sub(r"[\W_]+", "", heading.lower()))


def _parse_label(row: TableRow) -> Label:
    try:
        trace = str(row.cells.get("trace") or "").strip().replace("\\", "/")
        resolved = (row.file.parent / trace).resolve() if trace else None
        with reject_surrogates(row.file, row.line):
            return Label.model_validate(row.cells | {"trace": resolved, "line": row.line or row.number})
    except ValidationError as error:
        detail = error.errors()[0]
        raise _create_row_error(row, *describe_validation_error(detail, detail["loc"][:1])) from error
    except (ValueError, OSError) as error:
        cause = f"trace: {row.cells.get('trace')!r} is not a valid path"
        raise _create_row_error(row, cause, "Set it to a trace file.") from error


def _create_row_error(row: TableRow, cause: str, remedy: str) -> MastError:
    """Return an error at the line of `row`, or with its index if it is an item of a JSON list."""
    if row.line is None:
        return row.create_error(cause, remedy)
    return MastError(cause, remedy, file=row.file, line=row.line)


def _iter_json_rows(text: str, path: Path) -> Iterator[TableRow]:
    for row in iter_json_rows(text, path):
        cells = {column: value for key, value in row.cells.items() if (column := _resolve_column(key))}
        if not cells.keys() & {"trace", "modes"}:
            raise _create_row_error(row, "has neither 'trace' nor 'modes'", "Add one of them.")
        yield replace(row, cells=cells)


def _iter_csv_rows(text: str, path: Path) -> Iterator[TableRow]:
    reader = CsvReader(text, path, _COLUMNS.values(), lambda heading: _resolve_column(heading) or heading)
    columns = [column for column in reader.columns if column in _COLUMNS.values()]
    if len(columns) > len(set(columns)):
        raise reader.header.create_error("a column appears twice", "Keep one of them.")
    if len(columns) < 2 or not {"trace", "modes"} & set(columns):
        message = "has no header that names 'trace' or 'modes' and one more column of labels"
        raise MastError(message, _FORMAT_HINT, file=path)
    for row in reader:
        # A leading apostrophe stops a spreadsheet from evaluating the cell, and is not part of its text.
        cells = {
            name: re.sub(r"^'(?=[=+\-@])", "", cell) for name, cell in row.cells.items() if name in columns
        }
        if row.has_totals_label and cells.get("trace", "") in ("", next(filter(None, row.cells.values()))):
            raise row.create_error("it is a row of totals, not a label", "Remove it.")
        if cells.get("modes") == "":
            cells["modes"] = NO_MODES
        yield replace(row, cells=cells)
