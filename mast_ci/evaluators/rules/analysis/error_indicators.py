"""Detect error indicators in the result of a call that is not flagged as failed."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from mast_ci.evaluators.rules.analysis.lexicon import build_stem_set, extract_stems, find_topics
from mast_ci.evaluators.rules.analysis.runner_output import RunnerOutput
from mast_ci.evaluators.rules.analysis.sentences import is_english
from mast_ci.evaluators.rules.analysis.tool_calls import ClassifiedCall, classify_tool_name
from mast_ci.json_values import decode_json

_FLAGS = re.VERBOSE | re.IGNORECASE
_MAX_STATUS_LENGTH = 300
"""A longer result of a read is treated as data, which may mention errors."""
_PREFIX_LENGTH = 80
_SCAN_LENGTH = 1000

_ERROR_WORDS = r"""fail(?:ed|ure|ing)?|error|errored|exception|fatal|rejected|declined|denied|refused|blocked
    |forbidden|unauthori[sz]ed|unavailable|unreachable|invalid|insufficient|exceeded|expired|locked|conflicts?
    |aborted|bounced|undeliver\w+|throttled|rate.limit\w*|time[d\ _]{0,2}out|partial\w*|unhealthy
    |rolled.back|sold.out|waitlist\w*|on.hold|pending.(?:approval|review)|requires.\w+|dry.run
    |not.(?:found|available|eligible|sent|[a-z]{2,20}ed)
    |no.(?:such|space)|does.?n.t.exist|(?:quota|limit).reached|captcha|\w+BackOff"""
_ERROR_STATUS = re.compile(rf"(?:\w+_)?(?:{_ERROR_WORDS}|cancell?ed|skipped)", _FLAGS)
_STATUS_KEYS = ("status", "state", "result", "outcome", "code", "decision", "conclusion", "statut", "estado")
_TEXT_KEYS = re.compile(r"message|msg|text|reason|details?|warning|stderr|output")
_SUCCESS_KEYS = re.compile(
    r"ok|success|valid|found|healthy|available|accepted|confirmed|completed|processed|passed|allowed|committed"
)
_ERROR_KEYS = re.compile(
    r"\w*errors?|(?:fail\w*|rejected|declined?|conflicts|bounced|skipped|exit_?code|returncode)(?:_\w+)?"
)
_COUNT_KEYS = re.compile(
    r"(?:rows_?)?(?:affected|updated|modified|matched|inserted|deleted|sent)(?:_?(?:rows|count))?"
)
_EMPTY_VALUES: tuple[object, ...] = (None, False, "", "0", "none", [], {})
_ERROR_TEXT = re.compile(
    rf"""\b(?:(?<!\bno\ )(?<!\b0\ )(?<!without\ )(?<![/.-])(?P<word>{_ERROR_WORDS})\b
    (?![:=]\ ?(?:0|none|null|false)\b)
    |(?:^|HTTP\S*\ |status:?\ )[45]\d\d(?:\ [a-z]|$)|HTTP\S*\ [45]\d\d
    |exit(?:ed\ with)?\ ?(?:code|status)?:?\ [1-9]
    |[1-9]\d*\ errors\b|0\ (?:rows?|records?|files?)\ (?!skip|fail|reject)|^(?:UPDATE|DELETE)\ 0\b|ERR\b
    |^\w+(?:Error|Exception|Denied)\b|fehler|erreur|errore?\b|ошибка|错误|エラー)""",
    _FLAGS,
)
_INABILITY = re.compile(r"(?i)\b(?:cannot|can't|unable|could not)\b")
_REFUSAL = re.compile(
    r"""\b(?P<word>not|only|must|too|required?|missing|please|sorry|busy|full|offline|disabled|suspended|fault
    |un(?:successful|supported|responsive)|ineligible|out\ of|nicht|kein\w*|abgelehnt|pas|refus\w+|impossible
    |no\ se|rechazad\w+|não|не)\b|n't\b|^no\ (?!errors?|issues?|problems?|output|content)
    |ません|できな|失敗|失败|无法|不足|없|실패""",
    _FLAGS,
)
"""Words that are typical of a refusal and rare in a successful result."""
_PROSE = re.compile(r"(?i)(?!ok\b)(?:(?:[a-z',.!]{1,30} ){1,30}[a-z.!]{1,30}|[a-z]{2,30}ed)")
_CONFIRMATION_WORDS = build_stem_set(
    """done success successful successfully succeed complete finish confirm accept approve receive thank queue
    process start schedule request submit create add update apply save record note settle capture post send"""
)
_EMPTY_RESULT = re.compile(
    r"""\s*(?:""|(?=.*(?:\[\]|\{\}|null|None))(?:["']\w+["']:|null|None|[][{},\s0])+
    |(?:no|0)\ (?:results?|match\w*|records?|data|\w+\ found)\b.*)?\s*""",
    _FLAGS,
)


def has_error_indicator(call: ClassifiedCall) -> bool:
    """Return whether the result of `call` suggests an error, such as `403 Forbidden` or a merge conflict."""
    result = call.step.content
    if call.semantics.effect == "check" and RunnerOutput.from_text(result).has_passed:
        # The names and logs of passing tests may mention errors.
        return False
    is_data = call.semantics.effect == "read" and len(result) > _MAX_STATUS_LENGTH
    if result.startswith(("{", "[")):
        if is_data:
            return False
        if isinstance(fields := decode_json(result), dict | list):
            return any(_is_error_field(key, value, call) for key, value in _iter_indicator_fields(fields))
    if is_data:
        result = result[:_PREFIX_LENGTH].partition("\n")[0]
    return _is_error_text(result, call) or _lacks_confirmation(result, call)


def _is_error_text(text: str, call: ClassifiedCall) -> bool:
    if len(text) > 2 * _SCAN_LENGTH:
        text = f"{text[:_SCAN_LENGTH]}\n{text[-_SCAN_LENGTH:]}"
    # A read may return a policy such as `Sale items cannot be returned`.
    if (_INABILITY.search if call.is_mutating else _INABILITY.match)(text):
        return True
    first_sentence = text.partition(". ")[0] if call.is_mutating and len(text) <= _MAX_STATUS_LENGTH else ""
    matches = chain(_ERROR_TEXT.finditer(text), _REFUSAL.finditer(first_sentence))
    return any(not _is_in_request(match["word"], call) for match in matches)


def _lacks_confirmation(result_text: str, call: ClassifiedCall) -> bool:
    """Return whether a write's `result_text` mentions neither its operation nor success."""
    semantics = call.semantics
    if (
        semantics.effect != "write"
        or semantics != classify_tool_name(call.tool_name)
        or not _PROSE.fullmatch(result_text)
    ):
        return False
    words = build_stem_set(result_text)
    return is_english(result_text) and not (
        words & (_CONFIRMATION_WORDS | call.terms) or find_topics(words) & semantics.topics
    )


def _iter_indicator_fields(value: Any) -> Iterator[tuple[str, Any]]:
    stack = [value]
    while stack:
        if isinstance(value := stack.pop(), dict):
            yield from ((key, child) for key, child in value.items() if _classify_key(key))
        stack += [
            child
            for child in (value.values() if isinstance(value, dict) else value)
            if isinstance(child, dict | list)
        ]


@lru_cache(maxsize=4096)
def _classify_key(key: str) -> str | None:
    name = key.lower()
    if name.endswith(_STATUS_KEYS):
        return "status"
    patterns = {"bad": _ERROR_KEYS, "count": _COUNT_KEYS, "good": _SUCCESS_KEYS, "text": _TEXT_KEYS}
    category = next((category for category in patterns if patterns[category].fullmatch(name)), None)
    return category or ("deed" if name.endswith(("ed", "paid")) else None)


def _is_error_field(key: str, value: Any, call: ClassifiedCall) -> bool:
    category = _classify_key(key)
    if category == "status":
        status_text = str(value)[:_PREFIX_LENGTH]
        if re.fullmatch(r"[45]\d\d", status_text) and ("status" in key.lower() or key == "code"):
            return True
        match = _ERROR_STATUS.match(status_text) or (
            call.is_mutating and _REFUSAL.match(status_text.replace("_", " "))
        )
        return (
            not _is_in_request(match[0], call)
            if match
            else status_text.endswith("ed") and _lacks_confirmation(status_text, call)
        )
    if category == "text":
        return call.is_mutating and isinstance(value, str) and _is_error_text(value, call)
    if (
        category == "deed"
        and not find_topics(build_stem_set(key)) & call.semantics.topics
        and not _is_in_request(key, call)
    ):
        return False
    if category == "bad":
        return value not in _EMPTY_VALUES
    return (value is False or (category != "good" and value == 0)) and key not in str(call.step.arguments)


def _is_in_request(word: str | None, call: ClassifiedCall) -> bool:
    """Return whether `word` is in the name or arguments of `call`, as `cancelled` is for `cancel_order`."""
    return bool(word) and call.terms.issuperset(extract_stems(word or ""))


def has_empty_result(call: ClassifiedCall) -> bool:
    result = call.step.content
    return (
        call.semantics.effect == "read"
        and call.succeeded
        and len(result) < 60
        and bool(_EMPTY_RESULT.fullmatch(result))
    )
