"""The latency that the MCP proxy adds to a tool call, for each way of connecting.

    python -m benchmarks.mcp_overhead

Direct and proxied calls alternate, each on a connection that stays open. The server is the tests' own.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from http.client import HTTPConnection
from pathlib import Path
from threading import Event
from urllib.parse import urlsplit

from mast_ci.config.agent import AgentSettings
from mast_ci.config.mcp import McpDeclaration, McpServerSettings
from mast_ci.config.scenario import RunnableScenario
from mast_ci.proxy.capture import CaptureSpec, TraceCapture
from mast_ci.proxy.faults import FaultSampler
from mast_ci.proxy.mcp.proxy import McpSpec
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.command import ROOT
from tests.support.project import wait_until

CALL_COUNT = 500
LIMIT_MS = 5
SERVER_COMMAND = [sys.executable, "-S", str(ROOT / "tests" / "support" / "mcp_server.py")]
PARAMS = {"name": "lookup_order", "arguments": {"order_id": "x" * 2000}}
REQUEST = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": PARAMS}).encode()
SCENARIO = {"id": "one", "tools": {"delete_*": "deny"}, "faults": [{"tool": "issue_refund", "kind": "error"}]}

type Caller = Callable[[], bytes]


@contextmanager
def connect_stdio(command: list[str]) -> Iterator[Caller]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call_tool() -> bytes:
            assert process.stdin and process.stdout
            process.stdin.write(REQUEST + b"\n")
            process.stdin.flush()
            return process.stdout.readline()

        yield call_tool


@contextmanager
def connect_http(url: str) -> Iterator[Caller]:
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc)) as connection:

        def call_tool() -> bytes:
            connection.request("POST", parts.path, REQUEST, {"Content-Type": "application/json"})
            return connection.getresponse().read()

        yield call_tool


def measure_added_ms(direct: Caller, proxied: Caller) -> list[float]:
    def measure_ms(call_tool: Caller) -> float:
        start_time = time.perf_counter()
        assert b"lookup_order xxx" in call_tool()
        return 1000 * (time.perf_counter() - start_time)

    return [measure_ms(proxied) - measure_ms(direct) for _ in range(CALL_COUNT + 1)][1:]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def compare_connections(environment: dict[str, str], server_url: str) -> float:
    """Print the added latency of each way of connecting, and return the largest median."""
    relay = json.loads(Path(environment["MAST_MCP_CONFIG"]).read_text())["mcpServers"]["local"]
    connections = {
        "stdio to stdio": (connect_stdio(SERVER_COMMAND), connect_stdio([relay["command"], *relay["args"]])),
        "HTTP to stdio": (connect_stdio(SERVER_COMMAND), connect_http(environment["MAST_MCP_LOCAL_URL"])),
        "HTTP to HTTP": (connect_http(server_url), connect_http(environment["MAST_MCP_REMOTE_URL"])),
    }
    medians = []
    for name, (direct, proxied) in connections.items():
        with direct as call_directly, proxied as call_through_proxy:
            added = measure_added_ms(call_directly, call_through_proxy)
        medians.append(statistics.median(added))
        percentile_95 = statistics.quantiles(added, n=20)[-1]
        print(f"{name}: median {medians[-1]:.2f} ms, 95th percentile {percentile_95:.2f} ms")
    return max(medians)


def main() -> int:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["MAST_WORKDIR"] = str(directory)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        server = stack.enter_context(
            subprocess.Popen([*SERVER_COMMAND, str(port)], stderr=subprocess.DEVNULL)
        )
        stack.callback(server.kill)
        wait_until(lambda: is_listening(port))
        url = f"http://127.0.0.1:{port}/mcp"
        servers = {"local": McpServerSettings(command=SERVER_COMMAND), "remote": McpServerSettings(url=url)}
        mcp = McpSpec(McpDeclaration(servers), ROOT, None, directory / "mcp", os.environ, nullcontext)
        scenario = RunnableScenario.model_validate(SCENARIO)
        spec = CaptureSpec(scenario, FaultSampler("one", 1, 0), ROOT, os.environ, 600, Event(), mcp=mcp)
        capture = stack.enter_context(closing(TraceCapture(AgentSettings(command="true"), Redactor({}))))
        largest_median, result = capture.capture_run(
            spec, lambda environment: compare_connections(environment, url)
        )
    assert len(result.mcp_calls) == 3 * (CALL_COUNT + 1)
    return int(largest_median > LIMIT_MS)


if __name__ == "__main__":
    sys.exit(main())
