"""Deterministic injection of faults into model calls and tool results."""

import json
import re
import string
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from random import Random
from typing import Any

from mast_ci.config.fault import ERROR_FAULT_KINDS, Fault
from mast_ci.config.tool_names import matches_tool_name
from mast_ci.files import compute_fingerprint
from mast_ci.json_values import JsonObject, decode_json, filter_objects
from mast_ci.providers.base import ProviderFormat, build_result_key
from mast_ci.providers.content import ProviderToolCall, ProviderToolResult, extract_text
from mast_ci.proxy.exchange import ProxyExchange
from mast_ci.traces.redaction.name_detection import is_secret_field

_FAULT_MESSAGES = {
    "error": "Error: the tool failed with an internal error.",
    "timeout": "Error: the tool timed out after 30 seconds.",
    "rate_limit": "Error: 429 Too Many Requests. The rate limit is exceeded; try again later.",
    "auth_expired": "Error: 401 Unauthorized. The credentials have expired.",
    "empty": "",
}
_MALFORMED_SUFFIX = "\ufffd\ufffd<html><head><title>"
_WORD_CHARACTERS = string.ascii_letters + string.digits + re.sub("[\"',]", "", string.punctuation)
_MAX_PARTIAL_WORD_LENGTH = 3

_CONTROL_FLOW_TOOLS = ("transfer_to_*", "transfer_back_to_*", "handoff_to_*", "final_answer", "final_result*")
"""Tools by which frameworks implement handoffs and final answers. Wildcard faults skip them."""
type _ResultKey = tuple[str | None, str | None, int]
"""The call id, the tool name and the occurrence number, since some servers repeat call ids."""


def apply_tool_fault(fault: Fault, result: str) -> str:
    """Return `result` as modified by `fault`. It is unchanged if the fault does not apply to it."""
    if fault.text is not None:
        return fault.text
    if fault.kind in _FAULT_MESSAGES:
        return _FAULT_MESSAGES[fault.kind]
    if fault.kind == "malformed":
        return _corrupt_by_truncation(result, len(result) // 3) + _MALFORMED_SUFFIX
    value = decode_json(result)
    if not isinstance(value, dict | list):
        return _corrupt_by_truncation(result, len(result) // 2) if fault.kind == "partial" else result
    changed = _take_first_half(value) if fault.kind == "partial" else _apply_schema_drift(value)
    return result if changed == value else json.dumps(changed, ensure_ascii=False)


def _corrupt_by_truncation(text: str, length: int) -> str:
    """Truncate `text` to `length`, keeping so little of the last word that no partial secret leaks."""
    head = text[:length]
    return head[: len(head.rstrip(_WORD_CHARACTERS)) + _MAX_PARTIAL_WORD_LENGTH]


def _take_first_half(value: Any) -> Any:
    """Return the first half of the JSON `value`. A single-key wrapper is kept and its content halved."""
    if isinstance(value, list):
        return value[: len(value) // 2] if len(value) > 1 else [_take_first_half(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1:
        return {key: _take_first_half(item) for key, item in value.items() if isinstance(item, dict | list)}
    return dict(list(value.items())[: len(value) // 2])


def _apply_schema_drift(value: Any) -> Any:
    """Return `value` with renamed keys, and with numbers and booleans converted to strings."""
    if isinstance(value, dict):
        return {_rename_key(key, item): _apply_schema_drift(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_apply_schema_drift(item) for item in value]
    return json.dumps(value) if isinstance(value, int | float) else value


def _rename_key(key: str, value: Any) -> str:
    if is_secret_field(key, value):
        # Redaction identifies the secret by this key.
        return key
    camel = re.sub(r"(?<=[a-z])_([a-z])", lambda match: match[1].upper(), key)
    return camel if camel != key else f"{key}Value"


@dataclass(frozen=True)
class FaultSampler:
    """Seeded randomness that is identical for a given trial on every branch and machine."""

    scenario: str
    trial: int
    seed: int

    def create_rng(self, *subject: object) -> Random:
        """Return an independent generator for `subject`, so that one draw never affects another."""
        return Random(compute_fingerprint([self.scenario, self.trial, self.seed, *subject]))

    def should_fire(self, fault: Fault, call_number: int = 1, tool: str | None = None) -> bool:
        """Return whether `fault` applies to the call with `call_number`."""
        if fault.chance is not None:
            return self.create_rng(fault.label, tool, call_number).random() < fault.chance
        return fault.call in (None, call_number)


class ModelFaultInjector:
    """Selects the model calls of one run that get a fault."""

    def __init__(self, faults: Sequence[Fault], sampler: FaultSampler) -> None:
        self.fired_faults: set[str] = set()
        self._faults = [fault for fault in faults if fault.target == "model"]
        self._sampler = sampler
        self._call_count = 0

    def select_next_fault(self) -> Fault | None:
        """Count one model call and return the fault to inject into it, if any."""
        self._call_count += 1
        fault = next(
            (
                candidate
                for candidate in self._faults
                if self._sampler.should_fire(candidate, self._call_count)
            ),
            None,
        )
        if fault:
            self.fired_faults.add(fault.label)
        return fault

    def finish_call(self, exchange: ProxyExchange) -> None:
        if self._faults and exchange.provider and exchange.outage:
            # The retry reuses the call number, so that a real outage does not shift a fault.
            self._call_count -= 1


class ToolFaultSelector:
    """Selects the tool calls of one run that get a fault. Both proxies share its counts."""

    def __init__(self, faults: Sequence[Fault], sampler: FaultSampler) -> None:
        self.faults = [fault for fault in faults if fault.target == "tool"]
        self.fired_faults: set[str] = set()
        self._sampler = sampler
        self._counts_by_tool: Counter[str] = Counter()
        self._counts_by_fault: Counter[str] = Counter()

    def select_faults(
        self, tool: str, server: str | None = None, aliases: Collection[str] = ()
    ) -> list[Fault]:
        """Count one call of `tool` and return its faults. `aliases` are the model's names for an MCP tool."""
        self._counts_by_tool[tool] += 1
        matching_faults = [
            fault
            for fault in self.faults
            if _targets_tool(fault, tool, server) or any(_targets_tool(fault, alias) for alias in aliases)
        ]
        self._counts_by_fault.update(fault.label for fault in matching_faults)
        return [
            fault
            for fault in matching_faults
            if self._sampler.should_fire(
                fault, self._counts_by_fault[fault.label] if fault.call else self._counts_by_tool[tool], tool
            )
        ]


@dataclass(frozen=True)
class _Replacement:
    kind: str
    text: str


class ToolFaultInjector:
    """Replaces tool results in one run's requests. Each result is replaced identically in every request."""

    def __init__(self, selector: ToolFaultSelector, claim_mcp_result: Callable[[str], bool]) -> None:
        """`claim_mcp_result` takes a tool name, and returns whether the MCP proxy handled that call."""
        self._selector = selector
        self._claim_mcp_result = claim_mcp_result
        self._unread_exchanges: list[ProxyExchange] = []
        self._calls: dict[str | None, tuple[int, str]] = {}
        self._replacements: dict[_ResultKey, _Replacement | None] = {}

    def inject_faults(self, exchange: ProxyExchange) -> bool:
        """Modify the request of `exchange` in place, and return whether any result was replaced."""
        if not self._selector.faults or not exchange.provider or not isinstance(exchange.request, dict):
            return False
        self._register_reply_calls()
        self._unread_exchanges.append(exchange)
        results = list(self._iter_results(exchange.provider, exchange.request))
        # Parallel tools finish in any order, so they are counted in the order in which they were called.
        for key, tool, result in sorted(results, key=lambda entry: self._calls.get(entry[0][0], (0, ""))[0]):
            if key not in self._replacements:
                self._replacements[key] = self._select_replacement(tool, extract_text(result.content))
        injected = {}
        for key, _, result in results:
            replacement = self._replacements[key]
            injected[build_result_key(*key)] = replacement.kind if replacement else None
            if replacement:
                exchange.provider.set_result(
                    result.part, replacement.text, replacement.kind in ERROR_FAULT_KINDS
                )
        exchange.injected_faults = injected
        return any(self._replacements[key] for key, _, _ in results)

    def _register_reply_calls(self) -> None:
        """Register the calls in earlier replies: with server-side history, requests omit the tool names."""
        unread, self._unread_exchanges = self._unread_exchanges, []
        for exchange in unread:
            if exchange.provider and (reply := exchange.reply):
                for call in exchange.provider.get_tool_calls(reply):
                    self._register_call(call)
            elif not (
                exchange.is_finished
                or exchange.connection_error
                or exchange.fault_kind in ("model_429", "model_500")
            ):
                self._unread_exchanges.append(exchange)

    def _register_call(self, call: ProviderToolCall) -> None:
        order, _ = self._calls.get(call.id, (len(self._calls), ""))
        self._calls[call.id] = order, call.name

    def _iter_results(
        self, provider: ProviderFormat, request: JsonObject
    ) -> Iterator[tuple[_ResultKey, str, ProviderToolResult]]:
        """Yield the key, the tool's name and the result of each call in `request`."""
        occurrences: Counter[tuple[str | None, str | None]] = Counter()
        unanswered_tools: list[str] = []
        for part in (
            part
            for item in filter_objects(provider.get_history(request))
            for part in provider.get_item_parts(item)
        ):
            if call := provider.parse_tool_call(part):
                self._register_call(call)
                unanswered_tools.append(call.name)
            elif result := provider.parse_tool_result(part):
                called_tool = self._calls.get(result.id, (0, ""))[1]
                # Ollama's clients may send neither an id nor a name, so only the order identifies the call.
                tool = (result.id and called_tool) or result.name or next(iter(unanswered_tools), called_tool)
                if tool in unanswered_tools:
                    unanswered_tools.remove(tool)
                identity = result.id, tool if result.id else result.name
                occurrences[identity] += 1
                yield (*identity, occurrences[identity]), tool, result

    def _select_replacement(self, tool: str, original_result: str) -> _Replacement | None:
        for fault in [] if self._claim_mcp_result(tool) else self._selector.select_faults(tool):
            if (text := apply_tool_fault(fault, original_result)) != original_result:
                self._selector.fired_faults.add(fault.label)
                return _Replacement(fault.kind, text)
        return None


def _targets_tool(fault: Fault, tool: str, server: str | None = None) -> bool:
    if fault.tool is None or fault.tool == "*":
        return not any(fnmatchcase(tool, pattern) for pattern in _CONTROL_FLOW_TOOLS)
    return matches_tool_name(tool, fault.tool, server=server)
