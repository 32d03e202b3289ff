"""Grouping of spans into runs, and conversion of each run to a trace."""

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cache
from itertools import islice

from mast_ci.json_values import decode_json, get_nested, to_iso_date, to_text
from mast_ci.traces.calls.activity import Activity, ModelCall, ToolExecution
from mast_ci.traces.calls.merging import merge_activities, split_into_runs
from mast_ci.traces.events import MessageEvent, ToolCallEvent
from mast_ci.traces.model import Trace, TraceError
from mast_ci.traces.spans.conventions import (
    classify_span,
    find_agent_name,
    get_prompt_and_answer,
    get_span_answer,
    get_span_prompt,
    get_span_task,
    parse_activity,
    parse_conversation,
)
from mast_ci.traces.spans.dialects import normalize_span
from mast_ci.traces.spans.duplicates import merge_duplicate_spans
from mast_ci.traces.spans.gaps import find_export_gaps, find_unparsed_span_gaps, has_empty_response
from mast_ci.traces.spans.payloads import find_messages
from mast_ci.traces.spans.span import Span

_REDACTED_VALUE = "__REDACTED__"
_MAX_GAPS = 5
_CALL_METHOD_SUFFIX = ".__call__"
# smolagents wraps every function tool in `SimpleTool`, so that class name identifies no tool.
_TOOL_CLASSES = {"FinalAnswerTool": "final_answer", "SimpleTool": ""}
_INSTRUMENTATION_HINT = (
    "Install an instrumentor that follows the conventions of GenAI, OpenInference or OpenLLMetry; "
    "see docs/traces.md."
)
_CONTENT_CAPTURE_HINT = (
    "Turn content capture on: set OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true (span_only with "
    "the latest conventions) and export logs as well as spans; for OpenInference, unset OPENINFERENCE_HIDE_*."
)


def build_span_traces(spans: Iterable[Span], *, one_run: bool = False) -> list[Trace]:
    """Build one trace for each run in `spans`. With `one_run`, treat all spans as a single run."""
    ordered = _link_spans(spans)
    activities = merge_duplicate_spans(_parse_activities(ordered))
    groups = [ordered] if one_run else _group_into_runs(ordered, activities)
    traces = [trace for group in groups if (trace := _build_run_trace(group, activities))]
    if not traces and not any(span.kind for span in ordered):
        raise TraceError("contains no agent, model or tool span", _INSTRUMENTATION_HINT)
    if not traces or not all(trace.task or _has_content(trace) for trace in traces):
        raise TraceError(
            "contains spans without content: no messages, arguments or results", _CONTENT_CAPTURE_HINT
        )
    return traces


def _has_content(trace: Trace) -> bool:
    """Return whether `trace` has arguments or non-error text. Names and errors are recorded even without
    content capture.
    """
    return any(step.arguments or (step.content and not step.failed) for step in trace.steps)


def _link_spans(spans: Iterable[Span]) -> list[Span]:
    """Normalize and deduplicate `spans`, link their parents, and sort them by start time."""
    by_id: dict[tuple[str, str | int | None], Span] = {}
    for index, span in enumerate(spans):
        span.source = index
        if _REDACTED_VALUE in span.attributes.values():
            span.attributes = {
                key: value for key, value in span.attributes.items() if value != _REDACTED_VALUE
            }
        normalize_span(span)
        span.kind = classify_span(span)
        by_id.setdefault((span.trace_id, span.id or index), span)
    for span in by_id.values():
        span.parent = by_id.get((span.trace_id, span.parent_id))
    return sorted(
        by_id.values(), key=lambda span: (span.start, sum(1 for _ in span.iter_self_and_ancestors()))
    )


def _parse_activities(spans: list[Span]) -> dict[Span, Activity]:
    activities = {span: activity for span in spans if (activity := parse_activity(span))}
    replies = (activity.outputs for activity in activities.values() if isinstance(activity, ModelCall))
    calls = [event for reply in replies for event in reply if isinstance(event, ToolCallEvent)]
    requested_names = {call.name for call in calls}
    _resolve_tool_names(
        [activity for activity in activities.values() if isinstance(activity, ToolExecution)], calls
    )
    # A tool that is traced like any other function has a plain span with its name.
    unmatched_names = requested_names - {
        activity.name for activity in activities.values() if isinstance(activity, ToolExecution)
    }
    for span in spans:
        if (
            span.kind is None
            and span.name in unmatched_names
            and not find_messages(span.attributes.get("input.value"))
        ):
            span.kind = "tool"
            activities[span] = parse_activity(span) or ToolExecution(span.name)
    # A tool awaiting human input has not executed, so the model's call remains unanswered.
    return {
        span: activities[span]
        for span in spans
        if span in activities and not (span.paused and span.kind == "tool" and requested_names)
    }


def _resolve_tool_names(executions: list[ToolExecution], calls: list[ToolCallEvent]) -> None:
    """Rename `executions` named `Class.__call__` after the model call in `calls` with the same arguments."""
    if not (
        executions := [execution for execution in executions if execution.name.endswith(_CALL_METHOD_SUFFIX)]
    ):
        return
    names: dict[str, deque[str]] = defaultdict(deque)
    for call in calls:
        names[to_text(decode_json(call.arguments))].append(call.name)
    for execution in executions:
        matching_names = names[to_text(execution.arguments)]
        class_name = execution.name.removesuffix(_CALL_METHOD_SUFFIX)
        execution.name = (
            matching_names.popleft() if matching_names else _TOOL_CLASSES.get(class_name, class_name)
        )


def _group_into_runs(spans: list[Span], activities: dict[Span, Activity]) -> list[list[Span]]:
    """Group `spans` by conversation id or trace id. Calls that each have their own trace id are grouped by
    content.
    """
    conversations = {
        span.trace_id: to_text(name)
        for span in reversed(spans)
        if (name := span.attributes.get("gen_ai.conversation.id"))
    }
    groups: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        groups[conversations.get(span.trace_id, span.trace_id)].append(span)
    runs, standalone_spans = [], []
    for group in groups.values():
        activity_spans = [span for span in group if span in activities]
        if activity_spans == group[:1]:
            standalone_spans += activity_spans
        else:
            runs.append(group)
    runs += [
        standalone_spans[run]
        for run in split_into_runs([activities[span] for span in standalone_spans])
        if standalone_spans
    ]
    return sorted(runs, key=lambda run: run[0].start)


def _build_run_trace(spans: list[Span], activities: dict[Span, Activity]) -> Trace | None:
    timeline = [(span.start, activities[span]) for span in spans if span in activities]
    container_spans = [span for span in spans if span.kind in (None, "agent")]
    _fill_response_from_root(spans, activities, container_spans)
    gaps = list(find_export_gaps(spans, activities))
    has_calls = bool(timeline)
    timeline += _infer_model_calls(spans, has_calls)
    if not timeline:
        return None
    trace = merge_activities([activity for _, activity in sorted(timeline, key=lambda pair: pair[0])])
    trace.task = _find_task(container_spans) or _find_text_task(container_spans, trace) or trace.task
    start, end = timeline[0][0], timeline[-1][0]
    enclosing_spans = [span for span in container_spans[:4] if span.start <= start and span.end >= end]
    trace.final = _find_declared_answer(enclosing_spans, trace) or trace.final
    roots = [span for span in container_spans if span.parent is None and span.end >= end]
    if roots and roots[-1].error is not None:
        trace.crash = roots[-1].error or "the run ended in an error"
    paused_spans = [span for span in spans if span.paused]
    if paused_spans and paused_spans[-1].end >= end:
        gaps.append("The run paused for human input, and the file does not contain its continuation.")
    trace.id, trace.date = spans[0].trace_id, to_iso_date(spans[0].start)
    has_calls = has_calls or any(step.kind != "message" for step in trace.steps)
    trace.detail = "full" if has_calls else "input_output"
    if trace.task and not _has_content(trace):
        gaps = ["The model and tool spans contain no messages, arguments or results."]
        # With only error text, the rules would report indistinguishable calls as repeats.
        trace.detail = "input_output" if any(step.content for step in trace.steps) else trace.detail
        trace.final = next(filter(None, map(get_span_answer, roots)), None)
    trace.gaps = list(dict.fromkeys([*trace.gaps, *gaps, *find_unparsed_span_gaps(spans, trace)]))[:_MAX_GAPS]
    return trace


def _fill_response_from_root(
    spans: list[Span], activities: dict[Span, Activity], container_spans: list[Span]
) -> None:
    """Use the root span's output as the last model response if that is missing, as is common with
    streaming.
    """
    last_span = next((span for span in reversed(spans) if span in activities), None)
    call = activities[last_span] if last_span else None
    if (
        last_span
        and isinstance(call, ModelCall)
        and not (call.outputs or call.error or has_empty_response(last_span))
    ):
        answers = (get_span_answer(span) for span in container_spans if span.parent is None)
        call.outputs = [MessageEvent("assistant", answer) for answer in islice(filter(None, answers), 1)]


def _find_declared_answer(outermost: list[Span], trace: Trace) -> str | None:
    """Return the answer in the output of the `outermost` spans, or None.

    The output is used if it has `final_answer`, occurs in a response, or is text and there is no response.
    The last response is unreliable, because it may come from a reviewer or start with reasoning.
    """
    for span in outermost:
        if (
            isinstance(
                final_answer := get_nested(decode_json(span.attributes.get("output.value")), "final_answer"),
                str,
            )
            and final_answer
        ):
            return final_answer
    answers = (get_span_answer(span).strip() for span in outermost)
    replies = [step.content for step in trace.steps if step.role == "assistant"]
    if not replies:
        texts = (decode_json(span.attributes.get("output.value")) for span in outermost)
        return next((text for text in texts if isinstance(text, str) and text[:1] not in "<{["), None)
    answer = next(
        (candidate for candidate in answers if candidate and any(candidate in reply for reply in replies)),
        None,
    )
    return None if answer == (trace.final or "").strip() else answer


def _find_text_task(container_spans: list[Span], trace: Trace) -> str | None:
    """Return a root span's text input if a user message contains it, or if `trace` has no user message.

    That message need not be the first, because a later turn replays the earlier ones.
    """
    prompts = [step.content for step in trace.steps if step.role == "user"]
    for text in filter(
        None, (get_span_prompt(span).strip() for span in container_spans[:3] if span.parent is None)
    ):
        if not prompts or (" " in text and any(text in prompt for prompt in prompts)):
            return text
    return None


def _find_task(container_spans: list[Span]) -> str | None:
    # A parent's input may be large, and it may have thousands of children.
    get_cached_task = cache(get_span_task)
    outermost = (span for span in container_spans if span.parent is None or not get_cached_task(span.parent))
    # Any number of application spans may precede the first agent span.
    agents = (span for span in container_spans if span.kind == "agent")
    return next(filter(None, map(get_cached_task, (*islice(outermost, 3), *islice(agents, 1)))), None)


def _infer_model_calls(spans: list[Span], has_calls: bool) -> list[tuple[int, Activity]]:
    """Infer model calls from the input and output of the innermost agents, if `spans` has no model span."""
    if any(span.kind == "model" for span in spans):
        return []
    agents = [span for span in spans if span.kind == "agent"]
    ancestors = {item for span in agents for item in span.iter_self_and_ancestors() if item is not span}
    # An agent that calls other agents as tools also has its own prompt and answer.
    callers = {span.parent for span in ancestors if span.kind == "tool"}
    source_spans = [span for span in agents if span not in ancestors or span in callers]
    if not any(any(get_prompt_and_answer(span)) or parse_conversation(span) for span in source_spans):
        source_spans = [span for span in spans[:1] if span.kind in (None, "agent")]
    timeline: list[tuple[int, Activity]] = []
    for span in source_spans:
        prompt, answer = get_prompt_and_answer(span)
        agent = find_agent_name(span)
        if not has_calls and (events := parse_conversation(span)):
            has_prompt = any(isinstance(item, MessageEvent) and item.role == "user" for item in events)
            events = events if has_prompt else [MessageEvent("user", prompt), *events]
            timeline.append((span.start, ModelCall(events, agent=agent, source=span.source)))
        elif prompt or answer:
            timeline.append((span.start - 1, ModelCall([MessageEvent("user", prompt)], source=span.source)))
            timeline.append(
                (
                    span.end,
                    ModelCall([], [MessageEvent("assistant", answer)], agent=agent, source=span.source),
                )
            )
    return timeline
