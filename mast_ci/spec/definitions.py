"""Discovers definition files under the given paths and loads each agent system once."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

from mast_ci.errors import MastError
from mast_ci.spec.readers import adk, autogen, chatdev, crewai, markdown, native, openai_agents, system_prompt
from mast_ci.spec.source import MAX_BYTES, YAML_SUFFIXES, SourceFile, SourceLoader, is_file, path_exists
from mast_ci.spec.system import AgentSystem

_CANDIDATE_SUFFIXES = (*YAML_SUFFIXES, ".json", ".py", *system_prompt.SUFFIXES)
_IGNORED_DIRECTORIES = {".git", ".hg", ".tox", ".cache", ".mast-cache", "node_modules", "site-packages"}
_PERMISSION_HINT = "Check its permissions, or skip it with --exclude."
_READERS = (
    chatdev,
    adk,
    autogen,
    crewai,
    openai_agents,
    markdown,
    system_prompt,
)
_FORMATS_HINT = (
    "Pass CrewAI, AutoGen, ADK or ChatDev files, Markdown agents, a system prompt, Python with Agent(...) "
    "definitions, or a file in mast-ci's own format, which docs/spec-review.md describes."
)


def find_candidate_files(path: Path, exclude: Sequence[str]) -> Iterator[Path]:
    """Yield the files under `path` that may contain a definition and do not match `exclude`.

    Hidden directories are searched, because of `.claude/agents`. Directory symlinks are not followed.
    """
    if not path.is_dir():
        yield from [path] if is_file(path) and not is_excluded(path, exclude) else []
        return
    for directory, subdirectories, file_names in os.walk(path, onerror=_raise_listing_error):
        if directory != str(path) and _is_generated_directory(file_names):
            subdirectories.clear()
            continue
        searchable = (name for name in subdirectories if name not in _IGNORED_DIRECTORIES)
        subdirectories[:] = sorted(
            name for name in searchable if not is_excluded(Path(directory, name), exclude)
        )
        for file in (Path(directory, name) for name in sorted(file_names)):
            if (
                file.suffix.lower() in _CANDIDATE_SUFFIXES
                and is_file(file)
                and not is_excluded(file, exclude)
            ):
                yield file


def is_excluded(path: Path, patterns: Sequence[str]) -> bool:
    """Return whether one of `patterns`, such as `tests` or `*.txt`, matches consecutive parts of `path`."""
    parts = f"/{Path(os.path.relpath(path)).as_posix()}/"
    return any(fnmatchcase(parts, f"*/{os.path.normpath(pattern).strip('/')}/*") for pattern in patterns)


def read_preview(path: Path) -> str:
    """Read `path` leniently for format detection, so that a definition with a bad encoding is recognized."""
    try:
        with path.open(encoding="utf-8-sig", errors="ignore") as stream:
            return stream.read(MAX_BYTES).replace("\0", "").replace("\xa0", " ")
    except OSError as error:
        raise MastError(f"cannot be read: {error.strerror}", _PERMISSION_HINT, file=path) from error


def _is_generated_directory(file_names: list[str]) -> bool:
    """Return whether `file_names` identify a virtual environment, a cache or a results directory."""
    return (
        "pyvenv.cfg" in file_names
        or "CACHEDIR.TAG" in file_names
        or {"results.json", "junit.xml"} <= set(file_names)
    )


def _raise_listing_error(error: OSError) -> None:
    raise MastError(f"cannot be listed: {error.strerror}", _PERMISSION_HINT, file=error.filename)


@dataclass(frozen=True)
class DefinitionQuery:
    paths: Sequence[Path]
    exclude: Sequence[str] = ()
    changed: bool = False
    """Whether `paths` are the changed files of a commit, which need not contain a definition."""


@dataclass(frozen=True)
class LoadedDefinitions:
    systems: list[AgentSystem]
    errors: list[MastError]


def read_definitions(query: DefinitionQuery) -> LoadedDefinitions:
    """Load the systems under `query.paths`, collecting the errors of unreadable files.

    Raises MastError if no system can be loaded, unless `query.changed` is set and there are no errors.
    """
    loader = _DefinitionLoader(query)
    for path in query.paths:
        if not path_exists(path):
            raise MastError("does not exist", "Check the path.", file=path)
        loaded = loader.add_path(path, is_explicit=not query.changed)
        if not (loaded or query.changed or is_excluded(path, query.exclude)):
            raise MastError("contains no agent definition", _FORMATS_HINT, file=path)
    systems = loader.build_systems()
    # Deduplicate, because every file of a crew reports the error of the same invalid file.
    errors = list({str(error): error for error in loader.errors}.values())
    if not systems and errors:
        raise errors[0] if len(errors) == 1 else MastError("\n".join(map(str, errors)))
    if not systems and not query.changed:
        raise MastError(
            f"--exclude={','.join(query.exclude)} excludes every agent definition",
            "Remove or narrow a pattern.",
        )
    return LoadedDefinitions(systems, errors)


class _DefinitionLoader:
    def __init__(self, query: DefinitionQuery) -> None:
        self._exclude = query.exclude
        roots = [path for path in query.paths if not (query.changed and path.is_symlink())]
        self._loader = SourceLoader([Path(), *roots])
        self._systems_by_file: dict[tuple[ModuleType, SourceFile], list[AgentSystem]] = defaultdict(list)
        self._systems: dict[object, AgentSystem] = {}
        self._native_sources: dict[SourceFile, None] = {}
        self.errors: list[MastError] = []

    def add_path(self, path: Path, *, is_explicit: bool) -> list[AgentSystem | SourceFile | MastError]:
        """Load the files under `path` and return their systems, native-format files and errors.

        Native-format files are parsed later, in `build_systems`, because they may extend other systems.
        """
        loaded: list[AgentSystem | SourceFile | MastError] = []
        for file in find_candidate_files(path, self._exclude):
            try:
                loaded += self._add_file(file, is_explicit=is_explicit and file == path)
            except MastError as error:
                self.errors.append(error)
                loaded.append(error)
        return loaded

    def build_systems(self) -> list[AgentSystem]:
        self._discover_extensions()
        native_systems, extended_systems = [], set()
        for source in list(self._native_sources):
            try:
                base_systems = self._load_base_systems(source)
                native_systems += native.read_systems(source, self._loader, base_systems)
                extended_systems.update(base_systems)
            except MastError as error:
                self.errors.append(error)
        standalone_systems = [system for system in self._systems.values() if system not in extended_systems]
        return sorted(
            [*native_systems, *_merge_markdown_agents(standalone_systems)],
            key=lambda system: system.location.source.path,
        )

    def _add_file(self, file: Path, *, is_explicit: bool) -> Sequence[AgentSystem | SourceFile]:
        text = read_preview(file)
        if native.matches_format(file, text):
            source = self._loader.read_file(file)
            self._native_sources[source] = None
            return [source]
        readers = [reader for reader in _READERS if reader.matches_format(file, text)]
        if not readers and is_explicit and system_prompt.matches_explicit_file(file, text):
            readers = [system_prompt]
        # Only Python can define agents of several frameworks.
        readers = readers if file.suffix.lower() == ".py" else readers[:1]
        return [
            system
            for reader in readers
            for system in self._read_systems(reader, self._loader.read_file(file))
        ]

    def _read_systems(self, reader: ModuleType, source: SourceFile) -> list[AgentSystem]:
        if not self._systems_by_file[reader, source]:
            for index, system in enumerate(reader.read_systems(source, self._loader)):
                is_single_file = system.files == [source]
                key = (system.location, system.name, index if is_single_file else 0)
                system = self._systems.setdefault(key, system)
                for file in {source, *system.files}:
                    if file is source or file.path.suffix.lower() != ".py":
                        self._systems_by_file[reader, file].append(system)
        return self._systems_by_file[reader, source]

    def _load_base_systems(self, source: SourceFile) -> list[AgentSystem]:
        base_systems: list[AgentSystem] = []
        for path, location in native.get_base_paths(source, self._loader):
            systems: list[AgentSystem] = []
            if path_exists(path):
                self._loader.validate_reference(path, location)
                for item in self.add_path(path, is_explicit=True):
                    if isinstance(item, MastError):
                        # With an incomplete base, valid references would be reported as unknown agents.
                        raise item
                    systems += [item] if isinstance(item, AgentSystem) else []
            if not systems:
                hint = "Set adds_to to a definition file or directory, relative to this file."
                raise location.create_error(f"adds_to: there is no agent definition at '{path}'", hint)
            base_systems += systems
        return list(dict.fromkeys(base_systems))

    def _discover_extensions(self) -> None:
        """Add nearby native-format files whose `adds_to` covers a file that is already loaded."""
        files = [file.path for system in self._systems.values() for file in system.files]
        covered_paths = {ancestor for file in files for ancestor in (file.resolve(), *file.resolve().parents)}
        directories = dict.fromkeys(file.parent for file in files)
        for candidate in dict.fromkeys(
            nearby_file
            for directory in directories
            for nearby_file in self._loader.read_nearby_files(directory, YAML_SUFFIXES)
        ):
            with suppress(MastError):
                paths = native.get_base_paths(candidate, self._loader) if "adds_to" in candidate.text else []
                if any(path_exists(path) and path.resolve() in covered_paths for path, _ in paths):
                    self._native_sources[candidate] = None


def _merge_markdown_agents(systems: Iterable[AgentSystem]) -> list[AgentSystem]:
    """Merge the Markdown agents of each directory into one system."""
    merged: dict[object, AgentSystem] = {}
    for system in systems:
        key = system.location.source.path.parent if system.format == markdown.FORMAT else system
        if (target := merged.setdefault(key, system)) is not system:
            target.files += system.files
            target.agents += system.agents
            target.links += system.links
            target.references += system.references
    return list(merged.values())
