"""FM-1.5: the participants keep exchanging messages without progress."""

import re
from collections.abc import Iterator

from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule
from mast_ci.traces.model import Step

type _NumberedTurns = list[tuple[int, Step]]

_MIN_REPEATED_TURNS = 4
_MIN_FAREWELLS = 6
_MIN_REPEATED_PROMPTS = 4
_FAREWELL = re.compile(
    r"(?i)\b(?:thank|you(?:'re| are) (?:very )?welcome|(?:good)?bye|take care|have a \w+ day|my pleasure"
    r"|you too|(?:is|are|all) (?:done|complete)|nothing (?:more|else|further))"
)
_NO_PROGRESS = re.compile(
    r"(?i)\b(?:cannot|can't|unable|unsolvable|impossible|insufficient|enough information|more information"
    r"|already (?:been )?(?:solved|answered|done|complete|provided)|final answer|nothing (?:more|else|left))"
)


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    turns = _get_trailing_turns(analysis)
    if len(turns) > _MIN_REPEATED_TURNS and (
        violation := _find_message_loop(turns) or _find_repeated_prompt(turns) or _find_farewell_loop(turns)
    ):
        yield violation


def _get_trailing_turns(analysis: TraceAnalysis) -> _NumberedTurns:
    """Return the numbered turns after the last tool call."""
    start = next(reversed(analysis.calls), 0)
    steps = enumerate(analysis.trace.steps[start:], start + 1)
    return [(step_number, step) for step_number, step in steps if step.role not in ("system", "reasoning")]


def _find_message_loop(turns: _NumberedTurns) -> RuleViolation | None:
    """Find trailing `turns` that repeat earlier ones. The last may differ: a notice often ends a loop."""
    seen_turns = set()
    repeated_steps: list[int] = []
    for step_number, step in turns:
        if (turn := (step.agent, step.role, step.text.strip().lower())) in seen_turns:
            repeated_steps.append(step_number)
        elif step_number != turns[-1][0]:
            seen_turns.add(turn)
            repeated_steps = []
    if len(repeated_steps) < _MIN_REPEATED_TURNS:
        return None
    return RuleViolation(
        repeated_steps[-1],
        f"The {len(repeated_steps)} turns from step {repeated_steps[0]} on only repeat earlier turns.",
        related_steps=repeated_steps[:1],
    )


def _find_repeated_prompt(turns: _NumberedTurns) -> RuleViolation | None:
    """Find a prompt that is repeated although each response says that no progress is possible."""
    repeats_by_side: dict[int, list[int]] = {0: [], 1: []}
    for index, (_, step) in enumerate(turns):
        repeat_indexes = repeats_by_side[index % 2]
        if repeat_indexes and not (
            step.content == turns[repeat_indexes[0]][1].content
            and _NO_PROGRESS.search(turns[index - 1][1].content)
        ):
            repeat_indexes.clear()
        repeat_indexes.append(index)
        if len(repeat_indexes) == _MIN_REPEATED_PROMPTS:
            first_step = turns[repeat_indexes[0]][0]
            return RuleViolation(
                turns[index][0],
                f"The same prompt is sent {len(repeat_indexes)} times from step {first_step} on, though "
                "each reply says that there is nothing more to be done.",
                related_steps=[first_step],
            )
    return None


def _find_farewell_loop(turns: _NumberedTurns) -> RuleViolation | None:
    last_turns = turns[-_MIN_FAREWELLS:]
    if len(last_turns) == _MIN_FAREWELLS and all(_is_farewell(step.content) for _, step in last_turns):
        return RuleViolation(
            last_turns[-1][0],
            f"From step {last_turns[0][0]} on, the turns only trade thanks and farewells.",
            related_steps=[last_turns[0][0]],
        )
    return None


def _is_farewell(text: str) -> bool:
    return len(text) <= 100 and "?" not in text and bool(_FAREWELL.search(text))


RULE = TraceRule(
    "endless-talk",
    "FM-1.5",
    "Messages or handoffs go back and forth with no progress.",
    find_violations,
    requires_complete_trace=False,
    scope="conversation",
)
