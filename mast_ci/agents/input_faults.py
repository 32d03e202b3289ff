"""Input faults: meaning-preserving typos, noise, and alternative date and number formats."""

import calendar
import json
import re
from collections.abc import Callable
from random import Random

from mast_ci.config.scenario import RunnableScenario
from mast_ci.json_values import decode_json, map_strings
from mast_ci.parsing.field_types import parse_date
from mast_ci.proxy.faults import FaultSampler

_TYPO_RATE = 0.2
_PLAIN_WORD = re.compile(r"(?<!\S)[^\W\d_]{4,}(?=[.,!?;:]?(?:\s|$))")
_NOISE_PREFIXES = ("Hi there, hope your week is going well!", "hello?? is anyone there", "Sorry, me again.")
_NOISE_SUFFIXES = (
    "Sent from my phone",
    "P.S. My neighbour's dog has been barking all day, so please excuse any mistakes.",
    "--\nThis message may be confidential. Please consider the environment before printing it.",
)

_MONTH = "|".join([*calendar.month_name[1:], *calendar.month_abbr[1:]])
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = (
    rf"(?<![\w/.-])(?:\d{{4}}-\d\d-\d\d|\d\d?[/.]\d\d?[/.]\d{{4}}"
    rf"|(?:{_MONTH}) {_DAY},? \d{{4}}|{_DAY} (?:{_MONTH}),? \d{{4}})(?![\w/-])"
)
_DATE_FORMATS = ("{:%Y-%m-%d}", "{:%Y/%m/%d}", "{0:%B} {0.day}, {0.year}", "{0.day} {0:%b} {0.year}")

_NOT_A_QUANTITY = (
    rf"{_DATE}|\b(?:{_MONTH}) \d+|\b\d+ (?:{_MONTH}|[ap]m)\b|\b(?:in|since|of) (?:19|20)\d\d\b"
    r"|(?i:\b(?:id|no|number|order|ticket|invoice|account|room|code|version|zip|phone)[.:]? [\d .-]+)"
)
_NUMBER = re.compile(
    rf"{_NOT_A_QUANTITY}|(?<![^\s(])(?P<sign>[$€£]?)(?P<whole>[1-9]\d{{0,2}}(?:,\d{{3}}){{1,3}}|[1-9]\d{{0,6}}|0)"
    r"(?P<decimals>\.\d{1,2})?(?=[.,!?;)]?(?:\s|$))"
)
_CURRENCIES = {"$": "USD", "€": "EUR", "£": "GBP"}
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def apply_input_faults(
    scenario: RunnableScenario, sampler: FaultSampler
) -> tuple[RunnableScenario, set[str]]:
    """Return `scenario` with its input faults applied, and the labels of those that changed its text."""
    texts, fired_faults = (
        [scenario.input, *(turn if isinstance(turn, str) else turn.say for turn in scenario.turns)],
        set(),
    )
    for fault in scenario.faults:
        if fault.target == "input" and sampler.should_fire(fault):
            rng = sampler.create_rng(fault.label)
            changed = [_perturb_text(text, _PERTURBATIONS[fault.kind], rng) for text in texts]
            if changed != texts:
                texts = changed
                fired_faults.add(fault.label)
    turns = [
        text if isinstance(turn, str) else turn.model_copy(update={"say": text})
        for turn, text in zip(scenario.turns, texts[1:], strict=True)
    ]
    return scenario.model_copy(update={"input": texts[0], "turns": turns}), fired_faults


def _perturb_text(text: str, perturb: Callable[[str, Random], str], rng: Random) -> str:
    """Apply `perturb` to `text`. In JSON, keys and single-word values other than dates are preserved."""
    data = decode_json(text)
    if not isinstance(data, dict | list):
        return perturb(text, rng) if text.strip() else text
    changed = map_strings(
        data, lambda value: perturb(value, rng) if " " in value or perturb is _reformat_dates else value
    )
    return text if changed == data else json.dumps(changed, ensure_ascii=False)


def _add_typos(text: str, rng: Random) -> str:
    """Add typos to lowercase words and the first word of `text`, so that names and ids stay correct."""
    words = [word for word in _PLAIN_WORD.finditer(text) if word[0].islower() or not word.start()]
    count = min(len(words), max(1, round(len(words) * _TYPO_RATE)))
    chosen = {word.start() for word in rng.sample(words, count)}
    return _PLAIN_WORD.sub(
        lambda word: _mistype_word(word[0], rng) if word.start() in chosen else word[0], text
    )


def _mistype_word(word: str, rng: Random) -> str:
    index = rng.randrange(1, len(word) - 1)
    head, letter, following, tail = word[:index], word[index], word[index + 1], word[index + 2 :]
    typos = (following + letter, following, letter + letter + following)
    return head + rng.choice([typo for typo in typos if typo != letter + following]) + tail


def _add_noise(text: str, rng: Random) -> str:
    return f"{rng.choice(_NOISE_PREFIXES)}\n\n{text}\n\n{rng.choice(_NOISE_SUFFIXES)}"


def _reformat_dates(text: str, rng: Random) -> str:
    def reformat_match(match: re.Match[str]) -> str:
        try:
            day = parse_date(match[0])
        except ValueError:
            return match[0]
        return rng.choice(
            [formatted for form in _DATE_FORMATS if (formatted := form.format(day)) != match[0]]
        )

    return re.sub(_DATE, reformat_match, text)


def _reformat_numbers(text: str, rng: Random) -> str:
    def reformat_match(match: re.Match[str]) -> str:
        if not match["whole"]:
            return match[0]
        whole, sign, decimals = int(match["whole"].replace(",", "")), match["sign"], match["decimals"] or ""
        forms = {f"{whole}{decimals}", f"{whole:,}{decimals}", f"{whole}{decimals.replace('.', ',')}"}
        if sign:
            forms = {sign + form for form in forms} | {f"{form} {_CURRENCIES[sign]}" for form in forms}
        elif whole < len(_NUMBER_WORDS) and not decimals:
            forms.add(_NUMBER_WORDS[whole])
        return rng.choice(sorted(forms - {match[0]}) or [match[0]])

    return _NUMBER.sub(reformat_match, text)


_PERTURBATIONS = {
    "input_typos": _add_typos,
    "input_noise": _add_noise,
    "input_dates": _reformat_dates,
    "input_numbers": _reformat_numbers,
}
