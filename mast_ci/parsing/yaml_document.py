"""Parses YAML within size limits, and keeps the line number of each value."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mast_ci.errors import MastError
from mast_ci.files import MIB, read_bytes

MAX_BYTES = 16 * MIB
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
"""The limit on values after alias expansion, which can make a small file very large."""

_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_TAG = "tag:yaml.org,2002:"
_NUMBER_SIGN = re.compile(r" #\d\S{0,20}")
_NO_JSON_NUMBER = re.compile(r"^[-+]?0\d|:")

KeyPath = Sequence[str | int]


class ScalarLiteral(str):
    """An unquoted number or boolean with its source text, since users mean `id: 007` as a string."""

    value: bool | int | float


def resolve_scalars(data: Any) -> Any:
    """Return `data` with each ScalarLiteral replaced by its number or boolean."""
    if isinstance(data, ScalarLiteral):
        return data.value
    if isinstance(data, dict):
        return {key: resolve_scalars(value) for key, value in data.items()}
    if isinstance(data, list):
        return [resolve_scalars(item) for item in data]
    return data


@dataclass(frozen=True)
class YamlDocument:
    """The data of a YAML file, with the node tree that locates each value."""

    path: Path
    data: Any
    root: yaml.Node | None

    def get_line(self, location: KeyPath) -> int:
        """Return the line number of the deepest key or item of `location` that exists in the file."""
        node, line = self.root, self.root.start_mark.line if self.root else 0
        for part in location:
            if isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                line = node.start_mark.line
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value.lower() == str(part).lower():
                        node, line = value, key.start_mark.line
        return int(line) + 1

    def create_error(self, location: KeyPath, cause: str, remedy: str = "") -> MastError:
        """Return an error that names this file and the line of `location`."""
        return MastError(cause, remedy, file=self.path, line=self.get_line(location))


def read_yaml(path: Path) -> YamlDocument:
    """Parse the configuration file at `path`, rejecting unquoted text that a `#` would truncate."""
    source = read_bytes(path, MAX_BYTES)
    document = parse_yaml(source, path)
    _reject_accidental_comments(source, path)
    return document


def _reject_accidental_comments(source: bytes, path: Path) -> None:
    lines = source.decode("utf-8-sig", errors="replace").splitlines()
    candidate_lines = {number: line for number, line in enumerate(lines) if _NUMBER_SIGN.search(line)}
    for event in yaml.parse(source, _Loader) if candidate_lines else ():
        end = event.end_mark if isinstance(event, yaml.ScalarEvent) and not event.style else None
        if end and (match := _NUMBER_SIGN.match(candidate_lines.get(end.line, ""), end.column)):
            cause = f"YAML takes '{match[0].strip()}' for the start of a comment"
            remedy = "Quote the whole text or, if it is a comment, put a space after the '#'."
            raise MastError(cause, remedy, file=path, line=end.line + 1)


def parse_yaml(source: bytes, path: Path, prepare: Callable[[yaml.Node], None] | None = None) -> YamlDocument:
    """Parse `source`, calling `prepare` on the node tree before it is converted to data. Raises MastError."""
    try:
        _check_limits(source)
        root = yaml.compose(source, _Loader)
        if root and prepare:
            prepare(root)
        return YamlDocument(path, _build_value(root) if root else None, root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        remedy = error.note or _get_syntax_remedy(source, error.problem or "")
        cause = " ".join(filter(None, (error.context, error.problem)))
        raise MastError(f"cannot be read as YAML: {cause}", remedy, file=path, line=line) from error
    except yaml.reader.ReaderError as error:
        line = source.count(b"\n", 0, error.position) + 1
        remedy = "Save it as UTF-8, without control characters."
        raise MastError(f"cannot be read as YAML: {error.reason}", remedy, file=path, line=line) from error


def _get_syntax_remedy(source: bytes, problem: str) -> str:
    """Return a hint for the syntax error `problem`, detecting pasted code fences and no-break spaces."""
    if re.search(rb"(?m)^(?:\xef\xbb\xbf)?```", source):
        return "Remove the lines that start with ```, which belong to Markdown."
    if match := re.search(rb"(?m)(?:[:-]|^ *)\xc2\xa0", source):
        line = source.count(b"\n", 0, match.start()) + 1
        return f"Replace the no-break space in line {line} with a plain one."
    if "escape" in problem:
        return "Put text that contains a backslash in single quotes."
    return "Indent with spaces, and quote text that contains ': ' or starts with a symbol."


def _create_yaml_error(mark: Any, problem: str, remedy: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark, note=remedy)


@dataclass
class _NodeSize:
    value_count: int = 1
    character_count: int = 0
    depth: int = 0


def _check_limits(source: bytes) -> None:
    """Reject `source` if it exceeds a limit after alias expansion. Does not recurse."""
    anchor_sizes: dict[str | None, _NodeSize] = {}
    open_nodes: list[tuple[str | None, _NodeSize]] = [(None, _NodeSize())]
    for event in yaml.parse(source, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, _NodeSize(depth=1)))
            size = _NodeSize(value_count=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size = open_nodes.pop()
            anchor_sizes[anchor] = size
        elif isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = size = _NodeSize(character_count=len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchor_sizes:
                remedy = "Define the anchor in full before its alias, or quote text that starts with '*'."
                raise _create_yaml_error(
                    event.start_mark, f"the alias '*{event.anchor}' is not defined", remedy
                )
            size = anchor_sizes[event.anchor]
        else:
            continue
        parent = open_nodes[-1][1]
        parent.value_count += size.value_count
        parent.character_count += size.character_count
        parent.depth = max(parent.depth, size.depth + 1)
        if len(open_nodes) - 1 + size.depth > MAX_DEPTH:
            raise _create_yaml_error(
                event.start_mark, f"it nests deeper than {MAX_DEPTH} levels", "Flatten it."
            )
        if parent.value_count > MAX_VALUES or parent.character_count > 4 * MAX_BYTES:
            problem = f"it expands to more than {MAX_VALUES:,} values or {4 * MAX_BYTES // MIB} MiB"
            raise _create_yaml_error(event.start_mark, problem, "Use fewer aliases, or split the file.")


def _build_value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_build_value(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _build_mapping(node)
    kind = node.tag.removeprefix(_TAG)
    if kind == "null":
        return None
    # To YAML 1.1, the postcode 01234 is 668, and the time 12:30 is 750.
    if kind not in ("bool", "int", "float") or _NO_JSON_NUMBER.search(node.value):
        return node.value
    literal = ScalarLiteral(node.value)
    try:
        literal.value = yaml.constructor.SafeConstructor().construct_object(node)
    except ValueError, KeyError, IndexError:
        return node.value
    return literal


def _build_mapping(node: yaml.MappingNode) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    explicit: dict[str, Any] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _create_yaml_error(
                key.start_mark, "a key is a list or a mapping", "Quote text that contains braces."
            )
        if key.tag == f"{_TAG}merge":
            for parent in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(parent, yaml.MappingNode):
                    raise _create_yaml_error(
                        key.start_mark, "'<<' needs a mapping", "Point it at a mapping's anchor."
                    )
                merged |= _build_mapping(parent)
        elif key.value in explicit:
            raise _create_yaml_error(
                key.start_mark, f"the key '{key.value}' appears twice", "Keep one of them."
            )
        else:
            explicit[key.value] = _build_value(value)
    return merged | explicit
