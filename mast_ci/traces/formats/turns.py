"""Reader for lists of `{agent, content}` turns, as in the MAST dataset."""

from typing import Any

from mast_ci.json_values import to_text
from mast_ci.providers.content import extract_text
from mast_ci.traces.envelopes import apply_envelope_metadata, get_messages
from mast_ci.traces.events import build_trace
from mast_ci.traces.model import Trace
from mast_ci.traces.text_logs import parse_turn

# A turn with other keys may be a tool call or have an error flag, which this reader would drop.
_KEYS = {"agent", "content", "kind", "metadata", "timestamp"}


def matches(data: Any) -> bool:
    if isinstance(data, dict) and "version" in data:
        return False
    turns = get_messages(data)
    return bool(turns) and all(map(_is_turn, turns))


def read(data: Any) -> list[Trace]:
    turns = enumerate(get_messages(data))
    events = (
        parse_turn(to_text(item["agent"]), extract_text(item["content"]), index) for index, item in turns
    )
    return [apply_envelope_metadata(build_trace(events), data)]


def _is_turn(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and {"agent", "content"} <= item.keys() <= _KEYS
        and item.get("kind") not in ("tool", "handoff")
    )
