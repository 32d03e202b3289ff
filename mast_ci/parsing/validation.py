"""Base models for user-written files, and the conversion of validation errors to MastError."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeAliasType, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from mast_ci.errors import MAX_REPORTED_ERRORS, ErrorCollector, MastError, suggest_name
from mast_ci.parsing.yaml_document import KeyPath, YamlDocument

_TYPO_SIMILARITY = 0.85
_CORRECTION_SIMILARITY = 0.8
"""The value of an unknown key that is this similar to one valid key is validated as that key's value."""


class DeferredModel(BaseModel):
    """A model whose validator is built on first use, since each command needs only a few models."""

    model_config = ConfigDict(defer_build=True)


class StrictModel(DeferredModel):
    """A frozen model that rejects unknown keys, so a misspelt key cannot disable a rule. Keys ignore case."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        names = [field.alias or name for name, field in cls.model_fields.items()]
        normalized: dict[str, Any] = {}
        misspelt_keys: dict[str, str] = {}
        key_errors: list[PydanticCustomError] = []
        for key, value in data.items():
            if len(key_errors) >= MAX_REPORTED_ERRORS:
                break
            name = str(key).lower()
            if name not in names:
                message = f"unknown key '{key}'. {suggest_name(str(key), names)}"
                is_typo = bool(get_close_matches(name, names, cutoff=_TYPO_SIMILARITY))
                key_errors.append(create_key_error(key, message, may_be_misplaced=not is_typo))
                if len(matches := get_close_matches(name, names, cutoff=_CORRECTION_SIMILARITY)) == 1:
                    misspelt_keys[matches[0]] = key
            elif name in normalized:
                key_errors.append(create_key_error(key, f"the key '{name}' appears twice. Keep one of them."))
            else:
                normalized[name] = value
        if key_errors:
            details = [InitErrorDetails(type=error, loc=(), input=data) for error in key_errors]
            misspelt_keys = {name: key for name, key in misspelt_keys.items() if name not in normalized}
            normalized |= {name: data[key] for name, key in misspelt_keys.items()}
            details += cls._find_value_errors(normalized, misspelt_keys)
            raise ValidationError.from_exception_data(cls.__name__, details)
        return normalized

    @classmethod
    def _find_value_errors(
        cls, data: dict[str, Any], misspelt_keys: dict[str, str]
    ) -> list[InitErrorDetails]:
        """Return the errors in the values of `data`, from which the invalid keys were removed.

        A missing key and an error of the whole mapping are skipped, since the removal may cause them.
        `misspelt_keys` has the spelling in the file of each corrected key.
        """
        try:
            cls.model_validate(data)
        except ValidationError as error:
            return [
                InitErrorDetails(
                    type=PydanticCustomError(
                        detail["type"], "{message}", detail.get("ctx", {}) | {"message": detail["msg"]}
                    ),
                    loc=(misspelt_keys.get(str(detail["loc"][0]), detail["loc"][0]), *detail["loc"][1:]),
                    input=detail["input"],
                )
                for detail in error.errors()
                if len(detail["loc"]) > (detail["type"] == "missing")
            ]
        return []


def create_key_error(key: str, message: str, *, may_be_misplaced: bool = False) -> PydanticCustomError:
    """Return a validation error located at `key`, for a model validator to raise."""
    return PydanticCustomError(
        "at_key", "{message}", {"key": key, "message": message, "may_be_misplaced": may_be_misplaced}
    )


def validate_model[T: BaseModel](
    model_class: type[T],
    document: YamlDocument,
    data: Any,
    location: KeyPath = (),
    within: type[BaseModel] | None = None,
) -> T:
    """Validate `data`, found at `location` in `document`, as `model_class`.

    `within` is the enclosing model, which is searched for the section that accepts a misplaced key. Raises
    a MastError that has all the errors.
    """
    with reject_surrogates(document.path):
        try:
            return model_class.model_validate(data)
        except ValidationError as error:
            details = _select_distinct_errors(error.errors(), data)
    errors = ErrorCollector()
    for detail in details:
        key_path = [*location, *detail["loc"]]
        key = [detail["ctx"]["key"]] if detail["type"] == "at_key" else []
        cause, remedy = describe_validation_error(detail, key_path)
        if (
            key
            and detail["ctx"]["may_be_misplaced"]
            and (sections := _find_key_sections(key[0].lower(), within or model_class))
        ):
            remedy = f"It belongs {' or '.join(sections)}."
        errors.add_error(document.create_error([*key_path, *key], cause, remedy))
    errors.raise_errors()
    raise AssertionError("a ValidationError has at least one error")


def _select_distinct_errors(details: Sequence[ErrorDetails], data: Any) -> list[ErrorDetails]:
    """Return one of `details` for each invalid key or value of `data`.

    A value of a union type has an error for each member of the union, at locations that `data` lacks.
    """
    details_by_path: dict[tuple[str | int, ...], list[ErrorDetails]] = {}
    for detail in details:
        path, value = [], data
        for part in detail["loc"]:
            if isinstance(value, list) and isinstance(part, int) and part < len(value):
                value = value[part]
            elif isinstance(value, dict) and isinstance(part, str):
                if part in value or detail["type"] == "missing":
                    value = value.get(part)
                elif keys := [key for key in value if str(key).lower() == part]:
                    value = value[keys[0]]
                else:
                    break
            elif isinstance(part, str):
                break
            path.append(part)
        details_by_path.setdefault(tuple(path), []).append(detail)
    return [
        detail
        for group in details_by_path.values()
        for detail in [item for item in group if item["type"] == "at_key"] or group[:1]
    ]


def _find_key_sections(key: str, model: type[BaseModel]) -> list[str]:
    """Describe the outermost sections of `model` that accept `key`, for a wrongly indented key."""
    sections = [("", model)]
    while sections:
        if names := [name for name, section in sections if key in section.model_fields]:
            return [f"under `{name}`" if name else "at the top level" for name in dict.fromkeys(names)]
        sections = [
            (name, inner)
            for _, section in sections
            for name, field in section.model_fields.items()
            for inner in iter_model_classes(field.annotation)
        ]
    return []


def iter_model_classes(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield each pydantic model class that occurs in the type `annotation`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation.__value__ if isinstance(annotation, TypeAliasType) else annotation):
        yield from iter_model_classes(argument)


@contextmanager
def reject_surrogates(file: Path, line: int | None = None) -> Iterator[None]:
    """Convert the UnicodeEncodeError that pydantic raises for a lone surrogate in `file` to MastError."""
    try:
        yield
    except UnicodeEncodeError as error:
        surrogate = ascii(error.object[error.start])
        raise MastError(
            f"contains the lone surrogate {surrogate}", "Remove it.", file=file, line=line
        ) from error


_EXPECTED_TYPES = {
    "model_type": "keys and values",
    "dict_type": "keys and values",
    "list_type": "a list",
    "string_type": "text",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number",
    "float_type": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}


def describe_validation_error(detail: ErrorDetails, key_path: KeyPath) -> tuple[str, str]:
    """Return the cause and the remedy for the pydantic error `detail` at `key_path`."""
    # A union adds the names of its members to the location; they mean nothing to users.
    parts = [part for part in key_path if isinstance(part, int) or not ("[" in part or part == "str")]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    if detail["type"] == "missing":
        return f"'{path}' is missing", "Add it."
    prefix = f"{path}: " if path else ""
    if detail["type"] in ("at_key", "value_error"):
        cause, _, remedy = detail["msg"].removeprefix("Value error, ").partition(". ")
        return prefix + cause, remedy
    actual = "nothing" if detail["input"] is None else f"{detail['input']!r:.60}"
    if detail["type"] == "string_type" and isinstance(detail["input"], dict):
        return f"{prefix}found {actual}", "Write text here, in quotes if it contains ': '."
    if expected_type := _EXPECTED_TYPES.get(detail["type"]):
        return f"{prefix}found {actual}", f"Write {expected_type} here."
    return f"{prefix}found {actual}", f"{detail['msg'].replace('Input should', 'It should')}."
