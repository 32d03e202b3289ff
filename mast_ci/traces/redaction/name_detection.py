"""Detection of secrets by name: environment variables, JSON fields, and key-value pairs in text.

Text may be JSON that embeds other text, so quotes and line breaks may be escaped.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache

MIN_SECRET_LENGTH = 8
URL_PASSWORD = r"://[^\s/:@\"']{0,256}+:(?!\[REDACTED)([^\s/?\"']{1,256})@"

type TextRange = tuple[int, int]
"""The start and end offsets of a secret in a string."""

_SECRET_VARIABLE = re.compile(
    r"(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(?:API|ACCESS|PRIVATE)_?KEY|(?:^|_)(?:PASS|PWD))S?(?:_|$)"
)
_AMBIGUOUS_VARIABLE = re.compile(
    r"(?:^|_)(?:KEY|PAT|CREDENTIAL|AUTH|AUTHORIZATION|BEARER|COOKIE|DSN|WEBHOOK|CONNECTION_STRING)S?(?:_|$)"
)
_NON_SECRET_VARIABLE = re.compile(
    r"_(?:FILE|PATH|DIR|SOCK|NAME|TYPE|MODE|METHOD|LIMIT|BUDGET|USER|USERNAME|HOST|DOMAIN|ENDPOINT)$"
    r"|(?:AUTH|TOKEN|REQUEST)_UR[LI]$|PUBLIC|MAX_|^PWD$"
)
_TRIVIAL_VALUE = re.compile(
    r"(?i)disabled|required|optional|password|placeholder|changeme|undefined|anything|postgres|redacted"
    r"|not[-_ ]?(?:set|used|needed|required)"
)


class SecretKind(Enum):
    """How strongly a name indicates that its value is a secret."""

    PASSWORD = auto()
    """Any value is treated as a secret."""
    SECRET = auto()
    AMBIGUOUS = auto()
    """Often a currency, status or directory. The value is a secret only if it is long and not a plain word.
    """


NAME_SUFFIX = r"(?:[_-]?(?:\d{1,2}|base|data|value|string|prod|production|staging|dev|confirmation))?"
"""An optional suffix after the keyword in a name, as in `SECRET_KEY_BASE` and `API_KEY_2`."""

_NAME_PATTERN_SOURCES = {
    SecretKind.PASSWORD: r"(?i:(?<!no)(?<!no-)pass(?:word|wd|phrase)|(?<!old)pwd"
    r"|(?:db|admin|root|user|smtp|mail|ftp|ssh|sql|redis|proxy|auth|store|key|require|default)[_-]?pass)",
    SecretKind.SECRET: r"(?i:secret|^--token|(?:api|access|secret|private"
    r"|signing|encryption|subscription)[_-]?key"
    r"|(?:api|access|auth|refresh|session|bearer|bot|private|security|github|(?<![a-z])id)[_-]?token)",
    SecretKind.AMBIGUOUS: r"(?i:^-*(?:token|_?auth|pass|credentials?)|authorization|cookie"
    r"|sharedaccesssignature"
    r"|(?:account|app|auth|admin|client|consumer|functions|license|master|service|storage)[_-]?key"
    r"|(?:admin|app|deploy|gitlab|hf|jwt|npm|personal|registry|service|slack|vault)[_-]?token)"
    r"|[A-Z\d]_(?:TOKEN|KEY|PASS|AUTH)",
}
_NAME_PATTERNS = {
    kind: re.compile(f"(?:{names})(?i:{NAME_SUFFIX})$") for kind, names in _NAME_PATTERN_SOURCES.items()
}
_NON_CREDENTIAL_NAME = re.compile(
    r"(?:PUBLIC|CACHE|SORT|PARTITION|PRIMARY|IDEMPOTENCY|OBJECT|GPG|NEXT|PAGE)_[KT]"
)
_PLACEHOLDER_VALUE = re.compile(
    r"(?i)(?:\w+ )?(?:\[REDACTED.*|<.*>|\$?\{.*\}|\$\(.*|(?-i:\$[A-Z_][A-Z_\d]*)|\*+|none|null|true|false|)"
)
_PLAIN_WORDS = re.compile(r"_?[A-Za-z]{2,14}(?:[ _.:-][A-Za-z]{1,14})+|(?:[A-Z][a-z]{2,14}){2,}")
_LETTERS_AND_DIGITS = re.compile(r"(?=.*[a-z])(?=.*\d)")
_PATH_PREFIX = re.compile(r"[/~]|[A-Za-z]:[\\/]")


def format_placeholder(secret: str) -> str:
    """Return a placeholder with a 4-digit hash, which distinguishes secrets but cannot identify one."""
    return f"[REDACTED:{hashlib.sha256(secret.encode(errors='replace')).hexdigest()[:4]}]"


def find_environment_secrets(environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield `(variable name, secret)` for each secret in `environment`."""
    for name, value in sorted(environment.items()):
        full_values = [value.strip()] if is_secret_variable(name, value) else []
        for secret in (*full_values, *re.findall(URL_PASSWORD, value)):
            if is_redactable(secret):
                yield name, secret


def is_redactable(secret: str) -> bool:
    """Return whether `secret` is distinctive enough to be replaced wherever it occurs."""
    return len(secret) >= MIN_SECRET_LENGTH and not _TRIVIAL_VALUE.fullmatch(secret)


@lru_cache(maxsize=4096)
def classify_name(name: str) -> SecretKind | None:
    if _NON_CREDENTIAL_NAME.search(name):
        return None
    return next((kind for kind, names in _NAME_PATTERNS.items() if names.search(name)), None)


def is_secret_value(name: str, value: str) -> bool:
    """Return whether `value` is a secret when stored under `name`."""
    kind = classify_name(name)
    if kind is None or is_placeholder(value) or (name.lower() == "pwd" and _PATH_PREFIX.match(value)):
        return False
    if kind is SecretKind.AMBIGUOUS:
        if name.lower().endswith(("_key", "auth", "pass", "credentials")) and _PLAIN_WORDS.fullmatch(value):
            return False
        min_length = MIN_SECRET_LENGTH if name.lower().endswith("pass") else 12
        return any(
            len(word) >= (min_length if _LETTERS_AND_DIGITS.match(word) else 16) for word in value.split()
        )
    return kind is SecretKind.PASSWORD or len(value) >= 6


def is_secret_field(key: object, value: object) -> bool:
    """Return whether the JSON field `key` has a string or integer `value` that is a secret."""
    return type(value) in (str, int) and is_secret_value(str(key), str(value))


def is_placeholder(value: str) -> bool:
    """Return whether `value` is a placeholder, such as `${TOKEN}`, `<your key>` or `****`."""
    return bool(_PLACEHOLDER_VALUE.fullmatch(value))


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether the environment variable or header `name` holds a secret `value`."""
    name = name.upper().replace("-", "_")
    if _NON_SECRET_VARIABLE.search(name):
        return False
    is_word = re.fullmatch(r"[A-Za-z._ -]{0,15}", value)
    return bool(_SECRET_VARIABLE.search(name) or (_AMBIGUOUS_VARIABLE.search(name) and not is_word))


# One pattern per keyword: a literal prefix is searched much faster than an alternation.
_NAME_ENDINGS = {
    keyword: re.compile(rf"{keyword}{suffix}{NAME_SUFFIX}(?![\w-])")
    for keyword, suffix in {
        "pass": "(?:word|wd|phrase)?",
        "pwd": "",
        "secret": "",
        "key": "",
        "token": "",
        "auth": "(?:orization)?",
        "cookie": "",
        "credential": "s?",
        "sig": "(?:nature)?(?==)",
    }.items()
}
_REVERSED_NAME = re.compile(r"(?:(?![nrt]\\)[\w-])*")
_MAX_NAME_LENGTH = 80
_MAX_PREFIX_LENGTH = 200

_QUOTE = r"""(?:\\*+["'])"""
_SPACE = r"(?:\s|\\+[nrt]){0,80}+"
_LINE_END = r"(?:\r?\n|\\+[rn])"
_VALUE = r"""(?:
    "(?P<double>(?:[^"\\\n]|\\.){1,4096}+)" | '(?P<single>[^'\n]{1,4096}+)'
    | \\+"(?P<escaped>[^"\\\n]{1,4096}+)\\+"
    | (?P<bare>[\w+/%~!@\#$*.-](?:[\w+/%~!@\#$*.^?-]|&(?![\w.;-]{1,40}=|&)|[:=](?=\w)){3,4096}+=*+)(?![(\[])
)"""


def _compile_verbose(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.VERBOSE | re.IGNORECASE)


_ASSIGNMENT = _compile_verbose(
    rf"""(?:{_QUOTE}\]?|\*\*|`)? [ \t]{{0,40}}+ (?::=|=>|:\*\*|[:=]) [ \t]{{0,40}}+
    (?:[|>][+-]?{_LINE_END}{_SPACE}|`)? {_VALUE}"""
)
_BRACED_VALUE = _compile_verbose(r"=\{(?P<braced>[^{}\s]{1,256}+)\};")
_NEXT_WORD = _compile_verbose(
    rf"(?:{_QUOTE},{_SPACE}(?={_QUOTE}) | {_QUOTE}?{_LINE_END}{_SPACE}-[ ] | [ \t]{{1,8}}+) (?!-){_VALUE}"
)
_PROSE_VALUE = _compile_verbose(rf"[ ](?:is|was|to):?[ ][`*]{{0,2}}{_VALUE}")
_XML_ELEMENT_TEXT = _compile_verbose(
    rf"""(?:[ ][^<>]{{0,200}}+|{_QUOTE})?> {_SPACE} (?:<!\[CDATA\[|<value>)?
    (?P<text>[^<\n\\]{{0,4096}}?[^<\s\\]) {_SPACE} (?:\]\]>|<\\?/)"""
)
_VALUE_KEY = rf"{_QUOTE}?(?:parameter|string)?_?value{_QUOTE}?[ ]{{0,40}}+[:=]{_SPACE}"
_OTHER_FIELDS = rf"""(?:{_QUOTE}?(?!name|key)\w{{1,40}}+{_QUOTE}? [ ]?[:=][ ]?
    {_QUOTE}?[\w ]{{0,60}}?{_QUOTE}? [,\n ]{_SPACE}){{0,2}}?"""
_VALUE_AFTER = _compile_verbose(
    rf"{_QUOTE}?,?{_SPACE}{_OTHER_FIELDS}{_VALUE_KEY}(?:\{{{_SPACE}{_VALUE_KEY})?{_VALUE}"
)
_XML_SIBLING_VALUE = _compile_verbose(
    rf"</\w{{1,20}}>{_SPACE}<(?:value|string)>(?P<text>[^<\n]{{1,4096}}+)</"
)
_NAME_KEY = rf"""{_QUOTE}?(?:name|key|field|header|variable){_QUOTE}? [ ]{{0,40}}+[:=>][ ]?
    {_QUOTE}?(?:[\w.:/-]*[.:/])?\Z"""
_AFTER_NAME_KEY = _compile_verbose(_NAME_KEY)
_VALUE_BEFORE = _compile_verbose(rf"{_VALUE_KEY}{_VALUE},?{_SPACE}{_NAME_KEY}")
_AUTHORIZATION_SCHEME = _compile_verbose(
    rf"""{_QUOTE}?\]?[ ]?[:=,][ ]?\[?{_QUOTE}?
    (?:basic[ ](?=[a-z\d+/]*(?-i:[\dA-Z=]))
    |(?:bearer|token|api-?key|key|bot|ssws|oauth|ntlm|negotiate)[ ](?=\S{{12}}|[a-z]*\d)
    |[\w-]{{2,30}}+[ ](?=[\w.~+/:=-]{{16}})(?=[a-z_.=:-]*\d|[a-z]*:))
    (?P<token>(?:token=)?[\w.~+/:-]{{8,4096}}+=*+)"""
)
_AUTHORIZATION_SIGNATURE = _compile_verbose(
    rf"""{_QUOTE}?:(?:(?!{_LINE_END}).){{1,400}}? [ ,](?:oauth_)?(?:signature|response)={_QUOTE}?
    (?P<token>[\w+/%]{{12,512}}+=*+)"""
)
_COOKIES = _compile_verbose(
    r":[ ]?(?P<cookies>[\w.-]{1,80}+=[^\s\"'\\;]*+(?:;[ ]?[\w.-]{1,80}+=[^\s\"'\\;]*+){0,50}+)"
)
_CREDENTIALS_TUPLE = _compile_verbose(
    rf"[ ]?=?[ ]?\({_QUOTE}[^\"'\n]{{0,128}}+[\"'],[ ]?(?={_QUOTE}){_VALUE}\)"
)
_QUERY_VALUE = re.compile(r"=((?=[A-Za-z_-]*[\d%]|[A-Za-z]{16})[\w%+/.~-]{12,4096}+=*+)")
_QUERY_NAME = re.compile(r"(?i)(?:x-\w+-)?(?:sig|signature|key|token|auth)")

_XML_TAG_START = re.compile(r"<(?:[\w.-]{1,40}[:.])?\Z")
_SETTER_COMMAND = re.compile(r"(?:(?:\b|\\n)(?:ENV|setx?|setenv|login \S{1,80})|(?:^|\n|\\n)(?=\Z))\s*\Z")
_PROSE_END = re.compile(r"(?<!\\)(?<!\bexport)(?<!\bset)[A-Za-z] \Z")
_SETTING_END = re.compile(rf"[ \t]*(?:{_LINE_END}|\Z|#|{_QUOTE}|[|&>] |&& )| +--?\w")
_NON_SECRET_WORD = re.compile(
    r"""(?ix) required|optional|missing|invalid|incorrect|wrong|correct|valid|expired|changed|updated
    |unchanged|reset|enabled|disabled|hidden|masked|redacted|encrypted|hashed|unknown|undefined|empty|unset
    |present|provided|accepted|rejected|denied|failed|success\w*|verified|configured|generated|default
    |protected|string\w*|secretstr|bytes|boolean|integer|number|object|varchar|value|prompt|example
    |placeholder|pass(?:word|wd|phrase)|secret|token|api-?key|credentials?|argument|option|parameter|instead
    |not[-_]?(?:set|used|needed|required)|your[_-].*|x+|\.+"""
)
_CODE_EXPRESSION = re.compile(
    r"[A-Za-z_]+(?:\??\.[A-Za-z_]+)+\d?|\$[A-Za-z_]+|[~.]*/[a-z_./-]+|[A-Z]+(?:_[A-Z]+)+"
    r"|(?:Get|Read|New|ConvertTo)-[A-Za-z]+"
    r"|(?=.*_)[a-z_]*(?:pass|pwd|secret|key|token)[a-z_]*|[A-Za-z][a-z]+(?:[A-Z][a-z]+)*(?:Password|Secret|Key|Token)"
)


def find_secrets_by_name(text: str) -> Iterator[TextRange]:
    # Lowercasing this character produces two code points, which would shift later offsets.
    """Yield the range of each value in `text` that is assigned to a secret name."""
    lowered = text.replace("İ", "I").lower()
    for keyword in filter(lowered.__contains__, _NAME_ENDINGS):
        end = 0
        while match := _NAME_ENDINGS[keyword].search(lowered, end):
            end = match.end()
            name = _REVERSED_NAME.findall(text[max(0, end - _MAX_NAME_LENGTH) : end][::-1])[0][::-1]
            start = end - len(name)
            if secret_range := _find_query_secret(text, name, start) or (
                classify_name(name) and _find_value_range(text, name, start)
            ):
                yield secret_range
                end = max(end, secret_range[1])


def _find_query_secret(text: str, name: str, start: int) -> TextRange | None:
    """Return the range of the value of `name`, if it is a credential parameter in a URL query."""
    if (name == "sig" or text.endswith(("?", "&", "&amp;", "\\"), 0, start)) and _QUERY_NAME.fullmatch(
        name.removeprefix("u0026")
    ):
        match = _QUERY_VALUE.match(text, start + len(name))
        return match.span(1) if match else None
    return None


def _find_value_range(text: str, name: str, start: int) -> TextRange | None:
    prefix, end = text[max(0, start - _MAX_PREFIX_LENGTH) : start], start + len(name)
    if name.lower().endswith("authorization") and (
        match := _AUTHORIZATION_SIGNATURE.match(text, end) or _AUTHORIZATION_SCHEME.match(text, end)
    ):
        return match.span("token") if _may_be_secret(match["token"]) else None
    if name.lower().endswith("auth") and (match := _CREDENTIALS_TUPLE.match(text, end)):
        return _get_secret_range("password", match)
    if name.lower().endswith("cookie") and (match := _COOKIES.match(text, end)):
        return _get_secret_range(name, match)
    if match := _BRACED_VALUE.match(text, end):
        return _get_secret_range(name, match) if _may_be_secret(_get_matched_value(match)) else None
    if match := _ASSIGNMENT.match(text, end):
        return _get_secret_range(name, match) if _is_secret_assignment(name, match, prefix) else None
    if _XML_TAG_START.search(prefix[-44:]):
        return _get_secret_range(name, _XML_ELEMENT_TEXT.match(text, end))
    if _AFTER_NAME_KEY.search(prefix[-100:]):
        pair = (
            _VALUE_AFTER.match(text, end)
            or _XML_SIBLING_VALUE.match(text, end)
            or _XML_ELEMENT_TEXT.match(text, end)
        )
        return _get_secret_range(name, pair or _VALUE_BEFORE.search(text, start - len(prefix), start))
    return _find_next_word_secret(text, name, end, prefix)


def _find_next_word_secret(text: str, name: str, end: int, prefix: str) -> TextRange | None:
    """Find a secret in the word after `name`: `--token X`, `ENV API_KEY X`, `PASSWORD 'X'`,
    "password is X".
    """
    if match := _PROSE_VALUE.match(text, end):
        return _get_secret_range(name, match) if _is_random(_get_matched_value(match)) else None
    if not (match := _NEXT_WORD.match(text, end)):
        return None
    if name.startswith("-"):
        is_secret = not match["bare"] or _is_random(match["bare"]) or _is_last_word(match)
    elif text[end] not in " \t":
        # As in `define("DB_PASSWORD", "X")`. In a list of names, the next one has few digits.
        is_secret = prefix.endswith(("(", "["), 0, len(prefix.rstrip("\\\"'"))) and bool(
            re.search(r"\d.*\d.*\d", _get_matched_value(match))
        )
    elif name == "requirepass" or (name == "PASSWORD" and match["single"]):
        is_secret = True
    else:
        is_secret = (_is_random(_get_matched_value(match)) or len(_get_matched_value(match)) >= 16) and bool(
            _SETTER_COMMAND.search(prefix)
        )
    return _get_secret_range(name, match) if is_secret else None


def _is_secret_assignment(name: str, match: re.Match[str], prefix: str) -> bool:
    """Return whether `match` assigns a secret, as opposed to `password: required` or `api_key=self.key`."""
    value, operator = match["bare"], match.string[match.start() : match.start(match.lastgroup or 0)]
    if not value:
        # In `input("Password: ")`, the quote closes a string literal.
        return operator[0] in "\\\"'" or not _get_matched_value(match).startswith((" ", ")", ","))
    if operator == "=" and name.isupper():
        return not _NON_SECRET_WORD.fullmatch(value) and not value.startswith(("os.", "self.", "settings."))
    if len(value) < 6 or not _may_be_secret(value):
        return False
    if re.search(r"\d", value):
        return True
    if classify_name(name) is not SecretKind.PASSWORD and re.fullmatch(r"[a-z]+(?:[_-][a-z]+)+", value):
        return False
    if operator == "=":
        return not match.string.startswith((",", ")"), match.end())
    return _is_last_word(match) and (len(value) >= 15 or not _PROSE_END.search(prefix))


def _is_last_word(match: re.Match[str]) -> bool:
    """Return whether the unquoted value in `match` ends its line or command, or is too long for prose."""
    value = match["bare"]
    is_last = len(value) >= 15 or _SETTING_END.match(match.string, match.end())
    return bool(is_last) and len(value) >= 6 and _may_be_secret(value) and not value.isupper()


def _may_be_secret(value: str) -> bool:
    word = value.rstrip(".!?*") or value
    return not (_NON_SECRET_WORD.fullmatch(word) or _CODE_EXPRESSION.fullmatch(word))


def _is_random(value: str) -> bool:
    """Return whether `value` has a digit and is not a phrase such as `8-character` or `base64-encoded`."""
    return bool(re.fullmatch(r"(?=.*\d)(?!.*-[a-z]+\.?$)\S{6,}", value)) and _may_be_secret(value)


def _get_matched_value(match: re.Match[str]) -> str:
    return match[match.lastgroup or 0]


def _get_secret_range(name: str, match: re.Match[str] | None) -> TextRange | None:
    if not match or not is_secret_value(name, _get_matched_value(match)):
        return None
    return match.span(match.lastgroup or 0)
