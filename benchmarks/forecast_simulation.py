"""Simulates whether the gate detects the regression that it forecasts, for `false_alarms.py`."""

from dataclasses import dataclass

from simulated_suites import POLICY, describe_scenarios, make_run, run_job

from mast_ci.gate.forecast import compute_forecast
from mast_ci.results.baselines import Baseline
from mast_ci.results.forecast import ControlPreflight
from mast_ci.results.job_results import Results


@dataclass(frozen=True)
class ForecastSimulation:
    """A job without a baseline, then a pull request that regresses its first, always passing, scenario."""

    others: tuple[float, ...]
    """The pass rates of the other scenarios."""
    trials: int = 3
    max_extra_runs: int = 400
    has_control: bool = True

    def simulate_regression(self, rng, margin=0.0):
        """Return the forecast pass rate, and whether a drop to that rate plus `margin` is detected."""
        before = (1.0, *self.others)
        baseline = self._sample_first_pass(rng, before)
        preflight = ControlPreflight(status="sound" if self.has_control else "off")
        forecast_rate = compute_forecast(baseline, POLICY, preflight, jobs=1).sensitivity.falls_to
        after = ((forecast_rate or 0) + margin, *self.others)

        def sample_run(request):
            rate = (before if request.target == "control" else after)[int(request.key[0])]
            return _sample_run(rng, request.key[0], request.number, rate, request.is_extra)

        decision = run_job(
            sample_run,
            describe_scenarios(len(before)),
            self.trials,
            Baseline([baseline]),
            control="sound" if self.has_control else None,
            max_extra_runs=self.max_extra_runs,
        )
        return forecast_rate, decision.verdict == "fail"

    def _sample_first_pass(self, rng, rates):
        runs = [
            _sample_run(rng, str(n), t + 1, rate) for n, rate in enumerate(rates) for t in range(self.trials)
        ]
        return Results.from_runs(runs, settings={"max_extra_runs": self.max_extra_runs})


def _sample_run(rng, name, trial, rate, extra=False):
    return make_run(name, trial, "passed" if rng.random() < rate else "failed", (), extra)
