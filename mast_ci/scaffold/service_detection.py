"""Finds the FastAPI routes that take a user's message, for `agent.start` and `agent.url`."""

import ast
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from mast_ci.scaffold.detected_agent import AGENT_KEYWORD, INPUT_NAME, DetectedAgent
from mast_ci.scaffold.python_detection import parse_statements

_APPLICATION = re.compile(r"(?m)^(\w+) *(?:: *FastAPI *)?= *(?:FastAPI|(?:create|get|build)_app\w*)\(")
_CHAT_ROUTE = re.compile(r"(?i)agent|assist|chat|ask|answer|query|message|run|invoke")
_SESSION_FIELD = re.compile(r"(?:session|thread|conversation|chat)(?:_id)?")
_PREFIX_ARGUMENT = r"""[^()]*?\bprefix *= *["']([\w/-]*)["']"""

type _RequestBody = dict[str, str]


def find_service_agents(sources: Mapping[Path, str]) -> Iterator[DetectedAgent]:
    """Yield an agent for each POST route in the Python `sources` whose body needs only a message."""
    applications = {
        path: match[1]
        for path, text in sources.items()
        if "FastAPI" in text and (match := _APPLICATION.search(text))
    }
    if not applications:
        return
    bodies = {
        node.name: body
        for path, text in sources.items()
        for node in (parse_statements(path, text) if "BaseModel" in text else ())
        if isinstance(node, ast.ClassDef) and (body := _build_request_body(node))
    }
    for path, text in sources.items():
        for router, route, function in _iter_post_routes(path, text):
            types = (ast.unparse(item.annotation) for item in function.args.args if item.annotation)
            if not (
                body := next(filter(None, (bodies.get(name.rpartition(".")[2]) for name in types)), None)
            ):
                continue
            is_application = applications.get(path) == router
            main_path = path if path in applications else next(iter(applications))
            prefix = "" if is_application else _resolve_prefix(router, path, text, sources[main_path])
            name = f"{prefix}{route} {function.name}"
            score = 12 + 20 * bool(_CHAT_ROUTE.search(name)) + 3 * bool(AGENT_KEYWORD.search(name))
            yield DetectedAgent(
                "start",
                _build_start_command(main_path, sources[main_path], applications[main_path]),
                "a FastAPI route",
                path.as_posix(),
                score - 5 * ("stream" in name),
                {"url": f"http://127.0.0.1:{{port}}{prefix}{route}", "body": body},
            )


def _build_request_body(model: ast.ClassDef) -> _RequestBody | None:
    """Return `agent.body` for the pydantic `model`, unless it has no message or requires other data."""
    body: _RequestBody = {}
    for field in model.body:
        if not (isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)):
            continue
        name, annotation = field.target.id, ast.unparse(field.annotation)
        is_text = re.fullmatch(r"(?:Optional\[|Annotated\[)?str\b.*", annotation)
        is_required = not field.value or re.match(
            r"Field\((?:\.\.\.|(?!.*default)\w+=)", ast.unparse(field.value)
        )
        if name == "messages":
            body[name] = "{messages}"
        elif is_text and INPUT_NAME.fullmatch(name) and "{input}" not in body.values():
            body[name] = "{input}"
        elif is_text and (_SESSION_FIELD.fullmatch(name) or (is_required and name == "user_id")):
            body[name] = "{session}"
        elif is_required:
            return None
    return body if {"{input}", "{messages}"} & {*body.values()} else None


def _iter_post_routes(
    path: Path, text: str
) -> Iterator[tuple[str, str, ast.FunctionDef | ast.AsyncFunctionDef]]:
    """Yield the router's variable, the path and the function of each POST route without path parameters."""
    for node in parse_statements(path, text) if ".post(" in text else ():
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for decorator in node.decorator_list:
                match decorator:
                    case ast.Call(
                        ast.Attribute(ast.Name(router), "post"), [ast.Constant(str(route)), *_]
                    ) if re.fullmatch(r"[\w/.-]*", route):
                        yield router, route, node


def _resolve_prefix(router: str, path: Path, text: str, main_text: str) -> str:
    """Return the literal prefixes with which `main_text` includes `router`, and `text` creates it."""
    inclusion = rf"include_router\(\s*(?:[\w.]*{re.escape(path.stem)}[\w.]*|{router})\b{_PREFIX_ARGUMENT}"
    matches = (
        re.search(inclusion, main_text),
        re.search(rf"\b{router} *= *APIRouter\({_PREFIX_ARGUMENT}", text),
    )
    return "".join(match[1] for match in matches if match)


def _build_start_command(path: Path, text: str, variable: str) -> str:
    """Return the command that serves `variable`, from the directory that the imports in `text` assume."""
    imported_parents = [
        parent
        for parent in path.parents[:-1]
        if re.search(rf"(?m)^(?:from|import) {re.escape(parent.name)}\.", text)
    ]
    root = imported_parents[-1].parent if imported_parents else path.parent
    if not imported_parents and re.search(r"(?m)^from \.", text):
        root = root.parent
    module = ".".join(path.relative_to(root).with_suffix("").parts)
    options = ["--app-dir", root.as_posix()] if root.parts else []
    return shlex.join(["python3", "-m", "uvicorn", f"{module}:{variable}", *options]) + " --port {port}"
