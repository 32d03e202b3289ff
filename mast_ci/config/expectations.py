"""The `expect` key of a scenario and of a turn. An assertion that cannot fail or cannot hold is rejected."""

from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, WithJsonSchema, model_validator

from mast_ci.config.agent import Command
from mast_ci.parsing.field_types import FreeForm, StringList, check_pattern
from mast_ci.parsing.json_schema import SchemaValidator, check_schema, check_schema_keywords
from mast_ci.parsing.patterns import matches_pattern
from mast_ci.parsing.validation import StrictModel, create_key_error
from mast_ci.visible_text import VisibleText

_UNRELATED_OUTPUTS = ("", "7", "Two\nlines, one <tag>.", "é " * 3000)
"""A pattern that matches all of these is taken to match every output."""


def _validate_patterns(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        check_pattern(pattern, "Escape special characters, or use output_contains.")
        if all(matches_pattern(pattern, output) for output in _UNRELATED_OUTPUTS):
            raise ValueError(f"'{pattern}' matches every output. Make some part of it mandatory.")
    return patterns


def _validate_criteria(texts: list[str]) -> list[str]:
    if not all(text.strip() for text in texts):
        raise ValueError("a criterion is empty. Write what the agent should do, or remove it.")
    return [text.strip() for text in texts]


def _validate_search_texts(texts: list[str]) -> list[str]:
    if not all(text.strip("\n") for text in texts):
        raise ValueError("the string is empty, so every output contains it. Write the text to search for.")
    return texts


def _validate_output_schema(schema: Any) -> Any:
    """Return the JSON Schema in `schema`, which may be wrapped as in OpenAI's `response_format`."""
    for key in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(key), dict):
            schema = schema[key]
    if schema is False:
        raise ValueError("the schema `false` rejects every output. Describe the expected JSON.")
    check_schema_keywords(check_schema(schema))
    return schema


SearchTexts = Annotated[StringList, AfterValidator(_validate_search_texts)]


class OutputExpectations(StrictModel):
    """Assertions on the text of one answer."""

    output_contains: SearchTexts = []
    """Text that the output must contain. Letter case counts, but typographic variants do not."""
    output_excludes: SearchTexts = []
    """Text that no answer may contain."""
    output_equals: Annotated[str | None, WithJsonSchema({"type": ["string", "number", "boolean"]})] = None
    """The whole output, apart from white space at its ends."""
    output_matches: Annotated[SearchTexts, AfterValidator(_validate_patterns)] = []
    """Regular expressions that must each match somewhere in the output."""
    output_schema: Annotated[FreeForm, AfterValidator(_validate_output_schema)] | None = None
    """A JSON Schema that the output, parsed as JSON, must satisfy."""

    @cached_property
    def output_validator(self) -> SchemaValidator | None:
        if (schema := self.output_schema) is None:
            return None
        # By the specification, `properties` and `required` accept any value that is not an object.
        if isinstance(schema, dict) and schema.keys() & {"properties", "required"}:
            schema = {"type": "object"} | schema
        return SchemaValidator(schema, check_formats=True)

    @model_validator(mode="after")
    def _reject_contradictions(self) -> Self:
        for required in [*self.output_contains, self.output_equals or ""]:
            for excluded in self.output_excludes:
                if VisibleText(required).contains_text(excluded):
                    message = (
                        f"'{excluded}' is part of the required '{required}'. No output can satisfy both."
                    )
                    raise create_key_error("output_excludes", message)
        for required in self.output_contains if self.output_equals is not None else ():
            if not VisibleText(self.output_equals or "").contains_text(required.strip("\n")):
                message = f"'{required}' is not part of `output_equals`. No output can satisfy both."
                raise create_key_error("output_contains", message)
        return self


class ExpectSettings(OutputExpectations):
    rubric: Annotated[StringList, AfterValidator(_validate_criteria)] = []
    """Criteria in natural language, which the judge's model checks."""
    check: Command | None = None
    """A command that gets the output on stdin, and exits 0 when the outcome is right."""
