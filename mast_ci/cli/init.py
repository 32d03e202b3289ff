"""The `mast-ci init` command."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from pathlib import Path

import click

from mast_ci.cli.incident import open_trace_judge, reproduce_incidents
from mast_ci.config.agent import format_command
from mast_ci.config.loader import CONFIG_NAMES, load_criteria, load_settings, load_suite
from mast_ci.config.secrets import create_project_redactor
from mast_ci.errors import MastError
from mast_ci.files import MIB, read_bytes, write_atomically
from mast_ci.reports.sanitize import sanitize_log_text
from mast_ci.scaffold.action_source import (
    LOCAL_ACTION,
    ActionSource,
    build_local_action_files,
    detect_action_source,
    parse_action_source,
)
from mast_ci.scaffold.agent_detection import SourceScan, scan_sources
from mast_ci.scaffold.coding_agents import CodingProgram
from mast_ci.scaffold.project import ProjectLayout, inspect_project, read_text_or_empty
from mast_ci.scaffold.rendering import (
    GITIGNORE_PATTERNS,
    SCENARIO_PACKS,
    get_status_check_name,
    load_editor_schemas,
    render_suite_files,
    render_workflow_files,
)
from mast_ci.scaffold.trace_scenarios import TraceScenarioBuilder
from mast_ci.wording import join_with_and


@click.command("init")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option("--command", "agent_command", help="What starts your agent. Without it, init looks for one.")
@click.option(
    "--pack",
    "packs",
    multiple=True,
    type=click.Choice(list(SCENARIO_PACKS), case_sensitive=False),
    help="Add starter scenarios with faults and contracts. Repeatable.",
)
@click.option(
    "--from",
    "trace",
    type=click.Path(path_type=Path),
    metavar="TRACE",
    help="Add a scenario made from a run that failed, or one from each trace in a directory.",
)
@click.option(
    "--action",
    metavar="OWNER/REPO@REF",
    help="Where the workflow finds the Action, or `local` for a copy in your repository.",
)
@click.option(
    "--trials",
    type=click.IntRange(0, 100),
    metavar="N",
    help="How often to run each scenario made by --from. 0 runs none. Default: the suite's trials.",
)
def command(
    directory: Path,
    agent_command: str | None,
    packs: tuple[str, ...],
    trace: Path | None,
    action: str | None,
    trials: int | None,
) -> None:
    """Write a working mast.yml, scenario, policy and workflows. Files that exist are kept."""
    is_new = not any((directory / name).exists() for name in CONFIG_NAMES)
    action_source = parse_action_source(action) if action else None
    scan = scan_sources(directory, agent_command)
    detected_agents = scan.agents if is_new and not agent_command else []
    launch_command = format_command(detected_agents[0].value) if detected_agents else agent_command
    program = scan.coding_setup.program if scan.coding_setup and is_new else None
    project = inspect_project(
        directory,
        launch_command,
        detected_agents[0].file if detected_agents else "",
        program.package if program else None,
    )
    uses_sample = (
        not launch_command if is_new else "sample_agent." in read_text_or_empty(directory / CONFIG_NAMES[0])
    )
    api_key_variables = [] if uses_sample or (scan.coding_setup and not program) else scan.api_key_variables
    additions = {
        directory / "scenarios" / SCENARIO_PACKS[pack].name: SCENARIO_PACKS[pack].read_text("utf-8")
        for pack in packs
    }
    unsafe_files: set[Path] = set()
    if trace:
        has_agent = bool(agent_command or detected_agents)
        builder = _build_trace_scenarios(
            trace, directory, additions.values(), is_new=is_new, has_agent=has_agent
        )
        additions |= builder.file_contents
        unsafe_files = builder.unstubbed_write_files
    new_files = {file.resolve() for file in additions if trace and not file.exists()}
    for file, text in load_editor_schemas(directory).items():
        write_atomically(file, text)
    click.echo(f"wrote {directory / '.mast'}/ (schemas for your editor)")
    if is_new:
        _write_missing_files(
            render_suite_files(project, agent_command, scan, date.today(), additions=bool(additions))
        )
    elif not additions:
        click.echo("kept  the existing suite")
    _write_missing_files(additions)
    needs_workflows = is_new or not additions
    if needs_workflows:
        _write_workflows(project, action_source or detect_action_source(project.root), api_key_variables)
        _update_gitignore(project.root / ".gitignore")
    _remove_invalid_scenarios(directory, new_files)
    if detected_agents:
        click.echo(
            sanitize_log_text(
                f"\nDetected agent: {detected_agents[0]}. If that is wrong, change `agent` in mast.yml."
            )
        )
    elif is_new and not agent_command:
        _print_agent_instructions(scan)
    if is_new:
        _print_missing_programs(project, program)
    _check_suite(directory, [file for file in additions if file.exists()])
    if trace and trials != 0:
        _reproduce_new_scenarios(
            directory, new_files & {file.resolve() for file in builder.file_contents}, unsafe_files, trials
        )
    _print_next_steps(project, api_key_variables, all_steps=needs_workflows)


def _print_missing_programs(project: ProjectLayout, program: CodingProgram | None) -> None:
    install_commands = (
        {project.dependencies.tool: f"pip install {project.dependencies.tool}"}
        if project.dependencies.tool in ("uv", "poetry")
        else {}
    )
    install_commands |= {program.name: f"npm install --global {program.package}"} if program else {}
    for name, install_command in install_commands.items():
        if not shutil.which(name):
            click.echo(f"\nmast.yml needs `{name}`, which is not on your PATH. Install it: {install_command}")


def _print_agent_instructions(scan: SourceScan) -> None:
    click.echo(
        "\nNo agent was found, so mast.yml runs a sample. Replace it under `agent` with one of these:\n"
        "  node: src/agent.ts:answer     an exported function of the user's message, or a framework's agent\n"
        "  python: desk.agents:answer    the same in Python\n"
        "  command: ./run-agent          a program that reads the message on stdin and prints its answer\n"
        "  url: http://127.0.0.1:8000/chat    a running service"
    )
    if agent := scan.unexported_agent:
        click.echo(
            sanitize_log_text(
                f"{agent.file} has {agent.description} that it does not export. "
                f"Add `export`, and write `node: {agent.value}`. Importing the file must not run the agent."
            )
        )


def _build_trace_scenarios(
    source: Path, directory: Path, pack_texts: Iterable[str], *, is_new: bool, has_agent: bool
) -> TraceScenarioBuilder:
    """Generate a scenario for each trace in `source`. A new suite with an agent has the proxy and `auto`."""
    suite = None if is_new else load_settings(directory)
    has_proxy = suite.config.agent.capture == "proxy" if suite else has_agent
    with open_trace_judge(suite) as judge:
        builder = TraceScenarioBuilder(
            directory / "scenarios",
            _collect_scenario_ids(directory, pack_texts),
            suite.create_redactor(os.environ) if suite else create_project_redactor(directory, os.environ),
            judge,
            has_proxy=has_proxy,
            has_model=bool(judge) or (has_proxy and (not suite or suite.config.judge.is_auto)),
        )
        builder.add_traces(source)
    for error in builder.errors:
        click.echo(f"skipped {sanitize_log_text(str(error))}")
    for problem in sorted(builder.judge_problems):
        click.echo(sanitize_log_text(f"Only the rules diagnosed the trace. {problem}"))
    return builder


def _reproduce_new_scenarios(
    directory: Path, files: set[Path], unsafe_files: set[Path], trials: int | None
) -> None:
    for file in sorted(files & unsafe_files):
        click.echo(
            f"{os.path.relpath(file)} was not run: without `capture: proxy`, its tools would really write."
        )
    # `_check_suite` has already reported a suite that does not load.
    with suppress(MastError):
        reproduce_incidents(load_suite(directory), files - unsafe_files, trials)


def _collect_scenario_ids(directory: Path, pack_texts: Iterable[str]) -> set[str]:
    """Return the scenario ids in use, including those in unlisted files, `pack_texts` and the default."""
    scenario_ids = {"first", *SCENARIO_PACKS}
    with suppress(MastError):
        scenario_ids |= {loaded.scenario.id for loaded in load_criteria(directory).scenarios}
    files = (file for file in directory.glob("scenarios/*.y*ml") if file.is_file())
    for text in (*pack_texts, *(file.read_text("utf-8", "replace") for file in files)):
        scenario_ids |= {*re.findall(r"\bid: *[\"']?([\w-]+)", text)}
    return scenario_ids


def _remove_invalid_scenarios(directory: Path, new_files: set[Path]) -> None:
    """Delete each of `new_files` that prevents the suite from loading."""
    while new_files:
        try:
            load_suite(directory)
        except MastError as error:
            if error.file and (file := Path(error.file).resolve()) in new_files:
                file.unlink()
                click.echo(f"removed a scenario that does not load: {sanitize_log_text(str(error))}")
                continue
        return


def _write_missing_files(files: dict[Path, str]) -> None:
    for file, text in files.items():
        click.echo(f"{'kept ' if file.exists() else 'wrote'} {os.path.relpath(file)}")
        if not file.exists():
            write_atomically(file, text)


def _write_workflows(project: ProjectLayout, action: ActionSource, api_key_variables: list[str]) -> None:
    files = render_workflow_files(project, action.uses, api_key_variables)
    gate_path = next(iter(files))
    is_new, existing_text = not gate_path.exists(), read_text_or_empty(gate_path)
    is_callable = is_new or "workflow_call" in existing_text
    _write_missing_files(files if is_callable else {gate_path: files[gate_path]})
    if not is_callable and "schedule:" in existing_text:
        click.echo(
            "      In a public repository, GitHub disables a scheduled workflow after 60 inactive days. "
            "Delete it and run init again for a workflow without that risk."
        )
    if LOCAL_ACTION in (action.uses if is_new else existing_text):
        for file, content in build_local_action_files(project.root).items():
            write_atomically(file, content)
        click.echo(f"wrote {os.path.relpath(project.root / LOCAL_ACTION)}/ (a copy of mast-ci, as an Action)")
    elif is_new:
        click.echo(sanitize_log_text(f"      The workflow uses {action.uses}. {action.note}".rstrip()))


def _update_gitignore(gitignore_path: Path) -> None:
    content = read_bytes(gitignore_path, MIB) if gitignore_path.exists() else b""
    if missing_patterns := [
        pattern for pattern in GITIGNORE_PATTERNS if pattern.encode() not in content.splitlines()
    ]:
        separator = "\n" if content and not content.endswith(b"\n") else ""
        write_atomically(gitignore_path, content + (separator + "\n".join(missing_patterns) + "\n").encode())
        click.echo(f"added {' and '.join(missing_patterns)} to {os.path.relpath(gitignore_path)}")


def _check_suite(directory: Path, additions: list[Path]) -> None:
    """Print the suite's load error, or the `additions` that it does not include."""
    try:
        loaded_files = {loaded.file.resolve() for loaded in load_suite(directory).scenarios}
    except MastError as error:
        click.echo(f"\nThe suite does not load yet: {sanitize_log_text(str(error))}")
        return
    for file in additions:
        if file.resolve() not in loaded_files:
            click.echo(f"{file} is not in the suite yet: list it under `scenarios` in mast.yml.")


def _print_next_steps(project: ProjectLayout, api_key_variables: list[str], *, all_steps: bool) -> None:
    run_command = shlex.join(
        ["mast-ci", "run", *([] if project.suite_directory == Path() else [str(project.suite_directory)])]
    )
    if not all_steps:
        click.echo(f"\nNext: {run_command}")
        return
    unset_keys = [key for key in api_key_variables if not os.environ.get(key)]
    keys_clause = f", with {join_with_and(unset_keys)} set" if unset_keys else ""
    secrets_step = (
        f"Add {join_with_and(api_key_variables)} to the repository's Actions secrets. "
        if api_key_variables
        else ""
    )
    branch = project.default_branch
    click.echo(
        f"\nNext:\n  1. Run the scenarios{keys_clause}: {run_command}\n"
        f"  2. {secrets_step}Commit these files and push them to {branch}. "
        "That run stores the first baseline.\n"
        f"  3. Make the check required: on GitHub, under Settings > Rules > Rulesets, add a ruleset.\n"
        f'     Target {branch}, turn on "Require status checks to pass", and add '
        f'"{get_status_check_name(project)}".'
    )
