"""Rules for progress tracking and for the context that each agent receives."""

import re
from collections.abc import Iterator

from mast_ci.spec.rules.base import RuleTopic, SpecRule, SpecViolation, format_agent_name
from mast_ci.spec.system import AgentSystem
from mast_ci.wording import format_names

_PRIOR_OUTPUT_REFERENCE = re.compile(
    r"(?i)\b(?:previous|earlier|above|prior|preceding|the (?:context|draft|findings))\b"
)


def _check_progress_record(system: AgentSystem) -> Iterator[SpecViolation]:
    if system.run_settings and system.run_settings.progress:
        return
    agents = {agent.name: agent for agent in system.llm_agents}
    for loop in system.loops:
        members = [agents[name] for name in loop.members if name in agents]
        if members and all(
            agent.history_disabled_at and not agent.output_keys and not agent.tools for agent in members
        ):
            message = f"The loop of {format_names(loop.members)} keeps no state between iterations."
            rewrite = "Give one of them an `output_key`, and read that key in the instructions."
            yield SpecViolation(loop.location, message, rewrite, is_certain=not system.has_dynamic_links)
        elif system.run_settings and loop.location.source is system.run_settings.location.source:
            message = (
                f"Work loops between {format_names(loop.members)}, and nothing records what is finished."
            )
            rewrite = "Say where it is recorded: `progress: A checklist in the pull request`."
            yield SpecViolation(loop.location, message, rewrite, is_certain=False)


def _check_missing_context(system: AgentSystem) -> Iterator[SpecViolation]:
    for agent in system.llm_agents[1:]:
        if agent.history_disabled_at and not agent.input_keys:
            yield SpecViolation(
                agent.history_disabled_at,
                f"{format_agent_name(agent.name)} has no history and reads no state, "
                "so it sees only the last turn.",
                "Put an earlier agent's `output_key` in its instruction, as `{draft}`, or remove this line.",
                agent.name,
                is_certain=not system.has_dynamic_links,
            )
    task_indexes = {task.name: index for index, task in enumerate(system.tasks)}
    for index, task in enumerate(system.tasks):
        if (
            task.context == []
            and task.context_location
            and index
            and _PRIOR_OUTPUT_REFERENCE.search(task.description.value)
        ):
            message = (
                f"The task `{task.name}` refers to earlier work, and its empty `context` passes it none."
            )
            rewrite = f"Write `context: [{system.tasks[index - 1].name}]`, or remove this line."
            yield SpecViolation(task.context_location, message, rewrite, task.agent)
        for source in task.context or ():
            if task_indexes.get(source.value, -1) >= index:
                message = (
                    f"The task `{task.name}` takes its context from `{source.value}`, which has not run yet."
                )
                rewrite = "List only earlier tasks in `context`, or change the order of the tasks."
                yield SpecViolation(
                    source.location, message, rewrite, task.agent, is_certain=not system.has_dynamic_links
                )


RULES = (
    SpecRule(
        "no-progress-record",
        "FM-1.3",
        "warning",
        RuleTopic.CONTEXT,
        "Nothing in a loop records what is finished",
        _check_progress_record,
        lambda system: (
            system.loops
            and (system.run_settings or any(agent.history_disabled_at for agent in system.agents))
        ),
        "Work is split into many items or rounds, and nothing records which are finished.",
    ),
    SpecRule(
        "missing-context",
        "FM-1.4",
        "warning",
        RuleTopic.CONTEXT,
        "An agent does not get what it is to work on",
        _check_missing_context,
        lambda system: (
            any(agent.history_disabled_at for agent in system.agents)
            or any(task.context_location for task in system.tasks)
        ),
        "An agent is told to use a fact or a result that no input, tool or earlier agent gives it.",
    ),
)
