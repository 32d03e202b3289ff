"""Parsing and encoding of server-sent events with JSON data."""

import json
import re
from collections.abc import Iterable

from mast_ci.json_values import JsonObject, decode_json, filter_objects

SSE_CONTENT_TYPE = "text/event-stream"
DONE_EVENT: JsonObject = {"type": "done"}
"""Represents the `[DONE]` sentinel that ends a chat completion stream."""

_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")


def parse_sse_events(stream: bytes) -> list[JsonObject]:
    """Parse `stream` into the JSON objects of its events.

    An error is returned under the key `error`, also if it was sent as `event: error` or as unframed JSON.
    """
    events: list[JsonObject] = []
    data: list[str] = []
    unframed_lines: list[str] = []
    name = ""
    for line in [*_LINE_BREAK.split(stream.decode("utf-8-sig", errors="replace")), ""]:
        if line.startswith("data:"):
            data.append(line[5:].removeprefix(" "))
        elif line.startswith("event:"):
            name = line[6:].strip()
        elif not line:
            values = _parse_data_lines(data)
            is_plain_error = name == "error" and not any(
                value.get("error") for value in filter_objects(values)
            )
            events += [{"error": value} for value in values] if is_plain_error else filter_objects(values)
            data, name = [], ""
        elif not line.startswith((":", "id:", "retry:")):
            unframed_lines.append(line)
    return [
        *events,
        *(value for value in filter_objects([decode_json("".join(unframed_lines))]) if value.get("error")),
    ]


def _parse_data_lines(data: list[str]) -> list[object]:
    joined_value = decode_json("\n".join(data))
    # Some servers omit the blank line between events.
    values = [joined_value] if isinstance(joined_value, dict) else map(decode_json, data)
    return [DONE_EVENT if isinstance(value, str) and value.strip() == "[DONE]" else value for value in values]


def encode_sse_events(events: Iterable[JsonObject], *, named: bool = False) -> bytes:
    lines = []
    for event in events:
        lines += [f"event: {event.get('event_type') or event.get('type', 'error')}\n"] if named else []
        lines.append(f"data: {'[DONE]' if event is DONE_EVENT else json.dumps(event)}\n\n")
    return "".join(lines).encode()


class SseEventSplitter:
    """Splits arbitrarily chunked stream data into complete events."""

    def __init__(self) -> None:
        self.buffer = bytearray()

    def feed_chunk(self, chunk: bytes) -> list[bytes]:
        search_start = max(0, len(self.buffer) - 3)
        self.buffer += chunk
        events, start = [], 0
        for end in [match.end() for match in _EVENT_END.finditer(self.buffer, search_start)]:
            events.append(bytes(self.buffer[start:end]))
            start = end
        del self.buffer[:start]
        return events
