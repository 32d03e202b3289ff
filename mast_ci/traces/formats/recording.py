"""Reader for recorded model calls, with one `{request, response}` exchange per line."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mast_ci.format_version import check_version
from mast_ci.json_values import JsonObject, decode_json, get_nested, to_count, to_list, to_text
from mast_ci.providers.base import ProviderFormat, build_result_key
from mast_ci.providers.registry import (
    OPENAI_CHAT,
    SUPPORTED_API_NAMES,
    detect_provider_format,
    get_format_for_endpoint,
)
from mast_ci.providers.sse import parse_sse_events
from mast_ci.traces.calls.activity import ModelCall, parse_provider_call
from mast_ci.traces.calls.identity import build_attributed_trace
from mast_ci.traces.calls.merging import split_into_runs
from mast_ci.traces.events import MessageEvent, ToolResultEvent
from mast_ci.traces.model import Trace, TraceError
from mast_ci.traces.unparsed import contains_tool_call
from mast_ci.traces.validation import convert_to_trace_errors, validate_traces


def matches(data: Any) -> bool:
    lines = map(_normalize_exchange, to_list(data)[:2])
    return any(
        get_nested(line, "request", "body") is not None or get_nested(line, "request", "path")
        for line in lines
    )


def read(data: Any) -> list[Trace]:
    exchanges = [_normalize_exchange(line) for line in to_list(data)]
    calls = _parse_model_calls(exchanges)
    runs = [calls[run] for run in split_into_runs(calls)]
    traces = [_build_run_trace(run) for run in runs]
    if exchanges[0] is not to_list(data)[0]:
        # A log of bare bodies often covers a whole service and has no run boundaries.
        for trace, run in zip(traces, runs, strict=True):
            if not all(_mentions_task(call, trace.task or "") for call in run):
                trace.gaps.append("Some model calls do not mention the task, and may belong to other runs.")
    return traces


def _mentions_task(call: ModelCall, task: str) -> bool:
    return call.has_server_history or any(
        isinstance(event, MessageEvent) and task in event.text for event in call.inputs
    )


def _normalize_exchange(line: Any) -> Any:
    """Convert a `line` that has bare request and response bodies to the HTTP exchange structure."""
    bodies = {side: get_nested(line, side) for side in ("request", "response")}
    if all(isinstance(body, dict) and detect_provider_format(body) for body in bodies.values()):
        return {side: {"body": body} for side, body in bodies.items()}
    return line


def parse_exchanges(
    exchanges: Sequence[JsonObject], output: str = "", agent_names: Mapping[str, str] | None = None
) -> Trace:
    """Build one trace from the `exchanges` of a single run. `output` is the agent's printed output.

    `agent_names` is the `agent.names` setting. Raises `TraceError` if the exchanges are invalid.
    """
    with convert_to_trace_errors():
        [trace] = validate_traces([_build_run_trace(_parse_model_calls(exchanges), output, agent_names)])
    trace.format = "recording"
    return trace


def _build_run_trace(
    calls: list[ModelCall], output: str = "", agent_names: Mapping[str, str] | None = None
) -> Trace:
    trace = build_attributed_trace(calls, output, agent_names or {})
    trace.tokens = sum(call.tokens for call in calls) or None
    return trace


def _parse_model_calls(exchanges: Sequence[JsonObject]) -> list[ModelCall]:
    calls = []
    injected: dict[str, str] = {}
    for index, exchange in enumerate(exchanges):
        if "version" in exchange:
            check_version(exchange["version"])
        injected |= exchange.get("injected") or {}
        request, response = (
            decode_json(get_nested(exchange, "request", "body")),
            exchange.get("response") or {},
        )
        body = decode_json(response.get("body"))
        path = to_text(get_nested(exchange, "request", "path")).removeprefix("POST ").partition("?")[0]
        if not isinstance(request, dict):
            if isinstance(body, dict) and (provider := detect_provider_format(body)):
                calls.append(
                    replace(parse_provider_call(provider, {}, body), unparsed=["a request"], source=index)
                )
            continue
        if (
            provider := get_format_for_endpoint(f"POST {path}")
            if path.strip("/")
            else _infer_provider(request, body)
        ):
            call = _parse_exchange(provider, request, to_count(response.get("status", 200)), body)
            call.source = index
            if call.error and contains_tool_call(
                [value for key, value in exchange.items() if key != "request"]
            ):
                call.unparsed.append("a reply of the model")
            _mark_injected(call, injected)
            calls.append(call)
    if not calls:
        raise TraceError("contains no model call", f"Record the calls to {SUPPORTED_API_NAMES}.")
    return calls


def _infer_provider(request: JsonObject, body: Any) -> ProviderFormat:
    bodies = parse_sse_events(body.encode(errors="replace")) if isinstance(body, str) else [body]
    detected_formats = (
        detect_provider_format(candidate) for candidate in (*bodies, request) if isinstance(candidate, dict)
    )
    return next(filter(None, detected_formats), OPENAI_CHAT)


def _mark_injected(call: ModelCall, injected: dict[str, str]) -> None:
    """Mark the results in `call` that are `injected` faults.

    A fault is removed from `injected` once the model has received it, because some servers reuse call ids.
    """
    counts_by_tool: Counter[str | None] = Counter()
    results = [event for event in call.inputs if isinstance(event, ToolResultEvent)] if injected else []
    keys = []
    for result in results:
        counts_by_tool[result.name] += result.id is None
        keys.append(build_result_key(result.id, result.name, counts_by_tool[result.name]))
    for key, result in reversed(list(zip(keys, results, strict=True))):
        if key in injected:
            result.injected = injected[key] if call.error else injected.pop(key)


def _parse_exchange(
    provider: ProviderFormat, request: JsonObject, status: int | None, body: Any
) -> ModelCall:
    if isinstance(body, str | list):
        body = provider.read_stream(to_text(body).encode(errors="replace"))
    if status and status < 300 and isinstance(body, dict) and not provider.get_failure(body):
        return parse_provider_call(provider, request, body)
    call = parse_provider_call(provider, request, {})
    reason = f"got status {status}" if status and status >= 300 else "got no complete reply"
    call.error = f"the last model call {reason}"
    return call
