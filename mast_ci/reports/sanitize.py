"""Sanitizes untrusted text from users, agents and models for terminals, CI logs and XML."""

import re

from mast_ci.wording import truncate_line

_UNPRINTABLE_PATTERN = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def strip_unprintable(text: str) -> str:
    """Remove escape sequences, control characters and code points that XML or a terminal cannot hold."""
    return text if text.isprintable() else _UNPRINTABLE_PATTERN.sub("", text)


def sanitize_log_text(text: str) -> str:
    """Strip unprintable characters and neutralize anything that a CI runner parses as a workflow command."""
    return re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1: ", strip_unprintable(text)).replace("##[", "## [")


def sanitize_line(text: str, max_length: int) -> str:
    """Convert `text` to a single printable line of at most `max_length` characters."""
    return truncate_line(strip_unprintable(text), max_length)
