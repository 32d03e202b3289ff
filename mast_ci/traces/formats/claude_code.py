"""Reader for Claude Code and Claude Agent SDK transcripts, and for `--output-format stream-json` output."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from mast_ci.json_values import (
    JsonObject,
    filter_objects,
    get_first,
    get_nested,
    to_count,
    to_iso_date,
    to_optional_text,
    to_text,
)
from mast_ci.providers.content import extract_text
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_message
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import flag_unknown_record

type _IndexedLines = list[tuple[int, JsonObject]]

_LOCAL_OUTPUT = re.compile(r"\s*(?:<(?:local-command-|bash-)\w+>|Caveat: The messages below were generated)")
_COMMAND = re.compile(r"\s*<command-(?:name|message)>")
_COMMAND_PART = re.compile(r"<command-(name|args)>([^<]*+(?:<(?!/?command-)[^<]*+)*+)</command-")
_NOTICE = re.compile(
    r"\s*(?:<(system-reminder|ide_\w+|task-notification|user-prompt-submit-hook)>.*?</\1>"
    r"|\[Request interrupted by user[^\]]{0,40}\])\s*",
    re.DOTALL,
)
_IDLE_TASK_NOTIFICATION = re.compile(
    r"\s*<task-notification>\s*<task-id>([^<]*)</task-id>(?>.*<tool_uses>)0</tool_uses>", re.DOTALL
)
"""Matches the completion notice of a background sub-agent that called no tool."""
_UNNAMED_SUBAGENT = "subagent"
_SYNTHETIC_MODEL = "<synthetic>"
# These line types duplicate messages or describe hooks and files.
_IGNORED_TYPES = (
    *("progress", "attachment", "system", "stream_event", "tool_progress", "file-history-snapshot"),
    *("control_request", "control_response"),
)


def matches(data: Any) -> bool:
    return any(map(_is_message, filter_objects(data)))


def read(data: Any) -> list[Trace]:
    sessions: dict[str | None, _IndexedLines] = {}
    session_id, session_ids = None, _get_session_ids(data)
    for index, line in enumerate(data):
        if not isinstance(line, dict):
            continue
        # A resumed session may change its id; a new one starts with a message that has no parent.
        if not sessions or (_is_message(line) and not line.get("parentUuid") and not line.get("isSidechain")):
            session_id = session_ids[index]
        sessions.setdefault(session_id, []).append((index, _unwrap_line(line)))
    traces = [
        _parse_conversation(lines)
        for session_lines in sessions.values()
        for lines in _split_conversations(session_lines)
    ]
    nonempty_traces = [trace for trace in traces if _has_turns(trace)] or traces[:1]
    nonempty_traces[0].gaps = [
        gap
        for candidate in traces
        if candidate is nonempty_traces[0] or not _has_turns(candidate)
        for gap in candidate.gaps
    ]
    id_counts: Counter[str] = Counter()
    for trace in nonempty_traces:
        if trace_id := trace.id:
            id_counts[trace_id] += 1
            trace.id = trace_id if id_counts[trace_id] == 1 else f"{trace_id}-{id_counts[trace_id]}"
    return nonempty_traces


def _get_session_ids(lines: list[Any]) -> list[str | None]:
    """Return the session id of each of `lines`. A prompt sent before an id exists belongs to the next
    session.
    """
    session_ids: list[str | None] = [None]
    for line in reversed(lines):
        session_id = to_optional_text(get_nested(line, "sessionId") or get_nested(line, "session_id"))
        session_ids.append(session_ids[-1] if session_id in (None, "default") else session_id)
    return session_ids[:0:-1]


def _has_turns(trace: Trace) -> bool:
    return bool(trace.crash) or any(step.role != "system" for step in trace.steps)


def _is_message(line: JsonObject) -> bool:
    return line.get("type") in ("user", "assistant") and isinstance(line.get("message"), dict)


def _unwrap_line(line: JsonObject) -> JsonObject:
    """Convert sub-agent progress lines, and attachments with a prompt queued mid-turn, to message lines."""
    if line.get("type") == "progress" and get_nested(line, "data", "type") == "agent_progress":
        return {
            **(line["data"].get("message") or {}),
            "isSidechain": True,
            "agentId": line["data"].get("agentId"),
        }
    if line.get("type") == "attachment" and get_nested(line, "attachment", "type") == "queued_command":
        return line | {"type": "user", "message": {"content": line["attachment"].get("prompt")}}
    return line


def _get_user_text(line: JsonObject) -> str:
    """Return the text of `line` if it is a user prompt in the main conversation, else ""."""
    if (
        line.get("type") != "user"
        or line.get("isMeta")
        or line.get("isCompactSummary")
        or _get_subagent_id(line)
    ):
        return ""
    content = get_nested(line, "message", "content")
    if get_nested(content, 0, "type") == "tool_result":
        return ""
    return (
        content
        if isinstance(content, str)
        else "\n".join(to_text(block.get("text")) for block in filter_objects(content)).strip()
    )


def _parse_slash_command(text: str) -> str:
    """Convert the slash command markup in `text` to a command line such as `/review 12`."""
    if not _COMMAND.match(text):
        return ""
    parts = dict(_COMMAND_PART.findall(text))
    return f"{parts.get('name', '')} {parts.get('args', '')}".strip()


def _split_conversations(lines: _IndexedLines) -> list[_IndexedLines]:
    """Split `lines` at each `/clear`, dropping abandoned branches and commands that ran locally."""
    conversations: list[_IndexedLines] = [[]]
    # A command is a prompt only if the model answers it.
    command: tuple[int, tuple[int, JsonObject]] | None = None
    for index, line in _drop_abandoned_branches(lines):
        text, current = _get_user_text(line), conversations[-1]
        if text or line.get("subtype") == "local_command":
            command = None
        if _parse_slash_command(text) == "/clear":
            conversations.append([])
        elif _COMMAND.match(text):
            command = len(current), (index, line | {"message": {"content": _parse_slash_command(text)}})
        elif not _LOCAL_OUTPUT.match(text):
            if (
                command
                and line.get("type") == "assistant"
                and get_nested(line, "message", "model") != _SYNTHETIC_MODEL
            ):
                current.insert(*command)
                command = None
            current.append((index, line))
    return [conversation for conversation in conversations if conversation] or [[]]


def _drop_abandoned_branches(lines: _IndexedLines) -> _IndexedLines:
    """Return `lines` without rewound branches. A rewind keeps the old prompt and adds one with the same
    parent.
    """
    nearest_turns: dict[str | None, str | None] = {}
    prompts: dict[str | None, str] = {}
    abandoned: set[str] = set()
    parent_ids = [line.get("parentUuid") for _, line in lines if "uuid" in line]
    if len(parents := set(parent_ids)) == len(parent_ids):
        return lines
    for _, line in lines:
        line_id, parent = line.get("uuid"), get_first(line, "parentUuid", "logicalParentUuid")
        if line_id is None or line_id in nearest_turns:
            continue
        anchor, text = nearest_turns.get(parent, parent), _get_user_text(line)
        is_turn = (_is_message(line) and not line.get("isMeta")) or line.get("subtype") == "compact_boundary"
        nearest_turns[line_id] = line_id if is_turn else anchor
        if (
            text
            and not (_LOCAL_OUTPUT.match(text) or _NOTICE.fullmatch(text))
            and (parent or line_id in parents)
        ):
            if anchor in prompts:
                abandoned.add(prompts[anchor])
            prompts[anchor] = line_id
    if not abandoned:
        return lines
    for _, line in lines:
        if line.get("uuid") and get_first(line, "parentUuid", "logicalParentUuid") in abandoned:
            abandoned.add(line["uuid"])
    return [(index, line) for index, line in lines if line.get("uuid") not in abandoned]


def _parse_conversation(lines: _IndexedLines) -> Trace:
    messages = [line for _, line in lines if _is_message(line)]
    # A file with only sub-agent messages is parsed as a main conversation.
    has_main = not all(map(_get_subagent_id, messages))
    events: list[Event] = []
    unknown_lines: _IndexedLines = []
    seen_ids = set()
    # Each block of a response is a separate line that repeats the response's usage.
    tokens_by_reply = {}
    crash = None
    for index, line in lines:
        if line.get("type") == "result":
            crash = to_text(line.get("result") or line.get("subtype")) if line.get("is_error") else None
        elif line.get("subtype") == "api_error" and not _get_subagent_id(line):
            crash = "the last model call failed"
        elif not _is_message(line):
            if line.get("type") not in _IGNORED_TYPES:
                unknown_lines.append((index, line))
        elif (line_id := line.get("uuid", index)) not in seen_ids:
            seen_ids.add(line_id)
            message, subagent = line["message"], _get_subagent_id(line)
            tokens_by_reply[message.get("id", index)] = get_total_tokens(message.get("usage"))
            events += assign_source(_parse_line(line, subagent if has_main else None), index, subagent)
            if line["type"] == "assistant" and not subagent:
                crash = extract_text(message.get("content")) if line.get("isApiErrorMessage") else None
    trace = build_trace([*_order_calls_before_results(events), *_flag_unknown_lines(unknown_lines, events)])
    if has_main:
        main_answers = (
            step.content for step in reversed(trace.steps) if step.role == "assistant" and not step.agent
        )
        trace.final = next(main_answers, None)
    if _has_missing_subagent(messages, trace):
        trace.gaps.append("A sub-agent called tools, and its steps are in a separate file.")
    first_message = messages[0] if messages else {}
    trace.id, trace.date = (
        to_optional_text(get_first(first_message, "sessionId", "session_id")),
        to_iso_date(first_message.get("timestamp")),
    )
    trace.crash, trace.tokens = crash, sum(tokens_by_reply.values()) or None
    return trace


def _has_missing_subagent(messages: list[JsonObject], trace: Trace) -> bool:
    """Return whether `messages` start a sub-agent that may have called tools and has no step in `trace`."""
    idle_agent_ids = {
        match[1] for line in messages if (match := _IDLE_TASK_NOTIFICATION.match(_get_user_text(line)))
    }
    for line in messages:
        result = get_first(line, "toolUseResult", "tool_use_result")
        agent_id = to_optional_text(get_nested(result, "agentId"))
        # A background sub-agent's result is written at launch, so it has no tool count.
        is_background = get_nested(result, "status") == "async_launched" or get_nested(result, "isAsync")
        if to_count(get_nested(result, "totalToolUseCount")) or (
            is_background and agent_id not in idle_agent_ids
        ):
            call_id = to_optional_text(get_nested(line, "message", "content", 0, "tool_use_id"))
            is_present = (
                {agent_id, call_id, _UNNAMED_SUBAGENT} & {*trace.agents} if agent_id else trace.agents
            )
            if not is_present:
                return True
    return False


def _order_calls_before_results(events: list[Event]) -> Iterator[Event]:
    """Yield `events` with each result after its call. A fast tool's result can be written first."""
    upcoming_call_ids = {event.id for event in events if isinstance(event, ToolCallEvent) and event.id}
    early_results: dict[str | None, list[Event]] = defaultdict(list)
    for event in events:
        if isinstance(event, ToolResultEvent) and event.id in upcoming_call_ids:
            early_results[event.id].append(event)
            continue
        yield event
        if isinstance(event, ToolCallEvent):
            upcoming_call_ids.discard(event.id or "")
            yield from early_results.pop(event.id, ())


def _flag_unknown_lines(unknown_lines: _IndexedLines, events: list[Event]) -> list[Event]:
    """Flag calls and messages in `unknown_lines`, except calls that `events` already contain."""
    call_ids = {event.id for event in events if isinstance(event, ToolCallEvent) and event.id}
    unmatched_lines = (
        (index, line)
        for index, line in unknown_lines
        if get_first(line, "toolUseId", "tool_use_id") not in call_ids
    )
    return [
        event for index, line in unmatched_lines for event in assign_source(flag_unknown_record(line), index)
    ]


def _parse_line(line: JsonObject, subagent: str | None) -> list[Event]:
    # These were written by the program or by another agent, not by the user or the model.
    is_synthetic = (
        line.get("isMeta")
        or line.get("isCompactSummary")
        or line.get("isApiErrorMessage")
        or line["message"].get("model") == _SYNTHETIC_MODEL
        or (subagent and line["type"] == "user")
    )
    events: list[Event] = []
    for event in parse_message(line["message"] | {"role": "system" if is_synthetic else line["type"]}):
        if isinstance(event, MessageEvent) and event.role == "user":
            end = 0
            while notice := _NOTICE.match(event.text, end):
                end = notice.end()
            events.append(MessageEvent("system", event.text[:end].strip()))
            event.text = event.text[end:]
        events.append(event)
    return events


def _get_subagent_id(line: JsonObject) -> str | None:
    if line.get("isSidechain") or line.get("parent_tool_use_id"):
        return to_optional_text(get_first(line, "agentId", "parent_tool_use_id")) or _UNNAMED_SUBAGENT
    return None
