"""The `Agent` protocol, the conversation loop, and the trace that a conversation's turns produce."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from mast_ci.agents.process import ProcessLauncher, ProcessResult
from mast_ci.config.scenario import ScriptedTurn
from mast_ci.config.tools import ToolSettings, resolve_tool_settings
from mast_ci.errors import MastError
from mast_ci.json_values import JsonObject
from mast_ci.parsing.patterns import matches_pattern
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.model import Step, Trace

TIMED_OUT = ProcessResult(0, timed_out=True)


@dataclass
class AgentResponse:
    """The agent's unredacted response to one user message."""

    text: str = ""
    trace: Trace | None = None
    """The trace of this turn, or of the conversation so far."""
    is_trace_derived: bool = False
    """Whether `trace` was derived from a framework's result instead of written by the agent."""
    tokens: int = 0
    """The tokens used in this turn, if the agent reports them outside its trace."""
    process_result: ProcessResult | None = None
    """The result of the agent's process. A failure is classified later, with the captured data."""
    problem: TrialProblem | None = None

    @property
    def is_text_lost(self) -> bool:
        """Whether stdout exceeded its size limit, and no trace supplied the answer."""
        return bool(self.process_result and self.process_result.is_stdout_truncated and not self.text)

    @property
    def is_failure(self) -> bool:
        return bool(
            self.problem
            or (self.process_result and (self.process_result.status or self.process_result.timed_out))
        )


class ConversationError(Exception):
    """Raised when `problem` prevents the conversation from continuing."""

    def __init__(self, problem: TrialProblem) -> None:
        self.problem = problem


class Agent(Protocol):
    """A command, HTTP service or hosted object, instantiated for one trial.

    Its methods may raise `ConversationError`, `MastError` and `JobCancelled`.
    """

    def start(self, launcher: ProcessLauncher) -> None:
        """Start any process that must be running before the first message."""

    def send_message(self, messages: list[JsonObject], launcher: ProcessLauncher) -> AgentResponse:
        """Send the last of `messages` to the agent. `launcher.timeout` is the remaining time."""

    def stop(self) -> None:
        """Release the agent's resources. It is called even if `start` raised an exception."""


class ConversationUser(Protocol):
    def get_next_message(self, messages: list[JsonObject]) -> str | None:
        """Return the user's next message, or None to end the conversation. May raise `ConversationError`."""


@dataclass
class ConversationTurn:
    user_message: str
    response: AgentResponse
    start_time: float = field(default_factory=time.monotonic, compare=False)


@dataclass
class Conversation:
    turns: list[ConversationTurn] = field(default_factory=list)
    seconds: float = 0
    """The agent's total response time, excluding its startup and the user's turns."""
    problem: TrialProblem | None = None
    """The reason that the conversation was aborted, if no response contains it."""


def run_conversation(
    agent: Agent, user: ConversationUser, launcher: ProcessLauncher, max_seconds: float | None = None
) -> Conversation:
    """Exchange messages between `user` and `agent` until the user ends or a response fails.

    The timeout for all responses is the lower of `launcher.timeout` and `max_seconds`. Raises `JobCancelled`
    if the job is interrupted.
    """
    conversation, timeout = Conversation(), min(launcher.timeout, max_seconds or launcher.timeout)
    messages: list[JsonObject] = []
    try:
        agent.start(launcher)
        while (user_message := user.get_next_message(messages)) is not None:
            messages.append({"role": "user", "content": user_message})
            turn, start_time = ConversationTurn(user_message, AgentResponse()), time.monotonic()
            conversation.turns.append(turn)
            try:
                turn.response = agent.send_message(
                    messages, replace(launcher, timeout=timeout - conversation.seconds)
                )
            finally:
                conversation.seconds += time.monotonic() - start_time
            if turn.response.is_failure:
                break
            messages.append({"role": "assistant", "content": turn.response.text})
    except ConversationError as conversation_error:
        conversation.problem = conversation_error.problem
    except MastError as error:
        conversation.problem = TrialProblem.from_error(error)
    finally:
        agent.stop()
    return conversation


class ScriptedUser:
    """Sends the first unsent turn that applies, and otherwise delegates to the simulated user, if any."""

    def __init__(
        self, first_message: str, turns: Sequence[str | ScriptedTurn], simulated_user: ConversationUser | None
    ) -> None:
        self._pending_turns = [first_message, *turns] if first_message else list(turns)
        self._simulated_user = simulated_user

    def get_next_message(self, messages: list[JsonObject]) -> str | None:
        for index, turn in enumerate(self._pending_turns):
            if (
                isinstance(turn, str)
                or not turn.when
                or (messages and matches_pattern(turn.when, messages[-1]["content"]))
            ):
                del self._pending_turns[index]
                return turn if isinstance(turn, str) else turn.say
        user_message = self._simulated_user.get_next_message(messages) if self._simulated_user else None
        # A scenario without any input still runs its agent once.
        return "" if user_message is None and not messages else user_message


def build_conversation_trace(turns: list[ConversationTurn]) -> Trace:
    """Merge `turns` into one trace. A response's trace may cover its own turn or all turns so far."""
    merged = Trace(task=turns[0].user_message, detail="input_output")
    previous_steps: list[Step] = []
    for number, turn in enumerate(turns, 1):
        response = turn.response
        turn_trace = response.trace or Trace(detail=merged.detail, format=merged.format)
        start = _find_turn_start(
            turn_trace.steps, [earlier_turn.user_message for earlier_turn in turns[:number]], previous_steps
        )
        earlier_steps, steps = turn_trace.steps[:start], turn_trace.steps[start:]
        # A trace that repeats only the earlier messages must not replace the earlier tool calls.
        if earlier_steps and count_actions(earlier_steps) >= count_actions(merged.steps):
            if _has_user_message(earlier_steps, turns[0].user_message):
                merged.steps = earlier_steps
            merged.tokens = merged.tokens if response.tokens else None
        if not _has_user_message(steps, turn.user_message):
            merged.steps.append(Step("message", turn.user_message, role="user"))
        merged.steps += steps
        last_step = merged.steps[-1]
        if response.text and (
            last_step.role != "assistant" or last_step.content.strip() != response.text.strip()
        ):
            merged.steps.append(Step("message", response.text, last_step.agent, "assistant"))
        merged.final, merged.detail, merged.format = (
            response.text or None,
            turn_trace.detail,
            turn_trace.format,
        )
        merged.crash = turn_trace.crash or merged.crash
        merged.tools = (merged.tools or {}) | (turn_trace.tools or {}) or None
        merged.tokens = (merged.tokens or 0) + (response.tokens or turn_trace.tokens or 0) or None
        merged.gaps += [gap for gap in turn_trace.gaps if gap not in merged.gaps]
        previous_steps = turn_trace.steps
    return merged


def _find_turn_start(steps: list[Step], user_messages: list[str], previous_steps: list[Step]) -> int:
    """Return the index in `steps` at which the last of `user_messages` starts.

    Messages from one agent to another also have the role `user`, and are skipped.
    """
    user_steps = ((index, step.content.strip()) for index, step in enumerate(steps) if step.role == "user")
    indexes = [
        next((index for index, text in user_steps if text == message.strip()), None)
        for message in user_messages
    ]
    if len(user_messages) > 1 and indexes[-1] is not None:
        return indexes[-1]
    # Without user messages, a trace is cumulative if it extends the previous one, answer included.
    extends_previous = len(steps) > len(previous_steps) and steps[: len(previous_steps)] == previous_steps
    return (
        len(previous_steps)
        if extends_previous and any(step.role == "assistant" for step in previous_steps)
        else 0
    )


def _has_user_message(steps: list[Step], user_message: str) -> bool:
    return any(step.role == "user" and step.content.strip() == user_message.strip() for step in steps)


def count_actions(steps: list[Step]) -> int:
    return sum(step.kind != "message" for step in steps)


def insert_uncaptured_turns(captured: Trace, turns: list[ConversationTurn]) -> None:
    """Insert into `captured` the `turns` that the agent answered without a model call."""
    steps, position = captured.steps, 0
    captured.task = turns[0].user_message
    for turn in turns:
        user_message, answer = turn.user_message.strip(), turn.response.text.strip()
        remaining = [
            (index, steps[index].role, steps[index].content.strip())
            for index in range(position, len(steps))
            if not steps[index].conversation or (steps[index].role == "user" and not steps[index].agent)
        ]
        user_indexes = [index for index, role, _ in remaining if role == "user"]
        answer_indexes = [
            index for index, role, text in remaining if role == "assistant" and text and answer.endswith(text)
        ]
        message_index = next((index for index in user_indexes if user_message in steps[index].content), None)
        if message_index is not None:
            end = next((index for index in user_indexes if index > message_index), len(steps))
            position = next((index + 1 for index in answer_indexes if message_index < index < end), end)
        elif answer_indexes:
            # The agent rephrased the message, or a repeated message was deduplicated as history.
            if not user_indexes or user_indexes[0] > answer_indexes[0]:
                steps.insert(position, Step("message", turn.user_message, role="user"))
                answer_indexes[0] += 1
            position = answer_indexes[0] + 1
        else:
            missing_steps = [
                Step("message", turn.user_message, role="user"),
                Step("message", answer, role="assistant"),
            ]
            steps[position:position] = missing_steps if answer else missing_steps[:1]
            position += len(missing_steps)
    if steps[-1].role == "user":
        captured.final = None


def copy_agent_names(captured: Trace, agent_trace: Trace, tools: Mapping[str, ToolSettings]) -> None:
    """Copy the agent names from `agent_trace` to `captured`, unless their steps differ."""

    def get_agent_steps(trace: Trace) -> list[Step]:
        return [
            step
            for step in trace.steps
            if not step.conversation and (step.kind != "message" or step.role == "assistant")
        ]

    # The proxy resolves a stub within one request, so the call belongs to the agent of the next step.
    named_steps, agent, assignments = get_agent_steps(agent_trace), None, []
    for step in reversed(get_agent_steps(captured)):
        if not (
            step.kind == "tool"
            and resolve_tool_settings(tools, step.name or "", captured.tools or ()).is_intercepted
        ):
            if not named_steps or (named_steps[-1].kind, named_steps[-1].name) != (step.kind, step.name):
                return
            agent = named_steps.pop().agent
        assignments.append((step, agent))
    if not named_steps and all(agent for _, agent in assignments):
        new_names = {step.agent: agent for step, agent in assignments if step.agent and agent}
        for step in captured.steps:
            step.agent = step.agent and new_names.get(step.agent, step.agent)
        for step, agent in assignments:
            step.agent = agent
        offered: dict[str, dict[str, object]] = {}
        for name, agent_tools in (captured.agent_tools or {}).items():
            offered.setdefault(new_names.get(name, name), {}).update(agent_tools)
        captured.agent_tools = offered or None
        gaps = captured.identity_gaps or {}
        captured.identity_gaps = {name: gap for name, gap in gaps.items() if name not in new_names} or None


def merge_traces(traces: list[Trace]) -> Trace:
    """Concatenate `traces`, since one trial is one run even if its framework recorded several."""
    if len(traces) == 1:
        return traces[0]
    return replace(
        traces[-1],
        steps=[step for trace in traces for step in trace.steps],
        task=traces[0].task,
        tools=None,
        tokens=sum(trace.tokens or 0 for trace in traces) or None,
        id=None,
        gaps=list(dict.fromkeys(gap for trace in traces for gap in trace.gaps)),
    )


def fill_task_and_final(trace: Trace, task: str, stdout: str) -> Trace:
    """Set the task of `trace` to `task` and its final answer to `stdout`, where they are missing."""
    trace.task = trace.task or task
    if trace.final is None and (output := stdout.strip()):
        trace.final = output
        last_agent = next((step.agent for step in reversed(trace.steps) if step.agent), None)
        trace.steps.append(Step("message", output, agent=last_agent, role="assistant"))
    return trace


def override_final_answer(trace: Trace, response: AgentResponse) -> None:
    """Set `trace.final` to `response.text` if the agent's code modified or dropped the model's answer."""
    if trace.final is None:
        return
    output = response.text.replace("\r\n", "\n").strip()
    # Only a command has a process result. It may print log lines before the answer, or print nothing.
    is_same = response.process_result and (not output or f"\n{output}".endswith(f"\n{trace.final.strip()}"))
    if not is_same:
        trace.final = output
