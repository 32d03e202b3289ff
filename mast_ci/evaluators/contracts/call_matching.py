"""Match trace steps against the call patterns and agent names of a contract."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from operator import attrgetter
from typing import Any

from mast_ci.config.contract import CallPattern
from mast_ci.config.matchers import UncheckableError, is_matcher, matches_value
from mast_ci.config.tool_names import matches_tool_name
from mast_ci.errors import suggest_name
from mast_ci.json_values import get_nested
from mast_ci.traces.model import Step, Trace

_TYPO_SIMILARITY_CUTOFF = 0.9
"""Allows about one typo in ten letters."""


def find_matching_calls(trace: Trace, patterns: Iterable[CallPattern]) -> Iterator[tuple[int, Step]]:
    """Yield the step number and step of each call in `trace` that matches any of `patterns`."""
    for step_number, step in enumerate(trace.steps, 1):
        if any(matches_call(pattern, step, trace) for pattern in patterns):
            yield step_number, step


def matches_call(pattern: CallPattern, step: Step, trace: Trace) -> bool:
    """Return whether `step` matches `pattern`. Raise UncheckableError if its arguments are unavailable."""
    if not matches_step_name(pattern.tool, step, trace):
        return False
    if pattern.arguments and step.kind == "tool" and not isinstance(step.arguments, dict):
        cause = f"the trace does not contain the arguments of {step.name} by name"
        raise UncheckableError(cause, "Record them, as `capture: proxy` does, or match the tool alone.")
    if not pattern.arguments or _has_arguments(step, pattern):
        return True
    if _has_arguments(step, pattern, accept_redacted=True):
        cause = f"an argument of {step.name} was stored redacted"
        raise UncheckableError(cause, "Use `mast-ci run`, which sees the value, or match other arguments.")
    return False


def _has_arguments(step: Step, pattern: CallPattern, accept_redacted: bool = False) -> bool:
    arguments = step.arguments if isinstance(step.arguments, dict) else {}
    return arguments.keys() >= pattern.arguments.keys() and matches_value(
        arguments, pattern.arguments, accept_redacted=accept_redacted
    )


def matches_step_name(pattern: str, step: Step, trace: Trace) -> bool:
    """Return whether the tool name of `step` matches `pattern`, with or without its server prefix.

    A handoff is named `transfer_to_<agent>`, as in agent frameworks.
    """
    if step.kind == "message":
        return False
    name = (step.name or "") if step.kind == "tool" else f"transfer_to_{normalize_agent_name(step.to)}"
    if step.kind == "handoff" and not pattern.lower().startswith("transfer_to_"):
        return False
    return pattern == "*" or matches_tool_name(name, pattern, trace.tools or ())


def require_known_names(patterns: Sequence[CallPattern], trace: Trace) -> None:
    """Raise UncheckableError if one of `patterns` appears to misspell a tool or an argument."""
    _require_known_tools(patterns, trace)
    for pattern in filter(attrgetter("arguments"), patterns):
        schemas = [
            schema
            for name, schema in (trace.tools or {}).items()
            if matches_step_name(pattern.tool, Step("tool", name=name), trace)
        ]
        values = [step.arguments for step in trace.steps if matches_step_name(pattern.tool, step, trace)]
        _require_known_arguments(pattern.tool, pattern.arguments, schemas, values)


def _require_known_arguments(
    tool: str, expected: dict[str, Any], schemas: list[Any], values: list[Any]
) -> None:
    """Raise UncheckableError for a key of `expected` that is in none of `schemas` and `values`.

    Without a schema that lists all properties, only a key that resembles an actual argument is reported.
    """
    declared = [get_nested(schema, "properties") for schema in schemas]
    is_exhaustive = bool(schemas) and all(
        isinstance(properties, dict) and not schema.get("additionalProperties")
        for schema, properties in zip(schemas, declared, strict=True)
    )
    names = sorted({name for item in [*declared, *values] if isinstance(item, dict) for name in item})
    for key, value in expected.items():
        if key not in names and (
            is_exhaustive or get_close_matches(key, names, cutoff=_TYPO_SIMILARITY_CUTOFF)
        ):
            raise UncheckableError(f"{tool} has no argument '{key}'", suggest_name(key, names))
        if isinstance(value, dict) and not is_matcher(value):
            nested_schemas, nested_values = (
                [get_nested(item, key) for item in items] for items in (declared, values)
            )
            _require_known_arguments(tool, value, nested_schemas, nested_values)


def _require_known_tools(patterns: Iterable[CallPattern], trace: Trace) -> None:
    """Raise UncheckableError if one of `patterns` appears to misspell a tool that `trace` calls.

    A misspelled name would match nothing. A tool may also be withheld deliberately, so only a close match is
    reported.
    """
    if trace.tools is None:
        return
    called_tools = {
        _normalize_tool_name(step.name): step.name
        for step in trace.steps
        if step.kind == "tool" and step.name
    }
    offered = [Step("tool", "", name=name) for name in {*trace.tools, *called_tools.values()}]
    for pattern in patterns:
        if "*" in pattern.tool or any(matches_step_name(pattern.tool, step, trace) for step in offered):
            continue
        normalized_name = _normalize_tool_name(pattern.tool)
        for similar_name in get_close_matches(normalized_name, called_tools, cutoff=_TYPO_SIMILARITY_CUTOFF):
            # `set_orders` is not a typo of `get_orders`, nor `send_v1` of `send_v2`.
            if similar_name[:1] == normalized_name[:1] and re.findall(r"\d", similar_name) == re.findall(
                r"\d", normalized_name
            ):
                cause = f"{pattern.tool} is not offered, and the run calls {called_tools[similar_name]}"
                raise UncheckableError(cause, f"Correct the tool name, or use the pattern '*{pattern.tool}'.")


def _normalize_tool_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.rpartition("__")[2].lower())


def normalize_agent_name(name: str | None) -> str:
    """Normalize `name` so that `Billing Agent` equals `billing_agent`."""
    return re.sub(r"[\s_-]+", "_", (name or "").strip().lower())
