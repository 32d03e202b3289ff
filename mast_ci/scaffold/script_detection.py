"""Finds how a script takes its input, for `agent.command`."""

import ast
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from mast_ci.scaffold.detected_agent import INPUT_NAME, DetectedAgent
from mast_ci.scaffold.project import read_text_or_empty
from mast_ci.scaffold.python_detection import get_callee_name, parse_statements

_EXIT_COMMAND = re.compile(r"(?i)[/:]?(?:exit|quit|q|bye|goodbye)")


def find_script_agents(directory: Path, path: Path, text: str) -> Iterator[DetectedAgent]:
    name = path.as_posix()
    launcher = ["python3" if path.suffix == ".py" else "node", f"./{name}" if name[0] == "-" else name]
    if path.suffix.endswith("ts") and any(
        '"tsx"' in read_text_or_empty(directory / parent / "package.json") for parent in path.parents
    ):
        launcher[:1] = ["npx", "tsx"]
    if arguments := _find_input_arguments(path, text):
        yield DetectedAgent("command", [*launcher, *arguments], "a script that takes an argument", name, 25)
    elif re.search(r"sys\.stdin|process\.stdin|readFileSync\(0", text):
        yield DetectedAgent("command", shlex.join(launcher), "a script that reads its input", name, 30)
    elif re.search(r"sys\.argv\[1|process\.argv(?:\[2|\.slice\(2)", text):
        yield DetectedAgent("command", [*launcher, "{input}"], "a script that takes an argument", name, 15)
    elif re.search(r"(?<![\w.])input\(", text):
        command, description = shlex.join(launcher), "a script that asks for its input"
        if exit_command := _find_exit_command(path, text):
            # At EOF, such a loop crashes or never terminates.
            command, description = (
                f"(cat; echo; echo {exit_command}) | {command}",
                f"a chat loop that exits on `{exit_command}`",
            )
        yield DetectedAgent("command", command, description, name, 10)


def _find_exit_command(path: Path, text: str) -> str | None:
    """Return the input that terminates the script's `input()` loop, such as `exit`."""
    for loop in (node for node in _walk_module(path, text) if isinstance(node, ast.While)):
        loop_nodes = list(ast.walk(loop))
        if any(isinstance(node, ast.Call) and get_callee_name(node) == "input" for node in loop_nodes):
            comparisons = (node for node in loop_nodes if isinstance(node, ast.Compare | ast.MatchValue))
            values = (
                child.value
                for comparison in comparisons
                for child in ast.walk(comparison)
                if isinstance(child, ast.Constant)
            )
            if exit_commands := [
                child for child in values if isinstance(child, str) and _EXIT_COMMAND.fullmatch(child)
            ]:
                return exit_commands[0]
    return None


def _find_input_arguments(path: Path, text: str) -> list[str] | None:
    """Return the arguments that pass the message to the script's `argparse` parser, if it needs no other."""
    if "add_argument" not in text or "add_subparsers" in text:
        return None
    required, optional = list[str](), list[str]()
    for node in _walk_module(path, text):
        match node:
            case ast.Call(ast.Attribute(attr="add_argument"), [*_, ast.Constant(str(name))]):
                options = {keyword.arg: getattr(keyword.value, "value", None) for keyword in node.keywords}
                is_required = (
                    options.get("required")
                    if name.startswith("-")
                    else options.get("nargs") not in ("?", "*")
                )
                if "action" not in options:
                    # An option may have several spellings, of which the longest is the most descriptive.
                    spellings = [str(item.value) for item in node.args if isinstance(item, ast.Constant)]
                    (required if is_required else optional).append(max(spellings, key=len))
    names = [name for name in required or optional if INPUT_NAME.fullmatch(name.lstrip("-"))]
    if not names or len(required) > 1:
        return None
    return [names[0], "{input}"] if names[0].startswith("-") else ["{input}"]


def _walk_module(path: Path, text: str) -> Iterator[ast.AST]:
    return (node for statement in parse_statements(path, text) for node in ast.walk(statement))
