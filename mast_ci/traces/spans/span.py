"""The exporter-independent span model."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from mast_ci.json_values import JsonObject, decode_json, to_text

MAX_ANCESTORS = 200
DROPPED_COUNT_ATTRIBUTE = "otel.dropped_attributes_count"


@dataclass(slots=True, eq=False)
class Span:
    trace_id: str
    id: str
    parent_id: str | None
    name: str
    start: int
    """Nanoseconds since the Unix epoch, like `end`."""
    end: int
    attributes: JsonObject
    error: str | None = None
    """The error message, possibly empty, if the span failed."""
    events: list[tuple[str, JsonObject]] = field(default_factory=list)
    """Span events and log records, as `(name, fields)` pairs."""
    scope: str = ""
    """The name of the instrumentation scope that created the span."""
    source: int = 0
    parent: Span | None = None
    kind: str | None = None
    """`model`, `tool`, `agent` or `handoff`, set after classification."""
    paused: bool = False
    """True if the span was interrupted to wait for human input."""

    def iter_self_and_ancestors(self) -> Iterator[Span]:
        """Yield this span, then its ancestors, up to `MAX_ANCESTORS` because a corrupt file may contain a
        cycle.
        """
        span: Span | None = self
        for _ in range(MAX_ANCESTORS):
            if span is None:
                return
            yield span
            span = span.parent


def to_nanoseconds(timestamp: Any) -> int:
    """Convert `timestamp` to Unix nanoseconds from ISO 8601, `[seconds, nanoseconds]` or Unix time in any
    unit.
    """
    if isinstance(timestamp, list):
        return int(timestamp[0]) * 10**9 + int(timestamp[1])
    if isinstance(timestamp, str) and not timestamp.replace(".", "", 1).isdecimal() and timestamp:
        time = datetime.fromisoformat(timestamp)
        return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1e6) * 1000
    number = json.loads(timestamp or "0") if isinstance(timestamp, str) else timestamp or 0
    return round(number * next((10**power for power in (9, 6, 3) if number < 10 ** (20 - power)), 1))


def get_error_message(
    has_error_status: bool, message: Any, attributes: JsonObject, events: list[tuple[str, JsonObject]]
) -> str | None:
    """Return a span's error message, or None unless `has_error_status` or `error.type` is set."""
    if not has_error_status and "error.type" not in attributes:
        return None
    exceptions = (fields for name, fields in events if name == "exception")
    return str(message or next((exception.get("exception.message") for exception in exceptions), None) or "")


def parse_log_event(name: Any, fields: JsonObject, body: Any) -> tuple[str, JsonObject]:
    """Convert a log record to a `(name, fields)` span event."""
    body = decode_json(body)
    return to_text(name or fields.get("event.name")), fields | body if isinstance(body, dict) else fields
