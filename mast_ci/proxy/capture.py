"""Runs one trial's agent behind the model proxy or the OTLP receiver, and the MCP proxy."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event, Lock

from mast_ci.config.agent import AgentSettings
from mast_ci.config.scenario import RunnableScenario
from mast_ci.providers.registry import get_format_for_endpoint
from mast_ci.proxy.capture_result import CaptureResult
from mast_ci.proxy.faults import FaultSampler, ToolFaultSelector
from mast_ci.proxy.mcp.proxy import McpProxy, McpSpec
from mast_ci.proxy.mcp.tool_calls import McpToolInterceptor
from mast_ci.proxy.model_proxy import ModelProxy
from mast_ci.proxy.mutation import PromptMutator
from mast_ci.proxy.otlp_receiver import OtlpReceiver
from mast_ci.proxy.recording import Recording
from mast_ci.proxy.replay import ReplaySource
from mast_ci.proxy.reuse import ReuseBaseline, ReuseSource
from mast_ci.proxy.routes import (
    BEDROCK_KEY_VARIABLE,
    BEDROCK_URL_VARIABLE,
    find_env_file_upstreams,
    list_azure_conflicts,
)
from mast_ci.proxy.server import LOOPBACK_HOST, CaptureServer, LoopbackTls
from mast_ci.proxy.sources import LiveSource, ResponseSource
from mast_ci.results.trials import PromptMutation
from mast_ci.traces.redaction.redactor import Redactor


@dataclass(frozen=True)
class CaptureSpec:
    """The inputs for capturing one run."""

    scenario: RunnableScenario
    fault_sampler: FaultSampler
    directory: Path
    environment: Mapping[str, str]
    timeout: float
    budget_exceeded: Event
    """Set by the proxy to terminate an agent that exceeds the scenario's `budget`."""
    recording: Recording | None = None
    reusable: ReuseBaseline | None = None
    mcp: McpSpec | None = None
    mutation: PromptMutation | None = None


class TraceCapture:
    """Owns the capture server of a job."""

    def __init__(self, settings: AgentSettings, redactor: Redactor) -> None:
        self._settings = settings
        self._redactor = redactor
        self._server = CaptureServer()
        self._tls: LoopbackTls | None = None
        self._tls_lock = Lock()

    def close(self) -> None:
        self._server.close()
        if self._tls:
            self._tls.close()

    def capture_run[T](
        self,
        spec: CaptureSpec,
        run_agent: Callable[[dict[str, str]], T],
        get_output: Callable[[T], str] = lambda _: "",
    ) -> tuple[T, CaptureResult]:
        """Call `run_agent` with an environment that routes its model and MCP calls, or spans, to the server.

        Only `run_agent` gets that environment, so a `check` that calls a model stays out of the trace.
        """
        faults = ToolFaultSelector(spec.scenario.faults, spec.fault_sampler)
        interceptor = McpToolInterceptor(spec.scenario.tool_policy, faults)
        timeout = min(spec.timeout, spec.scenario.budget.seconds or spec.timeout)
        mcp = spec.mcp and McpProxy(
            spec.mcp, self._server, interceptor, timeout, spec.budget_exceeded, self._redactor
        )
        with mcp.serve_agent(spec.environment) if mcp else nullcontext(dict[str, str]()) as variables:
            agent_result, capture = self._capture_model_calls(
                spec, interceptor, lambda environment: run_agent(environment | variables), get_output
            )
        capture.fired_faults |= faults.fired_faults
        capture.has_tool_fault = bool(faults.fired_faults)
        if mcp:
            mcp.update_result(capture)
        return agent_result, capture

    def _capture_model_calls[T](
        self,
        spec: CaptureSpec,
        interceptor: McpToolInterceptor,
        run_agent: Callable[[dict[str, str]], T],
        get_output: Callable[[T], str],
    ) -> tuple[T, CaptureResult]:
        if not self._settings.capture:
            return run_agent(dict(spec.environment)), CaptureResult()
        project_directory = Path(spec.environment.get("MAST_PROJECT_DIR") or spec.directory)
        if self._settings.capture == "proxy":
            upstreams = find_env_file_upstreams(spec.environment, project_directory)
            spec = replace(spec, environment={**spec.environment, **upstreams})
        source = self._create_source(spec) if self._settings.capture == "proxy" else None
        handler = self._create_proxy(spec, source, interceptor) if source else OtlpReceiver(spec.environment)
        with self._server.serve_run(handler.handle_request) as url:
            if isinstance(source, ReuseSource):
                source.set_proxy_url(url)
            environment = {**spec.environment, **handler.get_variables(url)}
            if source and not _has_non_azure_call(spec.recording):
                for name in list_azure_conflicts(spec.environment, project_directory):
                    del environment[name]
            placeholders = _get_placeholder_variables(spec.recording)
            environment |= {name: value for name, value in placeholders.items() if not environment.get(name)}
            if source and environment.get(BEDROCK_KEY_VARIABLE):
                environment |= self._get_https_variables(url, environment[BEDROCK_URL_VARIABLE], spec)
            agent_result = run_agent(environment)
        output = get_output(agent_result)
        capture = (
            handler.build_result(output, self._settings.names)
            if isinstance(handler, ModelProxy)
            else handler.build_result(output)
        )
        if isinstance(source, ReuseSource):
            capture.reusable_calls = source.build_recorded_calls()
        return agent_result, capture

    def _create_source(self, spec: CaptureSpec) -> ResponseSource:
        if spec.recording:
            return ReplaySource(spec.recording, spec.directory, self._redactor)
        live_source = LiveSource(self._server.client, spec.environment)
        if spec.reusable:
            return ReuseSource(live_source, spec.reusable, spec.directory, self._redactor)
        return live_source

    def _create_proxy(self, spec: CaptureSpec, source: ResponseSource, mcp: McpToolInterceptor) -> ModelProxy:
        return ModelProxy(
            source,
            self._settings.upstream,
            spec.scenario,
            spec.fault_sampler,
            spec.environment,
            spec.timeout,
            spec.budget_exceeded,
            mcp,
            PromptMutator(spec.mutation, spec.scenario.tools, self._redactor, spec.directory)
            if spec.mutation
            else None,
        )

    def _get_https_variables(self, run_url: str, bedrock_url: str, spec: CaptureSpec) -> dict[str, str]:
        with self._tls_lock:
            self._tls = self._tls or LoopbackTls(LOOPBACK_HOST)
            https_url = self._server.get_https_url(run_url, self._tls.context)
            trust_variables = self._tls.get_trust_variables(spec.environment, spec.directory)
        return {BEDROCK_URL_VARIABLE: https_url + bedrock_url.removeprefix(run_url)} | trust_variables


def _has_non_azure_call(recording: Recording | None) -> bool:
    """Return whether the replay of `recording` may use an OpenAI client, even with no OPENAI_API_KEY."""
    return bool(recording and any(" /openai/" not in call.endpoint for call in recording.calls))


def _get_placeholder_variables(recording: Recording | None) -> dict[str, str]:
    """Return the variables without which the SDKs used in `recording` do not start."""
    variables: dict[str, str] = {}
    for call in recording.calls if recording else ():
        if provider := get_format_for_endpoint(call.endpoint):
            variables |= provider.placeholder_variables
    return variables
