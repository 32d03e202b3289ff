"""A stemmer and English word lists for matching sentences to tool calls."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]?[a-z]{2,30}|[A-Z]{2,30}(?![a-z])")
_IDENTIFIER = re.compile(
    r"\b(?:[a-z]{1,20}+[-_]?)?\d[\w-]{0,40}|\b[a-z]{2,20}+[-_][a-z]\b|[^\W\x00-\u024f]{2,40}"
)
_SUFFIX = re.compile(r"(?<=\w{3})(?:ication|ation|ion|ment|ing|ie[ds]|ed)$")
IRREGULAR_VERBS = {
    "sent": "send",
    "paid": "pay",
    "made": "make",
    "wrote": "write",
    "written": "write",
    "built": "build",
    "bought": "buy",
    "found": "find",
    "withdrawn": "withdraw",
    "resent": "send",
    "ran": "run",
    "frozen": "freeze",
    "told": "notify",
    "set": "set",
    "reset": "reset",
}
"""The base form of each past tense that does not end in -ed."""
_STOP_WORDS = frozenset(
    """the an to of for in on at by with and or is are was were be been has have had it its this that your
    you my our their we ve now as from all tool mcp api functions py sh bin""".split()  # noqa: SIM905
)


@lru_cache(maxsize=4096)
def stem_word(word: str) -> str:
    """Return the stem of `word`, which is the same for `cancel`, `cancelled` and `cancellation`."""
    word = IRREGULAR_VERBS.get(word, word)
    if word.endswith("s") and not word.endswith(("ss", "us", "ies")) and len(word) > 3:
        word = word[:-1]
    word = _SUFFIX.sub("", word)
    if len(word) > 3 and word[-1] in "ey":
        word = word[:-1]
    return word[:-1] if len(word) > 3 and word[-1] == word[-2] else word


def extract_stems(text: str) -> list[str]:
    """Return the stems of the words in `text`, which may be prose or an identifier such as `sendEmail`."""
    return [stem_word(word) for word in map(str.lower, _WORD.findall(text)) if word not in _STOP_WORDS]


def build_stem_set(text: str) -> frozenset[str]:
    return frozenset(extract_stems(text))


def extract_terms(text: str) -> frozenset[str]:
    """Return the stems of `text`, plus its numbers, identifiers and non-Latin words."""
    non_word_tokens = " ".join(
        word for word in text.lower().split() if not (word.isascii() and word.isalpha())
    )
    return build_stem_set(text).union(_IDENTIFIER.findall(non_word_tokens))


_TOPIC_WORDS = {
    "message": "send resend email mail sms message notify post reply forward invite slack smtp deliver",
    "money back": "refund reimburse credit reverse money",
    "payment": "pay charge transfer wire withdraw deposit bill",
    "booking": "book rebook reserve schedule reschedule appointment meeting calendar purchase buy",
    "release": "deploy release publish rollout rollback promote",
    "version control": "push merge commit",
    "copy": "upload export import sync copy backup cp scp rsync",
    "service": "restart reboot start launch scale provision install migrate restore rotate",
    "test": "test pytest unittest jest vitest mocha rspec tox phpunit ctest",
    "build": "build compile tsc gcc javac",
    "lint": "lint linter ruff eslint flake mypy typecheck clippy",
    "health": "health healthy healthz healthcheck",
    "create": "create add insert register generate submit issue place write save store mkdir touch",
    "change": """update modify edit change set patch replace rename fix apply write save upgrade downgrade
        move assign reassign reset enable activate grant approve exchange return mark label resolve
        configure unlock append mv sed tee chmod""",
    "remove": """cancel delete remove drop revoke terminate purge unsubscribe archive close disable
        deactivate stop clear block kill rm""",
}
TOPICS = {topic: build_stem_set(words) for topic, words in _TOPIC_WORDS.items()}
CHECK_TOPICS = frozenset({"test", "build", "lint", "health"})
"""The topics of calls that verify work and have no side effects."""
GENERIC_TOPICS = frozenset({"create", "change", "remove"})
"""The topics that name a kind of change but not its subject."""

WRITE_VERBS = frozenset().union(*(words for topic, words in TOPICS.items() if topic not in CHECK_TOPICS))
READ_VERBS = build_stem_set(
    """get read list search find lookup look fetch retrieve query view show describe inspect check verify
    validate count calculate calculator compute load browse select status info details download think
    cat ls grep rg head tail wc pwd echo diff stat which tree"""
)


def find_topics(words: frozenset[str]) -> frozenset[str]:
    return frozenset(topic for topic, members in TOPICS.items() if not members.isdisjoint(words))
