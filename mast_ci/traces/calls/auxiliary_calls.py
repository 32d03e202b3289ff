"""Detection of guardrail and classifier calls that share the agent's model client."""

from collections.abc import Sequence
from typing import Any

from mast_ci.json_values import decode_json, to_text
from mast_ci.traces.calls.activity import ModelCall
from mast_ci.traces.events import MessageEvent, ToolCallEvent, ToolResultEvent

_MAX_LABEL_WORDS = 2
_MAX_LABEL_LENGTH = 40
_EXPLANATION_KEYS = ("reason", "explanation", "rationale", "justification", "analysis")


def filter_agent_calls(calls: Sequence[ModelCall], output: str = "") -> list[ModelCall]:
    """Return `calls` without auxiliary calls. `output` is the agent's printed output, if known.

    An auxiliary call has its own prompt and returns a classification that no later request includes.
    """
    classifications = {
        id(call): classification for call in calls if (classification := _parse_classification(call))
    }
    if not classifications:
        return list(calls)
    replayed_keys = {
        event.text.strip() if isinstance(event, MessageEvent) else event.name
        for call in calls
        for event in call.inputs
        if isinstance(event, ToolCallEvent)
        or (isinstance(event, MessageEvent) and (event.role == "assistant" or event.agent))
    }
    output_values = decode_json(output.strip()), output.strip().rpartition("\n")[2]

    def is_agent_call(call: ModelCall) -> bool:
        if id(call) not in classifications:
            return True
        replay_key, value = classifications[id(call)]
        return replay_key in replayed_keys or replay_key in output_values or value in output_values

    agent_calls = [call for call in calls if is_agent_call(call)]
    # Failed calls do not identify the agent's prompt. Fall back to the last answered call.
    answered_calls = [call for call in agent_calls if call.outputs] or [
        call for call in calls if call.outputs
    ][-1:]
    prompts = {_get_first_prompt(call) for call in answered_calls}
    auxiliary_prompts = {_get_first_prompt(call) for call in calls if id(call) in classifications} - prompts
    return [call for call in calls if _get_first_prompt(call) not in auxiliary_prompts]


def _get_first_prompt(call: ModelCall) -> str:
    return next((event.text for event in call.inputs if isinstance(event, MessageEvent)), "")


def _parse_classification(call: ModelCall) -> tuple[str, Any] | None:
    """Return the replay key and value of the response to `call`, or None if it is not a classification."""
    replies = [
        event for event in call.outputs if not (isinstance(event, MessageEvent) and event.role == "reasoning")
    ]
    is_named = call.agent or any(event.agent for event in call.inputs)
    if len(replies) != 1 or call.has_server_history or is_named:
        return None
    [reply] = replies
    if isinstance(reply, ToolCallEvent):
        # Clients get a structured answer by forcing the call of their only tool.
        is_structured_output = (
            call.forces_tool and len(call.tools or ()) == 1 and reply.name != "final_answer"
        )
        return (
            (reply.name, value)
            if is_structured_output and _is_classification(value := decode_json(reply.arguments))
            else None
        )
    if (
        not isinstance(reply, MessageEvent)
        or call.tools
        or any(isinstance(event, ToolResultEvent) for event in call.inputs)
    ):
        return None
    value = decode_json(reply.text.rpartition("</think>")[2].strip().removeprefix("```json").strip("`\n"))
    return (reply.text.strip(), value) if _is_classification(value) else None


def _is_classification(value: Any) -> bool:
    """Return whether `value` is a label, or an object with a boolean or with only labels and explanations."""
    if not isinstance(value, dict):
        return _is_label(value)
    fields = [
        item for key, item in value.items() if not any(word in key.lower() for word in _EXPLANATION_KEYS)
    ]
    return any(isinstance(item, bool) for item in fields) or (bool(fields) and all(map(_is_label, fields)))


def _is_label(value: Any) -> bool:
    text = to_text(value)
    return len(text) <= _MAX_LABEL_LENGTH and len(text.split()) <= _MAX_LABEL_WORDS
