import gzip
import json

import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import ParseDict
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from mast_ci.proxy import server
from tests.support.capture import capture_agent, open_response, send_request

IDS = {"traceId": "ab" * 16, "spanId": "cd" * 8}


def build_attributes(values):
    return [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]


SPAN = IDS | {"name": "chat m", "attributes": build_attributes({"gen_ai.operation.name": "chat"})}
LOG = IDS | {
    "eventName": "gen_ai.user.message",
    "body": {"kvlistValue": {"values": build_attributes({"content": "Hello"})}},
}
SPANS = {"resourceSpans": [{"scopeSpans": [{"spans": [SPAN]}]}]}
LOGS = {"resourceLogs": [{"scopeLogs": [{"logRecords": [LOG]}]}]}


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("content_type", ["application/json", "application/x-protobuf"])
def test_spans_and_log_events_are_joined(receiver, content_type, is_compressed):
    def run_agent(env):
        exports = (("TRACES", SPANS, ExportTraceServiceRequest()), ("LOGS", LOGS, ExportLogsServiceRequest()))
        for signal, data, message in exports:
            body = (
                json.dumps(data).encode()
                if "json" in content_type
                else ParseDict(data, message).SerializeToString()
            )
            headers = {"Content-Type": content_type} | ({"Content-Encoding": "gzip"} if is_compressed else {})
            url = env[f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"]
            assert send_request(url, gzip.compress(body) if is_compressed else body, headers) == (
                200,
                {} if "json" in content_type else "",
            )
        assert send_request(env["OTEL_EXPORTER_OTLP_ENDPOINT"] + "/v1/metrics", {})[0] == 200

    assert capture_agent(receiver, run_agent, {}).trace.task == "Hello"


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b"[1]", {}),
        (b"\xff", {"Content-Type": "application/x-protobuf"}),
        (b"x" * 30, {"Content-Encoding": "gzip"}),
    ],
)
def test_invalid_export_is_rejected_without_a_partial_trace(receiver, body, headers):
    def run_agent(env):
        send_request(env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"], SPANS)
        assert send_request(env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"], body, headers)[0] == 400

    assert "cannot be read as OTLP" in capture_agent(receiver, run_agent, {}).error.message


@pytest.mark.parametrize("content_type", ["application/json", "application/x-protobuf"])
@pytest.mark.parametrize(
    ("path", "body", "status", "expected_text"),
    [
        ("/v1/traces", b"\xff", 400, "not an OTLP export"),
        ("/v1/profiles", b"", 404, "/v1/traces"),
        ("/v1/logs", b" " * 101, 413, "larger than the limit"),
    ],
)
def test_error_response_uses_the_request_content_type(
    receiver, monkeypatch, content_type, path, body, status, expected_text
):
    monkeypatch.setattr(server, "MAX_BODY_BYTES", 100)

    def run_agent(env):
        with open_response(
            env["OTEL_EXPORTER_OTLP_ENDPOINT"] + path, body, {"Content-Type": content_type}
        ) as response:
            assert (response.status, response.getheader("Content-Type")) == (status, content_type)
            data = response.read()
        if "json" in content_type:
            assert expected_text in json.loads(data)["message"]
        else:
            [message] = UnknownFieldSet(Empty.FromString(data))
            assert message.field_number == 2 and expected_text in message.data.decode()

    capture_agent(receiver, run_agent, {})


def test_unsupported_content_type_is_rejected_without_a_partial_trace(receiver):
    def run_agent(env):
        send_request(env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"], SPANS)
        send_request(env["OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"], LOGS)
        assert (
            send_request(env["OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"], LOGS, {"Content-Type": "text/plain"})[0]
            == 415
        )

    assert "cannot be read as OTLP" in capture_agent(receiver, run_agent, {}).error.message


def test_missing_trace_reports_its_likely_cause(receiver):
    assert "opentelemetry-instrument" in capture_agent(receiver, len, {}).missing_trace.message
    assert (
        "Unset OPENAI_AGENTS_DISABLE"
        in capture_agent(receiver, len, {"OPENAI_AGENTS_DISABLE_TRACING": "1"}).missing_trace.message
    )
    capture = capture_agent(
        receiver, lambda env: send_request(env["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"], SPANS), {}
    )
    assert "content" in capture.missing_trace.message


def test_exporter_settings_are_overridden_and_conventions_are_preserved(receiver):
    content, environment = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", {}
    capture_agent(
        receiver, environment.update, {content: "true", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}
    )
    assert environment["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] == "http/protobuf"
    assert environment[content] == "true" and "OTEL_SEMCONV_STABILITY_OPT_IN" not in environment
    capture_agent(receiver, environment.update, {})
    assert environment[content] == "span_only"
