"""Rules for duplicate agent names, overlapping roles and ownership of the stop signal."""

from collections.abc import Iterator

from mast_ci.spec.rules.base import RuleTopic, SpecRule, SpecViolation, format_agent_name, split_words
from mast_ci.spec.system import AgentDefinition, AgentSystem


def _check_duplicate_names(system: AgentSystem) -> Iterator[SpecViolation]:
    agents_by_name: dict[str, AgentDefinition] = {}
    for agent in system.agents:
        if agent.name and agents_by_name.setdefault(agent.name, agent) is not agent:
            message = f"Two agents are named {format_agent_name(agent.name)}, so handoffs are ambiguous."
            rewrite = "Rename one of them after its job."
            yield SpecViolation(
                agent.location, message, rewrite, agent.name, is_certain=system.duplicate_names == "refused"
            )


def _check_overlapping_roles(system: AgentSystem) -> Iterator[SpecViolation]:
    agents_by_role: dict[object, AgentDefinition] = {}
    for agent in system.llm_agents:
        role_words = split_words(" ".join([agent.role, *(text.value for text in agent.instructions)]))
        if role_words and not agent.has_unknown_instructions:
            original = agents_by_role.setdefault((tuple(role_words), frozenset(agent.tools)), agent)
            if original.name != agent.name:
                yield SpecViolation(
                    agent.location,
                    f"{format_agent_name(agent.name)} has the same role, instructions and tools "
                    f"as {format_agent_name(original.name)}.",
                    "Say what each does that the other must not, or remove one.",
                    agent.name,
                )


def _check_stop_owner(system: AgentSystem) -> Iterator[SpecViolation]:
    if system.has_human or any(agent.has_unknown_instructions for agent in system.agents):
        return
    instructions = "\n".join(text.value for _, text in system.iter_instructions())
    if not any(word.value in instructions for word in system.stop_words):
        word = system.stop_words[0]
        yield SpecViolation(
            word.location,
            f"The team stops at the text `{word.value}`, and no agent's instructions contain that text.",
            f'Tell the agent that judges the result: "When every requirement is met, reply {word.value}".',
        )


RULES = (
    SpecRule(
        "duplicate-name",
        "FM-1.2",
        "error",
        RuleTopic.ROLES,
        "Two agents of one system have the same name",
        _check_duplicate_names,
        lambda system: len(system.agents) > 1 and system.duplicate_names != "harmless",
    ),
    SpecRule(
        "overlapping-roles",
        "FM-1.2",
        "warning",
        RuleTopic.ROLES,
        "Two agents have the same job",
        _check_overlapping_roles,
        lambda system: system.is_team,
        "Two agents are given the same job or the same decision, and nothing says whose word counts.",
    ),
    SpecRule(
        "no-stop-owner",
        "FM-1.5",
        "warning",
        RuleTopic.ROLES,
        "No agent is told to give the signal that ends the run",
        _check_stop_owner,
        lambda system: system.stop_words,
        "The agents go round until one of them ends the run, and no single one is told to decide that.",
    ),
)
