"""The JSON Lines and JSON reader for datasets and label files."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mast_ci.errors import MastError
from mast_ci.parsing.csv_reader import TableRow
from mast_ci.parsing.yaml_document import ScalarLiteral

_CODE_FENCE = re.compile(r"^```\w*[ \r]*$", re.MULTILINE)
_JSON_START = re.compile(r"\s*(?:```\w*\s+)?[\[{]")


def starts_like_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def iter_json_rows(text: str, file: Path) -> Iterator[TableRow]:
    """Yield each object in `text`, with its keys as written and its numbers as `ScalarLiteral`.

    `text` has one object per line or a list of objects, and may be in a code fence. Raises MastError.
    """
    text = _CODE_FENCE.sub("", text)
    lines = [(index, line) for index, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    records: Iterator[tuple[int, int | None, Any]]
    if all(line.lstrip().startswith("{") and line.rstrip().endswith("}") for _, line in lines[:1]) and (
        len(lines) != 1 or file.suffix.lower() != ".json"
    ):
        records = ((index, index, _decode_json(line.rstrip(), file, index)) for index, line in lines)
    else:
        records = (
            (index, None, value)
            for index, value in enumerate(_extract_records(_decode_json(text, file, 1)), 1)
        )
    for number, line_number, record in records:
        row = TableRow(record, file, number, line_number)
        if not isinstance(record, dict):
            raise row.create_error("it is not a JSON object", 'Write it like {"column": "value"}.')
        yield row


def _parse_number(text: str) -> ScalarLiteral:
    number = ScalarLiteral(text)
    number.value = json.loads(text)
    return number


def _parse_constant(name: str) -> float | None:
    """Return None for NaN, which is how Python writes a missing value of a data frame."""
    return None if name == "NaN" else float(name)


def _decode_json(text: str, file: Path, line: int) -> Any:
    try:
        return json.loads(
            text, parse_float=_parse_number, parse_int=_parse_number, parse_constant=_parse_constant
        )
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cause = f"cannot be read as JSON: {getattr(error, 'msg', 'it is too long or too deep')}"
        remedy = "Write a list of objects, or one object per line, with no comments or trailing commas."
        raise MastError(cause, remedy, file=file, line=line) from error


def _extract_records(data: Any) -> list[Any]:
    """Return the list of records in `data`, unwrapping an export such as {"cases": [...]}."""
    if isinstance(data, dict):
        lists = [
            value
            for value in data.values()
            if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        return lists[0] if len(lists) == 1 else [data]
    return data if isinstance(data, list) else [data]
