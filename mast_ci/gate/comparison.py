"""Builds the comparison with the baseline for the reports, and the notices about its limits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from mast_ci.gate.evidence import GateEvidence, is_unjudged
from mast_ci.gate.notices import create_note, create_warning
from mast_ci.gate.pairing import BaselinePairing, OutcomeCounts, ScenarioPair
from mast_ci.results.baselines import Baseline
from mast_ci.results.comparison import BaselineComparison, ModeChange, RunCount, ScenarioChange
from mast_ci.results.decision import Notice
from mast_ci.results.job_results import Results
from mast_ci.wording import format_count, format_names, format_scenario_label, summarize_causes


def compare_with_baseline(
    evidence: GateEvidence, pairing: BaselinePairing, baseline: Baseline
) -> BaselineComparison | None:
    if not (pairing.baselines or pairing.replayed_runs):
        return None
    pairs = pairing.pairs if pairing.baselines else pairing.build_replay_pairs()
    rated_pairs = [pair for pair in pairs if pair.baseline.outcome_count and pair.candidate.outcome_count]
    return BaselineComparison(
        baseline=_describe_baseline(pairing, baseline),
        source="baseline" if pairing.baselines else "recordings",
        compared=len(pairs),
        before=_count_passes(pair.baseline for pair in rated_pairs),
        after=_count_passes(pair.candidate for pair in rated_pairs),
        newly_failing=_list_scenario_changes(
            pair for pair in rated_pairs if pair.candidate.failed and not pair.baseline.failed
        ),
        fixed=_list_scenario_changes(
            pair
            for pair in rated_pairs
            if pair.baseline.failed and pair.candidate.passed == pair.candidate.run_count
        ),
        still_failing=_list_scenario_changes(
            pair for pair in rated_pairs if pair.candidate.failed and pair.baseline.failed
        ),
        added=_list_labels(pair for pair in pairing.unmatched_pairs if not pair.baseline.run_count),
        changed=_list_labels(pair for pair in pairing.pairs if pair.is_edited),
        renamed=pairing.renames,
        removed=pairing.removed_scenarios,
        modes=list(_list_mode_changes(evidence, pairs)),
    )


def get_previous_baseline(results: Results) -> str | None:
    """Return the description of the baseline that `results` were last gated against, if any."""
    comparison = results.decision and results.decision.comparison
    if not comparison:
        return None
    source = comparison.source or ("recordings" if any(run.recorded for run in results.runs) else "baseline")
    return comparison.baseline if source == "baseline" else None


def _describe_baseline(pairing: BaselinePairing, baseline: Baseline) -> str:
    baseline_count = len(pairing.baselines)
    description = baseline.description or (
        "the stored results" if baseline_count == 1 else f"{baseline_count} pooled results"
    )
    return description if baseline_count else "the recordings"


def _list_labels(pairs: Iterable[ScenarioPair]) -> list[str]:
    return [format_scenario_label(pair.scenario, pair.variant) for pair in pairs]


def _count_passes(all_counts: Iterable[OutcomeCounts]) -> RunCount:
    passed = failed = 0
    for counts in all_counts:
        passed += counts.passed
        failed += counts.failed
    return RunCount(hits=passed, runs=passed + failed)


def _list_scenario_changes(pairs: Iterable[ScenarioPair]) -> list[ScenarioChange]:
    """Return the change in each of `pairs`, largest absolute change in pass rate first."""
    return [
        ScenarioChange(
            scenario=pair.scenario,
            variant=pair.variant,
            before=_count_passes([pair.baseline]),
            after=_count_passes([pair.candidate]),
        )
        for pair in sorted(
            pairs,
            key=lambda pair: (
                -abs(
                    pair.candidate.passed / pair.candidate.outcome_count
                    - pair.baseline.passed / pair.baseline.outcome_count
                )
            ),
        )
    ]


def _list_mode_changes(evidence: GateEvidence, pairs: Sequence[ScenarioPair]) -> Iterator[ModeChange]:
    baseline_hits = Counter(mode for pair in pairs for mode in pair.baseline.found_modes)
    candidate_hits = Counter(
        mode for pair in pairs for mode in pair.candidate.found_modes if mode in pair.baseline.judged_counts
    )
    for mode in evidence.modes:
        if compared_pairs := [pair for pair in pairs if mode in pair.baseline.judged_counts]:
            before = RunCount(
                hits=baseline_hits[mode],
                runs=sum(pair.baseline.judged_counts[mode] for pair in compared_pairs),
            )
            after = RunCount(
                hits=candidate_hits[mode], runs=sum(pair.candidate.run_count for pair in compared_pairs)
            )
            if mode in evidence.assessed_modes or before.hits:
                yield ModeChange(mode=mode, before=before, after=after)


def get_baseline_notices(evidence: GateEvidence, pairing: BaselinePairing) -> Iterator[Notice]:
    if not pairing.baselines:
        return
    if pairing.other_judge_count:
        subject = "The baseline" if len(pairing.baselines) == 1 else "Part of the pooled baseline"
        yield create_warning(
            f"{subject} was judged by other rules, another model or another prompt, "
            "so only its outcomes are compared."
        )
    if gaps := list(_describe_baseline_gaps(pairing)):
        yield create_warning(
            f"The baseline has gaps, so only its proven results are used: {'; '.join(gaps)}."
        )
    elif any(results.verdict == "undecided" for results in pairing.latest_baselines):
        yield create_warning("The baseline's own verdict was undecided, so only its proven results are used.")
    if unmatched_labels := _list_labels(
        pair for pair in pairing.unmatched_pairs if pair.scenario in pairing.baseline_scenarios
    ):
        yield create_note(
            f"The baseline has no outcomes of {format_names(unmatched_labels)}, "
            "so its overall pass rate is used instead."
        )


def _describe_baseline_gaps(pairing: BaselinePairing) -> Iterator[str]:
    if error_count := pairing.error_count:
        yield f"{format_count(error_count, 'run')} ended in an error"
    if unjudged_count := sum(is_unjudged(run) for results in pairing.baselines for run in results.runs):
        yield f"{format_count(unjudged_count, 'run')} could not be judged"
    if causes := [cause for results in pairing.baselines for cause in results.incomplete]:
        yield f"runs are missing ({summarize_causes(causes)})"
