"""Simulated suites and pull requests for `false_alarms.py`, decided by the loop and the gate of `run`."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cache
from pathlib import Path
from statistics import fmean

from mast_ci.config.policy_file import load_policy
from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.pipeline.loop import run_trial_loop
from mast_ci.pipeline.shards import merge_results
from mast_ci.results.baselines import Baseline
from mast_ci.results.comparison import ControlInfo, IsolationIssue
from mast_ci.results.findings import Finding
from mast_ci.results.job_results import Results, Shard
from mast_ci.results.runs import Run, ScenarioInfo
from mast_ci.results.trials import ScheduleState, TrialRequest

POLICY = load_policy("default", Path())
TODAY = date.today()
ASSESSED = [*POLICY.fatal, "FM-1.3"]
MODE = "FM-3.3"
BASELINE_TRIAL_COUNT = 3
_ISOLATION_ISSUE = IsolationIssue(cause="it imports the candidate's code", remedy="Set `control.setup`.")


@cache
def make_run(name, trial, outcome, modes, extra, divergence=None):
    return Run(
        scenario=name,
        trial=trial,
        outcome=outcome,
        assessed=ASSESSED,
        findings=[Finding(mode=mode) for mode in modes],
        extra=extra,
        divergence=divergence,
    )


@cache
def describe_scenarios(count, edited_count=0):
    return [ScenarioInfo(id=str(n), fingerprint=f"{n}{'.' * (n < edited_count)}") for n in range(count)]


def shift_log_odds(rate, shift):
    return rate / (rate + (1 - rate) * math.exp(-shift))


class SimulatedExecutor:
    """A `TrialExecutor` whose runs come from `sample_run(request)`."""

    def __init__(self, sample_run, prepared_control):
        self._sample_run = sample_run
        self._prepared_control = prepared_control

    def execute_trials(self, requests):
        return [(request, self._sample_run(request)) for request in requests]

    def prepare_control(self):
        return self._prepared_control


def run_job(sample_run, scenarios, trials, baseline, *, control=None, max_extra_runs=400, shards=1, jobs=1):
    """Return the decision of `mast-ci run`, and of `mast-ci merge` if there are several `shards`.

    `control` is the status that the control gets when it is prepared, or None for a job without one.
    """
    parts = []
    for index in range(shards):
        results = Results.from_runs(
            [],
            scenarios=scenarios,
            settings={"max_extra_runs": max_extra_runs},
            control=control and ControlInfo(name="main", commit="base", shards=shards),
            shard=Shard(index=index + 1, count=shards, suite="") if shards > 1 else None,
        )
        issues = [_ISOLATION_ISSUE] * (control == "doubtful")
        prepared = control and results.control.model_copy(update={"status": control, "flaws": issues})
        first_pass = [
            TrialRequest((info.id, None), number)
            for info in scenarios[index::shards]
            for number in range(1, trials + 1)
        ]
        executor, schedule = SimulatedExecutor(sample_run, prepared), ScheduleState(concurrency=jobs)
        decision = run_trial_loop(results, first_pass, executor, POLICY, baseline, TODAY, schedule=schedule)
        parts.append(results)
    return evaluate_gate(merge_results(parts), POLICY, baseline, TODAY) if shards > 1 else decision


@dataclass(frozen=True)
class SimulatedSuite:
    kind: str
    """`steady`; `mixed`, with three scenarios in ten flaky; or `spread`, with rates from 60% to 100%."""
    size: int = 20
    trials: int = 2
    baselines: int = 10
    control: str | None = "sound"
    jitter: float = 0.0
    """The standard deviation of a shift that moves the log odds of every scenario in a job alike."""
    has_proxy: bool = True
    """Whether the control's failures can be traced to a model response."""
    fall: tuple[int, float] = (0, 0.0)
    """The number of steady scenarios that regress, and their new pass rate."""
    points: float = 0.0
    """The drop in the whole suite's pass rate."""
    mode: tuple[float, float] = (0.0, 0.0)
    """The proportion of runs with the fatal mode, before and after the change."""
    drift: float = 0.0
    """The drop in pass rate over the history."""
    is_reworded: bool = False
    shards: int = 1
    jobs: int = 1
    has_default_budget: bool = False
    """Whether `max_extra_runs` is 400. Otherwise the first pass counts towards those 400 runs."""

    def simulate_pull_request(self, rng):
        """Return the gate's decision on one random suite, history and pull request."""
        rates, history = self._sample_rates(rng), []
        mean = fmean(rates)
        for job in range(self.baselines):
            factor, shift = (
                1 - self.drift / mean * job / max(1, self.baselines - 1),
                rng.gauss(0, self.jitter),
            )
            job_rates = [shift_log_odds(rate * factor, shift) for rate in rates]
            runs = [
                _sample_run(rng, str(index), trial + 1, rate, self.mode[0])
                for index, rate in enumerate(job_rates)
                for trial in range(BASELINE_TRIAL_COUNT)
            ]
            created = datetime(2026, 1, job + 1, tzinfo=UTC)
            history.append(Results.from_runs(runs, created=created, scenarios=describe_scenarios(self.size)))
        before = [rate * (1 - self.drift / mean) for rate in rates]
        is_spread = self.kind == "spread"
        after = [rate - self.points * (1 if is_spread else rate / mean) for rate in before]
        stable_indexes = [index for index, rate in enumerate(before) if rate > 0.85]
        for index in rng.sample(stable_indexes, self.fall[0]):
            after[index] = self.fall[1]
        shift = rng.gauss(0, self.jitter)
        before, after = ([shift_log_odds(rate, shift) for rate in side] for side in (before, after))
        divergence = "model_response" if self.has_proxy else None

        def sample_run(request):
            name, number = request.key[0], request.number
            if request.target == "control":
                return _sample_run(rng, name, number, before[int(name)], self.mode[0], True, divergence)
            return _sample_run(rng, name, number, after[int(name)], self.mode[1], request.is_extra)

        return run_job(
            sample_run,
            describe_scenarios(self.size, self.size * self.is_reworded),
            self.trials,
            Baseline(history),
            control=self.control,
            max_extra_runs=400 if self.has_default_budget else 400 - self.trials * self.size,
            shards=self.shards,
            jobs=self.jobs,
        )

    def _sample_rates(self, rng):
        if self.kind == "spread":
            return [0.6 + 0.4 * index / (self.size - 1) for index in range(self.size)]
        flaky = [self.kind == "mixed" and rng.random() < 0.3 for _ in range(self.size)]
        return [min(0.995, max(0.01, rng.betavariate(*((2, 1.3) if item else (30, 1))))) for item in flaky]


def _sample_run(rng, name, trial, pass_rate, mode_rate, extra=False, divergence=None):
    modes = (MODE,) if mode_rate and rng.random() < mode_rate else ()
    if rng.random() < pass_rate:
        return make_run(name, trial, "passed", modes, extra)
    return make_run(name, trial, "failed", modes, extra, divergence)
