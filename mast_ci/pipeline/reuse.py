"""Stores each trial's model calls for `reuse`, and looks up those of the baseline."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from mast_ci.agents.trial import TrialResult
from mast_ci.errors import MastError
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.gate.history import get_creation_time
from mast_ci.gate.renames import apply_renames
from mast_ci.proxy.recording import (
    MAX_RECORDED_CALLS,
    REUSE_SUFFIX,
    Recording,
    get_recording_path,
    load_recording,
    save_recording,
)
from mast_ci.proxy.reuse import ReuseBaseline, ValuesByLocation, collect_volatile_values
from mast_ci.proxy.volatile import VolatileValueScanner
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Attempt, RecordedGrade, Run
from mast_ci.results.store import find_stored_file
from mast_ci.stats.sequential_test import ScenarioKey

_MAX_COMPARED_TRIALS = 20
"""The number of one scenario's recordings that are compared to find its volatile values."""


class ReuseStore:
    """Until `index_baseline` is called, every trial runs live and is only recorded."""

    def __init__(self, output_directory: Path, project_directory: Path) -> None:
        self._output_directory = output_directory
        self._project_directory = project_directory
        self._runs: dict[ScenarioKey, dict[int, tuple[Run, Path]]] = {}
        self.source_ids: list[str] = []
        """Identifies the baselines that responses are taken from."""
        self.source_commits: set[str | None] = set()
        self._get_values = lru_cache(maxsize=64)(self._read_values)

    @property
    def has_recordings(self) -> bool:
        return bool(self._runs)

    def index_baseline(self, baseline: Baseline, candidate: Results) -> None:
        """Index the newest live recordings of each scenario, under the scenario and variant names of
        `candidate`.
        """
        sources = zip(baseline.results, baseline.directories, strict=True)
        for results, directory in sorted(
            sources, key=lambda source: get_creation_time(source[0]), reverse=True
        ):
            recordings: dict[ScenarioKey, dict[int, tuple[Run, Path]]] = {}
            for run in apply_renames(results, candidate)[0].runs:
                is_live = run.outcome in ("passed", "failed") and not (run.extra or run.reused_calls)
                if is_live and (file := find_stored_file(directory, run.recording)):
                    recordings.setdefault((run.scenario, run.variant), {})[run.trial] = run, file
            indexed_keys, self._runs = self._runs.keys(), recordings | self._runs
            self.source_ids += [f"{results.commit} {results.created}"] if recordings else []
            self.source_commits.update([results.commit] if recordings.keys() - indexed_keys else [])

    def get_run(self, key: ScenarioKey, number: int) -> Run | None:
        """Return the baseline run whose recording the trial would reuse."""
        entry = self._runs.get(key, {}).get(number)
        return entry[0] if entry else None

    def load_recording(self, key: ScenarioKey, number: int) -> ReuseBaseline:
        """Return the baseline's recording of a trial, or an empty one if it is missing or malformed."""
        with suppress(KeyError, MastError):
            return ReuseBaseline(load_recording(self._runs[key][number][1]), self._get_values(key))
        return ReuseBaseline()

    def save_recording(self, name: str, attempt: Attempt, result: TrialResult) -> Attempt:
        """Store the recording, and return `attempt` with its path and the baseline run's grade."""
        if attempt.reused_calls:
            run, _ = self._runs[attempt.scenario, attempt.variant][attempt.trial]
            attempt = attempt.model_copy(
                update={"reused_from": RecordedGrade(outcome=run.outcome, modes=sorted(run.modes))}
            )
        if attempt.ending == "untried" or not 0 < len(result.capture.reusable_calls) <= MAX_RECORDED_CALLS:
            return attempt
        recording = Recording(
            version=FORMAT_VERSION,
            scenario=attempt.scenario,
            variant=attempt.variant,
            trial=attempt.trial,
            outcome="unknown",
            user=result.user_turns or None,
            calls=result.capture.reusable_calls,
        )
        file = get_recording_path(self._output_directory, name).with_suffix(REUSE_SUFFIX)
        save_recording(recording, file)
        return attempt.model_copy(update={"recording": file.relative_to(self._output_directory).as_posix()})

    def _read_values(self, key: ScenarioKey) -> Sequence[ValuesByLocation]:
        scanner, values = VolatileValueScanner(self._project_directory), []
        for _, file in list(self._runs[key].values())[:_MAX_COMPARED_TRIALS]:
            with suppress(MastError):
                values.append(collect_volatile_values(load_recording(file), scanner))
        return values
