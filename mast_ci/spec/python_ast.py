"""Evaluates the literals in a Python file from its syntax tree, without executing it.

A call becomes `{"provider": dotted name, "config": arguments}`, which matches AutoGen's JSON representation.
Positional arguments have the keys "0", "1" and so on.
"""

import ast
import builtins
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from mast_ci.spec.source import SourceFile, SourceLocation
from mast_ci.spec.tree import ConfigNode

MAX_DEPTH = 60
MAX_TEXT_LENGTH = 200_000
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_LIST_MUTATORS = ("append", "extend", "insert")
_STRING_WRAPPERS = ("dedent", "cleandoc", "prompt_with_handoff_instructions")
_OPERATORS = {ast.BitOr: "OrTerminationCondition", ast.BitAnd: "AndTerminationCondition"}


def parse_python(source: SourceFile) -> ast.Module:
    """Return the syntax tree of `source`. Raises MastError if it cannot be parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source.text)
    except SyntaxError as error:
        hint = "Fix the syntax, or skip the file with --exclude."
        raise SourceLocation(source, error.lineno or 1).create_error(
            f"is not Python: {error.msg}", hint
        ) from error
    except (ValueError, RecursionError, MemoryError) as error:
        message = "cannot be read as Python: it nests too deeply, or contains a null byte"
        raise source.location.create_error(message, "Simplify it, or skip it with --exclude.") from error


@dataclass
class _Scope:
    parent: _Scope | None = None
    function_name: str = ""
    bindings: Counter[str] = field(default_factory=Counter)
    values: dict[str, ast.expr] = field(default_factory=dict)


@dataclass(frozen=True)
class PythonCall:
    node: ConfigNode
    label: str
    """The variable that the result is assigned to, or the function that returns it."""

    @property
    def name(self) -> str:
        return self.node["provider"].text.rpartition(".")[2]

    @property
    def config(self) -> ConfigNode:
        return self.node["config"]


class PythonModule:
    """An index of the imports, name bindings and calls in one Python file."""

    def __init__(self, source: SourceFile) -> None:
        self.source = source
        self.root = parse_python(source)
        self.attributes: set[str] = set()
        self.functions: set[str] = set()
        self._imports: dict[str, str] = {}
        self._scopes: dict[ast.AST, _Scope] = {}
        self._labels: dict[ast.AST, str] = {}
        self._returns: dict[str, list[ast.expr]] = defaultdict(list)
        self._bound_names = set(dir(builtins))
        self._mutated_names: set[str] = set()
        self._attribute_writes: dict[str, list[tuple[ast.expr, ast.expr]]] = defaultdict(list)
        self._nodes: dict[ast.AST, ConfigNode] = {}
        stack: list[tuple[ast.AST, _Scope]] = [(self.root, _Scope())]
        while stack:
            node, scope = stack.pop()
            self._scopes[node] = scope
            self._record_binding(node, scope)
            self._record_usage(node, scope)
            if isinstance(node, FunctionNode | ast.Lambda | ast.ClassDef):
                scope = _Scope(scope, getattr(node, "name", ""))
            stack += [(child, scope) for child in reversed(list(ast.iter_child_nodes(node)))]

    def find_calls(self, package: str, subtree: ast.AST | None = None) -> list[PythonCall]:
        """Return the calls to names imported from `package`, optionally restricted to `subtree`."""
        nodes = ast.walk(subtree) if subtree else self._scopes
        return [
            PythonCall(self.evaluate_expression(node), self._labels.get(node, ""))
            for node in nodes
            if isinstance(node, ast.Call) and self.resolve_dotted_name(node.func).startswith(f"{package}.")
        ]

    def find_attribute_writes(self, attribute: str) -> list[tuple[ConfigNode, ConfigNode]]:
        """Return `(owner, value)` for each `owner.attribute = value` and `owner.attribute.append(value)`."""
        return [
            (self.evaluate_expression(owner), self.evaluate_expression(value))
            for owner, value in self._attribute_writes[attribute]
        ]

    def is_undefined(self, node: ConfigNode) -> bool:
        return node.symbol.isidentifier() and self._bound_names.isdisjoint((node.symbol, "*"))

    def resolve_dotted_name(self, node: ast.expr) -> str:
        parts = []
        while isinstance(node, ast.Attribute | ast.Subscript):
            parts += [node.attr] if isinstance(node, ast.Attribute) else []
            node = node.value
        name = node.id if isinstance(node, ast.Name) else "?"
        starred = (
            f"{self._imports['*']}.{name}" if "*" in self._imports and name not in self._bound_names else name
        )
        return ".".join([self._imports.get(name, starred), *reversed(parts)])

    def get_location(self, node: ast.expr | ast.stmt) -> SourceLocation:
        return SourceLocation(self.source, node.lineno, node.end_lineno or 0)

    def evaluate_expression(self, node: ast.expr, depth: int = 0) -> ConfigNode:
        """Evaluate `node` statically. Anything that cannot be evaluated becomes a dynamic node."""
        if node not in self._nodes:
            # Store a placeholder first, so that a self-referential expression terminates.
            self._nodes[node] = ConfigNode(None, self.get_location(node), is_dynamic=True)
            if depth < MAX_DEPTH:
                self._nodes[node] = self._convert_expression(node, depth + 1) or self._nodes[node]
        return self._nodes[node]

    def _record_binding(self, node: ast.AST, scope: _Scope) -> None:
        name = None
        if isinstance(node, ast.ImportFrom):
            package = "." * node.level + (node.module or "")
            for alias in node.names:
                self._imports[alias.asname or alias.name] = f"{package}.{alias.name}".removesuffix(".*")
        elif isinstance(node, ast.Import):
            self._imports |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.alias):
            name = node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            name = node.id
        elif isinstance(node, ast.arg):
            name = node.arg
        elif isinstance(node, FunctionNode | ast.ClassDef | ast.ExceptHandler | ast.MatchAs):
            name = node.name
        elif isinstance(node, ast.Global | ast.Nonlocal):
            self._mutated_names.update(node.names)
        if name:
            scope.bindings[name] += 1
            self._bound_names.add(name)

    def _record_usage(self, node: ast.AST, scope: _Scope) -> None:
        match node:
            case (
                ast.Assign(targets=[target], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.AugAssign(target=target, value=value)
            ):
                if isinstance(target, ast.Name):
                    scope.values[target.id], self._labels[value] = value, target.id
                elif isinstance(target, ast.Attribute):
                    self._labels[value] = target.attr
                    self._attribute_writes[target.attr].append((target.value, value))
            case ast.Return(value=ast.expr() as value):
                self._labels[value] = scope.function_name
                self._returns[scope.function_name].append(value)
            case ast.Call(func=ast.Attribute(value=receiver, attr=method), args=[*_, value]) if (
                method in _LIST_MUTATORS
            ):
                if isinstance(receiver, ast.Attribute):
                    self._attribute_writes[receiver.attr].append((receiver.value, value))
                elif isinstance(receiver, ast.Name):
                    self._mutated_names.add(receiver.id)
            case ast.Attribute(attr=attribute):
                self.attributes.add(attribute)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                self.functions.add(name)

    def _convert_expression(self, node: ast.expr, depth: int) -> ConfigNode | None:
        location = self.get_location(node)
        match node:
            case ast.Constant(value=value):
                return ConfigNode(None if value is None else _format_literal(value), location)
            case ast.List(elts=elements) | ast.Tuple(elts=elements):
                items = [self.evaluate_expression(element, depth) for element in elements]
                return ConfigNode(
                    items, location, any(isinstance(element, ast.Starred) for element in elements)
                )
            case ast.JoinedStr(values=parts):
                return _concatenate_strings(
                    [self.evaluate_expression(part, depth) for part in parts], location
                )
            case ast.FormattedValue(value=inner):
                return self.evaluate_expression(inner, depth)
            case ast.BinOp():
                return self._convert_binary_operation(node, depth)
            case ast.Name():
                return self._convert_name(node, depth)
            case ast.Call():
                return self._convert_call(node, depth)
            case ast.Attribute() | ast.Subscript():
                key = self.evaluate_expression(node.slice, depth) if isinstance(node, ast.Subscript) else None
                return ConfigNode(
                    {"key": key} if key else None,
                    location,
                    is_dynamic=True,
                    symbol=self.resolve_dotted_name(node),
                )
        return None

    def _convert_binary_operation(self, node: ast.BinOp, depth: int) -> ConfigNode | None:
        operands, location = (
            [self.evaluate_expression(node.left, depth), self.evaluate_expression(node.right, depth)],
            self.get_location(node),
        )
        if provider := _OPERATORS.get(type(node.op)):
            return _build_component(
                provider, ConfigNode({"conditions": ConfigNode(operands, location)}, location)
            )
        is_text = isinstance(node.op, ast.Add) and any(
            operand.text and not operand.text.isdigit() for operand in operands
        )
        return _concatenate_strings(operands, location) if is_text else None

    def _convert_name(self, node: ast.Name, depth: int) -> ConfigNode:
        """Return the value of a name that is bound once and never mutated, or else a dynamic node."""
        scope: _Scope | None = self._scopes[node]
        while scope and not scope.bindings[node.id]:
            scope = scope.parent
        if (
            not scope
            or scope.bindings[node.id] > 1
            or node.id not in scope.values
            or node.id in self._mutated_names
        ):
            return ConfigNode(None, self.get_location(node), is_dynamic=True, symbol=node.id)
        return replace(self.evaluate_expression(scope.values[node.id], depth), symbol=node.id)

    def _convert_call(self, node: ast.Call, depth: int) -> ConfigNode:
        name = self.resolve_dotted_name(node.func)
        if name.endswith(_STRING_WRAPPERS) and node.args:
            return self.evaluate_expression(node.args[0], depth)
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("strip", "lstrip", "rstrip"):
            return self.evaluate_expression(node.func.value, depth)
        if len(returns := self._returns.get(name, [])) == 1:
            # Inline a function whose only return value is a termination condition.
            result = self.evaluate_expression(returns[0], depth)
            if result["provider"].text.endswith(("Termination", "TerminationCondition")):
                return result
        arguments = {
            str(index): self.evaluate_expression(value, depth) for index, value in enumerate(node.args)
        }
        arguments |= {
            keyword.arg: self.evaluate_expression(keyword.value, depth)
            for keyword in node.keywords
            if keyword.arg
        }
        has_unpacking = any(not keyword.arg for keyword in node.keywords) or any(
            isinstance(value, ast.Starred) for value in node.args
        )
        return _build_component(name, ConfigNode(arguments, self.get_location(node), has_unpacking))


def _build_component(provider: str, config: ConfigNode) -> ConfigNode:
    """Build the node for a call. It is dynamic, so readers that expect a literal treat it as unknown."""
    return ConfigNode(
        {"provider": ConfigNode(provider, config.location), "config": config},
        config.location,
        is_dynamic=True,
    )


def _format_literal(value: object) -> str:
    # Clamp integers, because `str` raises ValueError for one with thousands of digits.
    return str(min(value, 10**18) if type(value) is int else value)


def _concatenate_strings(parts: list[ConfigNode], location: SourceLocation) -> ConfigNode:
    text = "".join(part.value if isinstance(part.value, str) else "…" for part in parts)
    return ConfigNode(text[:MAX_TEXT_LENGTH], location, any(part.is_dynamic for part in parts))
