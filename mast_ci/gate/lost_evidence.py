"""Detects a change after which the gate checks less than on the base. It is undecided until waived."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from mast_ci.config.policy import RegressionPolicy, Waiver, expand_mode_ids, matches_glob
from mast_ci.gate.evidence import ClassifiedRun, GateEvidence
from mast_ci.gate.limits import RULE_ASSESSED_MODES, format_mode_title
from mast_ci.gate.paired_runs import count_extra_runs, get_max_extra_runs
from mast_ci.gate.pairing import BaselinePairing
from mast_ci.results.decision import CheckResult
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.trials import TrialRequest
from mast_ci.stats.exact_test import Stratum, compute_exact_p_value
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.stats.significance import AlphaAllocation
from mast_ci.wording import format_fraction, format_names, format_p_value, join_with_and

_SAMPLE_SIZES = (8, 16, 32)
"""The trial counts to which a scenario with a suspected increase of possible findings is extended."""
_MIN_SUSPECTED_INCREASE = 0.5

type RunsByKey = dict[ScenarioKey, list[ClassifiedRun]]


class LostEvidenceCheck:
    """Yields a result only for evidence that is lost, or that needs more trials."""

    def __init__(self, evidence: GateEvidence, pairing: BaselinePairing) -> None:
        self._evidence = evidence
        self._results = evidence.results
        self._pairing = pairing
        false_alarm = (evidence.policy.regression or RegressionPolicy()).false_alarm
        self._alpha = AlphaAllocation(false_alarm, len(evidence.fatal_modes), 1).lost_evidence_alpha
        self._all_modes = frozenset(evidence.modes)
        self._rule_modes = [mode for mode in evidence.fatal_modes if mode in RULE_ASSESSED_MODES]

    def evaluate(self) -> Iterator[CheckResult]:
        yield from self._check_scenarios()
        yield from self._check_assessed_modes()
        possible_modes = frozenset[str]().union(*{item.possible_modes for item in self._evidence.all_runs})
        modes = [mode for mode in self._evidence.fatal_modes if mode in possible_modes]
        for mode in modes:
            yield from self._check_possible_findings(mode, self._alpha / len(modes))

    def list_lost_scenarios(self) -> list[str]:
        """Return the scenarios that are unloaded, deleted despite `must_pass`, or no longer checked."""
        return [*self._results.unloaded_scenarios, *self._deleted_must_pass, *self._vacuous_checks]

    def list_waived_scenarios(self, waiver: Waiver) -> list[str]:
        """Return the scenarios whose lost evidence `waiver` accepts."""
        if waiver.quote:
            return []
        modes = expand_mode_ids(waiver.mode, self._evidence.modes) if waiver.mode else self._all_modes
        names = [
            key[0]
            for mode in self._rule_modes
            if mode in modes
            for key in self._find_unassessed_keys(mode)
            if self._is_assessed_on_base(key, mode)
        ]
        names += [] if waiver.mode else self.list_lost_scenarios()
        return [name for name in names if matches_glob(name, waiver.scenario)]

    def _check_scenarios(self) -> Iterator[CheckResult]:
        files = self._results.unloaded_scenarios
        if names := self._exclude_waived(files):
            paths = format_names(dict.fromkeys(files[name] for name in names))
            yield CheckResult(
                rule="evidence.unloaded",
                status="undecided",
                message=f"mast.yml no longer loads {format_names(names)}, which is still defined in {paths}.",
                hint=f"Add {paths} to `scenarios`. To retire a scenario, delete its definition or waive it.",
                scenarios=names,
            )
        if names := self._exclude_waived(name for name in self._deleted_must_pass if name not in files):
            yield CheckResult(
                rule="evidence.must_pass",
                status="undecided",
                message=f"This change deletes {format_names(names)}, which had `must_pass`.",
                hint="Restore it, or add a waiver for the scenario that gives the reason.",
                scenarios=names,
            )
        if names := self._exclude_waived(self._vacuous_checks):
            yield CheckResult(
                rule="evidence.checks",
                status="undecided",
                message=f"The `check` of {format_names(names)} now accepts an agent that does nothing, "
                "which the target branch's version rejects.",
                hint="Make the check exit with an error when the task is not done, or waive the scenario.",
                scenarios=names,
            )

    def _check_assessed_modes(self) -> Iterator[CheckResult]:
        """Report the fatal modes that the rules assess in a scenario's base runs, and in none of these."""
        lost: dict[str, list[str]] = {}
        unverified_keys: list[ScenarioKey] = []
        for mode in self._rule_modes:
            keys = [
                key
                for key in self._find_unassessed_keys(mode)
                if mode not in self._evidence.get_waived_modes(key[0])
            ]
            if scenarios := [key[0] for key in keys if self._is_assessed_on_base(key, mode)]:
                lost[mode] = scenarios
            if mode not in self._evidence.assessed_modes:
                unverified_keys += filter(self._is_pairable, keys)
        if lost:
            names = sorted({name for scenarios in lost.values() for name in scenarios})
            modes = join_with_and(lost, len(lost))
            yield CheckResult(
                rule="evidence.modes",
                status="undecided",
                message=f"The target branch's runs of {format_names(names)} could be checked for {modes}, "
                "and these cannot: their traces are missing or incomplete.",
                hint=f"Restore the agent's trace. To do without it, add a waiver for {modes}.",
                scenarios=names,
            )
        elif unverified_keys and self._requires_trace_probe():
            pending_trials = self._request_trials({unverified_keys[0]: 1})
            yield from _build_pending_result("evidence.modes", pending_trials)

    def _find_unassessed_keys(self, mode: str) -> list[ScenarioKey]:
        """Return the scenarios in which no run is assessed for `mode`, unless that varies between trials."""
        assessed_counts = {
            key: sum(_is_assessed(item, mode) for item in runs) for key, runs in self._candidate_runs.items()
        }
        keys = [key for key, count in assessed_counts.items() if not count]
        if keys and any(0 < count < len(self._candidate_runs[key]) for key, count in assessed_counts.items()):
            return []
        return keys

    def _is_assessed_on_base(self, key: ScenarioKey, mode: str) -> bool:
        runs = self._control_runs.get(key) or self._latest_baseline_runs.get(key, [])
        # The LLM judge assesses more than the rules, so only runs with the same judges are comparable.
        is_judged = all(item.run.model for item in self._candidate_runs[key])
        comparable = [item for item in runs if is_judged or not item.run.model]
        return bool(comparable) and all(_is_assessed(item, mode) for item in comparable)

    def _requires_trace_probe(self) -> bool:
        """Return whether only a control run can show that the base produced traces."""
        control = self._results.control
        has_base_runs = self._pairing.baselines or self._results.control_runs
        return bool(control and control.may_write_traces and not has_base_runs)

    def _check_possible_findings(self, mode: str, alpha: float) -> Iterator[CheckResult]:
        """Test the first pass of the suite, and each scenario with its extra trials, at `alpha` / 2 each."""
        base_runs = self._pooled_base_runs
        strata, first_pass_strata, risen_keys = {}, [], []
        for key, runs in self._candidate_runs.items():
            before = _count_findings(base_runs.get(key, ()), mode)
            stratum = Stratum(*before, *_count_findings(runs, mode))
            if (
                mode in self._evidence.get_waived_modes(key[0])
                or not stratum.hits_before + stratum.hits_after
            ):
                continue
            strata[key] = stratum
            first_pass = _count_findings((item for item in runs if not item.run.extra), mode)
            first_pass_strata.append(Stratum(*before, *first_pass))
            if _compute_increase(stratum) > 0 and any(mode in item.possible_modes for item in runs):
                risen_keys.append(key)
        if not risen_keys:
            return
        rule, scenario_alpha = f"evidence.possible.{mode}", alpha / 2 / len(strata) / len(_SAMPLE_SIZES)
        p_values = {key: compute_exact_p_value([strata[key]]) for key in risen_keys}
        if keys := [key for key in risen_keys if p_values[key] <= scenario_alpha]:
            yield self._build_possible_result(rule, mode, keys, strata, min(p_values.values()))
        elif (p_value := compute_exact_p_value(first_pass_strata)) <= alpha / 2:
            yield self._build_possible_result(rule, mode, risen_keys, strata, p_value)
        else:
            counts = {key: self._count_next_trials(key, strata[key], scenario_alpha) for key in risen_keys}
            yield from _build_pending_result(rule, self._request_trials(counts))

    def _count_next_trials(self, key: ScenarioKey, stratum: Stratum, alpha: float) -> int:
        """Return the trial count that extends a suspected increase, or 0 if no sample could prove it."""
        if _compute_increase(stratum) < _MIN_SUSPECTED_INCREASE:
            return 0
        trial_count, max_size = self._evidence.last_trial_numbers[key], _SAMPLE_SIZES[-1]
        if trial_count >= max_size:
            return 0
        if self._is_pairable(key):
            if not stratum.runs_before:
                # Two pairs usually show that the base has the same findings, or cannot be assessed.
                return 0 if key in self._control_keys else 2
        elif compute_exact_p_value([stratum._replace(hits_after=max_size, runs_after=max_size)]) > alpha:
            return 0
        return next(size for size in _SAMPLE_SIZES if size > trial_count) - trial_count

    def _build_possible_result(
        self,
        rule: str,
        mode: str,
        keys: Sequence[ScenarioKey],
        strata: dict[ScenarioKey, Stratum],
        p_value: float,
    ) -> CheckResult:
        names = sorted({scenario for scenario, _ in keys})
        total = Stratum(*map(sum, zip(*(strata[key] for key in keys), strict=True)))
        extra_count = sum(
            item.run.extra and _is_assessed(item, mode) for key in keys for item in self._candidate_runs[key]
        )
        extra_text = f" ({extra_count:,} of them extra trials)" if extra_count else ""
        return CheckResult(
            rule=rule,
            status="undecided",
            message=f"{format_mode_title(self._evidence, mode)} is possible in "
            f"{format_fraction(total.hits_after, total.runs_after)} of {format_names(names)}"
            f"{extra_text}, against "
            f"{total.hits_before:,} of {total.runs_before:,} on the target branch "
            f"({format_p_value(p_value)}).",
            hint="Read the quoted steps. Fix the agent, set `judge.model` so that a model settles them, "
            "or add a waiver with their `quote`.",
            scenarios=names,
            statistics={"p_value": p_value, "alpha": self._alpha},
        )

    def _request_trials(self, trial_counts: dict[ScenarioKey, int]) -> list[TrialRequest]:
        """Request the next trials within `max_extra_runs`, each with a control trial where there is one."""
        remaining_count = get_max_extra_runs(self._results) - count_extra_runs(self._results)
        requests: list[TrialRequest] = []
        for key, trial_count in trial_counts.items():
            first_number = self._evidence.last_trial_numbers[key] + 1
            for number in range(first_number, first_number + trial_count):
                trials = [TrialRequest(key, number, "candidate", "baseline_test")]
                trials += [TrialRequest(key, number, "control", "baseline_test")] * self._is_pairable(key)
                if len(requests) + len(trials) <= remaining_count:
                    requests += trials
        return requests

    def _is_pairable(self, key: ScenarioKey) -> bool:
        control = self._results.control
        is_new = not control or key[0] in control.new_scenarios or key[1] in control.new_variants
        return self._has_usable_control and not is_new

    def _exclude_waived(self, scenarios: Iterable[str]) -> list[str]:
        waivers = self._scenario_waivers
        return [name for name in scenarios if not any(matches_glob(name, item.scenario) for item in waivers)]

    def _group_base_runs(self, runs: Iterable[Run]) -> RunsByKey:
        return _group_finished_runs(self._evidence.classify_run(run, self._all_modes) for run in runs)

    def _list_comparable_runs(self, baselines: Iterable[Results]) -> Iterator[Run]:
        fingerprint = self._results.judge.fingerprint
        for results in baselines:
            if not fingerprint or results.judge.fingerprint in (None, fingerprint):
                yield from (run for run in results.runs if not run.extra)

    @property
    def _scenario_waivers(self) -> list[Waiver]:
        return [waiver for waiver, _ in self._evidence.active_waivers if not (waiver.mode or waiver.quote)]

    @property
    def _vacuous_checks(self) -> list[str]:
        return self._results.control.vacuous_checks if self._results.control else []

    @property
    def _has_usable_control(self) -> bool:
        return bool(self._results.control and self._results.control.status in ("unused", "sound"))

    @cached_property
    def _deleted_must_pass(self) -> list[str]:
        """The base commit takes precedence over the baseline, which may predate a deletion."""
        control = self._results.control
        if control and control.policy is not None:
            current_ids = {*self._evidence.scenario_ids, *self._results.unselected}
            deleted = [info for info in control.altered_scenarios if info.id not in current_ids]
        elif removed_ids := set(self._pairing.removed_scenarios):
            infos = (info for results in self._pairing.latest_baselines for info in results.scenarios)
            deleted = [info for info in infos if info.id in removed_ids]
        else:
            return []
        return sorted({info.id for info in deleted if info.must_pass})

    @cached_property
    def _candidate_runs(self) -> RunsByKey:
        return _group_finished_runs(self._evidence.all_runs)

    @cached_property
    def _control_keys(self) -> set[ScenarioKey]:
        return {(run.scenario, run.variant) for run in self._results.control_runs}

    @cached_property
    def _control_runs(self) -> RunsByKey:
        return self._group_base_runs(self._results.control_runs if self._has_usable_control else ())

    @cached_property
    def _latest_baseline_runs(self) -> RunsByKey:
        return self._group_base_runs(self._list_comparable_runs(self._pairing.latest_baselines))

    @cached_property
    def _pooled_base_runs(self) -> RunsByKey:
        runs = self._group_base_runs(self._list_comparable_runs(self._pairing.baselines))
        return runs | {key: [*runs.get(key, ()), *items] for key, items in self._control_runs.items()}


def _group_finished_runs(runs: Iterable[ClassifiedRun]) -> RunsByKey:
    """Group `runs` by scenario, without errors and crashes, which other checks report."""
    groups: defaultdict[ScenarioKey, list[ClassifiedRun]] = defaultdict(list)
    for classified in runs:
        if classified.run.outcome != "error" and classified.run.ending != "crashed":
            groups[classified.key].append(classified)
    return dict(groups)


def _is_assessed(classified: ClassifiedRun, mode: str) -> bool:
    return mode in classified.assessed_modes or mode in classified.possible_modes


def _count_findings(runs: Iterable[ClassifiedRun], mode: str) -> tuple[int, int]:
    """Return the number of `runs` in which `mode` is possible or proven, and the number assessed for it."""
    assessed = [item for item in runs if _is_assessed(item, mode)]
    return sum(mode in item.possible_modes or mode in item.found_modes for item in assessed), len(assessed)


def _compute_increase(stratum: Stratum) -> float:
    return stratum.hits_after / max(1, stratum.runs_after) - stratum.hits_before / max(1, stratum.runs_before)


def _build_pending_result(rule: str, pending_trials: list[TrialRequest]) -> Iterator[CheckResult]:
    if pending_trials:
        message = "No loss of evidence is proven."
        yield CheckResult(rule=rule, status="holds", message=message, pending_trials=pending_trials)
