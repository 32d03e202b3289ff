"""Merging of the duplicate spans that two instrumentors create for the same call."""

from mast_ci.traces.calls.activity import Activity, ModelCall, ToolExecution
from mast_ci.traces.events import ToolCallEvent
from mast_ci.traces.spans.span import Span

_SEARCH_WINDOW = 64
"""Number of preceding spans to compare. Duplicates start close together, and the bound keeps the search
linear.
"""


def merge_duplicate_spans(activities: dict[Span, Activity]) -> dict[Span, Activity]:
    """Return `activities`, which must be ordered by start time, with duplicates merged."""
    unique: dict[Span, Activity] = {}
    running: list[Span] = []
    merged: set[Span] = set()
    matched_keys: set[tuple[Span, str]] = set()
    for span, activity in activities.items():
        running = [other for other in running[-_SEARCH_WINDOW:] if other.end > span.start]
        ancestors = [
            candidate
            for candidate in span.iter_self_and_ancestors()
            if candidate is not span and candidate.kind
        ]
        enclosing = next((candidate for candidate in ancestors if candidate not in merged), None)
        # A span inside another call can only duplicate that call.
        is_nested = enclosing in unique
        for other in [
            candidate for candidate in reversed(running) if candidate is enclosing or not is_nested
        ]:
            # A second sibling span from the same instrumentor is a separate call; a nested one is not.
            match_key = ancestors[0] if is_nested else other, _get_instrumentor(span)
            if match_key not in matched_keys and _are_duplicates(
                other, unique[other], span, activity, is_nested
            ):
                _merge_activity(unique[other], activity)
                matched_keys.add(match_key)
                merged.add(span)
                break
        else:
            unique[span] = activity
            running.append(span)
    return unique


def _get_instrumentor(span: Span) -> str:
    """Return the scope of `span`, or else its name. Console output has no scope, but names differ by
    instrumentor.
    """
    return span.scope or span.name


def _are_duplicates(
    first_span: Span, first: Activity, second_span: Span, second: Activity, is_nested: bool
) -> bool:
    are_siblings = _get_instrumentor(first_span) != _get_instrumentor(second_span) and _are_compatible(
        first.agent, second.agent
    )
    if isinstance(first, ModelCall) and isinstance(second, ModelCall):
        is_empty = not (second.inputs or second.outputs or second.error)
        is_same = (
            second_span.end <= first_span.end
            if is_empty
            else _get_output_signature(first) == _get_output_signature(second)
        )
        return is_nested or (are_siblings and bool(first.outputs) and is_same)
    if isinstance(first, ToolExecution) and isinstance(second, ToolExecution):
        if first.name != second.name or first_span.trace_id != second_span.trace_id:
            return False
        if first.id and second.id:
            return first.id == second.id
        return is_nested or (are_siblings and _are_compatible(first.arguments, second.arguments))
    return False


def _merge_activity(first: Activity, second: Activity) -> None:
    first.agent = first.agent or second.agent
    if isinstance(first, ModelCall) and isinstance(second, ModelCall):
        # An application may label a wrapper function as a model span, and return only part of the response.
        first_is_wrapper = second.inputs and not first.inputs
        if second.outputs and (first_is_wrapper or (second.has_tool_call and not first.has_tool_call)):
            first.outputs = second.outputs
        first.inputs, first.outputs = first.inputs or second.inputs, first.outputs or second.outputs
        first.tools, first.tokens = first.tools or second.tools, first.tokens or second.tokens
    elif isinstance(first, ToolExecution) and isinstance(second, ToolExecution):
        first.id, first.failed = first.id or second.id, first.failed or second.failed
        first.arguments = second.arguments if first.arguments is None else first.arguments
        first.result = first.result or second.result


def _are_compatible(first: object, second: object) -> bool:
    return first is None or second is None or first == second


def _get_output_signature(call: ModelCall) -> list[str | None]:
    return [event.id if isinstance(event, ToolCallEvent) else event.text for event in call.outputs]
