"""The gate's decision. Reports render these records and decide nothing themselves."""

import re
from functools import cache
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from mast_ci.results.comparison import BaselineComparison, ExperimentResult
from mast_ci.results.costs import CostSummary, CostUnit
from mast_ci.results.record import Record
from mast_ci.results.trials import ScheduleState, TrialRequest

Verdict = Literal["pass", "fail", "undecided"]
CheckStatus = Literal["holds", "violated", "undecided", "skipped"]
CheckKind = Literal[
    "completeness",
    "run_errors",
    "no_passing_run",
    "judge_errors",
    "unproven_quotes",
    "baseline",
    "must_pass",
    "mode_limit",
    "pass_rate_limit",
    "failure_limit",
    "cost_limit",
    "control",
    "target_branch",
    "replay",
    "scenario_regression",
    "fatal_mode_regression",
    "pass_rate_regression",
    "new_scenarios",
    "cost_regression",
    "lost_evidence",
    "spec",
    "other",
]

FALLBACK_PREFIX = "without_baseline."
"""The prefix of the check ids that apply only without a baseline."""

ERROR_EXIT_CODE = 2
"""The exit code for invalid usage or configuration, and for a bug in mast-ci."""
_EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "undecided": 3}
_CHECK_ID_PATTERNS: dict[CheckKind, str] = {
    "completeness": r"runs\.complete",
    "run_errors": r"runs\.tried",
    "no_passing_run": r"runs\.passed",
    "judge_errors": r"runs\.judged",
    "unproven_quotes": r"runs\.quoted",
    "baseline": r"baseline",
    "must_pass": r"must_pass",
    "mode_limit": r"limits\.(?P<mode>.+)",
    "pass_rate_limit": r"min_pass_rate",
    "failure_limit": r"max_failed",
    "cost_limit": r"max_(?P<unit>tokens|seconds)_per_run",
    "control": r"regression\.control",
    "target_branch": r"regression\.target_branch",
    "replay": r"regression\.replay",
    "scenario_regression": r"regression\.scenarios",
    "fatal_mode_regression": r"regression\.fatal\.(?P<mode>.+)",
    "pass_rate_regression": r"regression\.pass_rate",
    "new_scenarios": r"regression\.new_scenarios",
    "cost_regression": r"regression\.(?P<unit>tokens|usd|seconds)",
    "lost_evidence": r"evidence\.(?:possible\.(?P<mode>.+)|.+)",
    "spec": r"spec\..+",
}
"""The grammar of check ids. Each named group is a field of `CheckResult`."""


def get_exit_code(verdict: Verdict, blocks: bool = True) -> int:
    """Return the process exit code for `verdict`, or 0 if the policy does not block on it."""
    return _EXIT_CODES[verdict] if blocks else 0


@cache
def _parse_check_id(check_id: str) -> tuple[CheckKind, dict[str, Any]]:
    for kind, pattern in _CHECK_ID_PATTERNS.items():
        if match := re.fullmatch(pattern, check_id.removeprefix(FALLBACK_PREFIX)):
            return kind, match.groupdict()
    return "other", {}


class Violation(Record):
    rule: str
    message: str


class CheckResult(Record):
    """The result of one check."""

    rule: str
    """The check id: its key path in the policy, such as `limits.FM-3.3`. Unique within a decision."""
    kind: CheckKind = "other"
    """Derived from `rule` if absent, together with `mode` and `unit`."""
    status: CheckStatus
    blocks: bool = False
    """Whether the check blocks the merge, after `advisory` and `on_undecided` are applied."""
    message: str
    summary: str | None = None
    """The first cause as one sentence, if `message` contains more than that."""
    hint: str | None = None
    """The most specific next action."""
    remedy: str | None = None
    """`hint`, followed by any alternatives."""
    scenarios: list[str] = []
    """The ids of the scenarios that caused the status."""
    mode: str | None = None
    """The mode or category that the check counts."""
    unit: CostUnit | None = None
    """The unit that a cost check measures."""
    location: str | None = None
    """The `file:line` of a spec check's first finding."""
    causes: list[str] = []
    """The run problems, judge problems or `incomplete` entries that the check reports."""
    statistics: dict[str, float] = {}
    """The numbers behind the status, such as `p_value`, `alpha` and `run_count`."""
    pending_trials: SkipJsonSchema[list[TrialRequest]] = Field(default=[], exclude=True)
    """The trials that could change the status."""

    @model_validator(mode="after")
    def _fill_derived_fields(self) -> Self:
        if self.kind == "other":
            self.kind, fields = _parse_check_id(self.rule)
            self.mode, self.unit = fields.get("mode"), fields.get("unit")
        self.remedy = self.remedy or self.hint
        return self

    @property
    def is_regression(self) -> bool:
        return self.rule.startswith("regression.")

    @property
    def is_cost(self) -> bool:
        return self.kind in ("cost_limit", "cost_regression")

    @property
    def is_fallback(self) -> bool:
        """Whether the check belongs to the policy's `without_baseline` section."""
        return self.rule.startswith(FALLBACK_PREFIX)

    @property
    def is_unchecked(self) -> bool:
        """Whether the check is about runs that are missing, ended in an error or were not judged."""
        return self.kind in ("completeness", "run_errors", "judge_errors", "unproven_quotes")


class ModeTally(Record):
    """Counts of the first-pass runs that show a mode, or any mode of a category."""

    id: str
    runs: int
    """Runs with a proven finding, excluding waived ones."""
    waived: int = 0
    possible: int = 0
    """Additional runs in which the mode is neither proven nor ruled out."""
    assessed: int
    """Runs that a judge assessed for the mode."""
    fatal: bool = False
    limit: str | None = None
    """The limit as text, such as `at most 20%`."""
    status: CheckStatus | None = None
    """The status of the limit's check."""


class RunTotals(Record):
    """Counts of first-pass runs. Only `extra` counts extra trials."""

    runs: int
    passed: int
    failed: int
    errors: int
    unknown: int
    unjudged: int
    extra: int = 0
    pass_rate: float | None = None
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `pass_rate`."""
    pass_k: dict[int, float] = {}
    """For each k, the probability that k trials of a scenario all pass, averaged over the scenarios."""
    flaky: list[str] = []


class Notice(Record):
    level: Literal["warning", "note"]
    """Reports show a warning next to the verdict, and may collapse a note."""
    message: str


class AppliedWaiver(Record):
    """A waiver that matched at least one run."""

    scenarios: list[str]
    mode: str | None = None
    """If `mode` and `quote` are both absent, the waiver also covers the scenarios' failed outcomes."""
    quote: str | None = None
    reason: str
    expires: str | None = None


class Decision(Record):
    verdict: Verdict
    blocks: bool
    """False for a pass, under an advisory policy, and for undecided under `on_undecided: warn`."""
    reason: str
    """One sentence that explains the verdict."""
    primary_check: int | None = None
    """The index in `checks` of the check that `reason` quotes."""
    totals: RunTotals
    checks: list[CheckResult] = []
    tallies: list[ModeTally] = []
    """Every mode, then every category."""
    not_assessed: list[str] = []
    """Modes for which no run was assessed."""
    waived: list[AppliedWaiver] = []
    notices: list[Notice] = []
    comparison: BaselineComparison | None = None
    experiment: ExperimentResult | None = None
    """Present if the job had a control."""
    cost: CostSummary | None = None
    pending_trials: SkipJsonSchema[list[TrialRequest]] = Field(default=[], exclude=True)
    """The trials to execute before the next evaluation, in order."""
    next_schedule: SkipJsonSchema[ScheduleState | None] = Field(default=None, exclude=True)
    """The `schedule` for the next evaluation, or None if this decision is final."""

    @property
    def exit_code(self) -> int:
        return get_exit_code(self.verdict, self.blocks)
