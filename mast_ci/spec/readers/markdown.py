"""Reads Markdown agents with front matter, as used by Claude Code and GitHub Copilot.

The front matter is nominally YAML, but both tools accept invalid YAML, so it is parsed leniently.
"""

import json
import re
from contextlib import suppress
from pathlib import Path

from mast_ci.errors import MastError
from mast_ci.spec.source import MAX_PARENT_LEVELS, LocatedText, SourceFile, SourceLoader, SourceLocation
from mast_ci.spec.system import AgentDefinition, AgentLink, AgentSystem, NameReference
from mast_ci.spec.tree import ConfigNode, collect_texts, parse_yaml_tree

_CLAUDE_CODE_TOOLS = """
    Agent AskUserQuestion Bash BashOutput CronCreate CronDelete CronList Edit EnterPlanMode EnterWorktree
    ExitPlanMode ExitWorktree Glob Grep KillShell ListMcpResourcesTool MultiEdit NotebookEdit NotebookRead
    Read ReadMcpResourceTool SendMessage Skill Task TaskCreate TaskGet TaskList TaskOutput TaskStop TaskUpdate
    TeamCreate TeamDelete TodoWrite ToolSearch WebFetch WebSearch Write
"""
_COPILOT_TOOLS = "custom-agent execute powershell search shell todo todos"
_BUILT_IN_TOOLS = {name.lower(): name for name in f"{_CLAUDE_CODE_TOOLS} {_COPILOT_TOOLS}".split()}
"""Keyed by lowercase name. New tools are added over time, so an unlisted name is not an error."""
_FRONT_MATTER_START = re.compile(r"\s*+---[ \t]*\n")
_FRONT_MATTER_END = re.compile(r"(?m)^-{3,}[ \t]*$")
_STRUCTURED_KEYS = ("tools", "handoffs", "agents")
_KNOWN_KEYS = (
    "name",
    "description",
    "model",
    "color",
    "disallowedTools",
    "permissionMode",
    "skills",
    *_STRUCTURED_KEYS,
)
_ENTRY_KEY = re.compile(r"([\w-]+)[ \t]*:[ \t]*")
FORMAT = "markdown"
_TOP_LEVEL_KEY = re.compile(r"(?m)^([\w-]+) *:")
_TOOL = re.compile(r"([^\s,(]+)(?:\(([^()]*)\))?")
_BUILT_IN_AGENTS = (
    "general-purpose",
    "Explore",
    "Plan",
    "agent",
    "ask",
    "edit",
    "plan",
    "Agent",
    "Ask",
    "Edit",
    "*",
)
_AGENT_SUFFIXES = (".agent.md", ".chatmode.md")
_OTHER_SUFFIXES = (".instructions.md", ".prompt.md")
_NON_AGENT_KEYS = {"title", "layout", "about", "allowed-tools"}


def _is_literal_tool_name(tool: str) -> bool:
    """Return whether the model sees the tool under the name `tool`.

    Copilot's names are aliases, such as `fetch` for `fetch_webpage`, and an MCP server adds its own names.
    """
    return tool[:1].isupper() and tool.isalnum()


def _suggest_built_in_tool(declared_name: str) -> str | None:
    """Return the built-in tool that is one typo from `declared_name`, ignoring case as Copilot does."""
    name = declared_name.lower().replace("_", "")
    # Copilot qualifies a tool with its tool set or server, as in `web/fetch`.
    if name in _BUILT_IN_TOOLS or not name.isalnum():
        return None
    return next((tool for tool in _BUILT_IN_TOOLS.values() if _is_typo(name, tool)), None)


def _is_typo(name: str, tool: str) -> bool:
    """Return whether `name` is `tool` with one character inserted, deleted, transposed or replaced.

    Replacing the first letter of a word does not count, because the result is usually another word.
    """
    prefix_length = max(length for length in range(len(tool) + 1) if name.startswith(tool[:length].lower()))
    actual, expected = name[prefix_length:], tool[prefix_length:].lower()
    is_swapped = actual == expected[1::-1] + expected[2:]
    is_replaced = actual[1:] == expected[1:] and prefix_length > 0 and tool[prefix_length:][:1].islower()
    return actual[1:] == expected or actual == expected[1:] or is_swapped or is_replaced


def split_front_matter(source: SourceFile) -> tuple[ConfigNode, LocatedText]:
    """Return the front matter of `source`, which may be empty, and the instructions after it."""
    if not (start_match := _FRONT_MATTER_START.match(source.text)):
        return ConfigNode(None, source.location), LocatedText(source.text, source.location)
    if not (end_match := _FRONT_MATTER_END.search(source.text, start_match.end())):
        raise source.location.create_error(
            "has unterminated front matter", "Close it with a line of three dashes."
        )
    body_line = min(source.text.count("\n", 0, end_match.end()) + 2, len(source.lines))
    body = LocatedText(source.text[end_match.end() :], SourceLocation(source, body_line, len(source.lines)))
    header = "\n" * start_match[0].count("\n") + source.text[start_match.end() : end_match.start()]
    with suppress(MastError):
        # Examples in a description repeat `user:` and `assistant:`, which are not keys.
        if "<example>" not in header:
            return parse_yaml_tree(source, header), body
    return parse_yaml_tree(
        source, "\n".join(_convert_entry_to_yaml(source, entry) for entry in _split_entries(header))
    ), body


def _split_entries(header: str) -> list[list[str]]:
    """Group the lines of `header` by key. A description continues until the next known key."""
    entries: list[list[str]] = [[]]
    in_description = in_example = False
    for line in header.split("\n"):
        key = _ENTRY_KEY.match(line)
        if key and not in_example and (key[1] in _KNOWN_KEYS or not in_description):
            entries.append([])
            in_description = key[1] == "description"
        entries[-1].append(line)
        if in_description and "example>" in line:
            in_example = line.rfind("<example>") > line.rfind("</example>") and "</example>" in header
    return entries


def _convert_entry_to_yaml(source: SourceFile, lines: list[str]) -> str:
    """Return `lines` as YAML with the same line count.

    An invalid value is quoted as a string, unless it is a list that the review requires.
    """
    padding = "\n" * (len(lines) - 1)
    if not (key := _ENTRY_KEY.match(lines[0])):
        return padding
    value = "\n".join(lines)[key.end() :]
    if key[1] in _STRUCTURED_KEYS and value.startswith(("[", "{", "\n", "#")):
        return f"{key[1]}: {value}"
    with suppress(MastError):
        # Parse a separate SourceFile, so that duplicate keys are not recorded twice.
        if len(parse_yaml_tree(SourceFile(source.path, "\n".join(lines))).entries) == 1:
            return "\n".join(lines)
    return f"{key[1]}: {json.dumps(value.strip(), ensure_ascii=False)}{padding}"


def matches_format(path: Path, text: str) -> bool:
    name = path.name.lower()
    if name.endswith(_AGENT_SUFFIXES):
        return bool(text.strip())
    if (
        not name.endswith(".md")
        or name == "skill.md"
        or name.endswith(_OTHER_SUFFIXES)
        or not (start_match := _FRONT_MATTER_START.match(text))
    ):
        return False
    keys = set(_TOP_LEVEL_KEY.findall(_FRONT_MATTER_END.split(text[start_match.end() :], 1)[0]))
    if path.parent.name == "agents":
        return not keys.isdisjoint(("name", "description")) and "layout" not in keys
    return (
        "name" in keys and not keys.isdisjoint(("description", "tools")) and keys.isdisjoint(_NON_AGENT_KEYS)
    )


def read_systems(source: SourceFile, loader: SourceLoader) -> list[AgentSystem]:
    """Return a single-agent system for `source`. The caller merges the agents of one directory."""
    front_matter, body = loader.call_cached(split_front_matter, source)
    declared_tools = [
        (tool, item.location) for item in front_matter["tools"].items for tool in _TOOL.finditer(item.text)
    ]
    agent = AgentDefinition(
        _get_agent_name(source, front_matter),
        front_matter.get_first("name", "description").location,
        role=front_matter["description"].text,
        instructions=[body],
        tools=[tool[1] for tool, _ in declared_tools] + list(front_matter["tools"].entries),
        has_unknown_tools=not (
            declared_tools and all(_is_literal_tool_name(tool[1]) for tool, _ in declared_tools)
        ),
    )
    targets = collect_texts(
        *(handoff["agent"] for handoff in front_matter["handoffs"].items), *front_matter["agents"].items
    )
    for tool, location in declared_tools:
        if tool[1] in ("Agent", "Task") and tool[2]:
            targets += [LocatedText(name, location) for name in tool[2].replace(",", " ").split()]
    system = AgentSystem(FORMAT, source.path.resolve().parent.name, agent.location, [source], [agent])
    system.duplicate_names = "ambiguous"
    system.links = [AgentLink(agent.name, target.value) for target in targets]
    system.external_agents = _find_nearby_agents(source, loader)
    known_names = [*_BUILT_IN_AGENTS, *system.external_agents] if targets else []
    # The user's home directory and plugins can define further agents.
    system.references = [
        NameReference(
            "agent", target, known_names, "an agent that is defined nearby", agent.name, is_certain=False
        )
        for target in targets
        if ":" not in target.value
    ]
    system.references += [
        NameReference(
            "tool",
            LocatedText(tool[1], location),
            [suggestion],
            "a built-in tool",
            agent.name,
            is_certain=False,
        )
        for tool, location in declared_tools
        if (suggestion := _suggest_built_in_tool(tool[1]))
    ]
    return [system]


def _get_agent_name(source: SourceFile, front_matter: ConfigNode) -> str:
    return front_matter["name"].text or _get_file_stem(source)


def _get_file_stem(source: SourceFile) -> str:
    return source.path.stem.removesuffix(".agent").removesuffix(".chatmode")


def _find_nearby_agents(source: SourceFile, loader: SourceLoader) -> list[str]:
    """Return the agent names in the directory of `source`, or recursively under its `agents` ancestor."""
    directory = source.path.parent
    root = next(
        (
            ancestor
            for ancestor in (directory, *directory.parents[:MAX_PARENT_LEVELS])
            if ancestor.name == "agents"
        ),
        None,
    )
    return loader.call_cached(_list_agent_names, root or directory, "**/*" if root else "*", loader)


def _list_agent_names(directory: Path, pattern: str, loader: SourceLoader) -> list[str]:
    names = []
    for file in loader.read_directory(directory, (".md",), pattern):
        names += [_get_file_stem(file), file.path.name.partition(".")[0]]
        with suppress(MastError):
            names.append(_get_agent_name(file, loader.call_cached(split_front_matter, file)[0]))
    return names
