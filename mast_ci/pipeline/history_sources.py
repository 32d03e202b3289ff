"""Finds and reads the results files and label files that `insights` analyzes, skipping duplicates."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum
from pathlib import Path

from mast_ci.calibration.labels import read_labels
from mast_ci.config.policy_file import load_stored_policy
from mast_ci.errors import MastError
from mast_ci.files import compute_fingerprint
from mast_ci.insights.observations import (
    ObservedRun,
    RunHistory,
    build_label_observations,
    build_result_observations,
    get_exclusion_reason,
)
from mast_ci.insights.system_names import ResultsMetadata
from mast_ci.reports.scenarios import build_scenario_reports
from mast_ci.results.job_results import Results, Shard
from mast_ci.results.spec import SpecResults
from mast_ci.results.store import RESULTS_FILE, find_results, read_results_or_review

_UNDATED = datetime.min.replace(tzinfo=UTC)
_MAX_AMOUNT = 1e15


class _SkipReason(Enum):
    DUPLICATE_FILE = "Duplicate files count once"
    SPEC_RESULTS = "Results of `spec` contain no runs"
    DUPLICATE_LABEL = "Labels of traces that are already in the results count once"
    EMPTY_LABEL = "Labels with neither an outcome nor modes are not analyzed"


@dataclass(eq=False)
class HistorySource:
    """The runs and metadata of one results file or label file."""

    file: Path
    argument_path: Path
    runs: list[ObservedRun]
    system: str | None = None
    metadata: ResultsMetadata | None = None
    created: datetime = _UNDATED
    commit: str | None = None
    shard: Shard | None = None
    excluded_counts: Counter[str] = field(default_factory=Counter)
    fatal_modes: list[str] | None = None
    """The fatal modes of the policy that gated the results, if known."""


class HistorySourceReader:
    """Reads input files, skipping duplicates and adding a note to `history` for each kind of skip."""

    def __init__(self, history: RunHistory) -> None:
        self._history = history
        self._digests: set[str] = set()
        self._judged_trace_paths: set[str] = set()
        """The source trace paths of all results read so far."""
        self._skipped_counts = Counter[_SkipReason]()

    def read_sources(self, paths: Sequence[Path]) -> list[HistorySource]:
        files = [(file, path) for path in paths for file in _find_source_files(path)]
        results = [self._read_results_file(*pair) for pair in files if _is_results_file(pair[0])]
        label_files = [pair for pair in files if not _is_results_file(pair[0])]
        judged_paths = (
            {Path(name).resolve() for name in self._judged_trace_paths if "\0" not in name}
            if label_files
            else set()
        )
        sources = [*results, *(self._read_label_file(*pair, judged_paths) for pair in label_files)]
        self._history.notes += [
            f"{reason.value}: {count:,} skipped." for reason, count in self._skipped_counts.items()
        ]
        return [source for source in sources if source]

    def _register_content(self, content: object) -> bool:
        """Record the fingerprint of `content`, and return False if it is a duplicate."""
        digest = compute_fingerprint(content)
        if digest in self._digests:
            self._skipped_counts[_SkipReason.DUPLICATE_FILE] += 1
            return False
        self._digests.add(digest)
        return True

    def _read_results_file(self, file: Path, argument_path: Path) -> HistorySource | None:
        results = read_results_or_review(file)
        if isinstance(results, SpecResults):
            self._skipped_counts[_SkipReason.SPEC_RESULTS] += 1
            return None
        _validate_amounts(results, file)
        if not self._register_content(_build_deduplication_key(results)):
            return None
        self._history.modes |= results.modes
        self._judged_trace_paths.update(run.source for run in results.runs if run.source)
        runs = build_result_observations(results, file.as_posix(), _index_report_runs(results, file))
        created = results.created or _UNDATED
        metadata = ResultsMetadata(
            get_path_parts(file),
            results.name,
            results.commit,
            results.created.date() if results.created else None,
            frozenset(run.scenario for run in runs),
            is_shard=results.shard is not None,
        )
        return HistorySource(
            file,
            argument_path,
            runs,
            results.system,
            metadata,
            created.replace(tzinfo=created.tzinfo or UTC),
            results.commit,
            results.shard,
            Counter(filter(None, map(get_exclusion_reason, results.runs))),
            _read_fatal_modes(results, file),
        )

    def _read_label_file(
        self, file: Path, argument_path: Path, judged_paths: set[Path]
    ) -> HistorySource | None:
        labels = read_labels(file)
        if not self._register_content([label.model_dump(mode="json", exclude={"line"}) for label in labels]):
            return None
        included_labels = []
        for label in labels:
            if label.trace in judged_paths:
                self._skipped_counts[_SkipReason.DUPLICATE_LABEL] += 1
            elif label.passed is None and label.modes is None:
                self._skipped_counts[_SkipReason.EMPTY_LABEL] += 1
            else:
                included_labels.append(label)
        return HistorySource(
            file,
            argument_path,
            list(build_label_observations(included_labels, file.as_posix())),
            system=file.stem,
        )


def _find_source_files(path: Path) -> list[Path]:
    return sorted(find_results(path), key=get_natural_sort_key)


def get_natural_sort_key(file: Path) -> list[str]:
    """Return a key that sorts numbers in `file` by value, so that run-9 precedes run-10."""
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), part) for part in file.parts]


def _is_results_file(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def get_path_parts(path: Path) -> tuple[str, ...]:
    path = path.resolve()
    return (
        path.parent if path.name == RESULTS_FILE else path.with_name(path.stem) if path.is_file() else path
    ).parts


def _read_fatal_modes(results: Results, file: Path) -> list[str] | None:
    try:
        return load_stored_policy(results.policy, file).fatal if results.policy else None
    except MastError:
        # An unreadable stored policy does not invalidate the runs.
        return None


def _validate_amounts(results: Results, file: Path) -> None:
    amounts: dict[str, list[float]] = {
        "weight": [info.weight for info in results.scenarios],
        "tokens": [run.tokens or 0 for run in results.runs],
        "seconds": [run.seconds or 0 for run in results.runs],
    }
    for name, values in amounts.items():
        if not all(0 <= value <= _MAX_AMOUNT for value in values):
            raise MastError(f"'{name}' is out of range", "Write a number from 0 to 1e15.", file=file)


def _build_deduplication_key(results: Results) -> object:
    """Return a value that is equal for copied, re-gated and re-judged versions of `results`."""
    judged_files = all(run.source for run in results.runs) and results.commit
    runs = [
        (
            *(run.scenario, run.variant, run.trial, run.outcome, run.source, run.seconds, run.tokens),
            *(str(run.date), [(finding.mode, finding.step) for finding in run.findings]),
        )
        for run in results.runs
    ]
    return [results.system, results.commit, None if judged_files else str(results.created), runs]


def _index_report_runs(results: Results, file: Path) -> dict[int, int]:
    """Map the `id()` of each run in `results` to its number in `report.html`, if that file exists."""
    if not results.decision or not file.with_name("report.html").is_file():
        return {}
    runs = (run for scenario in build_scenario_reports(results) for run in scenario.runs)
    return {id(run): number for number, run in enumerate(runs, 1)}
