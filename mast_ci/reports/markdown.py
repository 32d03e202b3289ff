"""Escapes arbitrary text so that Markdown displays it literally.

Escapes are character references and `<code>` tags, which behave identically in a paragraph, a table cell and
an HTML block, so a value is safe anywhere in a template. GitHub and GitLab detect mentions and issue
references after decoding escapes, and skip only code, so such words are rendered as code.
"""

import re

from mast_ci.reports.sanitize import sanitize_line, strip_unprintable
from mast_ci.wording import truncate

MARKER_PREFIX = "<!-- mast-ci"
_MAX_TEXT_LENGTH = 1500
MAX_CODE_LENGTH = 200
_MAX_QUOTE_LENGTH = 500
_MAX_COMMAND_LENGTH = 2000
_MAX_BLOCK_LENGTH = 4000

CODE_SPAN_PATTERN = re.compile(r"`([^`]+)`")
_HTTP_URL_PATTERN = re.compile(r"https?://[\w.:/%?=&#~+-]+")
_AUTOLINK_PATTERN = re.compile(r"@|[#~]\w|[!%&]\d|://|www\.|GH-\d|:[\w+-]+:|::", re.IGNORECASE)
_SYNTAX_PATTERN = re.compile(r"[\\`*\[\]<>&|~@#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
_WHITESPACE_PATTERN = re.compile(r"\s+")
_BLOCK_START_PATTERN = re.compile(r"^ ?(?:[-+=/:]|\d+[.)](?= |$))")
_SAFE_CODE_PATTERN = re.compile(r"[\w .,:;=/+*'\"(){}-]+")
_NAMED_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


class EscapedMarkdown(str):
    """A string that is already escaped and must not be escaped again."""


def _to_character_reference(character: str) -> str:
    return _NAMED_ENTITIES.get(character) or f"&#{ord(character)};"


def _escape_syntax(text: str) -> str:
    return _SYNTAX_PATTERN.sub(lambda match: _to_character_reference(match[0]), text)


def _wrap_in_code_tag(text: str) -> str:
    # GitHub links e-mail addresses even between tags, unless a tag splits them.
    return "<code>" + re.sub(r"(?<=\S)&#64;", "<wbr>&#64;", _escape_syntax(text)) + "</code>"


def _escape_prose(text: str) -> str:
    # Two bare dollar signs would start a math expression.
    return " ".join(
        _wrap_in_code_tag(word)
        if _AUTOLINK_PATTERN.search(word)
        else _escape_syntax(word).replace("&#36;", "<span>$</span>")
        for word in text.split(" ")
    )


def _build_fence(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _neutralize_marker(text: str) -> str:
    return text.replace(MARKER_PREFIX, MARKER_PREFIX.replace("--", "- -"))


def format_code_tag(value: object) -> EscapedMarkdown:
    """Format `value` as a `<code>` element, for contexts that ignore backticks, such as `<summary>`."""
    return EscapedMarkdown(_wrap_in_code_tag(sanitize_line(str(value), MAX_CODE_LENGTH)))


def format_code(value: object) -> EscapedMarkdown:
    text = sanitize_line(str(value), MAX_CODE_LENGTH)
    if _SAFE_CODE_PATTERN.fullmatch(text) and not _AUTOLINK_PATTERN.search(text):
        return EscapedMarkdown(f"`{text}`")
    return format_code_tag(text)


def escape_text(value: object) -> EscapedMarkdown:
    """Escape `value` as one line in which only backtick code spans keep their meaning.

    The template environment applies this to every expression.
    """
    if isinstance(value, EscapedMarkdown):
        return value
    text = _WHITESPACE_PATTERN.sub(" ", strip_unprintable("" if value is None else str(value)))
    parts = CODE_SPAN_PATTERN.split(truncate(text, _MAX_TEXT_LENGTH))
    line = "".join(
        format_code(part) if index % 2 else _escape_prose(part) for index, part in enumerate(parts)
    )
    return EscapedMarkdown(
        _BLOCK_START_PATTERN.sub(lambda match: match[0][:-1] + _to_character_reference(match[0][-1]), line)
    )


def format_quote(value: object) -> EscapedMarkdown:
    """Format `value` as a verbatim block quote. The result must be on its own line."""
    text = _neutralize_marker(sanitize_line(str(value), _MAX_QUOTE_LENGTH))
    fence = _build_fence(text, 1)
    return EscapedMarkdown(f"> {fence} {text} {fence}")


def format_command(value: object) -> EscapedMarkdown:
    """Format `value` as a fenced shell block. The result must be on its own lines."""
    if len(strip_unprintable(str(value))) > _MAX_COMMAND_LENGTH:
        return EscapedMarkdown("The command is too long to show. It is in `results.json`.")
    return format_code_block(value, "sh")


def format_code_block(value: object, language: str = "text") -> EscapedMarkdown:
    """Format `value` as a fenced code block in `language`. The result must be on its own lines."""
    text = _neutralize_marker(truncate(strip_unprintable(str(value)), _MAX_BLOCK_LENGTH))
    fence = _build_fence(text, 3)
    # GitLab parses a line that starts with a slash as a quick action.
    return EscapedMarkdown(f"{fence}{language}\n{re.sub('(?m)^/', ' /', text)}\n{fence}")


def sanitize_url(url: str | None) -> str | None:
    """Return `url` if it is an HTTP(S) URL that is safe to link to, otherwise None."""
    return url if url and _HTTP_URL_PATTERN.fullmatch(url) else None


def format_link(label: object, url: str | None) -> EscapedMarkdown:
    return EscapedMarkdown(f"[{escape_text(label)}]({url})") if sanitize_url(url) else escape_text(label)
