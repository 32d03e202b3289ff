"""The checks that a policy enables, in report order."""

from collections.abc import Iterator, Set
from datetime import date
from functools import cached_property

from mast_ci.config.policy import Policy
from mast_ci.gate.check import GateCheck, compute_verdict, is_blocking
from mast_ci.gate.comparison import get_baseline_notices
from mast_ci.gate.completeness import CompletenessCheck, check_any_run_passed
from mast_ci.gate.control import ControlCheck
from mast_ci.gate.cost import CostCheck
from mast_ci.gate.coverage_loss import get_coverage_loss_notices
from mast_ci.gate.evidence import GateEvidence
from mast_ci.gate.fallback import FallbackCheck
from mast_ci.gate.limits import MustPassCheck, ThresholdCheck
from mast_ci.gate.lost_evidence import LostEvidenceCheck
from mast_ci.gate.notices import get_coverage_notices, get_waiver_notices
from mast_ci.gate.paired_runs import PairedRuns
from mast_ci.gate.pairing import BaselinePairing
from mast_ci.gate.regression import RegressionCheck
from mast_ci.gate.relaxations import get_relaxation_notices
from mast_ci.results.baselines import Baseline
from mast_ci.results.decision import CheckResult, Notice
from mast_ci.results.job_results import Results
from mast_ci.stats.sequential_test import ScenarioKey


class PolicyChecks:
    """The checks of one gate evaluation. Each is built on first use, since scheduling needs few of them."""

    def __init__(self, results: Results, policy: Policy, baseline: Baseline, today: date) -> None:
        self._baseline = baseline
        self.evidence = GateEvidence(results, policy, today)
        self.pairing = BaselinePairing(self.evidence, baseline)

    def add_new_runs(self) -> None:
        """Include the extra runs that were appended to the results. The baseline is not pooled again."""
        added = self.evidence.add_new_runs()
        self.pairing.add_extra_runs(added)
        if paired_runs := vars(self).get("paired_runs"):
            paired_runs.add_extra_runs(added)
        self._discard_checks(keep=("paired_runs",))

    def update_control(self) -> None:
        """Include the status of the control, which has just been prepared."""
        control = self.evidence.results.control
        self._discard_checks(keep=("paired_runs",) if control and control.status == "sound" else ())

    def _discard_checks(self, keep: tuple[str, ...]) -> None:
        for name in list(vars(self)):
            if name not in keep and isinstance(getattr(PolicyChecks, name, None), cached_property):
                delattr(self, name)

    @cached_property
    def paired_runs(self) -> PairedRuns | None:
        """None if the job has no control or the policy has no `regression` section."""
        if not (self.evidence.policy.regression and self.evidence.results.control):
            return None
        return PairedRuns(self.evidence, self.pairing)

    @cached_property
    def control_check(self) -> ControlCheck | None:
        return ControlCheck(self.evidence, self.paired_runs) if self.paired_runs else None

    @cached_property
    def regression_check(self) -> RegressionCheck | None:
        if not self.evidence.policy.regression:
            return None
        return RegressionCheck(self.evidence, self.pairing, self._resolved_keys)

    @cached_property
    def cost_check(self) -> CostCheck:
        return CostCheck(self.evidence, self.pairing)

    @cached_property
    def lost_evidence_check(self) -> LostEvidenceCheck:
        return LostEvidenceCheck(self.evidence, self.pairing)

    @cached_property
    def check_results(self) -> list[CheckResult]:
        evidence, policy = self.evidence, self.evidence.policy
        checks: list[GateCheck | None] = [
            CompletenessCheck(evidence, self._baseline, self._resolved_keys),
            MustPassCheck(evidence),
            ThresholdCheck(evidence, policy, evidence.first_pass_runs),
            self.control_check,
            self.regression_check,
            self.cost_check if policy.regression else None,
            self._fallback_check,
            self.lost_evidence_check,
        ]
        results = [result for check in filter(None, checks) for result in check.evaluate()]
        if compute_verdict(results) == "pass":
            results += check_any_run_passed(evidence)
        return [
            result.model_copy(update={"blocks": True}) if is_blocking(result, policy) else result
            for result in results
        ]

    def get_notices(self) -> Iterator[Notice]:
        """Yield the warnings and notes, most important first."""
        evidence, pairing = self.evidence, self.pairing
        is_pass = compute_verdict(self.check_results) == "pass"
        yield from get_relaxation_notices(evidence, pairing.baselines or evidence.base_definitions)
        if self.control_check:
            yield from self.control_check.get_notices()
        yield from get_coverage_loss_notices(evidence, pairing)
        yield from self.cost_check.get_notices()
        yield from get_waiver_notices(evidence, self.lost_evidence_check.list_lost_scenarios())
        yield from self._fallback_check.get_notices(self.check_results)
        yield from get_baseline_notices(evidence, pairing)
        if self.regression_check:
            yield from self.regression_check.get_notices(is_pass)
        yield from get_coverage_notices(evidence)

    @cached_property
    def _fallback_check(self) -> FallbackCheck:
        return FallbackCheck(self.evidence, self.pairing, self._baseline, self._resolved_keys)

    @property
    def _resolved_keys(self) -> Set[ScenarioKey]:
        return self.control_check.resolved_keys if self.control_check else frozenset()
