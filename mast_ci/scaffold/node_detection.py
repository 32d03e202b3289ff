"""Finds the agents that a JavaScript or TypeScript file exports, by matching its top-level declarations."""

import re
from collections.abc import Iterator
from pathlib import Path

from mast_ci.scaffold.detected_agent import GRAPH_DESCRIPTION, ROOT_AGENT_NAME, DetectedAgent

NODE_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts")

_IMPORT = r"""(?:from\s*|require\(|import\()["']"""
_MASTRA_MODEL = r"""\A(?=[\s\S]*@mastra/core)[\s\S]*?["']"""
"""Precedes a model's name, such as `openai/gpt-5`, which Mastra sends directly to the provider."""
NODE_PROVIDER_PATTERNS = {
    "OPENAI_API_KEY": rf"""{_IMPORT}(?:openai|@openai/agents|@(?:ai-sdk|langchain)/openai)["']"""
    rf"""|["']openai:\w|{_MASTRA_MODEL}openai/""",
    "ANTHROPIC_API_KEY": rf"""{_IMPORT}(?:@anthropic-ai/[\w-]*sdk|@(?:ai-sdk|langchain)/anthropic)["']"""
    rf"""|["']anthropic:\w|{_MASTRA_MODEL}anthropic/""",
    "GOOGLE_API_KEY": rf"""{_IMPORT}@google/genai["']""",
    "GOOGLE_GENERATIVE_AI_API_KEY": rf"""{_IMPORT}@ai-sdk/google["']|{_MASTRA_MODEL}google/""",
}
"""The clients whose calls reach the proxy, by the variable of their API key."""
NODE_UNPROXIED_PATTERNS = {
    "AI_GATEWAY_API_KEY": rf"""{_IMPORT}@ai-sdk/gateway"""
    r"""|\A(?![\s\S]*@mastra/core)[\s\S]*?\bmodel:\s*["'](?:openai|anthropic|google|xai)/""",
}
NODE_MODEL_CLIENT = re.compile(
    rf"""{_IMPORT}(?:(?:ai|langchain)["']|@ai-sdk/|@openai/|@langchain/|@mastra/|@google/genai)"""
)

_FRAMEWORKS = (
    (rf"{_IMPORT}@openai/agents[\"']", r"new Agent|Agent\.create", "an agent of the OpenAI Agents SDK"),
    (rf"{_IMPORT}ai[\"']", r"new (?:ToolLoop|Experimental_)?Agent", "an agent of the Vercel AI SDK"),
    (rf"{_IMPORT}@mastra/core", r"new Agent", "a Mastra agent"),
    (
        rf"{_IMPORT}(?:langchain[\"']|@langchain/langgraph)",
        r"create(?:React)?Agent|[\w$]+\.compile|new StateGraph(?=[\s\S]*\.compile\()",
        GRAPH_DESCRIPTION,
    ),
)
_DECLARATION = re.compile(
    r"(?m)^(?P<export>export +(?P<default>default +)?)?"
    r"(?:(?:async +)?function\b[ *]*(?P<function>[\w$]*)"
    r"|(?:const|let|var) +(?P<variable>[\w$]+) *(?::[^=\n]{1,200})?=\s*|(?<=default ))"
)
_SIGNATURE = re.compile(r"\s*(?:async\b\s*)?(?:function\b[ *\w$]*)?(?:<[^>()]*>)?(?:\(|([\w$]+)\s*=>)")
_EXPORT_LIST = re.compile(r"(?m)^(?:export|module\.exports *=) *\{([^}]*)\}(?! *from\b)")
_DEFAULT_EXPORT = re.compile(r"(?m)^(?:export +default|module\.exports *=) +([\w$]+);?\s*$")
_MODEL_CALL = re.compile(r"\b(?:generateText|streamText|run|generate|stream|create|invoke)\(")
_ENTRY_POINT_NAME = re.compile(
    r"(?i:\w*(?:agent|assistant))|(?:run|answer|ask|chat|respond|reply)(?:[A-Z]\w*)?"
)
_INPUT_PARAMETER = re.compile(
    r"(?i)(?:\{[^}]*?\b)?(?:user)?_?(?:input|prompt|text|messages?|query|question|task|history|conversation)\b"
)
_BRACKETS = {"(": 1, "[": 1, "{": 1, "<": 1, ")": -1, "]": -1, "}": -1, ">": -1}
_MAX_SIGNATURE_LENGTH = 2000


def find_node_agents(path: Path, text: str) -> Iterator[tuple[DetectedAgent, bool]]:
    """Yield each agent that `text` declares, and whether it is exported."""
    exported_names = _map_exported_names(text)
    frameworks = [
        (call, description) for package, call, description in _FRAMEWORKS if re.search(package, text)
    ]
    declarations = list(_DECLARATION.finditer(text))
    for index, declaration in enumerate(declarations):
        end = declarations[index + 1].start() if index + 1 < len(declarations) else len(text)
        name, body = declaration["function"] or declaration["variable"] or "", text[declaration.end() : end]
        if not (match := _classify_declaration(name, body, frameworks)):
            continue
        description, score = match
        export = (
            "default"
            if declaration["default"]
            else name
            if declaration["export"]
            else exported_names.get(name)
        )
        reference = path.as_posix() + ("" if export == "default" else f":{export or name}")
        # The entry agent is declared after the agents that it uses.
        score += 4 * index // len(declarations)
        yield DetectedAgent("node", reference, description, path.as_posix(), score), bool(export)


def _map_exported_names(text: str) -> dict[str, str]:
    """Return the export's name for each local name that a separate statement exports."""
    names = dict.fromkeys(_DEFAULT_EXPORT.findall(text), "default")
    for items in _EXPORT_LIST.findall(text):
        pairs = re.findall(r"(?:^|,)\s*([\w$]+)(?:\s+as\s+([\w$]+))?\s*(?=,|$)", items)
        names |= {local_name: alias or local_name for local_name, alias in pairs}
    return names


def _classify_declaration(name: str, body: str, frameworks: list[tuple[str, str]]) -> tuple[str, int] | None:
    """Return the description and score of the declaration `name`, if `body` can be an agent."""
    parameters = _parse_parameters(body)
    for constructor, description in frameworks:
        is_factory = parameters == [] and re.search(rf"(?:return|=>)\s+(?:{constructor})\b", body)
        if is_factory or re.match(rf"(?:{constructor})\b", body):
            return description, 40 + 20 * ("handoffs" in body) + 20 * bool(ROOT_AGENT_NAME.search(name))
    if name == "POST" and parameters and re.search(r"\bmessages\b", body):
        return "a chat route", 32
    if not parameters or not _INPUT_PARAMETER.match(parameters[0]):
        return None
    if not all(re.match(r"[\w$]+\?|\.\.\.", item) or "=" in item for item in parameters[1:]):
        return None
    is_entry_point, calls_model = bool(_ENTRY_POINT_NAME.fullmatch(name)), bool(_MODEL_CALL.search(body))
    return (
        ("a function", 11 + 12 * is_entry_point + 12 * calls_model) if is_entry_point or calls_model else None
    )


def _parse_parameters(body: str) -> list[str] | None:
    """Return the source of each parameter if `body` starts with a function's signature."""
    if not (signature := _SIGNATURE.match(body)):
        return None
    if signature[1]:
        return [signature[1]]
    parameters, depth = [""], 0
    for character in body[signature.end() :][:_MAX_SIGNATURE_LENGTH].replace("=>", ""):
        if (depth := depth + _BRACKETS.get(character, 0)) < 0:
            return [item.strip() for item in parameters if item.strip()]
        if character == "," and not depth:
            parameters.append("")
        else:
            parameters[-1] += character
    return None
