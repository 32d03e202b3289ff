"""The relations between the model calls of a run: which call continues which, and what text they share."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from mast_ci.json_values import decode_json, to_text
from mast_ci.traces.calls.activity import ModelCall
from mast_ci.traces.calls.history import get_call_keys
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent

_MIN_FRAGMENT_LENGTH = 12
_MAX_FRAGMENTS = 20
_MAX_CANDIDATES = 256
"""The number of most recent calls among which a predecessor is chosen, which keeps the search linear."""


def find_predecessors(calls: Sequence[ModelCall]) -> list[int | None]:
    """Return for each of `calls` the index of the call that it continues, or None if it has no history."""
    predecessors: list[int | None] = []
    producers: dict[Hashable, list[int]] = defaultdict(list)
    openings = [(call.system_prompt, next(iter(get_user_texts(call)), "")) for call in calls]
    indexes_by_opening: dict[Hashable, list[int]] = defaultdict(list)
    continued: set[int | None] = set()
    for index, call in enumerate(calls):
        similar = indexes_by_opening[openings[index]]
        candidates = next(filter(None, map(producers.get, _iter_history_keys(call))), None)
        if not candidates and call.has_server_history:
            candidates = list(range(max(0, index - _MAX_CANDIDATES), index))
        if not candidates and (
            any(map(is_model_event, call.inputs)) or (similar and calls[similar[-1]].error)
        ):
            # The framework rewrote the replies in the history, or the call is a retry.
            candidates = similar
        scores = (
            (
                openings[other] == openings[index],
                openings[other][0] == openings[index][0],
                other not in continued,
                other,
            )
            for other in (candidates or [])[-_MAX_CANDIDATES:]
        )
        best = max(scores, default=None)
        predecessors.append(best[-1] if best else None)
        continued.add(predecessors[-1])
        similar.append(index)
        for key in _iter_reply_keys(call):
            producers[key].append(index)
    return predecessors


def _iter_reply_keys(call: ModelCall) -> Iterator[Hashable]:
    if call.response_id:
        yield "response", call.response_id
    for event in filter(is_model_event, call.outputs):
        yield from _get_event_keys(event)
        if isinstance(event, ToolCallEvent) and event.id:
            yield "result", event.id


def _iter_history_keys(call: ModelCall) -> Iterator[Hashable]:
    """Yield the keys of the replies that `call` refers to, the most recent first."""
    if call.has_server_history:
        yield from (("result", event.id) for event in call.inputs if isinstance(event, ToolResultEvent))
        yield "response", call.previous_response_id
    for event in filter(is_model_event, reversed(call.inputs)):
        yield from _get_event_keys(event)


def _get_event_keys(event: Event) -> Sequence[Hashable]:
    return get_call_keys(event) if isinstance(event, ToolCallEvent) else [event.text.strip()]


def is_model_event(event: Event) -> bool:
    return isinstance(event, ToolCallEvent) or (
        isinstance(event, MessageEvent) and event.role == "assistant" and bool(event.text.strip())
    )


def get_user_texts(call: ModelCall) -> list[str]:
    return [
        event.text.strip()
        for event in call.inputs
        if isinstance(event, MessageEvent) and event.role == "user"
    ]


def get_reply_text(call: ModelCall) -> str:
    """Return the answer of `call` without its reasoning. A tool call yields its arguments."""
    event = next(filter(is_model_event, reversed(call.outputs)), None)
    if isinstance(event, ToolCallEvent):
        return to_text(event.arguments)
    return event.text.rpartition("</think>")[2].strip() if event else ""


def get_tool_names(call: ModelCall) -> set[str]:
    return set(call.tools or ())


def has_same_prompt_heading(first: ModelCall, second: ModelCall) -> bool:
    """Return whether the system prompts have the same first line, ignoring numbers such as dates."""
    return _extract_heading(first.system_prompt) == _extract_heading(second.system_prompt)


@lru_cache(maxsize=4096)
def _extract_heading(system_prompt: str) -> str:
    return re.sub(r"\d+", "", system_prompt.strip().partition("\n")[0])


def is_same_agent(first: ModelCall, second: ModelCall) -> bool:
    """Return whether both calls have one system prompt, or the same tools and variants of one prompt."""
    if first.system_prompt and first.system_prompt == second.system_prompt:
        return True
    return get_tool_names(first) == get_tool_names(second) and has_same_prompt_heading(first, second)


def extract_strings(value: Any) -> Iterator[str]:
    """Yield the non-empty strings in the JSON `value`, without its keys."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, str) and item.strip():
            yield item.strip()


def extract_fragments(reply: str) -> list[str]:
    """Return `reply` and the parts that a program may pass on separately: its JSON strings or its lines."""
    value = decode_json(reply.removeprefix("```json").strip("`\n"))
    parts = extract_strings(value if isinstance(value, dict | list) else reply.splitlines())
    long_parts = [part for part in parts if len(part) >= _MIN_FRAGMENT_LENGTH]
    return list(dict.fromkeys([reply, *long_parts[:_MAX_FRAGMENTS]])) if reply else []


def expand_json_text(text: str) -> str:
    """Return `text` followed by its unescaped strings, if it is JSON."""
    value = decode_json(text)
    return "\n".join([text, *extract_strings(value)]) if value != text else text


def embeds_fragment(text: str, fragment: str) -> bool:
    """Return whether `text` contains `fragment` as a unit, and not as the start of a longer phrase."""
    if fragment not in text:
        return False
    return not fragment[-1].isalnum() or bool(re.search(rf"(?<!\w){re.escape(fragment)}(?! ?\w)", text))
