"""Stores a passing baseline run for each regressed scenario, so that reports can show both runs."""

from collections.abc import Iterator
from pathlib import Path

from mast_ci.files import compute_fingerprint, write_atomically
from mast_ci.gate.renames import apply_renames
from mast_ci.results.baselines import Baseline
from mast_ci.results.comparison import BaselineComparison
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.store import find_stored_trace
from mast_ci.stats.sequential_test import ScenarioKey

_TRACE_PATH_TEMPLATE = "baseline-traces/{}.json"
"""Outside `traces/`, where `judge` would read them as this job's runs."""


def attach_baseline_runs(results: Results, baseline: Baseline, output_directory: Path) -> Results:
    """Return `results` with `baseline_runs`, and copy their traces into `output_directory`.

    A run that an earlier job attached is retained unless `baseline` has a replacement.
    """
    attached = {(run.scenario, run.variant): run for run in results.baseline_runs}
    if baseline.results and results.decision and results.decision.comparison:
        regressed_keys = find_regressed_keys(results.decision.comparison)
        replacements: dict[ScenarioKey, Run] = {}
        for run, directory in _iter_passing_runs(baseline, results, regressed_keys):
            if (key := (run.scenario, run.variant)) not in replacements and (
                file := find_stored_trace(directory, run)
            ):
                trace = _TRACE_PATH_TEMPLATE.format(compute_fingerprint(key))
                write_atomically(output_directory / trace, file.read_bytes())
                replacements[key] = run.model_copy(
                    update={"trace": trace, "briefing": None, "workspace_diff": None}
                )
        attached = {key: run for key, run in (attached | replacements).items() if key in regressed_keys}
    used_paths = {output_directory / run.trace for run in attached.values() if run.trace}
    for stale_path in set(output_directory.glob(_TRACE_PATH_TEMPLATE.format("?" * 32))) - used_paths:
        stale_path.unlink()
    return results.model_copy(update={"baseline_runs": list(attached.values())})


def find_regressed_keys(comparison: BaselineComparison) -> set[ScenarioKey]:
    """Return the scenarios whose pass rate fell or that have a suspected regression."""
    drops = [
        change
        for change in (*comparison.newly_failing, *comparison.still_failing)
        if change.after.hits * change.before.runs < change.before.hits * change.after.runs
    ]
    suspects = {(suspect.scenario, suspect.variant) for suspect in comparison.suspects}
    return suspects.union((change.scenario, change.variant) for change in drops)


def _iter_passing_runs(
    baseline: Baseline, results: Results, keys: set[ScenarioKey]
) -> Iterator[tuple[Run, Path]]:
    """Yield the passing baseline runs of `keys` with their directory: newest results first, then fewest
    findings.
    """
    for baseline_results, directory in sort_newest_first(baseline) if keys else ():
        runs = apply_renames(baseline_results, results)[0].runs
        passed = [run for run in runs if run.outcome == "passed" and (run.scenario, run.variant) in keys]
        yield from ((run, directory) for run in sorted(passed, key=lambda run: len(run.findings)))


def sort_newest_first(baseline: Baseline) -> list[tuple[Results, Path]]:
    return sorted(
        zip(baseline.results, baseline.directories, strict=False),
        key=lambda source: _get_recency_key(source[0]),
    )


def _get_recency_key(results: Results) -> float:
    return -results.created.timestamp() if results.created else 0
