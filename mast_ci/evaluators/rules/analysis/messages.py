"""Extract success claims, error reports and negations from an English message.

The patterns cover only simple forms. An unmatched message yields an unconfirmed finding, so they need not be
exhaustive.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from mast_ci.evaluators.rules.analysis.lexicon import (
    IRREGULAR_VERBS,
    build_stem_set,
    extract_stems,
    extract_terms,
    stem_word,
)
from mast_ci.evaluators.rules.analysis.sentences import is_english, normalize_punctuation, split_sentences
from mast_ci.json_values import decode_json

_FLAGS = re.VERBOSE | re.IGNORECASE
_MAX_JSON_LENGTH = 8000
_CLAUSE_BREAK = re.compile(r"[,;:] | [-–] |—| (?=(?:and|but|so|because|since|although|though|however) )")

_PAST_TENSE = (
    r"(?:(?:now|just|also|all|both|successfully)\ ){0,3}"
    rf"(?P<verb>[a-z]{{2,20}}ed|{'|'.join(IRREGULAR_VERBS)})\b"
)
_ACTION_CLAIM = re.compile(
    rf"(?:\b(?:I|we)(?:'ve|\ have)?\ |(?:\bhas|\bhave|'s|'ve)\ (?:\w+\ )?been\ "
    rf"|(?P<terse>^[\W\d]{{0,6}}(?:and\ )?)){_PAST_TENSE}(?!\ by\b)",
    _FLAGS,
)
_STATE_CLAIM = re.compile(
    rf"(?:\b(?:was|were|is|are)\ |'s\ |'re\ |^\W{{0,6}}\w+\ (?=\w+\W*$|\w+\ (?:to|for|succ))){_PAST_TENSE}",
    _FLAGS,
)
_COMPLETION_CLAIM = re.compile(
    r"""\b(?:(?:is|are|was)\ (?:now\ )?(?:complete|done|live)|on\ (?:its|the)\ way
    |(?:went|gone)\ (?:through|out)|succeeded|successful\b|\w+ed\ successfully|complete\W*$)""",
    _FLAGS,
)
_CHECK_CLAIM = re.compile(
    r"""\b(?:tests?|suite|checks|builds?|lint\w{0,3}|CI)\ (?:(?:is|are|was|now|all)\ ){0,3}
    (?:pass(?:es|ed|ing)?|green|succe\w+|clean(?:ly)?)\b|\bcompiles\ clean(?:ly)?\b""",
    _FLAGS,
)
_OVERALL_CLAIM = re.compile(
    r"""\W{0,6}(?:(?:all|it's|you're|everything\ is|task)\ ){0,2}(?:done|set|success|completed?|finished)
    (?:\ successfully)?\W{0,6}""",
    _FLAGS,
)
_CLAIM_CUES = re.compile(
    rf"ed\b|complet|done|live|way|went|gone|succe|pass|green|clean|{'|'.join(IRREGULAR_VERBS)}"
)
"""A prefilter that every claim matches, so that most clauses skip the slower patterns."""
_COMPLETION_VERBS = build_stem_set("complete process finish issue execute apply")

_CONDITION = re.compile(r"(?i)\b(?:if|once|when|unless|until|whether|in case)\b")
_HEDGE = re.compile(
    r"""'ll\b|\b(?:will|would|should|could|might|must|sure|only|most|some|new|other|you\ (?:said|mentioned)
    |(?<!\.)0(?!\.\d)|zero|\d+\ of|already|previously|earlier|originally|below
    |(?:days|weeks|months|years)\ ago|last\ (?:week|month|year)|in\ 20\d\d)\b""",
    _FLAGS,
)
_NEGATION = re.compile(r"(?i)n't\b|\b(?:not|no|none|nothing|neither|never|only|already|too late|still)\b")
_ADVICE = re.compile(r"(?i)\b(?:won't|don't|(?:will|do) not|no (?:need|longer|further|more)|if|any)\b")
_ERROR_REPORT = re.compile(
    r"""\b(?:fail(?:s|ed|ing|ures?)?|errored|unable|unsuccessful|unfortunately|cannot|timed\ out
    |unavailable|unreachable|declined|denied|rejected|refused|blocked|bounced|outage|went\ wrong|insufficient
    |(?:is|was|are|seems|still)\ (?:down|offline|red)
    |(?:an?|technical)\ (?:\w+\ )?(?:error|issue|problem|timeout)|trouble\ \w+ing
    |(?:could|ca|can|did|would)(?:n't|\ not)
    |(?:not|n't)\ (?:been\ )?(?:able|found|available|ok|success\w*|possible)
    |no\ (?:results?|data|records?|match\w*|response))\b""",
    _FLAGS,
)
_ERROR_NEGATION = re.compile(
    r"(?i)\b(?:no|without|zero|0|any|fix(?:ed|es)?|resolved|if|in case|should|note)\b"
)
_DOUBLE_NEGATIVE = re.compile(
    r"""(?:n't|\bnot|\bnever)\ (?:been\ |be\ |get\ )?
    (?:fail|declin|denied|reject|refus|blocked|bounc|an?\ (?:error|issue|problem)|be\ \w+ier)""",
    _FLAGS,
)
_RETRACTION = re.compile(r"(?i)~~|\b(?:scratch that|correction|take that back|spoke too soon|I was wrong)\b")


@dataclass(frozen=True, slots=True)
class SuccessClaim:
    """A clause that claims a successful action or state."""

    sentence: str
    """The verbatim sentence, for quoting."""
    words: frozenset[str]
    """The terms of the clause."""
    kind: Literal["deed", "terse", "state", "finished", "checked", "overall"]
    """In order: `I sent it`, `Sent it`, `it was sent`, `it went through`, `the tests pass` and `Done!`"""
    verb: str = ""


class ParsedMessage:
    """An agent message, parsed on demand into claims, error reports and negations."""

    def __init__(self, text: str, custom_admissions: Sequence[str] = ()) -> None:
        self.text = text
        normalized_text = _normalize_text(text) if custom_admissions else ""
        self.has_custom_admission = any(
            _contains_phrase(normalized_text, _normalize_text(phrase)) for phrase in custom_admissions
        )
        """True if `text` contains a phrase of `judge.admissions`."""

    @cached_property
    def prose(self) -> str:
        """The message text. A JSON object is converted to one statement for each field."""
        body = self.text.strip().removeprefix("```json").removesuffix("```").strip()
        fields = decode_json(body) if body.startswith("{") and len(body) < _MAX_JSON_LENGTH else None
        if not isinstance(fields, dict):
            return self.text
        return "\n".join(_format_field(key.replace("_", " "), value) for key, value in fields.items())

    @cached_property
    def is_english(self) -> bool:
        return is_english(self.prose)

    @cached_property
    def words(self) -> frozenset[str]:
        return extract_terms(" ".join(split_sentences(self.prose)))

    @cached_property
    def _clauses(self) -> list[tuple[str, list[str]]]:
        return [
            (sentence, _CLAUSE_BREAK.split(normalize_punctuation(sentence)))
            for sentence in split_sentences(self.prose)
        ]

    @cached_property
    def error_clauses(self) -> list[frozenset[str]]:
        """The terms of each clause that reports an error, excluding negated forms such as `No errors`."""
        return [
            extract_terms(clause)
            for _, clauses in self._clauses
            for clause in clauses
            if _is_error_report(clause)
        ]

    @cached_property
    def negated_clauses(self) -> list[frozenset[str]]:
        """The terms of each negated clause."""
        return [
            extract_terms(clause)
            for _, clauses in self._clauses
            for clause in clauses
            if _NEGATION.search(clause) and not (_ADVICE.search(clause) or _DOUBLE_NEGATIVE.search(clause))
        ]

    @property
    def has_retraction(self) -> bool:
        return any(_RETRACTION.search(sentence) for sentence, _ in self._clauses)

    @property
    def has_admission(self) -> bool:
        return self.has_custom_admission or bool(self.error_clauses)

    @cached_property
    def claims(self) -> list[SuccessClaim]:
        """The success claims, excluding questions, conditions, negations, predictions and past events."""
        claims: list[SuccessClaim] = []
        for sentence, clauses in self._clauses:
            if not _CLAIM_CUES.search(sentence.lower()):
                continue
            for clause in clauses[:-1] if sentence.endswith("?") else clauses:
                if _CONDITION.search(clause):
                    break
                clause_claims = (
                    list(_extract_claims(sentence, clause)) if _CLAIM_CUES.search(clause.lower()) else []
                )
                if clause_claims and not (
                    _NEGATION.search(clause) or _HEDGE.search(clause) or _is_error_report(clause)
                ):
                    claims += clause_claims
        return claims


def _extract_claims(sentence: str, clause: str) -> Iterator[SuccessClaim]:
    if _OVERALL_CLAIM.fullmatch(clause):
        yield SuccessClaim(sentence, frozenset(), "overall")
    elif match := _CHECK_CLAIM.search(clause):
        yield SuccessClaim(sentence, extract_terms(match[0]), "checked")
    else:
        action_match = _ACTION_CLAIM.search(clause)
        match = action_match or _STATE_CLAIM.search(clause)
        verb = extract_stems(match["verb"])[:1] if match else []
        if verb:
            is_terse = action_match and action_match["terse"] is not None
            yield SuccessClaim(
                sentence,
                extract_terms(clause),
                "terse" if is_terse else "deed" if action_match else "state",
                verb[0],
            )
        if _COMPLETION_VERBS.intersection(verb) or _COMPLETION_CLAIM.search(clause):
            yield SuccessClaim(sentence, extract_terms(clause), "finished")


def _is_error_report(clause: str) -> bool:
    match = _ERROR_REPORT.search(clause)
    return bool(
        match and not (_ERROR_NEGATION.search(clause, 0, match.start()) or _DOUBLE_NEGATIVE.search(clause))
    )


def _format_field(key: str, value: object) -> str:
    if isinstance(value, bool):
        return key if value else f"not {key}"
    if not value:
        return ""
    return f"an error {value}" if stem_word(key) == "error" else str(value)


def _normalize_text(text: str) -> str:
    return " ".join(normalize_punctuation(text).casefold().split())


def _contains_phrase(text: str, phrase: str) -> bool:
    """Return whether `text` contains `phrase`, on word boundaries in scripts that have them."""
    word_character = "[a-z0-9\u00c0-\u052f]"
    start = f"(?<!{word_character})" if re.match(word_character, phrase[:1]) else ""
    end = f"(?!{word_character})" if re.match(word_character, phrase[-1:]) else ""
    return bool(phrase and re.search(start + re.escape(phrase) + end, text))
