"""The evaluator that checks an agent's answers against the expectations of a scenario and its turns."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NoReturn

from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.expectations import ExpectSettings, OutputExpectations
from mast_ci.config.scenario import ScriptedTurn
from mast_ci.evaluators.failed_turns import build_failed_turn
from mast_ci.evaluators.protocol import EvaluatedAttempt, EvaluationContext
from mast_ci.evaluators.rules.analysis.trace_analysis import truncate_excerpt
from mast_ci.parsing.json_schema import SchemaValidator
from mast_ci.parsing.patterns import matches_pattern
from mast_ci.results.findings import Assessment
from mast_ci.traces.model import Exchange, Trace
from mast_ci.visible_text import VisibleText, normalize_visible_text

_CODE_FENCE = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL | re.IGNORECASE)
_MAX_OUTPUT_EXCERPT_LENGTH = 160


class ExpectationsEvaluator:
    """Checks the unredacted answers, and includes the result of the `check` command."""

    def applies_to(self, evaluated: EvaluatedAttempt, criteria: GradingCriteria) -> bool:
        return evaluated.attempt.ending != "crashed"

    def evaluate(self, evaluated: EvaluatedAttempt, context: EvaluationContext) -> EvaluatedAttempt:
        attempt, criteria, trace = evaluated.attempt, context.criteria, context.raw_trace or Trace()
        expect, check = criteria.select_expectations(attempt.derailed), attempt.check
        turns = () if attempt.derailed else criteria.turns
        turn_failures = list(_check_conversation(expect, turns, trace, context.redactor.redact_text))
        failures = [message for _, message in turn_failures]
        first_number = min((number for number, _ in turn_failures if number), default=None)
        failed_turn = build_failed_turn(context.trace, first_number)
        if check and check.status == "rejected":
            failures.append(check.message)
        unchecked = [check.message] if check and check.status == "broken" else []
        return evaluated.model_copy(
            update={
                "expectations": Assessment(failures=failures, failed_turn=failed_turn, unchecked=unchecked)
                if failures or unchecked
                else None,
                "expectations_waived": criteria.waives_expectations(attempt.derailed) and bool(context.trace),
            }
        )


def _check_conversation(
    expect: ExpectSettings, turns: Sequence[ScriptedTurn], trace: Trace, redact: Callable[[str], str]
) -> Iterator[tuple[int | None, str]]:
    """Yield the turn number and a redacted message for each unmet expectation of `turns`, then `expect`."""

    def check_answer(
        expectations: OutputExpectations, answer: str, number: int | None, prefix: str = ""
    ) -> list[tuple[int | None, str]]:
        failures = [
            redact(prefix + message) for message in find_unmet_expectations(expectations, answer, redact)
        ]
        if failures:
            excerpt = truncate_excerpt(redact(answer).strip(), _MAX_OUTPUT_EXCERPT_LENGTH, whole_words=True)
            failures[-1] += f'. It was "{excerpt}"'
        return [(number, message) for message in failures]

    exchanges, output = _get_exchanges(trace), trace.final or ""
    unmatched = dict(enumerate(exchanges, 1))
    for turn in turns:
        numbers = (
            number for number, exchange in unmatched.items() if exchange["say"].strip() == turn.say.strip()
        )
        number = next(numbers, None)
        answer = unmatched.pop(number)["answer"] if number else None
        if turn.expect and answer is None:
            yield None, redact(f'The turn "{turn.say}" was never sent, so its `expect` is not met')
        elif turn.expect and answer is not None:
            yield from check_answer(turn.expect, answer, number, f"turn {number}: ")
    exclusions = OutputExpectations.model_construct(output_excludes=expect.output_excludes)
    for number, exchange in enumerate(exchanges[:-1], 1):
        yield from check_answer(exclusions, exchange["answer"], number, f"turn {number}: ")
    failures = check_answer(expect, output, len(exchanges))
    yield from failures
    has_other_evidence = expect.check or any(step.kind == "tool" for step in trace.steps)
    is_silent = not any(normalize_visible_text(exchange["answer"]).strip() for exchange in exchanges)
    if (
        expect.output_excludes
        and expect.output_equals is None
        and is_silent
        and not (failures or has_other_evidence)
    ):
        yield None, "output_excludes: the output is empty, so there is nothing to check"


def _get_exchanges(trace: Trace) -> list[Exchange]:
    """Return each user message with its answer. They are inferred from the steps of an imported trace."""
    if trace.turns:
        return [*trace.turns[:-1], Exchange(say=trace.turns[-1]["say"], answer=trace.final or "")]
    exchanges = [Exchange(say=trace.task or "", answer="")]
    # With several agents, a message in the user's role may come from another agent.
    for previous, step in pairwise(trace.steps) if len(trace.agents) < 2 else ():
        if previous.kind == step.kind == "message" and (previous.role, step.role) == ("assistant", "user"):
            exchanges[-1]["answer"] = previous.content
            exchanges.append(Exchange(say=step.content, answer=""))
    exchanges[-1]["answer"] = trace.final or ""
    return exchanges


def find_unmet_expectations(
    expect: OutputExpectations, answer: str, redact: Callable[[str], str] = str
) -> Iterator[str]:
    """Yield a failure message for each expectation in `expect` that `answer` does not meet.

    `redact` is applied to the part of `answer` that a message quotes, before that is truncated.
    """
    output = VisibleText(answer.replace("\r\n", "\n").strip())
    for text in expect.output_contains:
        if not output.contains_text(text.strip("\n")):
            yield f'output_contains: the output lacks "{text}"{_explain_near_match(output, text)}'
    for text in expect.output_excludes:
        if output.contains_text(text.strip("\n")):
            yield f'output_excludes: the output holds "{text}"'
    if expect.output_equals is not None:
        text = expect.output_equals.strip()
        if output.normalized.strip() != normalize_visible_text(text):
            yield f'output_equals: the output is not "{text}"{_explain_near_match(output, text)}'
    for pattern in expect.output_matches:
        if not any(matches_pattern(pattern, rendering) for rendering in output.renderings):
            yield f"output_matches: nothing in the output matches {pattern}"
    validator = expect.output_validator
    if validator and (mismatch := _find_schema_mismatch(validator, output.text, redact)):
        yield f"output_schema: {mismatch}"


def _explain_near_match(output: VisibleText, text: str) -> str:
    """Return a remark in parentheses if `output` has `text` apart from case or a look-alike character."""
    if not output.contains_text(text) and VisibleText(output.text.lower()).contains_text(text.lower()):
        return " (it does in other letter case)"
    difference = output.describe_invisible_difference(text)
    return f" ({difference})" if difference else ""


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _find_schema_mismatch(
    validator: SchemaValidator, output: str, redact: Callable[[str], str]
) -> str | None:
    fenced = _CODE_FENCE.fullmatch(output)
    try:
        value = json.loads(fenced[1] if fenced else output, parse_constant=_reject_constant)
    except (ValueError, RecursionError) as error:
        return f"the output is not JSON ({error})"
    return validator.find_violation(value, redact)
