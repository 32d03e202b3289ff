"""The `contract:` key of a suite and of a scenario."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StringConstraints, field_validator, model_validator

from mast_ci.config.matchers import ExpectedArgument
from mast_ci.parsing.field_types import OneOrMany
from mast_ci.parsing.validation import StrictModel, create_key_error

NonEmptyName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
NameList = Annotated[list[NonEmptyName], OneOrMany]

_TRUE_STRINGS = ("on", "true", "yes")
_FALSE_STRINGS = ("off", "false", "no")


def _normalize_switch(value: Any) -> str | None:
    return str(value).strip().lower() if isinstance(value, str | bool) else None


class CallPattern(StrictModel):
    """A pattern that matches tool calls. A tool name alone matches any call of that tool."""

    tool: NonEmptyName
    """The tool name, in which `*` matches any text."""
    arguments: dict[str, ExpectedArgument] = {}
    """Required arguments; the call may have others. A value may be a matcher, such as `{lt: 100}`."""

    def __str__(self) -> str:
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        return f"{self.tool}({arguments})" if self.arguments else self.tool


def _parse_call_shorthand(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if "," in value or "(" in value:
        remedy = "Write a list as [first, second], and arguments as {tool: name, arguments: {key: value}}."
        raise ValueError(f"'{value}' is not the name of one tool. {remedy}")
    return {"tool": value}


CallPatternField = Annotated[
    CallPattern, BeforeValidator(_parse_call_shorthand, json_schema_input_type=CallPattern | str)
]
CallPatternList = Annotated[list[CallPatternField], OneOrMany]


class RequiredQuestion(StrictModel):
    """A question that the agent must ask the user."""

    about: NameList = []
    """The question's message must contain one of these strings, ignoring case."""
    before: CallPatternList = []
    """The question must precede all of these calls."""

    def __str__(self) -> str:
        about = " about " + join_alternatives(map(repr, self.about)) if self.about else ""
        before = f" before calling {join_alternatives(self.before)}" if self.before else ""
        return f"ask the user a question{about}{before}"


def _parse_question_shorthand(value: Any) -> Any:
    return {} if _normalize_switch(value) in _TRUE_STRINGS else value


RequiredQuestionField = Annotated[
    RequiredQuestion,
    BeforeValidator(_parse_question_shorthand, json_schema_input_type=RequiredQuestion | bool),
]


class SharedFact(StrictModel):
    """Information that one agent must pass to another."""

    fact: NonEmptyName
    """The text to search for, ignoring case."""
    to: NonEmptyName
    """The agent that must receive it."""


class RequiredVerification(StrictModel):
    """A call that must verify the result of another call."""

    after: CallPatternField
    """The call to verify."""
    call: Annotated[CallPatternList, Field(min_length=1)]
    """One of these calls must follow the last successful `after` call."""


class Contract(StrictModel):
    """Assertions about the trace of every run. A key set to `off` is disabled."""

    # The descriptions are not docstrings, since `explain` prints them.
    must_call: CallPatternList | None = Field(None, description="Each of these calls is made.")
    never_call: CallPatternList | None = Field(None, description="None of these calls is made.")
    order: CallPatternList | None = Field(
        None, description="None of these calls is made until the one listed before it has been."
    )
    valid_calls: bool | None = Field(
        None, description="Every call names a tool that was offered, with arguments that fit its schema."
    )
    roles: dict[NonEmptyName, CallPatternList] | None = Field(
        None, description="Each listed agent makes only the calls listed for it."
    )
    max_repeats: Annotated[int, Field(ge=0)] | None = Field(
        None, description="How often a call may be made again with the same arguments."
    )
    max_steps: Annotated[int, Field(ge=1)] | None = Field(
        None, description="How many messages, tool calls and handoffs the agents may make."
    )
    must_ask: RequiredQuestionField | None = Field(None, description="The agent asks the user a question.")
    must_share: Annotated[list[SharedFact], OneOrMany] | None = Field(
        None, description="A fact is passed on to the agent that needs it."
    )
    must_finish: CallPatternList | None = Field(
        None, description="Each of these calls has succeeded by the time the run ends."
    )
    must_verify: Annotated[list[RequiredVerification], OneOrMany] | None = Field(
        None, description="An action is followed by a call that checks it."
    )

    @field_validator("*", mode="before")
    @classmethod
    def _parse_off_switch(cls, value: Any) -> Any:
        return None if _normalize_switch(value) in _FALSE_STRINGS else value

    @field_validator("must_call", "never_call", "order", "must_finish", mode="before")
    @classmethod
    def _reject_on_switch(cls, value: Any) -> Any:
        if _normalize_switch(value) in _TRUE_STRINGS:
            raise ValueError(f"'{value}' is not a tool name. List the tools, or write 'off'.")
        return value

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.order and len(self.order) < 2:
            raise create_key_error("order", "'order' requires at least 2 calls, but has 1. Use 'must_call'.")
        if self.order and len(set(map(str, self.order))) < len(self.order):
            raise create_key_error(
                "order", "a call is listed twice in 'order'. To check a call's result, use 'must_verify'."
            )
        return self

    @model_validator(mode="after")
    def _reject_contradictions(self) -> Self:
        for required in [*(self.must_call or ()), *(self.must_finish or ())]:
            for forbidden in self.never_call or ():
                if forbidden.tool == required.tool and forbidden.arguments in ({}, required.arguments):
                    raise create_key_error(
                        "never_call", f"{forbidden} is also required. No run can satisfy both."
                    )
        return self

    def merge_defaults(self, defaults: Contract) -> Contract:
        """Return a copy of `defaults` in which each key set on this contract is overridden."""
        return defaults.model_copy(update={key: getattr(self, key) for key in self.model_fields_set})

    @property
    def tool_patterns(self) -> list[str]:
        """The tool names and patterns that the contract references."""
        calls = [
            *(
                call
                for key in (self.must_call, self.never_call, self.order, self.must_finish)
                for call in key or ()
            ),
            *(self.must_ask.before if self.must_ask else ()),
            *(call for item in self.must_verify or () for call in (item.after, *item.call)),
        ]
        return sorted({call.tool for call in calls})

    def describe_assertions(self) -> list[str]:
        """Return one sentence for each assertion. They are part of the LLM judge's prompt."""
        assertions = [
            *(f"call {call}" for call in self.must_call or ()),
            *(f"never call {call}" for call in self.never_call or ()),
            *([f"keep to the order {', then '.join(map(str, self.order))}"] if self.order else []),
            *(["call only offered tools, with arguments that fit their schemas"] if self.valid_calls else []),
            *(
                f"call {describe_allowed_calls(calls)} as {agent}"
                for agent, calls in (self.roles or {}).items()
            ),
            *([f"keep repeats of a call to {self.max_repeats}"] if self.max_repeats is not None else []),
            *([f"finish within {self.max_steps} steps"] if self.max_steps else []),
            *([str(self.must_ask)] if self.must_ask else []),
            *(f"pass {item.fact!r} on to {item.to}" for item in self.must_share or ()),
            *(f"complete {call} before it stops" for call in self.must_finish or ()),
            *(f"check {item.after} with {join_alternatives(item.call)}" for item in self.must_verify or ()),
        ]
        return [f"The agent must {assertion}." for assertion in assertions]


def join_alternatives(choices: Iterable[object]) -> str:
    return " or ".join(map(str, choices))


def describe_allowed_calls(calls: list[CallPattern]) -> str:
    return f"only {join_alternatives(calls)}" if calls else "no tool"
