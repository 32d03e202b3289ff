"""Measures the false-positive rate, detection rate and speed of `insights` on generated results.

Run from the repository root: python -m benchmarks.insights_noise [SAMPLE_COUNT]
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

from mast_ci.insights.comparison import compare_systems
from mast_ci.insights.fatality import classify_modes
from mast_ci.insights.trends import compute_trends
from mast_ci.results.job_results import Results
from mast_ci.results.store import write_results
from tests.support.histories import (
    BENIGN_MODE,
    FATAL_MODE,
    NULL_GENERATORS,
    STEP_CHANGE_MODE,
    generate_known_effects,
    generate_null_runs,
    make_history,
)


def detect_effects(results):
    """Return whether `results` produce a fatal mode, and whether they produce a change point."""
    run_history = make_history(*results)
    steps = [
        step
        for trend in compute_trends(run_history.runs, run_history.systems)
        for entry in trend.series
        for step in entry.steps
    ]
    return any(row.verdict == "fatal" for row in classify_modes(run_history.runs)), bool(steps)


def detect_system_difference(random):
    """Return whether a difference is reported among three systems with the same expected pass rate."""
    run_history = make_history(
        *(
            Results.from_runs(generate_null_runs(random, 16, 4, concentration=1), system=name)
            for name in "ABC"
        )
    )
    return any(entry.differs for entry in compare_systems(run_history.runs, run_history.systems).systems)


def detect_injected_effects(random, **size):
    run_history = make_history(*generate_known_effects(random, **size))
    verdicts = {row.mode: row.verdict for row in classify_modes(run_history.runs)}
    (trend,) = compute_trends(run_history.runs, run_history.systems)
    steps = [step.at for entry in trend.series if entry.mode == STEP_CHANGE_MODE for step in entry.steps]
    return verdicts[FATAL_MODE] == "fatal", verdicts[BENIGN_MODE] == "benign", steps == [7]


def format_proportions(outcomes):
    return [f"{sum(column) / len(column):.1%}" for column in zip(*outcomes, strict=True)]


def measure_speed():
    with tempfile.TemporaryDirectory() as directory:
        for index, results in enumerate(
            generate_known_effects(Random(0), commits=100, scenarios=250, trials=4)
        ):
            write_results(results, Path(directory, "results", str(index)))
        command = [sys.executable, "-m", "mast_ci", "insights", "results"]
        subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = usage.ru_utime + usage.ru_stime
    print(f"100 results of 1,000 runs: {seconds:.1f} s of CPU, {usage.ru_maxrss // 1024} MiB")


def main(sample_count):
    generators = [Random(seed) for seed in range(sample_count)]
    for name, generate_results in NULL_GENERATORS.items():
        fatal, step = format_proportions(detect_effects(generate_results(random)) for random in generators)
        print(f"{name}: a fatal mode in {fatal}, a step in {step}", flush=True)
    (differs,) = format_proportions([detect_system_difference(random)] for random in generators)
    print(f"three equal systems: a difference in {differs}")
    for trials in (3, 1):
        fatal, benign, step = format_proportions(
            detect_injected_effects(random, trials=trials) for random in generators
        )
        print(f"injected effects, trials {trials}: fatal {fatal}, benign {benign}, change point {step}")
    measure_speed()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
