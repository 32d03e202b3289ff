"""Converts runs from results files and label files to `ObservedRun`, the input of every analysis."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

from mast_ci.calibration.labels import Label
from mast_ci.gate.evidence import is_unjudged
from mast_ci.insights.judge_command import build_judge_command
from mast_ci.results.findings import Finding
from mast_ci.results.insights import JudgeKind
from mast_ci.results.job_results import JudgeInfo, Results
from mast_ci.results.runs import Run, ScenarioInfo
from mast_ci.taxonomy import MODES, Mode

_NO_MODES: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class RunBatch:
    """One results file or label file."""

    file: str
    commit: str | None = None
    day: date | None = None
    judge_key: str = "labels"
    """Equal for batches with the same judge configuration and scope."""
    declares_assessed_modes: bool = True
    """False for third-party results that report findings without listing the assessed modes."""
    judge_command: str | None = None
    """The command that repeats the job with a model judging every run. None if that was already so."""


@dataclass(slots=True, eq=False)
class ObservedRun:
    """One run, reduced to the fields that the analyses use."""

    batch: RunBatch
    system: str
    scenario: str
    outcome: str
    judge: JudgeKind
    findings: Mapping[str, Finding]
    """The earliest finding of each mode."""
    assessed_modes: frozenset[str]
    counted_modes: frozenset[str]
    """The modes whose rates include this run: all, as in the gate, for a pass outside the LLM's scope."""
    contract_modes: frozenset[str] = _NO_MODES
    """The modes reported by a contract."""
    scenario_fingerprint: str | None = None
    weight: float = 1
    trial: int | None = None
    day: date | None = None
    tokens: int | None = None
    seconds: float | None = None
    trace: str | None = None
    line: int | None = None
    report_run: int | None = None

    @property
    def has_outcome(self) -> bool:
        return self.outcome != "unknown"

    @property
    def is_failure(self) -> bool:
        """Whether the run failed, or has findings and no outcome, as production traces and postmortems do."""
        return self.outcome == "failed" or (self.outcome == "unknown" and bool(self.findings))


@dataclass
class RunHistory:
    runs: list[ObservedRun] = field(default_factory=list)
    """Ordered by batch, oldest first."""
    systems: list[str] = field(default_factory=list)
    """In the order in which the user specified them."""
    modes: dict[str, Mode] = field(default_factory=lambda: dict(MODES))
    notes: list[str] = field(default_factory=list)
    fatal_modes: set[str] = field(default_factory=set)
    """The modes that the user's policy lists as fatal."""


def group_by[T, K](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def get_observed_modes(runs: Iterable[ObservedRun]) -> list[str]:
    return sorted({mode for run in runs for mode in run.findings})


def get_exclusion_reason(run: Run) -> str | None:
    """Return the label under which `run` is excluded from the analyses, or None if it is included."""
    if run.extra:
        return "extra trials"
    if run.recorded:
        return "replays"
    return "errors" if run.outcome == "error" else None


def build_result_observations(
    results: Results, file: str, report_runs: Mapping[int, int] | None = None
) -> list[ObservedRun]:
    """Convert the included runs of `results`, using each run's variant, or "", as its system.

    `report_runs` maps the `id()` of each run to its number in `report.html`.
    """
    judge, day = results.judge, results.created.date() if results.created else None
    runs = [run for run in results.runs if not get_exclusion_reason(run)]
    judge_key = f"{judge.fingerprint} {judge.model} {judge.scope}"
    declares_assessed_modes = bool(judge.fingerprint or judge.model) or any(run.assessed for run in runs)
    batch = RunBatch(
        file, results.commit, day, judge_key, declares_assessed_modes, build_judge_command(results, file)
    )
    assessed_sets = _intern_assessed_modes(runs)
    counted_modes = _NO_MODES.union(*set(assessed_sets), results.modes if judge.model else ())
    scenarios, default_scenario = (
        {scenario.id: scenario for scenario in results.scenarios},
        ScenarioInfo(id=""),
    )
    return [
        ObservedRun(
            batch=batch,
            system=run.variant or "",
            scenario=run.scenario,
            outcome=run.outcome,
            judge="model" if _is_judged_by_model(run, judge) else "rules",
            findings=_index_earliest_findings(run.findings),
            assessed_modes=modes,
            counted_modes=counted_modes if (modes or judge.model) and not is_unjudged(run) else modes,
            contract_modes=frozenset(finding.mode for finding in run.findings if finding.source == "contract")
            or _NO_MODES,
            scenario_fingerprint=scenarios.get(run.scenario, default_scenario).fingerprint,
            weight=scenarios.get(run.scenario, default_scenario).weight,
            trial=run.trial,
            day=run.date or day,
            tokens=run.tokens,
            seconds=run.seconds,
            trace=run.trace,
            report_run=report_runs.get(id(run)) if report_runs else None,
        )
        for run, modes in zip(runs, assessed_sets, strict=True)
    ]


def infer_assessed_modes(history: RunHistory) -> None:
    """Treat runs without declared modes as assessed for every mode that occurs among them.

    Otherwise a mode's rate would include only the runs that have it, and would always be 100%.
    """
    undeclared_runs = [run for run in history.runs if not run.batch.declares_assessed_modes]
    if modes := frozenset(get_observed_modes(undeclared_runs)):
        for run in undeclared_runs:
            run.assessed_modes = run.counted_modes = modes
        history.notes.append(
            "Some results list no `assessed` modes. All their runs count in the rates of the modes that they "
            "show, and none in a lift. Give each run the modes that were looked for, as `assessed: [...]`."
        )


def build_label_observations(labels: Sequence[Label], file: str) -> Iterator[ObservedRun]:
    batch = RunBatch(file)
    all_modes = frozenset(MODES).union(*(label.modes or () for label in labels))
    for label in labels:
        requested_modes = all_modes if label.modes_assessed is None else frozenset(label.modes_assessed)
        assessed_modes = _NO_MODES if label.modes is None else requested_modes.union(label.modes)
        yield ObservedRun(
            batch=batch,
            system=label.system or "",
            scenario=label.task_id or (label.trace.as_posix() if label.trace else f"{file}:{label.line}"),
            outcome="unknown" if label.passed is None else "passed" if label.passed else "failed",
            judge="labels",
            findings={mode: Finding(mode=mode) for mode in label.modes or ()},
            assessed_modes=assessed_modes,
            counted_modes=assessed_modes,
            trial=label.trial,
            day=label.date,
            trace=label.trace.as_posix() if label.trace else None,
            line=label.line,
        )


def _intern_assessed_modes(runs: Sequence[Run]) -> list[frozenset[str]]:
    """Return the assessed modes of each run, sharing equal sets to save memory."""
    interned: dict[frozenset[str], frozenset[str]] = {}
    mode_sets = (frozenset((*run.assessed, *run.modes)) for run in runs)
    return [interned.setdefault(modes, modes) for modes in mode_sets]


def _is_judged_by_model(run: Run, judge: JudgeInfo) -> bool:
    if run.model:
        return run.model.status == "read"
    return bool(judge.model) and (judge.scope == "all" or run.outcome != "passed")


def _index_earliest_findings(findings: Sequence[Finding]) -> dict[str, Finding]:
    latest_first = sorted(findings, key=lambda finding: (finding.step is not None, -(finding.step or 0)))
    return {finding.mode: finding for finding in latest_first}
