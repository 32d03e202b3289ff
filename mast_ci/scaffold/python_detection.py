"""Finds the objects of a Python module that `agent.python` can load."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from mast_ci.agents.python_host import BUILDER_NAME
from mast_ci.errors import MastError
from mast_ci.scaffold.detected_agent import AGENT_KEYWORD, GRAPH_DESCRIPTION, ROOT_AGENT_NAME, DetectedAgent
from mast_ci.spec.python_ast import parse_python
from mast_ci.spec.source import SourceFile

_FRAMEWORKS = (
    (r"google\.adk", r"(?:Llm|Sequential|Parallel|Loop)?Agent", "a Google ADK agent"),
    (r"smolagents", r"(?:Code|ToolCalling)Agent", "a smolagents agent"),
    (r"pydantic_ai", r"Agent", "a pydantic-ai agent"),
    (r"agents", r"Agent", "an agent of the OpenAI Agents SDK"),
    (r"langgraph|langchain|deepagents", r"(?!re\.).+\.compile|create_(?:\w+_)?agent", GRAPH_DESCRIPTION),
)
"""For each framework: the imported package's pattern, the constructor's pattern, and a description."""
_SUB_AGENT_PARAMETERS = ("handoffs", "sub_agents", "managed_agents")
_ENTRY_POINT_NAME = re.compile(
    r"(?!\w+_(?:llm|model|tools?|node)$)"
    r"(?:(?:\w+_)?agent|a?(?:run|answer|ask|chat|respond|reply|handle|invoke|process)(?:_\w+)?|main)"
)
_DEPENDENCY_PARAMETER = re.compile(r"(?:\w+_)?(?:agent|graph|client|llm|model|config|state|args|db)")
_CONVERSATION_PARAMETERS = ("messages", "history")

type _Function = ast.FunctionDef | ast.AsyncFunctionDef


def parse_statements(path: Path, text: str) -> list[ast.stmt]:
    """Return the top-level statements of `text`, or none if it is not valid Python."""
    try:
        return parse_python(SourceFile(path, text)).body
    except MastError:
        return []


def find_python_agents(directory: Path, path: Path, text: str) -> Iterator[DetectedAgent]:
    body = parse_statements(path, text)
    constructors = [
        (call, description)
        for package, call, description in _FRAMEWORKS
        if re.search(rf"(?m)^[ \t]*(?:from|import) (?:{package})\b", text)
    ]
    for index, node in enumerate(body):
        name, expressions = _parse_definition(node)
        calls = [expression for expression in expressions if isinstance(expression, ast.Call)]
        descriptions = (
            description
            for call in calls
            for constructor, description in constructors
            if re.fullmatch(constructor, get_callee_name(call))
        )
        if description := next(descriptions, None):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                # A later statement may call this function, with the arguments that it needs.
                constructors.append((re.escape(name), description))
                if not _is_loadable_builder(node):
                    continue
            # The entry agent has sub-agents, and is defined after them.
            keywords = (keyword.arg for call in calls for keyword in call.keywords)
            has_sub_agents = any(keyword in _SUB_AGENT_PARAMETERS for keyword in keywords)
            score = (
                40 + 20 * has_sub_agents + 20 * bool(ROOT_AGENT_NAME.search(name)) + 10 * index // len(body)
            )
        elif method := _find_entry_method(node):
            name, description, score = method, "a method", 22
        elif _is_entry_function(name, _list_required_parameters(node)):
            description = "a function"
            score = 15 + 5 * bool(_ENTRY_POINT_NAME.fullmatch(name)) + bool(AGENT_KEYWORD.search(name))
        elif _returns_entry_point(node):
            description = "a function that builds the agent"
            score = 25 + 20 * bool(ROOT_AGENT_NAME.search(name))
        else:
            continue
        if name and not name.startswith("_"):
            reference = f"{resolve_module_name(directory, path)}:{name}"
            yield DetectedAgent("python", reference, description, path.as_posix(), score)


def _is_entry_function(name: str, parameters: list[str]) -> bool:
    """Return whether the function `name`, with the required `parameters`, appears to take a message."""
    if len(parameters) != 1 or _DEPENDENCY_PARAMETER.fullmatch(parameters[0]):
        return False
    return bool(_ENTRY_POINT_NAME.fullmatch(name)) or parameters[0] in _CONVERSATION_PARAMETERS


def _is_loadable_builder(function: _Function) -> bool:
    """Return whether the Python host calls `function` without arguments, to build the agent."""
    has_builder_name = bool(BUILDER_NAME.fullmatch(function.name))
    return not function.args.args or (has_builder_name and not _list_required_parameters(function))


def _find_entry_method(node: ast.stmt) -> str | None:
    """Return `Class.method` if `node` is an agent's class that needs no arguments and takes a message."""
    if not isinstance(node, ast.ClassDef) or not AGENT_KEYWORD.search(node.name):
        return None
    parameters = {_parse_definition(item)[0]: _list_required_parameters(item) for item in node.body}
    if parameters.get("__init__", [])[1:]:
        return None
    methods = (
        name for name in parameters if _ENTRY_POINT_NAME.fullmatch(name) and len(parameters[name]) == 2
    )
    # The shortest name is the most general, such as `run` beside `run_step`.
    return (method := min(methods, key=len, default=None)) and f"{node.name}.{method}"


def _parse_definition(node: ast.stmt) -> tuple[str, list[ast.expr | None]]:
    """Return the name that `node` defines, and its value or a function's return values."""
    match node:
        case ast.Assign(targets=[ast.Name(name)], value=value) | ast.AnnAssign(ast.Name(name), value=value):
            return name, [value]
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) if not node.decorator_list:
            return name, _list_return_values(node)
    return "", []


def _list_return_values(function: _Function) -> list[ast.expr | None]:
    """Return the expressions that `function` returns, with a local variable replaced by its value."""
    assignments = (item for item in function.body if isinstance(item, ast.Assign | ast.AnnAssign))
    variables = {name: values[0] for name, values in map(_parse_definition, assignments) if values}
    values = (statement.value for statement in function.body if isinstance(statement, ast.Return))
    return [variables.get(value.id, value) if isinstance(value, ast.Name) else value for value in values]


def _returns_entry_point(node: ast.stmt) -> bool:
    """Return whether `node` is a parameterless function that returns an inner function of one parameter."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.args.args:
        return False
    returned_names = {value.id for value in _parse_definition(node)[1] if isinstance(value, ast.Name)}
    return any(
        len(_list_required_parameters(item)) == 1 and _parse_definition(item)[0] in returned_names
        for item in node.body
    )


def _list_required_parameters(node: ast.stmt) -> list[str]:
    """Return the parameters of `node` that have no default, or none if it is not a function."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return []
    parameters = node.args.args
    return [parameter.arg for parameter in parameters[: len(parameters) - len(node.args.defaults)]]


def get_callee_name(call: ast.Call) -> str:
    """Return `Agent` for `Agent[Context](...)` and `agents.Agent(...)`, or `builder.compile` for a method."""
    match call.func.value if isinstance(call.func, ast.Subscript) else call.func:
        case ast.Name(name) | ast.Attribute(attr="Agent" as name):
            return name
        case ast.Attribute(owner, name):
            return f"{owner.id if isinstance(owner, ast.Name) else 'it'}.{name}"
    return ""


def resolve_module_name(directory: Path, path: Path) -> str:
    """Return the module name for `path`, or the path itself if it is not importable from `directory`."""
    parts = [part for part in path.with_suffix("").parts if part != "__init__"]
    top_level_path = directory / path.parts[0]
    if not (
        len(path.parts) == 1 or top_level_path.name == "src" or (top_level_path / "__init__.py").exists()
    ):
        return path.as_posix()
    parts = parts[1:] if parts[:1] == ["src"] else parts
    return ".".join(parts) if parts and all(map(str.isidentifier, parts)) else path.as_posix()
