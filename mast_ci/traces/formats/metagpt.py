"""Reader for MetaGPT console logs and the communication logs of the MAST study."""

import re
from collections.abc import Iterator
from typing import Any

from mast_ci.traces.envelopes import apply_envelope_metadata
from mast_ci.traces.events import Event, MessageEvent, build_trace
from mast_ci.traces.model import Trace
from mast_ci.traces.text_logs import LOGURU_HEADER, extract_log, parse_turn, split_log

_MESSAGE_HEADER = re.compile(
    r"^\[\d{4}-[\d\-]+ [\d:]+\] (?:FROM: (?P<sender>\S+) TO: .*\n(?:ACTION: .*\n)?(?:CONTENT:)?"
    r"|NEW MESSAGES:\n+(?:(?P<speaker>\w[\w ]{0,60}): ?)?)",
    re.MULTILINE,
)
_SEPARATOR = re.compile(r"^-{80}$", re.MULTILINE)
_NEXT_SPEAKER = re.compile(r"(\w+): ?(.*)", re.DOTALL)
_ACTION = re.compile(r"\w[\w ]{0,60}\((?P<role>[\w ]+)\): to do ")


def matches(data: Any) -> bool:
    log = extract_log(data)
    return "| metagpt." in log or bool(_MESSAGE_HEADER.search(log))


def read(data: Any) -> list[Trace]:
    log = extract_log(data)
    return [
        apply_envelope_metadata(
            build_trace(_parse_message_log(log) if _MESSAGE_HEADER.search(log) else _parse_console_log(log)),
            data,
        )
    ]


def _parse_message_log(log: str) -> Iterator[Event]:
    for entry in split_log(log, _MESSAGE_HEADER):
        text, *trailing_parts = (part.strip() for part in _SEPARATOR.split(entry.text))
        yield parse_turn(next(iter(entry.header.values()), "system"), text, entry.line)
        for part in trailing_parts:
            match = _NEXT_SPEAKER.match(part)
            yield (
                parse_turn(match[1], match[2], entry.line)
                if match
                else MessageEvent("system", part, None, entry.line)
            )


def _parse_console_log(log: str) -> Iterator[Event]:
    """Parse `log`, attributing each model response to the role that most recently logged an action."""
    role = None
    for entry in split_log(log, LOGURU_HEADER):
        notice, _, reply = entry.text.partition("\n")
        if action := _ACTION.match(notice):
            role = action["role"]
        yield MessageEvent("system", notice, role if action else None, entry.line)
        yield MessageEvent("assistant" if role else "system", reply, role, entry.line)
