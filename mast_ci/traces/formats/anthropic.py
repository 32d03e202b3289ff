"""Reader for Anthropic messages, as a list or inside a request body."""

from typing import Any

from mast_ci.json_values import filter_objects, get_nested
from mast_ci.providers.content import extract_text
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import MessageEvent, build_trace
from mast_ci.traces.messages import parse_messages
from mast_ci.traces.model import Trace

_BLOCK_TYPES = ("tool_use", "tool_result", "thinking")


def matches(data: Any) -> bool:
    messages = filter_objects(get_messages(data))
    if not messages or "role" not in messages[0]:
        return False
    blocks = (
        block
        for message in messages
        if type(message.get("content")) is list
        for block in filter_objects(message["content"])
    )
    return bool(get_nested(data, "system")) or any(block.get("type") in _BLOCK_TYPES for block in blocks)


def read(data: Any) -> list[Trace]:
    events = [
        MessageEvent("system", extract_text(get_nested(data, "system"))),
        *parse_messages(get_messages(data)),
    ]
    return [apply_envelope_metadata(build_trace(events), data)]
