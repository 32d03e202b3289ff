"""Builds the record of the conversation turn in which an assertion failed."""

from mast_ci.results.findings import FailedTurn
from mast_ci.traces.model import Trace
from mast_ci.traces.turns import find_turn_steps
from mast_ci.wording import truncate

_MAX_TEXT_LENGTH = 500


def build_failed_turn(redacted_trace: Trace | None, number: int | None) -> FailedTurn | None:
    """Return the turn with the 1-based `number`, or None if the trace records no such turn."""
    if not (redacted_trace and redacted_trace.turns and number and number <= len(redacted_trace.turns)):
        return None
    turn, turn_steps = redacted_trace.turns[number - 1], find_turn_steps(redacted_trace)
    return FailedTurn(
        number=number,
        say=truncate(turn["say"].strip(), _MAX_TEXT_LENGTH),
        answer=truncate(turn["answer"].strip(), _MAX_TEXT_LENGTH),
        steps=(turn_steps[number - 1][0], turn_steps[number - 1][-1]) if turn_steps else None,
    )


def find_turn_number(trace: Trace, step_number: int | None) -> int | None:
    """Return the 1-based number of the turn that contains `step_number`."""
    turns = enumerate(find_turn_steps(trace), 1)
    return next((number for number, steps in turns if step_number in steps), None)
