"""The list of offline rules, and the evaluator that applies them to a trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice

from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.tools import ToolSettings
from mast_ci.evaluators.protocol import EvaluatedAttempt, EvaluationContext
from mast_ci.evaluators.rules import (
    call_not_made,
    conversation_reset,
    endless_calls,
    endless_talk,
    false_success,
    invented_result,
    refused_again,
    repeated_call,
    repeated_message,
    stopped_early,
    unbacked_claim,
    untested_claim,
)
from mast_ci.evaluators.rules.analysis.conversation_views import iter_conversation_views
from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis, has_step_content
from mast_ci.evaluators.rules.rule import RuleViolation, TraceRule
from mast_ci.results.findings import Assessment, Finding
from mast_ci.traces.model import Trace

RULES = (
    repeated_call.RULE,
    repeated_message.RULE,
    refused_again.RULE,
    endless_calls.RULE,
    endless_talk.RULE,
    conversation_reset.RULE,
    call_not_made.RULE,
    stopped_early.RULE,
    false_success.RULE,
    invented_result.RULE,
    unbacked_claim.RULE,
    untested_claim.RULE,
)

_MODES = {rule.mode for rule in RULES}
_GAP_TOLERANT_MODES = _MODES - {rule.mode for rule in RULES if rule.requires_complete_trace}
_MAX_FINDINGS_PER_RULE = 3


def apply_rules(
    trace: Trace, tools: Mapping[str, ToolSettings] | None = None, admissions: Sequence[str] = ()
) -> Assessment:
    """Apply all rules to `trace`, given the `tools` settings and the user's `admissions` phrases.

    Each mode is confirmed, possible or cleared. A finding that a gap in the trace could explain is only
    possible.
    """
    if not has_step_content(trace):
        return Assessment()
    analysis = TraceAnalysis.from_trace(trace, tools or {}, admissions)
    get_views = cache(lambda includes_delegates: list(iter_conversation_views(analysis, includes_delegates)))
    findings: list[Finding] = []
    unconfirmed: list[Finding] = []
    findings_if_failed: list[Finding] = []
    for rule in RULES:
        for violation in islice(_find_scoped_violations(rule, analysis, get_views), _MAX_FINDINGS_PER_RULE):
            finding = violation.to_finding(trace, rule.mode, rule.id, "rule")
            if trace.gaps and rule.requires_complete_trace:
                finding.reason += " The trace has gaps, which may explain this."
                unconfirmed.append(finding)
            else:
                (findings if violation.is_confirmed else unconfirmed).append(finding)
                if violation.if_failed:
                    findings_if_failed.append(
                        violation.if_failed.to_finding(trace, rule.mode, rule.id, "rule")
                    )
    confirmed_modes = {finding.mode for finding in findings}
    possible = [finding for finding in unconfirmed if finding.mode not in confirmed_modes]
    cleared_modes = (_GAP_TOLERANT_MODES if trace.gaps else _MODES) - {finding.mode for finding in possible}
    if any(step.kind == "tool" and step.agent in (trace.identity_gaps or ()) for step in trace.steps):
        # An unidentified agent may be another agent, whose calls it repeats.
        cleared_modes -= {repeated_call.RULE.mode}
    return Assessment(
        assessed=sorted(cleared_modes | confirmed_modes),
        findings=findings,
        possible=possible,
        findings_if_failed=[finding for finding in findings_if_failed if finding.mode not in confirmed_modes],
    )


def _find_scoped_violations(
    rule: TraceRule,
    analysis: TraceAnalysis,
    get_views: Callable[[bool], list[tuple[str | None, TraceAnalysis]]],
) -> Iterator[RuleViolation]:
    """Apply `rule` to each view of its scope. An agent is not blamed for relaying a sub-agent's violation."""
    if rule.scope == "run":
        yield from rule.find_violations(analysis)
        return
    reported: set[tuple[int, bool]] = set()
    for conversation, view in get_views(rule.scope == "delegation"):
        earlier = frozenset(reported)
        for violation in rule.find_violations(view):
            step = view.trace.steps[violation.step - 1]
            is_relayed = any(
                (number, True) in earlier or (number, violation.is_confirmed) in earlier
                for number in violation.related_steps
            )
            if not is_relayed and (step.kind == "tool" or step.conversation == conversation):
                reported.update((number, violation.is_confirmed) for number in violation.related_steps)
                yield violation


class RulesEvaluator:
    """Applies the offline rules to the redacted trace."""

    def applies_to(self, evaluated: EvaluatedAttempt, criteria: GradingCriteria) -> bool:
        return True

    def evaluate(self, evaluated: EvaluatedAttempt, context: EvaluationContext) -> EvaluatedAttempt:
        if context.trace is None:
            return evaluated
        return evaluated.model_copy(
            update={"rules": apply_rules(context.trace, context.criteria.tools, context.admissions)}
        )
