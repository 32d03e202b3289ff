"""Time to a verdict: agents of real frameworks beside in-process tools, and a pull request that is blamed."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from measuring import Bench, Row

HERE = Path(__file__).parent
FRAMEWORKS = {"pydantic_ai": "pydantic-ai", "openai_agents": "OpenAI Agents SDK", "langgraph": "LangGraph"}
FRAMEWORK_PACKAGES = "pydantic-evals pydantic-ai-slim[openai] openai-agents langchain langchain-openai"
SCENARIO_COUNT, TRIAL_COUNT, JOB_COUNT, CALLS_PER_TRIAL, HUNK_COUNT = 20, 3, 16, 2, 20
SCENARIOS = [
    {
        "id": f"order-{number}",
        "input": f"Where is order A-{number}?",
        "expect": {"output_contains": "shipped"},
    }
    for number in range(SCENARIO_COUNT)
]


@contextmanager
def serve_model(latency: float, port: int = 0) -> Iterator[str]:
    """Yield the base URL of a model that responds after `latency` seconds."""
    command = [sys.executable, HERE / "slow_model.py", str(latency), str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def get_request_count(url: str) -> int:
    with urlopen(f"{url}/count") as response:
        return json.load(response)


def create_repository(directory: Path, agent: dict, files: dict[str, str], **settings: object) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    config = {"agent": agent | {"jobs": JOB_COUNT}, "trials": TRIAL_COUNT, "scenarios": SCENARIOS, **settings}
    for name, text in {"mast.yml": json.dumps(config), ".gitignore": "__pycache__\n", **files}.items():
        (directory / name).write_text(text)
    # With fixed dates the commit is that of an earlier run's baseline, which is then no change of the code.
    dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2026-01-01T00:00:00Z")
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
    for arguments in (["init", "-qb", "main"], ["add", "."], [*identity, "commit", "-qm", "Add the agent"]):
        subprocess.run(["git", *arguments], cwd=directory, env=os.environ | dates, check=True)
    return directory


class FrameworkWorkload:
    def __init__(self, bench: Bench, framework: str) -> None:
        self.bench = bench
        self.python = bench.create_environment("frameworks", *FRAMEWORK_PACKAGES.split()) / "bin/python"
        agent = {"python": f"on_{framework}:agent", "interpreter": [str(self.python)], "capture": "proxy"}
        files = {name: (HERE / "agents" / name).read_text() for name in ("desk.py", f"on_{framework}.py")}
        self.directory = create_repository(bench.work / framework, agent, files, reuse=True, control=True)
        self.baseline = bench.work / f"{framework}-baseline"
        # Responses are reused only for the same upstream URL, so the port lasts as long as the baseline.
        if not (port_file := bench.work / "port").exists():
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port_file.write_text(str(listener.getsockname()[1]))
        self.port = int(port_file.read_text())

    def build_command(self, url: str, *command: object) -> list[object]:
        return ["env", "-C", self.directory, f"OPENAI_BASE_URL={url}", "OPENAI_API_KEY=unused-key", *command]

    def build_peer_command(self, url: str) -> list[object]:
        return self.build_command(url, self.python, HERE / "pydantic_evals_suite.py")

    def build_run_command(self, url: str, *flags: object) -> list[object]:
        return self.build_command(url, self.bench.mast_ci, "run", "--against", "main", *flags)

    def build_live_command(self, url: str) -> list[object]:
        return self.build_run_command(url, "--live", "--out", self.baseline)

    def measure_documentation_change(self, url: str, title: str, peer, max_ratio: float) -> Row:
        (self.directory / "README.md").write_text("A change that the model cannot see.\n")
        request_count = get_request_count(url)
        command = self.build_run_command(url, "--baseline", self.baseline, "--out", self.bench.out)
        cost = self.bench.measure_command(*command)
        live_calls = (get_request_count(url) - request_count) / self.bench.run_count
        title = f"{title}, mast-ci, a change to the docs ({live_calls:g} live calls)"
        return Row(title, cost, peer, max_ratio, is_valid=live_calls <= CALLS_PER_TRIAL)


def measure_framework(bench: Bench, framework: str) -> list[Row]:
    workload, title = FrameworkWorkload(bench, framework), f"{FRAMEWORKS[framework]}, 1 s a call"
    with serve_model(1, workload.port) as url:
        peer, live = bench.measure_interleaved(
            workload.build_peer_command(url), workload.build_live_command(url)
        )
        assert get_request_count(url) == 2 * SCENARIO_COUNT * TRIAL_COUNT * CALLS_PER_TRIAL * bench.run_count
        return [
            Row(f"{title}, pydantic-evals", peer),
            Row(f"{title}, mast-ci, live", live, peer, 1.25),
            workload.measure_documentation_change(url, title, peer, 0.75),
        ]


def measure_slow_model(bench: Bench, framework: str) -> list[Row]:
    """The baseline is that of `measure_framework`, if it has run."""
    workload, title = FrameworkWorkload(bench, framework), f"{FRAMEWORKS[framework]}, 5 s a call"
    with serve_model(5, workload.port) as url:
        if not workload.baseline.exists():
            bench.measure_command(*workload.build_live_command(url))
        peer = bench.measure_command(*workload.build_peer_command(url))
        return [
            Row(f"{title}, pydantic-evals", peer),
            workload.measure_documentation_change(url, title, peer, 0.5),
        ]


def measure_node(bench: Bench) -> list[Row]:
    """Compare `agent.node` with the same trials in one process. It uses the packages of the tests."""
    packages = HERE.parents[1] / "tests/frameworks"
    if not (packages / "node_modules/ai").exists():
        subprocess.run(["npm", "install", "--silent"], cwd=packages, check=True)
    files = {name: (HERE / "agents" / name).read_text() for name in ("on_vercel.ts", "in_one_process.mjs")}
    files |= {"package.json": '{"type": "module"}', ".gitignore": "node_modules\n"}
    directory = create_repository(
        bench.work / "node", {"node": "on_vercel.ts:agent", "capture": "proxy"}, files
    )
    (directory / "node_modules").mkdir()
    for name in ("ai", "@ai-sdk", "zod"):
        (directory / "node_modules" / name).symlink_to(packages / "node_modules" / name)
    with serve_model(1) as url:
        prefix = ["env", "-C", directory, f"OPENAI_BASE_URL={url}", "OPENAI_API_KEY=unused-key"]
        peer, live = bench.measure_interleaved(
            [*prefix, "node", "in_one_process.mjs"], [*prefix, bench.mast_ci, "run", "--out", bench.out]
        )
        assert get_request_count(url) == 2 * SCENARIO_COUNT * TRIAL_COUNT * CALLS_PER_TRIAL * bench.run_count
    title = "Vercel AI SDK, 1 s a call"
    return [Row(f"{title}, one Node.js process", peer), Row(f"{title}, mast-ci, live", live, peer)]


def measure_inspect(bench: Bench) -> list[Row]:
    python = bench.create_environment("inspect", "inspect-ai", "openai") / "bin/python"
    workload = FrameworkWorkload(bench, "pydantic_ai")
    with serve_model(1) as url:
        cost = bench.measure_command(*workload.build_command(url, python, HERE / "inspect_suite.py"))
    return [Row("inspect-ai with its own agent loop, 1 s a call", cost)]


def measure_blame(bench: Bench) -> list[Row]:
    script = 'sleep 2\nif grep -q "breaks $MAST_SCENARIO$" prompt.md; then echo lost; else echo shipped; fi\n'
    lines = [f"line {number}" for number in range(3 * HUNK_COUNT)]
    files = {"agent.sh": script, "prompt.md": "\n".join(lines)}
    directory = create_repository(
        bench.work / "blame", {"command": "sh agent.sh"}, files, control={"blame": True}
    )
    command = ["env", "-C", directory, bench.mast_ci, "run", "--against", "main", "--out", bench.out]
    unchanged = bench.measure_command(*command)
    lines[::3] = [f"{line} edited" for line in lines[::3]]
    lines[39] += " breaks order-7"
    (directory / "prompt.md").write_text("\n".join(lines))
    blocked = bench.measure_command(*command, exit_code=1)
    [blame] = json.loads((bench.out / "results.json").read_text())["blame"]
    title = f"2 s agents, one scenario blocked and blamed among {HUNK_COUNT} hunks"
    return [
        Row("2 s agents, an unchanged pull request", unchanged),
        Row(title, blocked, unchanged, 2.5, is_valid=blame.get("line") == 40),
    ]
