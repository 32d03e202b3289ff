"""Prints a trace for `mast-ci show`."""

import json
from collections.abc import Iterator

import click

from mast_ci.reports.sanitize import sanitize_line, sanitize_log_text, strip_unprintable
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.serialization import trace_to_dict
from mast_ci.wording import format_count

_MAX_LINES = 6
_MAX_CHARACTERS = 600

_KIND_COLORS = {"user": "cyan", "assistant": "green", "tool": "yellow", "handoff": "magenta"}
_DETAIL_NOTES = {
    "plain_text": "This log was read as plain steps: it shows no speakers and no tool calls.",
    "input_output": "This trace holds only input and output: it shows no tool calls.",
}


def print_trace(trace: Trace, *, full: bool = False) -> None:
    width = len(str(len(trace.steps)))
    lines = [*_render_header(trace, full), ""]
    for number, step in enumerate(trace.steps, 1):
        lines.append(f"{number:>{width}}  {_format_step_title(step, full)}")
        lines += _render_body(step.content, width + 4, full)
    click.echo("\n".join([*lines, "", *_render_footer(trace, full), ""]))


def format_json_line(trace: Trace) -> str:
    """Serialize `trace` as one line of ASCII JSON, with summary keys for its agents and tool calls."""
    calls = [step for step in trace.steps if step.kind == "tool"]
    summary = {
        "agents": trace.agents,
        "tool_calls": [step.name for step in calls],
        "failed_tool_calls": [step.name for step in calls if step.failed],
    }
    return json.dumps(trace_to_dict(trace) | summary).replace("##[", "##\\u005b")


def _render_header(trace: Trace, full: bool) -> Iterator[str]:
    calls = [step for step in trace.steps if step.kind == "tool"]
    failed_count = sum(step.failed for step in calls)
    details = [
        f"format {trace.format}",
        format_count(len(trace.steps), "step"),
        format_count(len(calls), "tool call") + (f" ({failed_count} failed)" if failed_count else ""),
        trace.tokens and format_count(trace.tokens, "token"),
        trace.date,
    ]
    label = f"Run {trace.id}" if trace.id else "Run"
    yield click.style(
        _format_inline(f"{label}: {', '.join(str(detail) for detail in details if detail)}"), bold=True
    )
    if trace.detail in _DETAIL_NOTES:
        yield click.style(_DETAIL_NOTES[trace.detail], fg="yellow")
    for gap in (*trace.gaps, *(trace.identity_gaps or {}).values()):
        yield click.style(_format_inline(f"Warning: this trace is incomplete. {gap}"), fg="yellow")
    if trace.agents:
        yield _format_inline(f"Agents: {', '.join(trace.agents)}")
    if trace.tools:
        yield _format_inline(f"Tools offered: {', '.join(trace.tools)}")
    if trace.task:
        yield from ("Task:", *_render_body(trace.task, 2, full))


def _format_step_title(step: Step, full: bool) -> str:
    kind = step.role or step.kind
    title = click.style(kind, fg=_KIND_COLORS.get(kind), bold=True)
    if step.agent:
        title += f" [{_format_inline(step.agent)}]"
    if step.kind == "handoff":
        return f"{title} to {_format_inline(step.to or '')}"
    if step.kind == "tool":
        title += " " + (
            sanitize_log_text(step.call) if full and "\n" not in step.call else _format_inline(step.call)
        )
        flags = (
            "FAILED" * step.failed,
            "NO RESULT" * step.unanswered,
            step.injected and f"INJECTED {step.injected}",
        )
        title += "".join(
            " " + click.style(_format_inline(flag), fg="red", bold=True) for flag in flags if flag
        )
    return title


def _render_footer(trace: Trace, full: bool) -> Iterator[str]:
    if trace.crash:
        yield from (click.style("Cut off:", fg="red", bold=True), *_render_body(trace.crash, 2, full))
    yield from (
        ("Final answer:", *_render_body(trace.final, 2, full)) if trace.final else ("No final answer.",)
    )


def _format_inline(text: str) -> str:
    return sanitize_log_text(sanitize_line(text, _MAX_CHARACTERS))


def _render_body(text: str, indent: int, full: bool) -> list[str]:
    text = strip_unprintable(text).strip()
    visible_text = text if full else "\n".join(text[:_MAX_CHARACTERS].split("\n")[:_MAX_LINES])
    lines = [
        (" " * indent + line).rstrip() for line in sanitize_log_text(visible_text).split("\n") if visible_text
    ]
    if omitted_count := len(text) - len(visible_text):
        lines.append(
            " " * indent
            + click.style(f"… {format_count(omitted_count, 'more character')} (--full)", dim=True)
        )
    return lines
