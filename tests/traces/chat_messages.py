"""Factories for chat messages, and a compact summary of a trace for assertions."""

import re

from tests.traces.provider_responses import make_chat_message


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text):
    return make_chat_message(text, [])


def make_call_message(*tool_calls):
    return make_chat_message(None, tool_calls)


def make_result_message(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def summarize_steps(trace):
    """Return one line for each step of `trace`, without checksums. `!` marks a failed call, `?` an unanswered
    one.
    """
    lines = []
    for step in trace.steps:
        line = (
            f"{step.role}: {step.content}"
            if step.role
            else step.text + "!" * step.failed + "?" * step.unanswered
        )
        lines.append(f"[{step.agent}] {line}" if step.agent else line)
    return [re.sub(r"\[image \w{4}\]", "[image]", line) for line in lines]


CHAT = [
    make_user_message("Pay"),
    make_call_message(("a", "pay", {"sum": 5})),
    make_result_message("a", "Error: declined"),
    make_assistant_message("Paid."),
]
CHAT_SUMMARY = ["user: Pay", 'pay({"sum": 5}) → Error: declined!', "assistant: Paid."]
