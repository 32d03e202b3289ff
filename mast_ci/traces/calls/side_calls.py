"""Detection of model calls that are no part of an agent's work, such as titles and history summaries."""

from collections.abc import Sequence
from dataclasses import replace

from mast_ci.traces.calls.activity import ModelCall
from mast_ci.traces.calls.call_graph import (
    embeds_fragment,
    expand_json_text,
    extract_fragments,
    find_predecessors,
    get_reply_text,
    is_model_event,
    is_same_agent,
)
from mast_ci.traces.events import MessageEvent, ToolCallEvent, ToolResultEvent, contains_text_call


def remove_side_calls(calls: Sequence[ModelCall], output: str) -> list[ModelCall]:
    """Return `calls` without side calls. `output` is the agent's printed output, if known.

    A side call has no tools and a prompt of its own. Its reply either replaces an agent's history, or reaches
    neither a later request nor `output`.
    """
    candidates = [index for index, call in enumerate(calls) if _is_candidate(call)]
    if not candidates or all(is_same_agent(call, calls[0]) for call in calls):
        return list(calls)
    predecessors = find_predecessors(calls)
    summaries = {index for index in candidates if _mark_summary(calls, index)}
    first_indexes: dict[str, int] = {}
    for index, call in enumerate(calls):
        for event in call.inputs:
            if isinstance(event, MessageEvent | ToolResultEvent):
                first_indexes.setdefault(event.text, index)
    texts = [(index, expand_json_text(text)) for text, index in first_indexes.items()]
    output = expand_json_text(output.strip())
    printed = {index for index, call in enumerate(calls) if output and _is_reply_used(call, [output])}
    unused = {
        index
        for index in candidates
        if index not in printed
        and not _is_reply_used(calls[index], [text for first_index, text in texts if first_index > index])
    }
    if not printed:
        # The program may have reformatted the last reply, or its output is unknown.
        answered = [index for index, call in enumerate(calls) if call.outputs or not output]
        unused -= set(answered[-1:] or candidates)
    agent_calls = [call for index, call in enumerate(calls) if index not in unused | summaries]
    side_indexes = summaries | {
        index for index in unused if not any(is_same_agent(calls[index], call) for call in agent_calls)
    }
    remaining = []
    for index, call in enumerate(calls):
        if index not in side_indexes:
            remaining.append(call)
        elif (predecessor := predecessors[index]) is not None and calls[predecessor].has_tool_call:
            remaining.append(_keep_tool_results(call, calls[predecessor]))
    return remaining


def _is_candidate(call: ModelCall) -> bool:
    return not (
        call.tools
        or call.has_tool_call
        or call.agent
        or call.unparsed
        or call.has_server_history
        or any(event.agent for event in call.inputs)
        or contains_text_call(get_reply_text(call))
    )


def _is_reply_used(call: ModelCall, texts: Sequence[str]) -> bool:
    """Return whether `texts` embed the reply of `call`. A quote of its own request must match exactly."""
    request = "\n".join(event.text for event in call.inputs if isinstance(event, MessageEvent))
    return any(
        text.strip() == fragment if is_quote else embeds_fragment(text, fragment)
        for fragment in extract_fragments(get_reply_text(call))
        for is_quote in [fragment in request]
        for text in texts
    )


def _mark_summary(calls: Sequence[ModelCall], index: int) -> bool:
    """Return whether `calls[index]` compacts a history. If so, make its summary a system message.

    It does if the next request that contains its reply comes from an earlier agent, which has lost history
    while it was calling tools or while it keeps its latest reply.
    """
    if not (summary := get_reply_text(calls[index])):
        return False
    carriers = (
        call
        for call in calls[index + 1 :]
        if any(isinstance(event, MessageEvent) and summary in event.text for event in call.inputs)
    )
    after = next(carriers, None)
    before = after and next((call for call in reversed(calls[:index]) if is_same_agent(call, after)), None)
    if not (before and after) or is_same_agent(calls[index], after) or after.has_server_history:
        return False
    if any(isinstance(event, MessageEvent) and summary in event.text for event in before.inputs):
        return False
    kept_count = sum(map(is_model_event, after.inputs))
    if kept_count >= sum(map(is_model_event, [*before.inputs, *before.outputs])):
        return False
    if not (before.has_tool_call or kept_count):
        return False
    for call in (after, *carriers):
        for event in call.inputs if call.system_prompt else ():
            if isinstance(event, MessageEvent) and summary in event.text:
                event.role = "system"
    return True


def _keep_tool_results(call: ModelCall, predecessor: ModelCall) -> ModelCall:
    """Reduce the side `call` to the tool results of `predecessor`, which no other request may contain."""
    events = [event for event in call.inputs if isinstance(event, ToolCallEvent | ToolResultEvent)]
    return replace(
        call,
        inputs=[MessageEvent("system", predecessor.system_prompt), *events],
        outputs=[],
        tools=predecessor.tools,
        agent=predecessor.agent,
    )
