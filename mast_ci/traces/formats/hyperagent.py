"""Reader for HyperAgent logs."""

import re
from typing import Any

from mast_ci.traces.envelopes import apply_envelope_metadata
from mast_ci.traces.events import build_trace
from mast_ci.traces.model import Trace
from mast_ci.traces.text_logs import extract_log, parse_turn, split_log

_HEADER = re.compile(
    r"^ {0,8}(?:[\d\-]{10} [\d:,]+ - )?HyperAgent_\S* - [A-Z]+ - "
    r"(?:(?P<speaker>[\w-]+(?='s Response:)|\w+->\w+)(?:'s Response)?: ?)?",
    re.MULTILINE,
)


def matches(data: Any) -> bool:
    return bool(_HEADER.search(extract_log(data)))


def read(data: Any) -> list[Trace]:
    turns = split_log(extract_log(data), _HEADER)
    events = (parse_turn(entry.header.get("speaker", "system"), entry.text, entry.line) for entry in turns)
    return [apply_envelope_metadata(build_trace(events), data)]
