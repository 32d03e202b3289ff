"""Renders `report.html`. The template renders the summary, and `report.js` the runs from embedded JSON."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from markupsafe import Markup

from mast_ci.reports.divergence import DivergenceFinder, ReferenceRun, TraceDivergence
from mast_ci.reports.embedding import MAX_TRACES, dump_script_json, select_traces, serialize_traces
from mast_ci.reports.excerpts import MAX_FINDINGS, MAX_NAME_LENGTH, MAX_QUOTE_LENGTH
from mast_ci.reports.failure_detail import FailureDetail, get_cited_steps
from mast_ci.reports.report import Report, get_template_variables
from mast_ci.reports.run_groups import get_unchecked_reason, list_review_notes
from mast_ci.reports.scenarios import ScenarioReport
from mast_ci.reports.templating import render_template
from mast_ci.results.findings import CriterionScore, Finding, RootCause
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.traces.model import Step
from mast_ci.wording import format_count, truncate

_TEMPLATE_NAME = "report.html.j2"
_MAX_TEXT_LENGTH = 1000
_MAX_WORKSPACE_DIFF_CHARACTERS = 2_000_000
"""The limit on all embedded diffs together."""


def render_page(report: Report, template_directory: Path | None = None, run_url: str | None = None) -> str:
    """Render the page of `report`, which must have been built with an output directory."""
    assert report.divergence_finder
    serializer = _RunSerializer(report, report.divergence_finder)
    data = {
        "modes": _serialize_modes(report.results),
        "scenarios": [serializer.serialize_scenario(scenario) for scenario in report.scenarios],
        "workspaceDiffs": serializer.workspace_diffs,
        "possibleFindingsHint": report.possible_findings_hint,
    }
    embedded_count = sum(id(run) in serializer.traces for run in report.results.runs)
    variables = get_template_variables(report, run_url) | {
        "data": Markup(dump_script_json(data)),
        "traces": [Markup(trace) for trace in serializer.traces.values()],
        "traces_note": _describe_embedded_traces(embedded_count, len(report.results.runs)),
    }
    return render_template(_TEMPLATE_NAME, variables, template_directory)


class _RunSerializer:
    """Converts runs to the JSON that `report.js` reads. Per-run data is keyed by `id(run)`."""

    def __init__(self, report: Report, finder: DivergenceFinder) -> None:
        self._finder = finder
        self._failures = {failure.scenario.id: failure for failure in report.failures}
        self._cited_steps: dict[int, dict[int, Step]] = {}
        """The steps that each finding cites, keyed by `id(finding)`."""
        self._divergences: dict[int, list[TraceDivergence]] = {}
        selected = select_traces(report.scenarios, finder)
        required_steps: defaultdict[int, list[int]] = defaultdict(list)
        # Sorting by scenario lets the finder's cache serve the reference trace that its runs share.
        for run in sorted((run for run, _ in selected), key=lambda run: run.scenario):
            if run.findings and (trace := finder.load_trace(run)):
                for finding in run.findings[:MAX_FINDINGS]:
                    self._cited_steps[id(finding)] = get_cited_steps(finding, trace)
            if reference := finder.find_reference(run):
                divergences = self._divergences[id(run)] = finder.find_divergences(run)
                required_steps[id(run)] += [divergence.failed.number for divergence in divergences]
                required_steps[id(reference.run)] += [divergence.passed.number for divergence in divergences]
        self.traces = serialize_traces(selected, required_steps)
        self._trace_indices = {run_id: index for index, run_id in enumerate(self.traces)}
        self.workspace_diffs = self._serialize_workspace_diffs([run for run, _ in selected])

    def _serialize_workspace_diffs(self, runs: list[Run]) -> dict[str, list[str]]:
        """Return the lines of each diff by its path. `runs` is in order of priority."""
        diffs, remaining_characters = {}, _MAX_WORKSPACE_DIFF_CHARACTERS
        for path, run in {run.workspace_diff: run for run in runs}.items():
            if path and (diff := self._finder.load_workspace_diff(run)):
                if (remaining_characters := remaining_characters - len(diff.text)) < 0:
                    break
                diffs[path] = diff.lines
        return diffs

    def serialize_scenario(self, scenario: ScenarioReport) -> dict[str, Any]:
        runs = [self._serialize_run(run, scenario) for run in scenario.runs]
        references: dict[int, tuple[int, ReferenceRun]] = {}
        for run, data in zip(scenario.runs, runs, strict=True):
            if reference := self._finder.find_reference(run):
                index, _ = references.setdefault(id(reference.run), (len(references), reference))
                data["referenceIndex"] = index
            elif run.outcome == "failed" or run.findings:
                data["noReference"] = "no_trace" if self._finder.has_other_passed_run(run) else "no_pass"
        return {"id": scenario.id} | _drop_empty_fields(
            change=scenario.change,
            blocks=scenario.is_blocking,
            waived=scenario.is_waived,
            mustPass=scenario.info.must_pass,
            tags=scenario.info.tags,
            reproduce=scenario.info.reproduce,
            runs=runs,
            references=[
                self._serialize_run(reference.run, scenario) | {"origin": reference.origin}
                for _, reference in references.values()
            ],
        )

    def _serialize_run(self, run: Run, scenario: ScenarioReport) -> dict[str, Any]:
        trace_index = self._trace_indices.get(id(run))
        failure = self._failures.get(scenario.id)
        data = _drop_empty_fields(
            outcome=run.outcome,
            variant=run.variant,
            extra=run.extra,
            replayed=run.recorded is not None,
            retries=[truncate(retry, _MAX_TEXT_LENGTH) for retry in run.retries[:MAX_FINDINGS]],
            faults=[f"{fault.label}{'' if fault.fired else ' (never fired)'}" for fault in run.faults],
            seconds=run.seconds and f"{run.seconds:.1f}",
            tokens=run.tokens,
            workspaceDiff=run.workspace_diff,
            rubric=run.rubric and list(map(_serialize_criterion, run.rubric.criteria[:MAX_FINDINGS])),
            file=run.trace if trace_index is None else None,
            tools=trace_index is None and [name[:MAX_NAME_LENGTH] for name in run.called],
            divergences=list(map(_serialize_divergence, self._divergences.get(id(run), ()))),
            fix=failure and _get_scenario_fix(failure, run),
            isExample=failure and run is failure.example_run,
        )
        data["trial"] = run.trial
        if trace_index is not None:
            data["trace"] = trace_index
        is_clean = run.outcome == "passed" and not (run.findings or run.possible or run.model)
        return data if is_clean else data | _serialize_problems(run, scenario, self._cited_steps)


def _describe_embedded_traces(embedded_count: int, run_count: int) -> str:
    if embedded_count == run_count:
        return "This page embeds the trace of every run."
    if not embedded_count:
        return "This page embeds no trace: none could be read beside `results.json`."
    return (
        f"This page embeds {format_count(embedded_count, 'trace')} of {format_count(run_count, 'run')}: "
        f"at most {MAX_TRACES}, failures first. Of the others, only the tool names are searched. "
        "Stored traces are in `traces/`."
    )


def _serialize_modes(results: Results) -> list[dict[str, str]]:
    """Return the id and name of each mode that has a proven or possible finding."""
    modes = results.modes
    mode_ids = {finding.mode for run in results.runs for finding in (*run.findings, *run.possible)}
    return [
        {"id": mode_id, "name": modes[mode_id].name} if mode_id in modes else {"id": mode_id}
        for mode_id in sorted(mode_ids)
    ]


def _serialize_divergence(divergence: TraceDivergence) -> dict[str, Any]:
    sides = [{"step": side.number, "action": side.action} for side in (divergence.failed, divergence.passed)]
    return {"kind": divergence.kind, "sides": sides}


def _get_scenario_fix(failure: FailureDetail, run: Run) -> str:
    """Return the comment's fix if `run` fails like the comment's example, or else an empty string."""
    if failure.primary_finding:
        is_alike = any(run is other for other in failure.primary_finding.runs)
    else:
        example = failure.example_run
        is_alike = example is not None and (run.outcome, run.problem) == (example.outcome, example.problem)
    return f"{failure.blame_action} {failure.fix}".strip() if is_alike else ""


def _serialize_problems(
    run: Run, scenario: ScenarioReport, cited_steps: dict[int, dict[int, Step]]
) -> dict[str, Any]:
    return _drop_empty_fields(
        problem=run.problem and run.outcome != "error" and truncate(run.problem, _MAX_TEXT_LENGTH),
        unchecked=truncate(get_unchecked_reason(run) or "", _MAX_TEXT_LENGTH),
        modes=sorted(run.modes),
        findings=[
            _serialize_claim(finding)
            | {"fix": truncate(scenario.get_fix(finding, cited_steps.get(id(finding))), _MAX_TEXT_LENGTH)}
            for finding in run.findings[:MAX_FINDINGS]
        ],
        moreFindings=len(run.findings[MAX_FINDINGS:]),
        possible=[_serialize_claim(finding) for finding in run.possible[:MAX_FINDINGS]],
        cause=run.cause and _serialize_claim(run.cause),
        reviewNotes=list_review_notes(run)[:MAX_FINDINGS],
    )


def _serialize_criterion(criterion: CriterionScore) -> dict[str, Any]:
    return _drop_empty_fields(
        text=truncate(criterion.text, _MAX_TEXT_LENGTH),
        met=criterion.met,
        reason=truncate(criterion.reason, _MAX_TEXT_LENGTH),
        quote=truncate(criterion.quote, MAX_QUOTE_LENGTH),
    )


def _serialize_claim(claim: Finding | RootCause) -> dict[str, Any]:
    fields = (
        {"part": claim.part} if isinstance(claim, RootCause) else {"mode": claim.mode, "source": claim.source}
    )
    quote, reason = truncate(claim.quote, MAX_QUOTE_LENGTH), truncate(claim.reason, _MAX_TEXT_LENGTH)
    return _drop_empty_fields(step=claim.step, agent=claim.agent, quote=quote, reason=reason, **fields)


def _drop_empty_fields(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}
