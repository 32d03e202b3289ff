"""Formats an agent's changes to its workspace as a redacted, size-limited diff, and stores it."""

import difflib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from mast_ci.agents.workspace import FileChange, FileVersion
from mast_ci.files import compute_fingerprint, write_atomically
from mast_ci.results.store import DIFFS_DIRECTORY
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.wording import format_count

MAX_DIFF_BYTES = 256 * 1024
_MAX_FILE_DIFF_BYTES = 64 * 1024
_MAX_LINE_LENGTH = 2000
_RESERVED_BYTES = 200


def store_workspace_diff(
    changes: Sequence[FileChange] | None, redactor: Redactor, output_directory: Path
) -> str | None:
    """Store the diff of `changes`, and return its path relative to `output_directory`."""
    if changes is None:
        return None
    diff = format_workspace_diff(changes, redactor)
    relative_path = f"{DIFFS_DIRECTORY}/{compute_fingerprint(diff)}.diff"
    write_atomically(output_directory / relative_path, diff)
    return relative_path


def format_workspace_diff(changes: Sequence[FileChange], redactor: Redactor) -> str:
    """Return a unified diff of at most `MAX_DIFF_BYTES`. Each file is redacted before lines are selected."""
    sections, size = [], _RESERVED_BYTES
    for index, change in enumerate(changes):
        section = _limit_lines(list(_format_change(change, redactor)))
        size += len(section.encode())
        if size > MAX_DIFF_BYTES:
            omitted_files = format_count(len(changes) - index, "more changed file")
            sections.append(f"\\ The diff reached its size limit, and omits {omitted_files}\n")
            break
        sections.append(section)
    return "".join(sections)


def _format_change(change: FileChange, redactor: Redactor) -> Iterator[str]:
    old, new, path = change.old, change.new, redactor.redact_text(change.path)
    old_name, new_name = _quote_path(f"a/{path}"), _quote_path(f"b/{path}")
    yield f"diff --git {old_name} {new_name}"
    if old and new and old.mode != new.mode:
        yield from (f"old mode {old.mode:o}", f"new mode {new.mode:o}")
    elif new and not old:
        yield f"new file mode {new.mode:o}"
    elif old and not new:
        yield f"deleted file mode {old.mode:o}"
    old_text, new_text = _decode_content(old), _decode_content(new)
    if old_text is None or new_text is None:
        yield "\\ The file is binary or too large to compare"
        return
    old_lines, new_lines = (_split_lines(redactor.redact_text(text)) for text in (old_text, new_text))
    for line in difflib.unified_diff(
        old_lines, new_lines, old_name if old else "/dev/null", new_name if new else "/dev/null"
    ):
        yield line.removesuffix("\n")
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"


def _decode_content(version: FileVersion | None) -> str | None:
    content = version.content if version else b""
    return None if content is None or b"\0" in content else content.decode(errors="replace")


def _split_lines(text: str) -> list[str]:
    """Split `text` at line feeds only, unlike `str.splitlines`."""
    *lines, last_line = text.split("\n")
    return [*(f"{line}\n" for line in lines), *filter(None, [last_line])]


def _quote_path(path: str) -> str:
    return path if path.isprintable() else json.dumps(path)


def _limit_lines(lines: list[str]) -> str:
    """Join one file's `lines`, truncated so that a generated file cannot displace all others."""
    kept_lines, size = [], 0
    for index, line in enumerate(lines):
        kept_line = line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}…"
        size += len(kept_line.encode()) + 1
        if size > _MAX_FILE_DIFF_BYTES:
            kept_lines.append(
                f"\\ The diff omits {format_count(len(lines) - index, 'more line')} of this file"
            )
            break
        kept_lines.append(kept_line)
    return "".join(f"{line}\n" for line in kept_lines)
