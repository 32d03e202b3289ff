"""Reader for CrewAI's `CrewOutput.model_dump()`."""

from typing import Any

from mast_ci.json_values import JsonObject, filter_objects, get_nested, to_optional_text, to_text
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import Event, MessageEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_messages
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import flag_unparsed


def matches(data: Any) -> bool:
    return isinstance(get_nested(data, "tasks_output"), list)


def read(data: Any) -> list[Trace]:
    tasks = data["tasks_output"]
    events: list[Event] = []
    messages_by_agent: dict[str | None, list[JsonObject]] = {}
    for index, task in enumerate(tasks):
        agent, messages = (
            to_optional_text(str(task.get("agent") or "").strip()),
            filter_objects(task.get("messages")),
        )
        # An agent with several tasks may carry its earlier messages into the next one.
        replayed = messages_by_agent.get(agent, [])
        messages_by_agent[agent] = messages
        if len(messages) > len(replayed) and messages[: len(replayed)] == replayed:
            messages = messages[len(replayed) :]
        events += assign_source(_parse_task(task, messages), index, agent)
    trace = build_trace(
        events,
        task=to_optional_text(tasks[0].get("description")) if tasks else None,
        final=to_optional_text(data.get("raw")),
    )
    trace.tokens = get_total_tokens(data.get("token_usage")) or None
    if not any(messages_by_agent.values()):
        trace.detail = "input_output"
    return [trace]


def _parse_task(task: JsonObject, messages: list[JsonObject]) -> list[Event]:
    if not messages:
        prompt, answer = to_text(task.get("description")), to_text(task.get("raw"))
        return flag_unparsed(
            task, [MessageEvent("user", prompt), MessageEvent("assistant", answer)], ("pydantic", "json_dict")
        )
    events = parse_messages(messages)
    failures = {
        (failure.get("tool_name"), get_nested(failure, "failure", "message"))
        for failure in filter_objects(task.get("tool_failures"))
    }
    for event in events:
        if isinstance(event, ToolResultEvent):
            event.failed |= any(name == event.name and text and text in event.text for name, text in failures)
    return events
