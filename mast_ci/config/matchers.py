"""Match a call's arguments against literal values or matchers such as `{lt: 100}`."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from difflib import get_close_matches
from itertools import product
from operator import ge, gt, le, lt
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, JsonValue, PlainValidator, SerializeAsAny, model_validator

from mast_ci.errors import suggest_name
from mast_ci.parsing.field_types import FreeForm, Pattern
from mast_ci.parsing.patterns import matches_pattern
from mast_ci.parsing.validation import StrictModel, create_key_error
from mast_ci.parsing.yaml_document import resolve_scalars
from mast_ci.visible_text import VisibleText, normalize_visible_text

_COMPARISONS = {"lt": lt, "lte": le, "gt": gt, "gte": ge}
_NUMBER_PATTERN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_AMOUNT_PATTERN = re.compile(r"[-+]?[$€£¥]? ?\d[\d.,' ]*(?:[$€£¥%]|[A-Z]{3})?")
_COMMON_FIELDS = ("match", "matched", "matcher", "container", "containers", "contained", "equal")
"""Common argument names, which are not reported as misspelled matchers."""


class UncheckableError(Exception):
    """The trace lacks the data that a contract key requires. `hint` says how to supply it."""

    def __init__(self, cause: str, hint: str = "") -> None:
        super().__init__(f"{cause}. {hint}" if hint else cause)
        self.hint = hint


def _parse_comparable(value: Any) -> Decimal | datetime | None:
    text = str(value).strip()
    if _NUMBER_PATTERN.fullmatch(text):
        return Decimal(text)
    with suppress(ValueError):
        timestamp = datetime.fromisoformat(text)
        return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    return None


def _validate_bound(value: Any) -> Any:
    if _parse_comparable(value) is None:
        raise ValueError(f"'{value}' cannot be compared. Write a number, or a date as YYYY-MM-DD.")
    return value


def _validate_search_value(value: Any) -> Any:
    if value in ("", []):
        raise ValueError(f"the empty value {value!r} matches everything. Specify a search value.")
    return value


ComparisonBound = Annotated[FreeForm, AfterValidator(_validate_bound)]


class ArgumentMatcher(StrictModel):
    """Conditions on an argument's value, at any depth. All keys must match."""

    matches: Annotated[Pattern, AfterValidator(_validate_search_value)] | None = None
    """A regular expression that matches somewhere in the value, or in an item of a list."""
    contains: Annotated[FreeForm, AfterValidator(_validate_search_value)] = None
    """A substring of the text, or an item of the list. Case-sensitive."""
    one_of: Annotated[list[FreeForm], Field(min_length=1)] | None = None
    """The allowed values."""
    lt: ComparisonBound = None
    """It is less than this number, or before this date."""
    gt: ComparisonBound = None
    """It is greater than this number, or after this date."""
    lte: ComparisonBound = None
    """As `lt`, or equal."""
    gte: ComparisonBound = None
    """As `gt`, or equal."""
    equals: FreeForm = None
    """A literal value, in which no key is interpreted as a matcher."""

    @model_validator(mode="after")
    def _reject_empty_range(self) -> Self:
        for lower, upper in product(("gt", "gte"), ("lt", "lte")):
            low, high = getattr(self, lower), getattr(self, upper)
            comparison = "lte" if (lower, upper) == ("gte", "lte") else "lt"
            if low is not None and high is not None and not _compare_to_bound(low, comparison, high):
                raise create_key_error(
                    upper, f"no value satisfies {lower}: {low} and {upper}: {high}. Correct the range."
                )
        return self


_MATCHER_NAMES = list(ArgumentMatcher.model_fields)


def is_matcher(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.lower() in _MATCHER_NAMES for key in value)


def _validate_matchers(value: Any) -> None:
    if is_matcher(value):
        if empty_key := next((key for key, item in value.items() if item is None and key != "equals"), None):
            raise create_key_error(
                empty_key, f"'{empty_key}' has no value. Specify a value, or remove the matcher."
            )
        ArgumentMatcher.model_validate(value)
        value = [item for key, item in value.items() if key.lower() != "equals"]
    elif (
        isinstance(value, dict)
        and len(unknown_keys := [key for key in value if key.lower() not in _MATCHER_NAMES]) == 1
    ):
        key = unknown_keys[0]
        if key.lower() not in _COMMON_FIELDS and get_close_matches(
            key.lower(), _MATCHER_NAMES[:3], cutoff=0.83
        ):
            raise create_key_error(key, f"'{key}' is not a matcher. {suggest_name(key, _MATCHER_NAMES)}")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _validate_matchers(item)


def _parse_argument(value: Any) -> Any:
    _validate_matchers(value)
    return resolve_scalars(value)


ExpectedArgument = Annotated[
    SerializeAsAny[ArgumentMatcher | JsonValue],
    PlainValidator(_parse_argument, json_schema_input_type=ArgumentMatcher | JsonValue),
]
"""Plain data after validation. `ArgumentMatcher` is referenced only for the JSON Schema and the docs."""


def matches_value(
    actual: Any, expected: Any, *, accept_redacted: bool = False, is_literal: bool = False
) -> bool:
    """Return whether `actual` matches `expected`, or raise UncheckableError.

    With `accept_redacted`, a redacted value matches anything. With `is_literal`, `expected` contains no
    matchers.
    """

    def match_nested(actual_item: Any, expected_item: Any) -> bool:
        return matches_value(
            actual_item, expected_item, accept_redacted=accept_redacted, is_literal=is_literal
        )

    if accept_redacted and isinstance(actual, str) and "[REDACTED:" in actual:
        return True
    if isinstance(expected, dict | list) and (is_literal or not is_matcher(expected)):
        actual = _decode_nested_json(actual)
    if isinstance(expected, dict):
        # An argument's own keys may have the same names as matchers.
        if isinstance(actual, dict) and actual.keys() >= expected.keys():
            return all(match_nested(actual[key], value) for key, value in expected.items())
        if not is_literal and is_matcher(expected):
            return all(
                _apply_matcher(actual, key.lower(), value, accept_redacted) for key, value in expected.items()
            )
        if not is_literal and isinstance(actual, str | int | float):
            _reject_misspelled_matcher(expected)
        return False
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(actual) == len(expected)
            and all(map(match_nested, actual, expected, strict=True))
        )
    return _equals_scalar(actual, expected)


def _equals_scalar(actual: Any, expected: Any) -> bool:
    if isinstance(actual, bool) != isinstance(expected, bool):
        return str(actual).lower() == str(expected).lower()
    if isinstance(actual, str) != isinstance(expected, str) and isinstance(
        _parse_comparable(actual), Decimal
    ):
        # "12.50" equals 12.5, but the zero-padded id "007" does not equal 7.
        is_padded = any(re.match(r"0\d", str(item)) for item in (actual, expected))
        return not is_padded and _parse_comparable(actual) == _parse_comparable(expected)
    return bool(actual == expected) or normalize_visible_text(str(actual)) == normalize_visible_text(
        str(expected)
    )


def _decode_nested_json(value: Any) -> Any:
    """Return the object or list in the JSON string `value`. Models send these, and many tools decode them."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _apply_matcher(actual: Any, name: str, expected: Any, accept_redacted: bool) -> bool:
    def match_nested(actual_item: Any, expected_item: Any) -> bool:
        return matches_value(
            actual_item, expected_item, accept_redacted=accept_redacted, is_literal=name == "equals"
        )

    if name in _COMPARISONS:
        return _compare_to_bound(actual, name, expected)
    if name in ("one_of", "equals"):
        return any(match_nested(actual, item) for item in (expected if name == "one_of" else [expected]))
    if name == "contains" and isinstance(expected, list):
        return all(match_nested(actual, {name: item}) for item in expected)
    if isinstance(actual, list):
        return any(
            match_nested(element, expected if name == "contains" else {name: expected}) for element in actual
        )
    if actual is None or isinstance(actual, dict):
        return False
    if name == "matches":
        return any(
            matches_pattern(str(expected), rendering) for rendering in VisibleText(str(actual)).renderings
        )
    return VisibleText(str(actual)).contains_text(str(expected))


def _compare_to_bound(actual: Any, name: str, bound: Any) -> bool:
    value, limit = _parse_comparable(actual), _parse_comparable(bound)
    if str(actual).lower().lstrip("+-") in ("inf", "infinity"):
        value = Decimal(str(actual))
    if value is None and isinstance(limit, Decimal) and _AMOUNT_PATTERN.fullmatch(str(actual).strip()):
        raise UncheckableError(
            f"`{name}` cannot parse an amount with a unit or with separators", "Use `matches`."
        )
    return type(value) is type(limit) and bool(_COMPARISONS[name](value, limit))  # type: ignore[arg-type]


def _reject_misspelled_matcher(expected: dict[str, Any]) -> None:
    """Raise UncheckableError if a key of `expected` resembles a matcher, so `never_call` cannot pass by a
    typo.
    """
    if any(get_close_matches(key.lower(), _MATCHER_NAMES) for key in expected):
        key = next(key for key in expected if key.lower() not in _MATCHER_NAMES)
        raise UncheckableError(
            f"'{key}' is not a matcher, and the argument is not an object", suggest_name(key, _MATCHER_NAMES)
        )
