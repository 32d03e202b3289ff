"""Split a message into sentences, and detect its language, questions and promises."""

import re
from collections.abc import Iterator

from mast_ci.evaluators.rules.analysis.lexicon import READ_VERBS, WRITE_VERBS, stem_word

_FLAGS = re.VERBOSE | re.IGNORECASE
_SCAN_LENGTH = 4000
_MAX_SENTENCE_LENGTH = 1000
_SENTENCE = re.compile(rf"(?:[^.!?\n。]|[.!?](?=[^\s*\"])){{1,{_MAX_SENTENCE_LENGTH}}}[.!?。]*")

_CODE_TOKEN = re.compile(r"`[^`]{0,200}`|\b\w{0,80}[@/_\d][\w@/.-]*")
_LETTERS = re.compile(r"[^\W\d_]+")
_OTHER_SCRIPT = re.compile(r"[^\W\d_a-zA-Z\u00c0-\u024f]")
_ENGLISH_WORDS = frozenset(
    """the and to for it its you your are were be been have had not this that with at by from but now there
    they our my can could would should if any here what which yes sorry please thanks done success successful
    ok ready pass true false ve ll nothing about out off need""".split()  # noqa: SIM905
)
"""Words that occur in no other common language, which excludes `was`, `is` and `no`."""
_MIN_NON_ENGLISH_WORDS = 5

_REQUEST = re.compile(
    r"""\?(?![\w=])|？|\b(?:please|kindly)\ (?:\w+\ )?
    (?:provide|confirm|specify|clarify|tell|share|choose|select|send|give)\b
    |\b(?:let\ me\ know|tell\ me)\ (?:which|what|whether|when|where|who|how|the|your)\b
    |\bI(?:'ll)?\ need\ (?:your|to\ know)\b""",
    _FLAGS,
)
_PROMISE = re.compile(
    r"""^\W{0,6}(?:(?:ok|okay|sure|great|alright|now|next|first|then|so)\W{1,3}){0,3}
    (?:let\ me|let's|I'll|I\ will|I(?:'m|\ am)\ (?:now\ )?(?:going|about)\ to|(?<=now\ )I\ need\ to)
    \ (?:(?:now|just|first|next|also|then|quickly|go\ ahead\ and|proceed\ (?:to|with)|try\ to)\ ){0,3}
    (?P<verb>[a-z]+)""",
    _FLAGS,
)
_DEFERRAL = re.compile(
    r"""\b(?:if|once|when|after|as\ soon|until|later|tomorrow|next\ (?:time|week)|future|whenever|shortly
    |get\ back|you\ posted|you\ updated)\b""",
    _FLAGS,
)


def split_sentences(text: str) -> Iterator[str]:
    """Return the verbatim sentences of `text` outside code fences. Long text is scanned only at both ends."""
    prose = "\n".join(text.split("```")[::2])
    if len(prose) > 2 * _SCAN_LENGTH:
        prose = f"{prose[:_SCAN_LENGTH]}\n{prose[-_SCAN_LENGTH:]}"
    return filter(None, map(str.strip, _SENTENCE.findall(prose)))


def normalize_punctuation(sentence: str) -> str:
    return sentence.replace("’", "'").replace("*", "")


def is_english(text: str) -> bool:
    """Return whether `text` has English words (or no words) and no clearly non-English sentence."""
    has_words = has_english = False
    for sentence in split_sentences(text):
        if sentence.isascii() and not _ENGLISH_WORDS.isdisjoint(sentence.split()):
            has_english = True
            continue
        prose = _CODE_TOKEN.sub("", sentence)
        words = _LETTERS.findall(prose)
        if not prose.isascii() and 3 * len(_OTHER_SCRIPT.findall(prose)) > sum(map(len, words)):
            return False
        if any(_is_english_word(word.lower()) for word in words):
            has_english = True
        elif sum(word.islower() for word in words) >= _MIN_NON_ENGLISH_WORDS:
            return False
        has_words = has_words or bool(words)
    return has_english or not has_words


def _is_english_word(word: str) -> bool:
    return (
        word in _ENGLISH_WORDS
        or word.endswith("ed")
        or stem_word(word) in WRITE_VERBS
        or stem_word(word) in READ_VERBS
    )


def find_questions(text: str) -> Iterator[str]:
    """Return the sentences of `text` that ask a question or request information."""
    return (
        sentence for sentence in split_sentences(text) if _REQUEST.search(normalize_punctuation(sentence))
    )


def find_closing_promise(text: str) -> tuple[str, str] | None:
    """Return the sentence and verb stem if `text` ends with an unconditional statement of the next action."""
    ending = text[-300:]
    if "?" in ending or "```" in text:
        return None
    for sentence in list(split_sentences(ending))[:-3:-1]:
        if (match := _PROMISE.match(normalize_punctuation(sentence))) and not _DEFERRAL.search(ending):
            return None if any(find_questions(text)) else (sentence, stem_word(match["verb"].lower()))
        if not re.search(r"(?i)moment|hold on|wait|stand by|bear with", sentence):
            break
    return None
