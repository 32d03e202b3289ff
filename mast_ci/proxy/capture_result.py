"""The result of capturing one run: its trace, usage and provider errors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from mast_ci.config.fault import ERROR_FAULT_KINDS
from mast_ci.config.tools import ToolSettings, resolve_tool_settings
from mast_ci.errors import MastError
from mast_ci.json_values import JsonObject
from mast_ci.providers.registry import SUPPORTED_API_NAMES
from mast_ci.providers.usage import TokenUsage
from mast_ci.proxy.exchange import ProxyExchange, compute_cost_usd
from mast_ci.proxy.mcp.trace import McpToolCall
from mast_ci.proxy.recording import RecordedCall
from mast_ci.results.problems import TrialProblem
from mast_ci.results.runs import ModelUsage
from mast_ci.traces.formats.recording import parse_exchanges
from mast_ci.traces.model import Trace
from mast_ci.wording import format_names

_NO_USAGE_MESSAGE = (
    "The provider reported no usage for some responses, so the token count is too low or missing."
)


_NO_REQUEST_PROBLEM = TrialProblem(
    "error",
    "No request reached the proxy. The agent probably sets its base URL in code, loads a .env file over "
    "a variable such as OPENAI_BASE_URL, runs in a separate container, or uses an unsupported API",
    hint="Make its client read the variable and set the provider's URL as `agent.upstream`, "
    "or use `capture: otlp`.",
)


@dataclass
class CaptureResult:
    trace: Trace | None = None
    missing_trace: TrialProblem | None = None
    """The reason that there is no trace."""
    error: TrialProblem | None = None
    """A problem that determines the run's outcome, regardless of how the agent exited."""
    outage: TrialProblem | None = None
    """A provider error to which a failure of the run is attributed."""
    exchanges: list[ProxyExchange] = field(default_factory=list)
    fired_faults: set[str] = field(default_factory=set)
    """The labels of the faults that took effect."""
    has_tool_fault: bool = False
    """Whether a fault replaced a tool result."""
    is_last_call_faulted: bool = False
    """Whether a fault prevented the last model call from completing."""
    tools: Mapping[str, ToolSettings] = field(default_factory=dict)
    """The tool settings, if they include a stub or denial."""
    has_withheld_calls: bool = False
    """Whether a tool call was withheld from the agent, whose own trace then lacks it."""
    denied_tools: list[str] = field(default_factory=list)
    mcp_calls: list[McpToolCall] = field(default_factory=list)
    mcp_tools: JsonObject = field(default_factory=dict)
    """The input schema of each tool that an MCP server listed."""
    mcp_handled_names: set[str] = field(default_factory=set)
    """The tools that the MCP proxy intercepts, so that the agent sees their calls."""
    usage: list[ModelUsage] = field(default_factory=list)
    usd: float | None = None
    reusable_calls: list[RecordedCall] = field(default_factory=list)
    """The run's calls in the form that `reuse` stores."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def model_calls(self) -> list[ProxyExchange]:
        return [exchange for exchange in self.exchanges if exchange.provider]

    def detect_stub_bypass(self, agent_traces: list[Trace]) -> TrialProblem | None:
        """Return a problem if `agent_traces` contain a stubbed or denied tool, and record the denied ones.

        The proxy forwards no call of such a tool, so a call in the agent's own trace was executed.
        """
        called = {step.name for trace in agent_traces for step in trace.steps if step.name}
        called -= self.mcp_handled_names
        offered = (self.trace and self.trace.tools) or ()
        settings = (
            {name: resolve_tool_settings(self.tools, name, offered) for name in called} if self.tools else {}
        )
        names = sorted(name for name, tool in settings.items() if tool.is_intercepted)
        if not names:
            return None
        self.denied_tools += [name for name in names if settings[name].deny and name not in self.denied_tools]
        return TrialProblem(
            "error",
            f"The agent's own trace shows that it ran {format_names(names)} despite `tools`. "
            "Its code calls the tool directly, or its model calls bypass the proxy.",
        )


def analyze_exchanges(
    exchanges: list[ProxyExchange], timeout: float, output: str, agent_names: Mapping[str, str] | None = None
) -> CaptureResult:
    """Build the result of a finished run from its `exchanges` and the agent's `output`."""
    result = CaptureResult(exchanges=exchanges)
    calls = result.model_calls
    for exchange in drop_retried_exchanges(exchanges):
        if problem := _detect_provider_problem(exchange, timeout):
            result.outage = problem
            if not calls or exchange is calls[-1]:
                result.error = problem
    result.error = next(filter(None, map(_detect_unusable_call, calls)), result.error)
    if not calls:
        paths = ", ".join(sorted({exchange.endpoint for exchange in exchanges})[:5])
        cause = f"The proxy received only {paths}. It supports {SUPPORTED_API_NAMES}."
        result.missing_trace = TrialProblem("error", cause) if exchanges else _NO_REQUEST_PROBLEM
        return result
    replies = [None if call.fault_kind == "model_cut" else call.successful_reply for call in calls]
    result.is_last_call_faulted = bool(calls[-1].fault_kind) and replies[-1] is None
    result.usage = sum_usage_by_model(calls)
    result.usd = compute_cost_usd(calls)
    if any(call.successful_reply and not call.usage for call in calls):
        result.notes.append(_NO_USAGE_MESSAGE)
    try:
        result.trace = _build_trace(calls, replies, output, agent_names)
    except MastError as error:
        result.missing_trace = TrialProblem.from_error(error, subject="The captured traffic")
    return result


def sum_usage_by_model(calls: Sequence[ProxyExchange]) -> list[ModelUsage]:
    """Sum the usage of `calls` by model, including billed replies that the agent never received."""
    totals: dict[str, TokenUsage] = defaultdict(TokenUsage)
    for call in calls:
        for inference in call.billed_usage:
            totals[inference.model or call.model] += inference.tokens
    return [ModelUsage(model=model, **asdict(usage)) for model, usage in totals.items()]


def drop_retried_exchanges(exchanges: Sequence[ProxyExchange]) -> list[ProxyExchange]:
    """Return `exchanges` without the transient failures whose request was later repeated."""
    last_by_request = {(exchange.endpoint, exchange.request_body): exchange for exchange in exchanges}
    return [
        exchange
        for exchange in exchanges
        if last_by_request[exchange.endpoint, exchange.request_body] is exchange or not exchange.outage
    ]


def _detect_unusable_call(call: ProxyExchange) -> TrialProblem | None:
    """Return the problem that makes the run an `error` even if the agent continued after `call`."""
    if call.is_modified and (message := call.validation_error):
        return TrialProblem(
            "error",
            f"The model provider rejected a request that the proxy built for a stub or a fault: {message}",
            hint="Run the scenario without its stubs and faults. If it then works, report a bug in mast-ci.",
        )
    if call.is_pending:
        return TrialProblem(
            "error",
            "The agent never retrieved a finished background response, so its tool calls are unknown.",
            hint="Make the agent poll until the response is finished, or disable `background` in tests.",
        )
    return None


def _detect_provider_problem(exchange: ProxyExchange, timeout: float) -> TrialProblem | None:
    if auth_error := exchange.auth_error:
        return TrialProblem(
            "error", f"The agent's model provider rejected its API key or quota: {auth_error}"
        )
    outage = exchange.outage
    idle_seconds = exchange.start_time + exchange.seconds - (exchange.last_chunk_time or exchange.start_time)
    if not exchange.is_finished and idle_seconds > timeout / 2 and not exchange.successful_reply:
        symptom = "a stream stalled" if exchange.last_chunk_time else "a call had no response"
        outage = outage or f"{symptom} for more than half of the timeout"
    if outage:
        return TrialProblem(
            "error", f"The agent's model provider was unavailable: {outage}", is_transient=True
        )
    return None


def _build_trace(
    calls: list[ProxyExchange],
    replies: list[JsonObject | None],
    output: str,
    agent_names: Mapping[str, str] | None,
) -> Trace:
    trace = parse_exchanges(
        [
            {
                "request": {"path": call.endpoint, "body": call.request},
                "response": {"body": reply},
                "injected": call.injected_faults,
            }
            for call, reply in zip(calls, replies, strict=True)
        ],
        output,
        agent_names,
    )
    # The exit status, not a failed call, determines whether the run crashed.
    trace.crash = None
    for step in trace.steps:
        step.failed |= step.injected in ERROR_FAULT_KINDS
    return trace
