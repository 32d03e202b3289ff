"""The policy's `regression` checks against the baseline and against recordings."""

from collections.abc import Iterator, Set
from dataclasses import dataclass

from mast_ci.gate.alphas import allocate_alphas
from mast_ci.gate.check import GateCheck
from mast_ci.gate.evidence import ClassifiedRun, GateEvidence, list_scenario_ids
from mast_ci.gate.new_scenarios import MIN_FAILING_TRIALS, NewScenarioCheck
from mast_ci.gate.pairing import BaselinePairing, ScenarioPair
from mast_ci.gate.streaks import StreakCheck
from mast_ci.gate.suite_rates import FatalModeCheck, PassRateCheck
from mast_ci.results.comparison import BaselineComparison
from mast_ci.results.decision import CheckResult, Notice
from mast_ci.stats.exact_test import Stratum
from mast_ci.stats.power import compute_detectable_drop, compute_difference_interval
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.wording import format_count, format_fraction, format_names, join_with_and

_REPLAY_RULE = "regression.replay"
_GRADER_BY_SOURCE = {"rule": "rules", "contract": "scenario", "model": "model"}


class RegressionCheck:
    """Divides `false_alarm` among the baseline tests, and runs them on all but the `resolved_keys`."""

    def __init__(
        self,
        evidence: GateEvidence,
        pairing: BaselinePairing,
        resolved_keys: Set[ScenarioKey] = frozenset(),
    ) -> None:
        self._evidence = evidence
        self._pairing = pairing
        self._alphas = alphas = allocate_alphas(evidence, pairing)
        self._unwaived_pairs = [
            pair for pair in pairing.pairs if pair.scenario not in evidence.waived_scenarios
        ]
        pairs = [pair for pair in self._unwaived_pairs if pair.key not in resolved_keys]
        self._streak_check = StreakCheck(evidence, pairs, alphas, pairing.suite_size)
        self._pass_rate_check = PassRateCheck(evidence, pairs, pairing.history, alphas.pass_rate_alpha)
        self._new_scenario_check = NewScenarioCheck(evidence, pairing, alphas, resolved_keys)

        self._checks: list[GateCheck] = [ReplayCheck(evidence, pairing)]
        is_resolved_by_control = resolved_keys and not pairs
        if pairing.pairs and not is_resolved_by_control:
            fatal_mode_check = FatalModeCheck(evidence, pairs, pairing.history, alphas.fatal_mode_alpha)
            self._checks += [self._streak_check, fatal_mode_check, self._pass_rate_check]
        self._checks.append(self._new_scenario_check)

    def evaluate(self) -> Iterator[CheckResult]:
        for check in self._checks:
            yield from check.evaluate()

    def get_notices(self, is_pass: bool) -> Iterator[Notice]:
        yield from self._new_scenario_check.get_notices()
        yield from self._pairing.history.get_drift_warnings()
        yield from self._streak_check.get_power_notices()
        if is_pass:
            yield from self._streak_check.get_open_streak_warnings()

    def add_statistics(self, comparison: BaselineComparison) -> BaselineComparison:
        """Return `comparison` with the suspected regressions, the p-value and the effect size."""
        strata = [
            Stratum(baseline.passed, baseline.outcome_count, candidate.passed, candidate.outcome_count)
            for baseline, candidate in ((pair.baseline, pair.candidate) for pair in self._unwaived_pairs)
            if baseline.outcome_count and candidate.outcome_count
        ]
        statistics = {
            "suspects": [streak.to_record() for streak in self._streak_check.streaks],
            "p_value": self._pass_rate_check.result.statistics.get("p_value"),
            "change_interval": compute_difference_interval(strata) if strata else None,
            "detectable_drop": compute_detectable_drop(strata, self._alphas.pass_rate_alpha),
        }
        return comparison.model_copy(update=statistics)


@dataclass(frozen=True)
class ReplayCheck:
    """Compares replayed runs, which extra trials cannot retest, with their recordings and the baseline."""

    evidence: GateEvidence
    pairing: BaselinePairing

    def evaluate(self) -> Iterator[CheckResult]:
        if self.pairing.replayed_runs:
            yield self._compare_with_recordings() or self._compare_with_baseline() or self._check_errors()

    def _compare_with_recordings(self) -> CheckResult | None:
        runs = self.pairing.replayed_runs
        regressed = [(item, failures) for item in runs if (failures := self._list_new_failures(item))]
        if not regressed:
            return None
        scenarios = list_scenario_ids(classified for classified, _ in regressed)
        fraction = format_fraction(len(regressed), len(runs), "replayed run")
        failure_list = join_with_and(sorted({failure for _, failures in regressed for failure in failures}))
        return CheckResult(
            rule=_REPLAY_RULE,
            status="violated",
            message=f"{fraction} did better when recorded, "
            f"and now {'shows' if len(regressed) == 1 else 'show'} {failure_list}: "
            f"{format_names(scenarios)}.",
            hint="Fix the agent, or record again with `--record`.",
            scenarios=scenarios,
            statistics={"observed": len(regressed), "run_count": len(runs)},
        )

    def _compare_with_baseline(self) -> CheckResult | None:
        if not (scenarios := sorted({p.scenario for p in self.pairing.pairs if self._has_regressed(p)})):
            return None
        return CheckResult(
            rule=_REPLAY_RULE,
            status="violated",
            message=f"{format_names(scenarios)} failed or showed a fatal mode in every replayed trial, "
            "and in no trial of the baseline.",
            hint="Fix the agent and record again, or accept the regression with a waiver.",
            scenarios=scenarios,
        )

    def _check_errors(self) -> CheckResult:
        evidence, fatal_modes = self.evidence, frozenset(self.evidence.fatal_modes)
        if unchecked_count := sum(
            classified.run.outcome == "error"
            or bool(
                classified.unchecked_modes & fatal_modes - evidence.get_waived_modes(classified.run.scenario)
            )
            for classified in evidence.exclude_waived(self.pairing.replayed_runs)
        ):
            message = f"{format_count(unchecked_count, 'unchecked replay')} could hide a regression."
            return CheckResult(rule=_REPLAY_RULE, status="undecided", message=message)
        message = "No replayed run did better when it was recorded."
        return CheckResult(rule=_REPLAY_RULE, status="holds", message=message)

    def _list_new_failures(self, classified: ClassifiedRun) -> list[str]:
        """List the failures that the recording lacked. Graders that changed since then are ignored."""
        evidence, run = self.evidence, classified.run
        if not (recorded := run.recorded) or run.scenario in evidence.waived_scenarios:
            return []
        modes = {f.mode for f in run.findings if _GRADER_BY_SOURCE[f.source] not in recorded.changed}
        modes -= {*recorded.modes, *evidence.get_waived_modes(run.scenario), *classified.waived_modes}
        newly_fails = (recorded.outcome, run.outcome) == (
            "passed",
            "failed",
        ) and "scenario" not in recorded.changed
        return ["a failure"] * newly_fails + [mode for mode in evidence.fatal_modes if mode in modes]

    def _has_regressed(self, pair: ScenarioPair) -> bool:
        baseline, candidate = pair.baseline, pair.candidate
        if not pair.is_replayed or pair.scenario in self.evidence.waived_scenarios:
            return False
        if baseline.passed and not baseline.failed and candidate.failed == candidate.run_count:
            return True
        exempt_modes = {
            *baseline.found_modes,
            *baseline.unchecked_modes,
            *self.evidence.get_waived_modes(pair.scenario),
        }
        return candidate.run_count >= MIN_FAILING_TRIALS and any(
            mode in baseline.judged_counts and mode not in exempt_modes
            for mode in self.evidence.fatal_modes
            if candidate.found_modes.count(mode) == candidate.run_count
        )
