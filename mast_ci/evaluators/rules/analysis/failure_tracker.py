"""Track the failed tool calls of a run, and the later calls that resolve them."""

import re
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from mast_ci.evaluators.rules.analysis.error_indicators import has_empty_result, has_error_indicator
from mast_ci.evaluators.rules.analysis.lexicon import (
    GENERIC_TOPICS,
    READ_VERBS,
    WRITE_VERBS,
    build_stem_set,
    extract_terms,
)
from mast_ci.evaluators.rules.analysis.tool_calls import MAX_SCAN_LENGTH, ClassifiedCall
from mast_ci.traces.tool_errors import is_error_result

_MAX_TRACKED_CALLS = 30
"""The limit on each list of tracked calls, which keeps the running time linear."""
_MAX_ERROR_LENGTH = 300
_GENERIC_ERROR_WORDS = build_stem_set(
    "error fail failure exception status reason message not no code true false"
)
_FALLBACK_WORDS = build_stem_set("fallback backup alternate alternative secondary legacy manual retry")
_NO_OP_ARGUMENTS = re.compile(r'\|\| ?true\b|(?i:dry.?run)(?!": false)')
"""Arguments with which a call succeeds even if it has no effect."""
_PASSED_TESTS = re.compile(r"\b[1-9]\d* pass(?:ed|ing)\b")
_TEST_SELECTOR = re.compile(r"::\w+| -k |--deselect|--ignore|\btest_\w+|\w+[._](?:test|spec)\.")
_extract_request_terms = lru_cache(maxsize=8)(extract_terms)


@dataclass
class ToolFailure:
    """A tool call that failed or whose result has an error indicator."""

    call: ClassifiedCall
    is_certain: bool
    """If False, the result only has an error indicator."""
    is_admitted: bool = False
    substitute_calls: list[ClassifiedCall] = field(default_factory=list)
    """Later successful calls that may replace the failed one. The answer determines whether they do."""

    @property
    def error_text(self) -> str:
        return self.call.step.content[:_MAX_ERROR_LENGTH]

    @cached_property
    def error_terms(self) -> frozenset[str]:
        """The terms that distinguish this error from a generic one."""
        return extract_terms(self.error_text) - _GENERIC_ERROR_WORDS


class ToolFailureTracker:
    """The unresolved failures and recent successful calls of a run, updated step by step."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._requests: deque[str] = deque(maxlen=3)
        self.last_user_step = 0
        """The step number of the latest user message."""
        self.failures: list[ToolFailure] = []
        """The failures that no later call has resolved."""
        self.latest_failure: ToolFailure | None = None
        """The most recent failure, even if it was resolved."""
        self.evicted_failure: ToolFailure | None = None
        """An unresolved failure that was dropped because of `_MAX_TRACKED_CALLS`."""
        self.successful_calls: deque[ClassifiedCall] = deque(maxlen=_MAX_TRACKED_CALLS)

    @property
    def mutating_calls(self) -> list[ClassifiedCall]:
        return [call for call in self.successful_calls if call.is_mutating]

    def record_user_message(self, step_number: int, request: str) -> None:
        self.last_user_step = step_number
        self._requests.append(request)

    @property
    def request_terms(self) -> frozenset[str]:
        """The terms of the task and of the latest user messages."""
        return frozenset().union(
            *(_extract_request_terms(text[:MAX_SCAN_LENGTH]) for text in (self._task, *self._requests))
        )

    def record_call(self, call: ClassifiedCall) -> None:
        if call.failed or (call.succeeded and has_error_indicator(call)):
            self.latest_failure = ToolFailure(
                call, call.failed or (call.is_mutating and is_error_result(call.step.content))
            )
            self.failures = [failure for failure in self.failures if failure.call.key != call.key] + [
                self.latest_failure
            ]
            if len(self.failures) > _MAX_TRACKED_CALLS and not (oldest := self.failures.pop(0)).is_admitted:
                self.evicted_failure = oldest
        elif call.succeeded and not (
            self.failures and _NO_OP_ARGUMENTS.search(call.key[1][:MAX_SCAN_LENGTH])
        ):
            self.failures = [
                failure for failure in self.failures if not _resolves_failure(call, failure.call)
            ]
            for failure in self.failures:
                if len(failure.substitute_calls) < _MAX_TRACKED_CALLS and _is_possible_substitute(
                    call, failure.call
                ):
                    failure.substitute_calls.append(call)
            self.successful_calls.append(call)


def _resolves_failure(successful_call: ClassifiedCall, failed_call: ClassifiedCall) -> bool:
    failed_semantics, success_semantics = failed_call.semantics, successful_call.semantics
    if failed_semantics.effect == "check":
        is_same_check = failed_semantics.topics & success_semantics.topics or (
            "test" in failed_semantics.topics and _PASSED_TESTS.search(successful_call.step.content)
        )
        return bool(is_same_check) and _get_test_selectors(successful_call) <= _get_test_selectors(
            failed_call
        )
    if failed_semantics.name_stems == success_semantics.name_stems:
        return failed_call.terms <= successful_call.terms
    if (
        success_semantics.effect != "read"
        or successful_call.is_auxiliary
        or has_empty_result(successful_call)
    ):
        return False
    if failed_semantics.effect != "read":
        # A call that timed out may have succeeded, and a later read can show that.
        return bool(
            (successful_call.result_states - successful_call.terms) & failed_semantics.words & WRITE_VERBS
        )
    return bool(failed_call.terms & successful_call.terms - READ_VERBS)


def _get_test_selectors(check: ClassifiedCall) -> set[str]:
    """Return the test selectors of `check`, since a partial test run does not cover the other tests."""
    return set(_TEST_SELECTOR.findall(str(check.step.arguments)[:MAX_SCAN_LENGTH]))


def _is_possible_substitute(successful_call: ClassifiedCall, failed_call: ClassifiedCall) -> bool:
    failed_semantics, success_semantics = failed_call.semantics, successful_call.semantics
    if failed_semantics.effect == "check":
        return False
    if failed_semantics.name_stems == success_semantics.name_stems:
        return not has_empty_result(successful_call)
    if failed_semantics.effect == "read":
        return not (successful_call.is_auxiliary or has_empty_result(successful_call))
    if successful_call.is_auxiliary or not (
        successful_call.is_mutating or failed_semantics.effect == "unknown"
    ):
        return False
    if success_semantics.words & _FALLBACK_WORDS:
        return True
    shared_topics = failed_semantics.topics & success_semantics.topics
    shared_terms = (failed_call.terms & successful_call.terms) - WRITE_VERBS
    return bool(
        shared_topics - GENERIC_TOPICS
        or (shared_terms and (shared_topics or success_semantics.effect != "write"))
    )
