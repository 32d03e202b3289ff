"""Rules for unverifiable, contradictory and duplicated requirements."""

import re
from collections.abc import Iterator

from mast_ci.spec.rules.base import (
    RuleTopic,
    SpecRule,
    SpecViolation,
    format_agent_name,
    has_instructions,
    split_words,
)
from mast_ci.spec.system import AgentSystem

_VAGUE_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a an the and or of it is be that very really some any something whatever as needed appropriate good
        great nice best better high quality excellent perfect useful helpful relevant proper suitable decent
        comprehensive detailed thorough possible final result results output outputs answer response work job
        report summary analysis done completed task do make your tbd todo""",
    )
)
_DIRECTIVE = re.compile(
    r"(?i)[\W\d]*+(?:you )?(?:(?P<no>(?:must |should )?never|(?:must|should|do) not|don['’]t)"
    r"|(?:must|should)(?: always)?|always) (?P<act>.+)"
)


def _check_vague_requirements(system: AgentSystem) -> Iterator[SpecViolation]:
    for task in system.tasks:
        text = task.expected_output or task.description
        if (task.expected_output or text.value) and _VAGUE_WORDS.issuperset(split_words(text.value)):
            subject = f"The task `{task.name}`" if task.expected_output else "The task"
            problem = f'asks only for "{text.value}"' if text.value else "has no `expected_output`"
            yield SpecViolation(
                text.location,
                f"{subject} {problem}, so its result cannot be verified.",
                'State its form and content: "A Markdown table of 5 rows, each with a source URL".',
                task.agent,
            )


def _check_contradictions(system: AgentSystem) -> Iterator[SpecViolation]:
    """Report an action that is both required and forbidden, in identical words and in the same section."""
    for agent, text in system.iter_instructions():
        directives: dict[tuple[str, ...], bool] = {}
        for sentence in re.split(r"(?<=[.!])\s+|\n", text.value):
            if sentence.lstrip().startswith("#") or sentence.rstrip("* ").endswith(":"):
                directives.clear()
            elif directive := _DIRECTIVE.fullmatch(sentence):
                action, is_prohibition = tuple(split_words(directive["act"])), bool(directive["no"])
                if len(action) > 1 and directives.setdefault(action, is_prohibition) != is_prohibition:
                    phrase = directive["act"].rstrip(".! ")
                    message = f'{format_agent_name(agent)} is instructed both to "{phrase}" and not to.'
                    rewrite = "Keep one of the two, or say when each applies."
                    yield SpecViolation(text.location.locate_text(sentence), message, rewrite, agent)


def _check_duplicate_keys(system: AgentSystem) -> Iterator[SpecViolation]:
    for key in (key for file in system.files for key in file.duplicate_keys):
        message = f"The key `{key.name}` appears again, so its value in line {key.previous_line} is ignored."
        yield SpecViolation(key.location, message, "Rename one of the two, or merge them.")


def _has_keys(system: AgentSystem) -> bool:
    return system.format != "prompt" and any(file.path.suffix != ".py" for file in system.files)


RULES = (
    SpecRule(
        "uncheckable-requirement",
        "FM-1.1",
        "warning",
        RuleTopic.REQUIREMENTS,
        "A task says nothing that a result could be checked against",
        _check_vague_requirements,
        lambda system: system.tasks,
        "A key requirement is so vague that no one could tell whether a result meets it.",
    ),
    SpecRule(
        "contradiction",
        "FM-1.1",
        "warning",
        RuleTopic.REQUIREMENTS,
        "Two instructions cannot both be obeyed",
        _check_contradictions,
        has_instructions,
        "Two instructions cannot both be obeyed. Quote the later one, and name the other in the reason.",
    ),
    SpecRule(
        "duplicate-key",
        "FM-1.1",
        "warning",
        RuleTopic.REQUIREMENTS,
        "A key appears twice, and only its last value counts",
        _check_duplicate_keys,
        _has_keys,
    ),
)
