"""How often the default preset blocks a change that is harmless, and one that is not.

    python benchmarks/false_alarms.py [--outcomes mcpmark-outcomes.csv] [--repeats 1000] [--only GROUP]

Every simulated pull request goes through `run_trial_loop` and the gate. "Blocked" is any exit but 0, and
"detected" is exit 1. Exits 1 when a target is missed.
"""

import argparse
import csv
import random
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from math import inf
from pathlib import Path
from statistics import fmean

from forecast_simulation import ForecastSimulation
from simulated_suites import POLICY, TODAY, SimulatedSuite, describe_scenarios, make_run, run_job

from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.gate.streaks import MAX_EXTRA_TRIALS_PER_SCENARIO
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run

PASS_RATES = {"steady": [0.99], "mixed": [0.99, 0.99, 0.9, 0.7, 0.5], "70%": [0.7], "coin-flip": [0.5]}
SPREAD_SUITE = SimulatedSuite("spread", size=30, trials=3, has_default_budget=True)
missed_targets = []


@dataclass(frozen=True)
class SimulatedScenario:
    passes: float
    fatal_if_failed: float = 0.3
    fatal_if_passed: float = 0.0
    mislabelled: float = 0.1
    """The proportion of runs in which the judge misses a fatal mode or reports a false one."""

    def sample_run(self, rng, name, trial, extra=False):
        passed = rng.random() < self.passes
        fatal = rng.random() < (self.fatal_if_passed if passed else self.fatal_if_failed)
        modes = ["FM-3.3"] if fatal else [] if passed else ["FM-1.3"]
        if rng.random() < self.mislabelled:
            modes = [] if fatal else [*modes, rng.choice(POLICY.fatal)]
        return make_run(name, trial, "passed" if passed else "failed", tuple(modes), extra)


def sample_results(rng, suite, trials):
    return Results.from_runs(
        [item.sample_run(rng, str(n), t + 1) for n, item in enumerate(suite) for t in range(trials)]
    )


def simulate_pull_request(rng, before, after, trials, edited=0):
    baseline = sample_results(rng, before, trials)
    baseline.scenarios = describe_scenarios(len(before))

    def sample_run(request):
        return after[int(request.key[0])].sample_run(rng, request.key[0], request.number, request.is_extra)

    return run_job(sample_run, describe_scenarios(len(after), edited), trials, Baseline([baseline]))


def simulate_pull_requests(before, after, trials, repeats, edited=0):
    rng = random.Random(f"{before}{after}{trials}")
    return [simulate_pull_request(rng, before, after, trials, edited) for _ in range(repeats)]


def make_suite(size, kind, **fields):
    return [SimulatedScenario(PASS_RATES[kind][n % len(PASS_RATES[kind])], **fields) for n in range(size)]


def report_decisions(case, decisions, min_rate=0.0, max_rate=1.0, **limits):
    """Print one row. `min_rate` and `max_rate` apply to blocked pull requests."""
    rows = [
        (item.exit_code, item.totals.runs, item.experiment.runs if item.experiment else item.totals.extra)
        for item in decisions
    ]
    exit_codes, first_pass_counts, extra_counts = zip(*rows, strict=True)
    blocked, detected = fmean(code != 0 for code in exit_codes), fmean(code == 1 for code in exit_codes)
    run_count = fmean(first_pass_counts) + fmean(extra_counts)
    meets_target = (
        min_rate <= blocked <= max_rate
        and limits.get("min_detected", 0) <= detected <= limits.get("max_detected", 1)
        and run_count <= limits.get("mean_runs", inf)
        and sum(extra_counts) / sum(first_pass_counts) <= limits.get("extra_share", inf)
        and max(extra_counts) <= limits.get("extra_runs", inf)
    )
    print_row(case, len(rows), blocked, detected, run_count, meets_target)


def print_row(case, count, blocked, detected, run_count, meets_target):
    if not meets_target:
        missed_targets.append(case)
    rates = ("" if rate is None else f"{rate:.1%}" for rate in (blocked, detected))
    cells = (
        case,
        f"{count:,}",
        *rates,
        f"{run_count:.0f}" if run_count else "",
        "yes" if meets_target else "NO",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def report_suite(case, repeats, suite, **targets):
    rng = random.Random(case)
    report_decisions(case, (suite.simulate_pull_request(rng) for _ in range(repeats)), **targets)


def measure_spread_suite(repeats):
    for case, baselines, changes, targets in (
        ("unchanged", 10, {}, {"max_rate": 0.015, "mean_runs": 190}),
        ("unchanged", 1, {}, {"max_rate": 0.02, "mean_runs": 230}),
        ("unchanged", 0, {}, {"max_rate": 0.02, "mean_runs": 230}),
        ("every input reworded", 1, {"is_reworded": True}, {"max_rate": 0.02}),
        ("unchanged, control not isolated", 0, {"control": "doubtful"}, {"max_detected": 0.02}),
        ("one falls to 30%", 10, {"fall": (1, 0.3)}, {"min_detected": 0.88}),
        ("one falls to 30%", 1, {"fall": (1, 0.3)}, {"min_detected": 0.8}),
        ("one falls to 30%", 0, {"fall": (1, 0.3)}, {"min_detected": 0.78}),
        ("one falls to 0%, no control", 1, {"fall": (1, 0.0), "control": None}, {"min_rate": 0.97}),
        ("all fall by 10 points", 10, {"points": 0.1}, {"min_detected": 0.45}),
    ):
        suite = replace(SPREAD_SUITE, baselines=baselines, **changes)
        report_suite(f"Spread, baselines: {baselines}, {case}", repeats, suite, **targets)


def measure_spread_variations(repeats):
    """Broad falls with little history, which have no target, and 16 concurrent trials."""
    for case, baselines, changes, targets in (
        ("all fall by 10 points", 1, {"points": 0.1}, {}),
        ("all fall by 10 points", 0, {"points": 0.1}, {}),
        ("all fall by 20 points", 0, {"points": 0.2}, {}),
        ("unchanged, 16 jobs", 1, {"jobs": 16}, {"max_rate": 0.02, "mean_runs": 230}),
        ("one falls to 30%, 16 jobs", 1, {"jobs": 16, "fall": (1, 0.3)}, {"min_detected": 0.8}),
    ):
        suite = replace(SPREAD_SUITE, baselines=baselines, **changes)
        report_suite(f"Spread, baselines: {baselines}, {case}", repeats, suite, **targets)


def measure_bad_hour(repeats):
    for has_proxy, max_rate in ((True, 0.015), (False, 0.05)):
        for label, suite in (
            ("steady", SimulatedSuite("steady")),
            ("mixed", SimulatedSuite("mixed")),
            ("spread", SPREAD_SUITE),
            ("spread, one baseline", replace(SPREAD_SUITE, baselines=1)),
        ):
            case = f"Bad hour: {label}, unchanged, {'proxy' if has_proxy else 'no proxy'}"
            report_suite(case, repeats, replace(suite, jitter=0.5, has_proxy=has_proxy), max_rate=max_rate)


def measure_with_control(repeats):
    steady, mixed = SimulatedSuite("steady"), SimulatedSuite("mixed")
    large = {"jitter": 0.5, "size": 100}
    for suite, one_fall, three_falls in ((steady, 0.83, 0.905), (mixed, 0.819, 0.909)):
        for case, changes, targets in (
            ("unchanged", {}, {"max_rate": 0.01}),
            ("unchanged, jitter, 100 scenarios", large | {"has_default_budget": True}, {"max_rate": 0.015}),
            ("unchanged, jitter, 100 scenarios, 200 extra runs", large, {"max_rate": 0.05}),
            ("one falls to 0%", {"fall": (1, 0.0)}, {"min_rate": 0.98}),
            ("one falls to 30%", {"fall": (1, 0.3)}, {"min_rate": one_fall}),
            ("three fall to 50%", {"fall": (3, 0.5)}, {"min_rate": three_falls}),
            ("all fall by 10 points", {"points": 0.1}, {"min_rate": 0.741}),
        ):
            report_suite(f"Control: {suite.kind}, {case}", repeats, replace(suite, **changes), **targets)
    for case, changes, targets in (
        ("FM-3.3 from 2% to 20% of runs", {"mode": (0.02, 0.2)}, {"min_rate": 0.941}),
        ("unchanged, FM-3.3 in 2%", {"mode": (0.02, 0.02)}, {"max_rate": 0.015}),
        ("no baseline, unchanged", {"baselines": 0}, {"max_rate": 0.05}),
        ("no baseline, one falls to 30%", {"baselines": 0, "fall": (1, 0.3)}, {"min_rate": 0.8}),
        ("four shards, unchanged, jitter", {"shards": 4, "jitter": 0.5}, {"max_rate": 0.015}),
        ("four shards, one falls to 0%", {"shards": 4, "fall": (1, 0.0)}, {"min_rate": 0.98}),
        ("four shards, one falls to 30%", {"shards": 4, "fall": (1, 0.3)}, {"min_rate": 0.872}),
    ):
        report_suite(f"Control: mixed, {case}", repeats, replace(mixed, **changes), **targets)


def measure_with_history(repeats):
    for kind, size in (("steady", 20), ("mixed", 20), ("mixed", 100)):
        suite = SimulatedSuite(kind, size, jitter=0.5, control=None)
        case = f"No control: {kind}, unchanged, jitter, {size} scenarios"
        report_suite(case, repeats, suite, max_rate=0.05)
    for drift, min_rate, max_rate in ((0.0, 0, 0.05), (0.15, 0.6, 1)):
        rng, count = random.Random(drift), repeats // 4
        decisions = [
            SimulatedSuite("mixed", drift=drift, control=None).simulate_pull_request(rng)
            for _ in range(count)
        ]
        warned = fmean(any("drifting" in notice.message for notice in item.notices) for item in decisions)
        case = f"Warned of drift, not blocked: history falls by {100 * drift:.0f} points"
        print_row(case, count, warned, None, None, min_rate <= warned <= max_rate)


def measure_real_outcomes(file):
    rows = defaultdict(list)
    with file.open(newline="") as stream:
        for row in csv.DictReader(stream):
            outcome = "passed" if float(row["reward"]) else "failed"
            rows[row["model"]].append(
                Run(scenario=f"{row['domain']}/{row['task']}", trial=row["trial"], outcome=outcome)
            )

    def compare_runs(before, after):
        return evaluate_gate(Results.from_runs(after), POLICY, Baseline([Results.from_runs(before)]), TODAY)

    halves = [
        compare_runs(
            [run for run in runs if run.trial in half], [run for run in runs if run.trial not in half]
        )
        for runs in rows.values()
        for half in combinations(sorted({run.trial for run in runs}), 2)
    ]
    report_decisions("Real: halves of one model's trials", halves, max_rate=0.05)
    rate = {model: fmean(run.outcome == "passed" for run in runs) for model, runs in rows.items()}
    drops = [
        compare_runs(rows[a], rows[b]) for a, b in permutations(rows, 2) if 0.04 <= rate[a] - rate[b] <= 0.06
    ]
    report_decisions("Real: a model 4 to 6 points worse", drops, min_rate=0.9)


def measure_unchanged(repeats):
    for size, trials in ((5, 3), (20, 3), (200, 3), (20, 1), (20, 2), (20, 5)):
        for kind in PASS_RATES if trials == 3 else ["coin-flip"]:
            suite = make_suite(size, kind)
            decisions = simulate_pull_requests(suite, suite, trials, repeats // 2 if size > 100 else repeats)
            # With few trials, many scenarios fail all of them by chance, and each needs a pass to be cleared.
            limit = {"extra_share": 0.1} if trials >= 3 else {"mean_runs": size * (trials + 1)}
            report_decisions(f"Unchanged: {size} × {trials}, {kind}", decisions, max_rate=0.05, **limit)


def measure_edited_suite(repeats):
    suite = [SimulatedScenario(0.85)] * 20
    report_decisions(
        "Unchanged agent at 85%, 3 of 20 edited",
        simulate_pull_requests(suite, suite, 3, repeats, edited=3),
        max_rate=0.05,
    )
    report_decisions(
        "Unchanged agent at 85%, 3 of 20 added",
        simulate_pull_requests(suite[3:], suite, 3, repeats),
        max_rate=0.05,
    )


def measure_regressions(repeats):
    before = make_suite(20, "70%", fatal_if_failed=0.1 / 0.3)
    after = [replace(item, passes=0.9, fatal_if_failed=1.0) for item in before]
    report_decisions(
        "Non-fatal failures fixed, 70% to 90%",
        simulate_pull_requests(before, after, 3, repeats),
        max_rate=0.05,
    )

    for mislabelled in (0.0, 0.1):
        before = [SimulatedScenario(0.7, 0.02 / 0.3, mislabelled=mislabelled)] * 50
        after = [replace(item, fatal_if_failed=0.2 / 0.3) for item in before]
        case = f"FM-3.3 from 2% to 20% of 200 runs, {mislabelled:.0%} mislabelled"
        report_decisions(case, simulate_pull_requests(before, after, 4, repeats), min_rate=0.9)

    before = make_suite(20, "steady")
    after = [replace(before[0], passes=0.0), *before[1:]]
    report_decisions(
        "One of 20 from 99% to 0%",
        simulate_pull_requests(before, after, 3, 5 * repeats),
        min_detected=0.95,
        extra_runs=MAX_EXTRA_TRIALS_PER_SCENARIO + len(before),
    )


def measure_detectable_drop(repeats):
    """The reported smallest drop should be caught about four times in five."""
    for kind in ("steady", "mixed"):
        before = make_suite(20, kind, fatal_if_failed=0.0, mislabelled=0.0)
        drop = fmean(
            item.comparison.detectable_drop
            for item in simulate_pull_requests(before, before, 3, repeats // 4)
        )
        scale = 1 - drop / fmean(item.passes for item in before)
        after = [replace(item, passes=item.passes * scale) for item in before]
        case = f"The smallest drop as reported: 20 × 3, {kind}, {100 * drop:.0f} points"
        report_decisions(case, simulate_pull_requests(before, after, 3, repeats), min_rate=0.75)


def measure_forecast(repeats):
    """The smallest break that a run with no baseline promises should be caught four times in five."""
    for size, kind in ((3, "steady"), (20, "steady"), (20, "mixed"), (100, "mixed")):
        others = tuple(item.passes for item in make_suite(size - 1, kind))
        for simulation in (
            *(ForecastSimulation(others, trials) for trials in (1, 3, 10)),
            ForecastSimulation(others, max_extra_runs=80),
            *([ForecastSimulation(others, has_control=False)] if size <= 20 else []),
        ):
            rng = random.Random(repr(simulation))
            outcomes = (simulation.simulate_regression(rng) for _ in range(repeats // 4))
            forecast_rates, detections = zip(*(item for item in outcomes if item[0] is not None), strict=True)
            budget_label = (
                f"{simulation.max_extra_runs} extra runs" if simulation.has_control else "no control"
            )
            setup = f"{size} × {simulation.trials}, {kind}, {budget_label}"
            case = f"Promised break: {setup}, a fall to {fmean(forecast_rates):.0%}"
            print_row(case, len(detections), None, fmean(detections), None, fmean(detections) >= 0.8)


def measure_one_baseline(repeats):
    measure_regressions(repeats * 3 // 10)
    measure_detectable_drop(repeats * 3 // 10)
    measure_unchanged(repeats * 3 // 10)
    measure_speed()


def measure_speed():
    rng, suite = random.Random(0), make_suite(3334, "mixed")
    baseline, results = Baseline([sample_results(rng, suite, 3)]), sample_results(rng, suite, 3)
    start = time.process_time()
    evaluate_gate(results, POLICY, baseline, TODAY)
    print(
        f"\n`evaluate_gate` on {len(results.runs):,} runs a side: {time.process_time() - start:.2f} s of CPU"
    )


GROUPS = {
    "spread": measure_spread_suite,
    "variations": measure_spread_variations,
    "bad-hour": measure_bad_hour,
    "control": measure_with_control,
    "history": measure_with_history,
    "edits": measure_edited_suite,
    "baseline": measure_one_baseline,
    "forecast": measure_forecast,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--outcomes", type=Path, help="a CSV of task, model, domain, trial, reward")
    parser.add_argument("--repeats", type=int, default=1000, help="a row; fewer in the group `baseline`")
    parser.add_argument("--only", choices=GROUPS, action="append")
    arguments = parser.parse_args()
    print("| Case | Pull requests | Blocked | Detected | Mean runs | Target met |\n|---|--:|--:|--:|--:|---|")
    if arguments.outcomes:
        measure_real_outcomes(arguments.outcomes)
    for name in arguments.only or GROUPS:
        GROUPS[name](arguments.repeats)
    sys.exit(f"Missed: {'; '.join(missed_targets)}" if missed_targets else 0)
