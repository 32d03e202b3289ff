"""Reader for tau2-bench results files and single simulations."""

from typing import Any

from mast_ci.json_values import (
    JsonObject,
    filter_objects,
    get_nested,
    to_count,
    to_iso_date,
    to_optional_text,
    to_text,
)
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import Event, MessageEvent, ToolCallEvent, ToolResultEvent, build_trace
from mast_ci.traces.messages import assign_source, parse_message
from mast_ci.traces.model import Trace, TraceError

_SIMULATION_KEYS = frozenset(("termination_reason", "task_id", "messages"))
_NORMAL_TERMINATIONS = (None, "user_stop", "agent_stop")


def matches(data: Any) -> bool:
    return isinstance(data, dict) and (
        isinstance(data.get("simulations"), list) or bool(_find_simulations(data))
    )


def _find_simulations(data: JsonObject) -> list[JsonObject]:
    """Return `data` if it is a simulation, or the simulations among its values."""
    return [
        candidate
        for candidate in filter_objects([data, *data.values()])
        if candidate.keys() >= _SIMULATION_KEYS
    ]


def read(data: Any) -> list[Trace]:
    tickets = {
        to_optional_text(task.get("id")): task.get("ticket") for task in filter_objects(data.get("tasks"))
    }
    policy = get_nested(data, "info", "environment_info", "policy")
    return [
        _parse_simulation(simulation, policy, tickets)
        for simulation in data.get("simulations", _find_simulations(data))
    ]


def _parse_simulation(simulation: JsonObject, policy: Any, tickets: dict[str | None, Any]) -> Trace:
    if simulation.get("ticks"):
        raise TraceError(
            "contains a voice simulation, which has ticks instead of turns",
            "Use a simulation that ran in text mode.",
        )
    messages = simulation["messages"] or []
    events: list[Event] = [MessageEvent("system", to_text(simulation.get("policy") or policy))]
    for index, message in enumerate(messages):
        for record in filter_objects(message.get("tool_messages")) or [message]:
            events += assign_source(_parse_record(record), index)
    trace = build_trace(events)
    trace.id, trace.date = to_optional_text(simulation.get("id")), to_iso_date(simulation.get("start_time"))
    trace.scenario, trace.trial = (
        to_optional_text(simulation.get("task_id")),
        to_count(simulation.get("trial")),
    )
    trace.task = trace.task or to_optional_text(tickets.get(trace.scenario))
    trace.tokens = (
        sum(get_total_tokens(record.get("usage")) for record in messages if record["role"] == "assistant")
        or None
    )
    if (termination_reason := simulation.get("termination_reason")) not in _NORMAL_TERMINATIONS:
        trace.crash = f"the simulation ended with {termination_reason}"
    return trace


def _parse_record(message: JsonObject) -> list[Event]:
    events = parse_message({key: value for key, value in message.items() if key != "raw_data"})
    if "user" not in (message["role"], message.get("requestor")):
        return events
    # The simulated user also has tools, such as phone settings. Those calls are not agent steps.
    return [_convert_user_tool_event(event) for event in events]


def _convert_user_tool_event(event: Event) -> Event:
    if isinstance(event, ToolCallEvent):
        return MessageEvent("system", f"The user calls {event.name}({to_text(event.arguments)}).")
    return (
        MessageEvent("system", f"The user's tool answers: {event.text}")
        if isinstance(event, ToolResultEvent)
        else event
    )
