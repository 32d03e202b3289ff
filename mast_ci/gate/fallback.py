"""The policy's `without_baseline` limits, for runs that neither a baseline nor the control can judge."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from mast_ci.gate.alphas import allocate_alphas
from mast_ci.gate.comparison import get_previous_baseline
from mast_ci.gate.evidence import ClassifiedRun, GateEvidence
from mast_ci.gate.limits import ThresholdCheck
from mast_ci.gate.new_scenarios import is_baseline_too_small
from mast_ci.gate.notices import create_note, create_warning
from mast_ci.gate.paired_runs import get_max_extra_runs
from mast_ci.gate.pairing import BaselinePairing
from mast_ci.results.baselines import Baseline
from mast_ci.results.decision import FALLBACK_PREFIX, CheckResult, Notice
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.wording import format_names, summarize_causes, truncate_line


@dataclass(frozen=True)
class FallbackCheck:
    """Applies the `without_baseline` limits to the runs that have no reference to compare with."""

    evidence: GateEvidence
    pairing: BaselinePairing
    baseline: Baseline
    resolved_keys: Set[ScenarioKey]

    def evaluate(self) -> Iterator[CheckResult]:
        rules = self.evidence.policy.without_baseline
        for check in ThresholdCheck(self.evidence, rules, self._uncompared_runs).evaluate():
            yield check.model_copy(update={"rule": FALLBACK_PREFIX + check.rule})

    def get_notices(self, checks: Sequence[CheckResult]) -> Iterator[Notice]:
        """Explain what the missing baseline means for the verdict. `checks` are all results of the gate."""
        results, baseline = self.evidence.results, self.baseline
        fallback_checks = [check for check in checks if check.is_fallback]
        if not self._uncompared_runs or not (fallback_checks or self.evidence.policy.regression):
            return
        effect = self._describe_effect() if fallback_checks else "no regression can be detected"
        if self.pairing.baselines:
            names = format_names(dict.fromkeys(pair.scenario for pair in self.pairing.unmatched_pairs))
            yield create_warning(
                f"The baseline lacks {names}, and has too few runs to compare them with. For those, {effect}."
            )
            return
        if not baseline.description and (previous := get_previous_baseline(results)):
            yield create_warning(
                f"These runs were compared with a baseline before ({summarize_causes([previous])}). None is "
                f"given now, so {effect} and the verdict may differ. Pass it again with `--baseline`."
            )
            return
        if _are_confirmed_by_control(checks):
            return
        detail = ", besides the recordings" if self.pairing.replayed_runs else ""
        detail += f" ({summarize_causes([baseline.description])})" if baseline.description else ""
        branch = truncate_line(results.control.name, 60) if results.control else "the target branch"
        message = f"There are no results from {branch} to compare with yet{detail}, so {effect}."
        if any(check.blocks and check.status == "violated" for check in fallback_checks):
            yield create_warning(
                f"{message} If these failures are old, you can start anyway: waive their scenarios, "
                "use the `advisory` policy temporarily, or pass a copy of these results as the `--baseline`."
            )
        else:
            yield create_note(message) if fallback_checks else create_warning(message)

    @cached_property
    def _uncompared_runs(self) -> list[ClassifiedRun]:
        """The runs that the limits apply to. Replayed runs count like the runs that were recorded."""
        runs = self.evidence.first_pass_runs
        if self.baseline.is_unavailable:
            return []
        if not self.pairing.baselines:
            return [classified for classified in runs if classified.key not in self.resolved_keys]
        unmatched_keys = {pair.key for pair in self.pairing.unmatched_pairs} - self.resolved_keys
        alphas = allocate_alphas(self.evidence, self.pairing)
        if not unmatched_keys or not is_baseline_too_small(self.pairing, alphas):
            return []
        return [classified for classified in runs if classified.key in unmatched_keys]

    def _describe_effect(self) -> str:
        results, policy = self.evidence.results, self.evidence.policy
        is_control_unused = results.control and results.control.status == "unused"
        if policy.regression and is_control_unused and get_max_extra_runs(results):
            return "any failed run is checked against the control"
        if policy.without_baseline.max_failed == 0 and not policy.advisory:
            return "any failed run blocks"
        return "the policy's fixed limits (`without_baseline`) decide"


def _are_confirmed_by_control(checks: Sequence[CheckResult]) -> bool:
    """Return whether the control detected a regression in every scenario that violates a fallback limit."""
    violated = [check for check in checks if check.status == "violated"]
    regressed = {name for check in violated if check.kind == "control" for name in check.scenarios}
    failing = {name for check in violated if check.is_fallback for name in check.scenarios}
    return bool(failing) and failing <= regressed
