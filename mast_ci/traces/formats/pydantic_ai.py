"""Reader for pydantic-ai's `all_messages_json()`."""

from collections.abc import Iterator
from typing import Any

from mast_ci.json_values import to_iso_date
from mast_ci.providers.content import extract_text
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import Event, MessageEvent, build_trace
from mast_ci.traces.framework_messages import is_pydantic_message, parse_pydantic_message
from mast_ci.traces.messages import assign_source
from mast_ci.traces.model import Trace


def matches(data: Any) -> bool:
    return any(map(is_pydantic_message, get_messages(data)[:1]))


def read(data: Any) -> list[Trace]:
    messages = get_messages(data)
    events: list[Event] = []
    for index, message in enumerate(messages):
        events.append(MessageEvent("system", extract_text(message.get("instructions")), None, index))
        events += assign_source(parse_pydantic_message(message), index)
    trace = build_trace(_deduplicate_instructions(events))
    trace.tokens = sum(get_total_tokens(message.get("usage")) for message in messages) or None
    trace.date = to_iso_date(messages[-1].get("timestamp"))
    return [apply_envelope_metadata(trace, data)]


def _deduplicate_instructions(events: list[Event]) -> Iterator[Event]:
    """Yield `events` with each system message once. Every request repeats its agent's instructions."""
    seen_instructions = set()
    for event in events:
        if isinstance(event, MessageEvent) and event.role == "system":
            if event.text in seen_instructions:
                continue
            seen_instructions.add(event.text)
        yield event
