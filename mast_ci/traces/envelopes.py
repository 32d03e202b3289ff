"""Envelopes: objects that a store, an API or a script wraps around data in a supported format."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_count,
    to_optional_text,
)
from mast_ci.providers.content import extract_text, parse_tool_definitions
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import Event, build_trace
from mast_ci.traces.messages import assign_source
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import (
    contains_text,
    contains_tool_call,
    flag_unknown_record,
    flag_unparsed,
    is_reference_key,
)

_RUN_ID_KEY = re.compile(r"\d")
_METADATA_KEY = re.compile(r"time|date|[a-z]At$|_at$|^(?:ts|type|level|direction)$")
_MAX_KEYS = 20

_MESSAGE_LIST_KEYS = (
    *("messages", "traj", "history", "chat_history", "trajectory", "conversation", "items"),
    *("steps", "intermediate_steps"),
)


def iter_candidate_payloads(data: Any) -> Iterator[tuple[Any, list[str]]]:
    """Yield each part of `data` that may be a trace, with the gaps caused by ignoring the other parts."""
    return _iter_object_payloads(data) if isinstance(data, dict) else _iter_list_payloads(data)


def _iter_list_payloads(data: Any) -> Iterator[tuple[Any, list[str]]]:
    lines = filter_objects(data)
    for key, _ in Counter(key for line in lines for key in line).most_common(_MAX_KEYS):
        yield from _iter_keyed_records(lines, key)


def _iter_object_payloads(data: JsonObject) -> Iterator[tuple[Any, list[str]]]:
    if len(data) > 1 and all(_RUN_ID_KEY.search(key) and isinstance(data[key], dict | list) for key in data):
        yield list(data.values()), []
        return
    for key in list(data)[:_MAX_KEYS]:
        if isinstance(data[key], dict | list) and not is_reference_key(key):
            siblings = {
                name: value for name, value in data.items() if name != key and not is_reference_key(name)
            }
            if not contains_tool_call(siblings):
                gaps = [f"Could not read the text beside '{key:.60}'."] if contains_text(siblings) else []
                yield data[key], gaps
                yield from (
                    (records, gaps + record_gaps) for records, record_gaps in _iter_list_payloads(data[key])
                )


def _iter_keyed_records(lines: list[JsonObject], key: str) -> Iterator[tuple[Any, list[str]]]:
    """Yield the records stored under `key`, if at least half of `lines` have one, as in a log store."""
    records = [decode_json(line.get(key)) for line in lines]
    if is_reference_key(key) or len(object_records := filter_objects(records)) * 2 < len(lines):
        return
    unparsed: list[Event] = []
    for index, (line, record) in enumerate(zip(lines, records, strict=True)):
        unparsed += assign_source(
            flag_unparsed(line, [], (key,)) if isinstance(record, dict) else flag_unknown_record(line), index
        )
    gaps = build_trace(unparsed).gaps
    if "role" in object_records[0]:
        gaps += _get_branch_gaps([line for line in lines if line.get(key)], key)
    yield object_records, gaps


def _get_branch_gaps(lines: list[JsonObject], key: str) -> list[str]:
    """Return a gap if `lines` have unknown fields that might mark messages as abandoned branches."""
    parents = [get_first(line, "parentId", "parent_id") for line in lines]
    is_chain = len(lines) > 1 and parents[1:] == [line.get("id", "") for line in lines[:-1]]
    names = (name for line in lines for name, value in line.items() if name != key and value is not None)
    unknown_key = next((name for name in names if not _METADATA_KEY.search(name)), None)
    if is_chain or unknown_key is None:
        return []
    return [
        f"The messages are stored with an unknown '{unknown_key:.60}', so some may be on abandoned branches."
    ]


def get_messages(data: Any) -> list[Any]:
    """Return `data` if it is a list, else the message list that it wraps, else an empty list."""
    if isinstance(data, dict):
        return next((data[key] for key in _MESSAGE_LIST_KEYS if isinstance(data.get(key), list)), [])
    return data if isinstance(data, list) else []


def starts_with_message(data: Any) -> bool:
    """Return whether the first item in `data` is a chat message, as opposed to a span or session event.

    Those have their own `type`, or neither `role` nor `parts`.
    """
    first_item = get_nested(get_messages(data), 0)
    if not isinstance(first_item, dict):
        return False
    return (
        first_item["type"] == "human"
        if "type" in first_item
        else "role" in first_item or "parts" in first_item
    )


def apply_envelope_metadata(trace: Trace, data: Any) -> Trace:
    """Copy the task, answer, scenario, trial, tools and token count from the envelope `data` to `trace`."""
    if not isinstance(data, dict):
        return trace
    task = get_first(data, "task", "question", "problem_statement", "prompt") or get_nested(
        data, "metadata", "task"
    )
    if isinstance(task, list) and all(isinstance(line, str) for line in task):
        task = "\n".join(task)
    trace.task = task if task and isinstance(task, str) else trace.task
    trace.final = extract_text(get_first(data, "final", "final_output")) or trace.final
    trace.scenario = to_optional_text(get_first(data, "scenario", "task_id"))
    trace.trial = to_count(data.get("trial"))
    trace.tools = parse_tool_definitions(data.get("tools")) or trace.tools
    trace.tokens = get_total_tokens(data.get("usage")) or trace.tokens
    if not any(step.kind == "tool" for step in trace.steps):
        sibling_keys = (
            key for key, value in data.items() if isinstance(value, list) and value is not get_messages(data)
        )
        trace.gaps += [
            f"Could not read the tool calls under '{key:.60}', beside the messages."
            for key in sibling_keys
            if not is_reference_key(key) and contains_tool_call(data[key])
        ]
    return trace
