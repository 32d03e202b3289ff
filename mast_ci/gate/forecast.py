"""Estimates the cost of later pull requests, and the smallest regression that the gate would detect."""

from collections import Counter
from collections.abc import Sequence
from math import ceil
from statistics import fmean

from mast_ci.config.policy import Policy
from mast_ci.gate.alphas import count_cost_limits
from mast_ci.gate.paired_runs import get_max_extra_runs
from mast_ci.gate.streaks import MAX_EXTRA_TRIALS_PER_SCENARIO
from mast_ci.results.forecast import ControlPreflight, CostEstimate, Forecast, SensitivityEstimate
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.stats.exact_test import Stratum, count_required_consecutive_failures
from mast_ci.stats.power import compute_detectable_drop, compute_detectable_pass_rate
from mast_ci.stats.sequential_test import SequentialTestConfig
from mast_ci.stats.significance import AlphaAllocation


def compute_forecast(
    results: Results, policy: Policy, control: ControlPreflight, jobs: int
) -> Forecast | None:
    """Forecast from the first pass of `results`, with `jobs` concurrent runs. Return None if no run has an
    outcome.
    """
    first_pass = [run for run in results.runs if not run.extra]
    if not (rated_runs := [run for run in first_pass if run.outcome in ("passed", "failed")]):
        return None
    max_extra_runs, usage = get_max_extra_runs(results) if policy.regression else 0, results.judge.usage
    has_control = control.status in ("sound", "needs_setup")
    return Forecast(
        usual=_estimate_cost(len(first_pass), rated_runs, jobs),
        most=_estimate_cost(len(first_pass) + max_extra_runs, rated_runs, jobs),
        judge_tokens=usage.input_tokens + usage.output_tokens,
        sensitivity=_estimate_sensitivity(rated_runs, policy, max_extra_runs, has_control),
        control=control,
    )


def _estimate_cost(run_count: int, runs: Sequence[Run], jobs: int) -> CostEstimate:
    seconds = [run.seconds for run in runs if run.seconds is not None]
    tokens = [run.tokens for run in runs if run.tokens is not None]
    usd = [run.usd for run in runs if run.usd is not None]
    return CostEstimate(
        runs=run_count,
        seconds=round(max(fmean(seconds) * ceil(run_count / jobs), *seconds), 3) if seconds else None,
        tokens=round(fmean(tokens) * run_count) if any(tokens) else None,
        usd=fmean(usd) * run_count if usd and len(usd) >= len(tokens) else None,
    )


def _estimate_sensitivity(
    runs: Sequence[Run], policy: Policy, max_extra_runs: int, has_control: bool
) -> SensitivityEstimate | None:
    if not policy.regression:
        return None
    trial_counts = Counter((run.scenario, run.variant) for run in runs)
    pass_counts = Counter((run.scenario, run.variant) for run in runs if run.outcome == "passed")
    stable_counts = [count for key, count in trial_counts.items() if pass_counts[key] == count]
    false_alarm, fatal_modes = policy.regression.false_alarm, sorted(set(policy.fatal))
    estimate = SensitivityEstimate(steady=len(stable_counts))
    alphas = AlphaAllocation(false_alarm, len(fatal_modes), len(trial_counts), 0, count_cost_limits(policy))
    if not has_control:
        strata = [
            Stratum(pass_counts[key], count, pass_counts[key], count) for key, count in trial_counts.items()
        ]
        estimate.broad_drop = compute_detectable_drop(strata, alphas.pass_rate_alpha)
        if stable_counts:
            # One good trial ends a streak, so usually only a drop to 0% is detected.
            trials, variant_count = min(stable_counts), len({variant for _, variant in trial_counts})
            missing_count = (
                count_required_consecutive_failures(trials, trials, alphas.get_scenario_alpha(by_mode=False))
                - trials
            )
            estimate.falls_to = (
                0.0
                if missing_count <= min(MAX_EXTRA_TRIALS_PER_SCENARIO, max_extra_runs // variant_count)
                else None
            )
    elif stable_counts:
        flaky_count = sum(0 < pass_counts[key] < count for key, count in trial_counts.items())
        paired_alpha, _ = alphas.split_with_control(is_isolated=True)
        config = SequentialTestConfig(paired_alpha, max_extra_runs, len(trial_counts))
        estimate.falls_to = compute_detectable_pass_rate(min(stable_counts), fatal_modes, config, flaky_count)
    return estimate
