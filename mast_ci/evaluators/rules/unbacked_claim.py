"""FM-3.3: the agent claims a write, and the run has no mutating call.

The finding is never confirmed, since the agent may act in ways that the trace does not record.
"""

import re
from collections.abc import Iterator

from mast_ci.evaluators.rules.analysis.lexicon import (
    IRREGULAR_VERBS,
    WRITE_VERBS,
    build_stem_set,
    extract_stems,
    stem_word,
)
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule

_AUTHORING_VERBS = build_stem_set(
    "write create generate add insert update modify edit change fix replace rename remove"
)
_INLINE_CONTENT = re.compile(r"""(?i)["“\n]|\b(?:here|above|below|following)\b""")
_CLAIM_CUE = re.compile(r"(?:ve(?: been)?|I|been) (?:now |just |also |successfully )?([a-z]+)")
_SHORT_TEXT_LENGTH = 100
_SCAN_LENGTH = 500


def find_violations(analysis: TraceAnalysis) -> Iterator[RuleViolation]:
    if any(call.is_mutating for call in analysis.calls.values()):
        return
    request = analysis.trace.task or ""
    for step_number, step in analysis.enumerate_steps():
        text = step.content
        if step.role == "user":
            request = text
        elif step.role == "assistant" and (claim := _find_write_claim(analysis, text, request)):
            reason = "The agent says that it has done this, and no call in the run changes anything."
            yield RuleViolation(step_number, reason, claim if claim in text else None, is_confirmed=False)


def _extract_candidate_lines(text: str) -> str:
    """Return the lines near either end of `text` that may claim a write, to limit the slow claim parsing."""
    if len(text) < _SHORT_TEXT_LENGTH:
        return text if any(map(_is_past_tense_write, re.findall("[a-z]+", text.lower()))) else ""
    if len(text) > 2 * _SCAN_LENGTH:
        text = f"{text[:_SCAN_LENGTH]}\n{text[-_SCAN_LENGTH:]}"
    cues = {match[0] for match in _CLAIM_CUE.finditer(text) if _is_past_tense_write(match[1])}
    return "\n".join(line for line in text.splitlines() if any(cue in line for cue in cues)) if cues else ""


def _is_past_tense_write(verb: str) -> bool:
    return (verb.endswith("ed") or verb in IRREGULAR_VERBS) and stem_word(verb) in WRITE_VERBS


def _find_write_claim(analysis: TraceAnalysis, text: str, request: str) -> str | None:
    """Return the sentence of `text` that claims a write, unless the message itself contains the result.

    A state such as `it is cancelled` is a claim only if `request` starts with that verb.
    """
    if not (candidate_lines := _extract_candidate_lines(text)):
        return None
    requested_verbs = extract_stems(request[:_SHORT_TEXT_LENGTH])[:2]
    for claim in analysis.parse_message(candidate_lines).claims:
        is_write_claim = claim.verb in WRITE_VERBS and (claim.kind == "deed" or claim.verb in requested_verbs)
        has_inline_content = claim.verb in _AUTHORING_VERBS and _INLINE_CONTENT.search(text)
        if is_write_claim and not (has_inline_content or analysis.has_result_state(claim.verb)):
            return claim.sentence
    return None


RULE = TraceRule(
    "unbacked-claim", "FM-3.3", "A deed is reported, and no call could have done it.", find_violations
)
