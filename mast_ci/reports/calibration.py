"""Renders calibration results for the terminal, and writes judged runs as a CSV for manual correction."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from mast_ci.calibration.cases import RunAssessment
from mast_ci.calibration.labels import NO_MODES, NOT_LABELLED, Label
from mast_ci.calibration.scoring import (
    MERGED_VERIFICATION_MODE,
    CalibrationResults,
    ClassificationScores,
    LabelDisagreement,
    RunProportion,
)
from mast_ci.reports.console import format_table
from mast_ci.reports.csv_writer import CsvCell, write_csv
from mast_ci.reports.formatting import describe_usage
from mast_ci.reports.sanitize import sanitize_line, sanitize_log_text
from mast_ci.results.findings import Finding
from mast_ci.stats.agreement import BootstrapEstimate
from mast_ci.wording import format_count, format_whole_percent, join_truncated

MAX_ITEMS = 10
MAX_LINE_LENGTH = 300

_SHEET_COLUMNS = ("trace", "task_id", "trial", "passed", "modes", "shown_step", "agent", "cause", "evidence")


def render_calibration(calibration: CalibrationResults) -> str:
    renderers = (
        _render_heading,
        _render_score_table,
        _render_proportions,
        _render_confused_pairs,
        _render_disagreements,
        _render_rubric_scores,
        _render_notes,
    )
    blocks = ("\n".join(render(calibration)) for render in renderers)
    return sanitize_log_text("\n\n".join(filter(None, blocks)))


def _render_heading(calibration: CalibrationResults) -> Iterator[str]:
    scored_count = calibration.runs - len(calibration.unjudged)
    runs = format_count(calibration.runs, "labelled run")
    judge = sanitize_line(calibration.judge, MAX_LINE_LENGTH)
    yield f"{judge} against the labels: {scored_count:,} of {runs} compared."


def _render_score_table(calibration: CalibrationResults) -> Iterator[str]:
    if not (micro := calibration.micro):
        if not calibration.rubric:
            yield "No mode was assessed by both sides."
        return
    totals = {
        MERGED_VERIFICATION_MODE: calibration.merged_verification,
        "All (micro)": micro,
        "All, merged": calibration.micro_merged,
    }
    rows = [["Mode", "Scored", "Support", "Precision", "Recall", "F1", "Kappa", "Constant F1"]]
    rows += [
        _format_score_row(name, scores) for name, scores in (calibration.modes | totals).items() if scores
    ]
    yield from format_table(rows)
    yield "Brackets show 95% intervals. Support is how often the labels mark the mode."
    if micro.constant_modes:
        yield f"The best constant answer is {', '.join(micro.constant_modes)} for every run."


def _format_score_row(name: str, scores: ClassificationScores) -> list[str]:
    metrics = map(_format_estimate, (scores.precision, scores.recall, scores.f1, scores.kappa))
    constant = "–" if scores.constant_f1 is None else f"{scores.constant_f1:.2f}"
    return [name, str(scores.scored), str(scores.support), *metrics, constant]


def _format_estimate(estimate: BootstrapEstimate | None) -> str:
    return f"{estimate.value:z.2f} [{estimate.low:z.2f}, {estimate.high:z.2f}]" if estimate else "–"


def _render_proportions(calibration: CalibrationResults) -> Iterator[str]:
    proportions = {
        "The cause's step is right": calibration.cause_step,
        "The cause's agent is right": calibration.cause_agent,
        "Passed runs with a fatal mode": calibration.fatal_on_passed,
    }
    yield from (
        f"{title}: {_format_proportion(proportion)}"
        for title, proportion in proportions.items()
        if proportion
    )


def _format_proportion(proportion: RunProportion) -> str:
    estimate = proportion.share
    value, low, high = map(format_whole_percent, (estimate.value, estimate.low, estimate.high))
    text = f"{proportion.hits} of {proportion.runs}, {value} [{low}, {high}]"
    return (
        text
        if proportion.constant is None
        else f"{text}; the best constant answer gets {format_whole_percent(proportion.constant)}"
    )


def _render_confused_pairs(calibration: CalibrationResults) -> Iterator[str]:
    if calibration.confused:
        yield "Confused most often:"
    for pair in calibration.confused[:5]:
        yield f"  labelled {pair.labelled}, given {pair.judged}: {format_count(pair.runs, 'run')}"


def _render_disagreements(calibration: CalibrationResults) -> Iterator[str]:
    """Yield the disagreements, with false positives first because they would block a correct change."""
    runs = [
        (disagreement, _format_differences(disagreement), disagreement.findings)
        for disagreement in calibration.disagreements
    ]
    runs.sort(key=lambda run: not run[0].extra)
    if runs:
        yield f"Disagreements to read ({len(runs):,}{'; --json lists all' if len(runs) > MAX_ITEMS else ''}):"
    for disagreement, differences, findings in runs[:MAX_ITEMS]:
        yield "  " + sanitize_line(
            f"{disagreement.run} (line {disagreement.line}): {differences}", MAX_LINE_LENGTH
        )
        yield from (
            f"    {sanitize_line(_format_evidence(finding), MAX_LINE_LENGTH)}" for finding in findings[:2]
        )
    for passed in calibration.passed_with_fatal[:MAX_ITEMS]:
        yield sanitize_line(
            f"Passed, with {', '.join(passed.modes)}: {passed.run} (line {passed.line})", MAX_LINE_LENGTH
        )


def _format_differences(disagreement: LabelDisagreement) -> str:
    parts = [
        f"{word} {', '.join(modes)}"
        for word, modes in (("missed", disagreement.missed), ("extra", disagreement.extra))
        if modes
    ]
    mismatch = " and ".join(
        name
        for name, mismatch in (("step", disagreement.wrong_step), ("agent", disagreement.wrong_agent))
        if mismatch
    )
    if mismatch:
        parts.append(
            f"the cause's {mismatch} not matched"
            + (f" (gave step {disagreement.cause.step})" if disagreement.cause else "")
        )
    return "; ".join(parts)


def _format_evidence(finding: Finding) -> str:
    location = f" at step {finding.step}" if finding.step else ""
    return (
        f'{finding.mode}{location}: "{sanitize_line(finding.quote, MAX_LINE_LENGTH // 2)}" {finding.reason}'
    )


def _render_rubric_scores(calibration: CalibrationResults) -> Iterator[str]:
    if not (scores := calibration.rubric):
        return
    agreement = _format_proportion(scores.agreement)
    yield f"The rubric agrees with the labels: {agreement}. Kappa: {_format_estimate(scores.kappa)}"
    error_rates = {
        "Met, though labelled as not": scores.wrongly_met,
        "Not met, though labelled as met": scores.wrongly_unmet,
    }
    yield from (
        f"{title}: {_format_proportion(proportion)}"
        for title, proportion in error_rates.items()
        if proportion
    )
    for disagreement in scores.disagreements[:MAX_ITEMS]:
        label = "met" if disagreement.labelled else "not met"
        yield "  " + sanitize_line(
            f"{disagreement.run} (line {disagreement.line}): labelled as {label}", MAX_LINE_LENGTH
        )
        differing = [
            criterion for criterion in disagreement.criteria if criterion.met != disagreement.labelled
        ]
        yield from (
            f"    {sanitize_line(f'{item.text}: {item.reason}', MAX_LINE_LENGTH)}" for item in differing[:3]
        )


def _render_notes(calibration: CalibrationResults) -> Iterator[str]:
    if calibration.not_assessed:
        modes = [
            f"{mode} ({format_count(run_count, 'run')})"
            for mode, run_count in calibration.not_assessed.items()
        ]
        yield f"Labelled but not assessed, so not scored: {join_truncated(modes, 20)}"
    example_runs = {unjudged.problem: unjudged.run for unjudged in reversed(calibration.unjudged)}
    for error, run_count in Counter(unjudged.problem for unjudged in calibration.unjudged).most_common(
        MAX_ITEMS
    ):
        yield sanitize_line(
            f"{format_count(run_count, 'run')} not scored, such as {example_runs[error]}: {error}",
            2 * MAX_LINE_LENGTH,
        )
    if usage := calibration.usage:
        yield f"{describe_usage(usage)}."
    yield from (f"Note: {sanitize_line(note, 2 * MAX_LINE_LENGTH)}" for note in calibration.notes)


def write_label_sheet(path: Path, labels: Sequence[Label], assessments: Sequence[RunAssessment]) -> None:
    """Write `assessments` to `path` as a label CSV. `read_labels` ignores its last two columns."""
    base_directory = path.parent.resolve()
    rows = (
        _build_sheet_row(label, assessment, base_directory)
        for label, assessment in zip(labels, assessments, strict=True)
    )
    write_csv(path, _SHEET_COLUMNS, rows)


def _build_sheet_row(label: Label, assessment: RunAssessment, base_directory: Path) -> list[CsvCell]:
    trace = os.path.relpath(label.trace, base_directory) if label.trace else None
    run: list[CsvCell] = [trace, label.task_id, label.trial, label.passed]
    if assessment.error:
        return [*run, NOT_LABELLED, None, None, None, f"Not judged: {assessment.error}"]
    cause: list[CsvCell] = [None, None, None]
    if assessment.cause:
        cause = [
            assessment.cause.step,
            assessment.agent,
            f'"{assessment.cause.quote}" {assessment.cause.reason}',
        ]
    evidence = "\n".join(map(_format_evidence, assessment.findings[:MAX_ITEMS]))
    return [*run, ", ".join(sorted(assessment.modes)) or NO_MODES, *cause, evidence]
