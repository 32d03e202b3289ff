"""Compares tokens, cost and duration with the baseline or control, and limits their increase."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import truediv
from statistics import fmean
from typing import get_args

from mast_ci.config.policy import RegressionPolicy
from mast_ci.gate.alphas import allocate_alphas
from mast_ci.gate.evidence import GateEvidence
from mast_ci.gate.limits import get_measurement_hint
from mast_ci.gate.notices import create_note, create_warning
from mast_ci.gate.pairing import BaselinePairing
from mast_ci.results.costs import CostChange, CostSummary, CostUnit
from mast_ci.results.decision import CheckResult, Notice
from mast_ci.results.runs import Run
from mast_ci.stats.sequential_test import ScenarioKey
from mast_ci.stats.welch_test import ScenarioSamples, compute_mean_increase_p_value
from mast_ci.wording import format_amount, format_fraction, format_names, truncate_line

_UNIT_LABELS: dict[CostUnit, str] = {"tokens": "Token use", "usd": "The cost", "seconds": "The time"}
_WARNING_INCREASE = 1.0
"""The relative increase in tokens or cost that gets a warning if the policy sets no limit."""


class CostCheck:
    """Tests the limits `regression.tokens`, `regression.usd` and `regression.seconds`."""

    def __init__(self, evidence: GateEvidence, pairing: BaselinePairing) -> None:
        self._evidence = evidence
        self._settings = evidence.policy.regression or RegressionPolicy()
        self._alpha = allocate_alphas(evidence, pairing).cost_alpha
        self._candidate_runs = _group_by_key(classified.run for classified in evidence.first_pass_runs)
        self._runs_by_job: defaultdict[int, dict[ScenarioKey, list[Run]]] = defaultdict(dict)
        baseline_runs: dict[ScenarioKey, list[Run]] = {}
        for key, samples in pairing.history.pooled_samples.items():
            for sample in (sample for sample in samples if not sample.is_edited):
                runs = self._runs_by_job[sample.job_index][key] = [
                    classified.run for classified in sample.runs
                ]
                baseline_runs.setdefault(key, []).extend(runs)
        self._reference_runs = _group_by_key(evidence.results.control_runs) | baseline_runs
        self._has_history = bool(baseline_runs)
        self._limits = {
            unit: limit for unit in _UNIT_LABELS if (limit := getattr(self._settings, unit)) is not None
        }
        control = evidence.results.control
        self._has_reliable_reference = bool(
            baseline_runs or (self._reference_runs and control and control.status == "sound")
        )
        """False for a control that is not isolated: it may run the candidate's code and hide an increase."""
        self._samples = {unit: self._collect_samples(unit) for unit in _UNIT_LABELS}

    def build_result(self) -> CostSummary:
        runs = [classified.run for classified in self._evidence.first_pass_runs]
        has_tokens = any(run.tokens for run in runs)
        return CostSummary(
            per_run=[
                self._compute_change(unit) for unit in get_args(CostUnit) if has_tokens or unit != "usd"
            ],
            model_calls=sum(run.model_calls or 0 for run in runs),
            reused_calls=sum(run.reused_calls for run in runs),
            reused_tokens=sum(run.reused_tokens or 0 for run in runs),
        )

    def evaluate(self) -> Iterator[CheckResult]:
        for unit, max_increase in self._limits.items() if self._reference_runs else ():
            yield self._check_unit(unit, max_increase)

    def list_unmeasured_keys(self) -> list[ScenarioKey]:
        """Return one key for each control run that the limits need without a baseline, first trials first."""
        if self._has_history or not self._limits:
            return []
        missing_trials = [
            (trial, key)
            for key, runs in self._candidate_runs.items()
            for trial in range(len(self._reference_runs.get(key, ())), len(runs))
        ]
        return [key for _, key in sorted(missing_trials, key=lambda item: item[0])]

    def get_notices(self) -> Iterator[Notice]:
        if not (self._has_reliable_reference or any(check.status == "violated" for check in self.evaluate())):
            yield from self._get_missing_reference_notices()
        for unit, label in _UNIT_LABELS.items():
            max_increase, samples = self._limits.get(unit), self._get_unwaived_samples(unit)
            if max_increase is not None and self._reference_runs and not samples:
                yield create_warning(
                    f"`regression.{unit}` was not checked: no scenario has it on both sides."
                )
            elif (
                max_increase is not None
                and _compute_increase(samples) > max_increase
                and not self._is_increase_significant(unit, max_increase)
            ):
                yield create_warning(
                    f"{label} went {_format_change(unit, samples)}, past the allowed {max_increase:+.0%}. "
                    "That could be chance, so it does not block. Raise `trials` to decide it."
                )
            elif (
                max_increase is None
                and unit != "seconds"
                and self._is_increase_significant(unit, _WARNING_INCREASE)
            ):
                yield create_warning(
                    f"{label} rose {_format_change(unit, samples)}. To block such an increase, put "
                    f"`regression: {{{unit}: +25%}}` in the policy."
                )
                return

    def _get_missing_reference_notices(self) -> Iterator[Notice]:
        """Report that costs were not compared. The control runs only for a suspected regression or a cost
        limit.
        """
        if not (control := self._evidence.results.control):
            return
        branch = truncate_line(control.name, 60)
        hint = f"Run the gate on {branch}, and pass its results as the `--baseline`."
        if limits := [f"regression.{unit}" for unit in self._limits]:
            cause = f"since no isolated control measured {branch}"
            yield create_warning(f"{format_names(limits)} could not be checked, {cause}. {hint}")
        elif any(run.tokens for runs in self._candidate_runs.values() for run in runs):
            yield create_note(
                f"Tokens and cost were not compared with {branch}, so an increase would go undetected. "
                "That requires a `--baseline`, or `regression: {tokens: +25%}` in the policy."
            )

    def _check_unit(self, unit: CostUnit, max_increase: float) -> CheckResult:
        rule, label, samples = f"regression.{unit}", _UNIT_LABELS[unit], self._get_unwaived_samples(unit)
        statistics = {"observed": _compute_increase(samples), "limit": max_increase, "alpha": self._alpha}
        build_result = partial(CheckResult, rule=rule, statistics=statistics)
        limit_text = f"with {max_increase:+.0%} allowed"
        if self._is_increase_significant(unit, max_increase):
            excesses = {
                key: fmean(candidate) - (1 + max_increase) * fmean(reference)
                for key, (reference, candidate) in samples.items()
            }
            ranked_keys = sorted(
                (key for key in excesses if excesses[key] > 0), key=lambda key: -excesses[key]
            )
            scenarios = list(dict.fromkeys(scenario for scenario, _ in ranked_keys))
            change = _format_change(unit, samples)
            result = build_result(
                status="violated",
                message=f"{label} rose {change}, {limit_text}, most in {format_names(scenarios)}.",
                hint=f"Cut the added model calls or input, or raise `{rule}` in the policy.",
                scenarios=scenarios,
            )
            return self._evidence.downgrade_if_partial(result)
        runs = [
            run
            for (scenario, _), scenario_runs in self._candidate_runs.items()
            if scenario not in self._evidence.waived_scenarios
            for run in scenario_runs
        ]
        if unmeasured := [run for run in runs if getattr(run, unit) is None]:
            fraction = format_fraction(len(unmeasured), len(runs))
            return build_result(
                status="undecided",
                message=f"{label} of {fraction} is unknown, so an increase cannot be ruled out.",
                hint=get_measurement_hint(unit, self._evidence.first_pass_runs),
                scenarios=sorted({run.scenario for run in unmeasured}),
            )
        if not (samples and self._has_reliable_reference):
            return build_result(status="skipped", message=f"{label} cannot be compared with the base's.")
        return build_result(
            status="holds", message=f"{label} went {_format_change(unit, samples)}, {limit_text}."
        )

    def _is_increase_significant(self, unit: CostUnit, max_increase: float) -> bool:
        samples = self._get_unwaived_samples(unit)
        if unit == "seconds":
            samples = {
                key: (reference, _normalize_durations(self._candidate_runs[key], self._reference_runs[key]))
                for key, (reference, _) in samples.items()
            }
        if _compute_increase(samples) <= max_increase:
            return False
        job_ratios = self._compute_job_ratios(unit, samples)
        return compute_mean_increase_p_value(list(samples.values()), max_increase, job_ratios) <= self._alpha

    def _compute_job_ratios(self, unit: CostUnit, samples: dict[ScenarioKey, ScenarioSamples]) -> list[float]:
        """Return each baseline job's cost relative to the pooled mean, which varies by machine and time of
        day.
        """
        jobs: Iterator[dict[ScenarioKey, ScenarioSamples]] = (
            {
                key: (samples[key][0], values)
                for key in samples
                if (values := _get_values(job.get(key, ()), unit))
            }
            for job in self._runs_by_job.values()
        )
        return [1 + _compute_increase(job) for job in jobs if job]

    def _collect_samples(self, unit: CostUnit) -> dict[ScenarioKey, ScenarioSamples]:
        rows = (
            (key, _get_values(self._reference_runs.get(key, ()), unit), runs)
            for key, runs in self._candidate_runs.items()
        )
        return {
            key: (reference, candidate)
            for key, reference, runs in rows
            if reference and (candidate := _get_values(runs, unit))
        }

    def _get_unwaived_samples(self, unit: CostUnit) -> dict[ScenarioKey, ScenarioSamples]:
        return {
            key: samples
            for key, samples in self._samples[unit].items()
            if key[0] not in self._evidence.waived_scenarios
        }

    def _compute_change(self, unit: CostUnit) -> CostChange:
        runs = [run for scenario_runs in self._candidate_runs.values() for run in scenario_runs]
        # The mean of only the priced runs would misstate the cost of all runs.
        if unit == "usd" and any(run.tokens and run.usd is None for run in runs):
            return CostChange(unit=unit)
        if samples := self._samples[unit]:
            before, after = _compute_means(samples)
            return CostChange(unit=unit, before=round(before, 8), after=round(after, 8))
        values = _get_values(runs, unit)
        return CostChange(unit=unit, after=round(fmean(values), 8) if values else None)


def _group_by_key(runs: Iterable[Run]) -> dict[ScenarioKey, list[Run]]:
    runs_by_key: dict[ScenarioKey, list[Run]] = {}
    for run in runs:
        if run.outcome != "error":
            runs_by_key.setdefault((run.scenario, run.variant), []).append(run)
    return runs_by_key


def _get_values(runs: Iterable[Run], unit: CostUnit) -> list[float]:
    if unit == "seconds":
        return [_get_duration(run) for run in _filter_timed_runs(runs)]
    return [value for run in runs if (value := getattr(run, unit)) is not None]


def _filter_timed_runs(runs: Iterable[Run]) -> list[Run]:
    """Return the `runs` with a meaningful duration. A replayed run has no model latency."""
    return [run for run in runs if run.seconds is not None and not run.recorded]


def _get_duration(run: Run) -> float:
    return (run.seconds or 0) + (run.reused_seconds or 0)


def _normalize_durations(candidate_runs: Sequence[Run], reference_runs: Sequence[Run]) -> list[float]:
    """Return the durations of `candidate_runs`, minus any slowdown of the same models on equal work."""
    candidate_runs, reference_runs = _filter_timed_runs(candidate_runs), _filter_timed_runs(reference_runs)
    candidate_models, reference_models = (
        {usage.model for run in runs for usage in run.usage} for runs in (candidate_runs, reference_runs)
    )
    latency_scale = 1.0
    if candidate_models and candidate_models == reference_models:
        candidate_means, reference_means = (
            _compute_workload(candidate_runs),
            _compute_workload(reference_runs),
        )
        if all(candidate_means) and all(reference_means):
            latency_ratio, call_ratio, token_ratio = map(
                truediv, candidate_means, reference_means, strict=True
            )
            latency_scale = min(1.0, max(call_ratio, token_ratio) / latency_ratio)
    return [_get_duration(run) - _get_model_latency(run) * (1 - latency_scale) for run in candidate_runs]


def _get_model_latency(run: Run) -> float:
    return min(_get_duration(run), (run.model_seconds or 0) + (run.reused_seconds or 0))


def _compute_workload(runs: Sequence[Run]) -> list[float]:
    """Return the mean model latency, model call count and token count of `runs`."""
    rows = ((_get_model_latency(run), run.model_calls or 0, run.tokens or 0) for run in runs)
    return [fmean(column) for column in zip(*rows, strict=True)]


def _compute_means(samples: dict[ScenarioKey, ScenarioSamples]) -> tuple[float, float]:
    """Return the reference and candidate means, with every scenario weighted equally."""
    return fmean(fmean(reference) for reference, _ in samples.values()), fmean(
        fmean(candidate) for _, candidate in samples.values()
    )


def _compute_increase(samples: dict[ScenarioKey, ScenarioSamples]) -> float:
    before, after = _compute_means(samples) if samples else (0, 0)
    return after / before - 1 if before > 0 else 0.0


def _format_change(unit: CostUnit, samples: dict[ScenarioKey, ScenarioSamples]) -> str:
    before, after = _compute_means(samples)
    increase = _compute_increase(samples)
    return f"from {format_amount(before, unit)} to {format_amount(after, unit)} a run ({increase:+,.0%})"
