"""Source files under review, locations in them, and the loader that caches them."""

import os
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mast_ci.errors import MastError
from mast_ci.files import MIB, read_text

MAX_BYTES = 4 * MIB
MAX_PARENT_LEVELS = 3
YAML_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True, eq=False)
class SourceFile:
    """The path and text of one file, with newlines normalized."""

    path: Path
    text: str
    duplicate_keys: list[DuplicateKey] = field(default_factory=list)
    """Populated by the YAML and JSON parsers."""

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def location(self) -> SourceLocation:
        """The range from the first non-blank line to the end of the file."""
        first_line = next((number for number, line in enumerate(self.lines, 1) if line.strip()), 1)
        return SourceLocation(self, first_line, len(self.lines))


@dataclass(frozen=True)
class SourceLocation:
    """A 1-based line range in `source`. An `end_line` of 0 means a single line."""

    source: SourceFile
    line: int
    end_line: int = 0

    def locate_text(self, text: str) -> SourceLocation:
        """Return the line at which `text` starts in this range, ignoring wrapping, or else the range."""
        pattern = r"\s+".join(map(re.escape, text.split()[:8]))
        region = "\n".join(self.source.lines[self.line - 1 : max(self.line, self.end_line)])
        match = re.search(pattern, region)
        return (
            SourceLocation(self.source, self.line + region.count("\n", 0, match.start())) if match else self
        )

    def create_error(self, message: str, hint: str) -> MastError:
        return MastError(message, hint, file=self.source.path, line=self.line)


@dataclass(frozen=True)
class LocatedText:
    """A string value and its location in a source file."""

    value: str
    location: SourceLocation


@dataclass(frozen=True)
class DuplicateKey:
    name: str
    location: SourceLocation
    previous_line: int


class SourceLoader:
    """Reads and caches source files.

    Symlinks must resolve inside `roots`, because file contents are quoted in reports.
    """

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = [root.resolve() for root in roots]
        self._files: dict[Path, SourceFile] = {}
        self._memoized_results: dict[Hashable, Any] = {}

    def read_file(self, path: Path) -> SourceFile:
        resolved_path = path.resolve()
        if resolved_path not in self._files:
            if path.is_symlink() and not any(resolved_path.is_relative_to(root) for root in self._roots):
                hint = "Pass its target as a PATH too, or skip it with --exclude."
                raise MastError("is a symlink whose target is outside the project", hint, file=path)
            text = re.sub(r"\r\n?", "\n", read_text(path, MAX_BYTES))
            self._files[resolved_path] = SourceFile(Path(os.path.normpath(path)), text)
        return self._files[resolved_path]

    def read_referenced_file(self, relative_path: str, referrer: SourceFile) -> SourceFile | None:
        """Read the YAML file at `relative_path`, resolved against `referrer`. Return None if it is absent."""
        path = referrer.path.parent / relative_path
        if path.suffix.lower() not in YAML_SUFFIXES or not is_file(path):
            return None
        self.validate_reference(path, referrer.location.locate_text(relative_path))
        return self.read_file(path)

    def validate_reference(self, path: Path, reference_location: SourceLocation) -> None:
        """Raise MastError if `path` is outside both the project and the loader's roots.

        The project is the repository of the referring file or, without one, the parent of that file's
        directory.
        """
        file = reference_location.source.path.resolve()
        project_root = next(
            (directory for directory in file.parents if (directory / ".git").exists()), file.parent.parent
        )
        if not any(path.resolve().is_relative_to(root) for root in (project_root, *self._roots)):
            raise reference_location.create_error(
                f"references '{path}', which is outside the project", "Move that path into the project."
            )

    def call_cached[T](self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Return `function(*arguments)`, memoized so that a file shared by several systems is parsed once."""
        if (function, arguments) not in self._memoized_results:
            self._memoized_results[function, arguments] = function(*arguments)
        result: T = self._memoized_results[function, arguments]
        return result

    def read_nearby_files(
        self, directory: Path, suffixes: tuple[str, ...], levels: int = MAX_PARENT_LEVELS
    ) -> Iterator[SourceFile]:
        """Yield the readable files in `directory` and up to `levels` parents, within the repository."""
        for _ in range(levels + 1):
            yield from self.call_cached(self.read_directory, directory, suffixes)
            if (directory / ".git").exists():
                return
            directory = Path(os.path.normpath(directory / ".."))

    def read_directory(
        self, directory: Path, suffixes: tuple[str, ...], pattern: str = "*"
    ) -> list[SourceFile]:
        files = []
        for path in sorted(directory.glob(pattern)):
            with suppress(MastError):
                files += [self.read_file(path)] if path.suffix.lower() in suffixes and is_file(path) else []
        return files


def path_exists(path: Path) -> bool:
    """Return whether `path` exists. An invalid file name returns False instead of raising."""
    return os.path.exists(path)  # noqa: PTH110


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113
