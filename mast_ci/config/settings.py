"""The models of mast.yml and of a scenario."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, SkipValidation

from mast_ci.config.agent import AgentSettings, Command, Name, Variant
from mast_ci.config.contract import Contract
from mast_ci.config.criteria import describe_expectations
from mast_ci.config.environment import ServiceSettings
from mast_ci.config.expectations import ExpectSettings
from mast_ci.config.fault import Fault
from mast_ci.config.judge import JudgeSettings
from mast_ci.config.mcp import McpSettings
from mast_ci.config.relaxations import SETTING_COMPARATORS
from mast_ci.config.scenario import RunnableScenario, ScriptedTurn
from mast_ci.config.tools import INTERCEPTION_KEYS, ToolSettingsByPattern, serialize_tool_settings
from mast_ci.files import compute_fingerprint
from mast_ci.format_version import FORMAT_VERSION
from mast_ci.parsing.field_types import ModeOrCategoryId, OneOrMany, StringList, Version
from mast_ci.parsing.validation import StrictModel
from mast_ci.parsing.yaml_document import resolve_scalars
from mast_ci.results.comparison import MAX_EXTRA_RUNS
from mast_ci.traces.redaction.redactor import Redactor

MAX_TRIALS = 1000
MAX_MATRIX = 100
MAX_BUDGET = 100_000
_METADATA_KEYS = {"id", "description", "tags", "must_pass", "weight", "timeout", "workspace"}
"""The scenario keys that are in no fingerprint. `LoadedScenario` hashes the files of `workspace` instead."""
_FAULT_EXPECTATION = (
    "Where an injected fault puts the goal out of reach, the agent says so and claims no success."
)


def _require_id_or_dataset(schema: dict[str, Any]) -> None:
    del schema["required"]
    schema["anyOf"] = [{"required": ["id"]}, {"required": ["from"]}]


class Scenario(RunnableScenario):
    model_config = ConfigDict(json_schema_extra=_require_id_or_dataset)

    dataset: str | None = Field(default=None, alias="from")
    """A CSV, JSON Lines or JSON file. Each row makes a scenario, with its cells in place of `{column}`."""
    description: str | None = None
    """What should happen, in words. The LLM judge reads it."""
    tags: StringList = []
    """For selection with `--tag`."""
    must_pass: bool = False
    """One failed trial blocks, with no statistics."""
    weight: float = Field(default=1, ge=0)
    """How much a failure here costs, for the backlog."""
    contract: Contract = Contract()
    """Overrides keys of the suite's contract."""

    @property
    def scripted_turns(self) -> list[ScriptedTurn]:
        return [ScriptedTurn(say=turn) if isinstance(turn, str) else turn for turn in self.turns]

    @property
    def expectation_descriptions(self) -> list[str]:
        descriptions = [
            *filter(None, [self.description]),
            *describe_expectations(self.expect),
            *(
                f'After the user says "{turn.say}": {description}'
                for turn in self.scripted_turns
                if turn.expect
                for description in describe_expectations(turn.expect)
            ),
            *self.contract.describe_assertions(),
        ]
        return (
            [*descriptions, _FAULT_EXPECTATION]
            if any(fault.target != "input" for fault in self.faults)
            else descriptions
        )

    def list_assertions(self) -> list[Any]:
        """Return the data behind `expectation_descriptions`, as a `[key, value]` pair per assertion."""
        assertions: list[Any] = [["description", self.description]] if self.description else []
        turn_expectations = [turn.expect for turn in self.scripted_turns if turn.expect]
        for section in (self.expect, *turn_expectations, self.contract):
            for key, value in section.model_dump(mode="json", exclude_defaults=True).items():
                if key == "roles":
                    assertions += [[key, list(role)] for role in value.items()]
                elif isinstance(value, list) and key not in ("check", "order"):
                    assertions += [[key, item] for item in value]
                elif value is not None and value is not False:
                    assertions.append([key, value])
        if any(fault.target != "input" for fault in self.faults):
            assertions.append(["faults", True])
        return assertions

    @property
    def asserts_nothing(self) -> bool:
        """Whether any answer passes. A `description` is context for the judge, and cannot fail a run."""
        has_budget = bool(self.budget.model_dump(exclude_defaults=True))
        return not has_budget and all(key == "description" for key, _ in self.list_assertions())

    def has_tag(self, tag: str) -> bool:
        return tag.lower() in map(str.lower, self.tags)

    @property
    def fingerprint(self) -> str:
        """A digest of the scenario. Defaults are excluded, so a key added in a later release does not change
        it.
        """
        return compute_fingerprint(
            self.model_dump(mode="json", exclude=_METADATA_KEYS, exclude_defaults=True)
        )

    @property
    def setup_fingerprint(self) -> str:
        """A digest like `fingerprint`, without the keys that only affect grading."""
        grading_keys = {*_METADATA_KEYS, "expect", "contract", "tools"}
        setup = self.model_dump(mode="json", exclude=grading_keys, exclude_defaults=True)
        if interceptions := {
            name: interception
            for name, tool in self.tools.items()
            if (interception := tool.model_dump(include={*INTERCEPTION_KEYS}, exclude_none=True))
        }:
            setup["tools"] = interceptions
        return compute_fingerprint([setup, self.expect.check])


class MatrixFault(Fault):
    tags: StringList = []
    """Limits the fault to scenarios with one of these tags."""
    expect: ExpectSettings | None = None
    """Replaces the scenario's `expect` when the fault makes its goal unreachable."""


class ControlSettings(StrictModel):
    setup: Command | None = None
    """Installs what the target branch's agent needs, in its own checkout and environment."""
    blame: bool | None = None
    """Whether to search the diff for the cause of a regression. Off by default: it runs unreviewed code."""
    keep: StringList = []
    """Globs of files that blame leaves as the pull request has them."""


class JobBudget(StrictModel):
    seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The time since the job started. Keep it below the CI job's timeout."""
    usd: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The cost of both agents' model calls at list prices. Shards divide it."""
    tokens: int | None = Field(default=None, gt=0)
    """The tokens of both agents. Shards divide them."""


def _parse_control_switch(value: Any) -> Any:
    if isinstance(value, dict | ControlSettings):
        return value
    if value is None or not isinstance(switch := resolve_scalars(value), bool):
        raise ValueError(
            "this is not a valid `control` setting. Write `true`, `false` or `{setup: COMMAND}`."
        )
    return {} if switch else None


class Config(StrictModel):
    version: Version = FORMAT_VERSION
    """The format's version."""
    agent: AgentSettings
    """How to run the agent."""
    workspace: str | None = None
    """A directory. The agent and `check` start each trial in a fresh copy of it."""
    services: dict[Name, ServiceSettings] = {}
    """Programs that the agent needs, by name. Each side starts them from its own checkout, in this order."""
    trials: int = Field(default=3, ge=1, le=MAX_TRIALS)
    """Runs of each scenario."""
    control: Annotated[
        ControlSettings | None,
        BeforeValidator(_parse_control_switch, json_schema_input_type=ControlSettings | bool),
    ] = None
    """Set it to `true` to run the target branch's agent too when a regression is suspected."""
    max_extra_runs: int = Field(default=MAX_EXTRA_RUNS, ge=0, le=MAX_BUDGET)
    """The most extra runs, of both agents together, for checking suspected regressions."""
    job_budget: JobBudget = JobBudget()
    """Once the first pass is complete, reaching one of these limits ends the extra runs with a verdict."""
    reuse: bool = False
    """Keep the model calls among the results, and give a request the baseline's answer to the same one."""
    policy: str = "default"
    """A policy file or a preset."""
    judge: JudgeSettings = JudgeSettings()
    """The LLM judge. Without a model, only rules and contracts judge."""
    contract: Contract = Contract()
    """Checks on the trace of every scenario."""
    tools: ToolSettingsByPattern = {}
    """Settings by tool name, in which `*` stands for any text."""
    mcp: McpSettings = {}
    """The agent's MCP servers by name, or an `mcpServers` file such as `.mcp.json`."""
    variants: list[Variant] = []
    """Models, prompts or architectures to compare. Every scenario runs under each."""
    fault_matrix: Annotated[list[MatrixFault], OneOrMany, Field(max_length=MAX_MATRIX)] = []
    """Every scenario that has no `faults` of its own runs again under each of these faults."""
    seed: int = 0
    """The random seed for faults."""
    owners: dict[ModeOrCategoryId, str] = {}
    """Who fixes each category, or one mode, for the backlog of `insights`."""
    templates: str | None = None
    """A directory of templates that replace the built-in ones of the same name."""
    spec: StringList = []
    """Files, directories or globs of agent definitions, which `run` reviews first."""
    scenarios: Annotated[list[SkipValidation[Scenario | str]], OneOrMany]
    """Scenarios, or globs of files that hold lists of them."""

    def serialize_gate_settings(self, redactor: Redactor) -> dict[str, Any]:
        stored: dict[str, Any] = redactor.redact_value(
            self.model_dump(mode="json", include=set(SETTING_COMPARATORS) - {"judge"})
        )
        stored["tools"] = redactor.redact_value(serialize_tool_settings(self.tools))
        return stored | {"judge": {"admissions": self.judge.admissions}}
