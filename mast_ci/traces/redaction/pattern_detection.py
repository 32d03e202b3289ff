"""Detection of secrets by their format, or by their position in a URL or command line."""

import re
import string
from collections.abc import Iterator
from functools import cache

from mast_ci.traces.redaction.name_detection import URL_PASSWORD, TextRange, is_placeholder

_PLAIN_PREFIXES = """hf_ gsk_ xai- r8_ pplx- npm_ ntn_ sbp_ lin_api_ dop_v1_ doo_v1_ shpat_ shpss_ shpca_"""
_MIXED_PREFIXES = """
    glpat- gldt- glrt- glptt- glcbt- glsa_ ya29. hvs. GOCSPX- ATATT3 lsv2_pt_ lsv2_sk_ nvapi- tvly- pcsk_
    dckr_pat_ sntrys_ sntryu_ sq0csp- sq0atp- sb_secret_ xapp-1- AGE-SECRET-KEY-1
"""
_TOKEN_PATTERNS = {
    "sk-": r"sk-(?=[\w-]{0,80}[\dA-Z]|[a-z]{20})[\w-]{20,}",
    "k_live_": r"[sr]k_live_\w{16,}",
    "k_test_": r"[sr]k_test_\w{16,}",
    "whsec_": r"whsec_\w{24,}",
    "gh": r"gh[pousr]_\w{30,}",
    "github_pat_": r"github_pat_\w{22,}",
    "xox": r"xox[a-z]-[\w-]{10,}",
    "AKIA": r"AKIA[A-Z0-9]{16}\b",
    "ASIA": r"ASIA(?=[A-Z]{0,15}\d)[A-Z0-9]{16}\b",
    "AIza": r"AIza[\w-]{35}",
    "SG.": r"SG\.[\w-]{22}\.[\w-]{43}",
    "dapi": r"dapi[a-f\d]{32}",
    "pypi-": r"pypi-AgE[\w-]{30,}",
    "eyJ": r"(?<![_-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*",
    **{prefix: prefix + r"[A-Za-z0-9]{30,}" for prefix in _PLAIN_PREFIXES.split()},
    **{prefix: re.escape(prefix) + r"[\w-]{20,}" for prefix in _MIXED_PREFIXES.split()},
}
"""Patterns keyed by a required substring, which serves as a fast prefilter."""

# A token starts a word, or follows an escape such as "\n" or "%20".
_TOKEN_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_TOKEN_CHARACTERS = f"{string.ascii_letters}{string.digits}_.-".encode()
_MASK_TABLE = bytes(ord("x" if byte in _TOKEN_CHARACTERS else " ") for byte in range(256))
_SHORTEST_TOKEN = b"x" * 15

_SQL_TEXT = r"\\*['\"](?!\[REDACTED)([^'\"\\\n]{1,256})\\*['\"]"
_CONTEXT_PATTERNS = {
    "PRIVATE KEY": r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    r"(?=[\s\\rn]{0,20}(?:[\w+/]{12}|Proc-Type|Version))(?:[\w\s+/=\\:,.]|-(?!----))*+"
    r"(?:-----END [A-Z ]{0,40}-----)?)",
    "earer ": r"[Bb]earer ((?=[\w.~+/-]{0,40}\d|[\w.~+/-]{24})[\w.~+/-]{8,}=*)",
    "IDENTIFIED ": rf"IDENTIFIED (?:WITH \w{{1,40}} )?BY {_SQL_TEXT}",
    "identified by": rf"(?:\b|\\n)(?:user|grant) [^\n]{{1,200}}? identified by {_SQL_TEXT}(?=;)",
}
_URL_PATTERNS = {
    "@": URL_PASSWORD,
    "hooks.slack.com/": r"hooks\.slack\.com/services/([\w/]{20,})",
    "/api/webhooks/": r"/api/webhooks/\d{15,22}/([\w-]{30,})",
    "api.telegram.org/": r"api\.telegram\.org/bot(\d{6,12}:[\w-]{30,})",
}

# Separates command-line arguments, including those in a JSON or Python list that spans lines.
_ARGUMENT_SEPARATOR = r"(?:\\*[\"'],\s{0,40}+|[ ]{1,8}+)"
_ARGUMENT = r"""(?:\\*"([^"\\\n]{1,256}+)\\*"|'([^'\n]{1,256}+)'|([^\s"'`\\;|&<>-][^\s"'`\\;|<>]{0,256}+))"""
_USER_AND_PASSWORD = r"""\\*["']?[^\s:"'\\]{0,128}+:(?!//)([^\s"'`\\;|]{1,256}+)"""
_OPTION_START = re.compile(r"""-(?<=[\s"']-)(?:[pPuUaw]|-(?:user|proxy-user|auth)\b)""")
_PASSWORD_OPTIONS = (
    (
        r"curl|https?|xh",
        rf"(?:-[uUa]{_ARGUMENT_SEPARATOR}?|--(?:user|proxy-user|auth)(?:=|{_ARGUMENT_SEPARATOR})){_USER_AND_PASSWORD}",
    ),
    (r"mysql\w{0,8}|mariadb[\w-]{0,8}|7z", rf"-p(?![\"'][,\]]){_ARGUMENT}"),
    (
        r"sshpass(?=\W{1,8}$)|mongo(?:sh|dump|restore|export|import)?"
        r"|(?:docker|podman|az|oc|cf|registry|skopeo|oras)\W{1,6}login",
        rf"-p{_ARGUMENT_SEPARATOR}?{_ARGUMENT}",
    ),
    (r"redis-cli", rf"-a{_ARGUMENT_SEPARATOR}{_ARGUMENT}"),
    (r"sqlcmd|bcp|mosquitto_[ps]ub|(?<!\.)(?:un)?zip", rf"-P{_ARGUMENT_SEPARATOR}{_ARGUMENT}"),
    (r"ldap(?:search|add|modify|delete|whoami)", rf"-w{_ARGUMENT_SEPARATOR}{_ARGUMENT}"),
    (r"openssl", rf"-pass(?:in|out|word)?{_ARGUMENT_SEPARATOR}pass:{_ARGUMENT}"),
)
"""Programs and their short password options. In other programs, `-p` means port or parent."""
_REST_OF_COMMAND = r"(?=[ \"'\\])(?:\\\n|\\{2,}+n|(?!\\n| [|&] | &&|; )[^\n])*+\Z"
_PIPED_PASSWORD = rf"echo (?:-n )?{_ARGUMENT} ?\|[^\n|]{{0,200}}--password-stdin"
_MAX_COMMAND_LENGTH = 400

# Compiled on demand: most patterns are rarely needed, and compiling all would delay every command.
_compile_cached = cache(re.compile)


def find_secrets_by_pattern(text: str) -> Iterator[TextRange]:
    """Yield the range of each token, private key or password in `text` that matches a known pattern."""
    if _SHORTEST_TOKEN in (mask := text.encode("ascii", "replace").translate(_MASK_TABLE)):
        yield from _find_tokens(text, mask)
    for patterns in (_CONTEXT_PATTERNS, _URL_PATTERNS) if "/" in text else (_CONTEXT_PATTERNS,):
        for substring in filter(text.__contains__, patterns):
            yield from (match.span(1) for match in _compile_cached(patterns[substring]).finditer(text))
    if "-" in text:
        yield from _find_command_passwords(text)
        if "--password-stdin" in text:
            piped_matches = _compile_cached(_PIPED_PASSWORD).finditer(text)
            yield from (
                piped_match.span(piped_match.lastindex or 0)
                for piped_match in piped_matches
                if not is_placeholder(piped_match[piped_match.lastindex or 0])
            )


def _find_tokens(text: str, mask: bytes) -> Iterator[TextRange]:
    """Yield the ranges of API tokens in `text`, searching only the long words that `mask` marks."""
    end = 0
    while (start := mask.find(_SHORTEST_TOKEN, end)) >= 0:
        end = mask.find(b" ", start) % (len(mask) + 1)
        if _compile_token_prefixes().search(text, start, end):
            for substring in filter(text[start:end].__contains__, _TOKEN_PATTERNS):
                matches = _compile_cached(_TOKEN_START + _TOKEN_PATTERNS[substring]).finditer(
                    text, start, end
                )
                yield from (match.span() for match in matches)


@cache
def _compile_token_prefixes() -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, _TOKEN_PATTERNS)))


def _find_command_passwords(text: str) -> Iterator[TextRange]:
    for option in _OPTION_START.finditer(text):
        start = option.start()
        for programs, option_pattern in _PASSWORD_OPTIONS:
            match = _compile_cached(option_pattern).match(text, start)
            if match and not is_placeholder(match[match.lastindex or 0]):
                command = _compile_cached(rf"(?:\b|(?<=\\n))(?:{programs}){_REST_OF_COMMAND}")
                if command.search(text, max(0, start - _MAX_COMMAND_LENGTH), start):
                    yield match.span(match.lastindex or 0)
