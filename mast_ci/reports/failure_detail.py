"""Explains one failing scenario: its run counts, the relevant steps, the cause and the fix."""

import math
from functools import cached_property
from typing import NamedTuple

from mast_ci.reports.blame import describe_revert_result
from mast_ci.reports.changes import is_notable_comparison
from mast_ci.reports.divergence import DivergenceFinder, TraceDivergence, get_common_prefix_length
from mast_ci.reports.fixes import (
    ReferenceComparison,
    build_crash_fix,
    build_denial_fix,
    build_trace_fix,
    describe_blame_command,
    describe_changed_files,
    list_tool_calls,
)
from mast_ci.reports.formatting import (
    describe_paired_runs,
    format_paired_counts,
    format_trials,
    get_decision,
    quote_name,
)
from mast_ci.reports.run_groups import FindingGroup, MessageGroup
from mast_ci.reports.sanitize import sanitize_line
from mast_ci.reports.scenarios import ScenarioReport
from mast_ci.reports.workspace_diff import WorkspaceDiff
from mast_ci.results.blame import BlameResult, PromptDiff
from mast_ci.results.comparison import PairedComparison
from mast_ci.results.findings import FailedTurn, Finding, RootCause
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.traces.model import Step, Trace
from mast_ci.wording import format_count, format_fraction, join_with_and

_MAX_RELATED_STEPS = 2
_MAX_STEP_TEXT_LENGTH = 160
_MAX_QUOTE_LENGTH = 500
_MAX_DIFF_LINES = 20
_MAX_COMMON_PREFIX_LENGTH = 100
_CHANGE_NOTES = {"new": "It is new.", "edited": "It was edited."}


class ExcerptRow(NamedTuple):
    label: str
    text: str


class FailureDetail:
    """The explanation of a failing scenario, shared by every renderer.

    If `finder` is None, no trace is read and the excerpt holds only the findings' quotes.
    """

    def __init__(self, scenario: ScenarioReport, results: Results, finder: DivergenceFinder | None) -> None:
        self.scenario = scenario
        self._results = results
        self._decision = get_decision(results)
        self._finder = finder
        self.primary_finding: FindingGroup | None = next(iter(scenario.leading), None)
        example_runs = self.primary_finding.runs if self.primary_finding else scenario.failed_runs
        self.example_run: Run | None = next(iter(example_runs), None)
        """The run whose steps are shown."""

    @cached_property
    def paired_comparison(self) -> PairedComparison | None:
        """The scenario's paired runs with the control, unless none of them failed."""
        comparisons = self._decision.experiment.scenarios if self._decision.experiment else []
        matching = (comparison for comparison in comparisons if comparison.scenario == self.scenario.id)
        return next(filter(is_notable_comparison, matching), None)

    @cached_property
    def run_summary(self) -> str:
        """The run counts as sentences, such as: It passed 9 of 9 on main and 0 of 9 here."""
        scenario = self.scenario
        sentences = [
            *self._describe_run_counts(),
            self._describe_open_suspicion(),
            _CHANGE_NOTES.get(scenario.change or ""),
            "It must pass every time." if scenario.info.must_pass else "",
            "Its runs were replayed." if any(run.recorded for run in scenario.runs) else "",
        ]
        return " ".join(filter(None, sentences))

    @cached_property
    def symptom(self) -> str:
        """A sentence that describes the primary finding, or an empty string if there is none."""
        if not (group := self.primary_finding):
            return ""
        symptom, failed_runs = group.hint.symptom, self.scenario.failed_runs
        sentence = f"{symptom} ({group.title})" if symptom else f"The agent shows {group.title}"
        affected_count = sum(group.finding.mode in run.modes for run in failed_runs)
        if affected_count == len(failed_runs):
            return f"{sentence}."
        if not affected_count:
            return f"{sentence} in a run that did not fail."
        return f"{sentence} in {format_fraction(affected_count, len(failed_runs), 'failed run')}."

    @cached_property
    def problems(self) -> list[MessageGroup]:
        """The failure messages, except those that repeat the primary finding's quote or reason."""
        finding = self.primary_finding.finding if self.primary_finding else None
        texts = [finding.quote, finding.reason] if finding else []
        return [
            problem
            for problem in self.scenario.problems
            if not any(text and text in problem.message for text in texts)
        ]

    @property
    def unexplained_note(self) -> str:
        """A sentence that lists the failed trials for which nothing says why they failed."""
        runs = self.scenario.unexplained_runs
        return f"Unexplained: no failure mode was found in {format_trials(runs)}." if runs else ""

    @cached_property
    def secondary_findings(self) -> list[FindingGroup]:
        """The findings that are neither leading nor listed under the passed runs."""
        passed_run_findings = set(self.scenario.passed_run_findings)
        return [group for group in self.scenario.cascade if group not in passed_run_findings]

    @cached_property
    def excerpt_rows(self) -> list[ExcerptRow]:
        """The steps that show the failure, and the reference run's step at the first divergence."""
        cited_steps = self.primary_finding.cited_steps if self.primary_finding else {}
        texts = {number: _format_step(step) for number, step in cited_steps.items()}
        claims: list[RootCause | Finding] = []
        if self.scenario.root_cause:
            claims.append(self.scenario.root_cause.cause)
        if self.primary_finding:
            claims.append(self.primary_finding.finding)
        for claim in claims:
            number, quote = claim.step or 0, sanitize_line(claim.quote, _MAX_QUOTE_LENGTH)
            if quote not in texts.get(number, ""):
                texts[number] = _format_quote(quote, cited_steps.get(number))
        keyed_rows: list[tuple[float, ExcerptRow]] = []
        if divergence := self._first_divergence:
            texts.setdefault(divergence.failed.number, _format_step(divergence.failed.step))
            earlier_calls = list_tool_calls(self._example_trace.steps[: divergence.failed.number - 1])
            if earlier_calls and (last_call := earlier_calls[-1])[1].failed:
                texts.setdefault(last_call[0], _format_step(last_call[1]))
            reference_row = ExcerptRow(self._reference_label, _format_step(divergence.passed.step))
            keyed_rows.append((divergence.failed.number + 0.5, reference_row))
        if turn := self._failed_turn:
            first_step, last_step = turn.steps or (0, math.inf)
            keyed_rows.append(
                (first_step - 0.5, ExcerptRow(f"turn {turn.number}", f"user: {_quote_text(turn.say)}"))
            )
            answer = _quote_text(turn.answer)
            if answer not in texts.values():
                keyed_rows.append((last_step + 0.25, ExcerptRow("answer", answer)))
        for number, text in texts.items():
            keyed_rows.append((number, ExcerptRow(f"step {number}" if number else "quote", text)))
        return [row for _, row in sorted(keyed_rows)]

    @property
    def excerpt(self) -> str:
        """`excerpt_rows` as text in two aligned columns."""
        width = max((len(row.label) for row in self.excerpt_rows), default=0)
        return "\n".join(f"{row.label:<{width}}  {row.text}" for row in self.excerpt_rows)

    @property
    def divergence_summary(self) -> str:
        """A sentence that names the first call that differs from the reference run."""
        if not (divergence := self._first_divergence) or divergence.kind != "call":
            return ""
        return (
            f"The runs diverge at step {divergence.failed.number}: this one {divergence.failed.action}, "
            f"and the one that passed {self._reference_label} {divergence.passed.action}."
        )

    @cached_property
    def blame(self) -> BlameResult | None:
        """The scenario's blame result, preferring one that names a file."""
        matching = [blame for blame in self._results.blame if blame.scenario == self.scenario.id]
        return min(matching, key=lambda blame: not blame.file, default=None)

    @property
    def blamed_location(self) -> str:
        """The file and line of the change that broke the scenario, or an empty string if unresolved."""
        if not (self.blame and self.blame.file):
            return ""
        if self.blame.change in ("added", "deleted", "renamed"):
            return f"{quote_name(self.blame.file)}, which was {self.blame.change}"
        return _format_source_location(self.blame.file, self.blame.line)

    @property
    def blame_action(self) -> str:
        return f"Undo or fix the change to {self.blamed_location}." if self.blamed_location else ""

    @property
    def blame_summary(self) -> str:
        if not (blame := self.blame):
            return ""
        if blame.file:
            return f"{self.blamed_location}. {describe_revert_result(blame)}".rstrip()
        reason = f" {blame.problem.rstrip('.')}." if blame.problem else ""
        candidate_files = join_with_and(map(quote_name, blame.files_left), 8)
        return f"Unresolved.{reason}" + (f" It may be in {candidate_files}." if candidate_files else "")

    @property
    def blamed_hunk(self) -> str:
        return shorten_diff(self.blame.diff) if self.blame and self.blame.file else ""

    @cached_property
    def prompt_diff(self) -> PromptDiff | None:
        """The scenario's prompt diff, preferring one that has changes."""
        matching = [diff for diff in self._results.prompt_diffs if diff.scenario == self.scenario.id]
        return min(matching, key=lambda diff: not diff.parts, default=None)

    @property
    def prompt_diff_summary(self) -> str:
        if not (diff := self.prompt_diff):
            return ""
        if not diff.parts:
            return f"The model's prompt, tools and settings are the same as on {diff.base}."
        omitted = f" The diff omits {format_count(diff.left_out, 'more line')}." if diff.left_out else ""
        return f"Changed since {diff.base}, in the model request: {join_with_and(diff.parts, 6)}.{omitted}"

    @cached_property
    def workspace_diff(self) -> WorkspaceDiff | None:
        """The changes that the agent made to its workspace in `example_run`."""
        return (
            self._finder.load_workspace_diff(self.example_run) if self._finder and self.example_run else None
        )

    @property
    def workspace_summary(self) -> str:
        if not (self.workspace_diff and self.example_run):
            return ""
        change = "made these changes to" if self.workspace_diff.text else "changed no file in"
        return f"In {format_trials([self.example_run])}, the agent {change} its workspace."

    @property
    def fix(self) -> str:
        """What to change in the agent, followed by what to do if its behavior is intended."""
        return " ".join(filter(None, self._fix_sentences))

    @property
    def actions(self) -> list[str]:
        """The blamed change, or else `fix` and how to find the change that broke the scenario."""
        if self.blame_action:
            return [self.blame_action]
        action, alternative = self._fix_sentences
        control = self._results.control if self._has_passed_on_base else None
        command = "" if self.blame else describe_blame_command(control, self.scenario.id)
        return list(filter(None, [action, describe_changed_files(control), command, alternative]))

    @property
    def _has_passed_on_base(self) -> bool:
        paired = self.paired_comparison
        is_worse_than_control = paired and not paired.mode and paired.base.hits > paired.here.hits
        return bool(
            self.scenario.has_regressed or self.scenario.change == "newly failing" or is_worse_than_control
        )

    @cached_property
    def _fix_sentences(self) -> tuple[str, str]:
        run, info = self.example_run, self.scenario.info
        if self.primary_finding and not (run and run.denied):
            return self.primary_finding.fix, ""
        steps = self._example_trace.steps
        if run and run.denied:
            alternative = "If the call is intended, replace its `deny` with `returns` under `tools`."
            return build_denial_fix(run, steps, self._compare_with_reference()), alternative
        if run and run.ending == "crashed":
            return build_crash_fix(run, steps), ""
        location = f" in {_format_source_location(info.file, info.line)}" if info.file else ""
        if run and run.budget and run.budget.status == "rejected":
            action = "Limit the agent's turns, or shorten its prompt and its tools' results."
            return action, f"If the cost is intended, raise the scenario's `budget`{location}."
        answer = f"its answer in turn {self._failed_turn.number}" if self._failed_turn else "its answer"
        offered_tools = list(self._example_trace.tools or ())
        action = build_trace_fix(steps, offered_tools, self._compare_with_reference(), answer)
        return action, f"If its behaviour is right, update the scenario{location}."

    @property
    def _example_trace(self) -> Trace:
        """The trace of `example_run`. It is empty if it cannot be loaded."""
        trace = self._finder.load_trace(self.example_run) if self._finder and self.example_run else None
        return trace or Trace()

    def _compare_with_reference(self) -> ReferenceComparison | None:
        if not (self._finder and self.example_run):
            return None
        reference = self._finder.find_reference(self.example_run)
        trace = self._finder.load_trace(reference.run) if reference else None
        return (
            ReferenceComparison(self._reference_label, trace.steps, self._first_divergence) if trace else None
        )

    @cached_property
    def _first_divergence(self) -> TraceDivergence | None:
        if not (self._finder and self.example_run):
            return None
        divergences = self._finder.find_divergences(self.example_run)
        if turn := self._failed_turn:
            first_step, last_step = turn.steps or (0, 0)
            divergences = [item for item in divergences if first_step <= item.failed.number <= last_step]
        return next(iter(divergences), None)

    @property
    def _failed_turn(self) -> FailedTurn | None:
        return self.example_run.failed_turn if self.example_run else None

    @property
    def _reference_label(self) -> str:
        assert self._finder and self.example_run
        reference = self._finder.find_reference(self.example_run)
        assert reference
        if reference.origin == "job":
            return f"in trial {reference.run.trial}"
        if reference.origin == "control" and self._results.control:
            return f"on {sanitize_line(self._results.control.name, 30)}"
        return "on the baseline"

    def _describe_open_suspicion(self) -> str:
        comparison = self._decision.comparison
        if not comparison or self.scenario.has_behavior_violation:
            return ""
        for suspect in comparison.suspects:
            if suspect.scenario == self.scenario.id and suspect.status == "open":
                if suspect.trials_needed is None:
                    return "The baseline has too few trials to prove a regression."
                return f"{format_count(suspect.trials_needed, 'more trial')} would show whether it regressed."
        return ""

    def _describe_run_counts(self) -> list[str]:
        scenario, experiment = self.scenario, self._decision.experiment
        if experiment and (paired := self.paired_comparison):
            counts = describe_paired_runs(paired, experiment.base) + _format_variant_suffix(paired.variant)
            if paired.status != "same":
                return [f"It {counts}."]
            # A control that is not isolated may be running the candidate's code, so a tie proves nothing.
            if experiment.control == "sound":
                return [self._describe_regular_runs(), f"In fresh runs it {counts}."]
        sentences = [self._describe_regular_runs()]
        if extra_count := len(scenario.runs) - len(scenario.regular_runs):
            failed_count = sum(run.extra for run in scenario.failed_runs)
            sentences.append(f"It then failed {format_fraction(failed_count, extra_count, 'extra run')}.")
        return sentences

    def _describe_regular_runs(self) -> str:
        scenario, comparison = self.scenario, self._decision.comparison
        changes = [*comparison.newly_failing, *comparison.still_failing] if comparison else []
        if change := next((change for change in changes if change.scenario == scenario.id), None):
            adverb = "Newly" if change.before.hits == change.before.runs else "Still"
            counts = format_paired_counts(change.before, change.after, "the baseline")
            return f"{adverb} failing: it passed {counts}{_format_variant_suffix(change.variant)}."
        run_count = len(scenario.regular_runs)
        failed_count = sum(not run.extra for run in scenario.failed_runs)
        if failed_count or not scenario.finding_groups:
            return f"It failed {format_fraction(failed_count, run_count)}."
        flagged_count = sum(bool(run.findings) for run in scenario.regular_runs)
        return f"It has findings in {format_fraction(flagged_count, run_count)}."


def build_failure_detail(
    scenario: ScenarioReport, results: Results, finder: DivergenceFinder | None
) -> FailureDetail:
    """Create the detail of `scenario`, and load the steps that its primary finding cites through `finder`."""
    detail = FailureDetail(scenario, results, finder)
    if finder and (group := detail.primary_finding) and (trace := finder.load_trace(group.runs[0])):
        group.cited_steps = get_cited_steps(group.finding, trace)
    return detail


def get_cited_steps(finding: Finding, trace: Trace) -> dict[int, Step]:
    related_numbers = finding.related_steps[:_MAX_RELATED_STEPS]
    if finding.mode == "FM-3.3" and not related_numbers:
        # An incorrect verification most likely refers to the last failed call before it.
        earlier_steps = enumerate(trace.steps[: finding.step], 1)
        related_numbers = [number for number, step in earlier_steps if step.failed][-1:]
    numbers = [finding.step or 0, *related_numbers]
    return {number: trace.steps[number - 1] for number in numbers if 1 <= number <= len(trace.steps)}


def _format_variant_suffix(variant: str | None) -> str:
    return f", as {quote_name(variant)}" if variant else ""


def _format_source_location(path: str, line_number: int | None) -> str:
    return quote_name(path) + (f", line {line_number}" if line_number else "")


def _format_step(step: Step) -> str:
    if step.kind == "handoff" or (step.kind == "tool" and step.unanswered):
        return sanitize_line(step.text, _MAX_STEP_TEXT_LENGTH)
    content = sanitize_line(step.content, _MAX_STEP_TEXT_LENGTH)
    if step.kind == "message":
        return f'"{content}"'
    return f"{'✗ ' * step.failed}{sanitize_line(step.call, _MAX_STEP_TEXT_LENGTH)} → {content}"


def _quote_text(text: str) -> str:
    return f'"{sanitize_line(text, _MAX_STEP_TEXT_LENGTH)}"'


def _format_quote(quote: str, step: Step | None) -> str:
    if not (step and step.kind == "tool"):
        return f'"{quote}"'
    return "✗ " * step.failed + (quote if quote.startswith(f"{step.name}(") else f"{step.name}: {quote}")


def shorten_diff(diff: str) -> str:
    """Drop the hunk headers and leading context of a unified `diff`, and limit its number of lines."""
    lines = [line for line in diff.splitlines() if not line.startswith("@@")]
    first_change = next((index for index, line in enumerate(lines) if line.startswith(("+", "-"))), 0)
    lines = lines[max(first_change - 1, 0) :]
    changed_indices = [index for index, line in enumerate(lines) if line.startswith(("+", "-"))]
    if [lines[index][0] for index in changed_indices] == ["-", "+"]:
        # A prompt is often one long line, so drop the common prefix to keep the change visible.
        old_text, new_text = (lines[index][1:] for index in changed_indices)
        prefix = old_text[: get_common_prefix_length(old_text, new_text)]
        start = prefix.rfind(" ", 0, -_MAX_COMMON_PREFIX_LENGTH // 3)
        if len(prefix) > _MAX_COMMON_PREFIX_LENGTH and start > 0:
            for index in changed_indices:
                lines[index] = f"{lines[index][0]}…{lines[index][1 + start :]}"
    if (omitted_count := len(lines) - _MAX_DIFF_LINES) > 0:
        lines[_MAX_DIFF_LINES:] = [f"  … and {format_count(omitted_count, 'more line')}"]
    return "\n".join(lines)
