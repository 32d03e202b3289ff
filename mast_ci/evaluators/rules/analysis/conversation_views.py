"""Views of a multi-agent trace that contain only the evidence of one conversation."""

from collections.abc import Iterator
from dataclasses import replace

from mast_ci.evaluators.rules.analysis.trace_analysis import TraceAnalysis
from mast_ci.traces.model import Step

_HIDDEN_STEP = Step("message", role="system")


def iter_conversation_views(
    analysis: TraceAnalysis, includes_delegates: bool
) -> Iterator[tuple[str | None, TraceAnalysis]]:
    """Yield each conversation with its view, sub-agents first. Step numbers are those of the whole trace.

    With `includes_delegates`, a view also has the tool calls and admissions of the conversation's sub-agents.
    """
    trace = analysis.trace
    last_indexes = {step.conversation: index for index, step in enumerate(trace.steps)}
    if last_indexes.keys() <= {None}:
        yield None, analysis
        return

    def is_visible(step: Step, conversation: str | None) -> bool:
        if step.conversation == conversation:
            return True
        is_delegate = conversation is None or (step.conversation or "").startswith(f"{conversation}.")
        return (
            includes_delegates
            and is_delegate
            and (
                step.kind == "tool"
                or (step.role == "assistant" and analysis.parse_message(step.content).has_admission)
            )
        )

    for conversation, last_index in sorted(last_indexes.items(), key=lambda item: item[1]):
        steps = [
            step if is_visible(step, conversation) else _HIDDEN_STEP
            for step in trace.steps[: last_index + 1 if conversation else None]
        ]
        own_steps = [step for step in steps if step.conversation == conversation and step is not _HIDDEN_STEP]
        view = replace(trace, steps=steps)
        if trace.agent_tools:
            agents = {step.agent for step in own_steps if step.role != "user"}
            view.tools = {
                name: schema
                for agent in agents
                for name, schema in (trace.get_offered_tools(agent) or {}).items()
            }
        if conversation:
            view.task = next((step.content for step in own_steps if step.role == "user"), None)
            view.final = None
        calls = {
            number: call
            for number, call in analysis.calls.items()
            if number <= len(steps) and steps[number - 1] is not _HIDDEN_STEP
        }
        yield conversation, replace(analysis, trace=view, calls=calls)
