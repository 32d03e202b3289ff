"""Converts a test's result to an attempt, serialized because pytest-xdist sends it between processes."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from mast_ci.agents.conversation import fill_task_and_final, merge_traces
from mast_ci.agents.diagnosis import detect_provider_problem
from mast_ci.agents.process import ProcessResult
from mast_ci.agents.trial import build_check_result
from mast_ci.config.suite import LoadedScenario
from mast_ci.errors import MastError
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.evaluators.protocol import EvaluatedAttempt
from mast_ci.files import compute_fingerprint
from mast_ci.pytest_plugin.marker import (
    TRIAL_KEY,
    build_scenario,
    get_normalized_body,
    get_suite,
    get_trial_number,
)
from mast_ci.results.problems import TrialProblem
from mast_ci.results.record import Record
from mast_ci.results.runs import Attempt, ScenarioInfo
from mast_ci.results.store import to_json
from mast_ci.traces.model import Trace
from mast_ci.traces.reading import read_traces
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.traces.serialization import serialize_trace

_MAX_MESSAGE_LINES = 4


_ASSERTION_EXCEPTIONS = (AssertionError, pytest.fail.Exception)
"""Exceptions that mean a failed check. Any other exception is a crash."""


class AttemptReport(Record):
    """An attempt evaluated in the test's process, because only redacted data may leave that process."""

    evaluated: EvaluatedAttempt
    scenario: ScenarioInfo
    test: str
    contract: dict[str, Any]
    rubric: list[str] = []
    trace: str | None = None
    """The redacted trace, in the native format."""


_FAILURES_KEY = pytest.StashKey[list[TrialProblem]]()
"""The failures of subtests. pytest reports each separately, and the enclosing test as passed."""
_LATEST_ATTEMPT_KEY = pytest.StashKey[tuple[Attempt, Trace | None] | None]()


def build_attempt_report(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
) -> str | None:
    """Return the serialized attempt after `report`, or None if a setup or teardown did not change it."""
    if call.when == "teardown":
        return _build_teardown_report(item, call, report)
    if call.when == "setup":
        item.stash[_FAILURES_KEY] = []
        if report.passed:
            return None
    problem, failures = _classify_failure(item, call, report), item.stash[_FAILURES_KEY]
    if problem and report.failed:
        failures.append(problem)
    worst = min(failures, key=lambda failure: failure.outcome != "failed", default=problem)
    latest = item.stash[_LATEST_ATTEMPT_KEY] = _build_attempt(item, call, worst)
    return _serialize_attempt(item, *latest)


def _build_teardown_report(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
) -> str | None:
    """Return the updated attempt if teardown failed after a pass, as fixtures may assert in teardown."""
    latest, item.stash[_LATEST_ATTEMPT_KEY] = item.stash.get(_LATEST_ATTEMPT_KEY, None), None
    if not (
        latest
        and latest[0].check == build_check_result(None)
        and (problem := _classify_failure(item, call, report))
    ):
        return None
    attempt, trace = latest
    attempt = attempt.model_copy(update={"check": build_check_result(problem)})
    return _serialize_attempt(item, attempt, trace)


def _build_attempt(
    item: pytest.Item, call: pytest.CallInfo[None], problem: TrialProblem | None
) -> tuple[Attempt, Trace | None]:
    scenario = build_scenario(item)
    try:
        trace = _load_trace(item) if not problem or problem.outcome == "failed" else None
    except MastError as error:
        trace = None
        problem = problem or TrialProblem.from_error(error, subject="The recorded trace")
    attempt = Attempt(
        scenario=Redactor(os.environ).redact_text(scenario.id),
        trial=get_trial_number(item),
        hint=(problem.hint or None) if problem else None,
        seconds=round(call.duration, 3),
        notes=[]
        if trace
        else ["The test recorded no trace, so no mode was assessed. Call `mast.record(...)`."],
    )
    if problem and problem.outcome == "error":
        attempt = attempt.model_copy(update={"ending": "untried", "ending_cause": problem.message})
    elif problem and call.excinfo and not call.excinfo.errisinstance(_ASSERTION_EXCEPTIONS):
        attempt = attempt.model_copy(update={"ending": "crashed", "ending_cause": problem.message})
        trace = trace and replace(trace, crash=problem.message)
    else:
        attempt = attempt.model_copy(update={"ending": "finished", "check": build_check_result(problem)})
    return attempt, trace and fill_task_and_final(trace, scenario.input, "")


def _serialize_attempt(item: pytest.Item, attempt: Attempt, trace: Trace | None) -> str:
    loaded = LoadedScenario(build_scenario(item), item.path, (item.location[1] or 0) + 1)
    redactor, test, body = (
        get_suite(item.config).create_redactor(os.environ),
        item.nodeid.partition("[")[0],
        get_normalized_body(item),
    )
    info = loaded.to_scenario_info(redactor).model_copy(
        update={
            "id": attempt.scenario,
            "fingerprint": compute_fingerprint([loaded.fingerprint, body]),
            "setup": compute_fingerprint([loaded.setup_fingerprint, body]),
            "file": str(loaded.file),
            "line": loaded.line,
            "reproduce": shlex.join(["pytest", test]),
        }
    )
    offline_grader = OfflineGrader(Path(), redactor, get_suite(item.config).config.judge.admissions)
    evaluated, redacted_trace = offline_grader.evaluate_attempt(attempt, trace, loaded.criteria)
    contract = loaded.scenario.contract.model_dump(mode="json", by_alias=True, exclude_unset=True)
    trace_json = serialize_trace(redacted_trace) if redacted_trace else None
    rubric = [redactor.redact_text(line) for line in loaded.scenario.expect.rubric]
    return to_json(
        AttemptReport(
            evaluated=evaluated, scenario=info, test=test, contract=contract, rubric=rubric, trace=trace_json
        )
    )


def _classify_failure(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
) -> TrialProblem | None:
    if not call.excinfo:
        return TrialProblem("failed", str(report.longrepr)) if report.failed else None
    exception_type = call.excinfo.type
    redactor = get_suite(item.config).create_redactor(os.environ)
    message = " ".join(redactor.redact_text(str(call.excinfo.value)).splitlines()[:_MAX_MESSAGE_LINES])
    if call.excinfo.errisinstance(pytest.skip.Exception):
        return TrialProblem(
            "error", f"The test was skipped: {message}", hint="Deselect it with -m 'not mast'."
        )
    if call.when != "call":
        return TrialProblem("error", f"The test's {call.when} failed: {exception_type.__name__}: {message}")
    if call.excinfo.errisinstance(_ASSERTION_EXCEPTIONS):
        return TrialProblem("failed", f"The test failed: {message or exception_type.__name__}")
    process_result = ProcessResult(
        1, stderr=f"{exception_type.__module__}.{exception_type.__name__}: {message}"
    )
    return detect_provider_problem(process_result) or TrialProblem(
        "failed", f"The test raised {exception_type.__name__}: {message}"
    )


def _load_trace(item: pytest.Item) -> Trace | None:
    trial = item.stash.get(TRIAL_KEY, None)
    if not (trial and trial.trace_file.exists()):
        return None
    trace = merge_traces(read_traces(trial.trace_file))
    final_contents = {step.content for step in trace.steps}
    replaced_steps = (
        step for file in trial.replaced_trace_files for step in merge_traces(read_traces(file)).steps
    )
    if any(step.content not in final_contents for step in replaced_steps if not step.unanswered):
        raise MastError(
            "replaced another run, which would not be judged",
            "Record the whole conversation, or use a separate test or parameter for each run.",
        )
    return trace
