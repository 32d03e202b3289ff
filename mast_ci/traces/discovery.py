"""Discovery of trace files by file name."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mast_ci.errors import MastError
from mast_ci.traces.subagent_files import is_subagent_directory

_TRACE_NAME = re.compile(r"\.(?:json|jsonl|ndjson|traj|pb|binpb|otlp|eval|log|txt|(?<!\.tar\.)gz)$")
_DOCUMENT_NAME = re.compile(
    r"(?:readme|licen[sc]e|copying|notice|changelog|authors|requirements)(?:-\w+)?(?:\.txt|\.md|\.rst)?"
)
_IGNORED_DIRECTORIES = {"node_modules", "__pycache__"}
_RESULTS_FILES = {"results.json", "junit.xml"}


@dataclass(frozen=True)
class DiscoveredFiles:
    files: list[Path]
    skipped_count: int
    """Number of files in the searched directories that were ignored or lack a trace file name."""


def find_trace_files(paths: Sequence[Path], ignore: Sequence[Path] = ()) -> DiscoveredFiles:
    """Find trace files in `paths`.

    An explicit file is always included; directory searches exclude `ignore`.
    """
    ignored = {path.resolve() for path in ignore}
    files_by_real_path: dict[Path, Path] = {}
    skipped: set[Path] = set()
    for path in paths:
        if not path.exists():
            raise MastError(
                "does not exist", "Specify a trace file or a directory of trace files.", file=path
            )
        if not path.is_dir():
            files_by_real_path.setdefault(path.resolve(), path)
            continue
        for file, real_path in _walk_directory(path, ignored):
            if real_path not in ignored and _has_trace_name(file.name) and not file.is_fifo():
                files_by_real_path.setdefault(real_path, file)
            else:
                skipped.add(real_path)
    return DiscoveredFiles(sorted(files_by_real_path.values()), len(skipped - files_by_real_path.keys()))


def is_document_name(name: str) -> bool:
    return bool(_DOCUMENT_NAME.fullmatch(name.lower()))


def _has_trace_name(name: str) -> bool:
    return bool(_TRACE_NAME.search(name.lower())) and not name.startswith(".") and not is_document_name(name)


def _walk_directory(directory: Path, ignored: set[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield each file under `directory` with its real path.

    Follow symlinks, and visit each directory once.
    """
    pending, visited = [directory], {directory.resolve()} | ignored
    while pending:
        current = pending.pop()
        real_directory, entries = current.resolve(), _list_entries(current)
        # Traces in a results directory are copies, so including them would count runs twice.
        is_results_directory = current != directory and {entry.name for entry in entries} >= _RESULTS_FILES
        for entry in entries:
            path = current / entry.name
            real_path = Path(os.path.realpath(path)) if entry.is_symlink() else real_directory / entry.name
            if not (path.is_dir() if entry.is_symlink() else entry.is_dir()):
                yield path, real_path
            elif not (
                real_path in visited
                or is_results_directory
                or entry.name.startswith(".")
                or entry.name in _IGNORED_DIRECTORIES
                or is_subagent_directory(path)
            ):
                visited.add(real_path)
                pending.append(path)


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise MastError(
            f"cannot be listed: {error.strerror}", "Check its permissions.", file=directory
        ) from error
