"""Reader for the output of `codex exec --json`, which does not include the prompt."""

from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_first, get_nested, to_optional_text, to_text
from mast_ci.providers.content import extract_text
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import (
    Event,
    MessageEvent,
    ToolCallEvent,
    ToolResultEvent,
    UnparsedEvent,
    build_trace,
)
from mast_ci.traces.messages import assign_source
from mast_ci.traces.model import Role, Trace
from mast_ci.traces.unparsed import TOOL_CALL_LABEL, contains_text, flag_unparsed

_START_TYPES = ("thread.started", "session.created", "turn.started", "item.started", "item.completed")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("agent_message", "assistant_message"), "assistant"),
    **dict.fromkeys(("reasoning", "plan", "todo_list"), "reasoning"),
    "error": "system",
}
# The names that the same tools have in a session file, and the keys of their arguments.
_TOOLS = {
    "command_execution": ("shell", ("command",)),
    "file_change": ("apply_patch", ("changes",)),
    "web_search": ("web_search", ("query",)),
    "collab_tool_call": ("", ("prompt", "receiver_thread_ids")),
    "mcp_tool_call": ("", ()),
}


def matches(data: Any) -> bool:
    return isinstance(data, list) and any(
        line.get("type") in _START_TYPES for line in filter_objects(data[:2])
    )


def read(data: Any) -> list[Trace]:
    threads: dict[str | None, list[tuple[int, JsonObject]]] = {}
    thread_id = None
    for index, line in enumerate(data):
        thread_id = to_optional_text(get_first(line, "thread_id", "session_id")) or thread_id
        threads.setdefault(thread_id, []).append((index, line))
    return [_parse_thread(trace_id, lines) for trace_id, lines in threads.items()]


def _parse_thread(thread_id: str | None, lines: list[tuple[int, JsonObject]]) -> Trace:
    # An item has the index of its first line and the state of its last line. Ids restart with each turn.
    items: dict[tuple[int, Any], tuple[int, list[Event]]] = {}
    turn, crash = 0, None
    for index, line in lines:
        kind, item = to_text(line.get("type")), line.get("item")
        turn += kind == "turn.started"
        if kind in ("turn.failed", "error", "turn.completed"):
            crash = to_optional_text(get_nested(line, "error", "message") or line.get("message"))
        elif isinstance(item, dict):
            key = (turn, item.get("id", index))
            items[key] = (
                items.get(key, (index,))[0],
                _parse_item(item, kind not in ("item.started", "item.updated")),
            )
        elif contains_text(line) or kind.startswith("item."):
            items[turn, index] = index, [UnparsedEvent("an event")]
    trace = build_trace(event for index, events in items.values() for event in assign_source(events, index))
    trace.id, trace.crash = thread_id, crash
    turns = [line["type"] for _, line in lines if to_text(line.get("type")).startswith("turn.")]
    if turns[-1:] == ["turn.started"] and not crash:
        trace.gaps.append("The file ends before the turn does.")
    trace.tokens = sum(get_total_tokens(line.get("usage")) for _, line in lines) or None
    return trace


def _parse_item(item: JsonObject, is_completed: bool) -> list[Event]:
    kind = to_text(get_first(item, "type", "item_type"))
    if kind in _ROLES:
        return flag_unparsed(
            item, [MessageEvent(_ROLES[kind], to_text(get_first(item, "text", "message", "items")))]
        )
    if kind not in _TOOLS:
        return [UnparsedEvent(TOOL_CALL_LABEL if "status" in item else "an event")]
    name, keys = _TOOLS[kind]
    arguments = {key: item.get(key) for key in keys} or item.get("arguments")
    call = ToolCallEvent(name or to_text(item.get("tool")), arguments)
    if not is_completed:
        return [call]
    result = get_nested(item, "error", "message") or get_nested(item, "result", "content")
    text = extract_text(result or get_first(item, "aggregated_output", "result", "agents_states"))
    failed = bool(item.get("exit_code") or item.get("error") or item.get("status") in ("failed", "declined"))
    return [
        call,
        *flag_unparsed(
            item, [ToolResultEvent(text, failed=failed, call=call)], (*keys, "arguments", "action")
        ),
    ]
