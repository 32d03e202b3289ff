"""Matches tool names against the patterns of stubs, denials and contracts, server prefixes included.

An MCP client offers the tool `delete_order` of the server `shop` as `mcp__shop__delete_order`,
`shop.delete_order` or `shop_delete_order`. The last form is ambiguous: `undo_delete_order` is another tool.
"""

import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from itertools import islice

_MAX_PREFIX_PARTS = 6
_EXPLICIT_SEPARATOR = re.compile(r"__|[./:]")
_WORD_SEPARATOR = re.compile(r"(?<=[^\W_])[_-](?=[^\W_])")
_WORD = re.compile(r"[A-Z]?[a-z\d]+|[A-Z]+(?![a-z])")
_VERBS = frozenset(
    """
    abort accept add analyze append apply approve archive ask assign block book browse build buy calculate
    call cancel change charge check clear close commit compare compute confirm convert copy count create
    delete deploy describe disable download draft drop edit enable escalate estimate evaluate exec execute
    explain export extract fetch find forward generate get grant import insert inspect install invite issue
    kill list load lock log look lookup make mark merge modify move notify open pay place plan post prepare
    preview process propose publish purge push put query queue read record refund reject remove rename reply
    request reserve reset resolve restart restore retrieve retry revert review revoke rollback run save
    schedule search select send set show simulate start stop submit suggest summarize sync test track
    transfer undo unlock update upload upsert validate verify view write
    """.split()  # noqa: SIM905
)
_QUALIFIERS = frozenset(
    {"can", "is", "has", "should", "no", "not", "un", "dry", "soft", "bulk", "batch", "fake", "mock"}
)
"""Words that, like a verb, change what the rest of a name means. A server prefix contains neither."""


def matches_tool_name(
    name: str, pattern: str, offered: Collection[str] = (), server: str | None = None
) -> bool:
    """Return whether `pattern` matches the tool `name`, with or without its server prefix, ignoring case.

    `offered` holds the names of the run's tools, if known. `server` is the MCP server whose own, unprefixed
    name for the tool is `name`. A bare `*` excludes the final-answer tools of frameworks.
    """
    if pattern == "*":
        return not name.startswith(("final_answer", "final_result"))
    if not server and pattern.isidentifier() and not name.lower().endswith(pattern.lower()):
        return False
    aliases = _list_prefixed_names(name, server) if server else list_unprefixed_names(name, offered)
    return any(fnmatchcase(alias.lower(), pattern.lower()) for alias in (name, *aliases))


def _list_prefixed_names(name: str, server: str) -> Iterator[str]:
    """Yield the names under which MCP clients offer the tool `name` of `server`."""
    for separator in ("__", "_", "-", ".", "/", ":"):
        for alias in (f"{server}{separator}{name}", f"mcp{separator}{server}{separator}{name}"):
            yield from (alias, re.sub(r"\W", "_", alias))


def list_unprefixed_names(name: str, offered: Collection[str]) -> Iterator[str]:
    """Yield `name` without each of its possible server prefixes."""
    yield from (
        name[separator.end() :] for separator in islice(_EXPLICIT_SEPARATOR.finditer(name), _MAX_PREFIX_PARTS)
    )
    if _EXPLICIT_SEPARATOR.search(name):
        return
    for separator in islice(_WORD_SEPARATOR.finditer(name), _MAX_PREFIX_PARTS):
        prefix, remainder = name[: separator.end()], name[separator.end() :]
        if any(word in _VERBS or word in _QUALIFIERS for word in split_tool_name(prefix)):
            return
        words = split_tool_name(remainder)
        if remainder not in offered and (
            (len(words) > 1 and words[0] in _VERBS)
            or any(other != name and other.startswith(prefix) for other in offered)
        ):
            yield remainder


def is_verb(word: str) -> bool:
    """Return whether the lowercase `word` is a verb that is common in tool names."""
    return word in _VERBS


def split_tool_name(name: str) -> list[str]:
    """Return the lowercase words of `name`, which may be in snake, kebab or camel case."""
    return [word.lower() for word in _WORD.findall(name)]
