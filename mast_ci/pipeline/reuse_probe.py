"""Runs one trial live under `reuse`, since a reused response hides a lost API key or a short timeout."""

import os
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path

from mast_ci.config.loader import list_definition_files
from mast_ci.config.suite import Suite
from mast_ci.errors import MastError
from mast_ci.git import GitRepository
from mast_ci.pipeline.loop import TrialExecutor
from mast_ci.pipeline.reuse import ReuseStore
from mast_ci.results.comparison import ControlInfo
from mast_ci.results.runs import Run
from mast_ci.results.trials import TrialRequest
from mast_ci.wording import format_names

_DOCUMENT_SUFFIXES = (".md", ".mdx", ".rst")
"""A document can change only the content of a request, which reuse compares."""


class ReuseProbeExecutor:
    """A `TrialExecutor` that runs the first batch's slowest reusable trial live, before the others."""

    def __init__(self, executor: TrialExecutor, store: ReuseStore, notes: list[str]) -> None:
        """If reuse ends, the reason is appended to `notes`."""
        self._executor = executor
        self._store = store
        self._notes = notes
        self._is_probed = False

    def prepare_control(self) -> ControlInfo:
        return self._executor.prepare_control()

    def execute_trials(self, requests: Sequence[TrialRequest]) -> Iterator[tuple[TrialRequest, Run]]:
        probe = None if self._is_probed else self._select_probe(requests)
        self._is_probed = True
        if probe:
            requests = [request for request in requests if request != probe]
            for request, run in self._executor.execute_trials([replace(probe, response_source="live")]):
                yield request, run
                if reason := _describe_probe_failure(run):
                    name = format_names([run.scenario])
                    self._notes.append(f"Nothing was reused, since a live trial of {name} {reason}.")
                    requests = [replace(request, response_source="live") for request in requests]
        yield from self._executor.execute_trials(requests)

    def _select_probe(self, requests: Sequence[TrialRequest]) -> TrialRequest | None:
        """Prefer a trial that was healthy in the baseline, and then the highest latency of a model call."""
        originals = {
            request: run
            for request in requests
            if request.response_source == "reuse"
            and (run := self._store.get_run(request.key, request.number))
        }

        def get_priority(request: TrialRequest) -> tuple[bool, float]:
            run = originals[request]
            return not (run.faults or _describe_probe_failure(run)), (run.model_seconds or 0) / (
                run.model_calls or 1
            )

        return max(originals, key=get_priority, default=None)


def _describe_probe_failure(run: Run) -> str | None:
    if run.ending != "finished":
        return "crashed, timed out or ended in an error"
    return "had a model call that was refused or abandoned" if run.failed_model_calls else None


def may_have_code_changes(
    suite: Suite, commits: Set[str | None], ignored_directories: Sequence[Path]
) -> bool:
    """Return False only if the working tree equals all `commits`, apart from documents and scenario files."""
    ignored_paths = {
        path.resolve()
        for path in (*ignored_directories, *list_definition_files(suite) - {suite.document.path})
    } - {suite.directory.resolve(), *suite.directory.resolve().parents}
    try:
        repository = GitRepository(suite.directory, os.environ)
        names = repository.list_uncommitted_paths()
        for commit in commits:
            names += repository.list_changed_paths(repository.resolve_commit(commit or ""))
    except MastError:
        return True
    files = (repository.root / name for name in names)
    return any(
        file.suffix.lower() not in _DOCUMENT_SUFFIXES and ignored_paths.isdisjoint([file, *file.parents])
        for file in files
    )
