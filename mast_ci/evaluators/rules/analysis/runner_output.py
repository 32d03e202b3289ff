"""Read the result of a test run from the runner's summary counts and exit status."""

import re
from dataclasses import dataclass
from typing import Self

_SCAN_LENGTH = 2000
_ANSI_ESCAPE = re.compile(r"(?:\x1b|\\u001b)\[[\d;]*m")
_FLAGS = re.VERBOSE | re.IGNORECASE | re.MULTILINE
# A count precedes its label (pytest, Jest, Bun, RSpec), or follows it (Node.js, TAP, Maven, .NET).
_COUNT_TEMPLATE = r"""
    (?:^|[,;:=|.(]\ ?)\ *(\d{{1,7}})\ (?:tests?\ )?(?:{labels})\b(?![:=])
    |^[^\w\n]{{0,4}}(?:ℹ\ )?(?:{labels})\ (\d{{1,7}})\r?$
    |\b(?:{labels})[:=]\ *(\d{{1,7}})(?=[,;.)]|\s*$)"""
_FAILED_COUNT = re.compile(_COUNT_TEMPLATE.format(labels="fail(?:ed|ing|ures?)?|errors?|cancelled"), _FLAGS)
_PASSED_COUNT = re.compile(_COUNT_TEMPLATE.format(labels="pass(?:ed|ing)?"), _FLAGS)
_TOTAL_COUNT = re.compile(_COUNT_TEMPLATE.format(labels="tests(?:\\ run)?|examples?|specs?|runs"), _FLAGS)
_EXIT_STATUS = re.compile(
    r"""(?:^[\[(<]?|["'{]|\b(?:process|command)\ (?:\w+\ )?)
    (?:exit(?:ed)?(?:\ with)?(?:\ exit)?[\ _]?(?:code|status)|return_?code)["']?[:=>]?\ ?(-?\d{1,3})\b""",
    _FLAGS,
)


@dataclass(frozen=True, slots=True)
class RunnerOutput:
    """The counts and the exit status in a test runner's output. A missing value is None."""

    failed_count: int | None
    passed_count: int | None
    total_count: int | None
    exit_status: int | None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse the end of `text`, where the summary is. The exit status may also be at its start."""
        head, tail = (
            _ANSI_ESCAPE.sub("", part).replace("\\n", "\n") for part in (text[:200], text[-_SCAN_LENGTH:])
        )
        statuses = _EXIT_STATUS.findall(head) or _EXIT_STATUS.findall(tail)
        return cls(
            _sum_counts(_FAILED_COUNT, tail),
            _sum_counts(_PASSED_COUNT, tail),
            _sum_counts(_TOTAL_COUNT, tail),
            int(statuses[-1]) if statuses else None,
        )

    @property
    def has_test_summary(self) -> bool:
        """True if the counts identify the output as that of a test runner."""
        return self.failed_count is not None and (self.passed_count, self.total_count) != (None, None)

    @property
    def has_failed(self) -> bool:
        """True for any failed test, even with exit status 0, which a shell pipeline may return."""
        return bool(self.failed_count or self.exit_status)

    @property
    def has_passed(self) -> bool:
        return not self.has_failed and bool(self.passed_count or (self.total_count and self.has_test_summary))


def _sum_counts(pattern: re.Pattern[str], text: str) -> int | None:
    counts = [int("".join(groups)) for groups in pattern.findall(text)]
    return sum(counts) if counts else None
