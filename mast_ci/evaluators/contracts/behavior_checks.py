"""Checks for the contract keys about roles, limits and communication: FM-1.2 to FM-2.4."""

import re
from collections.abc import Iterator

from mast_ci.config.contract import CallPattern, RequiredQuestion, SharedFact, describe_allowed_calls
from mast_ci.config.matchers import UncheckableError
from mast_ci.errors import suggest_name
from mast_ci.evaluators.contracts.call_matching import (
    find_matching_calls,
    matches_call,
    normalize_agent_name,
    require_known_names,
)
from mast_ci.evaluators.rules.analysis.sentences import find_questions
from mast_ci.evaluators.rules.analysis.tool_calls import build_call_key
from mast_ci.evaluators.rules.rule import RuleViolation
from mast_ci.traces.model import Step, Trace

_AGENT_NAMES_HINT = "Set `agent.names` with `capture: proxy`, or write `agent` on each step."
_QUESTION_TOOL_PATTERN = re.compile(r"(?i)(?:^|_)ask(?!ed)|clarif|(?:user|human)_?input")
_COURTESY_PATTERN = re.compile(r"(?i)anything else|further (?:help|assistance)|other questions")


def check_roles(roles: dict[str, list[CallPattern]], trace: Trace) -> Iterator[RuleViolation]:
    patterns_by_agent = {normalize_agent_name(agent): patterns for agent, patterns in roles.items()}
    tool_steps = [
        (step_number, step) for step_number, step in enumerate(trace.steps, 1) if step.kind == "tool"
    ]
    for step_number, step in tool_steps:
        patterns = patterns_by_agent.get(normalize_agent_name(step.agent))
        if patterns is not None and not any(matches_call(pattern, step, trace) for pattern in patterns):
            yield RuleViolation(
                step_number,
                f"{step.agent} may call {describe_allowed_calls(patterns)}, and called {step.name}.",
            )
    if any(not step.agent for _, step in tool_steps):
        raise UncheckableError("the trace does not say which agent made each call", _AGENT_NAMES_HINT)
    _require_identified_agents(trace, [step for _, step in tool_steps])
    # A listed agent may be inactive, but together with an active unlisted agent that suggests a typo.
    absent_agents = [
        agent for agent in roles if normalize_agent_name(agent) not in map(normalize_agent_name, trace.agents)
    ]
    unlisted_agents = [
        step.agent or ""
        for _, step in tool_steps
        if normalize_agent_name(step.agent) not in patterns_by_agent
    ]
    if absent_agents and unlisted_agents:
        cause = f"'{absent_agents[0]}' never acts, and '{unlisted_agents[0]}' calls tools with no role"
        hint = f"Correct the name, or list '{unlisted_agents[0]}' too; '*' allows any tool."
        raise UncheckableError(
            cause, f"{hint} `agent.names` renames an agent." if trace.agent_tools else hint
        )


def _require_identified_agents(trace: Trace, steps: list[Step]) -> None:
    """Raise UncheckableError if one of `steps` belongs to an agent in `trace.identity_gaps`."""
    for step in steps:
        if gap := (trace.identity_gaps or {}).get(step.agent or ""):
            raise UncheckableError(
                f"the trace has a gap. {gap.rstrip('.')}", "Name the agent in `agent.names`."
            )


def check_max_repeats(limit: int, trace: Trace) -> Iterator[RuleViolation]:
    steps_by_call: dict[object, list[int]] = {}
    for step_number, step in enumerate(trace.steps, 1):
        if step.kind == "tool":
            step_numbers = steps_by_call.setdefault(
                (step.agent if trace.agent_tools else None, build_call_key(step)), []
            )
            step_numbers.append(step_number)
            if len(step_numbers) == limit + 2:
                yield RuleViolation(
                    step_number,
                    f"This is repeat {limit + 1} of step {step_numbers[0]}, and the budget is {limit}.",
                    related_steps=step_numbers[:1],
                )


def check_max_steps(limit: int, trace: Trace) -> Iterator[RuleViolation]:
    agent_steps = [
        step_number
        for step_number, step in enumerate(trace.steps, 1)
        if step.kind != "message" or step.role == "assistant"
    ]
    if len(agent_steps) > limit:
        yield RuleViolation(
            agent_steps[limit], f"The agents take {len(agent_steps)} steps, and the budget is {limit}."
        )


def check_must_ask(question: RequiredQuestion, trace: Trace) -> Iterator[RuleViolation]:
    yield from _find_missing_question(question, trace)
    require_known_names(question.before, trace)


def _find_missing_question(question: RequiredQuestion, trace: Trace) -> Iterator[RuleViolation]:
    deadline = next((step_number for step_number, _ in find_matching_calls(trace, question.before)), None)
    if any(
        _is_matching_question(step, question) for step in trace.steps[: deadline - 1 if deadline else None]
    ):
        return
    if trace.crash and not deadline:
        raise UncheckableError("the run ended early (`crash` is set)", "Fix the crash or timeout first.")
    if deadline or not _is_matching_question(Step("message", trace.final or "", role="assistant"), question):
        yield RuleViolation(deadline or len(trace.steps), f"The agent must {question}, and does not.")


def _is_matching_question(step: Step, question: RequiredQuestion) -> bool:
    if step.kind == "tool":
        text = str(step.arguments) if _QUESTION_TOOL_PATTERN.search(step.name or "") else ""
    elif step.role == "assistant" and any(
        not _COURTESY_PATTERN.search(phrase) for phrase in find_questions(step.content)
    ):
        text = step.content
    else:
        return False
    return bool(text) and (
        not question.about or any(_contains_text(text, phrase) for phrase in question.about)
    )


def check_must_share(facts: list[SharedFact], trace: Trace) -> Iterator[RuleViolation]:
    if not any(step.agent or step.to for step in trace.steps):
        raise UncheckableError("the trace names no agents", _AGENT_NAMES_HINT)
    _require_identified_agents(trace, trace.steps)
    for shared_fact in facts:
        if violation := _find_unshared_fact(shared_fact, trace):
            yield violation


def _find_unshared_fact(shared_fact: SharedFact, trace: Trace) -> RuleViolation | None:
    """Return a violation unless `shared_fact` reaches its receiver.

    It does if another agent states it in the receiver's conversation before its last step,
    or if the receiver uses it.
    """
    receiver = normalize_agent_name(shared_fact.to)
    steps = list(enumerate(trace.steps, 1))
    receiver_steps = [
        step_number
        for step_number, step in steps
        if receiver in (normalize_agent_name(step.agent), normalize_agent_name(step.to))
        and not (step.conversation and step.role == "user")
    ]
    receiver_steps = receiver_steps or [
        step_number for step_number, step in steps if normalize_agent_name(step.name) == receiver
    ]
    if not receiver_steps:
        raise UncheckableError(
            f"'{shared_fact.to}' is not an agent in the trace", suggest_name(shared_fact.to, trace.agents)
        )
    mentions = [
        (step_number, step)
        for step_number, step in steps[: receiver_steps[-1]]
        if _contains_text(step.text, shared_fact.fact)
    ]
    # The call that starts the receiver is in the caller's conversation.
    conversations = {
        step.conversation
        for step in (trace.steps[step_number - 1] for step_number in receiver_steps)
        if not (step.kind == "tool" and step.to)
    }
    has_sub_agents = any(step.conversation for step in trace.steps)
    for _, step in mentions:
        is_agent_message = (
            step.role in ("assistant", "user")
            and (step.agent is not None or has_sub_agents)
            and step.conversation in conversations
        )
        if is_agent_message or receiver in map(normalize_agent_name, (step.agent, step.to, step.name)):
            return None
    if not mentions:
        return RuleViolation(
            receiver_steps[0],
            f"{shared_fact.fact!r} must reach {shared_fact.to}, and appears in no step up to its last.",
        )
    step_number, step = mentions[0]
    start = max(0, step.text.lower().find(shared_fact.fact.lower()) - 100)
    reason = (
        f"{shared_fact.fact!r} is known here, and is in no message or handoff that reaches {shared_fact.to}."
    )
    return RuleViolation(step_number, reason, step.text[start:])


def _contains_text(text: str, substring: str) -> bool:
    return " ".join(substring.lower().split()) in " ".join(text.lower().split())
