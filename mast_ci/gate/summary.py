"""The reason, totals, mode tallies and applied waivers of a decision."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mast_ci.config.policy import expand_mode_ids
from mast_ci.gate.evidence import GateEvidence, is_unjudged, list_scenario_ids, list_waivable_findings
from mast_ci.gate.limits import find_mode_occurrences
from mast_ci.gate.lost_evidence import LostEvidenceCheck
from mast_ci.results.comparison import BaselineComparison
from mast_ci.results.decision import AppliedWaiver, CheckResult, ModeTally, RunTotals, Verdict
from mast_ci.results.runs import Outcome
from mast_ci.stats.proportions import compute_pass_k, compute_wilson_interval
from mast_ci.taxonomy import CATEGORIES
from mast_ci.wording import format_count, format_fraction, truncate_line

_STATUS_SEVERITY = ("skipped", "holds", "undecided", "violated")


def format_reason(
    verdict: Verdict,
    checks: Sequence[CheckResult],
    totals: RunTotals,
    comparison: BaselineComparison | None,
    has_pairs: bool,
) -> str:
    """Return the sentence that explains `verdict`."""
    if (index := find_primary_check(verdict, checks)) is None:
        return _format_pass_reason(checks, totals, comparison, has_pairs)
    primary = checks[index]
    if verdict == "undecided":
        return truncate_line((primary.summary or primary.message).rstrip("."), 240) + "."
    if other_count := sum(check.status == "violated" for check in checks) - 1:
        return f"{primary.message.rstrip('.')}; {format_count(other_count, 'more rule')} violated."
    return primary.message


def find_primary_check(verdict: Verdict, checks: Sequence[CheckResult]) -> int | None:
    """Return the index of the first check whose status causes `verdict`, or None for a pass."""
    if verdict == "pass":
        return None
    return [check.status for check in checks].index("violated" if verdict == "fail" else "undecided")


def _format_pass_reason(
    checks: Sequence[CheckResult], totals: RunTotals, comparison: BaselineComparison | None, has_pairs: bool
) -> str:
    rated_count = totals.runs - totals.unknown
    if not rated_count:
        return f"The policy holds on {format_count(totals.runs, 'run')} with no known outcome."
    prefix = (
        f"All {rated_count:,} runs passed"
        if totals.passed == rated_count > 1
        else f"{format_fraction(totals.passed, rated_count)} passed"
    )
    has_regression_check = any(check.is_regression and check.status == "holds" for check in checks)
    if has_pairs and any(check.kind == "control" for check in checks):
        return f"{prefix}, and no regression is proven in fresh runs paired with the target branch."
    if not (comparison and comparison.compared and has_regression_check):
        return f"{prefix}, and the policy holds."
    suspect_count = len({suspect.scenario for suspect in comparison.suspects if suspect.status == "open"})
    if suspect_count:
        count_text = format_count(suspect_count, "scenario")
        return f"{prefix}; no regression is proven, but {count_text} may have regressed."
    return (
        f"{prefix}, with no regression beyond chance." if totals.failed else f"{prefix}, with no regression."
    )


def compute_totals(evidence: GateEvidence) -> RunTotals:
    runs = [classified.run for classified in evidence.first_pass_runs]
    outcomes = Counter(run.outcome for run in runs)
    rated_count = len(runs) - outcomes["unknown"]
    live_runs = [run for run in runs if run.outcome in ("passed", "failed") and not run.recorded]
    trial_counts = Counter((run.scenario, run.variant) for run in live_runs)
    pass_counts = Counter((run.scenario, run.variant) for run in live_runs if run.outcome == "passed")
    return RunTotals(
        runs=len(runs),
        passed=outcomes["passed"],
        failed=outcomes["failed"],
        errors=outcomes["error"],
        unknown=outcomes["unknown"],
        unjudged=sum(map(is_unjudged, runs)),
        extra=len(evidence.all_runs) - len(runs),
        pass_rate=outcomes["passed"] / rated_count if rated_count > outcomes["error"] else None,
        interval=_compute_pass_rate_interval(outcomes, rated_count)
        if live_runs and not any(run.recorded for run in runs)
        else None,
        pass_k=compute_pass_k((pass_counts[key], count) for key, count in trial_counts.items()),
        flaky=sorted({key[0] for key, count in pass_counts.items() if count < trial_counts[key]}),
    )


def _compute_pass_rate_interval(outcomes: Counter[Outcome], rated_count: int) -> tuple[float, float]:
    """Return a Wilson interval that covers both extremes: all errors counted as failed, and all as passed."""
    low, _ = compute_wilson_interval(outcomes["passed"], rated_count)
    _, high = compute_wilson_interval(outcomes["passed"] + outcomes["error"], rated_count)
    return low, high


def compute_mode_tallies(evidence: GateEvidence, checks: Sequence[CheckResult]) -> Iterator[ModeTally]:
    policy = evidence.policy
    with_findings = [
        classified
        for classified in evidence.first_pass_runs
        if classified.found_modes or classified.possible_modes or classified.waived_modes
    ]
    coverage = Counter(classified.assessed_modes for classified in evidence.first_pass_runs)
    for mode_id in (*evidence.modes, *CATEGORIES):
        occurrences, modes = (
            find_mode_occurrences(evidence, with_findings, mode_id),
            expand_mode_ids(mode_id, evidence.modes),
        )
        limit_checks = [check for check in checks if check.kind == "mode_limit" and check.mode == mode_id]
        worst_check = max(limit_checks, key=lambda check: _STATUS_SEVERITY.index(check.status), default=None)
        rules = policy.without_baseline if worst_check and worst_check.is_fallback else policy
        yield ModeTally(
            id=mode_id,
            runs=len(occurrences.proven_runs),
            waived=occurrences.waived_count,
            possible=len(occurrences.possible_runs),
            assessed=sum(count for assessed, count in coverage.items() if assessed & modes),
            fatal=mode_id in evidence.fatal_modes,
            limit=str(rules.limits[mode_id]) if worst_check else None,
            status=worst_check.status if worst_check else None,
        )


def list_applied_waivers(evidence: GateEvidence, lost_evidence: LostEvidenceCheck) -> Iterator[AppliedWaiver]:
    waivable_runs = [
        item
        for item in evidence.first_pass_runs
        if list_waivable_findings(item.run) or item.unchecked_modes or item.run.outcome == "failed"
    ]
    for waiver, scenarios in evidence.active_waivers:
        covered_runs = [classified for classified in waivable_runs if classified.run.scenario in scenarios]
        if waiver.mode or waiver.quote:
            covered_runs = [
                classified
                for classified in covered_runs
                if any(
                    evidence.is_waived_by(waiver, classified.run, item)
                    for item in list_waivable_findings(classified.run)
                )
            ]
        if names := sorted({*list_scenario_ids(covered_runs), *lost_evidence.list_waived_scenarios(waiver)}):
            expires = waiver.expires.isoformat() if waiver.expires else None
            yield AppliedWaiver(
                scenarios=names,
                mode=waiver.mode,
                quote=waiver.quote,
                reason=waiver.reason,
                expires=expires,
            )
