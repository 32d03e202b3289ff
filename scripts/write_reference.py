"""Writes docs/reference.md from the commands and the settings."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import click
import field_descriptions  # noqa: F401
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from mast_ci.cli import COMMANDS, main
from mast_ci.cli.judge_options import add_judge_options
from mast_ci.cli.options import add_gate_options
from mast_ci.config.agent import AgentSettings
from mast_ci.config.contract import CallPattern, Contract
from mast_ci.config.expectations import ExpectSettings
from mast_ci.config.fault import Fault
from mast_ci.config.judge import JudgeSettings
from mast_ci.config.matchers import ArgumentMatcher
from mast_ci.config.policy import Policy, ThresholdRules
from mast_ci.config.settings import Config, Scenario
from mast_ci.config.tools import ToolSettings
from mast_ci.parsing.validation import iter_model_classes

PAGE_PATH = Path(__file__).parents[1] / "docs" / "reference.md"

INTRODUCTION = """\
<!-- Written by scripts/write_reference.py. Change the code, then run it. -->
# Reference

## Exit codes

| Exit | Verdict | Meaning |
|---|---|---|
| 0 | `pass` | Everything was checked, and the policy holds |
| 1 | `fail` | The policy is violated |
| 2 | | A flag or a file is wrong, or there is nothing to run |
| 3 | `undecided` | No violation is proven, but errors or unjudged runs could hide one |

An advisory policy reports the verdict but exits 0.
`on_undecided: warn` does the same for an undecided verdict.

## Commands

A flag overrides `mast.yml`.
"""
SHARED_OPTION_GROUPS = {"gate options": add_gate_options, "judge options": add_judge_options}
SUITE_SECTIONS: dict[type, str] = {
    AgentSettings: "Agent",
    Scenario: "Scenarios",
    ExpectSettings: "Expectations",
    Contract: "Contracts",
    CallPattern: "Calls",
    ArgumentMatcher: "Matchers",
    ToolSettings: "Tools",
    Fault: "Faults",
    JudgeSettings: "Judge",
}
POLICY_SECTIONS: dict[type, str] = {ThresholdRules: "Thresholds"}
SECTIONS = SUITE_SECTIONS | POLICY_SECTIONS


def format_link(heading: str) -> str:
    return f"[{heading.lower()}](#{heading.lower().replace(' ', '-')})"


def format_entries(rows: Iterable[list[str]]) -> str:
    return "\n".join(f"- {name}: {' '.join(description.split())}" for name, description in rows)


def list_options(command: click.Command) -> list[list[str]]:
    records = (
        option.get_help_record(click.Context(command))
        for option in command.params
        if isinstance(option, click.Option)
    )
    return [[f"`{flag}`", description] for flag, description in filter(None, records)]


def iter_command_sections() -> Iterator[str]:
    shared = {
        name: list_options(click.command()(add(lambda: None))) for name, add in SHARED_OPTION_GROUPS.items()
    }
    for name in COMMANDS:
        command = main.get_command(click.Context(main), name)
        usage = command.collect_usage_pieces(click.Context(command))[1:]
        yield f"### `{' '.join(['mast-ci', name, *usage])}`"
        yield from (" ".join(paragraph.split()) for paragraph in command.help.split("\n\n"))
        rows = list_options(command)
        groups = [group for group, options in shared.items() if all(row in rows for row in options)]
        if specific_rows := [row for row in rows if not any(row in shared[group] for group in groups)]:
            yield format_entries(specific_rows)
        if groups:
            yield f"It takes the {' and the '.join(map(format_link, groups))}."
    for group, rows in shared.items():
        yield f"### {group.capitalize()}"
        yield format_entries(rows)


def describe_default(field: FieldInfo) -> str:
    if field.is_required():
        return "Required."
    value = field.default
    is_scalar = isinstance(value, bool | int | float | str) and value != ""
    return f"Default: `{json.dumps(value)}`." if is_scalar else ""


def iter_key_rows(model: type[BaseModel], path: str = "") -> Iterator[list[str]]:
    """Yield a row for each key of `model` and its nested models, except keys that have their own section."""
    inherited = {name for base in model.__mro__[1:] if base in SECTIONS for name in base.model_fields}
    for name, field in model.model_fields.items():
        if name in inherited:
            continue
        key = path + (field.alias or name)
        inner = next(iter_model_classes(field.annotation), None)
        section = next((SECTIONS[base] for base in inner.__mro__ if base in SECTIONS), "") if inner else ""
        cross_reference = f"See {format_link(section)}." if section else ""
        yield [f"`{key}`", f"{field.description or ''} {describe_default(field)} {cross_reference}"]
        if inner and inner not in SECTIONS:
            yield from iter_key_rows(inner, f"{key}.")


def iter_settings_sections(
    title: str, model: type[BaseModel], introduction: str, parts: dict[type, str]
) -> Iterator[str]:
    yield from (f"## {title}", introduction, format_entries(iter_key_rows(model)))
    for part, name in parts.items():
        yield from (f"### {name}", format_entries(iter_key_rows(part)))


def render_page() -> str:
    thresholds = f"A policy takes these keys, and also the {format_link(SECTIONS[ThresholdRules])}."
    sections = [
        INTRODUCTION.rstrip(),
        *iter_command_sections(),
        *iter_settings_sections(
            "mast.yml", Config, "[Writing scenarios](scenarios.md) has examples.", SUITE_SECTIONS
        ),
        *iter_settings_sections("Policy", Policy, thresholds, POLICY_SECTIONS),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
