"""Generates regression scenarios from the traces of failed runs."""

import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import yaml

from mast_ci.errors import MastError
from mast_ci.evaluators.judge.llm_judge import LLMJudge
from mast_ci.evaluators.judge.prompt import JudgeContext
from mast_ci.evaluators.rules.analysis.tool_calls import classify_call
from mast_ci.evaluators.rules.registry import apply_rules
from mast_ci.json_values import filter_objects, get_nested
from mast_ci.parsing.yaml_document import read_yaml
from mast_ci.results.findings import Finding, RootCause
from mast_ci.scaffold.incident import derive_contract, derive_faults, derive_rubric, derive_stubs
from mast_ci.traces.discovery import find_trace_files
from mast_ci.traces.model import Trace
from mast_ci.traces.reading import read_traces
from mast_ci.traces.redaction.redactor import Redactor

_HEADER = """\
# yaml-language-server: $schema=../.mast/scenarios.schema.json
# Made from a trace. Remove personal data from it, and check that it asserts the correct outcome.
"""
TRACE_SCENARIO_TAG = "from-trace"
_PROXY_REQUIRED_COMMENT = "# These replay the tools' results. They need `capture: proxy` under `agent`:\n"
_MODEL_REQUIRED_COMMENT = (
    "# This detects the failure in any wording. It needs `judge.model`, and `auto` needs `capture: proxy`:\n"
)


class TraceScenarioBuilder:
    """Generates one scenario file for each trace, with a unique file name and scenario id."""

    def __init__(
        self,
        directory: Path,
        used_ids: Iterable[str],
        redactor: Redactor,
        judge: LLMJudge | None,
        *,
        has_proxy: bool,
        has_model: bool,
    ) -> None:
        """`judge` diagnoses each trace. `has_model` means that the suite can grade a rubric."""
        self._judge = judge
        self._has_model = has_model
        self._directory = directory
        self._used_ids = {name.lower() for name in used_ids}
        self._redactor = redactor
        self._has_proxy = has_proxy
        self.file_contents: dict[Path, str] = {}
        self.unstubbed_write_files: set[Path] = set()
        """The scenarios that would repeat a trace's writes on the real tools."""
        self.judge_problems: set[str] = set()
        self.errors: list[MastError] = []

    def add_traces(self, source: Path) -> None:
        """Add the traces in the file or directory `source`. Raise MastError if none yields a scenario."""
        for file in find_trace_files([source]).files:
            with self._collect_errors(file):
                traces = read_traces(file)
                stem = re.sub(r"\W+", "-", file.name.partition(".")[0])[:60].strip("-") or "from-trace"
                for number, trace in enumerate(map(self._redactor.redact_trace, traces), 1):
                    with self._collect_errors(file):
                        self._add_trace(trace, f"{stem}-{number}" if len(traces) > 1 else stem)
        if not self.file_contents:
            no_trace_error = MastError("contains no trace", "Pass a trace file or a directory.", file=source)
            raise self.errors[0] if self.errors else no_trace_error

    @contextmanager
    def _collect_errors(self, file: Path) -> Iterator[None]:
        try:
            yield
        except MastError as error:
            error.file = error.file or file
            self.errors.append(error)

    def _add_trace(self, trace: Trace, stem: str) -> None:
        for name in chain([stem], (f"{stem}-{number}" for number in count(2))):
            file = self._directory / f"{name}.yml"
            is_available = not file.exists() and name.lower() not in self._used_ids
            if is_available or (file not in self.file_contents and _is_generated_from(file, trace)):
                self.file_contents[file] = "" if file.exists() else self._render_scenario(trace, name)
                if not self._has_proxy and any(
                    classify_call(0, step).is_mutating for step in trace.steps if step.kind == "tool"
                ):
                    self.unstubbed_write_files.add(file.resolve())
                self._used_ids.add(name.lower())
                return

    def _render_scenario(self, trace: Trace, name: str) -> str:
        """Return the scenario file for `trace`, which must already be redacted."""
        task, *turns = _extract_user_messages(trace)
        findings, cause = self._diagnose_trace(trace)
        scenario: dict[str, Any] = {"id": name, "input": task, **({"turns": turns} if turns else {})}
        scenario["tags"] = [TRACE_SCENARIO_TAG]
        if contract := derive_contract(trace, findings):
            scenario["contract"] = contract
        text = _HEADER + "".join(
            _format_comment(f"It showed {finding.mode}: {finding.reason}") for finding in findings
        )
        text += _dump_yaml([scenario])
        # The contract already covers the loops that the rules found.
        rubric_findings = [finding for finding in findings if not derive_contract(trace, [finding])]
        if rubric_findings or cause or not contract:
            expect = {"expect": {"rubric": derive_rubric(rubric_findings, cause)}}
            text += _render_block(expect, None if self._has_model else _MODEL_REQUIRED_COMMENT)
        replay_settings = {"tools": derive_stubs(trace), "faults": derive_faults(trace)}
        if settings := {key: value for key, value in replay_settings.items() if value}:
            text += _render_block(settings, None if self._has_proxy else _PROXY_REQUIRED_COMMENT)
        return text

    def _diagnose_trace(self, trace: Trace) -> tuple[list[Finding], RootCause | None]:
        """Return the findings and the cause of `trace`, which is known to be a failed run."""
        rules = apply_rules(trace)
        findings = [*rules.findings, *rules.findings_if_failed]
        if self._judge:
            result = self._judge.judge_trace(trace, JudgeContext("failed", possible_findings=rules.possible))
            if result.review.status == "read":
                return [*findings, *result.assessment.findings], result.cause
            self.judge_problems.add(result.review.problem or "")
        return findings or rules.possible, None


def _is_generated_from(file: Path, trace: Trace) -> bool:
    """Return whether an earlier `init` generated `file` from `trace`, to avoid duplicates."""
    with suppress(MastError):
        scenario = next(iter(filter_objects(read_yaml(file).data)), None)
        return [
            get_nested(scenario, "input"),
            *(get_nested(scenario, "turns") or ()),
        ] == _extract_user_messages(trace)
    return False


def _render_block(settings: dict[str, Any], requirement_comment: str | None) -> str:
    """Return `settings` as keys of a scenario, commented out if there is a `requirement_comment`."""
    block = _dump_yaml(settings)
    return textwrap.indent(
        requirement_comment + _format_comment(block) if requirement_comment else block, "  "
    )


def _extract_user_messages(trace: Trace) -> list[str]:
    """Return the task and the later user turns, excluding messages between agents."""
    user_steps = [step for step in trace.steps if step.role == "user" and step.content.strip()]
    # A second agent that the program started with its own prompt is no further turn of the user.
    user_steps = [step for step in user_steps if step.conversation == user_steps[0].conversation]
    messages = [step.content for step in user_steps if step.agent in (None, user_steps[0].agent)]
    if not (task := trace.task or next(iter(messages), None)):
        raise MastError("the trace has no task and no user message", "Record the user's message in it.")
    return [task, *messages[messages.index(task) + 1 if task in messages else 1 :]]


def _dump_yaml(data: object) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=100)


def _format_comment(text: str) -> str:
    return "".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in text.splitlines())
