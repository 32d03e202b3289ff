"""The keys of a scenario that determine how it runs: input, turns, user, faults, expectations and budget."""

import json
import re
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PositiveInt,
    SerializeAsAny,
    WithJsonSchema,
)

from mast_ci.config.agent import EnvironmentVariables, Name
from mast_ci.config.expectations import ExpectSettings, OutputExpectations
from mast_ci.config.fault import Fault
from mast_ci.config.tool_policy import ToolPolicy
from mast_ci.config.tools import ToolSettingsByPattern
from mast_ci.parsing.field_types import (
    Dollars,
    FreeForm,
    OneOrMany,
    Pattern,
    Seconds,
    check_magnitude,
)
from mast_ci.parsing.validation import StrictModel
from mast_ci.parsing.yaml_document import resolve_scalars
from mast_ci.wording import format_amount

MAX_TURNS = 100
_SAY_SYNONYMS = ("say", "answer", "reply", "respond", "send", "text", "then")


def _strip_thousands_separators(value: Any) -> Any:
    is_grouped = isinstance(value, str) and re.fullmatch(r"\d{1,3}(?:,\d{3})+", value.strip())
    return value.replace(",", "") if is_grouped else value


class RunBudget(StrictModel):
    tokens: (
        Annotated[PositiveInt, BeforeValidator(_strip_thousands_separators), AfterValidator(check_magnitude)]
        | None
    ) = None
    """The limit on input and output tokens, summed over all the agent's model calls."""
    usd: Dollars | None = None
    """The limit on their cost at list prices."""
    seconds: Seconds | None = None
    """The limit on the agent's duration, summed over all turns."""

    def describe_overrun(
        self, tokens: int | None, usd: float | None, seconds: float | None = None
    ) -> str | None:
        """Return a message if `tokens`, `usd` or `seconds` is known and exceeds its limit."""
        if self.tokens and tokens and tokens > self.tokens:
            return f"The agent exceeded its budget of {self.tokens:,} tokens: it used {tokens:,}"
        if self.usd and usd and usd > self.usd:
            limit, spent = format_amount(self.usd, "usd"), format_amount(usd, "usd")
            return f"The agent exceeded its budget of {limit}: it spent {spent}"
        if self.seconds and seconds and seconds >= self.seconds:
            return f"The agent exceeded its budget of {self.seconds:g} s"
        return None


def _serialize_input(value: Any) -> Any:
    return json.dumps(resolve_scalars(value), ensure_ascii=False) if isinstance(value, dict | list) else value


UserInput = Annotated[str, BeforeValidator(_serialize_input), WithJsonSchema({})]


class ScriptedTurn(StrictModel):
    when: Pattern | None = None
    """A regular expression. The turn waits for an answer in which it matches."""
    say: UserInput
    """What the user then says."""
    expect: OutputExpectations | None = None
    """Checks on the answer to this turn. They fail if the turn is never sent."""


def _is_scripted_turn(keys: set[str]) -> bool:
    """Return whether a mapping with `keys` is a `ScriptedTurn` rather than a JSON message.

    A mapping with a misspelled `when` or `say` counts as one, so that it is rejected instead of sent.
    """
    if "expect" in keys and len(keys) > 1 and _is_scripted_turn(keys - {"expect"}):
        return True
    other_keys = keys - {"when", "say"}
    if len(other_keys) == 1 and len(keys) == 2:
        return "say" in keys or bool(get_close_matches(other_keys.pop(), _SAY_SYNONYMS, cutoff=0.65))
    return bool(keys) and (not other_keys or {"when", "say"} <= keys)


def _parse_turn(value: Any) -> str | ScriptedTurn:
    if isinstance(value, dict) and _is_scripted_turn({key.lower() for key in value}):
        return ScriptedTurn.model_validate(value)
    if not isinstance(text := _serialize_input(value), str):
        raise ValueError("the turn is empty. Write what the user says, in quotes if it starts with '#'.")
    return str(text)


TurnSetting = Annotated[
    SerializeAsAny[str | ScriptedTurn],
    PlainValidator(_parse_turn, json_schema_input_type=ScriptedTurn | UserInput),
]


def _validate_goal(text: str) -> str:
    if not text.strip():
        raise ValueError("the goal is empty. Write what the user wants.")
    return text


class UserSettings(StrictModel):
    goal: Annotated[str, AfterValidator(_validate_goal)]
    """What the user wants from the agent."""
    knows: FreeForm = None
    """Facts that the user gives only when asked: a mapping, a list or a string."""
    persona: str = ""
    """How the user talks and behaves."""
    max_turns: int = Field(default=10, ge=1, le=MAX_TURNS)
    """The most messages that the user sends, `input` included."""
    model: str | None = None
    """Replaces the judge's model. Requests go to the judge's server."""


class RunnableScenario(StrictModel):
    """The part of a scenario that the runner needs."""

    id: Name
    """Unique in the suite."""
    input: UserInput = ""
    """The user's first message. Keys and values, or a list, are sent as JSON."""
    turns: Annotated[list[TurnSetting], OneOrMany] = []
    """What the user says next, one message after each answer: text, or `{when: PATTERN, say: TEXT}`."""
    user: UserSettings | None = None
    """A model plays the user, whenever none of `turns` applies."""
    faults: Annotated[list[Fault], OneOrMany] = []
    """Faults to inject in every trial."""
    tools: ToolSettingsByPattern = {}
    """Overrides the suite's tool settings."""
    expect: ExpectSettings = ExpectSettings()
    """Checks on the outcome."""
    budget: RunBudget = RunBudget()
    """Limits for one run. An agent that exceeds it is terminated, and the run fails."""
    timeout: Seconds | None = None
    """Replaces `agent.timeout`."""
    env: EnvironmentVariables = {}
    """Variables to set for this scenario."""
    _tool_policy: ToolPolicy | None = None

    @property
    def tool_policy(self) -> ToolPolicy:
        """The stubs and denials in force: `tools`, unless `with_tool_policy` added a job's context."""
        return self._tool_policy or ToolPolicy(self.tools)

    def with_tool_policy(self, policy: ToolPolicy) -> Self:
        scenario = self.model_copy()
        scenario._tool_policy = policy
        return scenario

    workspace: str | None = None
    """Replaces the suite's `workspace`. It is relative to mast.yml, also in a scenario file."""
