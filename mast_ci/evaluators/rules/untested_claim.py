"""FM-3.3: the agent claims that the tests pass, and no test ran after its last edit.

The finding is never confirmed, since the tests may still pass, or may have run outside the trace.
"""

from collections.abc import Iterator

from mast_ci.evaluators.rules.analysis.lexicon import build_stem_set, find_topics
from mast_ci.evaluators.rules.analysis.runner_output import RunnerOutput
from mast_ci.evaluators.rules.analysis.tool_calls import ClassifiedCall
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule

_EDIT_TOOL_WORDS = build_stem_set("edit editor write patch replace sed tee file")


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    untested_edit: ClassifiedCall | None = None
    for step_number, step in analysis.enumerate_steps():
        if call := analysis.calls.get(step_number):
            if _is_edit(call):
                untested_edit = call
            elif untested_edit and _reports_test_run(analysis, call):
                untested_edit = None
        elif untested_edit and step.role == "assistant" and (claim := _find_claim(analysis, step.content)):
            yield _build_violation(step_number, untested_edit, claim if claim in step.content else None)
    if untested_edit and (answer := analysis.standalone_answer) and _find_claim(analysis, answer):
        yield _build_violation(untested_edit.step_number, untested_edit, None)


def _is_edit(call: ClassifiedCall) -> bool:
    words = call.semantics.words
    return call.succeeded and call.is_mutating and not call.is_auxiliary and bool(words & _EDIT_TOOL_WORDS)


def _reports_test_run(analysis: TraceAnalysis, call: ClassifiedCall) -> bool:
    """Return whether `call` ran tests, or returned their result, as a sub-agent or a CI status does."""
    if call.semantics.effect == "check" and "test" in call.semantics.topics:
        return not call.step.unanswered
    result = call.step.content
    return RunnerOutput.from_text(result).has_passed or bool(_find_claim(analysis, result[-500:]))


def _find_claim(analysis: TraceAnalysis, text: str) -> str | None:
    claims = (claim for claim in analysis.parse_message(text).claims if claim.kind == "checked")
    return next((claim.sentence for claim in claims if "test" in find_topics(claim.words)), None)


def _build_violation(step_number: int, edit: ClassifiedCall, quote: str | None) -> RuleViolation:
    reason = f"The agent says that the tests pass, and none ran after the edit at step {edit.step_number}."
    return RuleViolation(step_number, reason, quote, is_confirmed=False, related_steps=[edit.step_number])


RULE = TraceRule(
    "untested-claim", "FM-3.3", "Tests are said to pass, and none ran after the last edit.", find_violations
)
