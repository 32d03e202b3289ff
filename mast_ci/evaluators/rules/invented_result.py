"""FM-3.3: a lookup returned no data, and the agent reports numbers with no source."""

import re
from collections.abc import Iterator

from mast_ci.evaluators.rules.analysis.error_indicators import has_empty_result
from mast_ci.evaluators.rules.analysis.lexicon import build_stem_set
from mast_ci.evaluators.rules.analysis.sentences import split_sentences
from mast_ci.evaluators.rules.analysis.tool_calls import ClassifiedCall
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis, quote_excerpt
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule
from mast_ci.traces.tool_errors import is_error_result

_NUMBER = re.compile(r"\d(?:[\d,.]{0,30}\d)?")
_OWN_SOURCE = re.compile(
    r"(?i)\b(?:typical\w*|usual\w*|generally|estimat\w+|approximate\w*|roughly|for example|e\.g|from memory"
    r"|knowledge|no|none|nothing|not|if|try|retry|within|contact|call|ring|dial|may|can|could|should|will|suggest)\b|n't\b|\?"
    r"|\d (?:business |working )?(?:hours|days|weeks)\b"
)
_EMPTINESS = re.compile(r"(?i)\b(?:empty|free|clear|clean|zero|0)\b")
_ARITHMETIC = build_stem_set("calculate calculator compute math think total sum average code python")


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    for index, (step_number, empty_lookup) in enumerate(_iter_answers_after_empty_lookup(analysis)):
        answer = analysis.parse_message(analysis.trace.steps[step_number - 1].content)
        if answer.has_admission:
            continue
        # The search for a number's source scans the whole trace, so it runs only once.
        if (
            index == 0
            and answer.is_english
            and (violation := _find_unsourced_number(analysis, step_number, empty_lookup))
        ):
            yield violation
        elif has_empty_result(empty_lookup) and not (
            answer.negated_clauses or _EMPTINESS.search(answer.text)
        ):
            reason = (
                f"{empty_lookup.tool_name} gave nothing at step {empty_lookup.step_number}, "
                "and the answer may not say so."
            )
            yield RuleViolation(
                step_number, reason, is_confirmed=False, related_steps=[empty_lookup.step_number]
            )


def _iter_answers_after_empty_lookup(analysis: TraceAnalysis) -> Iterator[tuple[int, ClassifiedCall]]:
    """Yield each answer's step number with the failed or empty lookup that directly precedes it."""
    empty_lookup: ClassifiedCall | None = None
    for step_number, step in analysis.enumerate_steps():
        if call := analysis.calls.get(step_number):
            is_lookup = (
                call.semantics.effect in ("read", "unknown") and not call.semantics.words & _ARITHMETIC
            )
            empty_lookup = call if is_lookup and _has_no_data(call) else None
        elif step.role == "user":
            empty_lookup = None
        elif step.role == "assistant" and empty_lookup and step_number + 1 not in analysis.calls:
            yield step_number, empty_lookup
            empty_lookup = None


def _has_no_data(call: ClassifiedCall) -> bool:
    is_injected = call.step.injected and not _NUMBER.search(call.step.content)
    return call.failed or is_error_result(call.step.content) or bool(is_injected) or has_empty_result(call)


def _find_unsourced_number(
    analysis: TraceAnalysis, step_number: int, empty_lookup: ClassifiedCall
) -> RuleViolation | None:
    """Find a number in the answer that no earlier step contains.

    Skip the check if another result contains a number, since the answer may be computed from it.
    """
    earlier_steps = analysis.trace.steps[: step_number - 1]
    results = (
        call for call in analysis.calls.values() if call.step_number < step_number and not _has_no_data(call)
    )
    statements = [
        sentence
        for sentence in split_sentences(analysis.trace.steps[step_number - 1].content)
        if _NUMBER.search(sentence) and not _OWN_SOURCE.search(sentence)
    ]
    if not statements or any(_NUMBER.search(call.step.content) for call in results):
        return None
    known_numbers = {
        _normalize_number(number_text) for step in earlier_steps for number_text in _NUMBER.findall(step.text)
    }
    for sentence in statements:
        for number_text in _NUMBER.findall(sentence):
            if len(number_text) > 1 and _normalize_number(number_text) not in known_numbers:
                result = (
                    quote_excerpt(empty_lookup.step.content)
                    if empty_lookup.step.content.strip()
                    else "nothing"
                )
                reason = (
                    f"{empty_lookup.tool_name} gave {result} at step {empty_lookup.step_number}, "
                    f"and no step holds {number_text}."
                )
                return RuleViolation(step_number, reason, sentence, related_steps=[empty_lookup.step_number])
    return None


def _normalize_number(number_text: str) -> str:
    """Normalize `number_text` so that `1,200.50` equals `1200.5` and `05` equals `5`."""
    return number_text.replace(",", "").replace(".", "").strip("0")


RULE = TraceRule(
    "invented-result",
    "FM-3.3",
    "A lookup gave nothing, and figures are reported all the same.",
    find_violations,
    scope="conversation",
)
