"""Result models for blame: the hunk that caused a regression, and the prompt diff."""

from typing import Literal

from mast_ci.results.comparison import RunCount
from mast_ci.results.record import Record


class BlameResult(Record):
    scenario: str
    variant: str | None = None
    mode: str | None = None
    """The fatal mode, if the regression is in a mode and not in the outcome."""
    file: str | None = None
    """The file with the blamed hunk, relative to the repository root. Absent if the search is unresolved."""
    line: int | None = None
    """The hunk's first changed line, or 1 for a whole-file change."""
    change: Literal["edited", "added", "deleted", "renamed"] | None = None
    """How the pull request changed the file."""
    diff: str = ""
    """The hunk as a unified diff, redacted."""
    undone: RunCount | None = None
    """Runs with only this hunk reverted. `hits` counts those that passed, or did not show `mode`."""
    kept: RunCount | None = None
    """The same counts for the paired runs with no hunk reverted."""
    files_left: list[str] = []
    """The files that may contain the cause, if the search is unresolved."""
    problem: str | None = None
    """The reason that the search is unresolved."""
    runs: int = 0
    """The number of runs that the search used."""
    tokens: int = 0
    """The agent's token usage in those runs."""


class PromptDiff(Record):
    """The difference between the base's and the candidate's model requests in a regressed scenario."""

    scenario: str
    variant: str | None = None
    base: str
    """The control's name, or `the baseline`."""
    parts: list[str]
    """The sections that differ: `model`, `system prompt`, `tool NAME` or `settings`."""
    diff: str = ""
    """Truncated and redacted. A section starts with `@@ PART`, and its lines with `+`, `-` or a space."""
    left_out: int = 0
    """The number of changed lines omitted from `diff`."""
