"""The model of `results.json`, from which the gate and the reports can run without an agent or a model."""

from datetime import datetime
from typing import Any, Literal

from mast_ci.format_version import FORMAT_VERSION
from mast_ci.parsing.field_types import Version
from mast_ci.results.blame import BlameResult, PromptDiff
from mast_ci.results.comparison import ControlInfo
from mast_ci.results.costs import CostUnit
from mast_ci.results.coverage import ToolCoverage
from mast_ci.results.decision import Decision, Verdict, Violation
from mast_ci.results.findings import JudgeUsage
from mast_ci.results.forecast import Forecast
from mast_ci.results.record import Record
from mast_ci.results.runs import Run, ScenarioInfo, VariantInfo
from mast_ci.results.spec import SpecResults
from mast_ci.taxonomy import MODES, Mode


class JudgeInfo(Record):
    fingerprint: str | None = None
    """A digest of the rules, the model and its prompt. None is comparable with any value."""
    model: str | None = None
    auto: bool = False
    """Whether `judge.model` is `auto`. `model` is then the agent's, or absent if the rules judged alone."""
    scope: Literal["failures", "all"] = "failures"
    custom_modes: list[Mode] = []
    usage: JudgeUsage = JudgeUsage()


class Shard(Record):
    index: int
    """The 1-based shard index."""
    count: int
    suite: str
    """A fingerprint of the whole selection, which the shards of one suite share."""


class Results(Record):
    version: Version
    verdict: Verdict | None = None
    violations: list[Violation] = []
    decision: Decision | None = None
    """Absent until the gate has seen the runs."""
    name: str | None = None
    """The gate's name, which separates the comments and baselines of several gates."""
    system: str | None = None
    """The framework and model that made all the runs, where their labels name one."""
    created: datetime | None = None
    commit: str | None = None
    policy: dict[str, Any] | None = None
    """The applied policy, with `extends` resolved."""
    settings: dict[str, Any] | None = None
    """The mast.yml keys that a change can relax, such as `max_extra_runs`."""
    judge: JudgeInfo = JudgeInfo()
    incomplete: list[str] = []
    """The reasons why runs are missing, such as an interruption. Any entry prevents a pass."""
    incomplete_hints: dict[str, str] = {}
    """For each entry of `incomplete` that ends in a hint, that hint."""
    exhausted_budget: CostUnit | None = None
    """The limit of `job_budget` that ended the extra trials, if any."""
    notes: list[str] = []
    warnings: list[str] | None = None
    """The entries of `notes` that reports show as warnings, such as runs that the judge left to the rules."""
    partial: bool = False
    """Whether only some scenarios were selected, in which case the others do not count as removed."""
    unselected: list[str] = []
    """The ids of the scenarios that were not selected, if known."""
    unloaded_scenarios: dict[str, str] = {}
    """The file that still defines each of the base's scenarios that mast.yml no longer loads."""
    shard: Shard | None = None
    scenarios: list[ScenarioInfo] = []
    variants: list[VariantInfo] = []
    runs: list[Run]
    control: ControlInfo | None = None
    control_runs: list[Run] = []
    """The runs of the target branch's agent, which count in no rate or limit. Each is paired with the extra
    run that has the same scenario, variant and trial.
    """
    baseline_runs: list[Run] = []
    """One passing baseline run for each regressed scenario. Only the reports use them."""
    blame: list[BlameResult] = []
    prompt_diffs: list[PromptDiff] = []
    changed_tools: list[ToolCoverage] | None = None
    """The tools that are new or changed since the baseline, and that no assertion names."""
    forecast: Forecast | None = None
    """The predicted power and cost for later pull requests. Present after a full live run with no baseline.
    """
    spec: SpecResults | None = None
    """The review of the agent definitions that mast.yml names. Its checks are included in `decision`."""

    @classmethod
    def from_runs(cls, runs: list[Run], **fields: Any) -> Results:
        return cls(version=FORMAT_VERSION, runs=runs, **fields)

    @property
    def modes(self) -> dict[str, Mode]:
        """The 14 MAST modes and the custom modes, by id."""
        return MODES | {mode.id: mode for mode in self.judge.custom_modes}

    def add_incomplete(self, cause: str, hint: str = "") -> None:
        """Record that runs are missing because of `cause`, a sentence. `hint` is the next action."""
        entry = f"{cause} {hint}".strip()
        self.incomplete.append(entry)
        if hint:
            self.incomplete_hints[entry] = hint

    def with_decision(self, decision: Decision) -> Results:
        violations = [
            Violation(rule=check.rule, message=check.message)
            for check in decision.checks
            if check.status == "violated"
        ]
        return self.model_copy(
            update={"verdict": decision.verdict, "violations": violations, "decision": decision}
        )
