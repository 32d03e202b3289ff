"""Formats the forecast of cost, sensitivity and control isolation for a job without a baseline."""

from mast_ci.results.forecast import ControlPreflight, CostEstimate, Forecast, SensitivityEstimate
from mast_ci.results.job_results import Results
from mast_ci.wording import format_amount, format_count, join_with_and


def describe_forecast(results: Results) -> list[str]:
    """Return the forecast as sentences, or an empty list if the decision has a baseline comparison."""
    forecast = results.forecast
    if not forecast or (results.decision and results.decision.comparison):
        return []
    sensitivity_lines = (
        [_describe_sensitivity(forecast.sensitivity, forecast.control)] if forecast.sensitivity else []
    )
    return [
        _describe_cost(results, forecast),
        *sensitivity_lines,
        *([] if _has_control_run(results) else [_describe_control(forecast.control)]),
    ]


def summarize_forecast(results: Results, forecast: Forecast) -> tuple[str, str]:
    """Return the typical cost, and the control's status or an empty string if that requires no action."""
    needs_action = forecast.control.status != "sound" and not _has_control_run(results)
    return _describe_typical_cost(forecast.usual), _describe_control(forecast.control) if needs_action else ""


def _has_control_run(results: Results) -> bool:
    """A control that has run has a measured status, which the forecast must not contradict."""
    return results.control is not None and results.control.status != "unused"


def _describe_typical_cost(typical: CostEstimate) -> str:
    runs = format_count(typical.runs, "run")
    return f"A pull request will cost about {_format_estimate(typical)}, for {runs}."


def _describe_cost(results: Results, forecast: Forecast) -> str:
    typical, worst_case = forecast.usual, forecast.most
    text = _describe_typical_cost(typical)
    if worst_case.runs > typical.runs:
        text += (
            f" One that looks worse can cost up to {_format_estimate(worst_case)}, for {worst_case.runs:,}."
        )
    if typical.tokens is None:
        text += f" Its tokens are unknown: {_describe_missing_usage(results)}."
    if forecast.judge_tokens:
        qualifier = "an estimated " if results.judge.usage.estimated_requests else ""
        text += f" The judge took {qualifier}{forecast.judge_tokens:,} tokens on top."
    return text


def _describe_missing_usage(results: Results) -> str:
    call_counts = [run.model_calls for run in results.runs if run.model_calls is not None]
    if not call_counts:
        return "`capture: proxy` counts them"
    return "the provider reported no usage" if any(call_counts) else "no model call passed through the proxy"


def _format_estimate(estimate: CostEstimate) -> str:
    tokens = "" if estimate.tokens is None else format_count(round(float(f"{estimate.tokens:.2g}")), "token")
    usd = "" if estimate.usd is None else format_amount(estimate.usd, "usd")
    return join_with_and(filter(None, [_format_duration(estimate.seconds), tokens, usd]))


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "an unknown time"
    if seconds < 100:
        return format_count(max(1, round(seconds)), "second")
    return (
        format_count(round(seconds / 60), "minute")
        if seconds < 7200
        else format_count(round(seconds / 3600), "hour")
    )


def _describe_sensitivity(sensitivity: SensitivityEstimate, control: ControlPreflight) -> str:
    suite_drop = (
        f"the whole suite losing {100 * sensitivity.broad_drop:.0f} points" if sensitivity.broad_drop else ""
    )
    if sensitivity.falls_to is None:
        if not sensitivity.steady:
            caveat = "No scenario passed every trial, so a break in just one may be missed."
        elif control.status in ("sound", "needs_setup"):
            caveat = "A break in just one scenario may not be proven: raise `max_extra_runs`."
        else:
            caveat = (
                "A break in just one scenario cannot be proven: raise `trials`, or use an isolated control."
            )
        return (
            f"The smallest break that the suite will usually catch is {suite_drop}. {caveat}"
            if suite_drop
            else caveat
        )
    scenario_drop = f"one scenario falling from 100% to {sensitivity.falls_to:.0%} of its runs passed"
    drops = ", or ".join(filter(None, [scenario_drop, suite_drop]))
    return f"The smallest break that the suite will usually catch is {drops}."


def _describe_control(control: ControlPreflight) -> str:
    issue = f"{control.flaw.cause}. {control.flaw.remedy}" if control.flaw else ""
    return {
        "sound": "The control would be isolated, unless a pull request changes dependencies or the workflow.",
        "needs_setup": "The control would be isolated if `control.setup` installs all that the agent needs.",
        "doubtful": f"The control would not be isolated: {issue}",
        "off": f"There is no control, and one would not be isolated: {issue}"
        if issue
        else "There is no control. Add `control: true` to mast.yml, and it would be isolated.",
    }[control.status]
