"""The journal of finished attempts for `--resume`, and the working tree state that invalidates it."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from threading import Lock

from mast_ci.errors import MastError
from mast_ci.evaluators.outcome import decide_outcome
from mast_ci.evaluators.protocol import EvaluatedAttempt
from mast_ci.files import MIB, compute_fingerprint
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.git import try_run_git
from mast_ci.results.record import Record
from mast_ci.results.store import RESULTS_FILE, find_stored_trace, to_json

JOURNAL_FILE = ".journal.jsonl"


MAX_HASHED_FILES = 5000
_SKIPPED_DIRECTORIES = {"node_modules", "venv", "__pycache__"}
_GENERATED_DIRECTORY_MARKERS = {RESULTS_FILE, "pyvenv.cfg"}
"""Files that identify a results directory or a virtual environment."""
_CODE_SUFFIXES = {".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".go", ".rs", ".java", ".j2", ".toml"}
_SOURCE_SUFFIXES = {*_CODE_SUFFIXES, ".md"}
_LOG_SUFFIXES = {".log", ".out"}

_IGNORED_VARIABLE_PATTERN = re.compile(
    r"\w*(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|KEY_ID|_PID|_SOCK|_SESSION|_SESSION_ID)"
    r"|_|PWD|OLDPWD|SHLVL|HOSTNAME|TMPDIR|COLUMNS|LINES|DISPLAY|STY|WINDOW(?:ID)?|PS\d|\w*COLOR\w*|\w*PAGER"
    r"|INVOCATION_ID|JOURNAL_STREAM|SECURITYSESSIONID|TRACEPARENT|GPG_TTY|PYTEST_CURRENT_TEST"
    r"|(?:GITHUB|ACTIONS|RUNNER|CI|GITLAB|BUILDKITE|CIRCLE|BUILD|MAST_JUDGE|MAST_CI)_\w+"
    r"|(?:SSH|TERM|TMUX|ITERM|KITTY|WEZTERM|WT_|XDG|DBUS|GNOME|VSCODE|DIRENV|__)\w*",
    re.IGNORECASE,
)
"""Secrets, of which not even a digest is stored, and variables of the terminal or CI session."""


class WorkingTreeState(Record):
    commit: str | None = None
    tracked: dict[str, str] = {}
    """The digest of each file that differs from `commit`, keyed by its path relative to the suite."""
    untracked: dict[str, str] = {}
    variables: dict[str, str] | None = None
    """The digest of each environment variable that the agent inherits."""

    def list_edits_since(self, previous: WorkingTreeState, artifacts: set[str]) -> list[str]:
        """Return the paths and variables edited since `previous`, excluding the agent's `artifacts`.

        A new untracked file counts only if it is source code, because agents also create files.
        """
        edits = _find_differing_keys(self.tracked, previous.tracked) | {
            name
            for name in _find_differing_keys(self.untracked, previous.untracked)
            if Path(name).suffix in _SOURCE_SUFFIXES
            or (name in previous.untracked and Path(name).suffix not in _LOG_SUFFIXES)
        }
        if self.variables is not None and previous.variables is not None:
            edits |= {f"${name}" for name in _find_differing_keys(self.variables, previous.variables)}
        return ["the commit"] if self.commit != previous.commit else sorted(edits - artifacts)

    def find_outputs_since(self, previous: WorkingTreeState) -> set[str]:
        """Return the untracked paths that an agent may have written: new files, and changed data files."""
        return {
            name
            for name in _find_differing_keys(self.untracked, previous.untracked)
            if name not in previous.untracked or Path(name).suffix not in _CODE_SUFFIXES
        }


class WorkingTree:
    def __init__(self, directory: Path, ignored_paths: Iterable[Path], variables: Mapping[str, str]) -> None:
        """`ignored_paths` do not belong to the agent. `variables` are those that it inherits, redacted."""
        self._variables = {
            ascii(name)[1:-1]: compute_fingerprint(ascii(value))
            for name, value in variables.items()
            if not _IGNORED_VARIABLE_PATTERN.fullmatch(name)
        }
        self._directory = directory.resolve()
        self._ignored_paths = {path.resolve() for path in ignored_paths} - {
            self._directory,
            *self._directory.parents,
        }

    def read_state(self) -> WorkingTreeState:
        head = try_run_git(self._directory, "rev-parse", "--show-toplevel", "HEAD")
        if not head:
            return WorkingTreeState(untracked=self._hash_files(self._walk_files()), variables=self._variables)
        repository_root, _, commit = head.rpartition("\n")
        status_output = try_run_git(
            Path(repository_root), "status", "--porcelain", "-z", "--no-renames", "-uall"
        )
        entries = [
            (entry[:2] == "??", Path(repository_root, entry[3:]))
            for entry in status_output.split("\0")
            if entry
        ]
        untracked = [*self._directory.glob(".env*"), *(file for is_new, file in entries if is_new)]
        generated_directories = {
            file.parent for file in untracked if file.name in _GENERATED_DIRECTORY_MARKERS
        } - {
            self._directory,
            Path(repository_root),
        }
        return WorkingTreeState(
            commit=commit,
            variables=self._variables,
            tracked=self._hash_files(file for is_new, file in entries if not is_new),
            untracked=self._hash_files(
                file
                for file in untracked
                if generated_directories.isdisjoint(file.parents)
                and not any(map(_is_skipped, file.relative_to(repository_root).parts[:-1]))
            ),
        )

    def list_own_logs(self, state: WorkingTreeState) -> list[str]:
        """Return the untracked files in `state` to which this process's stdout or stderr is redirected."""
        return [name for name in state.untracked if _is_own_log(self._directory / name)]

    def _walk_files(self) -> Iterator[Path]:
        for directory, subdirectories, files in os.walk(self._directory):
            current = Path(directory)
            if current != self._directory and (
                not _GENERATED_DIRECTORY_MARKERS.isdisjoint(files) or current in self._ignored_paths
            ):
                subdirectories.clear()
            else:
                subdirectories[:] = sorted(name for name in subdirectories if not _is_skipped(name))
                yield from (current / name for name in sorted(files))

    def _hash_files(self, files: Iterable[Path]) -> dict[str, str]:
        agent_files = (file for file in files if self._ignored_paths.isdisjoint([file, *file.parents]))
        return {
            ascii(os.path.relpath(file, self._directory))[1:-1]: _hash_file(file)
            for file in islice(agent_files, MAX_HASHED_FILES)
        }


def _is_own_log(file: Path) -> bool:
    """Return whether this process's stdout or stderr is redirected to `file`."""
    with suppress(OSError):
        return any(os.path.samestat(file.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def _is_skipped(directory: str) -> bool:
    return directory.startswith(".") or directory in _SKIPPED_DIRECTORIES


def _hash_file(file: Path) -> str:
    try:
        status = file.stat()
        if file.is_file() and status.st_size <= MIB:
            return hashlib.sha256(file.read_bytes()).hexdigest()[:32]
    except OSError:
        return "unreadable"
    return compute_fingerprint([status.st_size, status.st_mtime_ns])


def _find_differing_keys(first: dict[str, str], second: dict[str, str]) -> set[str]:
    return {name for name, _ in first.items() ^ second.items()}


class _JournalEntry(Record):
    version: int = FORMAT_VERSION
    tree: WorkingTreeState | None = None
    """The state of the working tree when the job started."""
    by_products: list[str] | None = None
    """Untracked files that the job or its agent wrote."""
    key: str | None = None
    evaluated: EvaluatedAttempt | None = None


class AttemptJournal:
    """Stores attempts before LLM judging. The judge's responses are restored from its own cache."""

    def __init__(self, output_directory: Path, resume: bool, tree: WorkingTree) -> None:
        self._file = output_directory / JOURNAL_FILE
        self._lock = Lock()
        self._working_tree = tree
        self._initial_state = tree.read_state()
        self._first_outputs: set[str] | None = None
        self._finished_attempts: dict[str, EvaluatedAttempt] = {}
        self.edited_paths: list[str] = []
        """The agent's files that changed since the previous job. Any change discards its attempts."""
        if resume and self._file.exists():
            self._load_entries(output_directory)
        if not self._finished_attempts:
            self._file.unlink(missing_ok=True)
            self._append_entry(_JournalEntry(tree=self._initial_state))
        if own_logs := tree.list_own_logs(self._initial_state):
            self._append_entry(_JournalEntry(by_products=own_logs))

    def get_attempt(self, key: str) -> EvaluatedAttempt | None:
        return self._finished_attempts.get(key)

    def add_attempt(self, key: str, evaluated: EvaluatedAttempt) -> None:
        with self._lock:
            entry = _JournalEntry(key=key, evaluated=evaluated)
            if self._first_outputs is None:
                self._first_outputs = self._working_tree.read_state().find_outputs_since(self._initial_state)
                entry.by_products = sorted(self._first_outputs)
            self._append_entry(entry)

    def record_final_artifacts(self) -> None:
        """Record the outputs of later trials: new files, and those named like an output of the first.

        Any other change may be an edit that was made while the job ran.
        """
        if self._first_outputs is None:
            return
        kinds = {(Path(name).parent, Path(name).suffix) for name in self._first_outputs}
        artifacts = [
            name
            for name in self._working_tree.read_state().find_outputs_since(self._initial_state)
            if name not in self._initial_state.untracked or (Path(name).parent, Path(name).suffix) in kinds
        ]
        with self._lock, suppress(MastError):
            if not self._first_outputs.issuperset(artifacts):
                self._append_entry(_JournalEntry(by_products=sorted(artifacts)))

    def _append_entry(self, entry: _JournalEntry) -> None:
        try:
            with self._file.open("ab") as stream:
                # The leading newline separates this entry from one that a killed job left incomplete.
                stream.write(f"\n{to_json(entry)}".encode(errors="backslashreplace"))
        except OSError as error:
            remedy = "Free some disk space, then run again with --resume."
            raise MastError(f"cannot be written: {error.strerror}", remedy, file=self._file) from error

    def _load_entries(self, output_directory: Path) -> None:
        previous, artifacts = None, set(self._working_tree.list_own_logs(self._initial_state))
        with self._file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, KeyError, TypeError):
                    entry = self._parse_entry(line)
                    previous = previous or entry.tree
                    artifacts.update(entry.by_products or ())
                    if entry.key and entry.evaluated and _is_resumable(entry.evaluated, output_directory):
                        self._finished_attempts[entry.key] = entry.evaluated
        self.edited_paths = self._initial_state.list_edits_since(previous, artifacts) if previous else []
        if self.edited_paths or not previous:
            self._finished_attempts.clear()

    def _parse_entry(self, line: bytes) -> _JournalEntry:
        data = json.loads(line)
        if data["version"] > FORMAT_VERSION:
            cause = f"has format version {data['version']}, but this mast-ci supports only {FORMAT_VERSION}"
            raise MastError(cause, "Upgrade mast-ci, or run without --resume.", file=self._file)
        return _JournalEntry.model_validate(data)


def _is_resumable(evaluated: EvaluatedAttempt, output_directory: Path) -> bool:
    """Return whether the attempt has a stored trace and did not end in an error."""
    return (
        decide_outcome(evaluated)[0] != "error"
        and find_stored_trace(output_directory, evaluated.attempt) is not None
    )
