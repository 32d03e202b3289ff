"""Validation against JSON Schemas from users and traces. A `$ref` is resolved locally and never fetched."""

import json
import re
from collections.abc import Callable
from datetime import time, timedelta
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

from pydantic import AnyUrl, AwareDatetime, TypeAdapter
lazy from jsonschema import Draft202012Validator, FormatChecker, SchemaError
lazy from jsonschema.exceptions import best_match
lazy from jsonschema.protocols import Validator
lazy from jsonschema.validators import validator_for
lazy from referencing import Registry, Resource
lazy from referencing.exceptions import Unresolvable
lazy from referencing.jsonschema import DRAFT202012

from mast_ci.parsing.patterns import call_with_time_limit
from mast_ci.wording import truncate

_MAX_MESSAGE = 200
_TOO_DEEP_MESSAGE = "it nests too deeply to be checked, or the schema refers to itself without end"
_NON_VALIDATING_KEYWORDS = (
    *("$schema", "$id", "id", "$defs", "$comment", "definitions", "dependencies", "additionalItems", "title"),
    *("description", "default", "example", "examples", "then", "else", "minContains", "maxContains"),
    *("exclusiveMinimum", "exclusiveMaximum", "propertyOrdering"),
)


def check_schema[T](schema: T) -> T:
    """Return `schema` if it is valid and has no external reference. Raises ValueError."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise ValueError("this is not a JSON Schema. Write keys and values, such as 'type: object'.")
    try:
        _get_validator_class(schema).check_schema(schema)
    except SchemaError as error:
        cause = f"{error.json_path}: {_truncate_message(error.message)}"
        raise ValueError(f"this is not a valid JSON Schema at {cause}. Correct it.") from error
    except (OverflowError, RecursionError) as error:
        raise ValueError(f"this JSON Schema cannot be compiled: {error}. Simplify its patterns.") from error
    resource = Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references(resource, Registry().resolver_with_root(resource))
    return schema


def check_schema_keywords(schema: Any) -> None:
    """Raise ValueError if the valid `schema` misspells a keyword, or has keys but no constraint.

    Validators ignore unknown keywords, so such a schema would accept what its author meant to reject.
    """
    if not isinstance(schema, dict) or not schema:
        return
    validator_class = _get_validator_class(schema)
    keywords = [*validator_class.VALIDATORS, *_NON_VALIDATING_KEYWORDS]
    resources = [Resource.from_contents(schema, default_specification=DRAFT202012)]
    for resource in resources:
        resources += resource.subresources()
        for key in resource.contents if isinstance(resource.contents, dict) else ():
            if key not in keywords and (similar := get_close_matches(key, keywords, n=1, cutoff=0.8)):
                raise ValueError(f"'{key}' is not a JSON Schema keyword. Did you mean '{similar[0]}'?")
    if not schema.keys() & validator_class.VALIDATORS.keys():
        raise ValueError("this schema accepts any JSON. Put the fields under 'properties' and 'required'.")


@cache
def _create_format_checker() -> FormatChecker:
    """Return jsonschema's format checks, plus those for which it needs optional packages."""
    checker = FormatChecker()
    for name, field_type in {
        "date-time": AwareDatetime,
        "time": time,
        "duration": timedelta,
        "uri": AnyUrl,
    }.items():
        checker.checks(name, ValueError)(partial(_matches_type, TypeAdapter(field_type)))
    return checker


def _matches_type(adapter: TypeAdapter[Any], value: object) -> bool:
    """Return True if `value` is not a string or parses with `adapter`. Raises ValueError otherwise."""
    if isinstance(value, str):
        # pydantic would read a number as a Unix timestamp.
        return not value.isdecimal() and adapter.validate_strings(value, strict=True) is not None
    return True


class SchemaValidator:
    """Validates JSON values against one `schema`."""

    def __init__(self, schema: Any, *, check_formats: bool = False) -> None:
        self._validate: Callable[[Any], object] = partial(_validate_value, schema, check_formats)
        if "'pattern" in repr(schema):
            self._validate = partial(call_with_time_limit, "A pattern in a JSON Schema", self._validate)

    def find_violation(self, value: Any, redact: Callable[[str], str] = str) -> str | None:
        """Describe how `value` violates the schema, or return None if it is valid.

        `redact` is applied before the description is truncated. Raises `PatternTimeoutError`.
        """
        try:
            violation = self._validate(value)
        except RecursionError:
            violation = _TOO_DEEP_MESSAGE
        return _truncate_message(redact(str(violation))) if violation else None


def _validate_value(schema: Any, check_formats: bool, value: Any) -> str | None:
    try:
        # NaN would satisfy any bound, and a literal such as 1e999 is decoded as infinity.
        json.dumps(value, allow_nan=False)
        format_checker = _create_format_checker() if check_formats else None
        validator = _get_validator_class(schema)(schema, registry=Registry(), format_checker=format_checker)
        error = best_match(validator.iter_errors(value))
    except Unresolvable as unresolved:
        return f"the schema's reference '{unresolved.ref}' points outside it, and is never fetched"
    except RecursionError:
        return _TOO_DEEP_MESSAGE
    except (re.error, ArithmeticError, ValueError, AttributeError, TypeError) as error:
        # A valid schema can still refer to a non-schema value, or overflow on a large integer.
        return f"the schema cannot be applied to it: {error}"
    if error is None:
        return None
    json_path = error.json_path.removeprefix("$").removeprefix(".")
    return f"{json_path}: {error.message}" if json_path else str(error.message)


def _get_validator_class(schema: Any) -> type[Validator]:
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        return validator_for(schema, default=Draft202012Validator)
    return Draft202012Validator


def _check_references(resource: Any, resolver: Any) -> None:
    contents = resource.contents if isinstance(resource.contents, dict) else {}
    for key in ("$ref", "$dynamicRef"):
        if isinstance(reference := contents.get(key), str):
            try:
                resolver.lookup(reference)
            except Unresolvable as error:
                cause = f"the reference '{reference}' points outside the schema, and is never fetched"
                raise ValueError(f"{cause}. Put its target under '$defs'.") from error
    for part in resource.subresources():
        _check_references(part, resolver.in_subresource(part))


def _truncate_message(message: str) -> str:
    """Truncate the middle of `message`, which starts with the value and ends with the violation."""
    return truncate(message, _MAX_MESSAGE, keep_end=True)
