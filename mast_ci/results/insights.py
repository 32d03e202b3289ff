"""The records of `insights.json`: failure-mode statistics, trends and the backlog."""

from datetime import date
from typing import Literal

from mast_ci.parsing.field_types import Version
from mast_ci.results.record import Record

JudgeKind = Literal["rules", "model", "labels"]


class MetricEstimate(Record):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class RateEstimate(MetricEstimate):
    hits: int
    runs: int


class LiftEstimate(Record):
    """The ratio of a mode's rate in failed runs to its rate in passed runs, with a 95% interval."""

    value: float | None
    """None, like `high`, if no passed run has the mode."""
    low: float
    high: float | None


class ModeFatality(Record):
    mode: str
    verdict: Literal["fatal", "benign", "too little data"]
    reason: str
    in_failed: RateEstimate | None = None
    in_passed: RateEstimate | None = None
    lift: LiftEstimate | None = None
    p_value: float | None = None
    """Holm-adjusted for the number of modes tested."""


class ModePair(Record):
    """Two modes that co-occur in failures. `first` more often has the earlier step."""

    first: str
    second: str
    together: int
    expected: float
    """The expected number of failures with both modes if they were independent."""
    related: bool
    """Whether the co-occurrence is statistically significant."""
    in_order: int
    out_of_order: int
    ordered: bool
    """Whether the order is statistically significant."""


class FailureSignature(Record):
    system: str | None
    """None for the aggregate of all systems."""
    failures: int
    unexplained: int
    density: float
    """The mean number of modes per failure."""
    categories: dict[str, float]
    """Each category's proportion of the modes found in failures."""
    modes: dict[str, int]
    """The number of failures with each mode."""
    pairs: list[ModePair]


class SystemMetrics(Record):
    system: str
    pass_rate: RateEstimate
    """The mean of the per-scenario pass rates."""
    difference: MetricEstimate | None
    """The pass rate minus that of the first system."""
    differs: bool
    """Whether `difference` is statistically significant."""
    pass_k: dict[int, float]
    tokens: MetricEstimate | None
    """The mean per run."""
    seconds: MetricEstimate | None
    modes: dict[str, RateEstimate]


class SystemComparison(Record):
    scenarios: int
    """The number of scenarios that all compared systems ran."""
    notes: list[str]
    systems: list[SystemMetrics]


class TrendPoint(Record):
    label: str
    commit: str | None = None
    day: date | None = None


class ChangePoint(Record):
    at: int
    """The index in `SystemTrend.points` of the first point at the new rate."""
    earliest: int
    latest: int
    """`earliest` and `latest` bound the confidence set of `at`."""
    before: float
    after: float
    """`before` and `after` include only scenarios that ran on both sides of the change point."""
    p_value: float
    """Adjusted for all candidate splits in all series."""


class TrendSeries(Record):
    mode: str | None
    """None for the pass-rate series."""
    counts: list[tuple[int, int]]
    """The `(hits, runs)` at each point."""
    steps: list[ChangePoint] = []


class SystemTrend(Record):
    system: str
    points: list[TrendPoint]
    series: list[TrendSeries]


class ExampleRun(Record):
    system: str
    scenario: str
    trial: int | None
    outcome: str
    file: str
    """The path of the results file or label file."""
    line: int | None = None
    """The line number, if `file` is a label file."""
    commit: str | None = None
    day: date | None = None
    step: int | None = None
    quote: str = ""
    reason: str = ""
    trace: str | None = None
    """The trace path to pass to `mast-ci show`."""
    report_run: int | None = None
    """The run's number in the `report.html` in the same directory as `file`."""


class BacklogItem(Record):
    mode: str
    category: str | None
    score: float
    prevalence: RateEstimate
    in_failed: RateEstimate | None = None
    """The mode's unweighted rate in all failed runs, of every system and file."""
    in_passed: RateEstimate | None = None
    """The same in the passed runs that were assessed for the mode."""
    contract_failures: int = 0
    """The number of runs that failed because a contract found the mode."""
    blast_radius: float
    scenarios: int
    owner: str | None
    when_to_fix: str | None
    cure: str
    examples: list[ExampleRun]


class InsightResults(Record):
    version: Version
    sources: int
    runs: int
    outcomes: dict[str, int]
    failed_unassessed: int = 0
    """The number of failed runs that were not assessed for any mode."""
    failed_unexplained: int = 0
    """The number of failed runs that were assessed and have no finding."""
    scenarios: int
    systems: list[str]
    first_day: date | None
    last_day: date | None
    notes: list[str]
    mode_names: dict[str, str]
    """The name of each observed mode, keyed by id."""
    not_assessed: list[str]
    judge_commands: list[str] = []
    """For each system whose runs a model has not all judged, the command that does so."""
    fatality: list[ModeFatality]
    policy_line: str | None
    """The suggested `fatal:` line. It includes the policy's current modes, because it replaces them."""
    newly_fatal: list[str] = []
    """The modes that `policy_line` adds to the policy."""
    signatures: list[FailureSignature]
    """The aggregate of all systems, followed by each system if there are several."""
    comparison: SystemComparison | None
    trends: list[SystemTrend]
    backlog: list[BacklogItem]
