"""Terminal formatting shared by all commands. click strips the colors when stdout is not a terminal."""

from collections.abc import Iterator, Sequence

import click

from mast_ci.reports.sanitize import sanitize_line, sanitize_log_text
from mast_ci.wording import truncate

_MAX_CELL_LENGTH = 50
_MAX_LINE_LENGTH = 2000
_MAX_DIFF_LINE_LENGTH = 1000
_DIFF_COLORS = {"+": "green", "-": "red"}

STATUS_COLORS = {
    **dict.fromkeys(("pass", "holds", "benign"), "green"),
    **dict.fromkeys(("fail", "violated", "error", "fatal"), "red"),
    **dict.fromkeys(("undecided", "warning"), "yellow"),
}


def format_line(text: str, indent: int = 0, color: str | None = None, bold: bool = False) -> str:
    """Sanitize `text` into one styled line, indented by `indent` spaces."""
    return apply_style(" " * indent + sanitize_log_text(sanitize_line(text, _MAX_LINE_LENGTH)), color, bold)


def apply_style(text: str, color: str | None = None, bold: bool = False) -> str:
    return click.style(text, fg=color, bold=bold or None) if color or bold else text


def format_diff_lines(text: str, indent: int, color: str | None = None) -> Iterator[str]:
    """Yield the lines of `text` with whitespace preserved, colored as a diff unless `color` is given."""
    for line in text.splitlines():
        sanitized = sanitize_log_text(" " * indent + truncate(line, _MAX_DIFF_LINE_LENGTH))
        yield apply_style(sanitized, color or _DIFF_COLORS.get(line[:1]))


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line per row, with left-aligned columns."""
    cells = [[sanitize_line(cell, _MAX_CELL_LENGTH) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [sanitize_log_text("  ".join(map(str.ljust, row, widths, strict=True)).rstrip()) for row in cells]
