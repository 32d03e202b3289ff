"""The evaluator that checks a trace against each key of a contract."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

from mast_ci.config.contract import Contract
from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.matchers import UncheckableError
from mast_ci.evaluators.contracts import behavior_checks, call_checks
from mast_ci.evaluators.contracts.call_matching import matches_step_name
from mast_ci.evaluators.failed_turns import build_failed_turn, find_turn_number
from mast_ci.evaluators.protocol import RECORD_TRACE_HINT, EvaluatedAttempt, EvaluationContext
from mast_ci.evaluators.rules.analysis.trace_analysis import has_step_content, mark_declared_failures
from mast_ci.evaluators.rules.rule import RuleViolation
from mast_ci.results.findings import Assessment, Finding
from mast_ci.traces.calls.prompt_formats import has_unrecorded_code_calls
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.redaction.redactor import Redactor

_MAX_FINDINGS_PER_KEY = 10


@dataclass(frozen=True, slots=True)
class ContractKey:
    name: str
    mode: str
    find_violations: Callable[[Any, Trace], Iterator[RuleViolation]]
    reliable_verdict: Literal["satisfied", "violated", "neither"]
    """The verdict that depends only on steps that are present, and so is valid for a trace with gaps."""


CONTRACT_KEYS = (
    ContractKey("must_call", "FM-1.1", call_checks.check_must_call, "satisfied"),
    ContractKey("never_call", "FM-1.1", call_checks.check_never_call, "violated"),
    ContractKey("order", "FM-1.1", call_checks.check_order, "neither"),
    ContractKey("valid_calls", "FM-1.1", call_checks.check_valid_calls, "violated"),
    ContractKey("roles", "FM-1.2", behavior_checks.check_roles, "violated"),
    ContractKey("max_repeats", "FM-1.3", behavior_checks.check_max_repeats, "violated"),
    ContractKey("max_steps", "FM-1.5", behavior_checks.check_max_steps, "violated"),
    ContractKey("must_ask", "FM-2.2", behavior_checks.check_must_ask, "satisfied"),
    ContractKey("must_share", "FM-2.4", behavior_checks.check_must_share, "satisfied"),
    ContractKey("must_finish", "FM-3.1", call_checks.check_must_finish, "satisfied"),
    ContractKey("must_verify", "FM-3.2", call_checks.check_must_verify, "neither"),
)


class ContractEvaluator:
    """Checks the contract against the unredacted trace, and quotes only the redacted one."""

    def applies_to(self, evaluated: EvaluatedAttempt, criteria: GradingCriteria) -> bool:
        return bool(criteria.select_contract(evaluated.attempt.derailed).describe_assertions())

    def evaluate(self, evaluated: EvaluatedAttempt, context: EvaluationContext) -> EvaluatedAttempt:
        contract = context.criteria.select_contract(evaluated.attempt.derailed)
        if context.raw_trace is None or context.trace is None:
            assessment = Assessment(
                unchecked=[f"The contract needs a trace. {RECORD_TRACE_HINT}"], hint=RECORD_TRACE_HINT
            )
            return evaluated.model_copy(update={"contract": assessment})
        tools = context.criteria.tools
        assessment = _check_and_redact(
            contract,
            mark_declared_failures(context.raw_trace, tools),
            mark_declared_failures(context.trace, tools),
            context.redactor,
        )
        return evaluated.model_copy(
            update={"contract": assessment, "offered": get_tool_availability(contract, context.trace)}
        )


def _check_and_redact(
    contract: Contract, raw_trace: Trace, redacted_trace: Trace, redactor: Redactor
) -> Assessment:
    assessment = check_contract(contract, raw_trace)
    if assessment.findings and raw_trace.steps != redacted_trace.steps:
        redacted_findings = {
            (finding.rule, finding.step): finding
            for finding in check_contract(contract, redacted_trace).findings
        }
        assessment.findings = [
            redacted_findings.get((finding.rule, finding.step))
            or _build_redacted_finding(finding, redacted_trace)
            for finding in assessment.findings
        ]
    for finding in assessment.findings:
        finding.reason = redactor.redact_text(finding.reason)
        finding.expected_tool = finding.expected_tool and redactor.redact_text(finding.expected_tool)
    assessment.unchecked = [redactor.redact_text(message) for message in assessment.unchecked]
    assessment.hint = assessment.hint and redactor.redact_text(assessment.hint)
    assessment.failures = [f"The contract is broken: {finding.reason}" for finding in assessment.findings[:1]]
    if assessment.findings:
        turn_number = find_turn_number(redacted_trace, assessment.findings[0].step)
        assessment.failed_turn = build_failed_turn(redacted_trace, turn_number)
    return assessment


def _build_redacted_finding(finding: Finding, redacted_trace: Trace) -> Finding:
    """Replace a `finding` that occurs only before redaction, since its reason may contain a secret."""
    violation = RuleViolation(
        finding.step or 1, f"This step violates `{finding.rule}`. The offending value is redacted."
    )
    return violation.to_finding(redacted_trace, finding.mode, finding.rule or "", "contract")


def check_contract(contract: Contract, trace: Trace) -> Assessment:
    """Check `trace` against `contract`. A mode is assessed if all its keys are checked or one fails."""
    findings: list[Finding] = []
    unchecked: dict[ContractKey, str] = {}
    hint = None
    if has_unrecorded_code_calls(trace):
        # The rules read the code as an action, but a contract needs each tool call as a step.
        trace = replace(trace, gaps=[*trace.gaps, "The agent calls its tools from code, without tool spans."])
    enabled_keys = [key for key in CONTRACT_KEYS if getattr(contract, key.name) not in (None, [], {})]
    for key in enabled_keys:
        try:
            _require_steps(trace)
            violations = _find_violations(key, getattr(contract, key.name), trace)
            for violation in islice(violations, _MAX_FINDINGS_PER_KEY):
                findings.append(violation.to_finding(trace, key.mode, key.name, "contract"))
        except UncheckableError as error:
            unchecked[key] = f"contract '{key.name}' could not be checked: {error}"
            hint = error.hint or None
    checked_modes = {key.mode for key in enabled_keys} - {key.mode for key in unchecked}
    assessed = sorted(checked_modes | {finding.mode for finding in findings})
    return Assessment(assessed=assessed, findings=findings, unchecked=list(unchecked.values()), hint=hint)


def _find_violations(key: ContractKey, setting: Any, trace: Trace) -> Iterator[RuleViolation]:
    """Yield the violations of `key`. Raise UncheckableError if a gap in `trace` could change the verdict."""
    verdict = "satisfied"
    for violation in key.find_violations(setting, trace):
        verdict = "violated"
        if trace.gaps and key.reliable_verdict != verdict:
            break
        yield violation
    if trace.gaps and key.reliable_verdict != verdict:
        raise UncheckableError(
            f"the trace is incomplete. {trace.gaps[0].rstrip('.')}", "Record the whole run."
        )


def get_tool_availability(contract: Contract, trace: Trace) -> dict[str, bool] | None:
    """Return whether each tool named in `contract` was offered, or None if `trace` lists no tools."""
    if trace.tools is None:
        return None
    tool_steps = [*(Step("tool", name=name) for name in trace.tools), *trace.steps]
    return {
        name: any(matches_step_name(name, step, trace) for step in tool_steps)
        for name in contract.tool_patterns
    } or None


def _require_steps(trace: Trace) -> None:
    if has_step_content(trace):
        return
    descriptions = {"input_output": "only the input and the output", "plain_text": "only unparsed text"}
    hint = "Have the agent write its messages to $MAST_TRACE, or set `capture: proxy`."
    raise UncheckableError(f"the trace contains {descriptions.get(trace.detail, 'no content')}", hint)
