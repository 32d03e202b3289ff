"""Splits the candidate's diff into hunks, formats them with redaction, and reverts them in a checkout."""

import io
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mast_ci.control.project_files import filter_paths
from mast_ci.errors import MastError
from mast_ci.files import MIB
from mast_ci.git import GitRepository
from mast_ci.wording import truncate

MAX_FILES = 1000
MAX_BYTES = 256 * MIB
ENVIRONMENT_FILE_GLOBS = (".env*", "*.env", "*.env.*", "env.*", "secrets.*", ".npmrc", ".netrc", ".pypirc")
CONFIGURATION_FILE_GLOBS = (
    *ENVIRONMENT_FILE_GLOBS,
    *("*.yml", "*.yaml", "*.toml", "*.json", "*.json[5c]", "*.ini", "*.cfg", "*.conf", "*.properties"),
    *("*.xml", "*.tf", "*.tfvars", "*.hcl", ".*rc", "*config.*", "*settings.*", "configuration.*", "conf.*"),
    *("config/*", "configs/*", "conf/*", "settings/*", "config", "environment.*"),
)
"""Files that are reverted atomically. A partial change, such as a live URL without its dry-run flag, is
unsafe.
"""

_SYMLINK_MODE, _SUBMODULE_MODE, _EXECUTABLE_MODE, _REGULAR_MODE = "120000", "160000", "100755", "100644"
_HUNK_HEADER_PATTERN = re.compile(r"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_DIFF_ARGUMENTS = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--find-renames")


MAX_DIFF_LINES = 40
MAX_LINE_LENGTH = 500

_REDACTED = "[REDACTED]"
_ASSIGNMENT_PATTERN = re.compile(r"\s*(?:export\s+)?[A-Za-z_][\w.-]{0,63}\s*[=:](?=\s*[^\s=])")

type RedactFunction = Callable[[str], str]


@dataclass(frozen=True)
class FileState:
    path: str
    mode: str
    """The git file mode, in octal."""
    data: bytes

    @property
    def is_symlink(self) -> bool:
        return self.mode == _SYMLINK_MODE

    @property
    def is_executable(self) -> bool:
        return self.mode == _EXECUTABLE_MODE

    @property
    def is_text(self) -> bool:
        return len(self.data) <= 2 * MIB and b"\0" not in self.data

    @property
    def lines(self) -> list[bytes]:
        """The content split at line feeds only, as git does."""
        return io.BytesIO(self.data).readlines()


@dataclass(frozen=True)
class LineEdit:
    """A range of base lines and the candidate lines that replace it. Both ranges are zero-based."""

    old: range
    new: range


@dataclass(frozen=True, eq=False)
class ChangedFile:
    """A file's base and candidate states. If `is_split`, each edit can be reverted separately."""

    old: FileState | None
    new: FileState | None
    edits: Sequence[LineEdit] = ()
    is_split: bool = False

    @property
    def path(self) -> str:
        state = self.new or self.old
        assert state
        return state.path

    @property
    def paths(self) -> set[str]:
        return {state.path for state in (self.old, self.new) if state}

    @property
    def change_kind(self) -> Literal["edited", "added", "deleted", "renamed"]:
        if not (self.old and self.new):
            return "added" if self.new else "deleted"
        return "edited" if self.old.path == self.new.path else "renamed"

    @property
    def hunks(self) -> list[Hunk]:
        if not (self.is_split and self.old and self.new):
            return [Hunk(self, None)]
        is_moved = (self.old.path, self.old.mode) != (self.new.path, self.new.mode)
        return [Hunk(self, None)] * is_moved + [Hunk(self, edit) for edit in self.edits]

    def revert_hunks(self, reverted: Collection[Hunk]) -> FileState | None:
        """Return the file's state with the `reverted` hunks undone, or None if it would not exist."""
        state = self.old if Hunk(self, None) in reverted else self.new
        if not (self.is_split and state and self.old and self.new):
            return state
        applied_edits = [edit for edit in self.edits if Hunk(self, edit) not in reverted]
        return FileState(state.path, state.mode, _apply_edits(self.old, self.new, applied_edits))


@dataclass(frozen=True)
class Hunk:
    file: ChangedFile
    edit: LineEdit | None
    """None for the whole file or, if the file is split, for its rename and mode change."""

    @property
    def edits(self) -> Sequence[LineEdit]:
        return [self.edit] if self.edit else () if self.file.is_split else self.file.edits

    @property
    def line_number(self) -> int:
        return self.edits[0].new.start + 1 if self.edits else 1


def load_changed_files(repository: GitRepository, commit: str, paths: Collection[str]) -> list[ChangedFile]:
    """Diff `paths` between `commit` and the working tree. Raise MastError if the diff exceeds a limit."""
    remedy = "Split the pull request."
    if len(paths) > MAX_FILES:
        raise MastError(f"the diff has {len(paths):,} files, and the limit is {MAX_FILES:,}", remedy)
    files, total_bytes = [], 0
    for old_path, old_mode, new_path in _list_diff_entries(repository, commit, paths):
        file = repository.root / new_path if new_path else None
        total_bytes += file.lstat().st_size if file and os.path.lexists(file) else 0
        if total_bytes > MAX_BYTES:
            raise MastError(f"the changed files exceed the limit of {MAX_BYTES // MIB} MiB", remedy)
        old = _read_committed_state(repository, commit, old_path, old_mode) if old_path else None
        new = read_file_state(repository.root, new_path) if new_path else None
        total_bytes += len(old.data) if old else 0
        if old != new:
            files.append(_diff_file(repository, commit, old, new))
    return sorted(files, key=lambda changed_file: changed_file.path)


def read_file_state(root: Path, name: str) -> FileState | None:
    file = root / name
    if file.is_symlink():
        return FileState(name, _SYMLINK_MODE, os.fsencode(file.readlink()))
    if not file.is_file():
        return None
    return FileState(
        name, _EXECUTABLE_MODE if file.stat().st_mode & stat.S_IXUSR else _REGULAR_MODE, file.read_bytes()
    )


def _list_diff_entries(
    repository: GitRepository, commit: str, paths: Collection[str]
) -> Iterator[tuple[str | None, str, str | None]]:
    """Yield (path in `commit`, mode in `commit`, working tree path) for each of `paths`."""
    fields = iter(repository.run_git(*_DIFF_ARGUMENTS, "--raw", "-z", commit, "--").split("\0")[:-1])
    untracked = set(paths)
    for header in fields:
        old_mode, new_mode, *_, status = header.removeprefix(":").split()
        old = next(fields)
        new = next(fields) if status.startswith("R") else old
        untracked -= {old, new}
        if (old in paths or new in paths) and _SUBMODULE_MODE not in (old_mode, new_mode):
            yield None if status == "A" else old, old_mode, new
    yield from ((None, "", name) for name in untracked)


def _read_committed_state(repository: GitRepository, commit: str, path: str, mode: str) -> FileState:
    """Read `path` at `commit` with checkout filters applied, such as line endings and Git LFS."""
    object_argument = "blob" if mode == _SYMLINK_MODE else "--filters"
    return FileState(
        path, mode, os.fsencode(repository.run_git("cat-file", object_argument, f"{commit}:{path}"))
    )


def _diff_file(
    repository: GitRepository, commit: str, old: FileState | None, new: FileState | None
) -> ChangedFile:
    if not all(state.is_text for state in (old, new) if state):
        return ChangedFile(old, new)
    whole_file_edits = [LineEdit(range(len(old.lines) if old else 0), range(len(new.lines) if new else 0))]
    if not (old and new) or old.is_symlink or new.is_symlink:
        return ChangedFile(old, new, whole_file_edits)
    no_context_options = ("--text", "--unified=0", "--inter-hunk-context=0")
    patch = repository.run_git(
        *_DIFF_ARGUMENTS, *no_context_options, commit, "--", old.path, new.path, GIT_DIFF_OPTS=""
    )
    edits = [
        LineEdit(_parse_line_range(*groups[:2]), _parse_line_range(*groups[2:]))
        for groups in _HUNK_HEADER_PATTERN.findall(patch)
    ]
    # Git diffs the cleaned content, which differs from the file under a filter or an encoding.
    if _apply_edits(old, new, edits) != new.data:
        return ChangedFile(old, new, whole_file_edits)
    return ChangedFile(old, new, edits, not filter_paths({old.path, new.path}, CONFIGURATION_FILE_GLOBS))


def _parse_line_range(start: str, count: str) -> range:
    """Parse a hunk header's `start` and `count`. For a count of 0, `start` is the previous line."""
    size = int(count or 1)
    first = int(start) - bool(size)
    return range(first, first + size)


def _apply_edits(old: FileState, new: FileState, edits: Sequence[LineEdit]) -> bytes:
    old_lines, new_lines, lines, position = old.lines, new.lines, [], 0
    for edit in edits:
        lines += [*old_lines[position : edit.old.start], *new_lines[edit.new.start : edit.new.stop]]
        position = edit.old.stop
    return b"".join([*lines, *old_lines[position:]])


def format_hunk(hunk: Hunk, redact: RedactFunction) -> str:
    """Return `hunk` as a redacted unified diff of at most `MAX_DIFF_LINES` lines."""
    old, new = hunk.file.old, hunk.file.new
    lines = _format_file_header(old, new) if not hunk.edit else []
    old_file, new_file = (_RedactedFile(state, redact) for state in (old, new))
    for edit in hunk.edits[:MAX_DIFF_LINES]:
        lines.append(f"@@ -{_format_line_range(edit.old)} +{_format_line_range(edit.new)} @@")
        lines += [f"-{line}" for line in old_file.get_lines(edit.old)] + [
            f"+{line}" for line in new_file.get_lines(edit.new)
        ]
    if not hunk.edits and not hunk.file.is_split and not (old and new and old.data == new.data):
        lines.append("The file is binary, or too large to show.")
    output_lines = [truncate(line, MAX_LINE_LENGTH) for line in map(redact, lines[:MAX_DIFF_LINES])]
    return "\n".join(output_lines + ["…"] * (len(lines) > MAX_DIFF_LINES))


def _format_file_header(old: FileState | None, new: FileState | None) -> list[str]:
    if not (old and new):
        return ["new file" if new else "deleted file"]
    rename_lines = [f"rename from {old.path}", f"rename to {new.path}"] * (old.path != new.path)
    return rename_lines + [f"old mode {old.mode}", f"new mode {new.mode}"] * (old.mode != new.mode)


def _format_line_range(lines: range) -> str:
    return str(lines.stop) if len(lines) == 1 else f"{lines.start + bool(lines)},{len(lines)}"


class _RedactedFile:
    """Redacts the whole file, because a line may be secret only in context, as inside a private key."""

    def __init__(self, state: FileState | None, redact: RedactFunction) -> None:
        text = state.data.decode("utf-8-sig", "replace") if state and state.is_text else ""
        text = text.replace("\r\n", "\n")
        self._is_environment_file = bool(state and filter_paths([state.path], ENVIRONMENT_FILE_GLOBS))
        self._redact = redact
        self._original_lines = text.split("\n")
        self._redacted_lines = set(redact(text).split("\n"))

    def get_lines(self, line_range: range) -> list[str]:
        lines = self._original_lines[line_range.start : line_range.stop]
        if self._is_environment_file:
            return [
                f"{name[0] if (name := _ASSIGNMENT_PATTERN.match(line)) else ''}{_REDACTED}" for line in lines
            ]
        redacted = self._redact("\n".join(lines)).split("\n") if lines else []
        return [line if line in self._redacted_lines else _REDACTED for line in redacted]


class HunkReverter:
    """Writes the candidate's changed files under `root`, with a given set of hunks reverted."""

    def __init__(self, root: Path, files: Sequence[ChangedFile]) -> None:
        self._root = root
        self._files = files
        self._written_states: dict[ChangedFile, FileState | None] = {}
        self._mtime = 0.0

    def revert_hunks(self, hunks: Collection[Hunk]) -> bool:
        """Revert exactly `hunks`. Return False on a path conflict, such as a file in place of a directory."""
        target_states = {file: file.revert_hunks(hunks) for file in self._files}
        stale_files = [
            file
            for file in target_states
            if file not in self._written_states or self._written_states[file] != target_states[file]
        ]
        # Python invalidates bytecode only by file size and mtime, at a resolution of one second.
        self._mtime = max(time.time(), self._mtime) + 1
        try:
            for file in stale_files:
                self._written_states.pop(file, None)
                for path in file.paths:
                    self._remove_file(self._root / path)
            for file in stale_files:
                if (state := target_states[file]) and not self._write_file(state):
                    return False
                self._written_states[file] = state
        except FileExistsError, NotADirectoryError, IsADirectoryError:
            return False
        return True

    def _is_symlink_free(self, file: Path) -> bool:
        """Return whether no parent of `file` is a symlink, which could point outside the checkout."""
        return file.parent.resolve() == file.parent

    def _remove_file(self, file: Path) -> None:
        if self._is_symlink_free(file) and (file.is_symlink() or file.is_file()):
            file.unlink()
            # An empty directory would still be importable as a namespace package.
            shutil.rmtree(file.parent / "__pycache__", ignore_errors=True)
            with suppress(OSError):
                os.removedirs(file.parent)

    def _write_file(self, state: FileState) -> bool:
        file = self._root / state.path
        if not self._is_symlink_free(file) or os.path.lexists(file):
            return False
        file.parent.mkdir(parents=True, exist_ok=True)
        if state.is_symlink:
            file.symlink_to(os.fsdecode(state.data))
        else:
            file.write_bytes(state.data)
            file.chmod(0o755 if state.is_executable else 0o644)
            os.utime(file, (self._mtime, self._mtime))
        return True
