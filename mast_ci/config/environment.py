"""The settings of a trial's environment: `services`, and the directories that `workspace` names."""

import hashlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from mast_ci.config.agent import PORT_PLACEHOLDER, Command, EnvironmentVariables, format_command
from mast_ci.files import compute_fingerprint
from mast_ci.git import try_run_git
from mast_ci.parsing.field_types import AnyCase
from mast_ci.parsing.validation import StrictModel

GENERATED_NAMES = frozenset(
    {
        ".git",
        ".DS_Store",
        ".mypy_cache",
        ".pytest_cache",
        ".ruff_cache",
        ".venv",
        "__pycache__",
        "node_modules",
    }
)
"""Files and directories that tools generate. They are copied into a workspace, but never compared."""


class ServiceSettings(StrictModel):
    start: Command
    """Runs in the directory of mast.yml. Here, in `env` and in `ready`, "{port}" is a free port."""
    env: EnvironmentVariables = {}
    """Variables to set for the service, later services, the agent, `before`, `check` and `after`."""
    scope: Annotated[Literal["trial", "side"], AnyCase] = "trial"
    """`trial` starts an instance for each trial. `side` starts one each for the candidate and control."""
    ready: Command | None = None
    """Exits 0 once the service is ready. By default, it is ready when "{port}" accepts connections."""

    @property
    def uses_port(self) -> bool:
        return any(map(PORT_PLACEHOLDER.search, [format_command(self.start), *self.env.values()]))


@dataclass(frozen=True)
class Fixture:
    """The directory that a scenario's `workspace` names, in the checkout that defines the scenario."""

    directory: Path
    fingerprint: str
    """A digest of the files' names, contents and executable bits. Files that git ignores are excluded."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Raises OSError if a file in `directory` is unreadable."""
        listing = try_run_git(directory, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        included_names = {name.rstrip("/") for name in listing.split("\0") if name}
        digests = {
            name: _compute_file_digest(entry)
            for name, entry in scan_files(directory)
            if not included_names or _is_included(name, included_names)
        }
        return cls(directory, compute_fingerprint(digests))


def scan_files(
    directory: Path | str, prefix: str = "", *, ignore_errors: bool = False
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield each non-directory under `directory` with its relative path. Symlinks are not followed."""
    try:
        with os.scandir(directory) as iterator:
            entries = [entry for entry in iterator if entry.name not in GENERATED_NAMES]
    except OSError:
        if ignore_errors:
            return
        raise
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from scan_files(entry.path, f"{prefix}{entry.name}/", ignore_errors=ignore_errors)
        else:
            yield prefix + entry.name, entry


def _is_included(name: str, included_names: set[str]) -> bool:
    """Return whether git lists `name`, or a parent directory as it does for a nested repository."""
    return name in included_names or any(str(parent) in included_names for parent in Path(name).parents)


def _compute_file_digest(entry: os.DirEntry[str], *, follows_directories: bool = True) -> object:
    path = Path(entry.path)
    if follows_directories and entry.is_dir() and not path.readlink().is_absolute():
        # The workspace gets a copy of this symlink's target, which may differ between the two sides.
        return {
            name: _compute_file_digest(child, follows_directories=False) for name, child in scan_files(path)
        }
    if not entry.is_file():
        return str(path.readlink()) if entry.is_symlink() else "", False
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest(), bool(entry.stat().st_mode & stat.S_IXUSR)
