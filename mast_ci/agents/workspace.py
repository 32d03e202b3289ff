"""Copies a scenario's fixture for one trial, and finds the files that the agent changed in the copy."""

import os
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mast_ci.agents.diagnosis import describe_exit
from mast_ci.agents.process import ProcessLauncher
from mast_ci.config.agent import AgentFile
from mast_ci.config.environment import scan_files
from mast_ci.config.skill_evals import EVALS_FILE, SKILL_FILE
from mast_ci.errors import MastError
from mast_ci.files import MIB

MAX_COMPARED_FILE_BYTES = MIB
_MAX_COMPARED_TOTAL_BYTES = 16 * MIB

type _FileSignature = tuple[int, int, int, int]


@dataclass(frozen=True)
class FileVersion:
    mode: int
    """The file mode as git stores it."""
    content: bytes | None
    """The content, or the target of a symlink. None if it is too large, unreadable or a special file."""


@dataclass(frozen=True)
class FileChange:
    """An unredacted change to one file. `old` is None for a new file, and `new` for a deleted one."""

    path: str
    old: FileVersion | None
    new: FileVersion | None


class Workspace:
    """A copy of `fixture_directory` in the empty `directory`."""

    def __init__(self, fixture_directory: Path, directory: Path) -> None:
        self.directory = directory
        self._fixture_directory = fixture_directory
        self._signatures: dict[str, _FileSignature] = {}
        self._initial_versions: dict[str, FileVersion | None] = {}
        """The initial version of each file that differs from the fixture."""

    def copy_fixture(self, launcher: ProcessLauncher) -> None:
        """Copy the fixture. `launcher.directory` is the project's. Raises MastError or JobCancelled."""
        # Unlike shutil.copytree, cp clones files where it can, and does not compete with trials for the GIL.
        cp = shutil.which("cp", path=os.defpath) or "cp"
        result = launcher.run_command([cp, "-a", f"{self._fixture_directory}/.", str(self.directory)])
        if result.status or result.timed_out:
            remedy = "Check that `workspace` is readable, and the free space in the temporary directory."
            raise MastError(describe_exit("The copy of `workspace`", result), remedy)
        self.directory.chmod(self.directory.stat().st_mode | stat.S_IRWXU)
        # In a submodule or a worktree, this file would point the agent's git at the real repository.
        if (git_file := self.directory / ".git").is_file():
            git_file.unlink()
        for name, entry in scan_files(self.directory):
            self._signatures[name] = _get_signature(entry)
            if entry.is_symlink():
                self._redirect_symlink(name, launcher.directory)

    def copy_agent_files(self, project_directory: Path, files: Sequence[AgentFile]) -> None:
        """Copy `files` over the fixture. A missing one is skipped, since blame can revert its creation."""
        for file in files:
            if (source := project_directory / file.source).exists():
                _copy_content(source, self.directory / file.target)

    def record_initial_state(self) -> None:
        """Exclude all changes so far, such as those of `before`, from `collect_changes`."""
        signatures = self._scan_signatures()
        for name in _list_changed_names(self._signatures, signatures):
            self._initial_versions[name] = _read_version(self.directory / name)
        self._signatures = signatures

    def collect_changes(self) -> list[FileChange]:
        """Return the changes since `record_initial_state`, sorted by path."""
        changes, remaining_bytes = [], _MAX_COMPARED_TOTAL_BYTES
        for name in _list_changed_names(self._signatures, signatures := self._scan_signatures()):
            limit = min(MAX_COMPARED_FILE_BYTES, remaining_bytes)
            old = new = None
            if name in self._signatures:
                old = self._initial_versions.get(name) or _read_version(self._fixture_directory / name, limit)
            if name in signatures:
                new = _read_version(self.directory / name, limit)
            if old != new or (new and new.content is None):
                changes.append(FileChange(name, old, new))
                remaining_bytes -= sum(len(version.content or b"") for version in (old, new) if version)
        return changes

    def _scan_signatures(self) -> dict[str, _FileSignature]:
        """Return the signature of each file. A process may still be deleting files or changing modes."""
        signatures = {}
        for name, entry in scan_files(self.directory, ignore_errors=True):
            with suppress(OSError):
                signatures[name] = _get_signature(entry)
        return signatures

    def _redirect_symlink(self, name: str, project_directory: Path) -> None:
        """Keep the symlink `name` valid in the copy, without letting the agent write to the project."""
        link, target = self.directory / name, Path(os.path.realpath(self._fixture_directory / name))
        if target.is_relative_to(self._fixture_directory):
            if not Path(os.path.realpath(link)).is_relative_to(self.directory.resolve()):
                link.unlink()
                link.symlink_to(self.directory / target.relative_to(self._fixture_directory))
        elif target.is_relative_to(project_directory.resolve()) or not link.readlink().is_absolute():
            link.unlink()
            if target.exists() and not self._fixture_directory.is_relative_to(target):
                _copy_content(target, link)


def _copy_content(source: Path, destination: Path) -> None:
    """Copy `source` with its symlinks resolved. Directories are merged, and anything else is replaced."""
    if destination.is_symlink() or destination.is_file():
        destination.unlink()
    if source.is_dir():
        destination.mkdir(parents=True, exist_ok=True)
        for child in filter(Path.exists, source.iterdir()):
            # A skill's evals contain the expected results, which the agent must not read.
            if child.name != EVALS_FILE.parts[0] or not (source / SKILL_FILE).exists():
                _copy_content(child, destination / child.name)
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, destination)


def _get_signature(entry: os.DirEntry[str]) -> _FileSignature:
    status = entry.stat(follow_symlinks=False)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _list_changed_names(old: dict[str, _FileSignature], new: dict[str, _FileSignature]) -> list[str]:
    return sorted({name for name, _ in old.items() ^ new.items()})


def _read_version(path: Path, limit: int = MAX_COMPARED_FILE_BYTES) -> FileVersion | None:
    """Return the version at `path`, or None if there is none. A symlink is never followed."""
    try:
        status = path.lstat()
    except OSError:
        return None
    mode = stat.S_IFREG | (0o755 if status.st_mode & stat.S_IXUSR else 0o644)
    with suppress(OSError):
        if stat.S_ISLNK(status.st_mode):
            return FileVersion(stat.S_IFLNK, os.fsencode(path.readlink()))
        if stat.S_ISREG(status.st_mode) and status.st_size <= limit:
            return FileVersion(mode, path.read_bytes())
    return FileVersion(mode, None)
