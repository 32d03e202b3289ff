"""Rules for the handling of ambiguous input and of tool or agent failures."""

import re
from collections.abc import Iterator

from mast_ci.spec.rules.base import (
    RuleTopic,
    SpecRule,
    SpecViolation,
    find_unnegated_matches,
    format_agent_name,
    has_instructions,
    split_words,
)
from mast_ci.spec.system import AgentSystem

_FORBIDS_ASKING = re.compile(
    r"(?im)(?:^|[.!]\s)[\W\d]{0,12}+(?:you\s)?(?P<order>(?:(?:must\s)?never|do not|don['’]t|must not)"
    r"\sask\s(?:the\s(?:user|customer)\s)?(?:for\s)?(?:any\s)?"
    r"(?:clarif\w+|follow-up\squestions|questions))(?=(?:\squestions)?\s?(?:[.,;!]|\n|$))"
)
_HIDES_FAILURE = re.compile(
    r"(?i)\b(?:ignore\s(?:any|all)\s(?:tool\s)?(?:errors|failures)(?=\s?[.,;]|\sand\b|\s?$)"
    r"|(?:fails|errors?),\s(?:just\s)?(?:ignore\sit|pretend|make\s(?:\w+\s)?up|invent))"
)
_ASKS = re.compile(r"(?i)\b(?:ask|clarif|unclear|ambiguous|escalat|human)")
_HANDLES_FAILURE = re.compile(r"(?i)\b(?:fails?\b|failure|errors?\b|retry|time[sd]? ?out|escalat)")


def _has_matching_instruction(system: AgentSystem, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(text.value) for _, text in system.iter_instructions())


def _check_clarification_path(system: AgentSystem) -> Iterator[SpecViolation]:
    for agent, text in system.iter_instructions():
        if match := _FORBIDS_ASKING.search(text.value):
            yield SpecViolation(
                text.location.locate_text(match["order"]),
                f"{format_agent_name(agent)} is forbidden to ask, so it must guess if input is ambiguous.",
                'Write: "If a required detail is missing, ask one question, or stop and name it".',
                agent,
            )
    tools = {word for agent in system.agents for tool in agent.tools for word in split_words(tool)}
    can_ask = system.has_human or "ask" in tools or any(link.target == "user" for link in system.links)
    if system.run_settings and not (
        system.run_settings.on_unclear or can_ask or _has_matching_instruction(system, _ASKS)
    ):
        message = "`on_unclear` is not set, and no instruction covers ambiguous input."
        rewrite = "Add `on_unclear: Ask the requester one question, and wait`."
        yield SpecViolation(system.run_settings.location, message, rewrite, is_certain=False)


def _check_failure_path(system: AgentSystem) -> Iterator[SpecViolation]:
    for agent, text in system.iter_instructions():
        if match := next(find_unnegated_matches(_HIDES_FAILURE, text), None):
            yield SpecViolation(
                text.location.locate_text(match[0]),
                f"{format_agent_name(agent)} is instructed to ignore failures, "
                "so a failed run appears successful.",
                'Write: "If a tool fails, try once more; then stop and report the error".',
                agent,
            )
    if system.run_settings and not (
        system.run_settings.on_failure or _has_matching_instruction(system, _HANDLES_FAILURE)
    ):
        message = "`on_failure` is not set, and no instruction covers a tool or agent failure."
        rewrite = "Add `on_failure: Retry once, then stop and report the error`."
        yield SpecViolation(system.run_settings.location, message, rewrite, is_certain=False)


RULES = (
    SpecRule(
        "no-way-to-ask",
        "FM-2.2",
        "warning",
        RuleTopic.RECOVERY,
        "An agent must guess when its input is unclear",
        _check_clarification_path,
        lambda system: system.run_settings or has_instructions(system),
        "An agent acts on details that its input may lack, and has no way to ask and no safe default.",
    ),
    SpecRule(
        "no-failure-path",
        "FM-3.1",
        "warning",
        RuleTopic.RECOVERY,
        "A failure is hidden, or leads nowhere",
        _check_failure_path,
        lambda system: system.run_settings or has_instructions(system),
        "A step that others depend on can fail, stall or derail, and nothing says what happens then.",
    ),
)
