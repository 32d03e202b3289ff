"""Builders of results and policies for gate tests, and a simulated executor."""

from collections import Counter
from datetime import date
from pathlib import Path

from mast_ci.config.policy import Policy
from mast_ci.config.policy_file import load_policy
from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.pipeline.loop import run_trial_loop
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.trials import ScheduleState

TODAY = date(2027, 1, 15)
DEFAULT_POLICY = load_policy("default", Path())
_RUN_FIELDS_BY_CODE = {
    "p": {"outcome": "passed"},
    "f": {"outcome": "failed"},
    "e": {"outcome": "error", "problem": "The provider answered 429. Try later."},
    "?": {"outcome": "unknown"},
    "m": {"outcome": "passed", "findings": [{"mode": "FM-3.3"}]},
    "u": {"outcome": "passed", "model": {"status": "unjudged", "problem": "The judge answered 401."}},
    "q": {"outcome": "passed", "model": {"status": "read", "unproven": [{"mode": "FM-3.3"}]}},
}


def make_runs(scenario, codes, **fields):
    """Build one run for each character of `codes`.

    p, f, e and ? are the outcomes passed, failed, error and unknown. The others passed: m shows FM-3.3, u is
    unjudged, and q has an unverified quote.
    """
    common = {"scenario": scenario, "assessed": ["FM-1.3", "FM-3.3"]}
    return [Run(**common | _RUN_FIELDS_BY_CODE[code] | fields, trial=n + 1) for n, code in enumerate(codes)]


def make_results(size=0, default_codes="ppp", fields=None, **scenarios):
    codes = {f"s{n}": default_codes for n in range(size)} | scenarios
    return Results.from_runs(
        [run for name in codes for run in make_runs(name, codes[name])], **(fields or {})
    )


def make_policy(**keys):
    return Policy.model_validate(keys)


def extend_default_policy(**keys):
    return make_policy(**keys).merge_onto(DEFAULT_POLICY)


def run_gate(results, policy=DEFAULT_POLICY, *baselines):
    return evaluate_gate(results, policy, Baseline(list(baselines)), TODAY)


def run_extra_trials(results, baseline, get_code, policy=DEFAULT_POLICY):
    """Add the extra runs that the gate requests to `results`, and return each batch's counts by scenario."""
    executor = SimulatedExecutor(lambda request: get_code(request.key[0]))
    run_simulated_loop(results, executor, policy, baseline)
    return [Counter(request.key[0] for request in batch) for batch in executor.batches]


def get_check(decision, rule):
    return {check.rule: check for check in decision.checks}[rule]


def join_notices(decision, level="warning"):
    return " ".join(notice.message for notice in decision.notices if notice.level == level)


class SimulatedExecutor:
    """A `TrialExecutor` with no agent. `get_code` returns the run code of `make_runs` for each request."""

    def __init__(self, get_code, control=None, control_status="sound"):
        self._get_code = get_code
        self._control = control
        self._control_status = control_status
        self.batches = []

    def execute_trials(self, requests):
        self.batches.append(list(requests))
        for request in requests:
            scenario, variant = request.key
            (run,) = make_runs(scenario, self._get_code(request), variant=variant, extra=request.is_extra)
            yield request, run.model_copy(update={"trial": request.number})

    def prepare_control(self):
        return self._control.model_copy(update={"status": self._control_status})


def run_simulated_loop(results, executor, policy=DEFAULT_POLICY, *baselines, first_pass=()):
    baseline = Baseline(list(baselines))
    return run_trial_loop(results, first_pass, executor, policy, baseline, TODAY, schedule=ScheduleState())
