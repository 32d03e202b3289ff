"""The specification and the result of a trial, and the classification of a finished conversation."""

from dataclasses import dataclass, field, replace

from mast_ci.agents.conversation import (
    AgentResponse,
    Conversation,
    ConversationUser,
    build_conversation_trace,
    copy_agent_names,
    count_actions,
    fill_task_and_final,
    insert_uncaptured_turns,
    override_final_answer,
)
from mast_ci.agents.diagnosis import (
    build_agent_failure,
    describe_exit,
    detect_provider_problem,
    detect_setup_problem,
)
from mast_ci.agents.process import MAX_STDOUT_BYTES, ProcessResult
from mast_ci.agents.workspace import FileChange
from mast_ci.config.agent import Variant
from mast_ci.config.environment import Fixture
from mast_ci.config.expectations import ExpectSettings
from mast_ci.config.scenario import RunBudget, RunnableScenario
from mast_ci.files import MIB
from mast_ci.proxy.capture_result import CaptureResult, drop_retried_exchanges
from mast_ci.proxy.faults import FaultSampler
from mast_ci.proxy.mcp.trace import merge_mcp_calls
from mast_ci.proxy.recording import RecordedUserTurn, Recording
from mast_ci.proxy.reuse import ReuseBaseline
from mast_ci.results.problems import TrialProblem
from mast_ci.results.runs import Attempt, ExternalCheckResult, InjectedFault
from mast_ci.results.trials import PromptMutation
from mast_ci.traces.model import Exchange, Trace

_PROXY_BYPASSED_PROBLEM = TrialProblem(
    "error",
    "No model call went through the proxy, so a stubbed or denied tool may have run",
    hint="Make the agent's client read its base URL from the environment. If the scenario needs no model "
    'and no stubs, set `tools: {"*": {deny: false}}` in it.',
)
_ONLY_MCP_CALLS_NOTE = "Only the calls of MCP tools were recorded. Set `capture: proxy` to record all tools."
_UNKNOWN_TOKENS_PROBLEM = TrialProblem(
    "error",
    "`budget.tokens` cannot be checked because the run's token usage is unknown",
    hint="Set `capture: proxy`, or write `tokens` into the trace.",
)
_UNREPORTED_TOKENS_PROBLEM = TrialProblem(
    "error",
    "`budget.tokens` cannot be checked because the provider reported no usage for a response",
    hint="Use a provider that reports usage, or remove `budget.tokens`.",
)
_UNKNOWN_PRICE_PROBLEM = TrialProblem(
    "error",
    "`budget.usd` cannot be checked because the price or the usage of a model call is unknown",
    hint="Use models with a known price and a provider that reports usage, or use `budget.tokens`.",
)
_UNKNOWN_COST_PROBLEM = TrialProblem(
    "error",
    "`budget.usd` cannot be checked because the run's cost is unknown",
    hint="Set `capture: proxy` and use models with a known price, or use `budget.tokens`.",
)


@dataclass(frozen=True)
class TrialSpec:
    """The inputs of one trial."""

    scenario: RunnableScenario
    variant: Variant | None = None
    number: int = 1
    seed: int = 0
    fault_expectations: ExpectSettings | None = None
    """Replaces the scenario's `expect` if a fault makes its goal unreachable."""
    recording: Recording | None = None
    """The recording to replay instead of calling the provider."""
    user: ConversationUser | None = None
    """The simulated user for the scenario's `user`."""
    reusable: ReuseBaseline | None = None
    fixture: Fixture | None = None
    """The source of the trial's workspace."""
    mutation: PromptMutation | None = None

    @property
    def fault_sampler(self) -> FaultSampler:
        return FaultSampler(self.scenario.id, self.number, self.seed)


@dataclass
class TrialResult:
    """The unredacted, ungraded result of one trial."""

    problem: TrialProblem | None = None
    """The reason that the agent did not finish."""
    trace: Trace | None = None
    seconds: float | None = None
    capture: CaptureResult = field(default_factory=CaptureResult)
    timed_out: bool = False
    is_checked: bool = False
    """Whether the scenario's `check` ran."""
    check_problem: TrialProblem | None = None
    """The reason that the `check` did not accept the outcome."""
    user_turns: list[RecordedUserTurn] = field(default_factory=list)
    """The messages of the simulated user."""
    workspace_changes: list[FileChange] | None = None
    """The agent's changes to its workspace. None if it had none, or did not start."""

    @property
    def is_derailed(self) -> bool:
        """Whether an injected fault may have made the scenario's goal unreachable."""
        return self.capture.has_tool_fault or self.capture.is_last_call_faulted

    def build_attempt(self, trial: TrialSpec) -> Attempt:
        capture, problem, calls = self.capture, self.problem, self.capture.model_calls
        reused_calls = [call for call in calls if call.reused_seconds is not None]
        budget = trial.scenario.budget
        has_budget = budget.tokens or budget.usd or budget.seconds
        budget_problem = self._check_budget(budget) if has_budget else None
        first_problem = problem or self.check_problem or budget_problem
        return Attempt(
            scenario=trial.scenario.id,
            trial=trial.number,
            variant=trial.variant.name if trial.variant else None,
            ending="finished" if not problem else "crashed" if problem.outcome == "failed" else "untried",
            ending_cause=problem.message if problem else None,
            hint=(first_problem.hint or None) if first_problem else None,
            check=build_check_result(self.check_problem) if self.is_checked else None,
            outage=capture.outage.message if capture.outage else None,
            notes=capture.notes,
            warnings=capture.warnings,
            seconds=self.seconds and round(self.seconds, 3),
            model_calls=len(calls) or None,
            model_seconds=round(sum(call.seconds for call in calls), 3)
            if calls and not trial.recording
            else None,
            failed_model_calls=sum(
                not (call.successful_reply or call.fault_kind) for call in drop_retried_exchanges(calls)
            )
            or None,
            usage=capture.usage,
            usd=capture.usd,
            budget=build_check_result(budget_problem) if has_budget else None,
            reused_calls=len(reused_calls),
            reused_tokens=sum(call.usage.total for call in reused_calls if call.usage)
            if reused_calls
            else None,
            reused_seconds=round(sum(call.reused_seconds or 0 for call in reused_calls), 3)
            if reused_calls
            else None,
            denied=capture.denied_tools,
            faults=[
                InjectedFault(label=fault.label, fired=fault.label in capture.fired_faults)
                for fault in trial.scenario.faults
            ],
            derailed=self.is_derailed or None,
        )

    def _check_budget(self, budget: RunBudget) -> TrialProblem | None:
        """Return a failure if the run exceeded `budget`, or an error if a limit could not be measured."""
        calls = self.capture.model_calls
        captured_tokens = sum(call.usage.total for call in calls if call.usage)
        tokens = captured_tokens or (self.trace.tokens if self.trace else None)
        seconds = (self.seconds or 0) + sum(call.reused_seconds or 0 for call in calls)
        if overrun := budget.describe_overrun(tokens, self.capture.usd, seconds):
            return TrialProblem("failed", overrun)
        if calls and not any(call.successful_reply for call in calls):
            return None
        is_partial = captured_tokens and any(call.successful_reply and not call.usage for call in calls)
        if budget.tokens and (is_partial or tokens is None):
            return _UNREPORTED_TOKENS_PROBLEM if calls else _UNKNOWN_TOKENS_PROBLEM
        if budget.usd and self.capture.usd is None:
            return _UNKNOWN_PRICE_PROBLEM if calls else _UNKNOWN_COST_PROBLEM
        return None


def build_check_result(problem: TrialProblem | None) -> ExternalCheckResult:
    if not problem:
        return ExternalCheckResult(status="accepted")
    return ExternalCheckResult(
        status="rejected" if problem.outcome == "failed" else "broken", message=problem.message
    )


def get_last_answer(conversation: Conversation) -> str:
    return conversation.turns[-1].response.text if conversation.turns else ""


def build_trial_result(
    conversation: Conversation, capture: CaptureResult, timeout: float, in_container: bool
) -> TrialResult:
    """Combine `conversation` and `capture` into one trace, and classify any failure."""
    last_response = conversation.turns[-1].response if conversation.turns else AgentResponse()
    process_result = last_response.process_result or ProcessResult(0)
    # A crash takes precedence over the invalid partial trace that it may leave.
    problem = (
        capture.error
        or _diagnose_exit(process_result, timeout, capture, in_container)
        or conversation.problem
        or last_response.problem
    )
    problem = (
        capture.detect_stub_bypass(
            [turn.response.trace for turn in conversation.turns if turn.response.trace]
        )
        or problem
    )
    if (
        problem
        and problem.outcome == "failed"
        and capture.is_last_call_faulted
        and not process_result.timed_out
    ):
        problem = replace(problem, cause=f"After an injected fault: {problem.cause}", is_transient=False)
    if problem and problem.outcome == "error":
        return TrialResult(problem, None, conversation.seconds, capture)
    trace = _select_trace(conversation, capture, is_answered=not problem)
    if not problem and (missing_evidence := _detect_missing_evidence(trace, conversation, capture)):
        return TrialResult(missing_evidence, None, conversation.seconds, capture)
    if trace:
        trace = fill_task_and_final(
            trace, conversation.turns[0].user_message, "" if problem else last_response.text
        )
    else:
        trace = build_conversation_trace(conversation.turns)
        if capture.missing_trace:
            capture.notes.append("Nothing was captured before the agent failed.")
    if len(conversation.turns) > 1:
        trace.turns = [
            Exchange(say=turn.user_message, answer=turn.response.text) for turn in conversation.turns
        ]
    if capture.mcp_calls or capture.mcp_tools:
        merge_mcp_calls(trace, capture.mcp_calls, [turn.start_time for turn in conversation.turns])
        if trace.detail == "input_output":
            trace.detail, trace.tools = "full", capture.mcp_tools or None
            capture.notes.append(_ONLY_MCP_CALLS_NOTE)
    if problem:
        trace.crash = problem.message
    return TrialResult(problem, trace, conversation.seconds, capture, process_result.timed_out)


def _diagnose_exit(
    process_result: ProcessResult, timeout: float, capture: CaptureResult, in_container: bool
) -> TrialProblem | None:
    if process_result.timed_out:
        return build_agent_failure(f"The agent timed out after {timeout:g} s", process_result)
    if not process_result.status:
        return None
    crash = build_agent_failure(describe_exit("The agent", process_result), process_result)
    if capture.is_last_call_faulted:
        return crash
    # If the proxy saw the last call complete, the agent's error message is no evidence of an outage.
    is_last_call_complete = any(call.reply or call.is_finished for call in capture.model_calls[-1:])
    provider_problem = None if is_last_call_complete else detect_provider_problem(process_result)
    return detect_setup_problem("The agent", process_result, in_container) or provider_problem or crash


def _select_trace(conversation: Conversation, capture: CaptureResult, is_answered: bool) -> Trace | None:
    """Return the agent's own trace if it is complete, and otherwise the captured one.

    The agent's trace has more detail, but lacks what a fault or a stub sent to the model.
    """
    turns, captured = conversation.turns, capture.trace
    agent_traces = [turn.response.trace for turn in turns if turn.response.trace]
    if (
        agent_traces
        and not capture.has_tool_fault
        and not capture.has_withheld_calls
        and not (captured and len(agent_traces) < len(turns))
    ):
        trace = agent_traces[0] if len(turns) == 1 else build_conversation_trace(turns)
        if not captured:
            if capture.missing_trace:
                capture.notes.append(f"Only $MAST_TRACE was read. {capture.missing_trace.message}")
            return trace
        trace.tokens, trace.tools = captured.tokens or trace.tokens, trace.tools or captured.tools
        trace.agent_tools = trace.agent_tools or captured.agent_tools
        # A framework's result omits the steps inside a tool or a graph node.
        is_derived = any(turn.response.is_trace_derived for turn in turns)
        has_sub_agents = any(step.conversation for step in captured.steps)
        if not is_derived or (
            not has_sub_agents and count_actions(trace.steps) >= count_actions(captured.steps)
        ):
            return trace
    if captured and len(turns) > 1:
        insert_uncaptured_turns(captured, turns)
    if (
        captured
        and agent_traces
        and (capture.has_tool_fault or capture.has_withheld_calls or captured.agent_tools)
    ):
        copy_agent_names(captured, build_conversation_trace(turns), capture.tools)
    if captured and is_answered:
        override_final_answer(captured, turns[-1].response)
    return captured


def _detect_missing_evidence(
    trace: Trace | None, conversation: Conversation, capture: CaptureResult
) -> TrialProblem | None:
    if not trace and capture.missing_trace:
        return replace(capture.missing_trace, cause=f"Nothing was captured. {capture.missing_trace.cause}")
    if capture.tools and not capture.model_calls:
        return _PROXY_BYPASSED_PROBLEM
    *earlier_lost, is_last_lost = [turn.response.is_text_lost for turn in conversation.turns]
    if any(earlier_lost) or (is_last_lost and not (trace and trace.final is not None)):
        cause = f"The agent's output is larger than {MAX_STDOUT_BYTES // MIB} MiB"
        return TrialProblem("error", cause, hint="Log to stderr, or add a final answer to the trace.")
    return None
