"""Resolves the workflow's `uses` reference: mast-ci's source repository, or a local copy of the Action."""

import gzip
import io
import json
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mast_ci.errors import MastError
from mast_ci.files import get_resource_directory
from mast_ci.git import try_run_git

LOCAL_ACTION = "./.github/actions/mast-ci"

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_BUNDLED_DIRECTORIES = ("policies", "report_templates", "action_files")
_REPOSITORY_ROOT_FILES = (
    *("action.yml", "action", "Dockerfile", ".dockerignore"),
    *("pyproject.toml", "README.md", "LICENSE"),
)
"""In a wheel, these are in the `action_files` directory."""
_REPOSITORY_URL = re.compile(
    r"(?:[\w+]+://)?(?:[^/]*@)?(?:www\.|ssh\.|codeload\.)?(?P<host>[\w.-]+)(?::\d+(?=/))?[:/]"
    r"(?P<name>[\w.-]+/[\w.-]+?)(?:\.git)?"
    r"(?:/(?:archive|zip|tar\.gz)/(?:refs/(?:heads|tags)/)?(?P<ref>[\w./-]+?)(?:\.zip|\.tar\.gz)?"
    r"|/releases/download/(?P<tag>[\w.-]+)/[^/]+)?/?"
)


@dataclass(frozen=True)
class ActionSource:
    uses: str
    note: str = ""


def parse_action_source(text: str) -> ActionSource:
    if text.strip().lower() == "local":
        return ActionSource(LOCAL_ACTION)
    if not re.fullmatch(r"[\w.-]+/[\w./-]+@[\w./+-]+|\./[\w./-]*", text.strip()):
        raise MastError(
            f"--action has the invalid value {text!r}", "Use the form acme/mast-ci@v1, or `local`."
        )
    return ActionSource(text.strip())


def detect_action_source(project_root: Path) -> ActionSource:
    """Return the repository that mast-ci was installed from, or else the local Action.

    A workflow can use only Actions on github.com or on its own Enterprise server.
    """
    project_remote = _REPOSITORY_URL.fullmatch(try_run_git(project_root, "config", "remote.origin.url"))
    hosts = {"github.com", project_remote["host"].lower() if project_remote else ""}
    for url, commit, subdirectory, note in _iter_install_origins():
        match = _REPOSITORY_URL.fullmatch(url)
        if match and match["host"].lower() in hosts and (ref := commit or match["ref"] or match["tag"]):
            name = match["name"]
            access_note = f"If {name} is private, allow access to it under its Settings > Actions > General."
            return ActionSource(f"{name}/{subdirectory}".rstrip("/") + f"@{ref}", note + access_note)
    return ActionSource(LOCAL_ACTION)


def _iter_install_origins() -> Iterator[tuple[str, str, str, str]]:
    """Yield (URL, commit, the Action's subdirectory, note for the user) for each candidate repository."""
    distribution = next(iter(distributions(name="mast-ci")), None)
    origin = json.loads((distribution and distribution.read_text("direct_url.json")) or "{}")
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id", "")
    subdirectory = origin.get("subdirectory", "")
    if not url.startswith("file:"):
        yield url, commit, subdirectory, ""
        return
    clone = Path(url2pathname(urlsplit(url).path), subdirectory)
    commit = commit or try_run_git(clone, "rev-parse", "--verify", "-q", "HEAD")
    # A directory inside an unrelated repository is not a clone of mast-ci.
    if not (commit and try_run_git(clone, "ls-tree", commit, "action.yml")):
        return
    remote_branches = try_run_git(
        clone, "branch", "--remotes", "--contains", commit, "--format=%(refname:lstrip=2)"
    )
    pushed_remotes = {branch.partition("/")[0] for branch in remote_branches.split()}
    remotes = try_run_git(clone, "remote").split()
    for remote in sorted(remotes, key=lambda name: (name not in pushed_remotes, name != "origin")):
        note = "" if remote in pushed_remotes else f"Push commit {commit[:7]} of {clone} to {remote} first. "
        url = try_run_git(clone, "config", f"remote.{remote}.url")
        yield url, commit, try_run_git(clone, "rev-parse", "--show-prefix"), note


def build_local_action_files(root: Path) -> dict[Path, bytes]:
    """Return the local Action's files: `action.yml`, an archive of mast-ci, and a script to extract it."""
    source_files, directory = _collect_source_files(), root / LOCAL_ACTION
    return {
        directory / "action.yml": source_files["action.yml"].read_bytes(),
        directory / "action" / "start.sh": Path(__file__).with_name("unpack_action.sh").read_bytes(),
        directory / "mast-ci.tar.gz": _build_archive(source_files),
        directory / ".gitignore": b"# The archive must be committed, even where archives are ignored.\n!*\n",
    }


def _collect_source_files() -> dict[str, Path]:
    """Map each path in mast-ci's repository layout to the installed file."""
    root_files_directory = (
        _PACKAGE_DIRECTORY / "action_files"
        if (_PACKAGE_DIRECTORY / "action_files").is_dir()
        else _PACKAGE_DIRECTORY.parent
    )
    locations = {name: root_files_directory / name for name in _REPOSITORY_ROOT_FILES}
    locations |= {name: get_resource_directory(name) for name in ("policies", "report_templates")}
    locations |= {
        f"mast_ci/{entry.name}": entry
        for entry in _PACKAGE_DIRECTORY.iterdir()
        if entry.name not in _BUNDLED_DIRECTORIES
    }
    return {
        (name / file.relative_to(location)).as_posix(): file
        for name, location in locations.items()
        for file in (location, *location.rglob("*"))
        if file.is_file() and file.suffix != ".pyc"
    }


def _build_archive(files: dict[str, Path]) -> bytes:
    """Build a reproducible tar.gz of `files`, without timestamps or owners."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, file in sorted(files.items()):
            entry, data = tarfile.TarInfo(name), file.read_bytes()
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return gzip.compress(buffer.getvalue(), mtime=0)
