"""Detects isolation issues: paths through which the control could execute the candidate's code."""

import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from mast_ci.control.checkout import (
    INSTALL_TARGET_VARIABLES,
    SEARCH_PATH_VARIABLES,
    Checkout,
    find_default_python,
)
from mast_ci.control.project_files import SOURCE_SUFFIXES, UntrackedFiles
from mast_ci.results.comparison import IsolationIssue

SETUP_HINT = (
    "Set `control.setup` to the command that installs the agent, such as `pip install .` or `uv sync`."
)

_PYTHON_NAME_PATTERN = re.compile(r"(python|pypy)[\d.]*")
_PRINT_SYS_PATH_SCRIPT = "import json, sys; print(); print(json.dumps(sys.path))"
_PROBE_TIMEOUT_SECONDS = 60
_IGNORED_VARIABLES = ("_", "OLDPWD", "TMPDIR", "HOME")


def find_executables(checkout: Checkout, commands: str, variables: Mapping[str, str]) -> list[Path]:
    """Resolve each token of `commands` that is an executable on the PATH in `variables`."""
    tokens = dict.fromkeys(re.findall(r"[^\s;&|()<>\"'=]+", commands))
    names = (str(checkout.suite_directory / token) if "/" in token else token for token in tokens)
    return [
        Path(executable) for token in names if (executable := shutil.which(token, path=variables.get("PATH")))
    ]


def find_library_directories(checkout: Checkout, commands: str, variables: Mapping[str, str]) -> list[Path]:
    """Return `sys.path` of each Python interpreter in `commands`, and the NODE_PATH directories."""
    interpreters = [
        interpreter
        for path in find_executables(checkout, commands, variables)
        if (interpreter := _find_interpreter(path))
    ]
    directories = variables.get("NODE_PATH", "").split(os.pathsep)
    for python in dict.fromkeys(interpreters or filter(None, [find_default_python(variables)])):
        result = checkout.create_shell(variables, _PROBE_TIMEOUT_SECONDS).run_command(
            [python, "-B", "-c", _PRINT_SYS_PATH_SCRIPT]
        )
        with suppress(ValueError, IndexError):
            directories += json.loads(result.stdout.splitlines()[-1])
    return [
        checkout.suite_directory / path
        for path in dict.fromkeys(directories)
        if path and (checkout.suite_directory / path).is_dir()
    ]


class IsolationChecker:
    def __init__(
        self, checkout: Checkout, changed_paths: Sequence[str], untracked_files: UntrackedFiles
    ) -> None:
        self._checkout = checkout
        self._root = checkout.repository.root
        self._changed_paths = changed_paths
        self._untracked_files = untracked_files

    def check_variables(self, variables: Mapping[str, str]) -> Iterator[IsolationIssue]:
        for name, value in variables.items():
            for path in (
                self._checkout.find_working_tree_paths(value) if name not in _IGNORED_VARIABLES else ()
            ):
                if not self._resolve_candidate_path(path):
                    continue
                if name in SEARCH_PATH_VARIABLES or self._is_candidate_path(path):
                    remedy = f"Make `{name}` a relative path, or have `control.setup` create that path."
                    cause = f"the variable `{name}` points to this change's {self._format_path(path)}"
                    yield IsolationIssue(
                        cause=cause,
                        remedy=SETUP_HINT if name in ("PATH", *INSTALL_TARGET_VARIABLES) else remedy,
                    )

    def check_commands(self, commands: str, variables: Mapping[str, str]) -> Iterator[IsolationIssue]:
        for path in filter(self._is_candidate_path, self._checkout.find_working_tree_paths(commands)):
            cause = f"the agent command has an absolute path to this change's {self._format_path(path)}"
            yield IsolationIssue(
                cause=cause, remedy="Make that path relative to mast.yml, on the target branch."
            )
        for program in find_executables(self._checkout, commands, variables):
            if source := self._resolve_candidate_path(program) or self._find_copy_source(program):
                cause = (
                    f"the executable `{program.name}` comes from this change's {self._format_path(source)}"
                )
                yield IsolationIssue(cause=cause, remedy=SETUP_HINT)

    def check_source_files(self, commit: str) -> Iterator[IsolationIssue]:
        """Find source files in `commit` that reference a changed path, or its parent, by absolute path."""
        changed_paths = [self._root / changed_path for changed_path in self._changed_paths]
        for name in self._checkout.repository.grep_files(commit, [re.escape(str(self._root))]):
            paths = self._checkout.find_working_tree_paths(read_text_or_empty(self._checkout.root / name))
            for path in paths if PurePosixPath(name).suffix in SOURCE_SUFFIXES else ():
                if any(changed_path.is_relative_to(path) for changed_path in changed_paths):
                    cause = f"`{name}` has an absolute path to this change's {self._format_path(path)}"
                    yield IsolationIssue(cause=cause, remedy="Make that path relative, on the target branch.")

    def check_symlinks(self) -> Iterator[IsolationIssue]:
        for directory, directories, files in os.walk(self._checkout.root):
            for link in filter(Path.is_symlink, (Path(directory, name) for name in (*directories, *files))):
                if path := self._checkout.resolve_in_working_tree(link):
                    cause = f"the symlink `{link.name}` points to this change's {self._format_path(path)}"
                    yield IsolationIssue(
                        cause=cause, remedy="Make the symlink relative, or replace it with a copy."
                    )

    def check_libraries(self, directories: Sequence[Path]) -> Iterator[IsolationIssue]:
        project_names = set(self._read_project_names())
        for directory in directories:
            if path := self._resolve_candidate_path(directory):
                cause = (
                    f"the control imports from this change's {self._format_path(path)} (an editable install)"
                )
                yield IsolationIssue(cause=cause, remedy=SETUP_HINT)
            elif (
                not directory.resolve().is_relative_to(self._checkout.root)
                or "site-packages" in directory.parts
            ):
                for name in self._find_candidate_packages(directory, project_names):
                    cause = f"`{name}` was installed from this change, and the control would load it too"
                    yield IsolationIssue(cause=cause, remedy=SETUP_HINT)

    def _find_candidate_packages(self, directory: Path, project_names: set[str]) -> Iterator[str]:
        is_in_checkout = directory.resolve().is_relative_to(self._checkout.temporary_root)
        for entry in directory.glob("*"):
            name = re.split(r"-\d|\.(?:egg|dist)-", entry.name)[0]
            origin = entry / "direct_url.json" if entry.suffix == ".dist-info" else entry
            records_origin = (
                origin != entry or entry.suffix in (".pth", ".egg-link") or "__editable__" in name
            )
            is_project = (
                entry.suffix in (".dist-info", ".egg-info") and _normalize_package_name(name) in project_names
            )
            if (
                self._resolve_candidate_path(entry)
                or (
                    records_origin
                    and any(
                        map(
                            self._resolve_candidate_path,
                            self._checkout.find_working_tree_paths(unquote(read_text_or_empty(origin))),
                        )
                    )
                )
                or (is_project and not is_in_checkout)
            ):
                yield name
        for changed_path in self._changed_paths if not is_in_checkout else ():
            parts = PurePosixPath(changed_path).parts
            copies = (directory.joinpath(*parts[start:]) for start in range(len(parts)))
            yield from (changed_path for copy in copies if _is_copy(copy, self._root / changed_path))

    def _find_copy_source(self, program: Path) -> Path | None:
        if program.resolve().is_relative_to(self._checkout.temporary_root):
            return None
        return next(
            (
                self._root / changed_path
                for changed_path in self._changed_paths
                if _is_copy(program, self._root / changed_path)
            ),
            None,
        )

    def _read_project_names(self) -> Iterator[str]:
        for directory in (self._checkout.repository.suite_directory, self._root):
            with suppress(ValueError, AttributeError):
                manifest = tomllib.loads(read_text_or_empty(directory / "pyproject.toml"))
                for table in (manifest.get("project", {}), manifest.get("tool", {}).get("poetry", {})):
                    yield _normalize_package_name(str(table.get("name", "")))

    def _resolve_candidate_path(self, path: Path) -> Path | None:
        """Return the real path of `path` if it is in the working tree, outside any virtual environment.

        Such an environment is checked like any other: by the origin of its packages.
        """
        real_path = self._checkout.resolve_in_working_tree(path)
        directories = (real_path, *real_path.parents) if real_path else ()
        is_in_venv = any(
            self._root in directory.parents and (directory / "pyvenv.cfg").is_file()
            for directory in directories
        )
        return None if is_in_venv else real_path

    def _is_candidate_path(self, path: Path) -> bool:
        """Return whether `path` may contain the candidate's changes, unlike an artifact such as a log."""
        relative = path.relative_to(self._root)
        is_tracked = (self._checkout.root / relative).exists() or any(
            Path(changed_path).is_relative_to(relative) for changed_path in self._changed_paths
        )
        return is_tracked or path.suffix in SOURCE_SUFFIXES or not self._untracked_files.is_artifact(path)

    def _format_path(self, path: Path) -> str:
        return "working tree" if path == self._root else f"`{path.relative_to(self._root)}`"


def _find_interpreter(program: Path) -> str | None:
    """Return `program` if it is a Python interpreter, else the interpreter in its shebang line."""
    if _PYTHON_NAME_PATTERN.fullmatch(program.name):
        return str(program)
    with suppress(OSError), program.open("rb") as stream:
        line = os.fsdecode(stream.readline(500))
        tokens = line[2:].split() if line.startswith("#!") else []
        return next((token for token in tokens if _PYTHON_NAME_PATTERN.fullmatch(Path(token).name)), None)
    return None


def _is_copy(first: Path, second: Path) -> bool:
    with suppress(OSError):
        is_same_size = first.is_file() and 0 < first.stat().st_size == second.stat().st_size
        return is_same_size and first.read_bytes() == second.read_bytes()
    return False


def read_text_or_empty(file: Path) -> str:
    with suppress(OSError):
        return file.read_text("utf-8", "replace")
    return ""


def _normalize_package_name(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
