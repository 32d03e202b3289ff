"""Deduplication of the history that each model request repeats, so that every step appears once."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from mast_ci.json_values import decode_json
from mast_ci.traces.calls import prompt_formats
from mast_ci.traces.calls.activity import ModelCall, ToolExecution
from mast_ci.traces.events import (
    MISSING_CALL_LABEL,
    Event,
    HandoffEvent,
    MessageEvent,
    ToolCallEvent,
    ToolResultEvent,
    UnparsedEvent,
)

_ENCODER = json.JSONEncoder(sort_keys=True)
_MAX_CACHED_LENGTH = 2000
_MAX_PENDING_CALLS = 256
"""Older pending calls are treated as unanswered, which bounds the search for a result's call."""


class EventHistory:
    """The deduplicated events of one conversation.

    Ids cannot identify a replayed event: some servers omit or reuse them, and some frameworks rewrite them.
    An event is therefore a replay if the history has at least as many equal events as the request.
    """

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        """The output list, which the histories of all conversations of a run share."""
        self._messages_by_text: dict[str, list[MessageEvent]] = defaultdict(list)
        self._calls: dict[Hashable, list[ToolCallEvent]] = defaultdict(list)
        # The next three are keyed by id(call), because equal calls are common.
        self._pending_calls: dict[int, ToolCallEvent] = {}
        self._results: dict[int, ToolResultEvent] = {}
        self._executed_calls: set[int] = set()
        self._open_results: dict[str | None, ToolResultEvent] = {}
        """The interim results by call id. A later result with that id replaces their content."""
        self._result_keys: set[str] = set()
        """The ids and the texts of all results."""
        self._last_response: list[Event] = []
        self._previous_response: list[Event] = []
        self._tool_ran_since_response = False

    def add_model_call(self, call: ModelCall) -> None:
        start = len(self._events)
        self._merge_inputs(call)
        self._events += [
            *map(UnparsedEvent, call.unparsed),
            *(input_event for input_event in call.inputs if isinstance(input_event, UnparsedEvent)),
        ]
        for event in self._events[start:]:
            event.source = call.source
            if not (isinstance(event, MessageEvent) and event.role == "user"):
                event.agent = event.agent or call.agent
        for event in call.outputs:
            event.agent, event.source = call.agent or event.agent, call.source
            self._add_event(event)
        self._previous_response, self._last_response = self._last_response, call.outputs
        self._tool_ran_since_response = False

    def add_tool_execution(self, execution: ToolExecution) -> bool:
        """Record `execution`, and return whether it matches a call that a model requested."""
        executed_call = ToolCallEvent(
            execution.name, execution.arguments, execution.id, execution.agent, execution.source
        )
        pending_calls = [
            call
            for key, call in self._pending_calls.items()
            if call.name == execution.name and key not in self._executed_calls
        ]
        if result := self._find_replayed_result(executed_call, pending_calls):
            result.failed |= execution.failed
            return True

        def score_match(call: ToolCallEvent) -> tuple[bool, ...]:
            same_id = execution.id is not None and call.id == execution.id
            return (
                same_id,
                _compute_signature(call) == _compute_signature(executed_call),
                self._is_in_last_response(call),
            )

        call = max(pending_calls, key=score_match, default=executed_call)
        if call is executed_call:
            self._add_event(executed_call)
        if call.arguments is None:
            call.arguments = execution.arguments
        self._executed_calls.add(id(call))
        self._tool_ran_since_response = True
        if execution.result is not None or execution.failed:
            self._add_result(
                call,
                ToolResultEvent(execution.result or "", failed=execution.failed, source=execution.source),
            )
        return call is not executed_call

    def _find_replayed_result(
        self, executed_call: ToolCallEvent, pending_calls: list[ToolCallEvent]
    ) -> ToolResultEvent | None:
        """Return the result of `executed_call` if a request already contained it.

        With coarse or skewed clocks, a tool's span can start after the request that contains its result.
        """
        if executed_call.id:
            calls = self._calls.get((executed_call.id, executed_call.name), [])[-1:]
        elif (signature := _compute_signature(executed_call)) in map(_compute_signature, pending_calls):
            return None
        else:
            requested_calls = (event for event in self._previous_response if isinstance(event, ToolCallEvent))
            calls = [call for call in requested_calls if _compute_signature(call) == signature]
        for call in calls:
            if id(call) in self._results and id(call) not in self._executed_calls:
                self._executed_calls.add(id(call))
                return self._results[id(call)]
        return None

    def add_handoff(self, handoff: HandoffEvent) -> None:
        """Record `handoff`, unless an unexecuted call in the last response already represents it."""
        if not any(
            isinstance(event, ToolCallEvent) and id(event) not in self._executed_calls
            for event in self._last_response
        ):
            self._add_event(handoff)

    def finalize_events(self) -> None:
        """Add empty results for executed calls that have none."""
        for call in [call for key, call in self._pending_calls.items() if key in self._executed_calls]:
            self._add_result(call, ToolResultEvent("", source=call.source))

    def _add_event(self, event: Event) -> None:
        self._events.append(event)
        if isinstance(event, MessageEvent):
            self._messages_by_text[event.text.strip()].append(event)
        elif isinstance(event, ToolCallEvent):
            for key in get_call_keys(event):
                self._calls[key].append(event)
            self._pending_calls[id(event)] = event
            if len(self._pending_calls) > _MAX_PENDING_CALLS:
                del self._pending_calls[next(iter(self._pending_calls))]

    def _add_result(self, call: ToolCallEvent, result: ToolResultEvent) -> None:
        result.call = call
        self._pending_calls.pop(id(call), None)
        self._results[id(call)] = result
        if result.is_interim and result.id:
            self._open_results[result.id] = result
        self._result_keys |= {result.text, *filter(None, (call.id, result.id))}
        self._events.append(result)

    def _is_in_last_response(self, call: ToolCallEvent) -> bool:
        return any(call is event for event in self._last_response)

    def _merge_inputs(self, call: ModelCall) -> None:
        is_smolagents = prompt_formats.is_smolagents_history(call.inputs)
        inputs = prompt_formats.split_smolagents_history(call.inputs) if is_smolagents else call.inputs
        inputs = [event for event in inputs if not isinstance(event, MessageEvent) or event.text.strip()]
        first_new_index = (
            0
            if call.has_server_history
            else len(inputs)
            if is_smolagents
            else self._find_response_end(inputs)
        )
        replayed = self._match_replayed_calls([event for event in inputs if isinstance(event, ToolCallEvent)])
        pending = [
            (output.id, output)
            for output in self._last_response
            if isinstance(output, ToolCallEvent) and call.has_server_history
        ]
        occurrences: Counter[str] = Counter()
        for index, event in enumerate(inputs):
            if isinstance(event, ToolCallEvent):
                original = replayed.get(id(event), event)
                original.agent = original.agent or event.agent
                pending.append((event.id, original))
                if original is event:
                    self._add_event(event)
            elif isinstance(event, ToolResultEvent):
                self._merge_result(event, pending)
            elif isinstance(event, MessageEvent):
                occurrences[event.text.strip()] += 1
                if not self._is_replayed(event, occurrences[event.text.strip()], index >= first_new_index):
                    self._merge_message(
                        event, prompt_formats.parse_observation(event) if is_smolagents else None
                    )

    def _match_replayed_calls(self, calls: list[ToolCallEvent]) -> dict[int, ToolCallEvent]:
        """Map the id() of each of `calls` to the recorded call that it replays.

        Matching runs newest first, because agents drop the oldest calls when they trim their history.
        """
        originals: dict[int, ToolCallEvent] = {}
        used: set[int] = set()
        unused = {}
        for call in reversed(calls):
            for key in get_call_keys(call):
                if key not in unused:
                    unused[key] = reversed(self._calls.get(key, ()))
                if original := next(
                    (candidate for candidate in unused[key] if id(candidate) not in used), None
                ):
                    originals[id(call)] = original
                    used.add(id(original))
                    break
        return originals

    def _merge_result(self, result: ToolResultEvent, pending: list[tuple[str | None, ToolCallEvent]]) -> None:
        """Attach `result` to its call. `pending` lists the request's unanswered calls with their ids in the
        request.
        """
        del pending[:-_MAX_PENDING_CALLS]
        if open_result := self._open_results.get(result.id):
            open_result.text, open_result.failed = result.text, result.failed
            if not result.is_interim:
                del self._open_results[result.id]
            return
        indexes = [index for index, (call_id, _) in enumerate(pending) if call_id == result.id]
        if not indexes and result.id is None:
            indexes = [
                index for index, (_, candidate) in enumerate(pending) if result.name in (None, candidate.name)
            ]
        call = pending.pop(indexes[0])[1] if indexes else self._find_pending_call(result.id)
        if call is None:
            if not self._is_known_result(result):
                self._events.append(UnparsedEvent(MISSING_CALL_LABEL))
            return
        if existing_result := self._results.get(id(call)):
            existing_result.text, existing_result.failed = (
                existing_result.text or result.text,
                existing_result.failed or result.failed,
            )
        else:
            self._add_result(call, result)

    def _is_known_result(self, result: ToolResultEvent) -> bool:
        """Return whether `result` was already recorded from a tool span or an earlier request."""
        is_reworded = result.id is None and bool(self._executed_calls)
        return is_reworded or result.id in self._result_keys or result.text in self._result_keys

    def _find_pending_call(self, call_id: str | None) -> ToolCallEvent | None:
        calls = [call for call in self._pending_calls.values() if call.id == call_id or call_id is None]
        return next(filter(self._is_in_last_response, calls), calls[-1] if calls and call_id else None)

    def _find_response_end(self, inputs: list[Event]) -> int:
        """Return the index in `inputs` after the replay of the last response. Later events are new."""
        for index in reversed(range(len(inputs))):
            event = inputs[index]
            if isinstance(event, ToolCallEvent) or (
                isinstance(event, MessageEvent) and event.role == "assistant"
            ):
                return (
                    index + 1
                    if _compute_signature(event) in map(_compute_signature, self._last_response)
                    else len(inputs)
                )
        return len(inputs)

    def _is_replayed(self, message: MessageEvent, occurrence: int, follows_reply: bool) -> bool:
        """Return whether this `occurrence` of `message` is already in the history.

        Roles need not match, because one agent's response can be another agent's user message.
        """
        text = message.text.strip()
        equal_messages = self._messages_by_text[text]
        if not equal_messages and message.role == "assistant":
            # Frameworks trim or extend a reply before they replay it.
            replies = (
                reply
                for reply in self._last_response
                if isinstance(reply, MessageEvent) and reply.text.strip()
            )
            reply_text = text.partition("\nObservation:")[0].strip()
            equal_messages += [
                reply for reply in replies if reply_text in reply.text or reply.text.strip() in text
            ][:1]
        if not equal_messages:
            return False
        original = equal_messages[min(occurrence, len(equal_messages)) - 1]
        if message.role == "user" and follows_reply and not (original.role == "assistant" and message.agent):
            return False
        if message.role == original.role == "user":
            return occurrence <= len(equal_messages)
        original.agent = original.agent or message.agent
        return True

    def _merge_message(self, message: MessageEvent, observation: ToolResultEvent | None) -> None:
        if observation is None:
            self._add_event(message)
            return
        self._messages_by_text[message.text.strip()].append(message)
        if pending_calls := list(filter(self._is_in_last_response, self._pending_calls.values())):
            for call, result in prompt_formats.distribute_result(observation, pending_calls):
                self._add_result(call, result)
        elif not self._tool_ran_since_response:
            self._events.append(MessageEvent("system", message.text))


def _compute_signature(event: Event) -> Hashable:
    if isinstance(event, ToolCallEvent):
        arguments = event.arguments
        is_short = isinstance(arguments, str) and len(arguments) < _MAX_CACHED_LENGTH
        return event.name, _canonicalize_json_cached(arguments) if is_short else _canonicalize_json(arguments)
    return event.text.strip()


def _canonicalize_json(arguments: Any) -> str:
    return _ENCODER.encode(decode_json(arguments) or {})


# Cached because every request repeats all earlier calls.
_canonicalize_json_cached = lru_cache(maxsize=1024)(_canonicalize_json)


def get_call_keys(call: ToolCallEvent) -> list[Hashable]:
    """Return the lookup keys that identify `call` in a later request, most specific first."""
    signature = _compute_signature(call)
    return [(call.id, signature), (call.id, call.name), signature] if call.id else [signature]
