"""Derives a contract that separates an agent's runs from those of its mutant."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from pydantic import ValidationError

from mast_ci.config.contract import Contract
from mast_ci.coverage.behavior import BehaviorFeature, extract_behavior
from mast_ci.evaluators.contracts.evaluator import check_contract
from mast_ci.proxy.volatile import VolatileValueScanner
from mast_ci.traces.model import Trace

_MIN_VIOLATION_RATE = 0.75
_MAX_CANDIDATES = 50
_REDACTION_MARK = "[redacted"


@dataclass(frozen=True)
class SeparatingContract:
    yaml: str
    violation_count: int


def derive_contract(
    existing: Contract,
    agent_traces: Sequence[Trace],
    mutant_traces: Sequence[Trace],
    scanner: VolatileValueScanner,
) -> SeparatingContract | None:
    """Return the most general contract that all `agent_traces` satisfy and most `mutant_traces` violate.

    A scenario's key replaces the suite's, so the result repeats the entries that `existing` has for its key.
    """
    if not (agent_traces and mutant_traces):
        return None
    existing_entries = existing.model_dump(mode="json", exclude_defaults=True)
    for key, value in _list_candidates(agent_traces, mutant_traces, scanner)[:_MAX_CANDIDATES]:
        if key == "order" and existing.order:
            continue
        is_extended = key in ("must_call", "never_call")
        merged = {key: [*map(_shorten_call, existing_entries.get(key, ())), *value] if is_extended else value}
        try:
            Contract.model_validate(existing_entries | merged)
            contract = Contract.model_validate({key: value})
        except ValidationError:
            continue
        violation_count = sum(bool(check_contract(contract, trace).findings) for trace in mutant_traces)
        if violation_count >= _MIN_VIOLATION_RATE * len(mutant_traces) and not any(
            (assessment := check_contract(contract, trace)).findings or assessment.unchecked
            for trace in agent_traces
        ):
            text = yaml.safe_dump(
                {"contract": merged}, sort_keys=False, allow_unicode=True, default_flow_style=None
            )
            return SeparatingContract(text, violation_count)
    return None


def _shorten_call(call: dict[str, Any]) -> Any:
    return call if call.get("arguments") else call["tool"]


def _list_candidates(
    agent_traces: Sequence[Trace], mutant_traces: Sequence[Trace], scanner: VolatileValueScanner
) -> list[tuple[str, Any]]:
    agent_runs, mutant_runs = (
        [extract_behavior(trace, False, scanner) for trace in traces]
        for traces in (agent_traces, mutant_traces)
    )
    constant_features = frozenset.intersection(*agent_runs)
    lost = constant_features - frozenset.intersection(*mutant_runs)
    gained = frozenset.union(*mutant_runs) - frozenset.union(*agent_runs)
    # A gained argument value comes last: forbidding one wrong value is weaker than requiring the right one.
    features = sorted(
        lost | gained,
        key=lambda feature: (feature.kind == "argument" and feature in gained, feature.sort_key),
    )
    return [candidate for feature in features for candidate in _iter_assertions(feature, feature in gained)]


def _iter_assertions(feature: BehaviorFeature, is_gained: bool) -> Iterator[tuple[str, Any]]:
    key = "never_call" if is_gained else "must_call"
    match feature.kind:
        case "call":
            yield key, [feature.tool]
        case "argument" if _REDACTION_MARK not in feature.value.lower():
            yield key, [{"tool": feature.tool, "arguments": {feature.detail: json.loads(feature.value)}}]
        case "order":
            yield "order", [feature.detail, feature.tool] if is_gained else [feature.tool, feature.detail]
        case "repeat" if is_gained:
            yield "max_repeats", 0
