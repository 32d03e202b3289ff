import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mast_ci.parsing.json_schema import SchemaValidator, check_schema

ORDER = {
    "type": "object",
    "properties": {"items": {"type": "array", "items": {"$ref": "#/$defs/count"}}},
    "$defs": {"count": {"type": "integer"}},
}


def test_mismatch_message_includes_json_path():
    assert SchemaValidator(check_schema(ORDER)).find_violation({"items": [1]}) is None
    assert (
        SchemaValidator(ORDER).find_violation({"items": [1, "two"]})
        == "items[1]: 'two' is not of type 'integer'"
    )


def test_truncated_mismatch_message_keeps_error():
    message = SchemaValidator({"type": "integer"}).find_violation("x" * 10_000)
    assert len(message) < 250
    assert message.endswith("is not of type 'integer'")


def test_declared_schema_draft_is_used():
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", "maximum": 3, "exclusiveMaximum": True}
    assert SchemaValidator(check_schema(schema)).find_violation(3)


def test_self_referential_schema_reports_mismatch():
    assert "without end" in SchemaValidator(check_schema({"$ref": "#"})).find_violation(1)


@pytest.mark.parametrize("schema", ["object", {"type": "text"}, {"pattern": "("}, {"$ref": "#/$defs/gone"}])
def test_invalid_schema_is_rejected(schema):
    with pytest.raises(ValueError, match=r"JSON Schema|reference"):
        check_schema(schema)


def test_remote_reference_is_not_fetched():
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        schema = {"properties": {"a": {"$ref": f"http://127.0.0.1:{server.server_port}/a.json"}}}
        with pytest.raises(ValueError, match="never fetched"):
            check_schema(schema)
        assert "never fetched" in SchemaValidator(schema).find_violation({"a": 1})
        server.shutdown()
    assert requests == []
