"""Reader for the native `mast` format. Validation is strict, so a misspelt `failed` cannot hide a failure."""

from collections.abc import Mapping
from types import NoneType
from typing import Any, get_args

from mast_ci.errors import suggest_name
from mast_ci.format_version import FORMAT_VERSION, check_version
from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_count, to_iso_date, to_text
from mast_ci.traces.model import Role, Step, Trace, TraceError
from mast_ci.traces.tool_errors import is_error_result
lazy from mast_ci.parsing.field_types import parse_date

_SUMMARY_KEYS = ("agents", "tool_calls", "failed_tool_calls")
"""Derived keys that `show --json` adds. Ignored on input."""
_TRACE_KEYS: dict[str, type] = {
    **dict.fromkeys(("task", "final", "crash", "detail", "format", "id", "scenario", "date"), str),
    **{"steps": list, "gaps": list, "turns": list, "tools": object, "tokens": int, "trial": int},
    **{"agent_tools": dict, "identity_gaps": dict},
    **dict.fromkeys(("version", "metadata", *_SUMMARY_KEYS), object),
}
_COMMON_KEYS: dict[str, type] = {
    **{"kind": str, "content": str, "agent": str, "conversation": str},
    **{"source": int, "result_source": int, "metadata": object},
}
_STEP_KEYS: dict[str, dict[str, type]] = {
    "message": _COMMON_KEYS | {"role": str},
    "tool": _COMMON_KEYS
    | {"name": str, "to": str, "arguments": object, "failed": bool, "unanswered": bool, "injected": str},
    "handoff": _COMMON_KEYS | {"to": str},
}
_REQUIRED_KEYS = {"message": "role", "tool": "name", "handoff": "to"}
_TYPE_DESCRIPTIONS = {int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


def matches(data: Any) -> bool:
    if not isinstance(data, dict):
        return False
    keys = {key.lower(): value for key, value in data.items()}
    if "version" in keys and keys.keys() & {"steps", "final"}:
        return True
    return any("kind" in step for step in filter_objects(keys.get("steps"))[:3])


def read(data: Any) -> list[Trace]:
    check_version(next((value for key, value in data.items() if key.lower() == "version"), FORMAT_VERSION))
    fields = _validate_fields(data, _TRACE_KEYS, "")
    for key in ("version", *_SUMMARY_KEYS):
        fields.pop(key, None)
    fields["steps"] = [
        _parse_step(step, f"step {number}: ") for number, step in enumerate(fields.get("steps", []), 1)
    ]
    if "date" in fields:
        fields["date"] = to_iso_date(fields["date"]) or _parse_loose_date(fields["date"])
    if turns := fields.get("turns"):
        fields["turns"] = [
            {key: to_text(get_nested(turn, key)) for key in ("say", "answer")} for turn in turns
        ]
    fields["gaps"] = [to_text(gap) for gap in fields.get("gaps", []) if gap]
    if "tools" in fields:
        fields["tools"] = _parse_tools(fields["tools"])
    for key, parse_value in (("agent_tools", _parse_tools), ("identity_gaps", to_text)):
        if key in fields:
            fields[key] = {agent: parse_value(value) for agent, value in fields[key].items()}
    fields["detail"] = _parse_choice(
        fields.get("detail", "full"), ("full", "plain_text", "input_output"), "detail"
    )
    if not fields["steps"] and fields["detail"] == "full":
        fields["detail"] = "input_output"
    return [Trace(**fields)]


def _parse_step(data: Any, error_prefix: str) -> Step:
    if not isinstance(data, dict):
        raise TraceError(f"{error_prefix}it is not an object", "Write an object with a 'kind'.")
    kind = data.get("kind") or next((value for key, value in data.items() if key.lower() == "kind"), None)
    kind = _parse_choice(kind, tuple(_STEP_KEYS), f"{error_prefix}kind")
    fields = _validate_fields(data, _STEP_KEYS[kind], error_prefix)
    fields["kind"] = kind
    if kind == "message":
        fields["role"] = _parse_choice(fields.get("role", "assistant"), get_args(Role), f"{error_prefix}role")
    if not fields.get(_REQUIRED_KEYS[kind]):
        raise TraceError(f"{error_prefix}'{_REQUIRED_KEYS[kind]}' is missing", f"Every {kind} step needs it.")
    if kind == "tool" and "failed" not in fields:
        fields["failed"] = is_error_result(fields.get("content", ""))
    return Step(**fields)


def _validate_fields(data: JsonObject, field_types: Mapping[str, type], error_prefix: str) -> JsonObject:
    """Return the non-null fields of `data`, checked against `field_types`.

    Keys are case-insensitive, and any value is accepted for a string field.
    """
    fields = {}
    for raw_key, value in data.items():
        key = raw_key.lower()
        if key not in field_types:
            raise TraceError(
                f"{error_prefix}unknown key '{raw_key:.60}'", suggest_name(raw_key[:60], field_types)
            )
        if key in fields:
            raise TraceError(f"{error_prefix}the key '{key}' appears twice", "Keep one of them.")
        field_type = field_types[key]
        if value is None or key == "metadata":
            continue
        if field_type is str:
            value = to_text(value)
        elif field_type is int and to_count(value) is not None:
            value = to_count(value)
        elif field_type is not object and type(value) is not field_type:
            raise TraceError(
                f"{error_prefix}'{key}' must be {_TYPE_DESCRIPTIONS[field_type]}, got {value!r:.60}",
                "Correct or remove the value.",
            )
        fields[key] = value
    return fields


def _parse_choice(value: Any, choices: tuple[str, ...], field_label: str) -> str:
    normalized = str(value).strip().lower()
    if normalized not in choices:
        cause = f"{field_label} is missing" if value is None else f"{field_label} is {value!r:.60}"
        raise TraceError(cause, suggest_name(normalized[:60], choices))
    return normalized


def _parse_loose_date(text: str) -> str:
    try:
        return parse_date(text).isoformat()
    except ValueError as error:
        raise TraceError(f"date: {error}") from error


def _parse_tools(tools: Any) -> JsonObject:
    if isinstance(tools, list) and all(isinstance(name, str) for name in tools):
        return dict.fromkeys(tools)
    if isinstance(tools, dict) and all(isinstance(schema, dict | NoneType) for schema in tools.values()):
        return tools
    raise TraceError(
        f"'tools' must be a list of names or an object, got {tools!r:.60}",
        "List the tool names, or map each name to its JSON Schema.",
    )
