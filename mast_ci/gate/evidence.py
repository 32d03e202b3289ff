"""Classifies the runs under a policy: which modes each one proves, leaves unchecked or has waived."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, lru_cache

from mast_ci.config.policy import Policy, Waiver, contains_quote, expand_mode_ids, matches_glob
from mast_ci.results.decision import CheckResult
from mast_ci.results.findings import Finding
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.trials import TrialRequest
from mast_ci.stats.sequential_test import ScenarioKey

_NO_MODES: frozenset[str] = frozenset()


@lru_cache(maxsize=1024)
def _intern_modes(*modes: str) -> frozenset[str]:
    """Return a shared frozenset of `modes`, since thousands of runs have the same few sets."""
    return frozenset(modes)


@dataclass(slots=True)
class ClassifiedRun:
    """A run with its modes partitioned once for all checks."""

    run: Run
    found_modes: frozenset[str]
    assessed_modes: frozenset[str]
    unchecked_modes: frozenset[str]
    """Modes that cannot be ruled out: the run ended in an error, was not judged, or has an unverified quote.
    """
    possible_modes: frozenset[str] = _NO_MODES
    """Modes that a judge could neither prove nor rule out."""
    waived_modes: frozenset[str] = _NO_MODES
    """Modes whose findings are all covered by waivers with a `quote`."""

    @classmethod
    def from_run(cls, run: Run, all_modes: frozenset[str]) -> ClassifiedRun:
        found_modes = _intern_modes(*run.modes) if run.findings else _NO_MODES
        if run.outcome == "error" or is_unjudged(run):
            unchecked_modes = all_modes - found_modes
        elif run.model and run.model.unproven:
            unchecked_modes = frozenset(finding.mode for finding in run.model.unproven) - found_modes
        else:
            unchecked_modes = _NO_MODES
        possible_modes = frozenset(run.possible_modes) - found_modes if run.possible else _NO_MODES
        return cls(
            run, found_modes, _intern_modes(*found_modes, *run.assessed), unchecked_modes, possible_modes
        )

    @property
    def key(self) -> ScenarioKey:
        return self.run.scenario, self.run.variant

    @property
    def unproven_modes(self) -> frozenset[str]:
        """The modes that are unchecked only because of an unverified quote."""
        return _NO_MODES if self.run.outcome == "error" or is_unjudged(self.run) else self.unchecked_modes


def list_waivable_findings(run: Run) -> list[Finding]:
    """Return the proven, possible and wrongly quoted findings of `run`."""
    return [*run.findings, *run.possible, *(run.model.unproven if run.model else ())]


def is_unjudged(run: Run) -> bool:
    return run.model is not None and run.model.status == "unjudged"


def has_model_judge(results: Results) -> bool:
    return bool(results.judge.model) or any(run.model for run in results.runs if not run.extra)


def list_scenario_ids(runs: Iterable[ClassifiedRun]) -> list[str]:
    return sorted({classified.run.scenario for classified in runs})


class GateEvidence:
    """The classified runs of `results`, with the waivers of `policy` that are active on `today`."""

    def __init__(self, results: Results, policy: Policy, today: date) -> None:
        self.results = results
        self.concurrency = 1
        """The number of trials that the executor runs at once."""
        self.policy = policy
        self.modes = results.modes
        self.fatal_modes = sorted(set(policy.fatal))
        all_modes = frozenset(self.modes)
        self.scenario_ids = {run.scenario for run in results.runs} | {info.id for info in results.scenarios}
        self.expired_waivers = [waiver for waiver in policy.waivers if waiver.is_expired(today)]
        self.active_waivers = [
            (waiver, self.match_scenarios(waiver))
            for waiver in policy.waivers
            if not waiver.is_expired(today)
        ]
        self._quote_waivers = [waiver for waiver, _ in self.active_waivers if waiver.quote]
        self.all_runs = [self.classify_run(run, all_modes) for run in results.runs]
        self.first_pass_runs = [classified for classified in self.all_runs if not classified.run.extra]
        """Excludes extra trials, which count towards no rate or limit."""
        self.waived_scenarios: set[str] = set()
        """Scenarios with a waiver that has neither a `mode` nor a `quote`."""
        self._waived_modes: dict[str, frozenset[str]] = {}
        for waiver, scenarios in self.active_waivers:
            if waiver.quote:
                continue
            waived_modes = (
                expand_mode_ids(waiver.mode, self.modes) if waiver.mode else all_modes | self.assessed_modes
            )
            for scenario in scenarios:
                self._waived_modes[scenario] = self.get_waived_modes(scenario) | waived_modes
            if waiver.mode is None:
                self.waived_scenarios |= scenarios

    def add_new_runs(self) -> list[ClassifiedRun]:
        """Classify and return the extra runs that were appended to `results` since the last call."""
        all_modes = frozenset(self.modes)
        added = [self.classify_run(run, all_modes) for run in self.results.runs[len(self.all_runs) :]]
        numbers = self.last_trial_numbers
        for classified in added:
            numbers[classified.key] = max(classified.run.trial, numbers.get(classified.key, 0))
        self.all_runs += added
        return added

    @property
    def is_from_run_command(self) -> bool:
        """Whether `mast-ci run` made the results. Only then could a suspicion get extra trials."""
        return self.results.settings is not None and not any(
            classified.run.source for classified in self.first_pass_runs[:1]
        )

    def classify_run(self, run: Run, all_modes: frozenset[str]) -> ClassifiedRun:
        """Classify `run` without the findings whose quote is waived. It may be a baseline or control run."""
        classified = ClassifiedRun.from_run(run, all_modes)
        if not (self._quote_waivers and list_waivable_findings(run)):
            return classified

        def remove_waived(findings: list[Finding]) -> list[Finding]:
            return [
                finding
                for finding in findings
                if not any(self.is_waived_by(waiver, run, finding) for waiver in self._quote_waivers)
            ]

        model = run.model and run.model.model_copy(update={"unproven": remove_waived(run.model.unproven)})
        update = {
            "findings": remove_waived(run.findings),
            "possible": remove_waived(run.possible),
            "model": model,
        }
        unwaived = ClassifiedRun.from_run(run.model_copy(update=update), all_modes)
        waived_modes = (
            {finding.mode for finding in list_waivable_findings(run)}
            - unwaived.found_modes
            - unwaived.possible_modes
            - unwaived.unproven_modes
        )
        return replace(
            unwaived,
            run=run,
            assessed_modes=classified.assessed_modes | waived_modes,
            waived_modes=frozenset(waived_modes),
        )

    def is_waived_by(self, waiver: Waiver, run: Run, finding: Finding) -> bool:
        matches_mode = waiver.mode is None or finding.mode in expand_mode_ids(waiver.mode, self.modes)
        return (
            matches_mode
            and matches_glob(run.scenario, waiver.scenario)
            and contains_quote(finding.quote, waiver.quote)
        )

    def match_scenarios(self, waiver: Waiver) -> set[str]:
        """Return the ids of the scenarios that `waiver` matches."""
        if waiver.scenario and not any(symbol in waiver.scenario for symbol in "*?["):
            return {waiver.scenario} & self.scenario_ids
        return {scenario for scenario in self.scenario_ids if matches_glob(scenario, waiver.scenario)}

    def get_waived_modes(self, scenario: str) -> frozenset[str]:
        return self._waived_modes.get(scenario, _NO_MODES)

    def exclude_waived(self, runs: Sequence[ClassifiedRun]) -> list[ClassifiedRun]:
        return [classified for classified in runs if classified.run.scenario not in self.waived_scenarios]

    @cached_property
    def assessed_modes(self) -> frozenset[str]:
        return _NO_MODES.union(*{classified.assessed_modes for classified in self.first_pass_runs})

    @cached_property
    def assessable_modes(self) -> frozenset[str]:
        """The modes that some judge could assess. An LLM judge counts even if every run was outside its
        scope.
        """
        looked_for = self.assessed_modes.union(
            *{classified.possible_modes for classified in self.first_pass_runs}
        )
        return looked_for.union(self.modes) if has_model_judge(self.results) else looked_for

    @cached_property
    def base_definitions(self) -> list[Results]:
        """The base commit's policy and altered scenarios, as a baseline with no runs."""
        if not (control := self.results.control):
            return []
        return [Results.from_runs([], scenarios=control.altered_scenarios, policy=control.policy)]

    @cached_property
    def last_trial_numbers(self) -> dict[ScenarioKey, int]:
        numbers: dict[ScenarioKey, int] = {}
        for classified in self.all_runs:
            numbers[classified.key] = max(classified.run.trial, numbers.get(classified.key, 0))
        return numbers

    def request_extra_trials(self, trial_counts: Mapping[str, int]) -> list[TrialRequest]:
        """Request the next `trial_counts[scenario]` trials of each scenario, under every variant."""
        variants: Sequence[str | None] = [info.name for info in self.results.variants] or (None,)
        return [
            TrialRequest(key, self.last_trial_numbers.get(key, 0) + offset, "candidate", "baseline_test")
            for scenario, trial_count in trial_counts.items()
            for key in ((scenario, variant) for variant in variants)
            for offset in range(1, trial_count + 1)
        ]

    def downgrade_if_partial(self, check: CheckResult) -> CheckResult:
        """Downgrade a violated `check` that missing runs or other shards could still change."""
        if check.status != "violated" or not (self.results.incomplete or self.results.shard):
            return check
        status, explanation = (
            ("undecided", "the missing runs could change that")
            if self.results.incomplete
            else ("skipped", "that is decided when the shards are merged")
        )
        message = f"{check.message.rstrip('.')}, but {explanation}."
        return check.model_copy(update={"status": status, "message": message, "hint": None, "remedy": None})
