"""Builds the title, evidence and action that open the comment and the page, and close the terminal output."""

from collections.abc import Sequence
from dataclasses import dataclass

from mast_ci.reports.failure_detail import FailureDetail
from mast_ci.reports.fixes import describe_changed_files
from mast_ci.reports.formatting import format_paired_counts, get_decision, quote_name
from mast_ci.reports.run_groups import MessageGroup, format_mode_title, group_by_message
from mast_ci.reports.scenarios import ScenarioReport
from mast_ci.results.comparison import RunCount
from mast_ci.results.decision import CheckResult, Decision
from mast_ci.results.job_results import Results
from mast_ci.wording import MAX_LISTED_ITEMS, format_count, format_fraction, join_with_and, truncate_line

_MAX_PROBLEM_LENGTH = 240
_MIN_SCENARIOS_WITH_COMMON_PROBLEM = 3
_COST_PHRASES = {"tokens": "uses more tokens", "usd": "costs more", "seconds": "takes longer"}


@dataclass(frozen=True)
class VerdictSummary:
    """The three lines that summarize the verdict. `title`, `evidence` and `to_do` are template variables."""

    description: str
    """What happened, as a clause that starts in lower case."""
    evidence: str
    actions: Sequence[str] = ()
    """The sentences of `to_do`. Empty for a pass."""
    is_undecided: bool = False
    """Whether `description` is the reason for an undecided verdict."""
    check: CheckResult | None = None
    """The check that these lines report in full, so that the list of checks need not repeat it."""
    scenario_fix: str | None = None
    """The `FailureDetail.fix` that `to_do` contains, so that the detail need not repeat it."""

    @property
    def to_do(self) -> str:
        return " ".join(self.actions)

    @property
    def title(self) -> str:
        return f"undecided, because {self.description}" if self.is_undecided else self.description


def build_summary(
    results: Results, failures: Sequence[FailureDetail], other_scenarios: Sequence[ScenarioReport]
) -> VerdictSummary:
    """Summarize the verdict. `failures` are the scenarios that violate a check, most relevant first."""
    decision = get_decision(results)
    if decision.verdict == "pass":
        return VerdictSummary("passed", decision.reason)
    status = "undecided" if decision.verdict == "undecided" else "violated"
    if not (check := next((check for check in decision.checks if check.status == status), None)):
        return VerdictSummary(decision.verdict, decision.reason)
    if decision.verdict == "undecided":
        to_do = _get_hint(check) or "Fix the cause and run again."
        description = _describe_undecided_check(check, results)
        return VerdictSummary(description, check.message, [to_do], is_undecided=True, check=check)
    return (
        _summarize_failures(decision, failures, other_scenarios)
        if failures
        else _summarize_violation(check, results)
    )


def _get_hint(check: CheckResult) -> str | None:
    """Return the hint of `check`. Results of earlier releases have only a remedy."""
    return check.hint or check.remedy


def _summarize_failures(
    decision: Decision, failures: Sequence[FailureDetail], other_scenarios: Sequence[ScenarioReport]
) -> VerdictSummary:
    first = failures[0]
    if len(failures) == 1:
        sentences = [first.run_summary, _describe_problem(first), first.symptom]
    else:
        sentences = [_describe_combined_counts(decision, failures), _describe_common_symptom(failures)]
    evidence = " ".join(filter(None, [*sentences, _describe_other_scenarios(other_scenarios)]))
    description = _describe_failing_scenarios([failure.scenario for failure in failures])
    action, *other_actions = first.actions
    if first.blame_action:
        return VerdictSummary(description, evidence, [action])
    prefix = f"Start with {quote_name(first.scenario.id)}. " if len(failures) > 1 else ""
    return VerdictSummary(description, evidence, [prefix + action, *other_actions], scenario_fix=first.fix)


def _describe_problem(failure: FailureDetail, label: str = "Why") -> str:
    if not failure.problems:
        return ""
    problem = failure.problems[0]
    # A failure mode is more informative than an unmet expectation, but does not mention a denied call.
    if failure.symptom and not problem.runs[0].denied:
        return ""
    message = truncate_line(problem.message, _MAX_PROBLEM_LENGTH)
    return (
        f"{label}: {message}" if message.endswith(('."', '?"', '!"')) else f"{label}: {message.rstrip('.')}."
    )


def _describe_failing_scenarios(scenarios: Sequence[ScenarioReport]) -> str:
    """Describe the failure, and attribute it to the change only if a regression test has proven that."""
    names = _format_scenario_ids([scenario.id for scenario in scenarios])
    if all(scenario.has_regressed for scenario in scenarios):
        runs = [run for scenario in scenarios for run in scenario.runs]
        bad_count = sum(run.outcome == "failed" or bool(run.findings) for run in runs)
        return (
            f"this change breaks {names}" if 2 * bad_count > len(runs) else f"this change makes {names} worse"
        )
    if not all(scenario.failed_runs for scenario in scenarios):
        return f"the agent shows a failure mode in {names}"
    adverb = "now " if all(scenario.change == "newly failing" for scenario in scenarios) else ""
    return f"{names} {adverb}{'fails' if len(scenarios) == 1 else 'fail'}"


def _describe_combined_counts(decision: Decision, failures: Sequence[FailureDetail]) -> str:
    comparisons = [
        paired for failure in failures if (paired := failure.paired_comparison) and not paired.mode
    ]
    if decision.experiment and len(comparisons) == len(failures):
        base = _sum_counts([paired.base for paired in comparisons])
        candidate = _sum_counts([paired.here for paired in comparisons])
        return f"Together they passed {format_paired_counts(base, candidate, decision.experiment.base)}."
    runs = [run for failure in failures for run in failure.scenario.regular_runs]
    if not (failed_count := sum(run.outcome == "failed" for run in runs)):
        return f"They have findings in {format_fraction(sum(bool(run.findings) for run in runs), len(runs))}."
    comparison = decision.comparison
    if comparison and comparison.before.runs and any(failure.scenario.has_regressed for failure in failures):
        return (
            f"The suite passed {format_paired_counts(comparison.before, comparison.after, 'the baseline')}."
        )
    return f"They failed {format_fraction(failed_count, len(runs))}."


def _describe_common_symptom(failures: Sequence[FailureDetail]) -> str:
    if problem := _find_common_problem(failures):
        scenario_count = len(problem.scenario_ids)
        subject = "All" if scenario_count == len(failures) else f"{scenario_count:,} of them"
        message = truncate_line(problem.message, _MAX_PROBLEM_LENGTH).rstrip(".")
        return f"{subject} fail with the same error: {message}."
    first, *others = failures
    if not first.primary_finding:
        return _describe_problem(first, f"Why {quote_name(first.scenario.id)} fails")
    other_modes = [other.primary_finding.finding.mode for other in others if other.primary_finding]
    same_mode_count = other_modes.count(first.primary_finding.finding.mode)
    suffix = f" The same failure mode shows in {same_mode_count:,} more." if same_mode_count else ""
    return f"In {quote_name(first.scenario.id)}, {first.symptom[0].lower()}{first.symptom[1:]}{suffix}"


def _find_common_problem(failures: Sequence[FailureDetail]) -> MessageGroup | None:
    """Return the failure message that most of `failures` share, which suggests a single defect."""
    problems = group_by_message(
        (run.problem, run) for failure in failures for run in failure.scenario.failed_runs
    )
    threshold = max(_MIN_SCENARIOS_WITH_COMMON_PROBLEM, len(failures) // 2 + 1)
    return problems[0] if problems and len(problems[0].scenario_ids) >= threshold else None


def _describe_other_scenarios(scenarios: Sequence[ScenarioReport]) -> str:
    passing_count = sum(all(run.outcome == "passed" for run in scenario.runs) for scenario in scenarios)
    if not passing_count:
        return ""
    if len(scenarios) == 1:
        return "The other scenario passes."
    if passing_count == len(scenarios):
        return f"The other {passing_count:,} scenarios pass."
    verb = "passes" if passing_count == 1 else "pass"
    return f"Of the other {len(scenarios):,} scenarios, {passing_count:,} {verb} every run."


def _summarize_violation(check: CheckResult, results: Results) -> VerdictSummary:
    """Summarize a violated check that no failing scenario explains."""
    description, evidence = "the runs break the policy", check.message
    default_hint = "Fix the agent, or add a waiver that gives a reason."
    if check.is_cost and check.unit:
        reference = "with this change" if check.is_regression else "than the policy allows"
        description = f"the agent {_COST_PHRASES[check.unit]} {reference}"
        start = f", starting with {quote_name(check.scenarios[0])}" if check.scenarios else ""
        default_hint = (
            f"Cut the agent's model calls or their input{start}. "
            f"If the cost is intended, raise {quote_name(check.rule)} in the policy."
        )
    elif check.kind == "spec":
        # The spec section lists its findings in full, so this only points to the first.
        location = f" at {quote_name(check.location)}" if check.location else ""
        description = "the agents' definition has a fault"
        evidence = f"Its review found {quote_name(check.rule.removeprefix('spec.'))}{location}."
        default_hint = "Fix it."
    changed_files = describe_changed_files(results.control) if check.is_regression else ""
    actions = list(filter(None, [_get_hint(check) or default_hint, changed_files]))
    return VerdictSummary(description, evidence, actions, check=check)


def _describe_undecided_check(check: CheckResult, results: Results) -> str:
    match check.kind:
        case "baseline":
            return "there was no baseline to compare with"
        case "completeness":
            return "runs are missing" if results.incomplete else "nothing could be checked"
        case "spec":
            return "the agents' definition could not be checked"
        case "mode_limit" if check.mode:
            return f"{format_mode_title(check.mode, results.modes)} could not be ruled out"
        case _:
            subject = _format_scenario_ids(check.scenarios) if check.scenarios else "some runs"
            return f"{subject} could not be checked"


def _format_scenario_ids(scenario_ids: Sequence[str]) -> str:
    if len(scenario_ids) > MAX_LISTED_ITEMS:
        return format_count(len(scenario_ids), "scenario")
    return join_with_and(map(quote_name, scenario_ids))


def _sum_counts(counts: Sequence[RunCount]) -> RunCount:
    return RunCount(hits=sum(count.hits for count in counts), runs=sum(count.runs for count in counts))
