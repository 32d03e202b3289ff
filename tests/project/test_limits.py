"""Input past each limit of docs/trust.md, through the real command, under a cap on memory and CPU time."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import pytest

from mast_ci.ci.artifacts import build_artifact_name
from mast_ci.files import MIB
from tests.support.command import MAST_CI, ROOT, build_clean_environment
from tests.support.github_server import GitHubServer
from tests.support.platform_server import PlatformServer, ServerResponse
from tests.support.project import Project

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")

RESOURCE_LIMITS = "ulimit -d 500000; ulimit -t 20"
GZIP = {"Content-Encoding": "gzip"}
DEEP = "[" * 100_000
EXAMPLE = ROOT / "examples/refund-desk"


@pytest.fixture
def run_with_limits(tmp_path):
    def run(*arguments, exits, **env):
        process = subprocess.run(
            ["sh", "-c", f'{RESOURCE_LIMITS}; exec "$@"', "sh", *MAST_CI, *map(str, arguments)],
            cwd=tmp_path,
            env=build_clean_environment(**env),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert process.returncode == exits and "Traceback" not in process.stderr, process
        return process.stdout + process.stderr

    return run


def write_sparse_file(file):
    """8 GiB that take no room on disk."""
    with file.open("wb") as stream:
        stream.write(b"# You are a helpful agent.\n" * 1000)
        stream.truncate(8192 * MIB)


def make_gzip_bomb(mebibytes):
    """Gzip members may follow one another, so one small member is packed and repeated."""
    return gzip.compress(b" " * MIB) * mebibytes


def make_alias_bomb(leaf, levels):
    lists = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, levels + 1))
    return "\n".join([f"a0: &a0 {leaf}", *lists])


def get_problems(directory):
    runs = json.loads((directory / "mast-results/results.json").read_text())["runs"]
    assert {run["outcome"] for run in runs} == {"error"}
    return {run["scenario"]: run["problem"] for run in runs}


@pytest.mark.parametrize(
    ("name", "arguments", "mebibytes"),
    [
        ("mast.yml", ["run"], 16),
        ("results.json", ["gate", "results.json"], 256),
        ("labels.csv", ["calibrate", "labels.csv"], 64),
        ("prompt.md", ["spec", "prompt.md"], 4),
        ("replies.jsonl", ["run", EXAMPLE, "--model", "any", "--batch-in", "replies.jsonl"], 256),
    ],
)
def test_oversized_file_is_rejected_without_reading(run_with_limits, tmp_path, name, arguments, mebibytes):
    write_sparse_file(tmp_path / name)
    assert f"{name}: is larger than the limit of {mebibytes} MiB" in run_with_limits(*arguments, exits=2)


@pytest.mark.parametrize(
    ("name", "text", "arguments", "message"),
    [
        ("mast.yml", "[" * 65 + "]" * 65, ["run"], "nests deeper than 64 levels"),
        ("mast.yml", make_alias_bomb("x", 12), ["run"], "more than 1,000,000 values"),
        ("own.yml", make_alias_bomb("x" * 100_000, 5), ["run", EXAMPLE, "--policy", "own.yml"], "or 64 MiB"),
        ("results.json", DEEP, ["gate", "results.json"], "cannot be read as JSON"),
    ],
    ids=["yaml-depth", "yaml-values", "yaml-text", "json-depth"],
)
def test_small_file_that_expands_past_a_limit_is_rejected(
    run_with_limits, tmp_path, name, text, arguments, message
):
    (tmp_path / name).write_text(text)
    assert message in run_with_limits(*arguments, exits=2)


def test_a_trace_past_a_limit_is_an_error_of_that_run(run_with_limits, tmp_path):
    (directory := tmp_path / "traces").mkdir()
    write_sparse_file(directory / "huge.json")
    (directory / "bomb.json.gz").write_bytes(make_gzip_bomb(4096))
    (directory / "deep.json").write_text(DEEP)
    call = {"kind": "tool", "name": "f", "arguments": json.loads("[" * 101 + "]" * 101)}
    (directory / "arguments.json").write_text(json.dumps({"version": 1, "steps": [call]}))
    run_with_limits("judge", "traces", exits=3)
    problems = get_problems(tmp_path)
    assert "larger than the limit of 256 MiB" in problems["huge"]
    assert "exceeds the limit of 256 MiB when decompressed" in problems["bomb"]
    assert all("deeper than the limit of 100 levels" in problems[name] for name in ("deep", "arguments"))


def test_output_past_the_limit_is_an_error(run_with_limits, tmp_path):
    Project(tmp_path, "for _ in range(9): os.write(1, b'x' * 2**20)")
    run_with_limits("run", exits=3)
    assert "output is larger than 8 MiB" in get_problems(tmp_path)["one"]


POSTING_AGENT = """
import contextlib, urllib.request
variable, path, times = sys.stdin.read().split()
headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
request = urllib.request.Request(os.environ[variable] + path, pathlib.Path(scenario).read_bytes(), headers)
for _ in range(int(times)):
    with contextlib.suppress(OSError):
        urllib.request.urlopen(request).read()
"""


def test_otlp_bodies_are_limited_one_by_one_and_in_all(run_with_limits, tmp_path):
    (tmp_path / "body").write_bytes(gzip.compress(b" " * 65 * MIB, 1))
    (tmp_path / "run").write_bytes(gzip.compress(b" " * 16 * MIB, 1))
    scenarios = [
        {"id": "body", "input": "OTEL_EXPORTER_OTLP_ENDPOINT /v1/traces 1"},
        {"id": "run", "input": "OTEL_EXPORTER_OTLP_ENDPOINT /v1/metrics 33"},
    ]
    Project(tmp_path, POSTING_AGENT, scenarios, {"capture": "otlp"})
    run_with_limits("run", exits=3)
    problems = get_problems(tmp_path)
    assert "limit of 64 MiB" in problems["body"] and "limit of 512 MiB" in problems["run"]


@pytest.fixture
def gzip_bomb_server():
    """Answers anything with a small body that unpacks to 1 GiB."""
    with PlatformServer() as server:
        server.inject_fault(".", ServerResponse(200, make_gzip_bomb(1024), GZIP))
        yield server


def test_the_proxy_limits_requests_and_answers(run_with_limits, tmp_path, gzip_bomb_server):
    (tmp_path / "request").write_bytes(gzip.compress(b" " * 65 * MIB, 1))
    (tmp_path / "answer").write_bytes(gzip.compress(b'{"messages": [{"role": "user", "content": "hi"}]}'))
    scenarios = [{"id": id, "input": "OPENAI_BASE_URL /chat/completions 1"} for id in ("request", "answer")]
    Project(tmp_path, POSTING_AGENT, scenarios, {"capture": "proxy"})
    run_with_limits(
        "run", exits=3, OPENAI_BASE_URL=f"{gzip_bomb_server.url}/v1", OPENAI_API_KEY="placeholder"
    )
    problems = get_problems(tmp_path)
    assert "limit of 64 MiB" in problems["request"] and "limit of 64 MiB" in problems["answer"]


def test_the_reply_of_an_http_agent_is_limited(run_with_limits, tmp_path, gzip_bomb_server):
    Project(tmp_path, "", agent={"command": None, "url": f"{gzip_bomb_server.url}/ask"})
    run_with_limits("run", exits=3)
    assert "sent more than 64 MiB" in get_problems(tmp_path)["one"]


def make_archive(files, size):
    """An archive whose index lists that many files of that size."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("results.json", "{}")
        packed.filelist[0].file_size = size
        packed.filelist *= files
    return archive.getvalue()


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (lambda: bytes(513 * MIB), "larger than the limit of 512 MiB"),
        (lambda: make_archive(3, 1024 * MIB), "more than the limit of 2048 MiB"),
        (lambda: make_archive(100_001, 2), "more than the limit of 100,000 files"),
    ],
    ids=["packed", "unpacked", "files"],
)
def test_an_artifact_past_a_limit_leaves_the_baseline_unavailable(
    run_with_limits, tmp_path, archive, message
):
    with GitHubServer() as github:
        github.add_artifact(
            github.add_run("push", github.main), build_artifact_name("baseline", None), archive()
        )
        environment = github.create_pull_request_event(github.open_pull_request()).build_environment(tmp_path)
        assert message in run_with_limits("baseline", "--out", "base", exits=0, **environment)
    assert json.loads((tmp_path / "base/origin.json").read_text())["status"] == "unavailable"
