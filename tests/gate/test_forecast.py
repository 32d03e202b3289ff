"""The forecast that a job without a baseline makes for later pull requests."""

import random
from importlib import import_module
from statistics import fmean

import pytest

from mast_ci.gate.forecast import compute_forecast
from mast_ci.reports.forecast import describe_forecast
from mast_ci.results.forecast import ControlPreflight
from mast_ci.results.job_results import Results
from tests.support.command import ROOT
from tests.support.gating import DEFAULT_POLICY, get_check, make_policy, make_results, make_runs, run_gate

ISOLATED_CONTROL, NO_CONTROL = ControlPreflight(status="sound"), ControlPreflight(status="off")
STEADY, MIXED = (0.99,) * 19, (0.99, 0.99, 0.9, 0.7, 0.5) * 2


def format_forecast(results, control=ISOLATED_CONTROL, policy=DEFAULT_POLICY, jobs=1):
    results.forecast = compute_forecast(results, policy, control, jobs)
    return " ".join(describe_forecast(results))


@pytest.fixture
def make_simulation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("forecast_simulation").ForecastSimulation


@pytest.mark.parametrize("others", [(1.0,), STEADY, MIXED], ids=["two", "steady", "mixed"])
@pytest.mark.parametrize(
    "keys", [{"trials": 1}, {}, {"trials": 10}, {"max_extra_runs": 60}, {"has_control": False}], ids=str
)
def test_gate_detects_the_forecast_regression(make_simulation, others, keys):
    rng = random.Random(1)
    forecast_rates, detections = zip(
        *(make_simulation(others, **keys).simulate_regression(rng) for _ in range(30)), strict=True
    )
    assert None not in forecast_rates and fmean(detections) >= 0.8


def test_smaller_regression_is_detected_less_often(make_simulation):
    rng = random.Random(1)
    assert fmean(make_simulation(STEADY).simulate_regression(rng, margin=0.4)[1] for _ in range(60)) < 0.8


def test_cost_estimate_uses_the_first_pass_and_concurrency():
    costs = {"seconds": 30, "tokens": 1000, "usd": 0.01}
    runs = [
        *make_runs("a", "pppp", **costs),
        *make_runs("b", "pppe", **costs),
        *make_runs("a", "p", seconds=900, extra=True),
    ]
    text = format_forecast(Results.from_runs(runs, settings={"max_extra_runs": 92}), jobs=4)
    assert "about 60 seconds, 8,000 tokens and $0.080, for 8 runs" in text
    assert "up to 12 minutes, 100,000 tokens and $1.00, for 100" in text


def test_unmeasured_costs_are_not_reported_as_zero():
    text = format_forecast(Results.from_runs(make_runs("a", "ppp", seconds=2)))
    assert "about 6 seconds, for 3 runs" in text and "tokens are unknown" in text
    assert "$" not in format_forecast(
        Results.from_runs([*make_runs("a", "p", tokens=5, usd=1), *make_runs("b", "p", tokens=5)])
    )
    assert format_forecast(make_results(a="eee")) == ""


def test_forecast_omits_undetectable_regressions():
    assert "raise `max_extra_runs`" in format_forecast(
        make_results(3, fields={"settings": {"max_extra_runs": 10}})
    )
    assert "raise `trials`" in format_forecast(make_results(20, default_codes="p"), NO_CONTROL)
    assert "No scenario passed every trial" in format_forecast(make_results(3, default_codes="pfp"))
    assert "to 0% of its runs passed, or the whole suite losing" in format_forecast(
        make_results(20), NO_CONTROL
    )
    fixed_limit_text = format_forecast(make_results(3), policy=make_policy(max_failed=0))
    assert "smallest break" not in fixed_limit_text and "up to" not in fixed_limit_text


@pytest.mark.parametrize(
    ("model_calls", "cause"),
    [
        (None, "`capture: proxy` counts them"),
        (0, "no model call passed through the proxy"),
        (2, "the provider reported no usage"),
    ],
)
def test_unknown_tokens_have_their_true_cause(model_calls, cause):
    results = Results.from_runs(make_runs("a", "ppp", seconds=2, model_calls=model_calls))
    assert f"Its tokens are unknown: {cause}." in format_forecast(results)
    check = get_check(run_gate(results, make_policy(max_tokens_per_run=10)), "max_tokens_per_run")
    assert ("capture: proxy" in check.hint) == (not model_calls)
