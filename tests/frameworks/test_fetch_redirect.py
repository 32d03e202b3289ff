"""Node.js clients that read no base URL variable, whose `fetch` calls the proxy redirects."""

import json
import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from mast_ci.config.agent import AgentSettings
from mast_ci.proxy.capture import TraceCapture
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.capture import capture_agent
from tests.support.scripted_model import ScriptedModel, build_reply

DIRECTORY = Path(__file__).parent


def reply_with_both_calls(request):
    is_first_request = len(request.body.get("contents") or request.body["messages"]) == 1
    calls = [(name, {"order_id": "A-1001"}) for name in ("lookup_order", "issue_refund")]
    return build_reply(request, calls=calls) if is_first_request else build_reply(request, "Done.")


@pytest.mark.skipif(
    not (DIRECTORY / "node_modules/@ai-sdk/google").exists(), reason="needs `npm install` in tests/frameworks"
)
def test_denied_tool_is_not_run_by_clients_with_a_url_in_code():
    outputs = []
    with (
        ScriptedModel(reply_with_both_calls) as gemini,
        ScriptedModel(reply_with_both_calls) as ollama,
        closing(TraceCapture(AgentSettings(command="x", capture="proxy"), Redactor({}))) as proxy,
    ):
        urls = [server.url.removesuffix("/v1") for server in (gemini, ollama)]
        command = ["node", DIRECTORY / "agents/on_fixed_urls.mjs", *urls]
        result = capture_agent(
            proxy,
            lambda env: outputs.append(subprocess.check_output(command, env=env, timeout=60)),
            {"PATH": os.environ["PATH"], "GOOGLE_GEMINI_BASE_URL": urls[0], "OLLAMA_HOST": urls[1]},
            tools={"issue_refund": "deny"},
        )
    assert json.loads(outputs[0]) == {"gemini": ["lookup_order"], "ollama": ["lookup_order"]}
    assert (result.error, result.denied_tools) == (None, ["issue_refund"])
    assert [call.endpoint for call in result.exchanges] == [
        *["POST /v1beta/models/m:streamGenerateContent"] * 2,
        *["POST /api/chat"] * 2,
        "POST /v1beta/models/redirected:generateContent",
    ]
