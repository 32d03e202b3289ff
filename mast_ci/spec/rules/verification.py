"""Rules for the presence, independence and tools of verifier agents."""

import re
from collections.abc import Iterator

from mast_ci.spec.rules.base import RuleTopic, SpecRule, SpecViolation, format_agent_name, split_words
from mast_ci.spec.rules.termination import is_concrete_condition
from mast_ci.spec.system import AgentDefinition, AgentSystem, TaskDefinition
from mast_ci.wording import format_names

_VERIFICATION_WORD = re.compile(
    r"review(?:er|s)?|critic|critique|verif\w+|validat\w+|check(?:er|s)?|test(?:er|s|ing)?|qa|audit(?:or|s)?"
    r"|evaluat\w+|judge|editor|approv\w+|proofread\w*|grader|scorer|inspector"
)
_AUTHOR_WORDS = {"programmer", "coder", "developer", "writer", "author", "fixer", "generator"}
_MAX_TITLE_WORDS = 8
_RUNNABLE = re.compile(r"(?i)\b(?:code|tests?|builds?|sql|scripts?)\b")
_MUTATING_WORDS = {"edit", "edits", "write", "save", "patch", "delete"}
_AUXILIARY_OUTPUT_WORDS = {"todo", "report", "review", "comment", "note", "notes", "log", "memory"}


def _is_verification_title(title: str) -> bool:
    words = split_words(title)
    return len(words) <= _MAX_TITLE_WORDS and any(map(_VERIFICATION_WORD.fullmatch, words))


def _is_verifier_title(title: str) -> bool:
    """Return whether `title` names a verifier. An author's title, like `Programmer Code Review`, does not."""
    return _is_verification_title(title) and _AUTHOR_WORDS.isdisjoint(split_words(title))


def _find_verifiers(system: AgentSystem) -> list[AgentDefinition]:
    """Return the agents that declare `verifies`, or else those whose name or role indicates a verifier."""
    declared = [agent for agent in system.agents if agent.verifies]
    return declared or [
        candidate
        for candidate in system.llm_agents
        if _is_verifier_title(candidate.name) or _is_verifier_title(candidate.role)
    ]


def _find_verification_tasks(system: AgentSystem) -> list[TaskDefinition]:
    return [task for task in system.tasks[1:] if _is_verification_title(task.name)]


def _check_verifier_exists(system: AgentSystem) -> Iterator[SpecViolation]:
    if not (
        system.has_output_check
        or system.has_human
        or _find_verifiers(system)
        or _find_verification_tasks(system)
    ):
        last_agent = system.llm_agents[-1]
        rewrites = {
            "mast-ci": f"Add an agent with `verifies: [{last_agent.name}]` and a tool that gives evidence.",
            "crewai": "Give the last task a `guardrail`, or add a review task for another agent.",
        }
        yield SpecViolation(
            system.tasks[-1].location if system.format == "crewai" else system.location,
            "No agent, guardrail or person is given the job of checking the result.",
            rewrites.get(system.format, "Add a last agent that checks the result against the task."),
            is_certain=system.run_settings is not None,
        )


def _check_self_verification(system: AgentSystem) -> Iterator[SpecViolation]:
    verified_by_others = {
        name.value for agent in system.agents for name in agent.verifies if name.value != agent.name
    }
    for agent in system.agents:
        for name in agent.verifies:
            if name.value == agent.name and agent.name not in verified_by_others:
                message = f"{format_agent_name(agent.name)} is the only one to verify its own work."
                yield SpecViolation(
                    name.location, message, f"Move `verifies: [{agent.name}]` to another agent.", agent.name
                )
    verification_tasks = _find_verification_tasks(system)
    if (
        verification_tasks
        and verification_tasks[-1].agent
        and len({task.agent for task in system.tasks}) == 1
        and not system.has_output_check
    ):
        task = verification_tasks[-1]
        message = (
            f"In the task `{task.name}`, {format_agent_name(task.agent)} checks work that it did itself."
        )
        yield SpecViolation(task.location, message, "Give this task to another agent.", task.agent)


def _check_verifier_tools(system: AgentSystem) -> Iterator[SpecViolation]:
    for agent in _find_verifiers(system):
        tools = [tool for tool in agent.tools if not tool.startswith("transfer_to")]
        description = " ".join(
            [*split_words(agent.name), agent.role, *(text.value for text in agent.instructions)]
        )
        if (
            agent.is_llm
            and not (tools or agent.has_unknown_tools)
            and (agent.verifies or _RUNNABLE.search(description))
        ):
            yield SpecViolation(
                agent.location,
                f"{format_agent_name(agent.name)} verifies with no tool, so its approval is only an opinion.",
                "Give it a tool that yields evidence, such as one that runs the tests or finds the source.",
                agent.name,
                is_certain=bool(agent.verifies),
            )


def _is_mutating_tool(tool: str) -> bool:
    return not _MUTATING_WORDS.isdisjoint(split_words(tool)) and _AUXILIARY_OUTPUT_WORDS.isdisjoint(
        split_words(tool)
    )


def _check_mutating_verifiers(system: AgentSystem) -> Iterator[SpecViolation]:
    done_when = system.run_settings and system.run_settings.done_when
    if system.has_output_check or system.has_human or (done_when and is_concrete_condition(done_when.value)):
        return
    verified_by_others = {
        name.value for agent in system.agents for name in agent.verifies if name.value != agent.name
    }
    for agent in _find_verifiers(system):
        tools = list(filter(_is_mutating_tool, agent.tools))
        if tools and agent.name not in verified_by_others:
            yield SpecViolation(
                agent.location,
                f"{format_agent_name(agent.name)} can change the work that it checks, "
                f"with {format_names(tools)}.",
                "Leave it only tools that read and run, or have a check outside the agents follow it.",
                agent.name,
            )


RULES = (
    SpecRule(
        "no-verifier",
        "FM-3.2",
        "warning",
        RuleTopic.VERIFICATION,
        "Nothing checks the result",
        _check_verifier_exists,
        lambda system: system.is_pipeline and len(system.llm_agents) > 1,
        "A result that matters is checked by no one, or the check leaves out a stated requirement.",
    ),
    SpecRule(
        "self-verification",
        "FM-3.3",
        "warning",
        RuleTopic.VERIFICATION,
        "An agent is the only one to check its own work",
        _check_self_verification,
        lambda system: _find_verification_tasks(system) or any(agent.verifies for agent in system.agents),
        "The author of a result is the only one to approve it.",
    ),
    SpecRule(
        "verifier-without-evidence",
        "FM-3.3",
        "warning",
        RuleTopic.VERIFICATION,
        "A verifier has no tool that gives evidence",
        _check_verifier_tools,
        lambda system: (
            system.is_team and any(not agent.has_unknown_tools for agent in _find_verifiers(system))
        ),
        "A verifier must confirm something that only a tool could show, and is known to have no such tool.",
    ),
    SpecRule(
        "unchecked-verifier",
        "FM-3.3",
        "note",
        RuleTopic.VERIFICATION,
        "A verifier can change the work, and nothing checks it",
        _check_mutating_verifiers,
        lambda system: system.is_pipeline and _find_verifiers(system),
        "A verifier rewrites the work or is pushed to approve it, and nothing checks the verifier.",
    ),
)
