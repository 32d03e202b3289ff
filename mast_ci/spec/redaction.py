"""Redacts secrets from definition files while preserving line numbers."""

import re

from mast_ci.spec.source import SourceFile
from mast_ci.traces.redaction.name_detection import find_environment_secrets, is_secret_value
from mast_ci.traces.redaction.redactor import Redactor

_REDACTED = "[REDACTED]"
# Definitions are YAML or Python, which have more assignment syntaxes than traces do.
_ASSIGNMENT = re.compile(
    r"""
    (?:(?P<argument>\(["'])|(?<![\w-])) (?P<name>[\w-]{1,80}+) ["']?\]?[ \t]{0,40}+
    (?(argument)[:=,]|[:=])                                      # getenv("NAME", "default")
    (?=[ \t]{0,40}+
        (?: (?:[\w.|\[\] ]{1,60}+=[ ]?)?                         # name: str = "value"
            (?:(?:SecretStr)?\(\s{0,80}+)? [bfr]?["']
          | (?:[>|][+-]?)?\n[ ]{1,80}+(?![\w-]{1,80}+:\s)["']?   # on the next line, unless that is a key
        )?
        (?P<value>[^\s"',}]{6,128}+))
    """,
    re.VERBOSE,
)
_VALUE_REMAINDER = re.compile(r"""[^\s"',}]+""")


class DefinitionRedactor:
    """Extends a `Redactor` with the assignment syntaxes of YAML and Python."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._lines: dict[SourceFile, list[str]] = {}

    def redact_text(self, text: str) -> str:
        text = self._redactor.redact_text(text)
        segments, offset = [], 0
        for assignment in _ASSIGNMENT.finditer(text):
            if assignment.start("value") >= offset and _is_secret(assignment["name"], assignment["value"]):
                segments += [text[offset : assignment.start("value")], _REDACTED]
                remainder = _VALUE_REMAINDER.match(text, assignment.end("value"))
                offset = remainder.end() if remainder else assignment.end("value")
        return "".join(segments) + text[offset:]

    def redact_lines(self, source: SourceFile) -> list[str]:
        """Return the redacted lines of `source`, with the same line count as the original."""
        if source not in self._lines:
            lines = self.redact_text(source.text).split("\n")
            if len(lines) != len(source.lines):
                # A multi-line secret was collapsed. Redact line by line to preserve line numbers.
                unchanged_lines = set(lines)
                lines = [
                    line if line in unchanged_lines else _REDACTED
                    for line in map(self.redact_text, source.lines)
                ]
            self._lines[source] = lines
        return self._lines[source]


def _is_secret(name: str, value: str) -> bool:
    if value.startswith(("$", "{", "[REDACTED", "os.")):
        return False
    return is_secret_value(name, value) or (name.isupper() and any(find_environment_secrets({name: value})))
