"""Combines results files and label files into one `RunHistory`, counting each run once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from mast_ci.config.policy_file import DEFAULT_PRESET, load_policy
from mast_ci.errors import MastError
from mast_ci.insights.observations import (
    ObservedRun,
    RunHistory,
    get_observed_modes,
    infer_assessed_modes,
)
from mast_ci.insights.system_names import infer_system_names, shorten_paths
from mast_ci.pipeline.history_sources import (
    HistorySource,
    HistorySourceReader,
    get_natural_sort_key,
    get_path_parts,
)
from mast_ci.results.baselines import ORIGIN_FILE
from mast_ci.results.insights import InsightResults
from mast_ci.results.runs import Run
from mast_ci.results.store import find_stored_trace
from mast_ci.taxonomy import Mode
from mast_ci.wording import format_count, join_with_and


@dataclass(frozen=True)
class HistoryQuery:
    paths: Sequence[Path]
    since: date | None = None
    until: date | None = None
    compare: bool = False
    """Whether to treat each of `paths` as a separate system."""
    variants: Sequence[str] = ()
    """The variant names in `mast.yml` order, whose first is the reference. Results sort them by name."""
    fatal_modes: Sequence[str] | None = None
    """The fatal modes of the policy in `mast.yml`. None if there is no `mast.yml`."""


def load_history(query: HistoryQuery) -> RunHistory:
    """Load the runs that `query` selects. Raises MastError if there are none."""
    history = RunHistory()
    sources = _drop_merged_shards(HistorySourceReader(history).read_sources(query.paths), history)
    _assign_system_names(sources, query.compare)
    runs = [run for source in _sort_chronologically(sources) for run in source.runs]
    if excluded_counts := sum((source.excluded_counts for source in sources), Counter[str]()):
        details = join_with_and(
            f"{run_count:,} as {reason}" for reason, run_count in sorted(excluded_counts.items())
        )
        history.notes.append(f"Excluded runs that are not independent samples: {details}.")
    history.runs = _filter_by_date(runs, query, history)
    if not history.runs:
        hint = "Pass results of `run` or `judge`, or label files with outcomes or modes."
        if runs:
            hint = f"Widen --since and --until: {_format_date_range(runs)}."
        raise MastError("RESULTS contain no runs to analyze", " ".join([*history.notes, hint]))
    infer_assessed_modes(history)
    history.fatal_modes = _get_policy_fatal_modes(sources, query)
    observed_systems = {run.system for run in history.runs}
    declared_systems = dict.fromkeys(run.system for source in sources for run in source.runs)
    history.systems = [
        name for name in dict.fromkeys([*query.variants, *declared_systems]) if name in observed_systems
    ]
    for mode in get_observed_modes(history.runs):
        history.modes.setdefault(mode, Mode(mode, "", "", ""))
    return history


def resolve_example_traces(insights: InsightResults) -> None:
    """Make each example's trace path relative to the working directory, or None if the file is missing."""
    for example in (example for item in insights.backlog for example in item.examples):
        if example.trace and not example.line:
            directory = Path(example.file).parent
            run = Run(scenario="", trial=0, outcome="unknown", trace=example.trace)
            example.trace = (
                (directory / example.trace).as_posix() if find_stored_trace(directory, run) else None
            )


def _get_policy_fatal_modes(sources: Sequence[HistorySource], query: HistoryQuery) -> set[str]:
    """Return the fatal modes of `mast.yml` and of the latest results, or else of the default preset."""
    stored = [
        source.fatal_modes for source in _sort_chronologically(sources) if source.fatal_modes is not None
    ]
    if not stored and query.fatal_modes is None:
        return set(load_policy(DEFAULT_PRESET, Path()).fatal)
    return set(query.fatal_modes or ()).union(*stored[-1:])


def _drop_merged_shards(sources: list[HistorySource], history: RunHistory) -> list[HistorySource]:
    """Remove shards whose merged results, which have the first shard's commit and time, are in `sources`."""
    unsharded_keys = {
        (source.commit, source.created) for source in sources if source.metadata and not source.shard
    }
    merged_suites = {
        (shard_source.commit, shard_source.shard.suite)
        for shard_source in sources
        if shard_source.shard and (shard_source.commit, shard_source.created) in unsharded_keys
    }
    remaining = [
        source
        for source in sources
        if not source.shard or (source.commit, source.shard.suite) not in merged_suites
    ]
    if dropped_count := len(sources) - len(remaining):
        history.notes.append(
            f"Shards that are included in merged results count once: {dropped_count:,} skipped."
        )
    return remaining


def _assign_system_names(sources: Sequence[HistorySource], compare: bool) -> None:
    inferred_names = infer_system_names(
        [
            candidate.metadata
            for candidate in sources
            if candidate.metadata and candidate.runs and not candidate.system
        ]
    )
    argument_names = (
        shorten_paths([get_path_parts(source.argument_path) for source in sources]) if sources else []
    )
    for source, argument in zip(sources, argument_names, strict=True):
        for run in source.runs:
            if compare:
                run.system = f"{argument} ({run.system})" if run.system else argument
            elif not run.system:
                run.system = source.system or (inferred_names[source.metadata] if source.metadata else "")


def _sort_chronologically(sources: Sequence[HistorySource]) -> list[HistorySource]:
    """Sort `sources` by creation time, or by path if they were fetched from CI.

    Fetched paths follow commit order, which stays correct when an old commit is run again.
    """
    is_fetched = all(source.file.with_name(ORIGIN_FILE).is_file() for source in sources)
    if is_fetched and len({source.file.resolve().parent.parent for source in sources}) == 1:
        return sorted(sources, key=lambda source: get_natural_sort_key(source.file))
    return sorted(sources, key=lambda source: source.created)


def _filter_by_date(runs: list[ObservedRun], query: HistoryQuery, history: RunHistory) -> list[ObservedRun]:
    if not query.since and not query.until:
        return runs
    first, last = query.since or date.min, query.until or date.max
    if undated_count := sum(run.day is None for run in runs):
        history.notes.append(
            f"Excluded from --since and --until for lack of a date: {format_count(undated_count, 'run')}."
        )
    return [run for run in runs if run.day and first <= run.day <= last]


def _format_date_range(runs: Sequence[ObservedRun]) -> str:
    days = {run.day for run in runs if run.day}
    return f"the runs are from {min(days)} to {max(days)}" if days else "no run has a date"
