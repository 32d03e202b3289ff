"""Renders the files of a new project from templates."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mast_ci.scaffold.agent_detection import SourceScan
from mast_ci.scaffold.detected_agent import DetectedAgent, SettingValue
from mast_ci.scaffold.project import ProjectLayout

GITIGNORE_PATTERNS = ("mast-results/", ".mast-cache/")

_PACKAGE_DIRECTORY = Path(__file__).parent
_SAMPLE_AGENTS = {
    "sample_agent.py": {"command": "python3 sample_agent.py"},
    "sample_agent.mjs": {"node": "sample_agent.mjs:answer"},
}
_WORKSPACE = "fixtures/workspace"
_MAX_ALTERNATIVE_AGENTS = 3

SCENARIO_PACKS = {file.stem: file for file in sorted((_PACKAGE_DIRECTORY / "packs").glob("*.yml"))}


def _format_yaml_value(value: SettingValue) -> str:
    """Format `value` as a single-line YAML value, quoted only if necessary."""
    if isinstance(value, dict):
        pairs = (": ".join(map(_format_yaml_value, pair)) for pair in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_yaml_value, value))}]"
    if (
        re.fullmatch(r"\.|(?!\.\.\.)[a-zA-Z./][\w./ =:-]*\w", value)
        and ": " not in value
        and yaml.safe_load(value) == value
    ):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).rstrip()


def _render_template(name: str, **context: object) -> str:
    # GitHub's expression syntax conflicts with Jinja's default delimiters.
    templates = Environment(
        loader=FileSystemLoader(_PACKAGE_DIRECTORY),
        block_start_string="[%",
        block_end_string="%]",
        variable_start_string="[[",
        variable_end_string="]]",
        undefined=StrictUndefined,
        keep_trailing_newline=True,
    )
    templates.filters["quoted"] = _format_yaml_value
    return templates.get_template(f"{name}.j2").render(context)


def render_suite_files(
    project: ProjectLayout, command: str | None, scan: SourceScan, today: date, *, additions: bool
) -> dict[Path, str]:
    """Render the suite for `command`, else the first agent of `scan`, else a sample agent.

    `additions` is true when scenarios come from packs or traces. Those require the proxy, and the sample
    agent cannot run them.
    """
    detected_agents, coding_setup = [] if command else scan.agents, scan.coding_setup
    directory, uses_sample = project.suite_directory, not (command or detected_agents)
    sample_name = "sample_agent.py" if project.dependencies.python_version else "sample_agent.mjs"
    config = _render_template(
        "mast.yml",
        agent={**_build_agent_settings(project, detected_agents[0]), **detected_agents[0].extra_settings}
        if detected_agents
        else {"command": command}
        if command
        else _SAMPLE_AGENTS[sample_name],
        others=detected_agents[1 : 1 + _MAX_ALTERNATIVE_AGENTS],
        sample=uses_sample,
        control_setup=project.control_setup,
        additions=additions,
        proxy=(additions or scan.supports_proxy) and not uses_sample,
        reuse=scan.supports_proxy and not uses_sample,
        mcp=None if uses_sample else scan.mcp,
        coding_setup=coding_setup,
        workspace=_WORKSPACE,
    )
    files = {
        directory / "mast.yml": config,
        directory / "policy.yml": _render_template("policy.yml", next_quarter=today + timedelta(days=90)),
    }
    if coding_setup:
        files[directory / _WORKSPACE / ".gitkeep"] = ""
    if coding_setup and coding_setup.evals_files:
        files[directory / "scenarios" / "evals.yml"] = _render_template(
            "evals.yml", files=coding_setup.evals_files
        )
    elif uses_sample or not additions:
        files[directory / "scenarios" / "first.yml"] = _render_template(
            "first.yml", is_detected=bool(detected_agents)
        )
    if uses_sample:
        files[directory / sample_name] = _render_template(sample_name)
    return files


def _build_agent_settings(project: ProjectLayout, agent: DetectedAgent) -> dict[str, str | list[str]]:
    """Return the `agent` settings. uv and Poetry need `run`, as their environment is not on PATH."""
    tool, value = project.dependencies.tool, agent.value
    if tool not in ("uv", "poetry") or (agent.config_key == "command" and not agent.file.endswith(".py")):
        return {agent.config_key: value}
    relative_directory = os.path.relpath(project.dependencies.directory, project.suite_path)
    run_prefix = [
        tool,
        *([] if relative_directory.partition("/")[0] in (".", "..") else ["--project", relative_directory]),
        "run",
    ]
    if agent.config_key == "python":
        return {"python": value, "interpreter": shlex.join([*run_prefix, "python"])}
    return {
        agent.config_key: f"{shlex.join(run_prefix)} {value}"
        if isinstance(value, str)
        else [*run_prefix, *value]
    }


def get_status_check_name(project: ProjectLayout) -> str:
    """Return the name of the gate's status check on GitHub."""
    return "Agent scenarios" + ("" if project.suite_path == "." else f" in {project.suite_path}")


def render_workflow_files(
    project: ProjectLayout, action: str, api_key_variables: Sequence[str]
) -> dict[Path, str]:
    """Render the gate's workflow, then the weekly one. The agent receives `api_key_variables` as secrets."""
    suffix = "" if project.suite_path == "." else "-" + re.sub(r"\W+", "-", project.suite_path)
    gate_name, weekly_name = f"mast-ci{suffix}.yml", f"mast-ci{suffix}-weekly.yml"
    directory, check_name = project.root / ".github" / "workflows", get_status_check_name(project)
    context = {
        "project": project,
        "suffix": suffix,
        "action": action,
        "keys": api_key_variables,
        "check": check_name,
    }
    return {
        directory / gate_name: _render_template("workflow.yml", weekly_name=weekly_name, **context),
        directory / weekly_name: _render_template("weekly.yml", gate_name=gate_name, **context),
    }


def load_editor_schemas(directory: Path) -> dict[Path, str]:
    names = (f"{kind}.schema.json" for kind in ("mast", "scenarios", "policy"))
    return {
        directory / ".mast" / name: (_PACKAGE_DIRECTORY.parent / "schemas" / name).read_text("utf-8")
        for name in names
    }
