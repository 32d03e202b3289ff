"""Merges the files in which Claude Code stores a session's sub-agents into that session's transcript."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from mast_ci.errors import MastError
from mast_ci.json_values import filter_objects, get_first, get_nested, to_list, to_text
from mast_ci.traces.loading import MAX_BYTES, load_trace_data

_DIRECTORY_NAME = "subagents"
_SUFFIX = ".jsonl"


def is_subagent_directory(directory: Path) -> bool:
    """Return whether the files in `directory` are parts of the transcript beside its parent."""
    return directory.name == _DIRECTORY_NAME and Path(f"{directory.parent}{_SUFFIX}").is_file()


def insert_subagent_lines(data: Any, path: Path) -> Any:
    """Return `data`, the content of `path`, with each sub-agent's lines before the line that reports its end.

    A sub-agent whose file is missing or unreadable is left out, so the reader reports it as a gap.
    """
    if path.suffix != _SUFFIX or not isinstance(data, list):
        return data
    candidates = (path.with_suffix("") / _DIRECTORY_NAME).glob(f"agent-*{_SUFFIX}")
    files = {file.stem.removeprefix("agent-"): file for file in candidates if file.is_file()}
    if not files or sum(file.stat().st_size for file in files.values()) > MAX_BYTES:
        return data
    # The lines are taken from the end, so a sub-agent is inserted at its last mention. It may start others.
    pending_lines, merged_lines = list(data), []
    while pending_lines:
        merged_lines.append(line := pending_lines.pop())
        if file := files.pop(_get_reported_agent_id(line), None):
            with suppress(MastError):
                pending_lines += filter_objects(to_list(load_trace_data(file)))
    return merged_lines[::-1]


def _get_reported_agent_id(line: Any) -> str:
    """Return the id of the sub-agent whose tool result or completion notice is `line`, or ""."""
    if get_nested(line, "type") != "user":
        return ""
    agent_id = get_nested(get_first(line, "toolUseResult", "tool_use_result"), "agentId")
    notice = to_text(get_nested(line, "message", "content")).partition("<task-notification>")[2]
    return to_text(agent_id) or notice.partition("<task-id>")[2].partition("<")[0]
