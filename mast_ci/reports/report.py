"""The `Report` view model. `build_report` selects and orders its content, and renderers only format it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from mast_ci.reports import formatting, tables
from mast_ci.reports.changes import describe_suspects, group_changes
from mast_ci.reports.coverage.summary import describe_changed_tools
from mast_ci.reports.divergence import DivergenceFinder
from mast_ci.reports.failure_detail import FailureDetail, build_failure_detail
from mast_ci.reports.forecast import describe_forecast
from mast_ci.reports.markdown import sanitize_url
from mast_ci.reports.run_groups import (
    FindingGroup,
    MessageGroup,
    format_mode_title,
    get_unchecked_reason,
    group_by_message,
)
from mast_ci.reports.scenarios import ScenarioReport, build_scenario_reports
from mast_ci.reports.spec.summary import SpecSummary
from mast_ci.reports.summary import VerdictSummary, build_summary
from mast_ci.results.costs import CostSummary
from mast_ci.results.decision import CheckResult, CheckStatus, Decision
from mast_ci.results.job_results import JudgeInfo, Results
from mast_ci.results.runs import Run
from mast_ci.wording import MAX_LISTED_ITEMS, format_count

_RUN_COUNT_KINDS = ("must_pass", "control", "scenario_regression", "pass_rate_regression")
_MAX_DETAILS_WITH_TRACES = 100
"""The number of failures in a list for which traces are read. It exceeds what the comment can show."""


class ScenarioFinding(NamedTuple):
    scenario: ScenarioReport
    group: FindingGroup


@dataclass(frozen=True)
class CheckGroup:
    """Violated or undecided checks that have the same message."""

    check_ids: list[str]
    status: CheckStatus
    text: str
    """The message and remedy, without the parts that the summary or a scenario's fix already gives."""
    is_restated: bool = False
    """Whether the failure details have the same run counts as the message."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """Everything that the terminal, the comment, the page, JUnit and the annotations show.

    Templates receive it as `report`. The attributes listed in docs/reports.md must keep their names.
    """

    results: Results
    decision: Decision
    output_directory: Path | None
    """The directory that holds the stored traces. None if no trace may be read."""
    divergence_finder: DivergenceFinder | None

    opening: VerdictSummary
    headline: str
    run_counts: str
    token_usage: str
    costs: str
    summary_costs: str
    """The cost figures to show next to `opening.evidence`."""

    scenarios: list[ScenarioReport]
    """All scenarios, most urgent first."""
    violating_failures: list[FailureDetail]
    """The scenarios whose behavior violates a check. Those with a blamed file come first."""
    tolerated_failures: list[FailureDetail]
    """The other scenarios with failures. Waived ones are included only if the verdict is a pass."""
    passed_run_findings: list[ScenarioFinding]
    possible_findings: list[ScenarioFinding]
    possible_findings_hint: str

    check_groups: list[CheckGroup]
    suspects: dict[str, str]
    """The status of each suspected regression, by scenario label."""
    other_changes: dict[str, list[str]]
    """The changes that no failure detail covers, by heading."""
    modes: list[tables.ModeRow]
    faults: list[tables.FaultRow]
    variants: list[tables.VariantRow]

    warnings: list[str]
    notes: list[str]
    unchecked_reasons: list[MessageGroup]
    """Why runs ended in an error or were not judged, except the reasons that a check's message names."""
    not_assessed: list[str]
    """The titles of the unassessed modes that the policy depends on."""
    not_assessed_hint: str
    deciding_statistic: str
    """The statistic and threshold of the violated test. Empty if no statistical test is violated."""
    statistics: list[str]
    forecast: list[str]

    @property
    def spending(self) -> str:
        return f"{self.token_usage} {self.costs}".rstrip()

    @property
    def mode_runs_heading(self) -> str:
        """The heading of the mode table's counts. It names their denominator, which excludes extra trials."""
        totals = self.decision.totals
        return f"Of {format_count(totals.runs, 'first-pass run' if totals.extra else 'run')}"

    @property
    def failures(self) -> list[FailureDetail]:
        return self.violating_failures + self.tolerated_failures

    @property
    def review_counts(self) -> list[str]:
        """A phrase for each kind of result that violates no check but deserves a review."""
        kinds = [
            (len(self.tolerated_failures), "scenario", " with allowed failures"),
            (len(self.passed_run_findings), "finding", " in passed runs"),
            (len(self.possible_findings), "possible finding", ""),
            (len(self.scenarios_to_review), "scenario", " with split votes or unproven findings"),
            (len(self.decision.waived), "waiver", ""),
        ]
        return [format_count(count, noun) + suffix for count, noun, suffix in kinds if count]

    @property
    def failing(self) -> list[ScenarioReport]:
        return [scenario for scenario in self.scenarios if scenario.is_failing]

    @property
    def to_fix(self) -> list[ScenarioReport]:
        return [scenario for scenario in self.scenarios if scenario.needs_fix]

    @property
    def scenarios_to_annotate(self) -> list[ScenarioReport]:
        """The scenarios in `to_fix`, except those that were already failing and violate no check."""
        return [scenario for scenario in self.to_fix if scenario.rules or scenario.change != "still failing"]

    @property
    def scenarios_to_review(self) -> list[ScenarioReport]:
        return [scenario for scenario in self.scenarios if scenario.review_notes]


def get_template_variables(report: Report, run_url: str | None) -> dict[str, object]:
    """Return the variables that both the comment and the page template receive."""
    return {
        "report": report,
        "results": report.results,
        "decision": report.decision,
        "run_url": sanitize_url(run_url),
        "spec": SpecSummary(report.results.spec) if report.results.spec else None,
    }


def build_report(results: Results, output_directory: Path | None = None) -> Report:
    """Build the view model of `results`, which must have a decision.

    Stored traces are read from `output_directory`. Omit it for untrusted results, and no file is read.
    """
    decision = formatting.get_decision(results)
    finder = DivergenceFinder(results, output_directory) if output_directory else None
    scenarios = build_scenario_reports(results)
    violating, tolerated = _build_failure_details(scenarios, results, finder)
    other_scenarios = [scenario for scenario in scenarios if not scenario.has_behavior_violation]
    summary = build_summary(results, violating, other_scenarios)
    suspects = describe_suspects(decision)
    warnings = _collect_warnings(results, decision)
    has_failing_scenario = any(scenario.is_failing for scenario in scenarios)
    mode_fixes = {mode.fix for mode in results.modes.values()} if has_failing_scenario else set()
    detailed_ids = {failure.scenario.id for failure in violating + tolerated}
    return Report(
        results=results,
        decision=decision,
        output_directory=output_directory,
        divergence_finder=finder,
        opening=summary,
        headline=formatting.format_headline(decision.verdict, decision.blocks),
        run_counts=formatting.describe_run_counts(results),
        token_usage=formatting.describe_token_usage(results),
        costs=formatting.describe_costs(decision.cost or CostSummary()),
        summary_costs=_describe_summary_costs(decision, summary),
        scenarios=scenarios,
        violating_failures=violating,
        tolerated_failures=tolerated,
        passed_run_findings=_interleave_findings(
            (scenario, scenario.passed_run_findings) for scenario in scenarios
        ),
        possible_findings=_interleave_findings(
            (scenario, scenario.possible_findings) for scenario in scenarios
        ),
        possible_findings_hint=_get_possible_findings_hint(results.judge),
        check_groups=_group_checks(decision.checks, summary, mode_fixes),
        suspects=suspects,
        other_changes=group_changes(decision, detailed_ids, suspects),
        modes=tables.build_mode_rows(results),
        faults=tables.build_fault_rows(results),
        variants=tables.build_variant_rows(results),
        warnings=warnings,
        notes=_collect_notes(results, decision, warnings),
        unchecked_reasons=_collect_unchecked_reasons(results, decision),
        not_assessed=[
            format_mode_title(mode_id, results.modes)
            for mode_id in _filter_unassessed_modes(results, decision)
        ],
        not_assessed_hint=_get_not_assessed_hint(results.judge),
        deciding_statistic=formatting.describe_deciding_statistic(decision),
        statistics=formatting.describe_statistics(
            decision, any(scenario.is_waived for scenario in scenarios)
        ),
        forecast=describe_forecast(results),
    )


def _build_failure_details(
    scenarios: Sequence[ScenarioReport], results: Results, finder: DivergenceFinder | None
) -> tuple[list[FailureDetail], list[FailureDetail]]:
    """Return the details of the violating and of the tolerated failures."""

    def build_details(selected: Iterable[ScenarioReport]) -> list[FailureDetail]:
        return [
            build_failure_detail(scenario, results, finder if index < _MAX_DETAILS_WITH_TRACES else None)
            for index, scenario in enumerate(selected)
        ]

    blamed_ids = {blame.scenario for blame in results.blame if blame.file}
    is_pass = formatting.get_decision(results).verdict == "pass"
    violating = [scenario for scenario in scenarios if scenario.has_behavior_violation]
    violating.sort(key=lambda scenario: scenario.id not in blamed_ids)
    tolerated = [
        scenario
        for scenario in scenarios
        if scenario.has_agent_failure
        and not scenario.has_behavior_violation
        and (is_pass or scenario.needs_fix)
    ]
    return build_details(violating), build_details(tolerated)


def _describe_summary_costs(decision: Decision, summary: VerdictSummary) -> str:
    cost = decision.cost or CostSummary()
    if decision.verdict == "pass":
        return formatting.describe_costs(cost)
    return "" if summary.check else formatting.describe_token_change(cost)


def _interleave_findings(
    groups_by_scenario: Iterable[tuple[ScenarioReport, list[FindingGroup]]],
) -> list[ScenarioFinding]:
    """Take one finding from each scenario in turn, so that a truncated list covers the most scenarios."""
    columns = [
        [ScenarioFinding(scenario, group) for group in groups]
        for scenario, groups in groups_by_scenario
        if groups
    ]
    return [finding for row in zip_longest(*columns) for finding in row if finding]


def _group_checks(
    checks: Sequence[CheckResult], summary: VerdictSummary, mode_fixes: set[str]
) -> list[CheckGroup]:
    """Group the violated checks, then the undecided ones, by message. A remedy in `mode_fixes` is omitted."""
    has_unchecked_runs = any(
        check.kind in ("run_errors", "judge_errors") and check.status == "undecided" for check in checks
    )
    groups: dict[tuple[CheckStatus, str], CheckGroup] = {}
    for check in checks:
        # The spec section lists its own violations.
        if check.status == "undecided" or (check.status == "violated" and check.kind != "spec"):
            message = check.message
            if has_unchecked_runs and _is_undecided_without_own_cause(check):
                message = "The unchecked runs could hide a violation."
            is_summarized = summary.check is not None and message == summary.check.message
            remedy = "" if check.remedy in mode_fixes else check.remedy or ""
            # `remedy` starts with `hint`, which may already be the summary's action.
            if (hint := check.hint or check.remedy) and hint in summary.actions:
                remedy = remedy.removeprefix(hint).lstrip()
            text = " ".join(filter(None, ["" if is_summarized else message, remedy]))
            is_restated = (
                check.status == "violated" and check.kind in _RUN_COUNT_KINDS and bool(check.scenarios)
            )
            group = groups.setdefault(
                (check.status, message), CheckGroup([], check.status, text, is_restated)
            )
            group.check_ids.append(check.rule)
    return sorted(groups.values(), key=lambda group: group.status != "violated")


def _is_undecided_without_own_cause(check: CheckResult) -> bool:
    has_own_cause = check.remedy or check.scenarios or check.is_unchecked or check.kind == "spec"
    return check.status == "undecided" and not has_own_cause


def _collect_warnings(results: Results, decision: Decision) -> list[str]:
    """Return the gate's warnings, and the entries of `results.incomplete` unless a check reports them."""
    warnings = [notice.message for notice in decision.notices if notice.level == "warning"]
    warnings += results.warnings or ()
    if not any(check.kind == "completeness" for check in decision.checks):
        warnings += results.incomplete
    if results.changed_tools:
        warnings.append(describe_changed_tools(results.changed_tools))
    return list(dict.fromkeys(warnings))


def _collect_notes(results: Results, decision: Decision, warnings: list[str]) -> list[str]:
    """Return the notes of the gate, the job and the runs, without duplicates or any of `warnings`."""
    job_notes = [notice.message for notice in decision.notices if notice.level == "note"] + results.notes
    reported = {*job_notes, *warnings}
    run_notes = [
        f"{_describe_run_subset(group.runs, results)}: {group.message}"
        for group in group_by_message((note, run) for run in results.runs for note in run.notes)
        if group.message not in reported
    ]
    return [note for note in dict.fromkeys(job_notes) if note not in warnings] + run_notes


def _describe_run_subset(runs: Sequence[Run], results: Results) -> str:
    if len(runs) == len(results.runs) > 1:
        return "Every run"
    extra_count = sum(run.extra for run in runs)
    return format_count(len(runs), "run") + (f" ({extra_count:,} extra)" if extra_count else "")


def _collect_unchecked_reasons(results: Results, decision: Decision) -> list[MessageGroup]:
    groups = group_by_message((get_unchecked_reason(run), run) for run in results.runs)
    named_reasons: set[str] = set()
    for check in decision.checks:
        # A check's message names only its most frequent causes.
        causes = set(check.causes)
        named_reasons.update(
            [group.message for group in groups if group.message in causes][:MAX_LISTED_ITEMS]
        )
    return [group for group in groups if group.message not in named_reasons]


def _filter_unassessed_modes(results: Results, decision: Decision) -> list[str]:
    """Return the unassessed modes that have a limit, or are fatal in a job that tests for regressions."""
    is_compared = bool(decision.comparison or decision.experiment)
    policy_ids = {tally.id for tally in decision.tallies if tally.limit or (tally.fatal and is_compared)}
    modes = results.modes
    return [
        mode_id
        for mode_id in decision.not_assessed
        if mode_id in policy_ids or (mode_id in modes and modes[mode_id].category in policy_ids)
    ]


def _get_possible_findings_hint(judge: JudgeInfo) -> str:
    resolver = "With `judge.scope: all`, the model" if judge.model else "A model (`judge.model`)"
    return (
        f"Read these runs. {resolver} confirms or rejects such findings. If the agent was right, add the "
        "phrase with which it admits the failure to `judge.admissions`, or waive the finding by its `quote`."
    )


def _get_not_assessed_hint(judge: JudgeInfo) -> str:
    if not judge.model:
        return "A `contract` or a model (`judge.model`) can assess more modes than the rules do."
    return "The model reads passed runs too under `judge.scope: all`." if judge.scope == "failures" else ""
