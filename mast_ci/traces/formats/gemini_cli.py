"""Reader for Gemini CLI sessions, saved chats, and `--output-format stream-json` or `json` output."""

import re
from typing import Any

from mast_ci.json_values import (
    JsonObject,
    filter_objects,
    get_first,
    get_nested,
    to_count,
    to_iso_date,
    to_list,
    to_optional_text,
    to_text,
)
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.envelopes import get_messages
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_message, parse_tool_call
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import flag_unknown_record, flag_unparsed

_ROLES = {"user": "user", "gemini": "assistant", "model": "assistant"}
_NOTIFICATION_TYPES = ("info", "warning", "error", "system")
_CONTEXT_PREFIXES = (
    "<session_context>",
    "This is the Gemini CLI. We are setting up the context",
    "<state_snapshot>",
)
# Messages that Gemini CLI injects with the user role.
_INJECTED_PREFIXES = (*_CONTEXT_PREFIXES, "System: ", "User has manually ", "<hook_context>")
_API_ERROR = "[API Error"
_LOCAL_COMMAND = re.compile(r"/[a-z][\w:-]*(?: |$)")
# Gemini CLI reports a failed command as a successful call, so the output text must be checked.
_EXIT_CODE = re.compile(r"(?:^|\\n)Exit Code: -?[1-9]", re.MULTILINE)


def matches(data: Any) -> bool:
    first_record, messages = get_nested(to_list(data), 0), get_messages(data)
    if not isinstance(first_record, dict):
        return False
    if "role" in first_record or "history" in first_record:
        return to_text(get_nested(messages, 0, "parts", 0, "text")).lstrip().startswith(_CONTEXT_PREFIXES)
    return (
        {"sessionId", "projectHash"} <= first_record.keys()
        or (first_record.get("type") == "init" and "session_id" in first_record)
        or ("response" in first_record and get_nested(first_record, "stats", "models") is not None)
        or any(message.get("type") == "gemini" for message in filter_objects(messages[:4]))
    )


def read(data: Any) -> list[Trace]:
    lines = to_list(data)
    if lines[0].get("type") == "init":
        return [_parse_stream(lines)]
    if "stats" in lines[0]:
        return [_parse_summary(line) for line in lines]
    if "role" in lines[0] or "history" in lines[0]:
        return [
            _parse_session({}, [message | {"type": message.get("role")} for message in get_messages(data)])
        ]
    if all("messages" in line for line in lines):
        return [_parse_session(line, line["messages"]) for line in lines]
    return [_parse_session(lines[0], _apply_updates(lines))]


def _apply_updates(lines: list[JsonObject]) -> list[JsonObject]:
    """Return the final messages.

    Each of `lines` upserts a message, replaces all messages, or rewinds to one.
    """
    messages: dict[Any, JsonObject] = {}
    for index, line in enumerate(lines):
        if "$rewindTo" in line:
            while line["$rewindTo"] in messages:
                messages.popitem()
        elif isinstance(replacement := get_first(line.get("$set", line), "messages"), list):
            messages = {
                item.get("id", -position - 1): item
                for position, item in enumerate(filter_objects(replacement))
            }
        elif "$set" not in line:
            messages[line.get("id", index)] = line
    return [message for message in messages.values() if "projectHash" not in message or "type" in message]


def _parse_session(header: JsonObject, messages: list[JsonObject]) -> Trace:
    events: list[Event] = []
    # Newer versions also keep the parts that the model saw, which repeat the calls and their results.
    listed_call_ids = {
        call.get("id") for message in messages for call in filter_objects(message.get("toolCalls"))
    } - {None}
    for index, message in enumerate(messages):
        is_answered = get_nested(messages, index + 1, "type") in ("gemini", "model")
        content_events = [
            content_event
            for content_event in _parse_content(message, is_answered)
            if getattr(content_event, "id", None) not in listed_call_ids
        ]
        calls = [
            event for call in filter_objects(message.get("toolCalls")) for event in _parse_call_record(call)
        ]
        events += assign_source(
            flag_unparsed(
                message, content_events + calls, ("content", "parts", "thoughts", "displayContent")
            ),
            index,
        )
    trace = build_trace(events)
    trace.id, trace.date = to_optional_text(header.get("sessionId")), to_iso_date(header.get("startTime"))
    trace.tokens = sum(to_count(get_nested(message, "tokens", "total")) or 0 for message in messages) or None
    trace.crash = _find_crash(messages)
    if not messages:
        trace.gaps += build_trace(flag_unknown_record(header)).gaps
    return trace


def _find_crash(messages: list[JsonObject]) -> str | None:
    """Return the error that occurred instead of an answer.

    Errors after an answer come from local commands.
    """
    crash, has_answered = None, False
    for message in messages:
        if (kind := message.get("type")) in _ROLES:
            crash, has_answered = None, kind != "user" and not message.get("toolCalls")
        elif kind == "error" and (not has_answered or _API_ERROR in to_text(message.get("content"))):
            crash = crash or to_text(message.get("content"))
    return crash


def _parse_content(message: JsonObject, is_answered: bool) -> list[Event]:
    kind, content = to_text(message.get("type")), get_first(message, "content", "parts")
    if kind not in _ROLES and kind not in _NOTIFICATION_TYPES:
        return flag_unparsed(message, [])
    thoughts = (
        ": ".join(to_text(thought[key]) for key in ("subject", "description") if thought.get(key))
        for thought in filter_objects(message.get("thoughts"))
    )
    events = parse_message({"role": _ROLES.get(kind, "system"), "content": to_list(content or [])})
    for event in events:
        if isinstance(event, MessageEvent) and event.role == "user":
            is_local = _LOCAL_COMMAND.match(event.text) and not is_answered
            event.role = (
                "system" if is_local or event.text.lstrip().startswith(_INJECTED_PREFIXES) else "user"
            )
    return [MessageEvent("reasoning", "\n".join(thoughts)), *events]


def _parse_call_record(record: JsonObject) -> list[Event]:
    call, status, parts = parse_tool_call(record), record.get("status"), record.get("result")
    events = parse_message({"role": "tool", "content": to_list(parts)}) if parts else []
    results = [event for event in events if isinstance(event, ToolResultEvent)]
    if not results and status not in ("success", "error", "cancelled"):
        return [call]
    text = "\n".join(event.text for event in results) or to_text(record.get("resultDisplay"))
    failed = status in ("error", "cancelled") or any(event.failed for event in results)
    result = ToolResultEvent(text, failed=failed or _has_exit_code(call, text), call=call)
    return [call, *flag_unparsed(record, [result], ("args", "description", "displayName"))]


def _has_exit_code(call: ToolCallEvent, text: str) -> bool:
    return call.name == "run_shell_command" and bool(_EXIT_CODE.search(text))


def _parse_stream(lines: list[JsonObject]) -> Trace:
    events: list[Event] = []
    chunks: list[str] = []
    for index, line in enumerate(lines):
        if line.get("delta") and isinstance(line.get("content"), str):
            chunks.append(line["content"])
            if not get_nested(lines, index + 1, "delta"):
                events.append(MessageEvent("assistant", "".join(chunks), source=index + 1 - len(chunks)))
                chunks = []
        else:
            events += assign_source(_parse_stream_line(line), index)
    trace = build_trace(events)
    trace.id, trace.date = (
        to_optional_text(lines[0].get("session_id")),
        to_iso_date(lines[0].get("timestamp")),
    )
    trace.tokens = get_total_tokens(lines[-1].get("stats")) or None
    if lines[-1].get("type") == "result" and lines[-1].get("status") == "error":
        trace.crash = to_text(get_nested(lines[-1], "error", "message")) or "the run ended in an error"
    return trace


def _parse_stream_line(line: JsonObject) -> list[Event]:
    kind, call_id = line.get("type"), to_optional_text(line.get("tool_id"))
    if kind == "tool_use":
        return [ToolCallEvent(to_text(line.get("tool_name")), line.get("parameters"), call_id)]
    if kind == "tool_result":
        text = to_text(get_nested(line, "error", "message") or line.get("output"))
        return flag_unparsed(line, [ToolResultEvent(text, call_id, failed=line.get("status") == "error")])
    if kind == "error":
        return [MessageEvent("system", to_text(line.get("message")))]
    return (
        parse_message(line)
        if "role" in line
        else []
        if kind in ("init", "result")
        else flag_unparsed(line, [])
    )


def _parse_summary(output: JsonObject) -> Trace:
    trace = build_trace([MessageEvent("assistant", to_text(output.get("response")))])
    trace.detail, trace.crash = "input_output", to_optional_text(get_nested(output, "error", "message"))
    if get_nested(output, "stats", "tools", "totalCalls"):
        trace.gaps.append("The file only counts the tool calls. Use --output-format stream-json.")
    return trace
