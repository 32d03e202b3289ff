"""Applies a policy to a review. Waived and disabled findings are kept, so it can be reapplied."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date

from mast_ci.config.policy import Policy, SpecPolicy, SpecWaiver, matches_glob
from mast_ci.errors import MastError, suggest_name
from mast_ci.gate.check import compute_verdict, get_non_blocking_warnings, is_blocking
from mast_ci.gate.notices import create_warning
from mast_ci.results.decision import CheckResult, Decision, Notice
from mast_ci.results.spec import SEVERITIES, SpecFinding, SpecResults
from mast_ci.spec.rules.registry import RULES
from mast_ci.wording import format_count, join_with_and, summarize_causes

MODEL_CHECK = "spec.model"
FILES_CHECK = "spec.files"
MAX_REPORTED_READ_ERRORS = 20


def validate_rule_ids(policy: SpecPolicy) -> None:
    for rule_id in (*policy.rules, *(waiver.rule for waiver in policy.waivers)):
        if rule_id not in RULES:
            raise MastError(
                f"the policy's `spec` section refers to the unknown rule '{rule_id}'",
                suggest_name(rule_id, RULES),
            )


def apply_spec_policy(review: SpecResults, policy: Policy, today: date) -> SpecResults:
    """Return `review` with the severities, waivers, check results and verdict that `policy` gives."""
    validate_rule_ids(policy.spec)
    findings: list[SpecFinding] = []
    set_aside: list[SpecFinding] = []
    for original in (*review.findings, *review.set_aside):
        finding = _apply_overrides(original, policy, today)
        is_off = policy.spec.rules.get(finding.rule) == "off"
        (set_aside if is_off or finding.waiver else findings).append(finding)
    findings.sort(
        key=lambda item: (SEVERITIES.index(item.severity), item.file, item.line, item.rule, item.message)
    )
    checks = [
        check.model_copy(update={"blocks": is_blocking(check, policy)})
        for check in _build_check_results(review, findings, policy.spec)
    ]
    if review.unreadable:
        message = " ".join(review.unreadable[:MAX_REPORTED_READ_ERRORS])
        checks.append(
            CheckResult(
                rule=FILES_CHECK, status="undecided", message=message, causes=review.unreadable, blocks=True
            )
        )
    verdict = compute_verdict(checks)
    update = {
        "verdict": verdict,
        "blocks": any(check.blocks for check in checks),
        "reason": _describe_verdict(review, findings, checks),
        "findings": findings,
        "set_aside": set_aside,
        "checks": checks,
        "notices": [
            *(() if review.unreadable else get_non_blocking_warnings(verdict, policy)),
            *_get_expired_waiver_warnings(policy.spec, today),
        ],
    }
    return review.model_copy(update=update)


def merge_spec_decision(decision: Decision, review: SpecResults) -> Decision:
    """Combine the runs' `decision` with `review`, using the more severe of the two verdicts."""
    verdict = min(decision.verdict, review.verdict, key=("fail", "undecided", "pass").index)
    reasons = [part.reason for part in (review, decision) if part.verdict == verdict]
    update = {
        "verdict": verdict,
        "blocks": decision.blocks or review.blocks,
        "reason": decision.reason if verdict == "pass" else " ".join(reasons),
        "primary_check": decision.primary_check if decision.verdict == verdict else None,
        "checks": decision.checks + review.checks,
        "notices": decision.notices + [notice for notice in review.notices if notice not in decision.notices],
    }
    return decision.model_copy(update=update)


def _violates_policy(finding: SpecFinding, policy: SpecPolicy) -> bool:
    return SEVERITIES.index(finding.severity) <= SEVERITIES.index(policy.block_on)


def _apply_overrides(finding: SpecFinding, policy: Policy, today: date) -> SpecFinding:
    default_severity = finding.default_severity or finding.severity
    override = policy.spec.rules.get(finding.rule, default_severity)
    severity = default_severity if override == "off" else override
    waivers = (
        candidate
        for candidate in policy.spec.waivers
        if not candidate.is_expired(today) and _matches_waiver(candidate, finding)
    )
    reason = next((waiver.reason for waiver in waivers), None)
    finding = finding.model_copy(
        update={
            "severity": severity,
            "default_severity": None if severity == default_severity else default_severity,
            "waiver": reason,
        }
    )
    finding.blocks = _violates_policy(finding, policy.spec) and not (
        reason or override == "off" or policy.advisory
    )
    return finding


def _matches_waiver(waiver: SpecWaiver, finding: SpecFinding) -> bool:
    """Return whether `waiver` covers `finding`. `waiver.file` may omit leading directories."""
    file = waiver.file and waiver.file.removeprefix("./")
    matches_file = matches_glob(finding.file, file) or matches_glob(finding.file, f"*/{file}")
    return waiver.rule == finding.rule and matches_file and matches_glob(finding.agent or "", waiver.agent)


def _build_check_results(
    review: SpecResults, findings: Sequence[SpecFinding], policy: SpecPolicy
) -> Iterator[CheckResult]:
    for rule_id in dict.fromkeys([*review.assessed, *(finding.rule for finding in findings)]):
        rule_findings, check_id = (
            [finding for finding in findings if finding.rule == rule_id],
            f"spec.{rule_id}",
        )
        if policy.rules.get(rule_id) == "off":
            yield CheckResult(rule=check_id, status="skipped", message="The policy disables this rule.")
        elif violations := [finding for finding in rule_findings if _violates_policy(finding, policy)]:
            first, suffix = violations[0], f" And {len(violations) - 1:,} more." if violations[1:] else ""
            location = f"{first.file}:{first.line}"
            message = f"{location}: {first.message}{suffix}"
            yield CheckResult(
                rule=check_id, status="violated", message=message, hint=first.rewrite, location=location
            )
        else:
            message = (
                f"{format_severity_counts(rule_findings)}, which the policy allows."
                if rule_findings
                else "No finding."
            )
            yield CheckResult(rule=check_id, status="holds", message=message)
    if review.unjudged:
        yield CheckResult(
            rule=MODEL_CHECK,
            status="undecided",
            message=f"{summarize_causes(review.unjudged)}.",
            causes=review.unjudged,
        )
    elif review.model:
        yield CheckResult(rule=MODEL_CHECK, status="holds", message="The model reviewed every system.")


def format_severity_counts(findings: Sequence[SpecFinding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    return join_with_and(
        format_count(counts[severity], severity) for severity in SEVERITIES if counts[severity]
    )


def _describe_verdict(
    review: SpecResults, findings: Sequence[SpecFinding], checks: Sequence[CheckResult]
) -> str:
    if violated := [
        f"`{check.rule.removeprefix('spec.')}`" for check in checks if check.status == "violated"
    ]:
        return f"The agent definitions violate {join_with_and(violated)}."
    if review.unreadable:
        return f"{format_count(len(review.unreadable), 'file')} could not be read. The others were reviewed."
    if review.unjudged:
        return "The model did not finish its review of the definitions."
    return "No finding blocks." if findings else "No finding."


def _get_expired_waiver_warnings(policy: SpecPolicy, today: date) -> Iterator[Notice]:
    for waiver in policy.waivers:
        if waiver.is_expired(today):
            yield create_warning(
                f"The waiver for `{waiver.rule}` expired on {waiver.expires} and no longer applies."
            )
