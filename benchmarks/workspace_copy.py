"""The time to prepare a workspace of 5,000 files, compared with `cp -a`.

    python -m benchmarks.workspace_copy

The two alternate. Preparation is all that a trial does with its workspace before the agent starts.
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from threading import Event

from mast_ci.agents.process import ProcessLauncher
from mast_ci.agents.trial import TrialSpec
from mast_ci.agents.trial_environment import TrialEnvironment
from mast_ci.config.environment import Fixture
from mast_ci.config.scenario import RunnableScenario

FILE_COUNT = 5000
REPETITION_COUNT = 9
MAX_RATIO = 2


def create_fixture(directory: Path) -> None:
    rng = random.Random(0)
    for index in range(FILE_COUNT):
        file = directory / f"package_{index // 200}" / f"module_{index // 10}" / f"file_{index}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("value = 1\n" * rng.randrange(1, 800))


def measure_cp(source: Path) -> float:
    with tempfile.TemporaryDirectory() as destination:
        start_time = time.perf_counter()
        subprocess.run(["cp", "-a", source, destination], check=True)
        return time.perf_counter() - start_time


def measure_trial(project_directory: Path, fixture: Fixture) -> tuple[float, float]:
    """Return the seconds to prepare the workspace, and to find one changed file in it."""
    trial = TrialSpec(RunnableScenario(id="benchmark"), fixture=fixture)
    start_time = time.perf_counter()
    with TrialEnvironment(trial, ProcessLauncher(project_directory, {}, 60, Event()), "job") as environment:
        assert environment.workspace
        environment.prepare_workspace(["AGENTS.md"])
        environment.workspace.record_initial_state()
        prepared_time = time.perf_counter()
        (environment.workspace.directory / "package_0/module_0/file_0.py").write_text("changed\n")
        assert len(environment.workspace.collect_changes()) == 1
        return prepared_time - start_time, time.perf_counter() - prepared_time


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        project_directory = Path(name).resolve()
        create_fixture(project_directory / "fixture")
        (project_directory / "AGENTS.md").write_text("Fix the source code.\n")
        start_time = time.perf_counter()
        fixture = Fixture.from_directory(project_directory / "fixture")
        fingerprint_seconds = time.perf_counter() - start_time
        samples = [
            (measure_cp(fixture.directory), *measure_trial(project_directory, fixture))
            for _ in range(REPETITION_COUNT)
        ]
    cp_seconds, prepare_seconds, compare_seconds = map(statistics.median, zip(*samples, strict=True))
    ratio = prepare_seconds / cp_seconds
    print(f"cp -a: {cp_seconds * 1000:.0f} ms")
    print(f"Preparing the workspace: {prepare_seconds * 1000:.0f} ms, {ratio:.2f} times as long")
    print(f"Finding the changes: {compare_seconds * 1000:.0f} ms")
    print(f"Fingerprinting the fixture, once for each job: {fingerprint_seconds * 1000:.0f} ms")
    return int(ratio > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
