"""The records of one trial: `Attempt` (what happened) and `Run` (the attempt with its grade)."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, FiniteFloat, JsonValue

from mast_ci.parsing.field_types import AnyCase, Date, ModeId, check_magnitude
from mast_ci.results.findings import Assessment, FailedTurn, Finding, JudgeReview, RootCause, RubricResult
from mast_ci.results.record import Record

Outcome = Annotated[Literal["passed", "failed", "error", "unknown"], AnyCase]
AttemptEnding = Literal["finished", "crashed", "untried", "unseen"]
Divergence = Literal["model_response", "request", "tool_result", "crash"]
BoundedCount = Annotated[int, AfterValidator(check_magnitude)]


class InjectedFault(Record):
    label: str
    fired: bool


class RecordedGrade(Record):
    """The grade that a run had when its model responses were recorded."""

    outcome: Outcome
    modes: list[ModeId] = []
    changed: list[Literal["scenario", "rules", "model"]] = []
    """The grading inputs that changed since the recording. A resulting difference is not a regression."""


class ExternalCheckResult(Record):
    """The result of a check outside the grader: a `check` command, a test's assertions or a label."""

    status: Literal["accepted", "rejected", "broken"]
    message: str = ""


class ModelUsage(Record):
    """The tokens that one run used on one model."""

    model: str
    input: BoundedCount = 0
    """Input tokens, excluding `cached`."""
    cached: BoundedCount = 0
    """Input tokens that the provider read from its prompt cache."""
    output: BoundedCount = 0
    """Output tokens, including reasoning tokens."""


class Attempt(Record):
    """The immutable observations of one trial. It contains no grade, so it can be regraded."""

    model_config = ConfigDict(frozen=True)

    scenario: str
    trial: int
    variant: str | None = None
    """The model, prompt or architecture under comparison."""
    ending: AttemptEnding | None = None
    """`crashed` includes a timeout. `untried` is an infrastructure error. `unseen` is a trace file with no
    known ending. Absent in results without attempts, such as those of another harness.
    """
    ending_cause: str | None = None
    """The error message if `ending` is `crashed` or `untried`."""
    check: ExternalCheckResult | None = None
    hint: str | None = None
    """The hint at the end of `ending_cause`, `outage` or a run's `problem`."""
    outage: str | None = None
    """The provider outage that occurred during the run. A failure of the run is attributed to it."""
    retries: list[str] = []
    """The error message of each discarded earlier start of this trial."""
    trace: str | None = None
    """The path of the trace file, relative to `results.json`."""
    briefing: str | None = None
    """The path of the prompt snapshot (system prompts, tools, models, settings), relative to `results.json`.
    """
    workspace_diff: str | None = None
    """The path of the redacted diff of the agent's changes to its workspace, relative to `results.json`."""
    source: str | None = None
    """The trace file that `mast-ci judge` read."""
    notes: list[str] = []
    """Limitations of the run's evidence. Identical for runs with the same limitation."""
    warnings: list[str] = []
    """Notes that the pull request comment must display uncollapsed."""
    called: list[str] = []
    """The names of the tools in the trace. The HTML report searches them if the trace is not embedded."""
    seconds: FiniteFloat | None = None
    tokens: BoundedCount | None = None
    """The total tokens that the agent used."""
    usage: list[ModelUsage] = []
    """The token usage for each model, as captured by the proxy."""
    usd: FiniteFloat | None = None
    """The cost of `usage` at list prices. Absent if a price or the usage of a call is unknown."""
    budget: ExternalCheckResult | None = None
    """The result of the scenario's `budget` check, which is `broken` if usage could not be measured."""
    model_calls: int | None = None
    """The number of model calls through the proxy, including retries."""
    failed_model_calls: int | None = None
    """The calls that the provider refused or the agent abandoned, except retried calls and faults."""
    model_seconds: float | None = None
    """The total provider latency of `model_calls`."""
    reused_calls: int = 0
    """The number of calls served from the baseline's recording. `tokens`, `usage` and `usd` include them."""
    reused_tokens: BoundedCount | None = None
    """The tokens of `reused_calls`, which were not billed."""
    reused_seconds: FiniteFloat | None = None
    """The latency of `reused_calls` in the baseline. `seconds` excludes it."""
    reused_from: RecordedGrade | None = None
    """The grade of the baseline run that this run is paired with."""
    recording: str | None = None
    """The path of the recorded calls for `reuse`, relative to `results.json`."""
    extra: bool = False
    """True for an additional trial of a suspected regression. It is excluded from rates and limits."""
    date: Date | None = None
    faults: list[InjectedFault] = []
    denied: list[str] = []
    """The denied tools that the model called."""
    derailed: bool | None = None
    """True if an injected fault made the scenario's goal unreachable."""
    recorded: RecordedGrade | None = None
    """Present on a replayed run, which is not an independent trial."""
    divergence: Divergence | None = None
    """Where a failed control run first differs from a passing baseline run. Absent if that is unknown."""


class Run(Attempt):
    """An attempt with its grade."""

    outcome: Outcome
    problem: str | None = None
    """The failure or error message. It is also sent to the LLM judge."""
    failed_turn: FailedTurn | None = None
    """The turn that `problem` refers to, in a conversation of several turns."""
    assessed: list[ModeId] = []
    contracted: list[ModeId] = []
    """The modes that a contract checked."""
    offered: dict[str, bool] | None = None
    """Whether each tool named in the contract was offered to the agent. Absent if the trace lists no tools.
    """
    findings: list[Finding] = []
    possible: list[Finding] = []
    """Unconfirmed findings. A mode with only unconfirmed findings is not in `assessed`."""
    cause: RootCause | None = None
    model: JudgeReview | None = None
    """Absent if no judge model is configured or the run is outside its scope."""
    rubric: RubricResult | None = None

    @property
    def modes(self) -> set[str]:
        return {finding.mode for finding in self.findings}

    @property
    def possible_modes(self) -> set[str]:
        return {finding.mode for finding in self.possible}

    def to_attempt(self, **changes: object) -> Attempt:
        """Return the attempt without its grade, with the fields in `changes` replaced."""
        return Attempt.model_validate({name: getattr(self, name) for name in Attempt.model_fields} | changes)

    def merge_assessment(self, assessment: Assessment) -> Self:
        """Return a copy of the run that includes `assessment`.

        Assessing a mode resolves its earlier unconfirmed findings. The merge order is contract, rules, LLM
        judge, so the judge can clear a rule's unconfirmed finding and a contract cannot. A confirmed finding
        is never removed, and a second one with the same mode and step is dropped.
        """
        known_keys = {(finding.mode, finding.step) for finding in self.findings}
        findings = self.findings + [
            finding for finding in assessment.findings if (finding.mode, finding.step) not in known_keys
        ]
        confirmed_modes = {finding.mode for finding in findings}
        unresolved = [finding for finding in self.possible if finding.mode not in assessment.assessed]
        possible = {
            (finding.mode, finding.step): finding
            for finding in [*assessment.possible, *unresolved]
            if finding.mode not in confirmed_modes
        }
        return self.model_copy(
            update={
                "findings": sorted(findings, key=lambda finding: finding.step or 0),
                "possible": sorted(possible.values(), key=lambda finding: finding.step or 0),
                "assessed": sorted({*self.assessed, *assessment.assessed} - {mode for mode, _ in possible}),
            }
        )


class ScenarioInfo(Record):
    """The stored metadata of a scenario."""

    id: str
    fingerprint: str | None = None
    """A fingerprint of the input, expectations and faults. A missing fingerprint matches any other."""
    setup: str | None = None
    """A fingerprint of the settings that affect an attempt: input, turns, variables, faults and `check`."""
    graded_as: str | None = None
    """In a regraded baseline, the fingerprint of the scenario version that regraded the attempts."""
    must_pass: bool = False
    weight: float = 1
    tags: list[str] = []
    expected: list[str] = []
    """The descriptions of the expectations, as sent to the LLM judge."""
    assertions: list[str] | None = None
    """A fingerprint of each assertion, by which the gate detects one that was removed."""
    asserts_nothing: bool = False
    """Whether it has no expectation, contract, budget or fault, so that any answer passes."""
    tools: dict[str, JsonValue] | None = None
    """The scenario's `tools` merged with the suite's, excluding the stubs' return values."""
    file: str | None = None
    line: int | None = None
    reproduce: str | None = None
    """A shell command that runs or judges only this scenario."""


class VariantInfo(Record):
    name: str
    fingerprint: str
    """A fingerprint of the command and variables, used to match a renamed variant."""
