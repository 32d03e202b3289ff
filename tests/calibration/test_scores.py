import math
from itertools import combinations
from pathlib import Path
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import beta
from sklearn.metrics import cohen_kappa_score, f1_score, precision_score, recall_score

from mast_ci.calibration.cases import CalibrationCase, RunAssessment, build_label_assessments
from mast_ci.calibration.labels import Label, read_labels
from mast_ci.calibration.scoring import score_cases
from mast_ci.stats import agreement
from mast_ci.stats.agreement import (
    BayesianBootstrap,
    ConfusionMatrix,
    estimate_proportion,
    find_best_constant_prediction,
)
from mast_ci.taxonomy import MODES

PAIRS = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=30)


def build_case(labelled, judged, *, labelled_modes=MODES, assessed=MODES, passed=None):
    return CalibrationCase(
        Label(task_id="t", passed=passed),
        RunAssessment(labelled, labelled_modes),
        RunAssessment(judged, assessed),
    )


def compute_calibration(*cases):
    return score_cases(cases, "A judge", ["FM-3.3"], Path())


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=40)
@given(PAIRS)
def test_metrics_match_scikit_learn(pairs):
    counts = ConfusionMatrix.from_pairs(pairs)
    labelled, judged = zip(*pairs, strict=True)
    oracles = (precision_score, recall_score, f1_score)
    expected = [oracle(labelled, judged, zero_division=math.nan) for oracle in oracles]
    expected.append(cohen_kappa_score(labelled, judged))
    actual = [
        counts.compute_precision(),
        counts.compute_recall(),
        counts.compute_f1(),
        counts.compute_kappa(),
    ]
    assert actual == [None if math.isnan(value) else pytest.approx(value) for value in expected]


def test_calibration_matches_scikit_learn():
    random = Random(1)
    modes = ["FM-1.3", "FM-2.2", "FM-3.2", "FM-3.3"]
    truth = [[random.random() < 0.3 for _ in modes] for _ in range(80)]
    prediction = [[cell != (random.random() < 0.2) for cell in row] for row in truth]

    def get_mode_names(row):
        return [mode for mode, is_present in zip(modes, row, strict=True) if is_present]

    result = compute_calibration(
        *(
            build_case(get_mode_names(a), get_mode_names(b), labelled_modes=modes)
            for a, b in zip(truth, prediction, strict=True)
        )
    )
    assert [result.modes[mode].f1.value for mode in modes] == pytest.approx(
        f1_score(truth, prediction, average=None)
    )
    assert result.micro.f1.value == pytest.approx(f1_score(truth, prediction, average="micro"))
    flat = [[cell for row in side for cell in row] for side in (truth, prediction)]
    assert result.micro.kappa.value == pytest.approx(cohen_kappa_score(*flat))
    merged = [[[*row[:2], any(row[2:])] for row in side] for side in (truth, prediction)]
    assert result.micro_merged.f1.value == pytest.approx(f1_score(*merged, average="micro"))
    assert result.merged_verification.f1.value == pytest.approx(f1_score(*merged, average=None)[2])


@pytest.mark.parametrize(("hits", "runs"), [(2, 2), (0, 40), (12, 34)])
def test_proportion_interval_matches_jeffreys(hits, runs):
    actual = estimate_proportion([True] * hits + [False] * (runs - hits))
    low, high = beta.interval(0.95, hits + 0.5, runs - hits + 0.5)
    assert (actual.low, actual.high) == pytest.approx(
        (low * (hits > 0), high if hits < runs else 1), abs=0.04
    )


def test_interval_coverage_holds_with_correlated_modes(monkeypatch):
    monkeypatch.setattr(agreement, "BOOTSTRAP_SAMPLE_COUNT", 200)
    random, truth = Random(2), ConfusionMatrix(0.2, 0.1, 0.1, 0.6)
    kinds = [
        ConfusionMatrix(5, 0, 0, 0),
        ConfusionMatrix(0, 5, 0, 0),
        ConfusionMatrix(0, 0, 5, 0),
        ConfusionMatrix(0, 0, 0, 5),
    ]
    samples = (
        BayesianBootstrap(random.choices(kinds, truth, k=60)).estimate_metric(ConfusionMatrix.compute_kappa)
        for _ in range(150)
    )
    assert 0.88 <= sum(item.low <= truth.compute_kappa() <= item.high for item in samples) / 150 < 1


@given(st.dictionaries(st.sampled_from("abcde"), PAIRS.map(ConfusionMatrix.from_pairs), min_size=1))
def test_best_constant_prediction_maximizes_f1(by_mode):
    def compute_constant_f1(predicted_modes):
        cells = [
            (c.actual_positives, sum(c) - c.actual_positives, 0, 0)
            if m in predicted_modes
            else (0, 0, c.actual_positives, 0)
            for m, c in by_mode.items()
        ]
        return ConfusionMatrix.sum_matrices(cells).compute_f1() or 0

    modes, best = find_best_constant_prediction(by_mode)
    subsets = (subset for size in range(6) for subset in combinations(by_mode, size))
    assert (best or 0) == pytest.approx(max(map(compute_constant_f1, subsets))) == compute_constant_f1(modes)


def test_only_modes_assessed_by_both_sides_are_scored():
    result = compute_calibration(
        build_case(["FM-1.1"], ["FM-1.1", "FM-2.2"], labelled_modes=["FM-1.1", "FM-1.2"]),
        build_case(["FM-1.1"], [], labelled_modes=["FM-1.1"], assessed=["FM-1.3"]),
        CalibrationCase(
            Label(task_id="lost", passed=True), RunAssessment([], MODES), RunAssessment(error="No reply.")
        ),
    )
    assert (result.micro.scored, result.micro.f1.value, result.not_assessed) == (2, 1, {"FM-1.1": 1})
    assert ([item.run for item in result.unjudged], result.fatal_on_passed) == (["lost"], None)


def test_confused_pairs_and_fatal_modes_on_passed_runs_are_counted():
    mistaken = build_case(["FM-3.2"], ["FM-3.3"], passed=True)
    result = compute_calibration(
        mistaken, mistaken, build_case([], ["FM-1.3"], passed=True), build_case(["FM-3.3"], ["FM-3.3"])
    )
    assert [(pair.labelled, pair.judged, pair.runs) for pair in result.confused] == [("FM-3.2", "FM-3.3", 2)]
    assert (result.fatal_on_passed.hits, result.fatal_on_passed.runs, len(result.disagreements)) == (2, 3, 3)


def test_corpus_matches_published_constant_baseline(shared):
    file = shared / "corpus/labels.jsonl"
    labels = [
        label for label in read_labels(file) if label.trace.parent.name in ("mast-ag2", "mast-hyperagent")
    ]
    assessments = build_label_assessments(labels, file, MODES).values()
    micro = compute_calibration(
        *(CalibrationCase(label, truth, truth) for label, truth in zip(labels, assessments, strict=True))
    ).micro
    assert (micro.constant_modes, round(micro.constant_f1, 2)) == (["FM-2.2", "FM-3.2", "FM-3.3"], 0.42)
