"""The immutable context of a gating command, and the step that writes its results and reports."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from threading import Event
from typing import Self

from mast_ci.config.policy import Policy
from mast_ci.config.suite import LoadedScenario
from mast_ci.evaluators.grader import Grader
from mast_ci.evaluators.offline import OfflineGrader
from mast_ci.files import write_atomically
from mast_ci.gate.evaluation import evaluate_gate
from mast_ci.llm.client import LLMClient
from mast_ci.pipeline.baseline_runs import attach_baseline_runs
from mast_ci.pipeline.baselines import GradedScenario, regrade_baseline
from mast_ci.pipeline.prompt_diffs import add_prompt_diffs
from mast_ci.pipeline.tool_coverage import add_changed_tools
from mast_ci.reports.report import Report, build_report
from mast_ci.reports.writer import write_reports
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.results.store import to_json, write_results
from mast_ci.spec.verdict import apply_spec_policy, merge_spec_decision
from mast_ci.traces.redaction.redactor import Redactor


class ProgressListener:
    """Receives progress events from any thread. This base class ignores them."""

    def set_total(self, run_count: int) -> None:
        """Set the number of first-pass runs, once. Extra runs are counted apart from it."""

    def report_run(self, run: Run, side: str = "") -> None:
        """Report a finished `run`. `side` names its target, and is empty for the candidate."""

    def report_message(self, message: str) -> None: ...


class CancelEvent(Event):
    """An event that also runs callbacks when it is set."""

    def __init__(self) -> None:
        super().__init__()
        self._callbacks: list[Callable[[], None]] = []

    def add_callback(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self.is_set():
            callback()

    def set(self) -> None:
        super().set()
        for callback in self._callbacks:
            callback()


@dataclass(frozen=True)
class JobContext:
    """The inputs and services of one gating command. Derive a changed copy with `dataclasses.replace`."""

    output_directory: Path
    policy: Policy
    baseline: Baseline
    grader: Grader
    policy_flag: str | None = None
    name: str | None = None
    template_directory: Path | None = None
    commit: str | None = None
    run_url: str | None = None
    workspace: Path = field(default_factory=Path.cwd)
    judge_arguments: Sequence[str] = ()
    user_client: LLMClient | None = None
    """The client that generates the turns of simulated users."""
    progress: ProgressListener = field(default_factory=ProgressListener)
    cancel_event: CancelEvent = field(default_factory=CancelEvent)
    start_time: datetime = field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    _path_cache: dict[Path, str] = field(default_factory=dict, init=False)

    @property
    def redactor(self) -> Redactor:
        return self.grader.redactor

    @property
    def offline_grader(self) -> OfflineGrader:
        return OfflineGrader(self.output_directory, self.redactor, self.grader.settings.admissions)

    def request_cancellation(self) -> None:
        """Signal agents and the judge to stop. Finished runs are still written."""
        self.cancel_event.set()
        self.grader.stop()

    def format_path(self, file: Path) -> str:
        """Return `file` relative to the workspace, as annotations require, or absolute if it is outside."""
        if file not in self._path_cache:
            resolved, workspace = file.resolve(), self.workspace.resolve()
            is_inside = resolved.is_relative_to(workspace)
            self._path_cache[file] = (resolved.relative_to(workspace) if is_inside else resolved).as_posix()
        return self._path_cache[file]

    def format_command(self, *arguments: str) -> str:
        return shlex.join(["mast-ci", *arguments, *self.judge_arguments])

    def describe_scenario(self, loaded: LoadedScenario, reproduce: str) -> GradedScenario:
        info = loaded.to_scenario_info(self.redactor)
        info.file, info.line, info.reproduce = self.format_path(loaded.file), loaded.line, reproduce
        return GradedScenario(info, loaded.criteria)

    def with_regraded_baseline(
        self, scenarios: Sequence[GradedScenario], unselected: Sequence[str] = ()
    ) -> Self:
        """Return a copy whose baseline is regraded for changed `scenarios` or a changed judge."""
        return replace(self, baseline=regrade_baseline(self.baseline, scenarios, unselected, self.grader))

    def add_metadata(self, results: Results) -> Results:
        """Close the grader, and return `results` with the job's start time, commit, judge and notes."""
        self.grader.close()
        metadata = {
            "created": self.start_time,
            "commit": self.commit,
            "judge": self.grader.judge_info,
            "notes": [*results.notes, *self.grader.notes],
            "warnings": self.grader.notes if self.grader.fallback_count else results.warnings,
        }
        return results.model_copy(update=metadata)

    def finalize_results(self, results: Results) -> Report:
        """Gate `results` and write them before the reports, so that a template error loses no data."""
        results = results.model_copy(
            update={"name": self.name or results.name, "policy": self.policy.to_dict()}
        )
        decision = evaluate_gate(results, self.policy, self.baseline, self.start_time.date())
        if results.spec:
            results.spec = apply_spec_policy(results.spec, self.policy, self.start_time.date())
            decision = merge_spec_decision(decision, results.spec)
        results = attach_baseline_runs(results.with_decision(decision), self.baseline, self.output_directory)
        results = add_prompt_diffs(results, self.baseline, self.output_directory)
        results = add_changed_tools(results, self.baseline, self.output_directory)
        for name, baseline in self.baseline.regraded_results.items():
            write_atomically(self.output_directory / name, to_json(baseline))
        write_results(results, self.output_directory)
        report = build_report(results, self.output_directory)
        write_reports(report, self.template_directory, self.run_url)
        return report
