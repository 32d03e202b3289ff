"""Factories for steps and traces."""

from mast_ci.traces.model import Step, Trace


def make_user_message(text, agent=None):
    return Step("message", text, agent, "user")


def make_assistant_message(text, agent=None):
    return Step("message", text, agent, "assistant")


def make_tool_call(name, result="ok", /, agent=None, **arguments):
    return Step("tool", result, agent, name=name, arguments=arguments)


def make_failed_call(name, error="Error: connection timed out", /, agent=None, **arguments):
    return Step("tool", error, agent, name=name, arguments=arguments, failed=True)


def make_handoff(agent, to, text=""):
    return Step("handoff", text, agent, to=to)


def make_trace(*steps, **fields):
    """Build a trace from `steps`, deriving `task` and `final` as a reader would."""
    task = next((step.content for step in steps if step.role == "user"), None)
    final = next((step.content for step in reversed(steps) if step.role == "assistant"), None)
    return Trace(list(steps), **{"task": task, "final": final, **fields})
