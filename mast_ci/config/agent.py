"""The `agent` and `variants` sections of mast.yml."""

import re
import shlex
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from mast_ci.parsing.field_types import AnyCase, FreeForm, Seconds, StringList, check_url
from mast_ci.parsing.validation import StrictModel, create_key_error

MAX_JOBS = 256
PORT_PLACEHOLDER = re.compile(r"\$?\{port\}", re.IGNORECASE)
"""Matches the placeholder for the port of a service that `agent.start` starts."""

_LOCAL_URL = re.compile(r"(?i)http://(?:localhost|127(?:\.\d+){3}|0\.0\.0\.0|\[::1\]):\d+(?:[/?]|$)")
_PYTHON_OBJECT_PATTERN = re.compile(r"(?:[\w-]+(?:\.[\w-]+)*|[^:\0]+\.py):\w+(?:\.\w+)*")
_NODE_EXPORT_PATTERN = re.compile(r"[^:\0]+\.[cm]?[jt]sx?(?::[\w$]+(?:\.[\w$]+)*)?")
_KEYS_BY_AGENT_KINDS = {
    ("url",): ("headers", "body", "answer", "start"),
    ("python", "node"): ("interpreter", "context"),
}


def _validate_command(command: Any) -> Any:
    parts = command if isinstance(command, list) else [command]
    if not parts or not all(isinstance(part, str) and "\0" not in part for part in parts):
        raise ValueError('expected a command: a string or a list of strings. Quote "{input}" in a list.')
    if not parts[0].strip():
        raise ValueError("the command is empty. Write the program to run.")
    if isinstance(command, str) and re.search(r"(?<!\$)\{input\}", command):
        hint = 'Write the command as a list, such as [python, agent.py, "{input}"], or read stdin.'
        raise ValueError(
            f"{{input}} is not substituted in a shell command, which would run it as code. {hint}"
        )
    return command


def format_command(command: str | list[str]) -> str:
    return command.strip() if isinstance(command, str) else shlex.join(command)


def _validate_variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} is not a valid variable. Remove '=' and NUL characters.")
    return variables


def _validate_agent_path(name: str) -> str:
    path = PurePosixPath(name)
    if "\0" in name or path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"{name!r} is not inside the directory of mast.yml. Write a path like AGENTS.md.")
    return name


def _expand_agent_files(value: Any) -> Any:
    entries = value if isinstance(value, list) else [value]
    return [
        dict.fromkeys(("source", "target"), _validate_agent_path(entry)) if isinstance(entry, str) else entry
        for entry in entries
    ]


def _validate_agent_names(names: dict[str, str]) -> dict[str, str]:
    names_by_text: dict[str, str] = {}
    for name, text in names.items():
        if not (name.strip() and text.strip()):
            raise ValueError(
                f"the name '{name}' or its text is empty. Write it like {{researcher: You research}}."
            )
        if (other := names_by_text.setdefault(" ".join(text.casefold().split()), name)) != name:
            raise ValueError(f"'{other}' and '{name}' have the same text. Use text that only one prompt has.")
    return names


def _expand_upstream_url(value: Any) -> Any:
    """Expand a single URL to one for each API. Only OpenAI's clients expect `/v1` in the base URL."""
    if not isinstance(value, str):
        return value
    root = value.strip().rstrip("/").removesuffix("/v1")
    return {"openai": check_url(value), "anthropic": root, "gemini": root, "bedrock": root}


def _validate_url_template(text: str) -> str:
    if "${" not in text:
        check_url(PORT_PLACEHOLDER.sub("80", text))
    return text.strip()


def _validate_object_reference(text: str) -> str:
    if not _PYTHON_OBJECT_PATTERN.fullmatch(text := text.strip()):
        hint = "Write module:name or file.py:name, like desk.agents:triage."
        raise ValueError(f"'{text}' is not a Python object reference. {hint}")
    return text


def _validate_export_reference(text: str) -> str:
    if not _NODE_EXPORT_PATTERN.fullmatch(text := text.strip()):
        hint = "Write file:name, like src/agent.ts:answer, or only the file for its default export."
        raise ValueError(f"'{text}' is not an export of a JavaScript or TypeScript file. {hint}")
    return text


def _validate_context(value: Any) -> Any:
    if not isinstance(value, str | dict | None):
        raise ValueError(f"expected module:name or a mapping, not {type(value).__name__}.")
    if isinstance(value, str) and not _NODE_EXPORT_PATTERN.fullmatch(value):
        return _validate_object_reference(value)
    return value


def parse_job_count(value: Any) -> int | Literal["auto"]:
    text = str(value).strip().lower()
    if text == "auto":
        return "auto"
    if not re.fullmatch(r"[0-9]{1,3}(?:\.0+)?", text) or not 1 <= float(text) <= MAX_JOBS:
        raise ValueError(f"'{text[:40]}' is not a number of jobs. Write `auto`, or 1 to {MAX_JOBS}.")
    return int(float(text))


JobCount = Annotated[
    Annotated[int, Field(ge=1, le=MAX_JOBS)] | Literal["auto"], BeforeValidator(parse_job_count)
]
PythonObject = Annotated[str, AfterValidator(_validate_object_reference)]
Url = Annotated[str, AfterValidator(check_url)]
Command = Annotated[str | list[str], BeforeValidator(_validate_command)]
EnvironmentVariables = Annotated[
    dict[str, str],
    AfterValidator(_validate_variables),
    WithJsonSchema({"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}),
]
Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,200}$"), WithJsonSchema({"type": ["string", "number"]})]


class UpstreamSettings(StrictModel):
    openai: Url | None = None
    """The base URL for chat completions and Responses."""
    anthropic: Url | None = None
    """The base URL for Anthropic's Messages."""
    gemini: Url | None = None
    """The base URL for Gemini's generateContent and Interactions, without the API's version."""
    bedrock: Url | None = None
    """The base URL for Bedrock's Converse and InvokeModel."""


class AgentFile(StrictModel):
    source: Annotated[str, AfterValidator(_validate_agent_path)]
    """A file or directory, relative to mast.yml."""
    target: Annotated[str, AfterValidator(_validate_agent_path)]
    """Its path in the workspace, such as `.claude/skills`."""


class AgentSettings(StrictModel):
    command: Command | None = None
    """A string runs in a shell. A list runs directly, and may contain "{input}"."""
    python: PythonObject | None = None
    """Instead of `command`: a function or a framework's agent, as `module:name` or `file.py:name`."""
    node: Annotated[str, AfterValidator(_validate_export_reference)] | None = None
    """Instead of `command`: a JavaScript or TypeScript function or framework's agent, as `file:name`."""
    interpreter: Command | None = None
    """The program that loads `python` or `node`, such as `uv run python`. Without it, the one on the PATH."""
    preload: bool = True
    """Imports the libraries of `python` once, and forks each trial. With false, each trial imports them."""
    context: Annotated[FreeForm, AfterValidator(_validate_context)] = None
    """The context or `deps` of a framework's agent: a `module:name` that creates it, or its fields."""
    url: Annotated[str, AfterValidator(_validate_url_template)] | None = None
    """Instead of `command`: an HTTP or OpenAI-compatible service that is sent each turn."""
    start: Command | None = None
    """Starts the service at `url` for each trial. Here, in `url` and in `env`, "{port}" is a free port."""
    headers: EnvironmentVariables = {}
    """Sent to `url`. Here, in `url` and in `body`, `${NAME}` expands to an environment variable."""
    body: dict[str, FreeForm] | None = None
    """The JSON sent to `url`, which may contain "{input}", "{messages}" and "{session}"."""
    answer: str | None = None
    """The path to the answer in the JSON from `url`, such as `data.reply`. `.` is the whole body."""
    capture: Annotated[Literal["proxy", "otlp"], AnyCase] | None = None
    """Records the trace from model calls (`proxy`) or spans (`otlp`)."""
    upstream: Annotated[
        UpstreamSettings, BeforeValidator(_expand_upstream_url, json_schema_input_type=UpstreamSettings | str)
    ] = UpstreamSettings()
    """Where the proxy forwards calls: one URL, or one for each API."""
    names: Annotated[dict[str, str], AfterValidator(_validate_agent_names)] = {}
    """Names the agents under the proxy: each name, and text from that agent's system prompt."""
    timeout: Seconds = 120
    """Seconds for one trial. Every other command, such as `check`, has a separate timeout of this length."""
    before: Command | None = None
    """Runs before every trial, to reset state."""
    after: Command | None = None
    """Runs after every trial, whatever its outcome."""
    files: Annotated[
        list[AgentFile],
        BeforeValidator(_expand_agent_files, json_schema_input_type=list[str | AgentFile] | str),
    ] = []
    """Paths that are part of the agent. Each side copies its own version into the workspace."""
    jobs: JobCount = 1
    """The number of concurrent trials, or `auto`. Trials that run concurrently must share no state."""
    env: EnvironmentVariables = {}
    """Variables to set for the agent."""
    requires: StringList = []
    """Variables that must be set, such as a provider's key. Without one, the verdict is undecided."""
    trace_format: str | None = None
    """The format of $MAST_TRACE. By default it is detected."""

    @model_validator(mode="after")
    def _validate_agent_kind(self) -> Self:
        kinds = [key for key in ("command", "python", "node", "url") if getattr(self, key)]
        if self.start and not kinds:
            raise create_key_error("start", "'url' is missing. Add it, like http://127.0.0.1:{port}/chat.")
        if not kinds:
            hint = (
                "Add it, or `python` or `node` for a function or a framework's agent, or `url` for a service."
            )
            raise create_key_error("command", f"'command' is missing. {hint}")
        if len(kinds) > 1:
            raise create_key_error(
                kinds[1], f"'{kinds[0]}' and '{kinds[1]}' are mutually exclusive. Keep one of them."
            )
        for valid_kinds, keys in _KEYS_BY_AGENT_KINDS.items():
            if kinds[0] not in valid_kinds and (
                key := next((key for key in keys if getattr(self, key)), None)
            ):
                names = "` or `".join(valid_kinds)
                raise create_key_error(key, f"'{key}' applies only to an agent with `{names}`. Remove it.")
        if self.url:
            self._validate_service(self.url)
        if self.upstream != UpstreamSettings() and self.capture != "proxy":
            raise create_key_error("upstream", "`upstream` only applies to the proxy. Add `capture: proxy`.")
        if self.names and self.capture != "proxy":
            raise create_key_error("names", "`names` only applies to the proxy. Add `capture: proxy`.")
        return self

    def _validate_service(self, url: str) -> None:
        if self.start and not _LOCAL_URL.match(PORT_PLACEHOLDER.sub("80", url)):
            hint = "Write it like http://127.0.0.1:{port}/chat."
            raise create_key_error("url", f"with `start`, `url` must be a loopback URL with a port. {hint}")
        if not self.start and "{port}" in url.replace("${port}", ""):
            raise create_key_error(
                "url", "{port} in `url` requires `start`. Add it, or write the port number."
            )
        if self.capture and not self.start:
            hint = "Add `start`, or remove `capture` and have the service return its trace."
            raise create_key_error(
                "capture", f"`capture` cannot set the environment of a running service. {hint}"
            )


class Variant(StrictModel):
    name: Name
    """Names the model, prompt or architecture in reports."""
    command: Command | None = None
    """Replaces the agent's `command`, `python`, `node` or `url`."""
    env: EnvironmentVariables = {}
    """Variables to set on top of `agent.env`."""
