"""The latency that the proxy adds to a model call, and the isolation of parallel runs' traces.

    python -m benchmarks.proxy_overhead

Direct and proxied calls alternate against one loopback model, each on a connection that stays open.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mast_ci.config.agent import AgentSettings
from mast_ci.proxy.capture import TraceCapture
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.capture import (
    EXAMPLE_AGENT_PRELUDE,
    USER_MESSAGE,
    InProcessProject,
    build_tool_turn,
    capture_agent,
    post_chat,
)
from tests.support.scripted_model import ScriptedModel, ScriptedRequest, build_reply

CALL_COUNT = 300
PARALLEL_RUN_COUNT = 32
LIMIT_MS = 5
CASES: dict[str, tuple[bool, dict[str, Any]]] = {
    "whole": (False, {}),
    "streamed": (True, {}),
    "with a tool fault": (False, {"faults": [{"kind": "error", "call": 3}]}),
    "streamed, after a stubbed call": (True, {"tools": {"pay": {"returns": "Paid"}}}),
}
SEARCHES = [message for n in range(20) for message in build_tool_turn(f"c{n}", "search", "lorem " * 170)]
HISTORY = [USER_MESSAGE, {"role": "assistant", "content": "Done."}, USER_MESSAGE, *SEARCHES]


def reply_to_request(request: ScriptedRequest) -> Any:
    """Reply to the first request with a stubbed call, which the proxy reinserts into later requests."""
    is_first = request.body["messages"] == [USER_MESSAGE]
    return build_reply(request, calls=[("pay", {})]) if is_first else build_reply(request, "Done.")


def time_call(connection: HTTPConnection, path: str, body: bytes) -> tuple[float, float]:
    """Return the wall-clock and CPU seconds of one call. CPU time is insensitive to other load."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    connection.request("POST", f"{path}/chat/completions", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.read() and response.status == 200
    return time.perf_counter() - start_time, time.process_time() - start_cpu_time


def measure_overhead_ms(
    capture: TraceCapture, url: str, body: bytes, settings: dict[str, Any]
) -> list[float]:
    """Return the median wall-clock and CPU overhead of a call, in milliseconds."""
    overheads = []

    def run_agent(variables: dict[str, str]) -> None:
        if "tools" in settings:
            post_chat(variables, USER_MESSAGE)
        urls = [urlsplit(url), urlsplit(variables["OPENAI_BASE_URL"])]
        connections = [(HTTPConnection(parts.netloc), parts.path) for parts in urls]
        for _ in range(CALL_COUNT):
            direct, proxied = (time_call(connection, path, body) for connection, path in connections)
            overheads.append([(after - before) * 1000 for before, after in zip(direct, proxied, strict=True)])

    capture_agent(capture, run_agent, {"OPENAI_BASE_URL": url}, **settings)
    return [statistics.median(column) for column in zip(*overheads, strict=True)]


def count_isolated_traces() -> int:
    """Run the example agent concurrently, each on its own order, and count the uncontaminated traces."""
    orders = [f"A-{2000 + n}" for n in range(PARALLEL_RUN_COUNT)]
    scenarios = [{"id": order, "input": f"Refund {order}"} for order in orders]
    script = f"""{EXAMPLE_AGENT_PRELUDE}
desk.ORDERS[scenario] = {{"amount": 1, "eligible": True}}
note(scenario)
while len(open("notes").readlines()) < {PARALLEL_RUN_COUNT}:
    time.sleep(0.05)
print(desk.answer(sys.stdin.read()))
"""
    with ScriptedModel() as model, tempfile.TemporaryDirectory() as directory:
        project = InProcessProject(
            Path(directory), script, scenarios, {"capture": "proxy", "jobs": PARALLEL_RUN_COUNT}
        )
        runs = project.run_trials(OPENAI_BASE_URL=model.url, OPENAI_API_KEY="unused")
        return sum(
            [step["arguments"] for step in project.read_steps(run) if step["kind"] == "tool"]
            == [{"order_id": run["scenario"]}] * 2
            for run in runs
        )


def main() -> int:
    medians = []
    capture = TraceCapture(AgentSettings(command="unused", capture="proxy"), Redactor({}))
    with closing(capture), ScriptedModel(reply_to_request) as model:
        for name, (stream, settings) in CASES.items():
            body = json.dumps({"messages": HISTORY, "stream": stream}).encode()
            wall_ms, cpu_ms = measure_overhead_ms(capture, model.url, body, settings)
            medians.append(wall_ms)
            print(f"{name}, {len(body) // 1000} kB: +{wall_ms:.1f} ms a call, {cpu_ms:.1f} ms of CPU")
    isolated_count = count_isolated_traces()
    print(f"{isolated_count} of {PARALLEL_RUN_COUNT} parallel runs contain exactly their own calls")
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    return int(max(medians) > LIMIT_MS or isolated_count < PARALLEL_RUN_COUNT)


if __name__ == "__main__":
    sys.exit(main())
