"""Renders blame results, for `mast-ci blame` and for the other reports."""

from collections.abc import Iterator
from pathlib import Path

import click

from mast_ci.reports.console import format_diff_lines, format_line
from mast_ci.results.blame import BlameResult, PromptDiff
from mast_ci.results.job_results import Results
from mast_ci.results.store import RESULTS_FILE
from mast_ci.wording import format_count, format_fraction, format_names, format_scenario_label, join_with_and


def describe_revert_result(blame: BlameResult) -> str:
    """Compare the runs with the blamed change reverted and kept, or return "" if it was never reverted."""
    if not blame.undone:
        return ""
    outcome = f"are free of {blame.mode}" if blame.mode else "pass"
    kept = f", against {blame.kept.hits} of {blame.kept.runs} with it" if blame.kept else ""
    return (
        f"With this change undone, {format_fraction(blame.undone.hits, blame.undone.runs)} {outcome}{kept}."
    )


def is_blame_resolved(results: Results) -> bool:
    """Return whether every regression has a blamed file, or there is no regression."""
    return all(blame.file for blame in results.blame) and not _get_unresolved_reason(results)


def print_blame(results: Results, output_directory: Path) -> None:
    assert results.decision and results.control
    prompt_diffs = {(diff.scenario, diff.variant): diff for diff in results.prompt_diffs}
    lines = []
    for blame in results.blame:
        prompt_diff = prompt_diffs.get((blame.scenario, blame.variant))
        lines += [*_render_blame(blame), *_render_prompt_diff(prompt_diff), ""]
    if reason := _get_unresolved_reason(results):
        lines.append(format_line(f"Unresolved: {reason}", color="yellow", bold=True))
    elif not results.blame:
        names, totals = format_names(info.id for info in results.scenarios), results.decision.totals
        if results.control_runs:
            outcome = f"did no worse here than on {results.control.name}"
        else:
            outcome = f"passed {format_fraction(totals.passed, totals.runs)}"
        lines.append(format_line(f"Nothing to blame: {names} {outcome}.", bold=True))
    run_count = len(results.runs) + len(results.control_runs) + sum(blame.runs for blame in results.blame)
    results_path = output_directory / RESULTS_FILE
    lines.append(format_line(f"It took {format_count(run_count, 'run')}. The results are in {results_path}."))
    click.echo("\n".join(lines))


def _get_unresolved_reason(results: Results) -> str | None:
    """Return why a regression was neither proven nor ruled out, or None if there is no such case."""
    decision, control = results.decision, results.control
    assert decision and control
    if results.incomplete:
        return results.incomplete[0]
    comparisons = decision.experiment.scenarios if decision.experiment else []
    failing_ids = {run.scenario for run in results.runs if run.outcome != "passed" or run.findings}
    failing_ids -= {blame.scenario for blame in results.blame}
    if not failing_ids:
        return None
    if control.flaws:
        issue = control.flaws[0]
        state = (
            "could not run" if control.status == "unavailable" else "shows no difference, and may hide one"
        )
        return f"{control.name} {state}: {issue.cause}. {issue.remedy}"
    error_run = next((run for run in results.runs if run.outcome == "error"), None)
    if error_run and not comparisons:
        return f"{format_names([error_run.scenario])} could not be run. {error_run.problem}"
    suspected_ids = {comparison.scenario for comparison in comparisons if comparison.status == "open"}
    if control.status == "unused":
        suspected_ids |= {run.scenario for run in results.runs if run.outcome == "failed"}
    if unresolved_ids := sorted(failing_ids & suspected_ids):
        names = format_names(unresolved_ids)
        return f"the runs made do not prove that {names} got worse. Raise --max-extra-runs."
    return None


def _render_blame(blame: BlameResult) -> Iterator[str]:
    name = format_names([format_scenario_label(blame.scenario, blame.variant)])
    if blame.file:
        yield format_line(f"{name} was broken by {blame.file}, line {blame.line}.", color="red", bold=True)
        yield format_line(describe_revert_result(blame))
        yield from format_diff_lines(blame.diff, indent=2)
        return
    yield format_line(f"What broke {name} is unresolved.", color="yellow", bold=True)
    yield format_line(blame.problem or "")
    if blame.files_left:
        yield format_line(f"Remaining candidate files: {join_with_and(blame.files_left, 20)}.")


def _render_prompt_diff(prompt_diff: PromptDiff | None) -> Iterator[str]:
    if prompt_diff and prompt_diff.parts:
        yield ""
        yield format_line(f"What the model was told, against {prompt_diff.base}:")
        yield from format_diff_lines(prompt_diff.diff, indent=2)
        if prompt_diff.left_out:
            yield format_line(f"… and {format_count(prompt_diff.left_out, 'more line')}", indent=2)
