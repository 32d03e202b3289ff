"""Helpers for text logs and group chats: splitting a log into entries, and parsing speaker labels."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mast_ci.json_values import get_first, get_nested
from mast_ci.traces.events import Event, HandoffEvent, MessageEvent

LOGURU_HEADER = re.compile(
    r"^(?:Enter your prompt: )?(?P<date>\d{4}-\d\d-\d\d) [\d:.]+ \| [A-Z]+ *\| [\w.:<>]+ - ", re.MULTILINE
)

_USER_OR_PROXY_NAME = re.compile(r"(?i)(?:user|human|admin|customer|.*proxy.*|.*terminal)\Z")
_SENDER_AND_RECIPIENT = re.compile(r"([^(>]+?) ?\(?-> ?([^)]+)\)?")


@dataclass(slots=True)
class LogEntry:
    header: dict[str, str]
    """The named groups of the header match. Empty for text before the first header."""
    text: str
    line: int


def extract_log(data: Any) -> str:
    """Return `data` if it is text, or the log that a JSON object stores as a string or lines, else ""."""
    if isinstance(data, dict):
        inner = get_first(data, "trajectory", "log") or get_nested(data, "trace", "trajectory")
        data = inner or (data.get("content") if "prompt" in data else None)
        if isinstance(data, list) and all(isinstance(line, str) for line in data):
            data = "\n".join(data)
    return data.replace("\r\n", "\n") if isinstance(data, str) else ""


def split_log(log: str, header: re.Pattern[str]) -> Iterator[LogEntry]:
    """Split `log` into entries at each match of the `header` pattern."""
    groups: dict[str, str] = {}
    start = counted_offset = line = 0
    for match in header.finditer(log):
        if start or log[: match.start()].strip():
            yield LogEntry(groups, log[start : match.start()].strip("\n"), line)
        line += log.count("\n", counted_offset, match.start())
        groups = {name: text for name, text in match.groupdict().items() if text is not None}
        start, counted_offset = match.end(), match.start()
    yield LogEntry(groups, log[start:].strip("\n"), line)


def is_user_or_proxy(name: str) -> bool:
    """Return whether `name` denotes a human, or a proxy that only relays messages and executes code."""
    return bool(_USER_OR_PROXY_NAME.match(name[:200]))


def parse_turn(speaker: str, text: str, source: int) -> Event:
    """Convert a turn to an event.

    `speaker` may be annotated: `Orchestrator (thought)`, `Navigator->Planner`.
    """
    if match := _SENDER_AND_RECIPIENT.fullmatch(speaker[:200]):
        return HandoffEvent(match[2], text, match[1], source)
    name, _, note = speaker.partition(" (")
    if name.lower() in ("user", "human", "system"):
        return MessageEvent("system" if name.lower() == "system" else "user", text, None, source)
    if note.startswith("thought"):
        return MessageEvent("reasoning", text, name, source)
    return MessageEvent("user" if is_user_or_proxy(name) else "assistant", text, name, source)
