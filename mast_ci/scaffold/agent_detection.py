"""Detects a project's agent by static analysis. No project code is imported or executed."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import filterfalse, islice
from pathlib import Path

from mast_ci.config.skill_evals import SKILL_FILE
from mast_ci.scaffold.coding_agents import CodingSetup, detect_coding_setup
from mast_ci.scaffold.detected_agent import AGENT_KEYWORD, GRAPH_DESCRIPTION, DetectedAgent
from mast_ci.scaffold.mcp_detection import DetectedMcp, find_mcp_servers
from mast_ci.scaffold.node_detection import (
    NODE_MODEL_CLIENT,
    NODE_PROVIDER_PATTERNS,
    NODE_SUFFIXES,
    NODE_UNPROXIED_PATTERNS,
    find_node_agents,
)
from mast_ci.scaffold.project import read_text_or_empty
from mast_ci.scaffold.python_detection import find_python_agents, resolve_module_name
from mast_ci.scaffold.script_detection import find_script_agents
from mast_ci.scaffold.service_detection import find_service_agents

MAX_SCANNED_FILES = 2000

_SOURCE_SUFFIXES = (".py", *NODE_SUFFIXES)
_EXCLUDED_NAME = re.compile(
    r"[._](?!_init__|_main__).*|tests?|test_.*|.*_test\.py|conftest\.py|sample_agent\.\w+|setup\.py"
    r"|__tests__|.*\.(?:d|test|spec|config)\.[cm]?[jt]s"
    r"|(?:check|verify)(?:_.*)?\.py"
    r"|node_modules|site-packages|build|dist|docs|mast-results.*"
)
_AUXILIARY_DIRECTORY = re.compile(r"(?:^|/)(?:examples?|samples?|demos?|scripts|evals?|benchmarks?)/")
_MODEL_CLIENT = re.compile(
    r"""(?m)(?:^\s*(?:from|import) |(?:from |require\()["']@?)"""
    r"(?:openai|anthropic|agents|pydantic_ai|lang(?:chain|graph)|litellm|crewai|autogen|smolagents"
    r"|llama_index|google\.(?:genai|adk)|google import genai|ollama|mistralai|groq|strands|agno)"
)
_ENTRY_FILE_STEMS = ("main", "__main__", "cli", "app", "run", "chat", "index")
_MESSAGES_STATE = re.compile(r"(?m)^\s+messages *:|MessagesState|create_\w*agent\(")
_PROVIDER_PATTERNS = {
    "OPENAI_API_KEY": r"from agents import|import agents|OpenAI\b|from ['\"]openai|['\"]openai[:/]",
    "ANTHROPIC_API_KEY": r"Anthropic\b|['\"]anthropic[:/]",
    "GOOGLE_API_KEY": r"ChatGoogleGenerativeAI|genai\.Client|google\.adk|['\"]google[-_](?:gla|genai):",
}
_BASE_URL_OVERRIDE = re.compile(
    r"\b(?:base_url|baseURL|baseUrl|api_base|azure_endpoint)\b|override\s*[=:]\s*[Tt]rue|(?i:vertex|bedrock|realtime)"
)
_BASE_URL_FROM_ENVIRONMENT = re.compile(
    r"""\b(?:base_url|baseURL|api_base) *[=:] *(?:process\.env\.|os\.(?:getenv|environ)(?:\.get)?[(\[]["'])"""
    r"(?:OPENAI|ANTHROPIC)_BASE_URL\b"
)
_API_KEY_VARIABLE = re.compile(
    r"""(?:["']|process\.env\.)((?!MAST_|GITHUB_)[A-Z][A-Z0-9_]{0,60}_API_KEY)\b"""
)


@dataclass(frozen=True)
class SourceScan:
    agents: list[DetectedAgent]
    """The detected agents, best match first."""
    api_key_variables: list[str]
    """The provider API key variables that the source appears to need."""
    supports_proxy: bool
    """Whether the source uses a provider's SDK, and appears to leave its base URL to the environment."""
    mcp: DetectedMcp = ""
    coding_setup: CodingSetup | None = None
    """Set if the project consists of instructions or skills for a coding agent."""
    unexported_agent: DetectedAgent | None = None
    """The best JavaScript agent that could be loaded if its file exported it."""


def scan_sources(directory: Path, agent_command: str | None = None) -> SourceScan:
    """Scan the source files in `directory` for agents, MCP servers and API key variables.

    If the project has no agent of its own, or `agent_command` starts a coding agent, its instructions and
    skills are the agent.
    """
    files = islice(_iter_source_files(directory), MAX_SCANNED_FILES)
    sources = [(file.relative_to(directory), read_text_or_empty(file)) for file in files]
    main_sources = [
        (path, text) for path, text in sources if not _AUXILIARY_DIRECTORY.search(path.as_posix())
    ]
    agents, unexported_agents = _find_agents(directory, sources)
    has_own_agent = any(not _AUXILIARY_DIRECTORY.search(agent.file) for agent in agents) or any(
        _uses_model_client(text) for _, text in main_sources
    )
    if (agent_command or not has_own_agent) and (setup := detect_coding_setup(directory, agent_command)):
        return SourceScan([setup.agent], [setup.api_key_variable], True, setup.mcp_file, setup)
    return SourceScan(
        agents,
        *_inspect_model_clients(main_sources),
        mcp=find_mcp_servers(
            directory, ((path, text) for path, text in main_sources if "mcp" in text.lower())
        ),
        unexported_agent=next(iter(unexported_agents), None),
    )


def _uses_model_client(text: str) -> bool:
    return bool(_MODEL_CLIENT.search(text) or NODE_MODEL_CLIENT.search(text))


def _inspect_model_clients(sources: list[tuple[Path, str]]) -> tuple[list[str], bool]:
    """Return the API key variables of `sources`, and whether the proxy would receive their model calls."""
    api_key_variables = set[str]()
    uses_sdk = bypasses_proxy = False
    for path, text in sources:
        is_python = path.suffix == ".py"
        proxied_keys, unproxied_keys = (
            {key for key, pattern in patterns.items() if re.search(pattern, text)}
            for patterns in (
                (_PROVIDER_PATTERNS, {}) if is_python else (NODE_PROVIDER_PATTERNS, NODE_UNPROXIED_PATTERNS)
            )
        )
        api_key_variables |= {*_API_KEY_VARIABLE.findall(text), *proxied_keys, *unproxied_keys}
        uses_sdk |= bool(proxied_keys)
        # In JavaScript, `baseURL` is also an option of most HTTP clients.
        if is_python or _uses_model_client(text):
            has_override = _BASE_URL_OVERRIDE.search(_BASE_URL_FROM_ENVIRONMENT.sub("", text))
            bypasses_proxy |= bool(unproxied_keys or has_override)
    return sorted(api_key_variables), uses_sdk and not bypasses_proxy


def _find_agents(
    directory: Path, sources: list[tuple[Path, str]]
) -> tuple[list[DetectedAgent], list[DetectedAgent]]:
    """Return the agents that can be loaded, and those that lack an `export`, each with the best first."""
    agents, unexported_agents = list(_find_declared_graphs(directory)), list[DetectedAgent]()
    sources = [(path, text) for path, text in sources if path.as_posix().isprintable()]
    imported_names = {path: _list_imported_names(text) for path, text in sources}
    model_modules = {_get_import_name(path) for path, text in sources if _uses_model_client(text)}
    for path, text in sources:
        heading = " ".join([str(path), *text.split("\n", 2)[:2]])
        is_entry_file = path.stem in _ENTRY_FILE_STEMS and imported_names[path] & model_modules
        if not (is_entry_file or _uses_model_client(text) or AGENT_KEYWORD.search(heading)):
            continue
        agents += find_script_agents(directory, path, text)
        if path.suffix == ".py":
            agents += find_python_agents(directory, path, text)
        elif ":" not in path.as_posix():
            for agent, is_exported in find_node_agents(path, text):
                (agents if is_exported else unexported_agents).append(agent)
    if model_modules:
        agents += find_service_agents({path: text for path, text in sources if path.suffix == ".py"})
    if not any(_MESSAGES_STATE.search(text) for _, text in sources):
        # The Python host cannot pass a message to a graph whose state has no `messages`.
        agents = [
            replace(agent, score=5)
            if agent.description == GRAPH_DESCRIPTION and agent.config_key == "python"
            else agent
            for agent in agents
        ]
    return _rank_agents(_demote_sub_agents(agents, imported_names)), _rank_agents(unexported_agents)


def _list_imported_names(text: str) -> set[str]:
    """Return the words in the import statements of `text`, which include the names of the modules.

    A framework's imports are skipped, since `langgraph.graph` is not the project's `graph.py`.
    """
    lines = filterfalse(_uses_model_client, re.findall(r"(?m)^[ \t]*(?:from|import) .*", text))
    return {word for line in lines for word in re.findall(r"\w+", line)}


def _get_import_name(path: Path) -> str:
    return path.parent.name if path.stem in ("__init__", "index") else path.stem


def _demote_sub_agents(
    agents: list[DetectedAgent], imported_names: dict[Path, set[str]]
) -> list[DetectedAgent]:
    """Lower the score of each agent whose module is imported by the file of another agent of its kind."""
    files_by_kind = defaultdict[str, set[Path]](set)
    for agent in agents:
        files_by_kind[agent.description].add(Path(agent.file))

    def is_sub_agent(agent: DetectedAgent) -> bool:
        path = Path(agent.file)
        name = _get_import_name(path)
        other_paths = (other for other in files_by_kind[agent.description] if _get_import_name(other) != name)
        return any(name in imported_names.get(other, ()) for other in other_paths)

    return [replace(agent, score=agent.score - 10) if is_sub_agent(agent) else agent for agent in agents]


def _rank_agents(agents: list[DetectedAgent]) -> list[DetectedAgent]:
    unique_agents: dict[str, DetectedAgent] = {}
    for agent in sorted(
        agents,
        key=lambda agent: (
            bool(_AUXILIARY_DIRECTORY.search(agent.file)),
            -agent.score,
            agent.file.count("/"),
        ),
    ):
        unique_agents.setdefault(str(agent.value), agent)
    return list(unique_agents.values())


def _iter_source_files(directory: Path) -> Iterator[Path]:
    """Yield the source files in `directory`, skipping virtual environments, skills and other suites."""
    for parent, subdirectories, files in os.walk(directory):
        is_excluded = SKILL_FILE in files or (
            Path(parent) != directory and {"pyvenv.cfg", "conda-meta", "mast.yml"} & {*files, *subdirectories}
        )
        subdirectories[:] = (
            []
            if is_excluded
            else sorted(name for name in subdirectories if not _EXCLUDED_NAME.fullmatch(name))
        )
        source_names = (
            name
            for name in sorted(files)
            if name.endswith(_SOURCE_SUFFIXES) and not _EXCLUDED_NAME.fullmatch(name)
        )
        yield from () if is_excluded else (Path(parent, name) for name in source_names)


def _find_declared_graphs(directory: Path) -> Iterator[DetectedAgent]:
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        for graph in json.loads(read_text_or_empty(directory / "langgraph.json"))["graphs"].values():
            if match := re.fullmatch(r"(?:\./)?([\w./-]+\.[cm]?[jt]s:\w+)", str(graph)):
                yield DetectedAgent("node", match[1], GRAPH_DESCRIPTION, "langgraph.json", 100)
            elif match := re.fullmatch(r"([\w./-]+\.py):(\w+)", str(graph)):
                value = f"{resolve_module_name(directory, Path(match[1]))}:{match[2]}"
                yield DetectedAgent("python", value, GRAPH_DESCRIPTION, "langgraph.json", 100)
