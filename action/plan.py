"""The execution plan of one Action invocation: built once, read by each later step, and free of secrets."""

import json
import os
import re
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Self

from action.inputs import ActionInputs
from mast_ci.ci.artifacts import build_artifact_name, build_gate_key
from mast_ci.errors import MastError
from mast_ci.files import write_atomically

ATTEMPT_SUFFIX = ".attempt-"
"""Followed by the attempt number, it ends the artifact name of a re-run job."""

_GATE_OPTIONS = ("name", "policy", "baseline")
_JUDGE_OPTIONS = ("model", "base-url", "cache-dir")

COMMAND_OPTIONS = {
    "run": (*_GATE_OPTIONS, *_JUDGE_OPTIONS, "against"),
    "judge": (*_GATE_OPTIONS, *_JUDGE_OPTIONS),
    "gate": _GATE_OPTIONS,
    "merge": _GATE_OPTIONS,
    "spec": ("name", "policy", *_JUDGE_OPTIONS),
    "coverage": ("name", "policy", *_JUDGE_OPTIONS, "against"),
    "insights": (),
    "publish": (),
}
"""The command-line options that the Action sets for each command."""

REPORT_COMMANDS = ("coverage", "insights")
"""Commands with no verdict and no comment. Each writes `mast-<command>/<command>.html` and `.md`."""

_ARTIFACT_COMMANDS = ("merge", "insights", "publish")
"""Commands that operate on artifacts when `path` is empty."""


@dataclass(frozen=True)
class ActionPlan:
    command: str
    paths: list[str]
    name: str
    options: dict[str, str]
    baselines: list[str]
    """The paths in the `baseline` input."""
    fetches_results: bool
    """Whether to download a baseline or, for `insights`, a history."""
    args: list[str]
    shard: str
    """For example `2-of-4`. Empty for an unsharded suite."""
    posts_comment: bool
    in_container: bool
    image: str
    output_directory: str
    temp_directory: str

    @property
    def key(self) -> str:
        suffix = "coverage" if self.command == "coverage" else self.shard
        return ".".join(filter(None, [build_gate_key(self.name), suffix]))

    @property
    def state_directory(self) -> Path:
        """The plan's directory. It is the same in every run, because a cache is identified by its path."""
        return Path(self.temp_directory, "mast-ci", self.key)

    @property
    def file(self) -> Path:
        return self.state_directory / "plan.json"

    @property
    def shared_directory(self) -> Path:
        """The only part of RUNNER_TEMP that containers mount, which keeps the command files out of them."""
        return self.state_directory / "shared"

    @property
    def cache_directory(self) -> Path:
        return self.shared_directory / "cache"

    @property
    def baseline_directory(self) -> Path:
        return self.shared_directory / "fetched"

    @property
    def download_directory(self) -> Path:
        return self.shared_directory / "downloads"

    @property
    def download_pattern(self) -> str:
        """The glob of the artifacts to download from this run or from the run that triggered it."""
        if self.command == "merge" and not self.paths:
            return f"{build_artifact_name('shard', self.name)}.*"
        if self.command == "publish" and not self.paths:
            pattern = f"{build_artifact_name('results', self.name)}{{,{ATTEMPT_SUFFIX}*}}"
            return pattern if self.name else "mast-results-*"
        return ""

    def get_artifact_name(self, is_baseline: bool) -> str:
        if self.command in REPORT_COMMANDS:
            return build_artifact_name("coverage" if self.command == "coverage" else "insights", self.name)
        if self.shard:
            return f"{build_artifact_name('shard', self.name)}.{self.shard}"
        return build_artifact_name("baseline" if is_baseline else "results", self.name)

    def write_file(self) -> None:
        write_atomically(self.file, json.dumps(asdict(self)))

    @classmethod
    def read_from_inputs(cls, inputs: ActionInputs) -> Self:
        return cls(**json.loads(Path(inputs.get_text("plan")).read_bytes()))


def build_plan(inputs: ActionInputs, temp_directory: str, has_base: bool = False) -> ActionPlan:
    """Validate `inputs` and build the plan. `has_base` is true for pull request and merge queue events."""
    command = inputs.get_choice("command", COMMAND_OPTIONS)
    args = inputs.get_arguments("args")
    paths = inputs.get_paths("path") or _get_default_paths(command)
    name = _get_option_value(args, "--name") or inputs.get_text("name") or _derive_gate_name(command, paths)
    shard = _parse_shard(args)
    baseline = inputs.get_text("baseline").lower() or "auto"
    baselines = [] if baseline in ("auto", "none") else inputs.get_paths("baseline")
    options = {option: inputs.get_text(option) for option in ("policy", "model", "base-url")}
    options["against"] = _resolve_control_ref(
        _get_option_value(args, "--against") or inputs.get_text("against"),
        has_base and command in ("run", "coverage"),
    )
    for option, value in (*options.items(), ("baseline", baselines)):
        if value and option not in COMMAND_OPTIONS[command]:
            raise MastError(f"`command: {command}` takes no `{option}`", "Remove that input.")
    in_container = is_in_container(inputs)
    if inputs.get_text("image") and not in_container:
        raise MastError("`runner: host` uses no `image`", "Remove one of the two inputs.")
    needs_baseline = "baseline" in COMMAND_OPTIONS[command] and not _get_option_value(args, "--baseline")
    return ActionPlan(
        command=command,
        paths=paths,
        name=name,
        options={"name": name} | options,
        baselines=baselines if needs_baseline else [],
        fetches_results=(needs_baseline and baseline == "auto") or (command == "insights" and not paths),
        args=args,
        shard=shard,
        posts_comment=inputs.get_choice("comment", ("true", "false")) == "true"
        and not shard
        and command not in REPORT_COMMANDS,
        in_container=in_container,
        image=inputs.get_text("image"),
        output_directory=_resolve_output_directory(command, args),
        temp_directory=temp_directory,
    )


def is_in_container(inputs: ActionInputs) -> bool:
    return inputs.get_choice("runner", ("container", "host")) == "container"


def _resolve_control_ref(value: str, has_base: bool) -> str:
    """Return the ref for `--against`, or an empty string to run without a control."""
    if value.lower() in ("", "auto"):
        return "auto" if has_base else ""
    return "" if value.lower() == "none" else value


def _get_default_paths(command: str) -> list[str]:
    if command in ("judge", "gate"):
        expected_input = "trace files" if command == "judge" else "results"
        raise MastError(
            f"`command: {command}` needs the input `path`", f"Name the {expected_input}, or their directory."
        )
    return [] if command in _ARTIFACT_COMMANDS else ["."]


def _derive_gate_name(command: str, paths: list[str]) -> str:
    """Derive the gate's name from the normalized `paths`. It is empty for the repository root."""
    if command in _ARTIFACT_COMMANDS:
        return ""
    normalized_paths = [_normalize_path(re.sub(r"(^|/)mast\.ya?ml$", "", path)) for path in paths]
    return " ".join(["spec"] * (command == "spec") + [path for path in normalized_paths if path != "."])


def _normalize_path(path: str) -> str:
    """Normalize `path`, making it relative inside the workspace, whose location varies by runner."""
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else os.path.normpath(path)


def _get_option_value(args: list[str], flag: str) -> str:
    """Return the last value of `flag` in `args`, or an empty string."""
    value = ""
    for argument, next_argument in zip(args, [*args[1:], ""], strict=False):
        if argument == flag:
            value = next_argument
        elif argument.startswith(f"{flag}="):
            value = argument.removeprefix(f"{flag}=")
    return value


def _parse_shard(args: list[str]) -> str:
    text = _get_option_value(args, "--shard")
    if text and not re.fullmatch(r"[0-9]+/[0-9]+", text):
        raise MastError(f"--shard has the invalid value '{text}'", "Use the form I/N, such as 2/4.")
    return text.replace("/", "-of-")


def _resolve_output_directory(command: str, args: list[str]) -> str:
    default = f"mast-{command}" if command in REPORT_COMMANDS else "mast-results"
    output_directory = Path(_get_option_value(args, "--out") or _find_unused_directory(default))
    # upload-artifact rejects a path that contains `..`, or `.` after the first component.
    return str(output_directory.resolve() if ".." in output_directory.parts else output_directory)


def _find_unused_directory(name: str) -> str:
    """Return `name`, with a numeric suffix if an earlier gate of this job already uses it."""
    candidates = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(candidate for candidate in candidates if not Path(candidate).exists())
