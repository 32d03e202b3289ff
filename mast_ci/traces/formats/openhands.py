"""Reader for OpenHands trajectories, evaluation `output.jsonl` lines and SDK events."""

from typing import Any

from mast_ci.json_values import (
    JsonObject,
    decode_json,
    filter_objects,
    get_first,
    get_nested,
    to_iso_date,
    to_list,
    to_optional_text,
    to_text,
)
from mast_ci.providers.content import extract_text, parse_tool_definitions
from mast_ci.providers.registry import OPENAI_CHAT
from mast_ci.providers.usage import get_total_tokens
from mast_ci.traces.events import (
    Event,
    HandoffEvent,
    MessageEvent,
    ToolCallEvent,
    ToolResultEvent,
    UnparsedEvent,
    build_trace,
)
from mast_ci.traces.messages import assign_source, parse_message, parse_tool_call
from mast_ci.traces.model import Trace
from mast_ci.traces.unparsed import MESSAGE_LABEL, flag_unknown_record, flag_unparsed

_IGNORED_TYPES = (
    *("null", "change_agent_state", "agent_state_changed", "recall", "initialize"),
    *("condensation", "condensation_request", "condense"),
)
_SDK_IGNORED_KINDS = (
    "ConversationStateUpdateEvent",
    "LLMCompletionLogEvent",
    "HookExecutionEvent",
    "Condensation",
)
_SDK_RESULT_KINDS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")
_NON_ARGUMENT_KEYS = {
    *("id", "timestamp", "source", "message", "action", "thought", "timeout", "kernel_init_code"),
    *("keep_prompt", "is_confirmed", "confirmation_state", "security_risk", "hidden", "blocking"),
}
_METADATA_KEYS = ("tool_call_metadata", "llm_metrics")
_TOOL_ACTIONS = (
    *("run", "run_ipython", "read", "write", "edit", "browse", "browse_interactive", "think"),
    *("task_tracking", "add_task", "modify_task"),
)
_INSTANCE_KEYS = {"instance_id", "instruction", "test_result", "history"}
_RUNNING_EXIT_CODE = -1


def matches(data: Any) -> bool:
    return any(map(_is_event, _get_records(data, 3))) or _is_unstarted_instance(data)


def read(data: Any) -> list[Trace]:
    if _is_unstarted_instance(data):
        crash = to_optional_text(data.get("error")) or "the run recorded no events"
        return [
            Trace(
                task=to_optional_text(data["instruction"]),
                crash=crash,
                scenario=to_optional_text(data["instance_id"]),
            )
        ]
    records = _get_records(data)
    legacy_parser = _LegacyEventParser()
    trace = build_trace(
        event
        for index, record in enumerate(records)
        for event in assign_source(
            _parse_sdk_event(record) if "kind" in record else legacy_parser.parse_record(record), index
        )
    )
    trace.scenario, trace.date = (
        to_optional_text(get_nested(data, "instance_id")),
        to_iso_date(records[0].get("timestamp")),
    )
    for record in records:
        trace.tools = parse_tool_definitions(get_nested(record, "args", "tools")) or trace.tools
        trace.tokens = (
            get_total_tokens(get_nested(record, "llm_metrics", "accumulated_token_usage")) or trace.tokens
        )
        if (
            get_nested(record, "extras", "agent_state") == "error"
            or record.get("kind") == "ConversationErrorEvent"
        ):
            trace.crash = (
                to_text(get_nested(record, "extras", "reason") or record.get("detail")) or "the agent failed"
            )
        elif record.get("source") == "agent" and "observation" not in record:
            trace.crash = None
    trace.task = trace.task or to_optional_text(get_nested(data, "instruction"))
    trace.crash = to_optional_text(get_nested(data, "error")) or trace.crash
    return [trace]


def _is_unstarted_instance(data: Any) -> bool:
    """Return whether `data` is the evaluation record of an instance that failed before its first event."""
    return isinstance(data, dict) and data.keys() >= _INSTANCE_KEYS and not data["history"]


def _get_records(data: Any, limit: int | None = None) -> list[JsonObject]:
    events = get_first(data, "history", "events", "items", "trajectory") if isinstance(data, dict) else data
    # Early evaluations pair each action with its observation.
    return (
        [record for entry in events[:limit] for record in filter_objects(to_list(entry))]
        if isinstance(events, list)
        else []
    )


def _is_event(record: JsonObject) -> bool:
    if "source" in record and str(record.get("kind")).endswith("Event"):
        return True
    is_named = isinstance(get_first(record, "action", "observation"), str) and "role" not in record
    return is_named and bool(
        record.keys() & {"extras", "wait_for_response"} or {"args", "source"} <= record.keys()
    )


class _LegacyEventParser:
    """Parser for pre-SDK OpenHands events, each of which is an action or an observation."""

    def __init__(self) -> None:
        self._calls_by_id: dict[Any, ToolCallEvent] = {}

    def parse_record(self, record: JsonObject) -> list[Event]:
        if get_first(record, "action", "observation") in _IGNORED_TYPES:
            return []
        if "observation" in record:
            return self._parse_observation(record)
        return self._parse_action(record) if "action" in record else flag_unparsed(record, [])

    def _parse_action(self, record: JsonObject) -> list[Event]:
        kind, arguments = to_text(record["action"]), record.get("args") or record
        text = to_text(arguments.get("content") or record.get("message"))
        if kind == "system":
            return [MessageEvent("system", text)]
        if kind == "message":
            is_from_user = record["source"] == "user" if "source" in record else not self._calls_by_id
            return flag_unparsed(record, [MessageEvent("user" if is_from_user else "assistant", text)])
        if kind in ("finish", "reject"):
            answer = (
                arguments.get("final_thought")
                or get_nested(arguments, "outputs", "content")
                or arguments.get("thought")
            )
            return flag_unparsed(
                record, [MessageEvent("assistant", to_text(answer or record.get("message")))], _METADATA_KEYS
            )
        if kind == "delegate":
            return [HandoffEvent(to_text(arguments.get("agent")), to_text(arguments.get("inputs")))]
        return self._parse_tool_action(kind, arguments, record)

    def _parse_tool_action(self, kind: str, arguments: JsonObject, record: JsonObject) -> list[Event]:
        metadata = record.get("tool_call_metadata") or {}
        call = ToolCallEvent(
            to_text(metadata.get("function_name") or kind), id=to_optional_text(metadata.get("tool_call_id"))
        )
        requested_calls = filter_objects(OPENAI_CHAT.get_reply_parts(get_nested(metadata, "model_response")))
        call.arguments = next(
            (
                parse_tool_call(requested_call).arguments
                for requested_call in requested_calls
                if requested_call.get("id") == call.id
            ),
            None,
        ) or {
            key: value for key, value in arguments.items() if key not in _NON_ARGUMENT_KEYS or kind == "think"
        }
        self._calls_by_id[record.get("id")] = call
        if not metadata.get("function_name") and kind not in _TOOL_ACTIONS:
            return [call, UnparsedEvent("an action of an unknown kind")]
        if record.get("source") == "user":
            call.agent = "user"
        return (
            [call]
            if kind == "think"
            else [MessageEvent("assistant", to_text(arguments.get("thought"))), call]
        )

    def _parse_observation(self, record: JsonObject) -> list[Event]:
        kind, text = record["observation"], to_text(record.get("content"))
        call = self._calls_by_id.get(record.get("cause"))
        if kind == "delegate" or (kind == "error" and not call and not record.get("tool_call_metadata")):
            return [MessageEvent("system", text)]
        extras = record.get("extras") or record
        failed = (
            kind in ("error", "user_rejected") or extras.get("error") is True or _has_error_exit_code(extras)
        )
        call_id = to_optional_text(get_nested(record, "tool_call_metadata", "tool_call_id"))
        result = ToolResultEvent(text, call_id, failed=failed, call=call)
        return [result] if "content" in record else flag_unparsed(record, [result])


def _has_error_exit_code(observation: JsonObject) -> bool:
    return (get_nested(observation, "metadata", "exit_code") or observation.get("exit_code")) not in (
        None,
        0,
        _RUNNING_EXIT_CODE,
    )


def _parse_sdk_event(record: JsonObject) -> list[Event]:
    kind = record["kind"]
    if kind == "MessageEvent":
        return parse_message(record["llm_message"]) if "llm_message" in record else flag_unparsed(record, [])
    if kind == "SystemPromptEvent":
        return [MessageEvent("system", extract_text(record.get("system_prompt")))]
    if kind == "ActionEvent":
        return _parse_sdk_action(record)
    if kind in _SDK_RESULT_KINDS:
        return _parse_sdk_result(record)
    return [] if kind in _SDK_IGNORED_KINDS else flag_unknown_record(record)


def _parse_sdk_action(record: JsonObject) -> list[Event]:
    arguments = decode_json(parse_tool_call(record.get("tool_call") or {}).arguments) or record.get("action")
    messages: list[Event] = [
        MessageEvent("reasoning", to_text(record.get("reasoning_content"))),
        MessageEvent("assistant", extract_text(record.get("thought") or "")),
    ]
    if record.get("tool_name") == "finish":
        answer = to_text(get_nested(arguments, "message"))
        return [*messages, MessageEvent("assistant", answer) if answer else UnparsedEvent(MESSAGE_LABEL)]
    return [
        *messages,
        ToolCallEvent(
            to_text(record.get("tool_name")), arguments, to_optional_text(record.get("tool_call_id"))
        ),
    ]


def _parse_sdk_result(record: JsonObject) -> list[Event]:
    if record.get("tool_name") == "finish":
        return []
    observation = record.get("observation") or {}
    text = extract_text(
        get_first(record, "error", "rejection_reason") or get_first(observation, "content", "output") or ""
    )
    failed = (
        record["kind"] != "ObservationEvent"
        or bool(get_first(observation, "is_error", "error"))
        or _has_error_exit_code(observation)
    )
    result = ToolResultEvent(
        text, to_optional_text(record.get("tool_call_id")), to_optional_text(record.get("tool_name")), failed
    )
    return flag_unparsed(observation or record, [result], ("command", "full_output_save_dir"))
