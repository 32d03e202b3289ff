"""Reader for classic AG2 (`import autogen`) chat histories and console logs.

Roles in a history are relative to the agent that stored it, so speaker names determine the roles.
"""

import re
from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_text
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_message
from mast_ci.traces.model import Trace
from mast_ci.traces.text_logs import LogEntry, extract_log, is_user_or_proxy, parse_turn, split_log

_HEADER = re.compile(r"^(?P<speaker>[\w-]+) \(to [\w-]+\):\n\n", re.MULTILINE)
_TOOL_BLOCK = re.compile(
    r"^\*{5} (?:Suggested tool call \((?P<call>[^)\n]*)\): (?P<name>\S+)"
    r"|Response from calling tool \((?P<result>[^)\n]*)\)) \*{5}\n(?:Arguments: *\n)?",
    re.MULTILINE,
)
_SEPARATOR = re.compile(r"^(?:-{80}|\*{30,})$", re.MULTILINE)


def matches(data: Any) -> bool:
    if _HEADER.search(extract_log(data)):
        return True
    if any("tool_responses" in message for message in filter_objects(get_messages(data))):
        return True
    messages = _filter_turns(filter_objects(get_messages(data)))
    if not messages or not all(turn.get("name") for turn in messages):
        return False
    roles = [message["role"] for message in messages]
    is_plain_chat = isinstance(data, list) or "messages" in data
    return roles[0] == "assistant" or "assistant" not in roles or not is_plain_chat


def read(data: Any) -> list[Trace]:
    if log := extract_log(data):
        events = [event for entry in split_log(log, _HEADER) for event in _parse_log_entry(entry)]
    else:
        events = _parse_history(get_messages(data))
    first_event = next(
        (event for event in events if not (isinstance(event, MessageEvent) and event.role == "system")), None
    )
    if isinstance(first_event, MessageEvent):
        first_event.role = "user"
    prompts = get_nested(data, "system_prompt")
    if isinstance(prompts, dict):
        events[:0] = [MessageEvent("system", to_text(prompt), agent) for agent, prompt in prompts.items()]
    return [apply_envelope_metadata(build_trace(events), data)]


def _filter_turns(messages: list[JsonObject]) -> list[JsonObject]:
    return [message for message in messages if message.get("role") in ("user", "assistant")]


def _parse_history(messages: list[JsonObject]) -> list[Event]:
    # Tool calls have no agent name. If only one agent is not a proxy, that agent is the caller.
    agents = {
        turn["name"]
        for turn in _filter_turns(messages)
        if turn.get("name") and not is_user_or_proxy(turn["name"])
    }
    caller = agents.pop() if len(agents) == 1 else None
    events: list[Event] = []
    for index, message in enumerate(messages):
        role, content = message.get("role"), message.get("content")
        if role in ("user", "assistant"):
            role = "user" if is_user_or_proxy(message.get("name") or "") else "assistant"
        if isinstance(content, list) and all(isinstance(line, str) for line in content):
            content = "\n".join(content)
        message_events = parse_message(message | {"role": role, "content": content})
        events += assign_source(message_events, index, None if role == "system" else caller)
    return events


def _parse_log_entry(entry: LogEntry) -> list[Event]:
    speaker = entry.header.get("speaker", "system")
    events: list[Event] = []
    for block in split_log(entry.text, _TOOL_BLOCK):
        text, *trailing_parts = (part.strip() for part in _SEPARATOR.split(block.text))
        if "name" in block.header:
            events.append(ToolCallEvent(block.header["name"], text, block.header["call"], speaker))
        elif "result" in block.header:
            events.append(ToolResultEvent(text, block.header["result"]))
        else:
            events.append(parse_turn(speaker, text, entry.line))
        events.append(MessageEvent("system", "\n".join(filter(None, trailing_parts))))
    return assign_source(events, entry.line)
