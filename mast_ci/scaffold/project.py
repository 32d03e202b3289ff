"""Detects a project's layout, dependency installation command and runtime version from its files."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from mast_ci.errors import MastError
from mast_ci.files import MIB, read_text
from mast_ci.git import try_run_git
from mast_ci.json_values import get_nested

_NODE_LOCKFILES = {"package-lock.json": "npm", "pnpm-lock.yaml": "pnpm", "yarn.lock": "yarn"}
_NODE_FILES = (*_NODE_LOCKFILES, "package.json")
_NODE_INSTALL_COMMANDS = {
    "npm": "npm ci",
    "pnpm": "pnpm install --frozen-lockfile",
    "yarn": "yarn install --frozen-lockfile",
}
_SCRIPT_BLOCK = re.compile(r"(?m)^# /// script\n((?:#(?: .*)?\n)*?)# ///$")
_NODE_COMMAND = re.compile(r"\s*(?:node|npx|npm|pnpm|yarn|tsx|ts-node)\s")
_PYTHON_PIN_PATTERNS = {
    ".python-version": r"(?m)^\s*(?:cpython[-@]|python)?(3\.\d+(?:\.\d+)?)",
    ".tool-versions": r"(?m)^python\s+(3\.\d+(?:\.\d+)?)",
    "runtime.txt": r"python-(3\.\d+)",
    ".venv/pyvenv.cfg": r"(?m)^version(?:_info)?\s*=\s*(3\.\d+)",
}
_NODE_PIN_FILES = (".nvmrc", ".node-version")
DEFAULT_NODE_VERSION = "26"
_FRONTEND_BUILD = re.compile(r"\b(?:next|vite|nuxt|astro|remix|react-router|react-scripts) build\b")
_VERSION_CLAUSE = re.compile(r"(===?|!=|~=|<=?|>=?|\^|~)?\s*([0-9]+(?:\.[0-9]+)*)")
_LATEST_PATCH = 99
"""Stands for the newest patch release, which setup-python installs for a version such as 3.15."""


@dataclass(frozen=True)
class DependencySetup:
    """How a workflow installs the agent's dependencies."""

    tool: str = "pip"
    """pip, uv, poetry, npm, pnpm or yarn."""
    command: str | None = None
    directory: str = "."
    """The working directory of `command`. Like `manifest`, it is relative to the repository root."""
    manifest: str | None = None
    """The file that lists the dependencies."""
    python_version: str | None = None
    """The agent's Python version. None for a Node agent."""
    node_version: str = DEFAULT_NODE_VERSION
    """A version or range for setup-node."""
    node_version_file: str | None = None
    """The file that pins the version of Node.js, which replaces `node_version`."""
    build_command: str | None = None
    """Runs after `command`, in the same directory."""
    global_package: str | None = None
    """The npm package of a coding agent, which both sides share."""


@dataclass(frozen=True)
class ProjectLayout:
    suite_directory: Path
    root: Path
    """The repository root, which contains the workflows."""
    default_branch: str
    dependencies: DependencySetup

    @property
    def suite_path(self) -> str:
        return self.suite_directory.resolve().relative_to(self.root.resolve()).as_posix()

    @property
    def control_setup(self) -> str | None:
        """The command that installs the dependencies in the control's checkout, from the suite directory."""
        command, directory = self.dependencies.command, self.dependencies.directory
        if command and self.dependencies.tool == "uv":
            command += " --active"
        if command and self.dependencies.build_command:
            command += f" && {self.dependencies.build_command}"
        if command and directory != self.suite_path:
            return f"cd {shlex.quote(os.path.relpath(directory, self.suite_path))} && {command}"
        return command


def inspect_project(
    directory: Path, agent_command: str | None, agent_file: str = "", global_package: str | None = None
) -> ProjectLayout:
    """Detect the layout of the project whose suite is in `directory`.

    `agent_file` is relative to `directory`, and may be in a subproject with its own dependencies. A coding
    agent needs only its `global_package`.
    """
    absolute_directory = directory.resolve()
    existing_directory = next(
        ancestor for ancestor in (absolute_directory, *absolute_directory.parents) if ancestor.is_dir()
    )
    git_root = try_run_git(existing_directory, "rev-parse", "--show-toplevel")
    root = (
        Path(git_root).resolve()
        if git_root and absolute_directory.is_relative_to(Path(git_root).resolve())
        else absolute_directory
    )
    agent_directory = absolute_directory / Path(agent_file).parent
    directories = [
        ancestor for ancestor in (agent_directory, *agent_directory.parents) if ancestor.is_relative_to(root)
    ]
    if global_package:
        dependencies = DependencySetup("npm", global_package=global_package)
    elif re.search(r"\.[cm]?[jt]s$", agent_file):
        dependencies = _detect_node_dependencies(directories, needs_frontend=False)
    else:
        dependencies = _detect_dependencies(directories, agent_command, is_python=agent_file.endswith(".py"))
    if agent_file.endswith(".py") and not dependencies.command:
        dependencies = (
            _detect_script_dependencies(absolute_directory / agent_file, directories) or dependencies
        )
    return ProjectLayout(directory, root, _detect_default_branch(existing_directory), dependencies)


def _detect_default_branch(directory: Path) -> str:
    if remote_head := try_run_git(directory, "symbolic-ref", "--short", "refs/remotes/origin/HEAD"):
        return remote_head.removeprefix("origin/")
    branches = try_run_git(directory, "branch", "--list", "--format=%(refname:short)").split()
    conventional_branches = [name for name in ("main", "master") if name in branches]
    # Before the first commit, `git branch --list` omits the checked-out branch.
    sole_branch = try_run_git(directory, "branch", "--show-current") if len(branches) <= 1 else ""
    return next(iter(conventional_branches), sole_branch or "main")


def _detect_dependencies(
    directories: list[Path], agent_command: str | None, *, is_python: bool
) -> DependencySetup:
    """Return the setup of the nearest manifest, preferring Python within one directory.

    `directories` run from the agent's directory up to the repository root.
    """
    if _NODE_COMMAND.match(agent_command or ""):
        return _detect_node_dependencies(directories)
    python_setup = None
    for index, directory in enumerate(directories):
        if python_setup := _detect_python_dependencies(directories[index:]):
            break
        if not is_python and any((directory / name).exists() for name in _NODE_FILES):
            return _detect_node_dependencies(directories)
    requirement = next(filter(None, map(_read_python_requirement, directories)), "")
    return replace(
        python_setup or DependencySetup(),
        python_version=_select_python_version(directories, requirement),
    )


def _read_nearest_file(directories: list[Path], name: str) -> str:
    return next(filter(None, (read_text_or_empty(directory / name) for directory in directories)), "")


def _select_python_version(directories: list[Path], requirement: str) -> str:
    """Return the agent's Python version for the workflow.

    A pin file in `directories` takes precedence. Otherwise it is the version that satisfies `requirement` and
    is nearest to the `python3` on PATH, which runs the agent locally and can be older than mast-ci's own.
    """
    for name, pattern in _PYTHON_PIN_PATTERNS.items():
        if pin := re.search(pattern, _read_nearest_file(directories, name)):
            return pin[1]
    local_minor = _detect_local_minor_version()
    specifier_sets = [_parse_specifiers(alternative) for alternative in requirement.split("||")]
    for minor in sorted(range(7, 30), key=lambda minor: (abs(minor - local_minor), -minor)):
        if any(f"3.{minor}.{_LATEST_PATCH}" in specifiers for specifiers in specifier_sets):
            return f"3.{minor}"
    exact_version = re.search(r"3\.\d+(?:\.\d+)?", requirement)
    return exact_version[0] if exact_version else f"3.{local_minor}"


def _detect_local_minor_version() -> int:
    """Return the minor version of the `python3` on PATH, or of this interpreter if that fails."""
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.run(["python3", "--version"], capture_output=True, timeout=10).stdout
        if version := re.match(rb"Python 3\.(\d+)", output):
            return int(version[1])
    return sys.version_info.minor


def _parse_specifiers(requirement: str) -> SpecifierSet:
    """Parse a `requirement` in PEP 440 or Poetry notation, ignoring text that is not a version clause."""
    clauses = []
    for operator, version in _VERSION_CLAUSE.findall(requirement):
        if operator in ("<", "<=", ">", ">="):
            clauses.append(operator + version)
        elif operator in ("^", "~", "~="):
            prefix_length = {"^": 1, "~": 2, "~=": max(1, version.count("."))}[operator]
            clauses += [f">={version}", f"=={'.'.join(version.split('.')[:prefix_length])}.*"]
        else:
            clauses.append(f"{'!=' if operator == '!=' else '=='}{version}.*")
    return SpecifierSet(",".join(clauses))


def _detect_script_dependencies(script: Path, directories: list[Path]) -> DependencySetup | None:
    """Return the setup for the inline `# /// script` metadata of `script`, if it has any."""
    if not (block := _SCRIPT_BLOCK.search(read_text_or_empty(script).replace("\r\n", "\n"))):
        return None
    settings = _parse_toml(re.sub(r"(?m)^# ?", "", block[1]), script)
    python_version = _select_python_version(directories, str(settings.get("requires-python", "")))
    if not settings.get("dependencies"):
        return DependencySetup(python_version=python_version)
    command = f"pip install uv && uv pip install -r {shlex.quote(f'./{script.name}')}"
    return replace(
        _build_dependency_setup(script, directories[-1], "pip", command), python_version=python_version
    )


def _detect_node_dependencies(directories: list[Path], *, needs_frontend: bool = True) -> DependencySetup:
    """Return the setup for Node.js. The build of a web frontend is omitted unless `needs_frontend` is set."""
    setup, root = _detect_node_installation(directories), directories[-1]
    manifests = {directory: _read_package_manifest(directory) for directory in directories}
    # A workspace's own build script also builds the packages that the agent's package imports.
    for directory in (root / setup.directory, *directories):
        if script := get_nested(manifests[directory], "scripts", "build"):
            command, path = f"{setup.tool} run build", os.path.relpath(directory, root / setup.directory)
            if needs_frontend or not _FRONTEND_BUILD.search(str(script)):
                setup = replace(
                    setup, build_command=command if path == "." else f"(cd {shlex.quote(path)} && {command})"
                )
            break
    for file in (directory / name for directory in directories for name in _NODE_PIN_FILES):
        if read_text_or_empty(file).strip():
            return replace(setup, node_version_file=file.relative_to(root).as_posix())
    if pin := re.search(r"(?m)^node(?:js)?\s+(\d[\d.]*)", _read_nearest_file(directories, ".tool-versions")):
        return replace(setup, node_version=pin[1])
    requirements = (
        get_nested(item, key, "node") for item in manifests.values() for key in ("volta", "engines")
    )
    return replace(setup, node_version=_select_node_version(str(next(filter(None, requirements), ""))))


def _select_node_version(requirement: str) -> str:
    """Return the default version if the semver range `requirement` allows it, and otherwise the range."""
    latest_release = f"{DEFAULT_NODE_VERSION}.{_LATEST_PATCH}.0"
    is_allowed = any(latest_release in _parse_specifiers(item) for item in requirement.split("||"))
    return DEFAULT_NODE_VERSION if is_allowed else requirement.strip()


def _read_package_manifest(directory: Path) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(read_text_or_empty(directory / "package.json"))
    return None


def _detect_node_installation(directories: list[Path]) -> DependencySetup:
    for names in (_NODE_LOCKFILES, ["package.json"]):
        for file in (
            directory / name for directory in directories for name in names if (directory / name).exists()
        ):
            tool = _NODE_LOCKFILES.get(file.name)
            return _build_dependency_setup(
                file, directories[-1], tool or "npm", _NODE_INSTALL_COMMANDS.get(tool or "", "npm install")
            )
    return DependencySetup("npm")


def _detect_python_dependencies(directories: list[Path]) -> DependencySetup | None:
    """Return the setup for the Python manifest in `directories[0]`, if it has one."""
    directory, root, settings = directories[0], directories[-1], _read_pyproject(directories[0])
    workspaces = [
        ancestor for ancestor in directories if "project" in settings and _has_uv_workspace(ancestor)
    ]
    for lockfile in (
        ancestor / "uv.lock" for ancestor in (directory, *workspaces) if (ancestor / "uv.lock").exists()
    ):
        workspace_option = "" if lockfile.parent == directory else " --all-packages"
        return _build_dependency_setup(lockfile, root, "uv", f"uv sync --locked{workspace_option}")
    if (directory / "poetry.lock").exists():
        return _build_dependency_setup(directory / "poetry.lock", root, "poetry", "poetry install")
    if (directory / "requirements.txt").exists():
        editable_option = " -e ." if (directory / "src").is_dir() and _is_package(directory, settings) else ""
        return _build_dependency_setup(
            directory / "requirements.txt", root, "pip", f"pip install -r requirements.txt{editable_option}"
        )
    manifest = directory / ("pyproject.toml" if settings else "setup.py")
    if get_nested(settings, "tool", "poetry"):
        return _build_dependency_setup(manifest, root, "poetry", "poetry install")
    if _is_package(directory, settings):
        return _build_dependency_setup(manifest, root, "pip", "pip install -e .")
    if "project" in settings:
        # pip cannot install a project's dependencies without the project.
        return _build_dependency_setup(
            manifest, root, "pip", "pip install uv && uv pip install -r pyproject.toml"
        )
    return None


def _is_package(directory: Path, settings: dict[str, Any]) -> bool:
    """Return whether pip can install `directory` as a package.

    setuptools' automatic discovery rejects a flat layout with several modules, or with a `scenarios`
    directory.
    """
    backend = str(get_nested(settings, "build-system", "build-backend") or "setuptools")
    has_explicit_layout = get_nested(settings, "tool", "setuptools") or not backend.startswith("setuptools")
    return (directory / "setup.py").exists() or bool(
        "project" in settings and (has_explicit_layout or (directory / "src").is_dir())
    )


def _has_uv_workspace(directory: Path) -> bool:
    return bool(get_nested(_read_pyproject(directory), "tool", "uv", "workspace"))


def _build_dependency_setup(manifest: Path, root: Path, tool: str, command: str) -> DependencySetup:
    relative_path = manifest.relative_to(root)
    return DependencySetup(tool, command, relative_path.parent.as_posix(), relative_path.as_posix())


def _read_python_requirement(directory: Path) -> str:
    settings = _read_pyproject(directory)
    requirement = get_nested(settings, "project", "requires-python") or get_nested(
        settings, "tool", "poetry", "dependencies", "python"
    )
    setuptools_config = "\n".join(read_text_or_empty(directory / name) for name in ("setup.cfg", "setup.py"))
    legacy_match = re.search(r"python_requires *= *[\"']?([^\"'\n]+)", setuptools_config)
    return str(requirement or (legacy_match[1] if legacy_match else ""))


def _read_pyproject(directory: Path) -> dict[str, Any]:
    return _parse_toml(read_text_or_empty(directory / "pyproject.toml"), directory / "pyproject.toml")


def _parse_toml(text: str, file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "Fix the syntax. `init` reads the project's dependencies from this file."
        raise MastError(f"is not TOML: {error}", hint, file=file) from error


def read_text_or_empty(file: Path) -> str:
    """Return the text of `file`, or an empty string if it is missing, too large or binary."""
    with suppress(MastError):
        return read_text(file, MIB) if file.is_file() else ""
    return ""
