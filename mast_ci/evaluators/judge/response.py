"""Parse the judge's response, and verify its quotes against the trace."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

from mast_ci.evaluators.judge.quotes import MAX_QUOTE_LENGTH, QuoteFinder
from mast_ci.llm.request import JsonObject, build_object_schema
from mast_ci.results.findings import Citation, Finding, RootCause
from mast_ci.taxonomy import parse_mode
from mast_ci.traces.model import Trace

CAUSE_PARTS: tuple[str, ...] = get_args(get_args(RootCause.model_fields["part"].annotation)[0])
_MAX_FINDINGS = 100
_MAX_TEXT_LENGTH = 2000
# The model cites supporting steps only in the free text of a finding's `reason`.
_CITED_STEP_PATTERN = re.compile(r"\bstep (\d{1,9})\b")
_FAILED_STEP_PATTERN = re.compile(r"(?<!may have) failed at step (\d{1,9})")


@dataclass(frozen=True)
class JudgeResponse:
    """A parsed response whose quotes are not yet verified."""

    findings: list[Finding]
    cause: RootCause | None
    facts: str
    suspected_modes: frozenset[str] = frozenset()
    """The modes whose check has a verdict other than `absent`."""


def build_response_schema(modes: Collection[str]) -> JsonObject:
    """Return the response schema for `modes`. Models write keys in order, so evidence precedes the label."""
    text = {"type": "string"}
    mode = {**text, "enum": list(modes)}
    citation = {"step": {"type": "integer"}, "quote": text}
    contradicts = {"anyOf": [build_object_schema(**citation), {"type": "null"}]}
    check = build_object_schema(
        mode=mode, reasoning=text, verdict={**text, "enum": ["present", "absent", "unsure"]}
    )
    finding = build_object_schema(**citation, contradicts=contradicts, reason=text, mode=mode)
    cause = build_object_schema(**citation, reason=text, part={**text, "enum": list(CAUSE_PARTS)})
    return build_object_schema(
        analysis=text,
        checks={"type": "array", "items": check},
        findings={"type": "array", "items": finding},
        cause={"anyOf": [cause, {"type": "null"}]},
        facts=text,
    )


def parse_judge_response(data: JsonObject, modes: Collection[str]) -> JudgeResponse:
    """Parse `data`. Raise ValueError if any finding is invalid, since dropping it could hide a failure."""
    findings = data.get("findings")
    if not isinstance(findings, list) or len(findings) > _MAX_FINDINGS:
        raise ValueError(f"`findings` is not a list of at most {_MAX_FINDINGS} items")
    facts = data.get("facts")
    return JudgeResponse(
        [_parse_finding(item, modes) for item in findings],
        _parse_cause(data.get("cause")),
        "\n".join(map(str, facts)) if isinstance(facts, list) else str(facts or ""),
        _parse_suspected_modes(data.get("checks")),
    )


def _parse_suspected_modes(checks: Any) -> frozenset[str]:
    suspected_modes = set()
    for check in checks if isinstance(checks, list) else []:
        if isinstance(check, dict) and _get_text(check, "verdict").lower() in ("present", "unsure"):
            with suppress(ValueError):
                suspected_modes.add(parse_mode(_get_text(check, "mode")))
    return frozenset(suspected_modes)


def _parse_finding(item: Any, modes: Collection[str]) -> Finding:
    if not isinstance(item, dict) or (mode := parse_mode(_get_text(item, "mode"))) not in modes:
        raise ValueError("a finding's `mode` is missing or unknown")
    quote, reason = _get_text(item, "quote"), _get_text(item, "reason")
    failed_step = _FAILED_STEP_PATTERN.search(reason)
    return Finding(
        mode=mode,
        step=_parse_step_number(item),
        quote=quote,
        reason=reason,
        source="model",
        related_steps=[int(number) for number in _CITED_STEP_PATTERN.findall(reason)],
        failed_step=int(failed_step[1]) if failed_step else None,
        contradicts=_parse_citation(item.get("contradicts")),
    )


def _parse_citation(item: Any) -> Citation | None:
    if not isinstance(item, dict) or not (quote := _get_text(item, "quote")):
        return None
    return Citation(step=_parse_step_number(item), quote=quote)


def _parse_cause(item: Any) -> RootCause | None:
    if not isinstance(item, dict) or not (quote := _get_text(item, "quote")):
        return None
    part: Any = re.sub(r"[ -]", "_", _get_text(item, "part").lower())
    reason = _get_text(item, "reason")
    return RootCause(
        step=_parse_step_number(item) or 0,
        quote=quote,
        reason=reason,
        part=part if part in CAUSE_PARTS else None,
    )


def _parse_step_number(item: JsonObject) -> int | None:
    digits = re.search(r"\d{1,9}", _get_text(item, "step"))
    return int(digits[0]) if digits else None


def _get_text(item: JsonObject, key: str) -> str:
    value = item.get(key)
    return "" if value is None else str(value).strip()[:_MAX_TEXT_LENGTH]


@dataclass
class VerifiedResponse:
    """A response whose findings are partitioned by whether their quote is in the trace."""

    verified: list[Finding] = field(default_factory=list)
    unverified: list[Finding] = field(default_factory=list)
    cause: RootCause | None = None
    unverified_cause: RootCause | None = None
    facts: str = ""
    suspected_modes: frozenset[str] = frozenset()

    @property
    def missing_quotes(self) -> list[str]:
        cause = [self.unverified_cause] if self.unverified_cause else []
        return [claim.quote for claim in self.unverified] + [claim.quote for claim in cause]

    def merge_retry(self, retry: VerifiedResponse) -> VerifiedResponse:
        """Add the findings of `retry` that correct an unverified quote.

        A withdrawn finding stays unverified: a model that fabricated a quote cannot clear its mode.
        """
        unverified_modes = {finding.mode for finding in self.unverified}
        corrected = [finding for finding in retry.verified if finding.mode in unverified_modes]
        remaining_modes = unverified_modes - {finding.mode for finding in corrected}
        return VerifiedResponse(
            verified=self.verified + corrected,
            unverified=[finding for finding in self.unverified if finding.mode in remaining_modes],
            cause=self.cause or retry.cause,
            facts=self.facts,
            suspected_modes=self.suspected_modes,
        )


class QuoteVerifier:
    """Verifies the quotes of responses against one trace."""

    def __init__(self, trace: Trace) -> None:
        self._steps = trace.steps
        non_step_texts = [text for text in (trace.final, trace.crash, trace.task) if text]
        self._non_step_quotes = QuoteFinder(non_step_texts)

    @cached_property
    def _step_quotes(self) -> QuoteFinder:
        return QuoteFinder([step.text for step in self._steps])

    def verify_response(self, response: JudgeResponse) -> VerifiedResponse:
        result = VerifiedResponse(facts=response.facts, suspected_modes=response.suspected_modes)
        for finding in response.findings:
            if location := self._locate_quote(finding.quote, finding.step):
                citation = self._verify_citation(finding.contradicts)
                cited_steps = [citation.step] if citation and citation.step else []
                related_steps = list(dict.fromkeys([*cited_steps, *finding.related_steps]))
                evidence = {"contradicts": citation, "related_steps": related_steps}
                result.verified.append(finding.model_copy(update=location | evidence))
            else:
                step = finding.step if 1 <= (finding.step or 0) <= len(self._steps) else None
                claim = {"step": step, "quote": finding.quote[:MAX_QUOTE_LENGTH], "contradicts": None}
                result.unverified.append(finding.model_copy(update=claim))
        if response.cause:
            location = self._locate_quote(response.cause.quote, response.cause.step)
            if location and location["step"]:
                result.cause = response.cause.model_copy(update=location)
            else:
                result.unverified_cause = response.cause
        return result

    def _verify_citation(self, citation: Citation | None) -> Citation | None:
        """Return `citation` with its actual step and text, or None if it is not in the trace."""
        location = self._locate_quote(citation.quote, citation.step) if citation else None
        return Citation(step=location["step"], quote=location["quote"]) if location else None

    def _locate_quote(self, quote: str, claimed_step: int | None) -> dict[str, Any] | None:
        """Return the actual step, agent and text of `quote`. The task and the final output have no step."""
        if match := self._step_quotes.find_quote(quote, nearest_index=(claimed_step or 1) - 1):
            index, matched_text = match
            return {"step": index + 1, "agent": self._steps[index].agent, "quote": matched_text}
        if match := self._non_step_quotes.find_quote(quote, nearest_index=0):
            return {"step": None, "quote": match[1]}
        return None
