"""The records of the comparisons with the baseline and with the control."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from mast_ci.results.record import Record
from mast_ci.results.runs import ScenarioInfo

SuspicionStatus = Literal["confirmed", "cleared", "open"]


class RunCount(Record):
    hits: int
    runs: int


class ScenarioChange(Record):
    """One scenario's counts in the baseline and in this job. `hits` are passed runs."""

    scenario: str
    variant: str | None = None
    before: RunCount
    after: RunCount


class ModeChange(Record):
    """One mode's counts in the compared scenarios. `hits` are runs that show the mode."""

    mode: str
    before: RunCount
    after: RunCount


class SuspectedRegression(Record):
    """A scenario whose first-pass trials all failed, or all showed a fatal mode."""

    scenario: str
    variant: str | None = None
    mode: str | None = None
    status: SuspicionStatus
    trials_needed: int | None = None
    """The additional trials that would confirm an open suspicion. None if the baseline is too small for any
    number.
    """


class BaselineComparison(Record):
    baseline: str
    """A description of the results that were used."""
    source: Literal["baseline", "recordings"] | None = None
    """What the runs were compared with. Absent in older results."""
    compared: int
    """The number of scenarios present on both sides."""
    before: RunCount
    after: RunCount
    """Passed runs in the compared scenarios."""
    change_interval: tuple[float, float] | None = None
    """The 95% confidence interval of the change in pass rate."""
    p_value: float | None = None
    """The p-value of the drop in pass rate."""
    detectable_drop: float | None = None
    """The smallest suite-wide drop in pass rate that this suite usually detects, if any."""
    newly_failing: list[ScenarioChange] = []
    fixed: list[ScenarioChange] = []
    still_failing: list[ScenarioChange] = []
    added: list[str] = []
    changed: list[str] = []
    """Edited scenarios. Each is compared with the runs of the scenario that it replaces."""
    renamed: dict[str, str] = {}
    """The new name of each scenario or variant, by its old one."""
    removed: list[str] = []
    modes: list[ModeChange] = []
    """Empty when only outcomes could be compared."""
    suspects: list[SuspectedRegression] = []


MAX_EXTRA_RUNS = 400
MAX_CHANGED_FILES = 100
_MAX_ISOLATION_ISSUES = 10

ControlStatus = Literal["unused", "sound", "doubtful", "unavailable"]
PairedStatus = Literal["worse", "same", "open", "broken_on_base"]


class IsolationIssue(Record):
    """Why a control is not isolated, or could not run."""

    cause: str
    remedy: str


class ControlInfo(Record):
    name: str
    """The branch or ref, as shown in reports."""
    commit: str | None = None
    status: ControlStatus = "unused"
    """`unused` if no regression was suspected. Only a `sound` (isolated) control can rule one out."""
    flaws: list[IsolationIssue] = []
    settings: dict[str, Any] | None = None
    """The base commit's settings, in the format of the results' `settings`."""
    policy: dict[str, Any] | None = None
    """The base commit's policy."""
    altered_scenarios: list[ScenarioInfo] = []
    """The base commit's version of the scenarios that this change deletes or edits."""
    edited_checks: list[str] = []
    """The edited files that belong to a scenario through `before`, `check` or `workspace`."""
    changed_files: list[str] = []
    """The first 100 files that differ from the base commit, except those that belong to scenarios."""
    blame_command: str | None = None
    """The shell command that searches those files for a regression's cause, without its `--scenario`."""
    may_write_traces: bool = False
    """Whether the base's agent is configured to produce traces, and this change edits more than scenarios."""
    vacuous_checks: list[str] = []
    """The scenarios whose edited `check` accepts an agent that does nothing, which the base's rejects."""
    new_scenarios: list[str] = []
    """The scenarios that have no predecessor in the base commit."""
    only_scenarios_changed: bool = False
    """Whether the change touches nothing but scenario definitions and datasets."""
    new_variants: list[str] = []
    """The variants without a counterpart in the base commit."""
    shards: int = 1
    """The number of jobs that shared `max_extra_runs` and `false_alarm`."""

    def add_issues(self, issues: Sequence[IsolationIssue], redact: Callable[[str], str]) -> None:
        """Store `issues`, passed through `redact`. Any issue makes the status `doubtful`."""
        by_cause = {
            issue.cause: IsolationIssue(cause=redact(issue.cause), remedy=redact(issue.remedy))
            for issue in issues
        }
        self.flaws = [*self.flaws, *by_cause.values()][:_MAX_ISOLATION_ISSUES]
        if issues:
            self.status = "doubtful"


class PairedComparison(Record):
    """The fresh pairs of one scenario. `hits` are passed runs or, with a `mode`, runs that show it."""

    scenario: str
    variant: str | None = None
    mode: str | None = None
    base: RunCount
    here: RunCount
    voided: int = 0
    """Additional pairs in which one run ended in an error or was not judged."""
    status: PairedStatus


class ExperimentResult(Record):
    base: str
    """The control's name."""
    control: ControlStatus
    flaw: IsolationIssue | None = None
    """The first issue of a control that is not isolated or is unavailable."""
    runs: int
    """The number of candidate and control runs after the first pass."""
    control_runs: int
    max_runs: int
    scenarios: list[PairedComparison] = []
    """Sorted with the largest regression first."""
    known_failures: list[str] = []
    """The scenarios that neither side passes, and that do not block because they failed before."""
