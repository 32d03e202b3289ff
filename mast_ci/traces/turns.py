"""Locates the turns of a scripted conversation among the steps of its trace."""

from itertools import pairwise, starmap

from mast_ci.traces.model import Trace


def find_turn_steps(trace: Trace) -> list[range]:
    """Return the 1-based step numbers of each of `trace.turns`.

    The list is empty if there are no turns, or if the user message of a later turn is not among the steps.
    """
    starts = [1]
    user_steps = ((number, step) for number, step in enumerate(trace.steps, 1) if step.role == "user")
    for index, turn in enumerate(trace.turns or ()):
        # `user_steps` is consumed, so a repeated message matches its next occurrence.
        start = next((number for number, step in user_steps if turn["say"].strip() in step.content), None)
        if start is None:
            return []
        if index:
            starts.append(start)
    return list(starmap(range, pairwise([*starts, len(trace.steps) + 1]))) if trace.turns else []
