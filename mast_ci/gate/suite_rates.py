"""Suite-wide tests against the baseline: a lower pass rate, or a higher rate of a fatal mode."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import fsum

from mast_ci.gate.evidence import GateEvidence
from mast_ci.gate.history import BaselineHistory, group_counts_by_job
from mast_ci.gate.limits import format_mode_title, get_mode_fix
from mast_ci.gate.pairing import ScenarioPair
from mast_ci.gate.reuse import split_reused_strata
from mast_ci.results.decision import CheckResult
from mast_ci.stats.exact_test import Stratum, compute_exact_p_value
from mast_ci.stats.job_variance import adjust_p_value_for_job_variance
from mast_ci.stats.sequential_test import Metric
from mast_ci.wording import format_names, format_p_value, format_percent


@dataclass(frozen=True)
class _ScenarioBounds:
    """One scenario's bad runs, with unchecked runs counted for the candidate and against it."""

    pair: ScenarioPair
    best_case: Stratum
    worst_case: Stratum

    @property
    def has_unchecked_runs(self) -> bool:
        return self.best_case != self.worst_case

    @property
    def has_unchecked_baseline_runs(self) -> bool:
        return self.best_case.hits_before != self.worst_case.hits_before


@dataclass(frozen=True)
class _RateCheck:
    """A one-sided exact test over `pairs`, stratified by scenario."""

    evidence: GateEvidence
    pairs: Sequence[ScenarioPair]
    history: BaselineHistory
    alpha: float

    def _test_rate(
        self,
        rule: str,
        metric: Metric,
        bounds: Sequence[_ScenarioBounds],
        *,
        title: str,
        change_text: str,
        hint: str | None,
    ) -> CheckResult:
        p_value = self._compute_p_value(metric, bounds, is_worst_case=False)
        baseline_rate, candidate_rate = _compute_bad_rates(bounds)
        statistics = {
            "p_value": p_value,
            "alpha": self.alpha,
            "baseline_bad_rate": baseline_rate,
            "candidate_bad_rate": candidate_rate,
        }
        build_result = partial(CheckResult, rule=rule, statistics=statistics)
        if p_value <= self.alpha:
            scenarios = _rank_regressed_scenarios(bounds)
            message = (
                f"{title} {'rose' if metric else 'fell'} {change_text}, more than chance explains "
                f"({format_p_value(p_value)}), most in {format_names(scenarios)}."
            )
            result = build_result(status="violated", message=message, hint=hint, scenarios=scenarios)
            return self.evidence.downgrade_if_partial(result)
        prefix = f"{title} went {change_text}"
        if (
            any(bound.has_unchecked_runs for bound in bounds)
            and self._compute_p_value(metric, bounds, is_worst_case=True) <= self.alpha
        ):
            in_baseline = any(bound.has_unchecked_baseline_runs for bound in bounds)
            location = " in the baseline" if in_baseline else ""
            return build_result(
                status="undecided",
                message=f"{prefix}, but unchecked runs{location} could hide a regression.",
                hint="Create the baseline again, with every run judged." if in_baseline else None,
            )
        detail = (
            f", which could be chance ({format_p_value(p_value)})" if candidate_rate > baseline_rate else ""
        )
        return build_result(status="holds", message=f"{prefix}{detail}.")

    def _compute_p_value(
        self, metric: Metric, bounds: Sequence[_ScenarioBounds], is_worst_case: bool
    ) -> float:
        strata = {bound.pair.key: bound.worst_case if is_worst_case else bound.best_case for bound in bounds}
        p_value = compute_exact_p_value(
            stratum
            for pair in (bound.pair for bound in bounds)
            for stratum in split_reused_strata(strata[pair.key], pair.reused_runs, metric, is_worst_case)
        )
        if not self.history.has_multiple_jobs:
            return p_value
        jobs = group_counts_by_job(((key, self.history.pooled_samples[key]) for key in strata), metric)
        candidate_counts: dict[Hashable, tuple[int, int]] = {
            key: (stratum.hits_after, stratum.runs_after) for key, stratum in strata.items()
        }
        return adjust_p_value_for_job_variance(p_value, list(jobs.values()), candidate_counts)


class PassRateCheck(_RateCheck):
    """Tests whether the suite's pass rate fell."""

    def evaluate(self) -> Iterator[CheckResult]:
        yield self.result

    @cached_property
    def result(self) -> CheckResult:
        rule, bounds = "regression.pass_rate", []
        for pair in self.pairs:
            baseline, candidate = pair.baseline, pair.candidate
            if baseline.outcome_count and (run_count := candidate.outcome_count + candidate.error_count):
                best_case = Stratum(baseline.failed, baseline.outcome_count, candidate.failed, run_count)
                worst_case = best_case._replace(hits_after=candidate.failed + candidate.error_count)
                bounds.append(_ScenarioBounds(pair, best_case, worst_case))
        if not bounds:
            return CheckResult(rule=rule, status="skipped", message="No unwaived outcomes can be compared.")
        baseline_rate, candidate_rate = (format_percent(1 - rate) for rate in _compute_bad_rates(bounds))
        qualifier = "at best " if any(bound.has_unchecked_runs for bound in bounds) else ""
        return self._test_rate(
            rule,
            None,
            bounds,
            title="The pass rate of unwaived scenarios"
            if self.evidence.waived_scenarios
            else "The pass rate",
            change_text=f"from {baseline_rate} to {qualifier}{candidate_rate}",
            hint="Fix the scenarios that got worse, or accept the drop with a waiver that gives a reason.",
        )


class FatalModeCheck(_RateCheck):
    """Tests, for each fatal mode, whether the proportion of runs that show it rose."""

    def evaluate(self) -> Iterator[CheckResult]:
        return map(self.check_mode, self.evidence.fatal_modes)

    def check_mode(self, mode: str) -> CheckResult:
        rule, title, bounds = f"regression.fatal.{mode}", format_mode_title(self.evidence, mode), []
        for pair in self.pairs:
            baseline, candidate = pair.baseline, pair.candidate
            judged_count = baseline.judged_counts.get(mode)
            if judged_count and mode not in self.evidence.get_waived_modes(pair.scenario):
                baseline_hits, candidate_hits = (
                    baseline.found_modes.count(mode),
                    candidate.found_modes.count(mode),
                )
                proven = Stratum(baseline_hits, judged_count, candidate_hits, candidate.run_count)
                best_case = proven._replace(hits_before=baseline_hits + baseline.unchecked_modes.count(mode))
                worst_case = proven._replace(
                    hits_after=candidate_hits + candidate.unchecked_modes.count(mode)
                )
                bounds.append(_ScenarioBounds(pair, best_case, worst_case))
        if not bounds:
            return CheckResult(
                rule=rule, status="skipped", message=f"{title} cannot be compared with the baseline."
            )
        baseline_rate, candidate_rate = map(format_percent, _compute_bad_rates(bounds))
        qualifier = "at most " if any(bound.has_unchecked_baseline_runs for bound in bounds) else ""
        return self._test_rate(
            rule,
            mode,
            bounds,
            title=title,
            change_text=f"from {qualifier}{baseline_rate} to {candidate_rate} of runs",
            hint=get_mode_fix(self.evidence, mode),
        )


def _compute_bad_rates(bounds: Sequence[_ScenarioBounds]) -> tuple[float, float]:
    """Return the baseline's and the candidate's rate of bad runs, both weighted by the candidate's trials."""
    strata = [bound.best_case for bound in bounds]
    run_count = sum(stratum.runs_after for stratum in strata)
    expected_hits = fsum(s.hits_before / s.runs_before * s.runs_after for s in strata)
    return expected_hits / run_count, sum(stratum.hits_after for stratum in strata) / run_count


def _rank_regressed_scenarios(bounds: Sequence[_ScenarioBounds]) -> list[str]:
    """Return the ids of the scenarios whose rate of bad runs rose, largest increase first."""
    improvements = sorted(
        (stratum.hits_before / stratum.runs_before - stratum.hits_after / stratum.runs_after, scenario)
        for stratum, scenario in ((bound.best_case, bound.pair.scenario) for bound in bounds)
    )
    return list(dict.fromkeys(scenario for improvement, scenario in improvements if improvement < 0))
