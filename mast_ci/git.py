"""The only module that runs git. It never modifies the user's working tree, index or refs."""

import os
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from pathlib import Path

from mast_ci.errors import MastError
from mast_ci.spawn_lock import SPAWN_LOCK
from mast_ci.wording import truncate_line

_REPOSITORY_OVERRIDE_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
"""Variables that a git hook sets, and that would redirect commands to its repository or index."""


class GitRepository:
    """The repository that contains a suite. Paths are relative to `root`."""

    def __init__(self, suite_directory: Path, environment: Mapping[str, str]) -> None:
        """Raise MastError if `suite_directory` is not in a repository, or git is not installed."""
        self._environment = {
            name: value for name, value in environment.items() if name not in _REPOSITORY_OVERRIDE_VARIABLES
        }
        self.root = self.suite_directory = suite_directory.resolve()
        self.root = Path(self.run_git("rev-parse", "--show-toplevel").rstrip("\n")).resolve()

    def run_git(self, *arguments: object, **variables: str) -> str:
        """Run git in `root` with the extra environment `variables`, and return its stdout."""
        return _run_git(self.root, arguments, self._environment | variables)

    def resolve_commit(self, ref: str) -> str:
        """Return the commit id of `ref`, or else of `origin/<ref>`, as CI clones have few local branches."""
        for name in (ref, f"origin/{ref}"):
            try:
                return self.run_git(
                    "rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{commit}}"
                ).strip()
            except MastError:
                continue
        remedy = f"Check the name, or fetch it first: git fetch --depth=1 origin {_format_refspec(ref)}"
        raise MastError(f"the repository has no commit '{truncate_line(ref, 100)}'", remedy)

    def list_parent_commits(self) -> list[str]:
        """Return the parents of HEAD. This also works in a shallow clone."""
        header = self.run_git("cat-file", "commit", "HEAD").partition("\n\n")[0]
        return [line.removeprefix("parent ") for line in header.splitlines() if line.startswith("parent ")]

    def find_merge_base(self, commit: str) -> str | None:
        """Return the merge base of HEAD and `commit`, or None if the clone's history does not contain it."""
        if commit in self.list_parent_commits():
            return commit
        try:
            return self.run_git("merge-base", "HEAD", commit).strip()
        except MastError:
            return None

    def read_file(self, commit: str, path: str) -> str | None:
        """Return the content of `path` in `commit`, or None if it does not exist."""
        try:
            return self.run_git("cat-file", "blob", f"{commit}:{path}")
        except MastError:
            return None

    def list_changed_paths(self, commit: str) -> list[str]:
        """Return the tracked files that differ between `commit` and the working tree, including deletions."""
        return self._list_paths("diff", "--name-only", "--no-renames", "--no-ext-diff", "-z", commit, "--")

    def list_untracked_paths(self) -> list[str]:
        """Return untracked paths, including ignored ones. A fully untracked directory is one entry."""
        paths = self._list_paths("ls-files", "--others", "--directory", "--no-empty-directory", "-z")
        return [path.rstrip("/") for path in paths]

    def list_uncommitted_paths(self) -> list[str]:
        """Return the untracked files that are not ignored."""
        return self._list_paths("ls-files", "--others", "--exclude-standard", "-z")

    def list_ignored_paths(self) -> list[str]:
        """Return the ignored paths. A fully ignored directory is one entry."""
        arguments = ("ls-files", "--others", "--ignored", "--exclude-standard", "--directory", "-z")
        return [path.rstrip("/") for path in self._list_paths(*arguments)]

    def list_submodules(self, commit: str) -> list[str]:
        entries = self._list_paths("ls-tree", "-r", "-d", "-z", commit)
        return [entry.partition("\t")[2] for entry in entries if entry.startswith("160000")]

    def list_symlinks(self) -> list[str]:
        entries = self._list_paths("ls-files", "--stage", "-z")
        return [entry.partition("\t")[2] for entry in entries if entry.startswith("120000")]

    def grep_files(self, commit: str, patterns: Sequence[str]) -> list[str]:
        """Return the text files in `commit` that match any of the extended regular expressions `patterns`."""
        try:
            matches = self._list_paths(
                "grep", "-lIzE", *(f"-e{pattern}" for pattern in patterns), commit, "--"
            )
        except MastError:
            return []
        return [path.removeprefix(f"{commit}:") for path in matches]

    def check_out_commit(
        self, commit: str, target: Path, select_path: Callable[[str], bool] | None = None
    ) -> None:
        """Check out `commit` into a new repository at `target`, or only the paths that `select_path` accepts.

        It shares objects through `alternates`, so deleting `target` leaves no state in this repository.
        """
        objects, shallow = (
            self.root / self.run_git("rev-parse", "--git-path", name).rstrip("\n")
            for name in ("objects", "shallow")
        )
        self.run_git("init", "-q", "--template=", target)
        git_directory = target / ".git"
        (git_directory / "objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")
        (git_directory / "HEAD").write_text(f"{commit}\n")
        if shallow.is_file():
            shutil.copy(shallow, git_directory)
        options = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", f"--work-tree={target}")
        index_file = str(git_directory / ("partial-index" if select_path else "index"))
        flags = (
            ("--reset", "--no-recurse-submodules")
            if select_path
            else ("--reset", "-u", "--no-recurse-submodules")
        )
        self.run_git(*options, "read-tree", *flags, commit, GIT_INDEX_FILE=index_file)
        if select_path:
            paths = filter(select_path, self._list_paths("ls-tree", "-rz", "--name-only", commit))
            for batch in batched(paths, 500, strict=False):
                self.run_git(*options, "checkout-index", "-f", "--", *batch, GIT_INDEX_FILE=index_file)

    def _list_paths(self, *arguments: str) -> list[str]:
        return [path for path in self.run_git(*arguments).split("\0") if path]


def _format_refspec(ref: str) -> str:
    name = truncate_line(ref, 100).removeprefix("origin/")
    return name if len(name) >= 40 and name.isalnum() else f"{name}:refs/remotes/origin/{name}"


def try_run_git(directory: Path, *arguments: str) -> str:
    """Return git's stdout without the trailing newline, or "" if git fails or is not installed."""
    try:
        return _run_git(directory, arguments, os.environ).removesuffix("\n")
    except MastError:
        return ""


def _run_git(directory: Path, arguments: Sequence[object], environment: Mapping[str, str]) -> str:
    """Run git in `directory` and return its stdout. Raise MastError if it cannot start or exits non-zero."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *map(str, arguments)]
    try:
        # With a new session, SIGINT from the terminal reaches only mast-ci, which then cleans up.
        with SPAWN_LOCK:
            process = subprocess.Popen(
                command,
                cwd=directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
    except OSError as error:
        remedy = "Install git. In CI, use an image that includes it, such as python:3.15. Slim images do not."
        raise MastError(f"git cannot be started: {error.strerror}", remedy) from error
    with process:
        stdout, error_output = process.communicate()
    if process.returncode:
        stderr = truncate_line(os.fsdecode(error_output).removeprefix("fatal: "), 200).rstrip(".")
        cause = f"git exited with status {process.returncode}: {stderr}"
        raise MastError(cause, "Run the gate in a clone of the repository.")
    return os.fsdecode(stdout)
