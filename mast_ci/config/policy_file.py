"""Loads a policy by preset name or path, and resolves its `extends` chain."""

from pathlib import Path
from typing import Any

import yaml

from mast_ci.config.policy import Policy
from mast_ci.errors import MastError, suggest_name
from mast_ci.files import get_resource_directory
from mast_ci.parsing.validation import validate_model
from mast_ci.parsing.yaml_document import YamlDocument, read_yaml

DEFAULT_PRESET = "default"

_SECTIONS = ("limits", "waivers", "without_baseline", "spec", "rules")


def list_presets() -> dict[str, Path]:
    return {file.stem: file for file in sorted(get_resource_directory("policies").glob("*.yml"))}


def load_policy(name_or_path: str, base_directory: Path) -> Policy:
    """Load the preset or policy file `name_or_path`. A path is relative to `base_directory`."""
    return _load_with_parents(_resolve_policy_path(name_or_path, base_directory))


def load_stored_policy(stored_policy: dict[str, Any] | None, file: Path) -> Policy:
    """Validate the `stored_policy` of the results in `file`, or load the default preset if there is none."""
    if not stored_policy:
        return load_policy(DEFAULT_PRESET, file.parent)
    try:
        policy = validate_model(Policy, YamlDocument(file, None, None), stored_policy, ["policy"])
    except MastError as error:
        raise MastError(error.cause, f"{error.remedy} Or choose one with --policy.", file=file) from error
    if policy.extends is None:
        return policy
    # Results may come from a fork, so they must not reference a local file.
    if policy.extends.lower() not in list_presets():
        raise MastError(
            f"policy.extends is {policy.extends!r}, but stored results can extend only a preset",
            "Pass the file with --policy.",
            file=file,
        )
    return policy.merge_onto(load_policy(policy.extends, file.parent))


def _resolve_policy_path(name: str, base_directory: Path) -> Path:
    if preset := list_presets().get(name.strip().lower()):
        return preset
    path = base_directory / name
    try:
        if path.exists():
            return path
        sibling_files = {file.name.lower(): file for file in sorted(path.parent.glob("*.[yY]*[mM][lL]"))}
    except OSError, ValueError:
        sibling_files = {}
    if case_insensitive_match := sibling_files.get(path.name.lower()):
        return case_insensitive_match
    remedy = suggest_name(
        path.name, [*list_presets(), *(file.name for file in sibling_files.values() if file.stem != "mast")]
    )
    raise MastError(
        f"the policy '{name}' is neither a preset nor a file in {base_directory.resolve()}", remedy
    )


def _load_with_parents(path: Path) -> Policy:
    chain: dict[Path, Policy] = {}
    while True:
        document = read_yaml(path)
        policy = chain[path.resolve()] = _parse_policy(document)
        if policy.extends is None:
            break
        try:
            path = _resolve_policy_path(policy.extends, path.parent)
        except MastError as error:
            raise document.create_error(["extends"], error.cause, error.remedy) from error
        if path.resolve() in chain:
            cycle = " → ".join(file.name for file in [*chain, path])
            raise document.create_error(
                ["extends"], f"'extends' has a cycle: {cycle}", "Remove one of these 'extends' keys."
            )
    merged = Policy()
    for policy in reversed(chain.values()):
        merged = policy.merge_onto(merged)
    return merged.model_copy(update={"extends": None})


def _parse_policy(document: YamlDocument) -> Policy:
    if not document.data:
        raise MastError("contains no policy", "Start with the line 'extends: default'.", file=document.path)
    _drop_blank_sections(document.root, document.data, document.path)
    return validate_model(Policy, document, document.data)


def _drop_blank_sections(node: yaml.Node | None, data: Any, file: Path) -> None:
    """Remove empty sections from `data` and reject other empty keys, so that only an explicit `null` disables
    a rule.
    """
    if not isinstance(node, yaml.MappingNode) or not isinstance(data, dict):
        return
    for key, value in node.value:
        if value.value != "" or data.get(key.value, "") is not None:
            _drop_blank_sections(value, data.get(key.value), file)
        elif key.value.lower() in _SECTIONS:
            del data[key.value]
        else:
            remedy = "Set a value, or write null to disable it."
            raise MastError(f"'{key.value}' has no value", remedy, file=file, line=key.start_mark.line + 1)
