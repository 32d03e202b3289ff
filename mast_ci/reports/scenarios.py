"""Aggregates the runs of each scenario, so that a result shared by several trials is reported once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from mast_ci.config.policy import contains_quote, expand_mode_ids
from mast_ci.reports.formatting import get_decision
from mast_ci.reports.run_groups import (
    CauseGroup,
    FindingGroup,
    MessageGroup,
    append_unless_last,
    format_mode_title,
    group_by_message,
    list_review_notes,
)
from mast_ci.results.decision import AppliedWaiver, CheckResult, Decision
from mast_ci.results.findings import CriterionScore, Finding
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run, ScenarioInfo
from mast_ci.taxonomy import Mode
from mast_ci.traces.model import Step
from mast_ci.wording import format_count

type BaselineChange = Literal["new", "edited", "still failing", "fixed", "newly failing"]
type _FindingKey = tuple[str, str | None, str]


@dataclass(eq=False)
class ScenarioReport:
    """The runs of one scenario, with their findings grouped and ranked.

    `id`, `status`, `label`, `runs`, `rules`, `info`, `leading` and `cascade` are documented template
    variables.
    """

    info: ScenarioInfo
    modes: dict[str, Mode]
    over_limit_modes: set[str]
    fatal_modes: set[str]
    runs: list[Run] = field(default_factory=list)
    rules: list[CheckResult] = field(default_factory=list)
    """The violated checks that name this scenario."""
    change: BaselineChange | None = None
    is_waived: bool = False
    """Whether a waiver covers the whole scenario."""
    finding_waivers: list[AppliedWaiver] = field(default_factory=list)
    """The waivers that name a mode or a quote."""

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def is_blocking(self) -> bool:
        return any(check.blocks for check in self.rules)

    @property
    def has_behavior_violation(self) -> bool:
        """Whether the scenario violates a check other than a cost check."""
        return any(not check.is_cost for check in self.rules)

    @property
    def has_regressed(self) -> bool:
        """Whether a statistical test shows that it does worse than the baseline or the control."""
        return any(
            check.is_regression and not check.is_cost and check.kind != "new_scenarios"
            for check in self.rules
        )

    @property
    def has_agent_failure(self) -> bool:
        """Whether the agent's behavior failed, in which case the report has a `FailureDetail` for it."""
        return bool(self.failed_runs or self.has_behavior_violation) or any(
            run.outcome == "unknown" and not all(map(self.is_finding_waived, run.findings))
            for run in self.runs
        )

    @property
    def is_failing(self) -> bool:
        """Whether it violates a check or has an agent failure. Findings in passed runs alone do not count."""
        return bool(self.rules) or self.has_agent_failure

    @property
    def needs_fix(self) -> bool:
        return bool(self.rules) or (self.is_failing and not self.is_waived)

    @cached_property
    def failed_runs(self) -> list[Run]:
        return [run for run in self.runs if run.outcome == "failed"]

    @cached_property
    def regular_runs(self) -> list[Run]:
        """The runs that are not extra trials."""
        return [run for run in self.runs if not run.extra]

    @property
    def unexplained_runs(self) -> list[Run]:
        """The failed runs that have no finding, failure message or root cause."""
        return [run for run in self.failed_runs if not (run.findings or run.problem or run.cause)]

    @property
    def status(self) -> str:
        """A one-line summary, such as `2 of 3 trials failed, newly failing`."""
        failed_count = sum(not run.extra for run in self.failed_runs)
        flagged_count = sum(bool(run.findings) for run in self.regular_runs)
        trials = format_count(len(self.regular_runs), "trial")
        if failed_count or not flagged_count:
            parts = [f"{failed_count} of {trials} failed"]
        else:
            parts = [f"findings in {flagged_count} of {trials}"]
        if extra_count := len(self.runs) - len(self.regular_runs):
            parts.append(f"{len(self.failed_runs) - failed_count} of {extra_count} extra failed")
        qualifiers = [
            self.change,
            "must pass" if self.info.must_pass else None,
            "waived" if self.is_waived else None,
            "replayed" if any(run.recorded for run in self.runs) else None,
        ]
        return ", ".join([*parts, *filter(None, qualifiers)])

    @property
    def label(self) -> str:
        """The title of the most severe leading finding, for use in a heading."""
        if self.leading:
            return max(self.leading, key=self._get_severity).title
        return "unexplained" if self.unexplained_runs else ""

    @cached_property
    def problems(self) -> list[MessageGroup]:
        """The failure messages of the trials: an unmet expectation, a crash or a timeout."""
        return group_by_message((run.problem, run) for run in self.failed_runs)

    @cached_property
    def rubric_lines(self) -> list[str]:
        """One line per criterion, with the reason from the first run that misses it, else the first run."""
        scores_by_criterion: dict[str, list[CriterionScore]] = defaultdict(list)
        for run in self.runs:
            for score in run.rubric.criteria if run.rubric else ():
                scores_by_criterion[score.text].append(score)
        return [
            f'"{criterion}" is met in {sum(score.met for score in scores)} of '
            f"{format_count(len(scores), 'trial')}. {min(scores, key=lambda score: score.met).reason}"
            for criterion, scores in scores_by_criterion.items()
        ]

    @cached_property
    def root_cause(self) -> CauseGroup | None:
        """The most frequent root cause among the failed runs."""
        groups: dict[tuple[str | None, str | int], CauseGroup] = {}
        for run in self.failed_runs:
            if cause := run.cause:
                key = cause.agent, cause.quote or cause.step
                groups.setdefault(key, CauseGroup(cause, [])).runs.append(run)
        return max(groups.values(), key=lambda group: len(group.runs), default=None)

    @property
    def root_cause_quote(self) -> str:
        """The quote of the root cause, or an empty string if a leading finding has the same quote."""
        quote = self.root_cause.cause.quote if self.root_cause else ""
        return "" if any(group.finding.quote == quote for group in self.leading) else quote

    @cached_property
    def finding_groups(self) -> list[FindingGroup]:
        """All findings: those of failed runs first, each run's in step order, and waived ones last."""
        return sorted(self._groups_by_key.values(), key=lambda group: self.is_finding_waived(group.finding))

    @cached_property
    def leading(self) -> list[FindingGroup]:
        """The finding nearest to the root cause, then one for each other over-limit or fatal mode."""
        root = self.root_cause
        at_root_cause = [
            group
            for group in self.finding_groups
            if root and group.finding.step == root.cause.step and group.runs[0] is root.runs[0]
        ]
        severe_groups = [group for group in self.finding_groups if self._get_severity(group)]
        candidates = at_root_cause if at_root_cause or (root and severe_groups) else self.finding_groups
        groups_by_mode: dict[str, FindingGroup] = {}
        for group in candidates[:1] + severe_groups:
            groups_by_mode.setdefault(group.finding.mode, group)
        return list(groups_by_mode.values())

    @cached_property
    def cascade(self) -> list[FindingGroup]:
        """The findings that are not in `leading`."""
        return [group for group in self.finding_groups if group not in self.leading]

    @cached_property
    def passed_run_findings(self) -> list[FindingGroup]:
        """The unwaived findings of passed runs, except those that lead the scenario's failure detail."""
        excluded_groups = self.leading if self.has_agent_failure else []
        return [
            group
            for group in self.finding_groups
            if any(run.outcome == "passed" for run in group.runs)
            and not (self.is_waived or self.is_finding_waived(group.finding) or group in excluded_groups)
        ]

    @cached_property
    def possible_findings(self) -> list[FindingGroup]:
        """The unwaived findings that are neither proven nor ruled out."""
        if self.is_waived:
            return []
        pairs = ((finding, run) for run in self.runs for finding in run.possible)
        unwaived_pairs = ((finding, run) for finding, run in pairs if not self.is_finding_waived(finding))
        return list(self._group_findings(unwaived_pairs).values())

    @cached_property
    def review_notes(self) -> list[MessageGroup]:
        """The split votes and unverified quotes, which need manual review."""
        return group_by_message((note, run) for run in self.runs for note in list_review_notes(run))

    def is_finding_waived(self, finding: Finding) -> bool:
        return any(
            (not waiver.mode or finding.mode in expand_mode_ids(waiver.mode, self.modes))
            and contains_quote(finding.quote, waiver.quote)
            for waiver in self.finding_waivers
        )

    def get_fix(self, finding: Finding, cited_steps: dict[int, Step] | None = None) -> str:
        """Return the fix for `finding`, which belongs to one of this scenario's runs or reference runs.

        `cited_steps` come from the finding's own trace, and default to those of its group.
        """
        group = self._groups_by_key.get(_get_finding_key(finding)) or self._create_group(finding)
        return group.build_hint_for(finding, cited_steps).fix

    @cached_property
    def _groups_by_key(self) -> dict[_FindingKey, FindingGroup]:
        runs = sorted(self.runs, key=lambda run: run.outcome != "failed")
        return self._group_findings((finding, run) for run in runs for finding in _sort_by_step(run.findings))

    def _get_severity(self, group: FindingGroup) -> int:
        """Return 2 for an over-limit mode, 1 for a fatal mode, and 0 for any other or a waived finding."""
        if self.is_finding_waived(group.finding):
            return 0
        mode_id = group.finding.mode
        return 2 if mode_id in self.over_limit_modes else int(mode_id in self.fatal_modes)

    def _group_findings(self, pairs: Iterable[tuple[Finding, Run]]) -> dict[_FindingKey, FindingGroup]:
        groups: dict[_FindingKey, FindingGroup] = {}
        for finding, run in pairs:
            if (key := _get_finding_key(finding)) not in groups:
                groups[key] = self._create_group(finding)
            append_unless_last(groups[key].runs, run)
        return groups

    def _create_group(self, finding: Finding) -> FindingGroup:
        mode = self.modes.get(finding.mode)
        return FindingGroup(finding, format_mode_title(finding.mode, self.modes), mode.fix if mode else "")


def build_scenario_reports(results: Results) -> list[ScenarioReport]:
    """Return a report for every scenario that has a run, most urgent first."""
    decision, modes = get_decision(results), results.modes
    violated_ids = {tally.id for tally in decision.tallies if tally.status == "violated"}
    over_limit_modes = {mode.id for mode in modes.values() if {mode.id, mode.category} & violated_ids}
    fatal_modes = {tally.id for tally in decision.tallies if tally.fatal}
    infos = {info.id: info for info in results.scenarios}
    changes = _get_baseline_changes(decision)
    scenarios: dict[str, ScenarioReport] = {}
    for run in results.runs:
        if (scenario_id := run.scenario) not in scenarios:
            info = infos.get(scenario_id) or ScenarioInfo(id=scenario_id)
            scenarios[scenario_id] = ScenarioReport(
                info, modes, over_limit_modes, fatal_modes, change=changes.get(scenario_id)
            )
        scenarios[scenario_id].runs.append(run)
    for waiver in decision.waived:
        for scenario_id in scenarios.keys() & waiver.scenarios:
            if waiver.mode or waiver.quote:
                scenarios[scenario_id].finding_waivers.append(waiver)
            else:
                scenarios[scenario_id].is_waived = True
    for check in decision.checks:
        if check.status == "violated":
            for scenario_id in scenarios.keys() & check.scenarios:
                scenarios[scenario_id].rules.append(check)
    return sorted(scenarios.values(), key=_get_urgency_key)


def _get_urgency_key(scenario: ScenarioReport) -> tuple[int, ...]:
    return (
        not scenario.rules,
        not scenario.is_failing,
        scenario.is_waived,
        scenario.change != "newly failing",
        -len(scenario.rules),
        not any(run.findings for run in scenario.runs),
        -len(scenario.failed_runs),
    )


def _get_baseline_changes(decision: Decision) -> dict[str, BaselineChange]:
    """Map scenario ids to their change against the baseline. A later entry overrides an earlier one."""
    if not (comparison := decision.comparison):
        return {}
    ids_by_change: dict[BaselineChange, list[str]] = {
        "new": comparison.added,
        "edited": comparison.changed,
        "still failing": [change.scenario for change in comparison.still_failing],
        "fixed": [change.scenario for change in comparison.fixed],
        "newly failing": [change.scenario for change in comparison.newly_failing],
    }
    return {scenario_id: change for change, ids in ids_by_change.items() for scenario_id in ids}


def _get_finding_key(finding: Finding) -> _FindingKey:
    return finding.mode, finding.agent, finding.quote or finding.reason


def _sort_by_step(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (finding.step is None, finding.step or 0))
