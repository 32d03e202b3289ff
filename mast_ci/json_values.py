"""Accessors and conversions for JSON values that have no fixed schema."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

JsonObject = dict[str, Any]

DECODER = json.JSONDecoder(parse_constant=str)
"""Decodes Python's non-standard NaN and Infinity as strings, so that the result is valid JSON."""

MAX_DEPTH = 100
"""Maximum nesting depth of tool arguments and schemas, so that later code can safely recurse."""


def get_nested(value: Any, *keys: str | int) -> Any:
    """Return the value at the path `keys` in `value`, or None if the path does not exist."""
    for key in keys:
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return None
    return value


def get_first(mapping: JsonObject, *keys: str) -> Any:
    """Return the first value that is not None among `keys` in `mapping`."""
    for key in keys:
        if (value := mapping.get(key)) is not None:
            return value
    return None


def filter_objects(value: Any) -> list[JsonObject]:
    """Return the dicts in the list `value`, or an empty list if `value` is not a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def decode_json(value: Any) -> Any:
    """Decode `value` while it is a string containing a JSON object, array or string. Return other values
    unchanged.
    """
    while isinstance(value, str) and value.lstrip()[:1] in ("{", "[", '"'):
        try:
            value = DECODER.decode(value)
        except ValueError, RecursionError:
            break
    return value


def map_strings(value: Any, transform: Callable[[str], Any]) -> Any:
    """Return a copy of the JSON `value` with `transform` applied to every string value."""
    if isinstance(value, dict):
        return {key: map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def to_list(value: Any) -> list[Any]:
    """Wrap `value` in a list unless it is one. A JSON Lines file with one line parses as a single value."""
    return value if isinstance(value, list) else [value]


def to_text(value: Any) -> str:
    """Return a string unchanged, None as "", and any other `value` as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def to_optional_text(value: Any) -> str | None:
    """Convert `value` to a non-empty string, or None. Integral floats are formatted as integers."""
    if value is None or isinstance(value, str):
        return value or None
    return to_text(int(value) if isinstance(value, float) and value.is_integer() else value) or None


def to_count(value: Any) -> int | None:
    """Convert `value` to a non-negative integer of at most 18 digits, or None."""
    if value is None:
        return None
    text = str(value).removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 19 else None


def to_iso_date(timestamp: Any) -> str | None:
    """Return the YYYY-MM-DD date of `timestamp`: ISO 8601, or Unix seconds, milliseconds or nanoseconds."""
    # Earlier dates are placeholders, such as the zero value in a recording.
    if isinstance(timestamp, str) and timestamp >= "2001":
        with suppress(ValueError):
            return date.fromisoformat(timestamp[:10]).isoformat()
    for unit in (1, 1e3, 1e9):
        if isinstance(timestamp, int | float) and 1e9 * unit <= timestamp < 1e10 * unit:
            return datetime.fromtimestamp(timestamp / unit, UTC).date().isoformat()
    return None


def list_children(values: list[Any]) -> list[Any]:
    """Return the items of the lists and the values of the dicts among `values`."""
    return [
        child
        for parent in values
        if isinstance(parent, dict | list)
        for child in (parent.values() if isinstance(parent, dict) else parent)
    ]


def exceeds_max_depth(value: Any) -> bool:
    """Return whether `value` is nested more than `MAX_DEPTH` levels deep."""
    level = [value]
    return all((level := list_children(level)) for _ in range(MAX_DEPTH + 1))
