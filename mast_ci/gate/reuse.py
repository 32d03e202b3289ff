"""Statistics for reused runs. A failure that a run shares with its baseline run is not new evidence."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from mast_ci.config.policy import expand_mode_ids
from mast_ci.gate.evidence import ClassifiedRun
from mast_ci.results.decision import CheckResult
from mast_ci.results.runs import Run
from mast_ci.stats.exact_test import Stratum
from mast_ci.stats.sequential_test import Metric
from mast_ci.taxonomy import Mode

_RERUN_LIVE_HINT = "Run again with --no-reuse, since some failures were only replayed from the baseline."


def get_repeated_failures(run: Run) -> set[Metric]:
    """Return the metrics that are bad both in `run` and in the baseline run that it reused."""
    if not (original := run.reused_from):
        return set()
    metrics: set[Metric] = {*run.modes.intersection(original.modes)}
    return metrics | {None} if run.outcome == original.outcome == "failed" else metrics


def is_reused_pass(run: Run) -> bool:
    """Return whether `run` passed on reused responses alone, which cannot clear a suspicion."""
    return run.outcome == "passed" and run.reused_calls >= (run.model_calls or 1)


def is_affected_by_reuse(check: CheckResult, run: Run, modes: Mapping[str, Mode]) -> bool:
    """Return whether `check` counts a repeated failure of `run`. The statistical tests never do."""
    if run.scenario not in check.scenarios:
        return False
    if check.is_regression:
        return check.kind == "new_scenarios"
    return not get_repeated_failures(run).isdisjoint(
        expand_mode_ids(check.mode, modes) if check.mode else [None]
    )


def discount_repeated_failures(
    check_runs: Callable[[Sequence[ClassifiedRun]], Iterable[CheckResult]], runs: Sequence[ClassifiedRun]
) -> Iterator[CheckResult]:
    """Yield the results of `check_runs`, making undecided any that only repeated failures violate."""
    if not any(get_repeated_failures(classified.run) for classified in runs):
        yield from check_runs(runs)
        return
    discounted_runs = [_mark_repeated_as_unchecked(classified) for classified in runs]
    update = {"status": "undecided", "hint": _RERUN_LIVE_HINT, "remedy": _RERUN_LIVE_HINT}
    for result, discounted in zip(check_runs(runs), check_runs(discounted_runs), strict=True):
        is_unproven = result.status == "violated" and discounted.status != "violated"
        yield result.model_copy(update=update) if is_unproven else result


def split_reused_strata(
    stratum: Stratum, reused_runs: Sequence[ClassifiedRun], metric: Metric, is_worst_case: bool
) -> Iterator[Stratum]:
    """Split a scenario's `stratum` into one stratum for each discordant reused pair, and one for live runs.

    If `is_worst_case`, unchecked runs count as bad, as they then do in `stratum`.
    """
    bad_count, run_count = stratum.hits_after, stratum.runs_after
    for classified in reused_runs:
        original, outcome = classified.run.reused_from, classified.run.outcome
        assert original
        was_bad = original.outcome == "failed" if metric is None else metric in original.modes
        is_bad = outcome == "failed" if metric is None else metric in classified.found_modes
        if is_worst_case:
            is_bad |= outcome == "error" if metric is None else metric in classified.unchecked_modes
        bad_count, run_count = bad_count - is_bad, run_count - 1
        if is_bad != was_bad:
            yield Stratum(int(was_bad), 1, int(is_bad), 1)
    if run_count > 0:
        yield stratum._replace(hits_after=bad_count, runs_after=run_count)


def _mark_repeated_as_unchecked(classified: ClassifiedRun) -> ClassifiedRun:
    if not (metrics := get_repeated_failures(classified.run)):
        return classified
    modes = frozenset(mode for mode in classified.found_modes if mode in metrics)
    return replace(
        classified,
        run=classified.run.model_copy(update={"outcome": "error"}) if None in metrics else classified.run,
        found_modes=classified.found_modes - modes,
        unchecked_modes=classified.unchecked_modes | modes,
    )
