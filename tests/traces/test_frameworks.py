"""Real frameworks run against a scripted model. MAST_CI_FRAMEWORKS lists the interpreters that have them."""

import os
import re
import subprocess
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path

import pytest

from mast_ci.evaluators.rules.registry import apply_rules
from mast_ci.traces.formats.otlp import decode_protobuf_request, parse_otlp_requests
from mast_ci.traces.formats.recording import parse_exchanges
from mast_ci.traces.reading import read_traces
from tests.support.command import ROOT
from tests.support.frameworks import find_python_with
from tests.traces.scripted_server import ANSWER, TURNS, serve_scripted_model

AGENTS = Path(__file__).parent / "agents"
MODULES = {
    **{name: name for name in ("openai", "anthropic", "langgraph", "pydantic_ai", "smolagents", "ag2")},
    **{"crewai": "crewai", "claude_agent_sdk": "claude_agent_sdk", "openai_agents": "agents"},
    **{"ag2_classic": "autogen", "autogen": "autogen_agentchat"},
    **{"inspect": "inspect_ai", "mini_swe_agent": "minisweagent"},
}
NO_TELEMETRY = {
    **dict.fromkeys(("CREWAI_DISABLE_TELEMETRY", "CREWAI_DISABLE_VERSION_CHECK"), "true"),
    **dict.fromkeys(("CREWAI_TRACING_ENABLED", "LANGSMITH_TRACING"), "false"),
    **dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "HF_HUB_OFFLINE"), "1"),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
WITHOUT_ERROR_FLAG = ("langgraph", "autogen", "pydantic_ai")


def run_agent(python, arguments, directory, **extra):
    """Run `python` with a clean environment and the loopback server as its proxy, so no request leaves the
    host.
    """
    with serve_scripted_model() as server:
        environment = NO_TELEMETRY | extra
        environment |= {"PATH": os.defpath, "HOME": str(directory), "MAST_WORKDIR": str(directory)}
        environment |= {"MAST_TRACE": str(directory / "trace"), "NO_PROXY": "127.0.0.1"}
        environment |= {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": "unused",
            "ANTHROPIC_API_KEY": "unused",
        }
        for name in ("ANTHROPIC_BASE_URL", "OTEL_EXPORTER_OTLP_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY"):
            environment[name] = server.url
        process = subprocess.run(
            [python, *arguments],
            cwd=directory,
            env=environment,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            timeout=240,
        )
    assert process.returncode == 0, process.stderr[-3000:]
    return server, process.stdout


def assert_matches_script(trace, *, shows_failure=True):
    calls = [step for step in trace.steps if step.kind == "tool" and "SUBMIT" not in step.call]
    assert len(calls) == sum(map(len, TURNS))
    # Where only the tools have spans, parallel calls are ordered by their nondeterministic start times.
    remaining = iter(calls)
    calls = [step for turn in TURNS for step in sorted(islice(remaining, len(turn)), key=attrgetter("call"))]
    for step, (name, order) in zip(calls, chain(*TURNS), strict=True):
        assert order in step.call and name in step.call
        if name == "issue_refund":
            assert step.failed or not shows_failure
        else:
            # smolagents drops the other results of a step in which one call failed.
            assert not step.failed and (order in step.content or (step.unanswered and step is calls[-1]))
    if shows_failure:
        assert {finding.mode for finding in apply_rules(trace).findings} == {"FM-1.3", "FM-3.3"}
    assert "Refund order A-1001" in trace.task and not trace.gaps


@pytest.mark.parametrize("framework", MODULES)
def test_saved_trace_and_recording_match_script(framework, tmp_path):
    script = AGENTS / f"with_{framework}.py"
    server, stdout = run_agent(
        find_python_with(MODULES[framework]), [script], tmp_path, OPENAI_AGENTS_DISABLE_TRACING="1"
    )

    [saved_trace] = read_traces(tmp_path / "trace")
    assert_matches_script(saved_trace)
    assert saved_trace.final.strip() == ANSWER
    assert_matches_script(
        parse_exchanges(server.exchanges), shows_failure=framework not in WITHOUT_ERROR_FLAG
    )
    if framework == "ag2_classic":
        (tmp_path / "console.log").write_text(stdout)
        assert_matches_script(*read_traces(tmp_path / "console.log"))


@pytest.mark.parametrize(
    ("framework", "instrumentors"),
    [
        ("openai", "openai"),
        ("openai_agents", "openai_agents"),
        ("openai_agents", "openai_agents openai"),
        ("langgraph", "langchain"),
        ("langgraph", "langchain openai"),
        ("pydantic_ai", "pydantic_ai"),
        ("pydantic_ai", "pydantic_ai openai"),
        ("smolagents", "smolagents"),
        ("smolagents", "smolagents openai"),
        ("autogen", "autogen_agentchat"),
        ("crewai", "crewai"),
        ("crewai", "crewai openai"),
    ],
)
def test_spans_match_script_with_any_number_of_instrumentors(framework, instrumentors, tmp_path):
    names = instrumentors.split()
    packages = [f"openinference.instrumentation.{name}" for name in names if name != "pydantic_ai"]
    python = find_python_with(MODULES[framework], "opentelemetry.exporter.otlp.proto.http", *packages)
    arguments = [AGENTS / "with_opentelemetry.py", AGENTS / f"with_{framework}.py", *names]
    server, _ = run_agent(python, arguments, tmp_path)

    [stdout] = read_traces(tmp_path / "trace")
    for trace in (stdout, parse_otlp_requests(map(decode_protobuf_request, server.otlp))):
        assert_matches_script(trace)
        assert trace.final == ANSWER
        assert trace.tokens in (None, 12 * len(server.exchanges))


def test_documented_snippets_occur_in_tested_scripts():
    scripts = [re.sub(r"(?m)^ +", "", path.read_text()) for path in AGENTS.glob("with_*.py")]
    section = (ROOT / "docs/traces.md").read_text().partition("## Saving a trace from your framework")[2]
    blocks = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert len(blocks) == len(scripts)
    for block in blocks:
        assert any(re.sub(r"(?m)^ +", "", block) in script for script in scripts), block
