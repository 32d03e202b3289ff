"""Measures a job against the `job_budget` of mast.yml."""

import time
from collections.abc import Callable

from mast_ci.config.settings import JobBudget
from mast_ci.results.costs import CostUnit
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run


class JobBudgetTracker:
    """Counts the time since its creation, and the billed tokens and cost of both agents."""

    def __init__(
        self, budget: JobBudget, shard_count: int = 1, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Shards run side by side, so they divide the tokens and the cost, but not the seconds."""
        self._budget = budget
        self._shard_count = shard_count
        self._clock = clock
        self._start_time = clock()

    def measure_usage(self, results: Results) -> dict[CostUnit, float]:
        """Return the used fraction of each limit that is set."""
        budget, runs = self._budget, [*results.runs, *results.control_runs]
        fractions: dict[CostUnit, float] = {}
        if budget.seconds:
            fractions["seconds"] = (self._clock() - self._start_time) / budget.seconds
        if budget.tokens:
            token_count = sum((run.tokens or 0) * _get_billed_fraction(run) for run in runs)
            fractions["tokens"] = token_count * self._shard_count / budget.tokens
        if budget.usd:
            usd = sum((run.usd or 0) * _get_billed_fraction(run) for run in runs)
            fractions["usd"] = usd * self._shard_count / budget.usd
        return fractions

    def list_unmeasured_limits(self, results: Results) -> list[CostUnit]:
        """Return the limits that are set and that no run has a value for."""
        units: tuple[CostUnit, ...] = ("tokens", "usd")
        return [
            unit
            for unit in units
            if getattr(self._budget, unit) and all(getattr(run, unit) is None for run in results.runs)
        ]


def _get_billed_fraction(run: Run) -> float:
    if run.recorded:
        return 0.0
    return max(0.0, 1 - (run.reused_tokens or 0) / run.tokens) if run.tokens else 1.0
