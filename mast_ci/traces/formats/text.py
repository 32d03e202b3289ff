"""Fallback reader for text logs. Each paragraph is a step, or each line if there are no paragraphs."""

import re
from typing import Any

from mast_ci.traces.envelopes import apply_envelope_metadata
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.text_logs import extract_log, split_log

_PARAGRAPH_START = re.compile(r"(?<=\n\n)(?=\S)")
_LINE_START = re.compile(r"(?<=\n)(?=\S)")


def matches(data: Any) -> bool:
    return bool(extract_log(data))


def read(data: Any) -> list[Trace]:
    log = extract_log(data)
    parts = split_log(log, _PARAGRAPH_START if _PARAGRAPH_START.search(log.strip()) else _LINE_START)
    steps = [Step("message", part.text, role="assistant", source=part.line) for part in parts]
    return [apply_envelope_metadata(Trace(steps, detail="plain_text"), data)]
