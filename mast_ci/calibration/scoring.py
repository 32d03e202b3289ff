"""Scores calibration cases, and defines the records that `calibrate --json` prints.

A mode is scored for a run only if both the label and the judge assessed it.
"""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mast_ci.calibration.cases import CalibrationCase
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.results.findings import CriterionScore, Finding, JudgeUsage, RootCause
from mast_ci.results.record import Record
from mast_ci.stats.agreement import (
    BayesianBootstrap,
    BootstrapEstimate,
    ConfusionMatrix,
    estimate_proportion,
    find_best_constant_prediction,
)

VERIFICATION_MODES = ("FM-3.2", "FM-3.3")
MERGED_VERIFICATION_MODE = "FM-3.2+3.3"
type ModeOutcomes = dict[str, tuple[bool, bool]]
"""The `(labelled, judged)` flags of one run, keyed by mode."""


class ClassificationScores(Record):
    """Agreement metrics for one or more modes. A metric is None if its denominator is zero."""

    scored: int
    """The number of (run, mode) pairs that both the labels and the judge assessed."""
    support: int
    """The number of scored pairs that are labelled positive."""
    precision: BootstrapEstimate | None
    recall: BootstrapEstimate | None
    f1: BootstrapEstimate | None
    kappa: BootstrapEstimate | None
    constant_modes: list[str]
    """The constant prediction with the highest F1. Its kappa is about zero."""
    constant_f1: float | None


class RunProportion(Record):
    hits: int
    runs: int
    share: BootstrapEstimate
    constant: float | None = None
    """The accuracy of predicting the most frequent label for every run."""


class ConfusedModePair(Record):
    labelled: str
    judged: str
    runs: int


class LabelledRun(Record):
    run: str
    line: int
    """The line number in the label file."""


class LabelDisagreement(LabelledRun):
    missed: list[str]
    extra: list[str]
    findings: list[Finding]
    """The findings that support the `extra` modes."""
    wrong_step: bool
    wrong_agent: bool
    cause: RootCause | None


class FatalModeOnPassedRun(LabelledRun):
    modes: list[str]
    findings: list[Finding]


class UnjudgedRun(LabelledRun):
    problem: str


class RubricDisagreement(LabelledRun):
    labelled: bool
    criteria: list[CriterionScore]


class RubricAgreement(Record):
    """Agreement on whether a run meets every criterion of its rubric."""

    agreement: RunProportion
    kappa: BootstrapEstimate | None
    wrongly_met: RunProportion | None
    """The false-positive rate, among runs labelled as not meeting the rubric."""
    wrongly_unmet: RunProportion | None
    disagreements: list[RubricDisagreement]


class CalibrationResults(Record):
    version: int = FORMAT_VERSION
    judge: str
    """The name of the judge or label file that was compared with the labels."""
    runs: int
    unjudged: list[UnjudgedRun]
    """Runs that are excluded from all scores."""
    not_assessed: dict[str, int]
    """For each mode, the number of runs excluded from its score because only the label assessed it."""
    modes: dict[str, ClassificationScores]
    merged_verification: ClassificationScores | None
    """The scores with FM-3.2 and FM-3.3 treated as one mode."""
    micro: ClassificationScores | None
    micro_merged: ClassificationScores | None
    cause_step: RunProportion | None
    cause_agent: RunProportion | None
    fatal_on_passed: RunProportion | None
    passed_with_fatal: list[FatalModeOnPassedRun]
    confused: list[ConfusedModePair]
    disagreements: list[LabelDisagreement]
    rubric: RubricAgreement | None = None
    usage: JudgeUsage | None = None
    notes: list[str] = []


def score_cases(
    cases: Sequence[CalibrationCase], judge_name: str, fatal_modes: Collection[str], base_directory: Path
) -> CalibrationResults:
    """Compute all agreement metrics for `cases`. Trace paths are reported relative to `base_directory`."""
    judged_cases = [case for case in cases if case.predicted.error is None]
    runs = [_get_mode_outcomes(case) for case in judged_cases]
    merged_runs = [_merge_verification_modes(outcomes) for outcomes in runs]
    by_mode = {
        mode: _compute_scores(_select_mode(mode, runs))
        for mode in sorted({mode for outcomes in runs for mode in outcomes})
    }
    passed_cases = [
        case
        for case in judged_cases
        if case.label.passed and any(mode in fatal_modes for mode in case.predicted.assessed_modes)
    ]
    not_assessed = (
        mode
        for case in judged_cases
        for mode in case.expected.assessed_modes
        if mode not in case.predicted.assessed_modes
    )
    disagreements = list(_find_disagreements(judged_cases, base_directory))
    return CalibrationResults(
        judge=judge_name,
        runs=len(cases),
        unjudged=[
            UnjudgedRun(**_get_run_fields(case, base_directory), problem=case.predicted.error)
            for case in cases
            if case.predicted.error
        ],
        not_assessed=dict(sorted(Counter(not_assessed).items())),
        modes={mode: scores for mode, scores in by_mode.items() if scores},
        merged_verification=_compute_scores(_select_mode(MERGED_VERIFICATION_MODE, merged_runs)),
        micro=_compute_scores(runs),
        micro_merged=_compute_scores(merged_runs)
        if any(MERGED_VERIFICATION_MODE in outcomes for outcomes in merged_runs)
        else None,
        cause_step=_compute_accuracy(
            [(case.expected.cause_indexes, _is_step_correct(case)) for case in judged_cases]
        ),
        cause_agent=_compute_accuracy(
            [(_normalize_agent_name(case.expected.agent), _is_agent_correct(case)) for case in judged_cases]
        ),
        fatal_on_passed=_compute_proportion(
            [any(mode in fatal_modes for mode in case.predicted.modes) for case in passed_cases]
        ),
        passed_with_fatal=list(_find_fatal_modes_on_passed_runs(passed_cases, fatal_modes, base_directory)),
        confused=_count_confused_pairs(disagreements),
        disagreements=disagreements,
        rubric=_score_rubrics(judged_cases, base_directory),
    )


def _score_rubrics(cases: list[CalibrationCase], base_directory: Path) -> RubricAgreement | None:
    expected_values = (
        case.label.passed if case.expected.rubric_met is None else case.expected.rubric_met for case in cases
    )
    scored = [
        (case, labelled, case.predicted.rubric_met)
        for case, labelled in zip(cases, expected_values, strict=True)
        if labelled is not None and case.predicted.rubric_met is not None
    ]
    if not (agreement := _compute_accuracy([(labelled, labelled == met) for _, labelled, met in scored])):
        return None
    resampled = BayesianBootstrap(
        ConfusionMatrix.from_pairs([(labelled, met)]) for _, labelled, met in scored
    )
    return RubricAgreement(
        agreement=agreement,
        kappa=resampled.estimate_metric(ConfusionMatrix.compute_kappa),
        wrongly_met=_compute_proportion([met for _, labelled, met in scored if not labelled]),
        wrongly_unmet=_compute_proportion([not met for _, labelled, met in scored if labelled]),
        disagreements=[
            RubricDisagreement(
                **_get_run_fields(case, base_directory),
                labelled=labelled,
                criteria=list(case.predicted.criteria),
            )
            for case, labelled, met in scored
            if labelled != met
        ],
    )


def _get_mode_outcomes(case: CalibrationCase) -> ModeOutcomes:
    modes = (mode for mode in case.expected.assessed_modes if mode in case.predicted.assessed_modes)
    return {mode: (mode in case.expected.modes, mode in case.predicted.modes) for mode in modes}


def _merge_verification_modes(outcomes: ModeOutcomes) -> ModeOutcomes:
    others = {mode: outcome for mode, outcome in outcomes.items() if mode not in VERIFICATION_MODES}
    if not all(mode in outcomes for mode in VERIFICATION_MODES):
        return others
    labelled, judged = zip(*(outcomes[mode] for mode in VERIFICATION_MODES), strict=True)
    return others | {MERGED_VERIFICATION_MODE: (any(labelled), any(judged))}


def _select_mode(mode: str, runs: list[ModeOutcomes]) -> list[ModeOutcomes]:
    return [{mode: outcomes[mode]} for outcomes in runs if mode in outcomes]


def _compute_scores(runs: list[ModeOutcomes]) -> ClassificationScores | None:
    modes = sorted({mode for outcomes in runs for mode in outcomes})
    if not modes:
        return None
    resampled = BayesianBootstrap(
        ConfusionMatrix.from_pairs(outcomes.values()) for outcomes in runs if outcomes
    )
    constant_modes, constant_f1 = find_best_constant_prediction(
        {
            mode: ConfusionMatrix.from_pairs(outcomes[mode] for outcomes in runs if mode in outcomes)
            for mode in modes
        }
    )
    return ClassificationScores(
        scored=int(sum(resampled.observed)),
        support=int(resampled.observed.actual_positives),
        precision=resampled.estimate_metric(ConfusionMatrix.compute_precision),
        recall=resampled.estimate_metric(ConfusionMatrix.compute_recall),
        f1=resampled.estimate_metric(ConfusionMatrix.compute_f1),
        kappa=resampled.estimate_metric(ConfusionMatrix.compute_kappa),
        constant_modes=constant_modes,
        constant_f1=constant_f1,
    )


def _is_step_correct(case: CalibrationCase) -> bool | None:
    if case.expected.cause_indexes is None or case.predicted.cause_indexes is None:
        return None
    return bool(case.expected.cause_indexes & case.predicted.cause_indexes)


def _is_agent_correct(case: CalibrationCase) -> bool | None:
    if case.expected.agent is None or case.predicted.agent is None:
        return None
    return _normalize_agent_name(case.expected.agent) == _normalize_agent_name(case.predicted.agent)


def _normalize_agent_name(agent: str | None) -> str:
    return re.sub(r"[\W_]+", "", (agent or "").lower())


def _compute_accuracy(comparisons: list[tuple[Hashable, bool | None]]) -> RunProportion | None:
    """Compute accuracy from `(label, is_correct)` pairs, skipping those where `is_correct` is None."""
    label_counts = Counter(label for label, is_correct in comparisons if is_correct is not None)
    if accuracy := _compute_proportion(
        [is_correct for _, is_correct in comparisons if is_correct is not None]
    ):
        accuracy.constant = max(label_counts.values()) / label_counts.total()
    return accuracy


def _compute_proportion(hits: list[bool]) -> RunProportion | None:
    estimate = estimate_proportion(hits)
    return RunProportion(hits=sum(hits), runs=len(hits), share=estimate) if estimate else None


def _get_run_fields(case: CalibrationCase, base_directory: Path) -> dict[str, Any]:
    label = case.label
    if label.trace:
        name = (
            label.trace.relative_to(base_directory)
            if label.trace.is_relative_to(base_directory)
            else label.trace
        ).as_posix()
    else:
        name = f"{label.task_id}" + ("" if label.trial is None else f", trial {label.trial}")
    return {"run": name, "line": label.line}


def _find_fatal_modes_on_passed_runs(
    passed_cases: list[CalibrationCase], fatal_modes: Collection[str], base_directory: Path
) -> Iterator[FatalModeOnPassedRun]:
    for case in passed_cases:
        if modes := sorted(mode for mode in case.predicted.modes if mode in fatal_modes):
            findings = [finding for finding in case.predicted.findings if finding.mode in modes]
            yield FatalModeOnPassedRun(
                **_get_run_fields(case, base_directory), modes=modes, findings=findings
            )


def _find_disagreements(cases: list[CalibrationCase], base_directory: Path) -> Iterator[LabelDisagreement]:
    for case in cases:
        outcomes = sorted(_get_mode_outcomes(case).items())
        missed = [mode for mode, (labelled, judged) in outcomes if labelled and not judged]
        extra = [mode for mode, (labelled, judged) in outcomes if judged and not labelled]
        wrong_step, wrong_agent = _is_step_correct(case) is False, _is_agent_correct(case) is False
        if missed or extra or wrong_step or wrong_agent:
            yield LabelDisagreement(
                **_get_run_fields(case, base_directory),
                missed=missed,
                extra=extra,
                findings=[finding for finding in case.predicted.findings if finding.mode in extra],
                wrong_step=wrong_step,
                wrong_agent=wrong_agent,
                cause=case.predicted.cause,
            )


def _count_confused_pairs(disagreements: list[LabelDisagreement]) -> list[ConfusedModePair]:
    pairs = Counter(
        (missed, extra)
        for disagreement in disagreements
        for missed in disagreement.missed
        for extra in disagreement.extra
    )
    return [
        ConfusedModePair(labelled=pair[0], judged=pair[1], runs=run_count)
        for pair, run_count in pairs.most_common()
    ]
