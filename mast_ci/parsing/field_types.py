"""Field types that accept common spellings of a value and reject ambiguous ones."""

import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    GetJsonSchemaHandler,
    JsonValue,
    PlainSerializer,
    WithJsonSchema,
)

from mast_ci.format_version import FORMAT_VERSION, check_version
from mast_ci.parsing.yaml_document import resolve_scalars
from mast_ci.taxonomy import parse_mode, parse_mode_or_category

_DATE_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")


def parse_proportion(value: object) -> float:
    """Parse `value` as a proportion: `20%`, `20 %` and `0.2` all give 0.2."""
    match = re.fullmatch(r"(\d+[.,]?\d*|\.\d+|\d\.?\d*e-\d{1,2})\s*(%?)", str(value).strip())
    if not match:
        raise ValueError(f"'{value}' is not a percentage or a fraction. Write it like 20% or 0.2.")
    proportion = Decimal(match[1].replace(",", ".")) / (100 if match[2] else 1)
    if proportion > 1:
        remedy = "Use at most 100%." if match[2] else f"Write {match[1]}% if you mean a percentage."
        raise ValueError(f"'{value}' is more than 100%. {remedy}")
    return float(proportion)


def parse_relative_increase(value: object) -> float:
    """Parse `value` as a relative increase: `+25%`, `25 %` and `0.25` all give 0.25."""
    match = re.fullmatch(r"\+?\s*(\d{1,6}(?:\.\d+|,\d\d?)?|\.\d+)\s*(%?)", str(value).strip())
    if not match or (not match[2] and float(match[1].replace(",", ".")) >= 1):
        raise ValueError(f"'{value}' is not a relative increase. Write it in percent, like +25%.")
    return float(Decimal(match[1].replace(",", ".")) / (100 if match[2] else 1))


def parse_dollars(value: object) -> float:
    """Parse `value` as US dollars: `0.02`, `$0.02` and `0,02 USD` all give 0.02."""
    pattern = r"\$?\s*(\d{0,9}\.?\d+(?:e-\d\d?)?|0,\d+|\d{1,9},\d\d?)\s*(?:\$|usd)?"
    match = re.fullmatch(pattern, str(value).strip().lower())
    if not match or not 0 < (dollars := float(match[1].replace(",", "."))) < 1e9:
        raise ValueError(f"'{value}' is not an amount of money. Write dollars above zero, like 0.02.")
    return dollars


def parse_date(value: object) -> date:
    """Parse `value` as a date. Raises ValueError if the order of day and month is ambiguous."""
    text = str(value).strip()
    with suppress(ValueError):
        return datetime.fromisoformat(text).date()
    words = " ".join(re.findall(r"\d+|[a-z]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text.lower())))
    candidates = set()
    for pattern in _DATE_FORMATS:
        with suppress(ValueError):
            candidates.add(datetime.strptime(words, pattern).date())
    if len(candidates) == 1:
        return candidates.pop()
    cause = f"could be {' or '.join(map(str, sorted(candidates)))}" if candidates else "is not a date"
    raise ValueError(f"'{text}' {cause}. Write it as YYYY-MM-DD.")


def parse_seconds(value: object) -> float:
    """Parse `value` as a duration in seconds: `90`, `90s` and `1.5m` all give 90."""
    units = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "seconds": 1, "m": 60, "min": 60, "minutes": 60, "h": 3600}
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units or not float(match[1]):
        raise ValueError(f"'{value}' is not a duration. Write seconds above zero, like 120 or 2m.")
    return float(match[1]) * units[match[2]]


def check_magnitude(number: int) -> int:
    """Return `number` if it can be converted to a float safely. Raises ValueError."""
    if abs(number) > 1e100:
        raise ValueError("the number is too large. Write a smaller one.")
    return number


def check_pattern(pattern: str, remedy: str = "Put a backslash before special characters.") -> str:
    """Return `pattern` if it is a valid regular expression. Raises ValueError with `remedy`."""
    if "\b" in pattern:
        raise ValueError("in double quotes, YAML reads \\b as a backspace. Put the pattern in single quotes.")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {error}. {remedy}") from error
    return pattern


def _to_lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _to_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


class _OneOrMany(BeforeValidator):
    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        many = handler(core)
        return {"anyOf": [many, many["items"]]}


AnyCase = BeforeValidator(_to_lowercase)
"""Makes a choice case-insensitive: `Annotated[Literal["all", "failures"], AnyCase]`."""
OneOrMany = _OneOrMany(_to_list)
"""Accepts a single item in place of a list: `Annotated[list[str], OneOrMany]`."""

_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})

Proportion = Annotated[float, BeforeValidator(parse_proportion), _NUMBER_OR_TEXT]
Seconds = Annotated[float, BeforeValidator(parse_seconds), _NUMBER_OR_TEXT]
RelativeIncrease = Annotated[
    float,
    BeforeValidator(parse_relative_increase),
    PlainSerializer(lambda increase: f"+{100 * increase:.10g}%"),
    _NUMBER_OR_TEXT,
]
Dollars = Annotated[float, BeforeValidator(parse_dollars), _NUMBER_OR_TEXT]
Date = Annotated[date, BeforeValidator(parse_date)]
Version = Annotated[int, BeforeValidator(check_version), WithJsonSchema({"const": FORMAT_VERSION})]
ModeId = Annotated[str, AfterValidator(parse_mode)]
ModeOrCategoryId = Annotated[str, AfterValidator(parse_mode_or_category)]
Pattern = Annotated[str, AfterValidator(lambda text: check_pattern(text)), _NUMBER_OR_TEXT]
FreeForm = Annotated[JsonValue, BeforeValidator(resolve_scalars)]
StringList = Annotated[list[Annotated[str, _NUMBER_OR_TEXT]], OneOrMany]


def check_url(text: str) -> str:
    """Return `text`, stripped, if it is an HTTP or HTTPS URL. Raises ValueError."""
    text = text.strip()
    try:
        parts = urlsplit(text)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", text):
        raise ValueError("this is not an HTTP URL. Write it like http://localhost:8000/v1.")
    return text
