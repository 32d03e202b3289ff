"""Detects an unlisted tool that may be a stubbed or denied one: misspelled in `tools`, or renamed."""

import re
from collections.abc import Collection, Iterator, Mapping, Set
from difflib import SequenceMatcher

from mast_ci.config.tool_names import is_verb, list_unprefixed_names, matches_tool_name, split_tool_name
from mast_ci.config.tool_policy import WITHHELD_CALL, ToolCallResolution, ToolPolicy
from mast_ci.config.tools import ToolSettings, get_intercepted_patterns, resolve_tool_settings
from mast_ci.proxy.sources import RequestRejectedError
from mast_ci.wording import format_names

_MIN_SIMILARITY = 0.8
_MAX_NAME_LENGTH = 128


def resolve_guarded_call(
    policy: ToolPolicy,
    name: str,
    arguments: object,
    offered: Collection[str],
    served: Collection[tuple[str, str]] = (),
) -> ToolCallResolution:
    """Resolve a call like `policy.resolve_call`, and stop one that may be an alias of an intercepted tool.

    `served` holds the (server, name) of each tool behind the MCP proxy. Their patterns count as matched.
    Raises `RequestRejectedError` if the trial's own `tools` needs a correction.
    """
    resolution = policy.resolve_call(name, arguments, offered)
    # A bare `*` excludes exactly the final-answer tools, which have no side effect.
    if resolution.action != "run" or not matches_tool_name(name, "*"):
        return resolution
    offered = [
        *offered,
        *(
            pattern
            for pattern in policy.intercepted_patterns
            if any(matches_tool_name(tool, pattern, server=server) for server, tool in served)
        ),
    ]
    if aliases := sorted(set(_find_names_in_other_commit(policy, name, offered))):
        resolution = policy.resolve_call(aliases[0], arguments)
        return resolution if resolution.action == "stub" and len(aliases) == 1 else WITHHELD_CALL
    is_listed = any(pattern != "*" and matches_tool_name(name, pattern, offered) for pattern in policy.tools)
    if not is_listed and (suspect := next(_find_suspects(policy, name, offered), None)):
        tool, pattern = format_names([name]), format_names(suspect[:1])
        raise RequestRejectedError(
            f"The proxy refused a call to {tool}, which `tools` does not list. {pattern} is stubbed or "
            f"denied but matches no offered tool, and {suspect[1]}",
            f"If they are the same tool, use the name {tool} in `tools`. "
            f"If it may run, list it there with `deny: false`.",
        )
    return resolution


def _find_suspects(policy: ToolPolicy, name: str, offered: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield each intercepted name that `name` may stand for, with the reason."""
    history = policy.history
    baseline = history.baseline_tools
    unmatched = _list_unmatched_patterns(policy.tools, offered)
    for pattern in unmatched:
        are_distinct = name in baseline and any(
            matches_tool_name(other, pattern, baseline) for other in baseline - {name}
        )
        if not are_distinct and _is_similar(name, pattern, offered):
            yield pattern, "the names are similar"
    if offered and name not in offered:
        return  # The model invented the name.
    # A wildcard may still match other tools after one of them was renamed.
    if baseline:
        if name not in baseline:
            vanished = _list_missing_names(policy.tools, history.scenario_tools, offered)
            yield from (
                (old, "the baseline never offered the called tool") for old in (*vanished, *unmatched)
            )
    elif not policy.other_tools:
        suspects = [pattern for pattern in unmatched if _is_named_by(pattern, history.removed_words)]
        if _is_named_by(name, history.added_words):
            suspects += _list_missing_names(policy.tools, history.removed_words, offered)
        yield from ((old, "this change removes its name from the source") for old in suspects)


def _find_names_in_other_commit(policy: ToolPolicy, name: str, offered: Collection[str]) -> Iterator[str]:
    """For the control and blame, yield the intercepted names that the other commit may have for `name`."""
    if not policy.other_tools:
        return
    removed, added = policy.history.removed_words, policy.history.added_words
    for tools in policy.other_tools:
        unmatched = _list_unmatched_patterns(tools, offered)
        yield from (pattern for pattern in unmatched if _differs_by_prefix(name, pattern, offered))
        for own_words, other_words in ((removed, added), (added, removed)):
            if _is_named_by(name, own_words):
                patterns = [pattern for pattern in unmatched if _is_named_by(pattern, other_words)]
                yield from patterns or _list_missing_names(tools, other_words, offered)


def _list_unmatched_patterns(tools: Mapping[str, ToolSettings], offered: Collection[str]) -> list[str]:
    return [
        pattern
        for pattern in get_intercepted_patterns(tools)
        if pattern != "*" and not any(matches_tool_name(name, pattern, offered) for name in offered)
    ]


def _list_missing_names(
    tools: Mapping[str, ToolSettings], names: Set[str], offered: Collection[str]
) -> list[str]:
    """Return the `names` that `tools` intercepts by more than a bare `*`, and that are not offered."""
    tools = {pattern: tool for pattern, tool in tools.items() if pattern != "*"}
    return sorted(
        name
        for name in names
        if any(matches_tool_name(name, pattern, names) for pattern in tools)
        and resolve_tool_settings(tools, name, names).is_intercepted
        and not any(matches_tool_name(tool, name, offered) for tool in offered)
    )


def _is_named_by(name: str, words: Set[str]) -> bool:
    """Return whether the source `words` contain the name or pattern `name`, its server or its tool."""
    parts = {name, *list_unprefixed_names(name, ()), *re.split(r"__|[./:]", name)} - {"mcp", "*", ""}
    if "*" in name:
        return any(matches_tool_name(word, part) for part in parts for word in words)
    keys = set(map(_normalize_name, parts))
    suffixes = tuple(keys)
    return any(
        _normalize_name(alias) in keys
        for word in words
        if _normalize_name(word).endswith(suffixes)
        for alias in _list_possible_names(word)
    )


def _list_possible_names(name: str) -> set[str]:
    """Return `name` with and without every prefix that would be a server's if another tool shared it."""
    return {name, *list_unprefixed_names(name, [f"{name}_"])}


def _differs_by_prefix(name: str, pattern: str, offered: Collection[str]) -> bool:
    """Return whether `name` and `pattern` are equal without any prefix that could be a server's."""
    names, patterns = _list_possible_names(name), _list_possible_names(pattern)
    return name in patterns or pattern in names or _strip_prefix(name, offered) == _strip_prefix(pattern, ())


def _strip_prefix(name: str, offered: Collection[str]) -> str:
    return min((name, *list_unprefixed_names(name, offered)), key=len)


def _is_similar(name: str, pattern: str, offered: Collection[str]) -> bool:
    """Return whether `pattern` resembles `name`, with or without their server prefixes."""
    name, pattern = name[:_MAX_NAME_LENGTH], pattern[:_MAX_NAME_LENGTH]
    return any(
        _is_misspelling(split_tool_name(left), right)
        for left in (name, *list_unprefixed_names(name, offered))
        for right in (pattern, *list_unprefixed_names(pattern, ()))
    )


def _is_misspelling(words: list[str], pattern: str) -> bool:
    pattern_words = split_tool_name(pattern)
    if not (words and pattern_words):
        return False
    if pattern.endswith("*") != pattern.startswith("*"):
        words = words[: len(pattern_words)] if pattern.endswith("*") else words[-len(pattern_words) :]
    if words[-len(pattern_words) :] == pattern_words or pattern_words[-len(words) :] == words:
        return True
    if words[0] != pattern_words[0] and is_verb(words[0]) and is_verb(pattern_words[0]):
        return False  # `get_order` is no misspelling of `set_order`.
    left, right = "".join(words), "".join(pattern_words)
    return sorted(left) == sorted(right) or SequenceMatcher(None, left, right).ratio() >= _MIN_SIMILARITY


def _normalize_name(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()
