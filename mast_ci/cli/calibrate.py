"""The `calibrate` command."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import click

from mast_ci.calibration import cases
from mast_ci.calibration.labels import Label, read_labels
from mast_ci.calibration.scoring import CalibrationResults, score_cases
from mast_ci.cli.job_setup import reject_rubrics
from mast_ci.cli.judge_options import JudgeFlags, add_judge_options
from mast_ci.cli.options import PATH
from mast_ci.config.loader import load_criteria
from mast_ci.config.policy import Policy
from mast_ci.config.suite import Suite
from mast_ci.errors import MastError
from mast_ci.evaluators.grader import Grader
from mast_ci.pipeline.calibration import judge_labelled_traces
from mast_ci.reports.calibration import render_calibration, write_label_sheet
from mast_ci.reports.sanitize import sanitize_log_text
from mast_ci.results.findings import JudgeUsage
from mast_ci.results.store import get_results_path, read_results, to_json
from mast_ci.taxonomy import MODES
from mast_ci.wording import format_count

_EXISTING_PATH = click.Path(exists=True, path_type=Path)


@dataclass(frozen=True)
class _Predictions:
    """The assessments that are compared with the labels, and the name of their source."""

    name: str
    assessments: list[cases.RunAssessment]
    usage: JudgeUsage | None = None
    notes: list[str] = field(default_factory=list)


@click.command("calibrate")
@click.argument("labels_file", metavar="LABELS", type=_EXISTING_PATH)
@click.option(
    "--against", type=_EXISTING_PATH, help="Compare with stored results or a second label file instead."
)
@click.option("--sheet", type=PATH, metavar="FILE", help="Write the judged runs as a CSV to correct.")
@click.option(
    "--min-kappa",
    type=click.FloatRange(-1, 1),
    metavar="K",
    help="Exit 1 if kappa for the modes or the rubrics is below K.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every disagreement.")
@click.option(
    "--config",
    type=_EXISTING_PATH,
    metavar="FILE",
    help="Use the settings in this mast.yml.",
)
@click.option(
    "--policy", "policy_name", metavar="FILE|PRESET", help="The policy that defines the fatal modes."
)
@add_judge_options
def command(
    labels_file: Path,
    against: Path | None,
    sheet: Path | None,
    min_kappa: float | None,
    as_json: bool,
    config: Path | None,
    policy_name: str | None,
    judge_flags: JudgeFlags,
) -> None:
    """Measure the judge against LABELS, a file of JSON Lines or CSV.

    If you have no labels yet, pass stored results with --sheet, and correct that sheet.
    """
    if sheet and sheet.exists():
        raise MastError(
            "already exists and may contain corrections",
            "Pass a new path to --sheet, or delete the file.",
            file=sheet,
        )
    if _is_results_path(labels_file):
        if against or min_kappa is not None or not sheet:
            remedy = "Pass JSON Lines or CSV as LABELS, or use --sheet to export these results as labels."
            raise MastError("is not a label file", remedy, file=labels_file)
        _write_initial_sheet(labels_file, sheet)
        return
    if against and (judge_flags.model or judge_flags.batch_in or judge_flags.batch_out):
        raise MastError(
            "--against cannot be combined with --model, --batch-in or --batch-out", "Remove one of them."
        )
    labels = read_labels(labels_file)
    suite = load_criteria(config)
    policy = suite.load_policy(policy_name)
    modes = {*MODES, *(mode.id for mode in suite.config.judge.modes)}
    modes.update(mode for label in labels for mode in label.modes or ())
    expected = cases.build_label_assessments(labels, labels_file, modes).values()
    predictions = (
        _load_predictions(labels, against, modes)
        if against
        else _compute_predictions(labels, judge_flags, suite, policy)
    )
    paired_cases = [
        cases.CalibrationCase(*parts) for parts in zip(labels, expected, predictions.assessments, strict=True)
    ]
    calibration = score_cases(paired_cases, predictions.name, policy.fatal, labels_file.parent.resolve())
    calibration.usage, calibration.notes = predictions.usage, predictions.notes
    if sheet:
        write_label_sheet(sheet, labels, predictions.assessments)
        calibration.notes.append(f"Wrote {format_count(len(labels), 'run')} to {sheet}.")
    click.echo(_format_json(calibration) if as_json else render_calibration(calibration))
    if min_kappa is not None:
        sys.exit(_check_min_kappa(calibration, min_kappa))
    if len(calibration.unjudged) == calibration.runs and not (judge_flags.dry_run or judge_flags.batch_out):
        sys.exit(3)


def _is_results_path(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".json"


def _format_json(calibration: CalibrationResults) -> str:
    """Serialize `calibration`, escaping text that a CI runner would parse as a workflow command."""
    return to_json(calibration, indent=1).replace("##[", "#\\u0023[")


def _write_initial_sheet(path: Path, sheet: Path) -> None:
    results, results_directory = read_results(path), get_results_path(path).parent
    labels = cases.build_labels_from_results(results, results_directory)
    write_label_sheet(sheet, labels, cases.match_stored_runs(labels, results, results_directory))
    next_step = f"Correct it, then run: mast-ci calibrate {sheet} --against {path}"
    click.echo(sanitize_log_text(f"Wrote {format_count(len(labels), 'run')} to {sheet}. {next_step}"))


def _load_predictions(labels: Sequence[Label], path: Path, modes: set[str]) -> _Predictions:
    if _is_results_path(path):
        return _Predictions(
            str(path), cases.match_stored_runs(labels, read_results(path), get_results_path(path).parent)
        )
    assessments = cases.build_label_assessments(read_labels(path), path, modes)
    missing = cases.RunAssessment(error=f"{path} has no label for it. Paths are relative to each label file.")
    return _Predictions(str(path), [assessments.get(cases.get_run_key(label), missing) for label in labels])


def _compute_predictions(
    labels: Sequence[Label], flags: JudgeFlags, suite: Suite, policy: Policy
) -> _Predictions:
    settings, redactor = flags.override_settings(suite.config.judge), suite.create_redactor(os.environ)
    client = flags.create_judge(settings, policy, redactor, suite.directory)
    if settings.is_auto:
        raise MastError("`judge.model: auto` needs a running agent", "Pass the model to measure as --model.")
    if not client:
        reject_rubrics(suite)
    # Judge passed runs too, regardless of the configured scope.
    grader = Grader(settings.model_copy(update={"scope": "all"}), client, redactor)
    with (
        closing(judge_labelled_traces(labels, suite, grader)) as pending,
        click.progressbar(
            pending, len(labels), "Judging", not sys.stderr.isatty(), file=sys.stderr
        ) as progress,
    ):
        assessments = list(progress)
    grader.close()
    if client is None:
        return _Predictions("Rules", assessments)
    return _Predictions(f"Rules and {settings.model}", assessments, client.usage, client.notes)


def _check_min_kappa(calibration: CalibrationResults, min_kappa: float) -> int:
    kappas = [scores.kappa for scores in (calibration.micro, calibration.rubric) if scores and scores.kappa]
    kappa = min(kappas, key=lambda estimate: estimate.value, default=None)
    if calibration.unjudged:
        exit_code, message = (
            3,
            f"UNDECIDED: {format_count(len(calibration.unjudged), 'run')} could not be scored.",
        )
    elif not kappa:
        exit_code, message = (
            3,
            "UNDECIDED: kappa is undefined. Label both positive and negative runs.",
        )
    elif kappa.value >= min_kappa:
        exit_code, message = 0, f"PASSED: kappa {kappa.value:.3f} is at least {min_kappa:g}."
    else:
        exit_code, message = 1, f"FAILED: kappa {kappa.value:.3f} is below {min_kappa:g}."
    click.echo(message, err=True)
    return exit_code
