"""Reads a plain system prompt as one agent, whose tools and limits are defined by its harness."""

import re
from pathlib import Path

from mast_ci.spec.source import LocatedText, SourceFile, SourceLoader
from mast_ci.spec.system import AgentDefinition, AgentSystem
from mast_ci.traces.discovery import is_document_name

SUFFIXES = (".md", ".txt", ".prompt", ".j2", ".jinja")

_PREFIX_LENGTH = 1500
_REPOSITORY_DOCUMENTS = (
    "contributing",
    "code_of_conduct",
    "security",
    "skill",
    "claude",
    "agents",
    "licenses",
)
_PROMPT_FILE_NAME = re.compile(r"(?:system[-_. ]?)?(?:prompt|message)\.|system\.|.*[-_.]prompt(?:\.|$)")
_CODE_BLOCK = re.compile(r"(?ms)^```.*?(?:^```|\Z)")
_ROLE_STATEMENT = re.compile(
    r"(?im)(?:^[\W_]{0,6}|[.>] )(?:you(?: are|['’]re) (?:an?|the|(?-i:[A-Z]\w+),)|(?:you will )?act as an?"
    r"|your (?:role|job|task) is|as an? [\w -]{0,40}(?:agent|assistant), you|the assistant is) "
)
_IMPERATIVE = re.compile(
    r"(?im)\byou (?:are|must|should|will|may|can)|(?:^[\W\d]{0,6}|\. )(?:never|always|do not|don['’]t)\b"
)


def matches_format(path: Path, text: str) -> bool:
    """Return whether the file name or the start of `text` identifies a system prompt."""
    if not _is_prompt_candidate(path, text) or _is_repository_document(path):
        return False
    prefix = _CODE_BLOCK.sub("", text[:_PREFIX_LENGTH])
    has_prompt_name = _PROMPT_FILE_NAME.match(path.name.lower()) or path.parent.name.lower() == "prompts"
    return bool(has_prompt_name or _ROLE_STATEMENT.search(prefix))


def matches_explicit_file(path: Path, text: str) -> bool:
    """Return whether an explicitly passed file is a prompt, for which one imperative is sufficient."""
    return _is_prompt_candidate(path, text) and bool(_IMPERATIVE.search(text))


def _is_repository_document(path: Path) -> bool:
    """Return whether `path` is a standard repository document, such as AGENTS.md or CONTRIBUTING.md."""
    return path.name.lower().split(".")[0] in _REPOSITORY_DOCUMENTS


def _is_prompt_candidate(path: Path, text: str) -> bool:
    is_documentation = is_document_name(path.name) or path.name.lower().split(".")[0] == "readme"
    return path.suffix.lower() in SUFFIXES and not is_documentation and bool(text.strip())


def read_systems(source: SourceFile, _loader: SourceLoader) -> list[AgentSystem]:
    text = LocatedText(source.text, source.location)
    agent = AgentDefinition(
        source.path.stem, source.location, "prompt", instructions=[text], has_unknown_tools=True
    )
    if _is_repository_document(source.path):
        agent.name, agent.kind = source.path.name, "model"
    return [AgentSystem("prompt", source.path.name, source.location, [source], [agent])]
