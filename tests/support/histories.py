"""Generates results with known ground truth, for the tests and the benchmark of `insights`."""

import hashlib
from datetime import UTC, datetime, timedelta

from mast_ci.insights.observations import RunHistory, build_result_observations
from mast_ci.results.findings import Finding
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.taxonomy import MODES

ALL_MODES = list(MODES)
START_TIME = datetime(2026, 3, 1, 12, tzinfo=UTC)
FATAL_MODE, BENIGN_MODE, STEP_CHANGE_MODE = "FM-3.3", "FM-1.3", "FM-2.2"


def make_run(scenario, trial, failed, modes=(), source="rule", **fields):
    """Build a run with findings for `modes`, in step order. `failed` is None for an unknown outcome."""
    findings = [Finding(mode=mode, step=step, source=source) for step, mode in enumerate(modes, 1)]
    outcome = "unknown" if failed is None else "failed" if failed else "passed"
    fields = {"assessed": ALL_MODES, "findings": findings} | fields
    return Run.model_construct(scenario=str(scenario), trial=trial, outcome=outcome, **fields)


def make_commit_hash(number):
    return hashlib.sha1(str(number).encode()).hexdigest()


def make_commit_results(number, runs, **fields):
    return Results.from_runs(
        runs, commit=make_commit_hash(number), created=START_TIME + timedelta(number), **fields
    )


def make_history(*results):
    """Build an in-memory history. A run's system is its variant, or else `Results.system`."""
    runs = []
    for number, item in enumerate(results):
        for observed in build_result_observations(item, f"{number}/results.json"):
            observed.system = observed.system or item.system or "agent"
            runs.append(observed)
    return RunHistory(runs, list(dict.fromkeys(observed.system for observed in runs)))


def sample_modes(random, probabilities):
    return [mode for mode, probability in probabilities.items() if random.random() < probability]


def generate_known_effects(random, commits=12, step_at=7, scenarios=20, trials=3):
    """Yield results with one fatal mode, one benign mode, one step change at `step_at`, and rare noise."""
    failure_rates = [random.betavariate(2, 4) for _ in range(scenarios)]
    for number in range(commits):
        runs = []
        for scenario, probability in enumerate(failure_rates):
            for trial in range(1, trials + 1):
                failed = random.random() < probability
                probabilities = dict.fromkeys(ALL_MODES, 0.03) | {
                    BENIGN_MODE: 0.6,
                    FATAL_MODE: 0.55 if failed else 0.06,
                }
                probabilities[STEP_CHANGE_MODE] = 0.5 if number >= step_at else 0.05
                runs.append(make_run(f"task-{scenario}", trial, failed, sample_modes(random, probabilities)))
        yield make_commit_results(number, runs)


def generate_null_runs(
    random, scenarios, trials, *, concentration=None, fail_rate=0.35, mode_rate=0.25, **fields
):
    """Return runs in which modes are independent of failure. A `concentration` near 0 correlates a scenario's
    trials.
    """

    def sample_probability(mean):
        return random.betavariate(mean * concentration, (1 - mean) * concentration) if concentration else mean

    runs = []
    for scenario in range(scenarios):
        failure_rate, mode_rates = (
            sample_probability(fail_rate),
            {mode: sample_probability(mode_rate) for mode in ALL_MODES},
        )
        for trial in range(1, 1 + (trials if isinstance(trials, int) else random.choice(trials))):
            runs.append(
                make_run(
                    scenario,
                    trial,
                    random.random() < failure_rate,
                    sample_modes(random, mode_rates),
                    **fields,
                )
            )
    return runs


def _split_across_commits(runs, count):
    """Distribute each scenario's trials over `count` commits."""
    return [make_commit_results(n, [item for item in runs if item.trial % count == n]) for n in range(count)]


def _generate_unequal_systems(random):
    weak = generate_null_runs(random, 20, 3, concentration=3, fail_rate=0.7, mode_rate=0.6)
    strong = generate_null_runs(random, 20, 3, concentration=3, fail_rate=0.15, mode_rate=0.1)
    return [Results.from_runs(weak, system="weak"), Results.from_runs(strong, system="strong")]


def _generate_changing_suite(random):
    """Replace easy scenarios with hard ones that show every mode."""
    steady = generate_null_runs(random, 15, 16, concentration=2)
    easy = [make_run(f"easy-{n}", trial, False) for n in range(5) for trial in (1, 2)]
    hard = [make_run(f"hard-{n}", trial, True, ALL_MODES[n::2]) for n in range(2) for trial in (1, 2)]
    return [
        make_commit_results(n, item.runs + (easy if n < 4 else hard))
        for n, item in enumerate(_split_across_commits(steady, 8))
    ]


def _generate_unrelated_step_change(random):
    """Raise the failure rate and every mode's rate at one commit, independently of each other."""
    probabilities = [
        (random.betavariate(1, 2), {mode: random.betavariate(1, 2) for mode in ALL_MODES}) for _ in range(20)
    ]
    for number in range(12):
        increase = 0.3 * (number >= 6)
        yield make_commit_results(
            number,
            [
                make_run(
                    n,
                    1,
                    random.random() < failure_rate + increase,
                    sample_modes(random, {m: p + increase for m, p in mode_rates.items()}),
                )
                for n, (failure_rate, mode_rates) in enumerate(probabilities)
            ],
        )


NULL_GENERATORS = {
    "independent runs": lambda random: [Results.from_runs(generate_null_runs(random, 40, 4))],
    "one trial each": lambda random: [Results.from_runs(generate_null_runs(random, 200, 1))],
    "alike trials": lambda random: [Results.from_runs(generate_null_runs(random, 30, 6, concentration=1))],
    "near copies": lambda random: [Results.from_runs(generate_null_runs(random, 30, 6, concentration=0.05))],
    "few scenarios": lambda random: [Results.from_runs(generate_null_runs(random, 5, 30, concentration=1))],
    "unequal scenarios": lambda random: [
        Results.from_runs(
            generate_null_runs(random, 40, (1, 1, 2, 20), concentration=2, fail_rate=0.1, mode_rate=0.1)
        )
    ],
    "unequal systems": _generate_unequal_systems,
    "steady commits": lambda random: _split_across_commits(
        generate_null_runs(random, 15, 20, concentration=2), 10
    ),
    "changing suite": _generate_changing_suite,
    "real step, unrelated modes": _generate_unrelated_step_change,
}
"""Generators of results in which modes are independent of failure. Only the last has a step change."""
