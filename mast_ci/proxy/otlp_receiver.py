"""`capture: otlp`: receives the spans and log events of one run."""

import json
from collections.abc import Mapping

from aiohttp import web

from mast_ci.errors import MastError
from mast_ci.json_values import JsonObject
from mast_ci.proxy.capture_result import CaptureResult
from mast_ci.proxy.routes import get_otlp_variables
from mast_ci.proxy.server import SizeLimiter, SizeLimitError
from mast_ci.results.problems import TrialProblem
from mast_ci.traces.formats.otlp import decode_protobuf_request, parse_otlp_requests

_PROTOBUF = "application/x-protobuf"
_JSON = "application/json"
_MAX_ONE_BYTE_LENGTH = 127
_DISABLE_TRACING_VARIABLE = "OPENAI_AGENTS_DISABLE_TRACING"
_NO_SPANS_HINT = (
    "Start the agent with `opentelemetry-instrument`, with opentelemetry-distro, the OTLP/HTTP exporter and "
    "an instrumentor that imports without error; pydantic-ai needs Agent.instrument_all(). An exporter "
    "that is set up in code must use HTTP and the OTEL_* variables, and flush before the end."
)


class OtlpReceiver:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._size_limiter = SizeLimiter()
        self._requests: list[JsonObject] = []
        self._has_invalid_export = False

    def get_variables(self, url: str) -> dict[str, str]:
        return get_otlp_variables(url, self._environment)

    async def handle_request(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        signal = path.partition("?")[0].removeprefix("v1/")
        if request.method != "POST" or signal not in ("traces", "logs", "metrics"):
            return _build_error_response(request, 404, "Post to /v1/traces or /v1/logs.")
        if request.content_type not in (_PROTOBUF, _JSON):
            self._has_invalid_export |= signal != "metrics"
            return _build_error_response(request, 415, f"Send {_PROTOBUF} or {_JSON}.")
        is_json = request.content_type == _JSON
        try:
            body = await self._size_limiter.read_body(request)
            if signal != "metrics":
                export = json.loads(body) if is_json else decode_protobuf_request(body, logs=signal == "logs")
                self._requests.append({**export})
        except SizeLimitError as error:
            return _build_error_response(request, 413, str(error))
        except MastError, ValueError, TypeError, RecursionError, web.RequestPayloadError:
            self._has_invalid_export |= signal != "metrics"
            return _build_error_response(request, 400, "The body is not an OTLP export request.")
        return web.Response(body=b"{}" if is_json else b"", content_type=request.content_type)

    def build_result(self, output: str) -> CaptureResult:
        if self._size_limiter.error_message or self._has_invalid_export:
            cause = (
                self._size_limiter.error_message or "The agent sent an export that cannot be read as OTLP."
            )
            return CaptureResult(error=TrialProblem("error", f"{cause} The trace would be incomplete."))
        if not self._requests:
            hint = _NO_SPANS_HINT
            if self._environment.get(_DISABLE_TRACING_VARIABLE, "").lower() in ("1", "true"):
                hint = f"Unset {_DISABLE_TRACING_VARIABLE}, which also disables the instrumentor."
            return CaptureResult(missing_trace=TrialProblem("error", "No span was received", hint=hint))
        try:
            return CaptureResult(parse_otlp_requests(self._requests))
        except MastError as error:
            return CaptureResult(missing_trace=TrialProblem.from_error(error, subject="The agent's export"))


def _build_error_response(request: web.BaseRequest, status: int, message: str) -> web.Response:
    """Build an OTLP error response. Its google.rpc.Status is encoded by hand to avoid a dependency."""
    if request.content_type != _PROTOBUF:
        return web.Response(status=status, body=json.dumps({"message": message}).encode(), content_type=_JSON)
    text = message.encode()[:_MAX_ONE_BYTE_LENGTH]
    return web.Response(status=status, body=b"\x12" + bytes([len(text)]) + text, content_type=_PROTOBUF)
