"""Rules for unresolved agent, tool and context references, and for unreachable agents."""

import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from itertools import islice

from mast_ci.spec.rules.base import (
    RuleTopic,
    SpecRule,
    SpecViolation,
    find_unnegated_matches,
    format_agent_name,
    split_words,
)
from mast_ci.spec.system import AgentLink, AgentSystem, ReferenceKind, build_adjacency_list, find_reachable
from mast_ci.wording import format_names

_MAX_CANDIDATES = 200
_IDENTIFIER = r"(?-i:[A-Za-z][a-z0-9]{0,40}+(?:[_A-Z][A-Za-z0-9]{1,40}+){1,8}+)"
_HYPHENATED = r"[a-z][a-z0-9]{0,40}+(?:-[a-z0-9]{1,40}+){1,8}+"
_HANDOFF = re.compile(
    rf"(?i)\b(?:delegate|transfer|hand(?:off)?|route)\b[^.\n]{{0,60}}?\bto\s(?:the\s)?"
    rf"[`'\"*]{{0,2}}({_HYPHENATED}|{_IDENTIFIER})"
)
_TOOL_CALL = re.compile(
    rf"(?i)\b(?:call|use|invoke|run)\s(?:the\s)?[`'\"*]{{0,2}}({_IDENTIFIER})"
    rf"(?:\(\))?[`'\"*]{{0,2}}\s(?:tool|function)\b"
)
_HINTS: dict[ReferenceKind, str] = {
    "agent": "Define it, or remove this reference.",
    "tool": "Define the tool, or remove it here.",
    "context": "Define what supplies it, or remove it here.",
}


def _find_closest_name(name: str, known_names: Collection[str], cutoff: float = 0.6) -> str | None:
    candidates = {
        candidate.lower(): candidate
        for candidate in islice(known_names, _MAX_CANDIDATES)
        if len(candidate) < 200
    }
    matches = get_close_matches(name[:200].lower(), candidates, 1, cutoff)
    return candidates[matches[0]] if matches else None


def _check_references(system: AgentSystem, kind: ReferenceKind) -> Iterator[SpecViolation]:
    for reference in system.references:
        name = reference.name
        if reference.kind == kind and name.value not in reference.known_names:
            closest_name = _find_closest_name(name.value, reference.known_names)
            suggestion = (
                f"Write `{closest_name}`, if that is what is meant." if closest_name else _HINTS[kind]
            )
            yield SpecViolation(
                name.location.locate_text(name.value),
                f"`{name.value}` is not {reference.expected_description}.",
                reference.hint or suggestion,
                reference.owner,
                reference.is_certain,
            )


def _check_agent_references(system: AgentSystem) -> Iterator[SpecViolation]:
    yield from _check_references(system, "agent")
    if len(system.agents) < 2 or system.has_dynamic_links:
        return
    names = [*(agent.name for agent in system.agents), *system.external_agents]
    known_names = {"".join(split_words(name)): name for name in names}
    for agent, text in system.iter_instructions():
        for match in find_unnegated_matches(_HANDOFF, text):
            name = "".join(split_words(match[1]))
            if (
                name not in known_names
                and name.removesuffix("agent") not in known_names
                and (closest_name := _find_closest_name(name, known_names, 0.85))
            ):
                message = (
                    f"{format_agent_name(agent)} is instructed to hand off to `{match[1]}`, "
                    "and no agent has that name."
                )
                rewrite = f"Write `{known_names[closest_name]}`, if that is what is meant."
                yield SpecViolation(
                    text.location.locate_text(match[1]), message, rewrite, agent, is_certain=False
                )


def _check_tool_references(system: AgentSystem) -> Iterator[SpecViolation]:
    yield from _check_references(system, "tool")
    agent_names = {"".join(split_words(agent.name)) for agent in system.agents}
    for agent in (agent for agent in system.llm_agents if not agent.has_unknown_tools):
        known_names = agent_names | {"".join(split_words(tool)) for tool in agent.tools}
        for text in agent.instructions:
            for match in find_unnegated_matches(_TOOL_CALL, text):
                if "".join(split_words(match[1])) not in known_names and not match[1].startswith(
                    "transfer_to"
                ):
                    message = (
                        f"{format_agent_name(agent.name)} is instructed to call `{match[1]}`, "
                        "which is not one of its tools."
                    )
                    rewrite = f"Add `{match[1]}` to its tools, or remove the instruction."
                    yield SpecViolation(
                        text.location.locate_text(match[1]), message, rewrite, agent.name, is_certain=False
                    )


def _check_reachability(system: AgentSystem) -> Iterator[SpecViolation]:
    if any(
        reference.kind == "agent" and reference.name.value not in reference.known_names
        for reference in system.references
    ):
        # An unresolved agent reference is the root cause, and is reported separately.
        return
    verification_links = [
        AgentLink(author.value, agent.name) for agent in system.agents for author in agent.verifies
    ]
    reachable = set(
        find_reachable(system.entry_points or (), build_adjacency_list(system.links + verification_links))
    )
    for agent in system.llm_agents:
        if agent.name not in reachable:
            if system.tasks and not system.run_settings:
                reason, rewrite = (
                    "no task names it",
                    f"Give a task `agent: {agent.name}`, or remove the agent.",
                )
            else:
                reason = f"no path leads to it from {format_names(dict.fromkeys(system.entry_points or ()))}"
                rewrite = "Hand off to it from the agent whose work comes before its own, or remove it."
            message = f"{format_agent_name(agent.name)} is unreachable: {reason}."
            yield SpecViolation(
                agent.location, message, rewrite, agent.name, is_certain=not system.has_dynamic_links
            )


def _has_references(system: AgentSystem, kind: ReferenceKind) -> bool:
    return any(reference.kind == kind for reference in system.references)


def _has_handoff_instruction(system: AgentSystem) -> bool:
    return len(system.agents) > 1 and any(
        _HANDOFF.search(text.value) for _, text in system.iter_instructions()
    )


RULES = (
    SpecRule(
        "unknown-agent",
        "FM-1.2",
        "error",
        RuleTopic.REFERENCES,
        "Work is handed to an agent that does not exist",
        _check_agent_references,
        lambda system: system.links or _has_references(system, "agent") or _has_handoff_instruction(system),
    ),
    SpecRule(
        "unknown-tool",
        "FM-2.6",
        "error",
        RuleTopic.REFERENCES,
        "A tool is named that the agent does not have",
        _check_tool_references,
        lambda system: (
            _has_references(system, "tool") or not all(agent.has_unknown_tools for agent in system.llm_agents)
        ),
    ),
    SpecRule(
        "unknown-context",
        "FM-2.4",
        "error",
        RuleTopic.REFERENCES,
        "Context is taken from a task or a key that does not exist",
        lambda system: _check_references(system, "context"),
        lambda system: _has_references(system, "context"),
    ),
    SpecRule(
        "unreachable-agent",
        "FM-1.2",
        "warning",
        RuleTopic.REFERENCES,
        "An agent never gets any work",
        _check_reachability,
        lambda system: system.entry_points,
    ),
)
