"""Reads the stored diff of a run's workspace, and selects the lines that the comment shows."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mast_ci.errors import MastError
from mast_ci.files import MIB, read_bytes
from mast_ci.reports.sanitize import strip_unprintable
from mast_ci.results.runs import Run
from mast_ci.results.store import find_stored_file
from mast_ci.wording import format_count, truncate

_MAX_EXCERPT_FILES = 5
_MAX_EXCERPT_LINES = 30
_MAX_EXCERPT_LINE_LENGTH = 120
_FILE_START_PATTERN = re.compile(r"^(?=diff --git )", re.MULTILINE)
_PATH_HEADER_PATTERN = re.compile(r"^--- .*\n\+\+\+ .*\n(?=@@)", re.MULTILINE)


@dataclass(frozen=True)
class WorkspaceDiff:
    text: str

    @cached_property
    def _files(self) -> list[list[str]]:
        """The lines of each file, without the `---` and `+++` lines that repeat its path."""
        return [
            _PATH_HEADER_PATTERN.sub("", section, count=1).removesuffix("\n").split("\n")
            for section in _FILE_START_PATTERN.split(self.text)
            if section
        ]

    @property
    def lines(self) -> list[str]:
        return [line for file_lines in self._files for line in file_lines]

    @property
    def excerpt(self) -> str:
        """The start of the first files. Short ones are complete, and the others share the remaining lines."""
        files, remaining_count, line_limits = self._files[:_MAX_EXCERPT_FILES], _MAX_EXCERPT_LINES, {}
        for position, index in enumerate(sorted(range(len(files)), key=lambda index: len(files[index]))):
            line_limits[index] = min(len(files[index]), remaining_count // (len(files) - position))
            remaining_count -= line_limits[index]
        lines = []
        for index, file_lines in enumerate(files):
            lines += [truncate(line, _MAX_EXCERPT_LINE_LENGTH) for line in file_lines[: line_limits[index]]]
            if omitted_count := len(file_lines) - line_limits[index]:
                lines.append(f"  … and {format_count(omitted_count, 'more line')}")
        if omitted_count := len(self._files) - len(files):
            lines.append(f"  … and {format_count(omitted_count, 'more file')}")
        return "\n".join(lines)


def load_workspace_diff(output_directory: Path, run: Run) -> WorkspaceDiff | None:
    """Return the diff of `run`, or None if it had no workspace or the file is missing or oversized."""
    if not (file := find_stored_file(output_directory, run.workspace_diff)):
        return None
    try:
        return WorkspaceDiff(strip_unprintable(read_bytes(file, MIB).decode(errors="replace")))
    except MastError:
        return None
