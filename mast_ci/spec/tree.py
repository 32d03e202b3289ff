"""Parses YAML and JSON into `ConfigNode` trees, in which every value has a source location."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import yaml

from mast_ci.parsing.yaml_document import MAX_DEPTH, YamlDocument, parse_yaml
from mast_ci.spec.source import DuplicateKey, LocatedText, SourceFile, SourceLocation

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\s\[\]{},:"]++')


@dataclass(frozen=True, eq=False)
class ConfigNode:
    """A YAML, JSON or Python value with its location.

    Indexing with a missing key returns an empty node, so readers need no shape checks.
    """

    value: str | list[ConfigNode] | dict[str, ConfigNode] | None
    location: SourceLocation
    is_dynamic: bool = False
    """Whether the value depends, at least in part, on code that cannot be evaluated statically."""
    symbol: str = ""
    """The Python name that refers to the value, if any."""

    def __getitem__(self, key: str) -> ConfigNode:
        return self.entries.get(key) or ConfigNode(None, self.location, self.is_dynamic)

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def get_first(self, *keys: str) -> ConfigNode:
        """Return the child for the first of `keys` that is present, or an empty node."""
        return self[next((key for key in keys if key in self), keys[0])]

    @property
    def entries(self) -> dict[str, ConfigNode]:
        return self.value if isinstance(self.value, dict) else {}

    @property
    def items(self) -> list[ConfigNode]:
        """The list elements. A scalar or mapping counts as a list of one element."""
        return self.value if isinstance(self.value, list) else [] if self.value is None else [self]

    @property
    def text(self) -> str:
        return self.value.strip() if isinstance(self.value, str) else ""

    @property
    def located_text(self) -> LocatedText:
        return LocatedText(self.text, self.location)

    @property
    def is_set(self) -> bool:
        return self.is_dynamic or (bool(self.value) and self.text.lower() not in ("false", "no", "off"))

    @property
    def is_limit(self) -> bool:
        """Whether the value is a positive number, a placeholder or dynamic."""
        return self.is_dynamic or bool(re.match(r"\+?0*[1-9]|[${]", self.text))

    def walk_containers(self) -> Iterator[ConfigNode]:
        """Yield every list and mapping in this subtree once, in document order."""
        pending, seen = [self], set()
        while pending:
            node = pending.pop()
            if isinstance(node.value, list | dict) and id(node.value) not in seen:
                seen.add(id(node.value))
                yield node
                pending += reversed(node.value if isinstance(node.value, list) else node.value.values())


def collect_texts(*nodes: ConfigNode) -> list[LocatedText]:
    """Return the located text of each of `nodes` that is a non-empty string."""
    return [node.located_text for node in nodes if node.text]


def parse_yaml_document(source: SourceFile) -> YamlDocument:
    """Parse `source` strictly, as the native format requires: a duplicate key raises MastError."""
    return parse_yaml(_encode_yaml(source.text), source.path)


def parse_yaml_tree(source: SourceFile, text: str | None = None) -> ConfigNode:
    """Parse `text`, by default that of `source`, and record duplicate keys on `source`."""
    content = _encode_yaml(source.text if text is None else text)
    document = parse_yaml(content, source.path, partial(_drop_duplicate_keys, source))
    line = document.get_line([])
    return _convert_yaml_node(document.data, document.root, SourceLocation(source, line, line))


def _encode_yaml(text: str) -> bytes:
    # Replace the characters that only YAML treats as line breaks, so that line numbers stay correct.
    return re.sub("[\x85\u2028\u2029]", " ", text).encode()


def _drop_duplicate_keys(source: SourceFile, node: yaml.Node) -> None:
    """Keep only the last value of each duplicate key under `node`, as the frameworks' loaders do."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _drop_duplicate_keys(source, item)
    elif isinstance(node, yaml.MappingNode):
        pairs: dict[object, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            name = key.value if isinstance(key, yaml.ScalarNode) and key.value != "<<" else key
            if name in pairs:
                location, previous_line = (
                    SourceLocation(source, key.start_mark.line + 1),
                    pairs[name][0].start_mark.line + 1,
                )
                source.duplicate_keys.append(DuplicateKey(key.value, location, previous_line))
            pairs[name] = key, value
            _drop_duplicate_keys(source, value)
        node.value = list(pairs.values())


def _convert_yaml_node(data: Any, node: yaml.Node | None, location: SourceLocation) -> ConfigNode:
    """Convert `data` to a tree, with locations from `node`, which is None for values from a merge key."""

    def convert_child(value: Any, start_node: yaml.Node | None, value_node: yaml.Node | None) -> ConfigNode:
        if not start_node or not value_node:
            return _convert_yaml_node(value, None, location)
        return _convert_yaml_node(
            value,
            value_node,
            SourceLocation(location.source, start_node.start_mark.line + 1, value_node.end_mark.line + 1),
        )

    if isinstance(data, list):
        nodes = node.value if node else [None] * len(data)
        return ConfigNode(
            [
                convert_child(value, value_node, value_node)
                for value, value_node in zip(data, nodes, strict=True)
            ],
            location,
        )
    if isinstance(data, dict):
        pairs = {key.value: (key, value_node) for key, value_node in node.value} if node else {}
        return ConfigNode(
            {key: convert_child(value, *pairs.get(key, (None, None))) for key, value in data.items()},
            location,
        )
    return ConfigNode(data, location)


def parse_json_tree(source: SourceFile) -> ConfigNode:
    """Parse `source` as JSON and record duplicate keys on it. Raises MastError."""
    try:
        json.loads(source.text, parse_int=str)
    except json.JSONDecodeError as error:
        raise SourceLocation(source, error.lineno).create_error(
            f"is not JSON: {error.msg}", "Fix the syntax."
        ) from error
    except RecursionError as error:
        raise source.location.create_error(f"nests deeper than {MAX_DEPTH} levels", "Flatten it.") from error
    tokens = _tokenize_json(source)
    return _parse_json_value(*next(tokens), tokens, 0)


def _tokenize_json(source: SourceFile) -> Iterator[tuple[str, SourceLocation]]:
    location = SourceLocation(source, 1)
    for token in _JSON_TOKEN.finditer(source.text):
        if token[0] == "\n":
            location = SourceLocation(source, location.line + 1)
        else:
            yield token[0], location


def _parse_json_value(
    token: str, location: SourceLocation, tokens: Iterator[tuple[str, SourceLocation]], depth: int
) -> ConfigNode:
    if token not in ("[", "{"):
        return ConfigNode(
            json.loads(token) if token[0] == '"' else None if token == "null" else token, location
        )
    if depth >= MAX_DEPTH:
        raise location.create_error(f"nests deeper than {MAX_DEPTH} levels", "Flatten it.")
    items: list[ConfigNode] = []
    entries: dict[str, ConfigNode] = {}
    for child_token, child_location in tokens:
        if child_token in ("]", "}"):
            break
        if token == "[":
            items.append(_parse_json_value(child_token, child_location, tokens, depth + 1))
        else:
            if (key := json.loads(child_token)) in entries:
                child_location.source.duplicate_keys.append(
                    DuplicateKey(key, child_location, entries[key].location.line)
                )
            entries[key] = _parse_json_value(next(tokens)[0], child_location, tokens, depth + 1)
    return ConfigNode(items if token == "[" else entries, location)
