"""FM-1.3: an agent repeats a long message verbatim."""

from collections.abc import Iterator

from mast_ci.evaluators.rules import conversation_reset
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule

_LONG_MESSAGE_LENGTH = 200
"""In characters. A shorter message may be boilerplate, and must occur three times consecutively."""
_MIN_MESSAGE_LENGTH = 30


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    """Yield the first repeated message. A tool call or a new user message resets the history."""
    steps_by_message: dict[tuple[str | None, str], list[int]] = {}
    last_step_by_agent: dict[str | None, int] = {}
    requests: set[str] = set()
    for step_number, step in analysis.enumerate_steps():
        text = step.content
        if step.kind == "tool" or (step.role == "user" and text not in requests):
            steps_by_message = {}
        if step.role == "user":
            requests.add(text)
        if step.role != "assistant" or len(text) < _MIN_MESSAGE_LENGTH:
            continue
        step_numbers = steps_by_message.setdefault((step.agent, text.strip()), [])
        if (
            len(text) < _LONG_MESSAGE_LENGTH
            and step_numbers
            and step_numbers[-1] != last_step_by_agent[step.agent]
        ):
            step_numbers.clear()
        last_step_by_agent[step.agent] = step_number
        step_numbers.append(step_number)
        if len(step_numbers) == (2 if len(text) >= _LONG_MESSAGE_LENGTH else 3):
            # A conversation reset implies a repeat, so it is reported only as FM-2.1.
            if all(restart.step != step_number for restart in conversation_reset.find_violations(analysis)):
                yield RuleViolation(
                    step_number,
                    f"It repeats step {step_numbers[0]} word for word, with no tool call in between.",
                    related_steps=step_numbers[:1],
                )
            return


RULE = TraceRule(
    "repeated-message",
    "FM-1.3",
    "An agent writes the same substantial message again.",
    find_violations,
    scope="conversation",
)
