"""Classifies a project's files as manifests, untracked inputs or artifacts, and finds references to them."""

import os
import re
import time
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path, PurePosixPath

from mast_ci.git import GitRepository
from mast_ci.results.baselines import ORIGIN_FILE
from mast_ci.results.store import RESULTS_FILE

PYTHON_MANIFEST_GLOBS = (
    *("pyproject.toml", "setup.py", "setup.cfg", "*requirements*.txt", "*requirements*.in", "requirements/*"),
    *("reqs*.txt", "constraints*.txt"),
    *("uv.lock", "poetry.lock", "pdm.lock", "pylock*.toml", "pipfile", "pipfile.lock"),
)
RUNTIME_GLOBS = (".python-version", ".nvmrc", ".node-version", ".ruby-version", ".tool-versions")
CONTAINER_GLOBS = ("dockerfile*", "*.dockerfile", "containerfile*", "docker-compose*.y*ml", "compose.y*ml")
MANIFEST_GLOBS = (
    *PYTHON_MANIFEST_GLOBS,
    *RUNTIME_GLOBS,
    *CONTAINER_GLOBS,
    *("*.lock", "*.lockb", "*-lock.json", "*-lock.y*ml", "*.lockfile", "environment*.y*ml", "pixi.toml"),
    *("package.json", "npm-shrinkwrap.json", "deno.json", "go.mod", "go.sum", "cargo.toml", "gemfile"),
    *("pom.xml", "build.gradle*", "*.csproj", "composer.json"),
)
ENV_FILE_GLOBS = (".env", ".env.*", "*.env")
SOURCE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".go", ".so", ".jar"}

_DEPENDENCY_GLOBS = (".venv*", "venv", "node_modules", "vendor", "__pypackages__", ".env", ".env.*", ".pnp.*")
_ARTIFACT_GLOBS = (
    *("__pycache__", "*.py[co]", "*.egg-info", "*cache*", ".tox", ".nox", ".hypothesis", ".eggs"),
    *(".coverage*", "coverage*", "htmlcov", "junit*.xml", "*.log", "logs", "*.out", "*.tmp", "tmp", "*.pid"),
    *(".ds_store", ".idea", ".vscode", "*.swp", "*~", "*.orig", "*.bak"),
    *(".mast", "mast-results*", "mast-baseline*", "mast-insights*"),
)
_NON_EXECUTABLE_GLOBS = ("*.md", "*.rst", ".*ignore", "*.lock", "*-lock.*", ".github/*", ".gitlab-ci.yml")
"""Files that can mention another file without loading it."""
_MAX_DIRECTORY_ENTRIES = 5000


def filter_paths(paths: Iterable[str], globs: Iterable[str]) -> list[str]:
    """Return the `paths` that match any of `globs`, case-insensitively and from any directory level."""

    def list_suffixes(name: str) -> list[str]:
        parts = PurePosixPath(name.lower()).parts
        return ["/".join(parts[start:]) for start in range(len(parts))]

    return [
        name
        for name in paths
        if any(fnmatchcase(suffix, glob) for suffix in list_suffixes(name) for glob in globs)
    ]


def find_named_paths(command: str, directory: Path) -> set[Path]:
    """Return each token and Python module of `command` as a path in `directory`. It need not exist."""
    command = re.sub(r"\$\{?(?:MAST_PROJECT_DIR|PWD)\}?[\"']?/", "", command)
    quoted = re.findall(r"""["']([^"'\n]+)["']""", command)
    modules = [
        module.replace(".", "/")
        for match in re.findall(r"(?:-m|import|from) +(\w[\w.]*)|^(\w[\w.]*):\w", command, re.MULTILINE)
        for module in filter(None, match)
    ]
    tokens = {*quoted, *re.findall(r"[^\s;&|()<>\"'=:,]+", command), *modules}
    tokens.update(f"{module}.py" for module in modules)
    # A glob names the directory that contains its matches.
    names = (re.sub(r"/[^/]*[*?].*", "", token) for token in tokens if "\0" not in token)
    return {Path(os.path.normpath(directory / name)) for name in names}


class UntrackedFiles:
    """A snapshot of untracked files. Taken before the first run, it identifies the agent's output as
    artifacts.
    """

    def __init__(self, repository: GitRepository, output_directories: Iterable[Path]) -> None:
        """`output_directories` are those that mast-ci writes to."""
        self._repository = repository
        self._output_directories = {path.resolve() for path in output_directories} - {
            repository.suite_directory,
            *repository.suite_directory.parents,
        }
        self._start_time_ns = time.time_ns()
        self._initial_paths = set(repository.list_untracked_paths())

    def assume_committed(self, start_time_ns: int, uncommitted: Iterable[str]) -> None:
        """Treat `uncommitted` files as tracked, for a snapshot taken after runs that began at
        `start_time_ns`.
        """
        self._start_time_ns = start_time_ns
        new_paths = {str(path) for name in map(PurePosixPath, uncommitted) for path in (name, *name.parents)}
        self._initial_paths -= {
            name for name in new_paths if not _matches_any_glob(PurePosixPath(name).name, _DEPENDENCY_GLOBS)
        }

    def is_tracked_or_new(self, path: Path) -> bool:
        """Return whether `path` is tracked, or was created after the snapshot."""
        relative = path.relative_to(self._repository.root)
        return self._initial_paths.isdisjoint(map(str, (relative, *relative.parents)))

    def is_artifact(self, path: Path) -> bool:
        """Return whether `path` is generated output, and not an input of the agent."""
        relative = path.relative_to(self._repository.root)
        if _matches_any_glob(path.name, _DEPENDENCY_GLOBS) or (
            path.suffix in SOURCE_SUFFIXES and "__pycache__" not in path.parts
        ):
            return False
        if any(_matches_any_glob(part, _ARTIFACT_GLOBS) for part in relative.parts[-2:]):
            return True
        if any(
            directory.is_relative_to(path) or path.is_relative_to(directory)
            for directory in self._output_directories
        ):
            return True
        if any(any(path.glob(pattern)) for pattern in (RESULTS_FILE, f"*/{RESULTS_FILE}", ORIGIN_FILE)):
            return True
        return self.is_tracked_or_new(path) or self._is_modified_by_agent(path)

    def _is_modified_by_agent(self, path: Path) -> bool:
        """Return whether `path` was written during this job.

        A directory qualifies if each of its files has the suffix of a file that was written.
        """
        entries = islice(path.rglob("*"), _MAX_DIRECTORY_ENTRIES) if path.is_dir() else [path]
        files = [entry for entry in entries if entry.is_file()]
        written_suffixes = {file.suffix for file in files if file.stat().st_ctime_ns >= self._start_time_ns}
        return all(file.suffix in written_suffixes for file in files)


def build_reference_patterns(path: PurePosixPath) -> list[str]:
    """Return regular expressions, valid in git and Python, that match references to `path` in source code."""
    left_boundary, right_boundary = "(^|[^A-Za-z0-9_.-])", "($|[^A-Za-z0-9_-])"
    name = _escape_regex(path.name)
    # A name without a suffix may be an ordinary word, so match it only in a path or in quotes.
    patterns = (
        [f"{left_boundary}{name}{right_boundary}"]
        if path.suffix
        else [f"[/'\"]{name}[/'\"]", f"{left_boundary}{name}/"]
    )
    if path.suffix in SOURCE_SUFFIXES:
        stem = _escape_regex(path.parent.name if path.stem in ("__init__", "index") else path.stem)
        patterns += [
            f"(import|from|require|-m)[ (](.*[ ./'\"])?{stem}{right_boundary}",
            f"{left_boundary}{stem}:[A-Za-z_]",
        ]
    return patterns


def can_load_files(name: str) -> bool:
    return not (
        _matches_any_glob(name, _NON_EXECUTABLE_GLOBS)
        or _matches_any_glob(PurePosixPath(name).name, _NON_EXECUTABLE_GLOBS)
    )


def _escape_regex(text: str) -> str:
    return re.sub(r"[.*+?^$(){}|\[\\]", r"\\\g<0>", text).replace("\n", ".")


def _matches_any_glob(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), glob) for glob in globs)
