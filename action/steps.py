"""The Action's steps. Only fetching and publishing receive the token, and only the gate the judge's key."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from action.base_fetch import fetch_base_commit
from action.container import ContainerRuntime, get_image_archive_path
from action.host import HostRuntime
from action.inputs import ActionInputs, expand_globs
from action.plan import (
    ATTEMPT_SUFFIX,
    COMMAND_OPTIONS,
    REPORT_COMMANDS,
    ActionPlan,
    build_plan,
    is_in_container,
)
from action.processes import CommandOutcome, run_command, run_in_log_group
from mast_ci.ci.artifacts import build_artifact_name, get_baseline_rejection_reason
from mast_ci.ci.job import GitHubJob, build_result_outputs
from mast_ci.errors import MastError
from mast_ci.files import MIB, read_text

HISTORY_LENGTH = 60
BASELINE_POOL_SIZE = 10
"""The number of stored results that form a gate's history."""
MAX_COMMENTS = 20
"""The limit for one triggering run, since a fork can upload any number of artifacts."""

_VERDICT_EXIT_CODES = (0, 1, 3)
_USAGE_EXIT_CODE = 2

type JobEnvironment = Mapping[str, str]


def locate_install_cache(job: GitHubJob, environment: JobEnvironment) -> None:
    """Output the cache path and key of the mast-ci installation, for restoring before `prepare_job`."""
    inputs = ActionInputs(environment)
    path = (
        get_image_archive_path(environment)
        if is_in_container(inputs)
        else HostRuntime(environment).get_cache_path()
    )
    if path and not inputs.get_text("image"):
        job.set_outputs({"path": path, "key": f"mast-ci.install-{path.name}"})


def prepare_job(job: GitHubJob, environment: JobEnvironment) -> None:
    """Save the plan, install mast-ci, and output the conditions of the later steps."""
    plan = build_plan(ActionInputs(environment), environment["RUNNER_TEMP"], bool(job.base_commit))
    if plan.download_pattern and not _has_artifact_actions(environment):
        hint = "Download them with actions/download-artifact@v3-node20, and set `path` to their directories."
        raise MastError("On GitHub Enterprise Server the Action cannot download artifacts", hint)
    shutil.rmtree(plan.state_directory, ignore_errors=True)
    plan.write_file()
    installed = _create_runtime(plan, environment).install_gate()
    job.set_outputs(
        {
            "plan": plan.file,
            "installed": _format_boolean(installed),
            "command": plan.command,
            "fetches": _format_boolean(plan.fetches_results or bool(plan.options["against"])),
            "comments": _format_boolean(plan.posts_comment),
            "uploads": _format_boolean(_has_artifact_actions(environment)),
            "cache": plan.cache_directory if "cache-dir" in COMMAND_OPTIONS[plan.command] else "",
            "cache-key": f"mast-ci-{plan.key}",
            "download-pattern": plan.download_pattern,
            "downloads": plan.download_directory,
        }
    )


def fetch_baseline_and_base(job: GitHubJob, environment: JobEnvironment) -> None:
    inputs = ActionInputs(environment)
    plan = ActionPlan.read_from_inputs(inputs)
    if control_ref := plan.options["against"]:
        fetch_base_commit(
            job, control_ref, expand_globs(plan.paths)[0], environment, inputs.get_text("token")
        )
    if not plan.fetches_results:
        return
    arguments = ["baseline", f"--name={plan.name}", f"--out={plan.baseline_directory}"]
    arguments.append(
        f"--history={HISTORY_LENGTH}" if plan.command == "insights" else f"--pool={BASELINE_POOL_SIZE}"
    )
    outcome = run_command(
        _create_runtime(plan, environment).build_gate_command(
            arguments, {"GITHUB_TOKEN": inputs.get_text("token")}
        )
    )
    if outcome.exit_code:
        raise _build_command_error("baseline", outcome)


def run_setup(job: GitHubJob, environment: JobEnvironment) -> None:
    inputs = ActionInputs(environment)
    runtime = _create_runtime(ActionPlan.read_from_inputs(inputs), environment)
    if exit_code := run_in_log_group(
        "Run `setup`", runtime.build_setup_command(inputs.get_text("setup"), inputs.get_variables())
    ):
        raise MastError(f"The `setup` command exited with {exit_code}", runtime.setup_hint)


def run_gate(job: GitHubJob, environment: JobEnvironment, *extra_arguments: str) -> None:
    """Run the planned command with `extra_arguments`.

    The step succeeds on any verdict, so that the results are uploaded and published before the job fails.
    """
    inputs = ActionInputs(environment)
    plan = ActionPlan.read_from_inputs(inputs)
    output_directory = Path(plan.output_directory)
    api_key = inputs.get_text("api-key") or environment.get("MAST_JUDGE_API_KEY")
    variables = inputs.get_variables() | ({"MAST_JUDGE_API_KEY": api_key} if api_key else {})
    previous_snapshot = _snapshot_json_files(output_directory)
    outcome = run_command(
        _create_runtime(plan, environment).build_gate_command(
            [*_build_gate_arguments(plan), *extra_arguments], variables
        )
    )
    if plan.in_container:
        _remove_symlinks(plan.cache_directory)
        _remove_symlinks(output_directory)
    job.set_outputs({"cache-filled": _format_boolean(any(plan.cache_directory.glob("*")))})
    has_new_files = bool(_snapshot_json_files(output_directory) - previous_snapshot)
    has_verdict = has_new_files and outcome.exit_code in _VERDICT_EXIT_CODES
    job.set_outputs({"completed": _format_boolean(has_verdict or outcome.exit_code in (0, _USAGE_EXIT_CODE))})
    if has_verdict:
        _write_step_outputs(plan, job, outcome.exit_code, environment)
    elif has_new_files and outcome.exit_code == _USAGE_EXIT_CODE and plan.command == "spec":
        job.write_annotation(
            "error", "A definition could not be read. The review names it, and covers the others."
        )
        _write_step_outputs(plan, job, outcome.exit_code, environment)
    elif outcome.exit_code == 0 and not {"--changed", "--dry-run"}.isdisjoint(plan.args):
        # `spec` found no definition among the changed files, or `coverage` only printed its estimate.
        job.set_outputs({"exit-code": 0})
    else:
        raise _build_command_error(plan.command, outcome)


def recover_killed_gate(job: GitHubJob, environment: JobEnvironment) -> None:
    """Report the completed runs in the journal of a gate that the runner killed.

    A runner kills a cancelled step after ten seconds.
    """
    run_gate(job, environment, "--resume", "--time-limit=0")


def publish_comments(job: GitHubJob, environment: JobEnvironment) -> None:
    inputs = ActionInputs(environment)
    plan = ActionPlan.read_from_inputs(inputs)
    runtime = _create_runtime(plan, environment)
    is_publish_command = plan.command == "publish"
    directories = _resolve_input_paths(plan)[:MAX_COMMENTS] if is_publish_command else [plan.output_directory]
    if not directories:
        job.write_annotation(
            "notice", "The run that triggered this one uploaded no results, so there is no comment."
        )
    options = plan.args if is_publish_command else [f"--report-url={inputs.get_text('report-url')}"]
    token_variables = {"GITHUB_TOKEN": inputs.get_text("token")}
    outcomes = [
        run_command(runtime.build_gate_command(["publish", directory, *options], token_variables))
        for directory in directories
    ]
    for outcome in outcomes:
        if outcome.exit_code and is_publish_command:
            raise _build_command_error("publish", outcome)
        if outcome.exit_code:
            job.write_annotation(
                "warning",
                f"The comment was not posted, and the verdict is unaffected. {outcome.error_message}",
            )


def _write_step_outputs(
    plan: ActionPlan, job: GitHubJob, exit_code: int, environment: JobEnvironment
) -> None:
    output_directory = Path(plan.output_directory)
    results = _read_results_json(output_directory)
    pass_rate = results.get("decision", {}).get("totals", {}).get("pass_rate")
    job.set_outputs(build_result_outputs(results.get("verdict"), pass_rate, output_directory))
    artifact = plan.get_artifact_name(_should_store_baseline(plan, job, results))
    attempt = environment.get("GITHUB_RUN_ATTEMPT") or "1"
    # Of two artifacts with one name, download-artifact takes the higher id, which may be the older one.
    if attempt != "1" and _has_artifact_actions(environment):
        if plan.shard:
            artifact += ATTEMPT_SUFFIX + attempt
        elif artifact == build_artifact_name("results", plan.name):
            job.set_outputs({"copy": artifact + ATTEMPT_SUFFIX + attempt})
    job.set_outputs({"artifact": artifact, "exit-code": 0 if plan.shard else exit_code})
    if plan.command in REPORT_COMMANDS:
        job.set_outputs({"report": output_directory / f"{plan.command}.html"})
    summary = output_directory / (f"{plan.command}.md" if plan.command in REPORT_COMMANDS else "comment.md")
    if summary.is_file() and not plan.shard:
        job.append_summary(read_text(summary, MIB))


def _create_runtime(plan: ActionPlan, environment: JobEnvironment) -> ContainerRuntime | HostRuntime:
    return ContainerRuntime(environment, plan) if plan.in_container else HostRuntime(environment)


def _build_gate_arguments(plan: ActionPlan) -> list[str]:
    """Build the mast-ci arguments. The `args` input comes last, so it takes precedence."""
    options = plan.options | {"cache-dir": str(plan.cache_directory)}
    flags = [f"--{name}={options[name]}" for name in COMMAND_OPTIONS[plan.command] if options.get(name)]
    if "baseline" in COMMAND_OPTIONS[plan.command]:
        baselines = [str(plan.baseline_directory)] if plan.fetches_results else expand_globs(plan.baselines)
        flags += [f"--baseline={baseline}" for baseline in baselines]
    paths = _resolve_input_paths(plan)
    if not paths and plan.command == "merge":
        hint = "Give this job the same `name` as the shards, and put them in its `needs`."
        raise MastError(f"This run has no artifact named {plan.download_pattern}", hint)
    if not paths:
        hint = "See the log above for the cause. Give this job the same `name` as the gate."
        raise MastError("No stored results were fetched", hint)
    return [plan.command, *paths, f"--out={plan.output_directory}", *flags, *plan.args]


def _resolve_input_paths(plan: ActionPlan) -> list[str]:
    if plan.paths:
        return _select_latest_attempts(expand_globs(plan.paths))
    source = plan.baseline_directory if plan.command == "insights" else plan.download_directory
    # download-artifact extracts a single artifact directly, and several into one subdirectory each.
    files = list(source.glob("results.json")) or source.glob("*/results.json")
    return _select_latest_attempts(sorted(str(file.parent) for file in files))


def _select_latest_attempts(directories: list[str]) -> list[str]:
    """Keep only the latest attempt of each re-run job in `directories`."""
    matches = {
        directory: re.fullmatch(rf"(.*){re.escape(ATTEMPT_SUFFIX)}(\d+)", directory)
        for directory in directories
    }
    reruns = sorted((int(match[2]), match[1], directory) for directory, match in matches.items() if match)
    latest = {base_name: directory for _, base_name, directory in reruns}
    superseded = {*latest, *(directory for *_, directory in reruns)} - {*latest.values()}
    return [directory for directory in directories if directory not in superseded]


def _snapshot_json_files(output_directory: Path) -> set[tuple[str, int]]:
    """Return the name and mtime of each JSON file, to detect whether a command wrote results.

    This distinguishes the exit code of a verdict from that of a crash.
    """
    return {(file.name, file.lstat().st_mtime_ns) for file in output_directory.glob("*.json")}


def _remove_symlinks(directory: Path) -> None:
    """Delete symlinks in `directory`. Uploads run on the host, where one could expose any file."""
    for path in [directory] if directory.is_symlink() else list(directory.rglob("*")):
        if path.is_symlink():
            path.unlink()


def _read_results_json(output_directory: Path) -> dict[str, Any]:
    file = output_directory / "results.json"
    results: dict[str, Any] = json.loads(file.read_bytes()) if file.is_file() else {}
    return results


def _should_store_baseline(plan: ActionPlan, job: GitHubJob, results: Mapping[str, Any]) -> bool:
    if not job.produces_baseline or plan.shard or "baseline" not in COMMAND_OPTIONS[plan.command]:
        return False
    if reason := get_baseline_rejection_reason(results):
        job.write_annotation("notice", f"The previous baseline stays in use, because {reason}.")
    return reason is None


def _has_artifact_actions(environment: JobEnvironment) -> bool:
    """Return False on GitHub Enterprise Server, which the current artifact actions do not support."""
    host = urlsplit(environment.get("GITHUB_SERVER_URL") or "https://github.com").hostname or ""
    return host == "github.com" or host.endswith(".ghe.com")


def _build_command_error(command: str, outcome: CommandOutcome) -> MastError:
    return MastError(
        outcome.error_message or f"`mast-ci {command}` exited with {outcome.exit_code} and wrote no results"
    )


def _format_boolean(value: bool) -> str:
    return "true" if value else "false"
