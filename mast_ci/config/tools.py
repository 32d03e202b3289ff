"""The `tools` key of a suite or scenario: stubs, denials, and tool metadata for the rules."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, WithJsonSchema, model_validator

from mast_ci.config.matchers import ExpectedArgument, UncheckableError, matches_value
from mast_ci.config.tool_names import matches_tool_name
from mast_ci.parsing.field_types import AnyCase, FreeForm
from mast_ci.parsing.validation import StrictModel, create_key_error
from mast_ci.parsing.yaml_document import resolve_scalars

INTERCEPTION_KEYS = ("returns", "responses", "deny")
"""The keys that prevent a tool from running. The other keys are metadata for the rules."""


def _serialize_stub_result(value: Any) -> Any:
    return json.dumps(resolve_scalars(value), ensure_ascii=False) if isinstance(value, dict | list) else value


class StubResponse(StrictModel):
    """The result of a stub for some arguments."""

    arguments: dict[str, ExpectedArgument] = {}
    """Required arguments, with a contract's matchers. Without this key, every call matches."""
    returns: Annotated[str, BeforeValidator(_serialize_stub_result), WithJsonSchema({})]
    """The result. Keys and values, or a list, become JSON."""

    def matches_arguments(self, arguments: Any) -> bool:
        if not self.arguments:
            return True
        with suppress(UncheckableError):
            return (
                isinstance(arguments, dict)
                and arguments.keys() >= self.arguments.keys()
                and matches_value(arguments, self.arguments)
            )
        return False


class ToolSettings(StrictModel):
    returns: Annotated[str | None, BeforeValidator(_serialize_stub_result), WithJsonSchema({})] = None
    """A stub: the tool does not run, and the model gets this. Keys and values, or a list, become JSON."""
    responses: Annotated[list[StubResponse], Field(min_length=1)] | None = None
    """A stub whose result depends on the arguments. The first match wins; with none, the call fails."""
    deny: bool | None = None
    """The tool does not run, and a call of it fails the run. `false` lifts the suite's stub or denial."""
    effect: Annotated[Literal["read", "write"], AnyCase] | None = None
    """Whether the tool changes something. Without it, the rules go by the tool's name."""
    failed_if: dict[str, FreeForm] | str | None = None
    """A call has failed if its result has these keys and values, or holds this text."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for key in sorted(self.model_fields_set):
            if getattr(self, key) is None or (key == "failed_if" and not self.failed_if):
                raise create_key_error(key, f"'{key}' has no value. Give it one, or remove the key.")
        if self.returns is not None and self.responses:
            raise create_key_error(
                "returns", "'returns' conflicts with 'responses'. Make it the last entry of 'responses'."
            )
        if self.deny and self.is_stub:
            key = "responses" if self.responses else "returns"
            raise create_key_error(key, f"a denied tool returns nothing. Keep one of 'deny' and '{key}'.")
        if any(not response.arguments for response in (self.responses or [])[:-1]):
            raise create_key_error(
                "responses", "an entry without 'arguments' matches every call. Move it to the end."
            )
        return self

    @property
    def is_stub(self) -> bool:
        return self.returns is not None or bool(self.responses)

    @property
    def is_intercepted(self) -> bool:
        """Whether the tool is stubbed or denied."""
        return bool(self.deny) or self.is_stub

    def find_stub_result(self, arguments: Any) -> str | None:
        """Return the stub's result for a call with `arguments`, or None if it has none."""
        return next(
            (response.returns for response in self.responses or () if response.matches_arguments(arguments)),
            self.returns,
        )

    def with_defaults(self, defaults: ToolSettings) -> ToolSettings:
        """Return these settings, with each unset key taken from `defaults`."""
        explicit = {key: value for key, value in self if value is not None}
        return defaults.model_copy(
            update=(dict.fromkeys(INTERCEPTION_KEYS) if explicit.keys() & INTERCEPTION_KEYS else {})
            | explicit
        )


def _expand_shorthand(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "deny":
        return {"deny": True}
    if isinstance(value, ToolSettings) or (isinstance(value, dict) and value):
        return value
    raise ValueError("this does not say what to do with the tool. Write `deny`, or {returns: its result}.")


def _check_tool_pattern(name: Any) -> Any:
    if isinstance(name, str) and "," in name:
        raise ValueError(f"'{name}' is not the name of one tool. Give each tool a line, or use '*'.")
    return name


ToolSettingsByPattern = dict[
    Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_check_tool_pattern)
    ],
    Annotated[
        ToolSettings,
        BeforeValidator(_expand_shorthand, json_schema_input_type=ToolSettings | Literal["deny"]),
    ],
]
"""Settings by tool name pattern, in which `*` matches any text."""


type ToolsByScenario = Mapping[str | None, Mapping[str, ToolSettings]]
"""The `tools` of each scenario id. The key None holds those of the suite."""


def resolve_tool_settings(
    tools: Mapping[str, ToolSettings], name: str, offered: Collection[str] = (), server: str | None = None
) -> ToolSettings:
    """Merge the entries of `tools` that match `name`. See `matches_tool_name` for `offered` and `server`."""
    return _merge_entries(
        tools, (pattern for pattern in tools if matches_tool_name(name, pattern, offered, server))
    )


def resolve_pattern_settings(tools: Mapping[str, ToolSettings], pattern: str) -> ToolSettings:
    """Merge the entries of `tools` that cover `pattern`, a key of another `tools`, as it is written."""
    return _merge_entries(
        tools,
        (
            key
            for key in tools
            if matches_tool_name(pattern, key) and fnmatchcase(pattern.lower(), key.lower())
        ),
    )


def _merge_entries(tools: Mapping[str, ToolSettings], patterns: Iterable[str]) -> ToolSettings:
    """Merge the entries of `tools` for `patterns`. A more specific pattern takes precedence."""

    def get_specificity(pattern: str) -> tuple[int, bool, bool, bool, str]:
        literal_length, tool = len(re.sub(r"[*?]", "", pattern)), tools[pattern]
        return literal_length, "*" not in pattern, bool(tool.deny), tool.is_intercepted, pattern

    resolved = ToolSettings()
    for pattern in sorted(patterns, key=get_specificity):
        resolved = tools[pattern].with_defaults(resolved)
    return resolved


def merge_tool_settings(
    scenario_tools: Mapping[str, ToolSettings], suite_tools: Mapping[str, ToolSettings]
) -> dict[str, ToolSettings]:
    """Merge the tool settings of a scenario and its suite. The scenario takes precedence."""
    return {**scenario_tools} | {
        pattern: resolve_pattern_settings(scenario_tools, pattern).with_defaults(tool)
        for pattern, tool in suite_tools.items()
    }


def serialize_tool_settings(tools: Mapping[str, ToolSettings]) -> dict[str, Any]:
    """Return `tools` for `results.json`, without stub results, which may be long or secret."""
    return {
        pattern: tool.model_dump(exclude_none=True, exclude={"responses"})
        | ({"returns": ""} if tool.is_stub else {})
        for pattern, tool in tools.items()
    }


def get_intercepted_patterns(tools: Mapping[str, ToolSettings]) -> list[str]:
    """Return the patterns in `tools` that are stubbed or denied."""
    return [pattern for pattern, tool in tools.items() if tool.is_intercepted]
