"""Estimates, from a job without a baseline, for the pull requests that will be compared with it."""

from typing import Literal

from mast_ci.results.comparison import IsolationIssue
from mast_ci.results.record import Record


class CostEstimate(Record):
    """An extrapolation from this job's runs. A quantity that was not measured is None, not zero."""

    runs: int
    seconds: float | None = None
    """Wall-clock time with `agent.jobs` concurrent runs, excluding installation, `before` and `check`."""
    tokens: int | None = None
    usd: float | None = None


class ControlPreflight(Record):
    status: Literal["sound", "needs_setup", "doubtful", "off"]
    """`needs_setup` means isolated, provided that `control.setup` installs the agent's dependencies."""
    flaw: IsolationIssue | None = None
    """The first isolation issue, if the status is `doubtful`."""


class SensitivityEstimate(Record):
    """The smallest regressions that are detected with about 80% power, with these results as the baseline."""

    steady: int
    """The number of scenarios that passed every trial."""
    falls_to: float | None = None
    """The highest pass rate at which a drop in one such scenario is detected. None if not even 0% is."""
    broad_drop: float | None = None
    """The smallest detectable drop in the suite's pass rate. Computed only without a usable control."""


class Forecast(Record):
    usual: CostEstimate
    """The cost of the first pass."""
    most: CostEstimate
    """The cost if all of `max_extra_runs` is used."""
    judge_tokens: int = 0
    """The tokens that the LLM judge used in this job, in addition to the agent's."""
    sensitivity: SensitivityEstimate | None = None
    """None if the policy has no `regression` section."""
    control: ControlPreflight
