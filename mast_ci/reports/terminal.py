"""Prints the summary that ends a command. The verdict comes last, where it stays visible in a terminal."""

from collections.abc import Iterator, Sequence
from itertools import chain

import click

from mast_ci.reports import plain_text
from mast_ci.reports.console import STATUS_COLORS, apply_style, format_diff_lines, format_line, format_table
from mast_ci.reports.failure_detail import FailureDetail
from mast_ci.reports.forecast import summarize_forecast
from mast_ci.reports.formatting import describe_pass_rate_change, quote_name
from mast_ci.reports.report import Report, ScenarioFinding
from mast_ci.reports.run_groups import FindingGroup
from mast_ci.reports.sanitize import sanitize_line
from mast_ci.wording import format_count, format_names, join_truncated

_MAX_SCENARIOS = 5
_MAX_ITEMS = 8
_MAX_NOTES = 5
_MAX_PASS_LINES = 5
_TO_DO_LABEL = "To do: "


def print_summary(report: Report) -> None:
    # The findings in trace files are the result of `judge`, so they are printed whatever the verdict.
    is_judging = any(run.source for run in report.results.runs)
    has_findings = report.failures or report.passed_run_findings or report.possible_findings
    if report.decision.verdict == "pass" and not (is_judging and has_findings):
        click.echo("\n".join(_render_pass(report)))
        return
    # The sections are in order of increasing relevance, so that the last screen has the evidence.
    sections = (
        chain(_render_totals(report), _render_changes(report), _render_notices(report)),
        _render_mode_table(report, is_judging),
        _render_findings("Findings in passed runs", report.passed_run_findings),
        _render_findings(
            "Possible findings, not proven", report.possible_findings, report.possible_findings_hint
        ),
        *_render_failures(report, _MAX_SCENARIOS if is_judging else 1),
        chain(_render_checks(report), _render_verdict(report)),
    )
    blocks = ["\n".join(lines) for lines in sections]
    click.echo("\n" + "\n\n".join(filter(None, blocks)))


def _render_pass(report: Report) -> Iterator[str]:
    """Yield the warnings, and then a summary of at most `_MAX_PASS_LINES` lines."""
    yield from _render_warnings(report)
    forecast = report.results.forecast if report.forecast else None
    cost, control_issue = summarize_forecast(report.results, forecast) if forecast else ("", "")
    lines = [*_render_totals(report, cost), *_render_review(report), " ".join(_render_verdict(report))]
    # The job's own notes, such as what `--resume` kept, come before the gate's, which recur in every job.
    notes = sorted([control_issue, *report.notes], key=lambda note: note not in report.results.notes)
    yield from _render_notes(notes, _MAX_PASS_LINES - len(lines))
    yield from lines


def _render_review(report: Report) -> Iterator[str]:
    if not report.review_counts:
        return
    scenarios = [failure.scenario for failure in report.failures]
    scenarios += [scenario for scenario, _ in report.passed_run_findings + report.possible_findings]
    names = format_names(list(dict.fromkeys(scenario.id for scenario in scenarios)))
    quotes = [group.finding.quote for scenario in scenarios for group in scenario.finding_groups]
    yield _join_sentences(
        f"To review: {', '.join(report.review_counts)}.",
        f"See {names} in report.html." if scenarios else "",
        f'First finding: "{sanitize_line(quotes[0], 100)}"' if quotes and quotes[0] else "",
        color="yellow",
    )


def _join_sentences(*sentences: str, color: str | None = None) -> str:
    return format_line(" ".join(filter(None, sentences)), color=color)


def _render_totals(report: Report, cost_forecast: str = "") -> Iterator[str]:
    comparison = report.decision.comparison
    change = f"{describe_pass_rate_change(comparison)}. Baseline: {comparison.baseline}" if comparison else ""
    # The baseline's description has no final period, so it ends its line.
    yield _join_sentences(report.run_counts, cost_forecast, change)
    if usage := _join_sentences(report.token_usage, report.costs, _format_unassessed_modes(report)):
        yield usage


def _render_notes(notes: Sequence[str], max_lines: int = _MAX_NOTES) -> Iterator[str]:
    """Yield each of `notes` on a line of its own. Line `max_lines` counts those that do not fit."""
    notes = list(filter(None, notes))
    omitted = notes[max_lines:]
    suffix = f"And {format_count(len(omitted), 'more note')}, in report.html." if omitted else ""
    for line_number, note in enumerate(notes[:max_lines], 1):
        yield _join_sentences(f"Note: {note}", suffix if line_number == max_lines else "")


def _format_unassessed_modes(report: Report) -> str:
    mode_ids = [title.partition(" ")[0] for title in report.not_assessed]
    return f"Not assessed: {join_truncated(mode_ids, 4)}." if mode_ids else ""


def _render_failures(report: Report, detail_count: int) -> Iterator[Iterator[str]]:
    """Yield a section for each of the first `detail_count` failures, after one that lists the others."""
    others = report.failures[detail_count:]
    yield chain(
        chain.from_iterable(_render_brief_failure(other, report) for other in others[: _MAX_SCENARIOS - 1]),
        _render_omitted_failures(others[_MAX_SCENARIOS - 1 :]),
    )
    yield from (_render_failure(failure, report) for failure in report.failures[:detail_count])


def _render_heading(failure: FailureDetail, text: str) -> str:
    color = "red" if failure.scenario.has_behavior_violation else "yellow"
    return format_line(f"{sanitize_line(failure.scenario.id, 200)}: {text}", color=color, bold=True)


def _render_brief_failure(failure: FailureDetail, report: Report) -> Iterator[str]:
    reason = _format_reason(failure)
    is_repeated = bool(reason) and reason == _format_reason(report.failures[0])
    suffix = f" It fails like {quote_name(report.failures[0].scenario.id)}." if is_repeated else ""
    yield _render_heading(failure, failure.run_summary + suffix)
    yield from _indent_lines(
        "" if is_repeated else reason,
        failure.blamed_location and f"Cause: {failure.blame_summary}",
    )


def _format_reason(failure: FailureDetail) -> str:
    if primary := failure.primary_finding:
        return f"{primary.title}: {primary.finding.reason}"
    return failure.problems[0].message if failure.problems else ""


def _render_failure(failure: FailureDetail, report: Report) -> Iterator[str]:
    """Render `failure` without the sentences that the verdict's lines have."""
    scenario, summary = failure.scenario, report.opening
    is_summarized = report.violating_failures == [failure] and failure.run_summary in summary.evidence
    yield _render_heading(failure, "" if is_summarized else failure.run_summary)
    problems = failure.problems
    if len(problems) == 1 and problems[0].message.rstrip(".") in summary.evidence:
        problems = []
    yield from _indent_lines(
        *plain_text.format_problems(problems), *plain_text.format_rubric(scenario), failure.unexplained_note
    )
    if root := scenario.root_cause:
        yield from _indent_lines(f"Root cause at {root.location}: {root.cause.reason}")
    if primary := failure.primary_finding:
        yield from _indent_lines(f"{primary.title} at {primary.place}: {primary.finding.reason}")
    yield from format_diff_lines(failure.excerpt, indent=4, color="cyan")
    for group in scenario.leading[1:_MAX_ITEMS]:
        yield from _render_finding(group)
    yield from _indent_lines(
        plain_text.format_omitted_findings(failure.secondary_findings),
        *plain_text.format_review_notes(scenario),
        failure.blame_summary and f"Cause: {failure.blame_summary}",
    )
    yield from format_diff_lines(_shorten_lines(failure.blamed_hunk), indent=4)
    if failure.prompt_diff and not failure.blamed_hunk:
        yield from _indent_lines(failure.prompt_diff_summary)
        diff = failure.prompt_diff.diff
        if len(failure.prompt_diff.parts) == 1:
            diff = diff.removeprefix(f"@@ {failure.prompt_diff.parts[0]}\n")
        yield from format_diff_lines(_shorten_lines(diff), indent=4)
    if failure.fix != summary.scenario_fix:
        yield from _indent_lines(f"Fix: {failure.fix}")
    if scenario.info.reproduce:
        yield format_line(f"Reproduce: {scenario.info.reproduce}", 2)


def _shorten_lines(diff: str) -> str:
    lines = diff.splitlines()
    if len(lines) > _MAX_ITEMS + 1:
        lines[_MAX_ITEMS:] = ["  … the rest is in report.html"]
    return "\n".join(lines)


def _indent_lines(*texts: str) -> Iterator[str]:
    """Yield each non-empty text as one truncated, indented line."""
    return (format_line(sanitize_line(text, plain_text.MAX_LINE_LENGTH), 2) for text in texts if text)


def _render_omitted_failures(failures: list[FailureDetail]) -> Iterator[str]:
    if failures:
        names = join_truncated(
            [sanitize_line(failure.scenario.id, 80) for failure in failures], _MAX_SCENARIOS
        )
        yield format_line(f"And {format_count(len(failures), 'more failing scenario')}: {names}")


def _render_finding(group: FindingGroup, prefix: str = "") -> Iterator[str]:
    yield from _indent_lines(f"{prefix}{group.title} at {group.place}. {group.finding.reason}")
    if group.finding.quote:
        yield format_line(sanitize_line(f"> {group.finding.quote}", plain_text.MAX_LINE_LENGTH), 4, "cyan")


def _render_findings(heading: str, findings: list[ScenarioFinding], shared_hint: str = "") -> Iterator[str]:
    """Render a list of `findings`. If `shared_hint` is given, it replaces their individual fixes."""
    if not findings:
        return
    yield format_line(f"{heading}:", color="yellow", bold=True)
    for scenario, group in findings[:_MAX_ITEMS]:
        yield from _render_finding(group, f"{sanitize_line(scenario.id, 80)}: ")
        if not shared_hint:
            yield format_line(f"Fix: {group.fix}", 4)
    if omitted := findings[_MAX_ITEMS:]:
        yield format_line(f"And {len(omitted):,} more, in report.html.", 2)
    if shared_hint:
        yield format_line(shared_hint, 2)


def _render_mode_table(report: Report, is_judging: bool) -> Iterator[str]:
    """Render the table, unless it has no limit and only the modes that the failures name."""
    named_modes = {group.finding.mode for failure in report.failures for group in failure.scenario.leading}
    if all(not (is_judging or row.tally.limit) and row.tally.id in named_modes for row in report.modes):
        return
    rows = [("Failure mode", report.mode_runs_heading, "Limit", "")] + [
        (f"{row.tally.id} {row.name}", row.occurrences, row.limit, row.tally.status or "")
        for row in report.modes
    ]
    for line, (*_, status) in zip(format_table(rows), rows, strict=True):
        yield apply_style(line, STATUS_COLORS.get(status))


def _render_changes(report: Report) -> Iterator[str]:
    for heading, changes in report.other_changes.items():
        yield format_line(f"{heading}: {join_truncated(changes, _MAX_ITEMS).replace('`', '')}")


def _render_notices(report: Report) -> Iterator[str]:
    for fault in [fault for fault in report.faults if fault.never_fired][:_MAX_ITEMS]:
        yield format_line(f"Fault {fault.label}: never fired in {format_count(fault.never_fired, 'run')}")
    for variant in report.variants[:_MAX_ITEMS]:
        outcomes = f"{variant.passed} passed, {variant.failed} failed"
        yield format_line(f"Variant {variant.name}: {format_count(variant.runs, 'run')}, {outcomes}")
    yield from _render_notes(report.notes)
    yield from _render_warnings(report)


def _render_warnings(report: Report) -> Iterator[str]:
    for warning in report.warnings[:_MAX_ITEMS]:
        yield format_line(f"Warning: {warning}", color="yellow")
    for reason in report.unchecked_reasons[:_MAX_ITEMS]:
        runs = format_count(len(reason.runs), "run")
        yield format_line(f"{runs} could not be checked: {reason.message}", color="yellow")


def _render_checks(report: Report) -> Iterator[str]:
    """Render the checks. Those whose message adds nothing to the verdict's lines are only named."""
    restated_ids: list[str] = []
    for group in report.check_groups[:_MAX_ITEMS]:
        if group.is_restated and report.decision.verdict == "fail":
            restated_ids += group.check_ids
        else:
            check_ids = join_truncated(group.check_ids, _MAX_ITEMS)
            yield format_line(f"{group.status.capitalize()}: {check_ids}. {group.text}")
    violations = f"Violated: {join_truncated(restated_ids, _MAX_ITEMS)}." if restated_ids else ""
    yield from map(format_line, filter(None, (violations, report.deciding_statistic)))


def _render_verdict(report: Report) -> Iterator[str]:
    summary, verdict = report.opening, report.decision.verdict
    sentence = summary.evidence if verdict == "pass" else f"{summary.description}."
    yield format_line(f"{report.headline.upper()}: {sentence}", color=STATUS_COLORS[verdict], bold=True)
    if verdict != "pass":
        yield format_line(summary.evidence, 2)
    for index, action in enumerate(summary.actions):
        yield format_line(action, 2 + len(_TO_DO_LABEL)) if index else format_line(_TO_DO_LABEL + action, 2)
    if report.output_directory:
        yield format_line(f"Reports are in {report.output_directory}")
