"""Wall time and peak memory of whole processes."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """The peak memory, or 0 if it was not measured."""


@dataclass(frozen=True)
class Row:
    HEADER = "| Case | Time | Ratio | Memory | Target | Met |\n|---|--:|--:|--:|---|---|"

    case: str
    cost: Cost | None
    floor: Cost | None = None
    max_ratio: float | None = None
    megabytes: int | None = None
    is_valid: bool = True

    @property
    def ratio(self) -> float | None:
        return self.cost.seconds / self.floor.seconds if self.cost and self.floor else None

    @property
    def meets_target(self) -> bool:
        fast = not self.max_ratio or self.ratio <= self.max_ratio
        return self.is_valid and fast and (not self.megabytes or self.cost.megabytes <= self.megabytes)

    def __str__(self) -> str:
        targets = [self.max_ratio and f"{self.max_ratio:.3g} ×", self.megabytes and f"{self.megabytes} MB"]
        cells = [
            self.case,
            self.cost and f"{self.cost.seconds:.2f} s",
            self.ratio and f"{self.ratio:.2f} ×",
            self.cost and self.cost.megabytes and f"{self.cost.megabytes:.0f} MB",
            ", ".join(filter(None, targets)),
            (self.max_ratio or not self.cost) and ("yes" if self.meets_target else "NO"),
        ]
        return f"| {' | '.join(cell or '' for cell in cells)} |"


class Bench:
    def __init__(self, work: Path, repeats: int, measures_memory: bool, installs: bool) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self.work = work
        self.out = work / "mast-results"
        self.run_count = repeats + measures_memory
        self._measures_memory = measures_memory
        self._installs = installs
        self.installed = self.create_environment("mast-ci", ROOT)
        self.mast_ci = self.installed / "bin/mast-ci"

    def create_environment(self, name: str, *packages: object) -> Path:
        directory = self.work / name
        if directory.exists() and not self._installs:
            return directory
        if not directory.exists():
            subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([directory / "bin/pip", "install", "-qq", *map(str, packages)], check=True)
        return directory

    def measure_mast_ci(self, *arguments: object, before: Callable[[], None] = lambda: None) -> Cost:
        return self.measure_command(self.mast_ci, *arguments, before=before)

    def measure_command(
        self, *command: object, before: Callable[[], None] = lambda: None, exit_code: int = 0
    ) -> Cost:
        return self.measure_interleaved(command, before=before, exit_code=exit_code)[0]

    def measure_interleaved(
        self, *commands: Sequence[object], before: Callable[[], None] = lambda: None, exit_code: int = 0
    ) -> list[Cost]:
        """Return the median cost of each of `commands`, interleaved so that machine load affects them
        equally.
        """
        rounds = [
            [self._run(item, before, self._measures_memory and not number, exit_code) for item in commands]
            for number in range(self.run_count)
        ]
        return [
            Cost(median(item.seconds for item in costs[self._measures_memory :] or costs), costs[0].megabytes)
            for costs in zip(*rounds, strict=True)
        ]

    def _run(
        self, command: Sequence[object], before: Callable[[], None], measures_memory: bool, exit_code: int
    ) -> Cost:
        """Run `command` once. Memory is sampled in a separate run, because sampling costs time."""
        before()
        shutil.rmtree(self.out, ignore_errors=True)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=self.work, **quiet)
        peak = _measure_peak_megabytes(process) if measures_memory else 0.0
        if process.wait() != exit_code:
            sys.exit(f"{command} exited with {process.returncode}")
        return Cost(time.perf_counter() - started, peak)


def _measure_peak_megabytes(process: subprocess.Popen) -> float:
    """Resident memory of the process and its descendants, with shared pages counted once (PSS)."""
    parent, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(map(_read_proportional_bytes, [parent, *parent.children(True)])))
        time.sleep(0.02)
    return peak / 1e6


def _read_proportional_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0
