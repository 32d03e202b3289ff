"""Times the whole mast-ci process against floors and peers, and exits 1 if a target is missed.

python benchmarks/speed [--work DIR] [--repeats 5] [--no-memory] [--no-install] [PART ...]

It installs mast-ci, the frameworks and the peers into environments under DIR. Run it on a quiet machine.
"""

import argparse
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from measuring import Bench, Row
from verdict import (
    FRAMEWORKS,
    get_request_count,
    measure_blame,
    measure_framework,
    measure_inspect,
    measure_node,
    measure_slow_model,
    serve_model,
)
from workload import write_traces

HERE = Path(__file__).parent
PEER = "pydantic-evals pydantic-ai-slim[openai]"
JUDGE_MEGABYTES = 120


def measure_judge(bench: Bench) -> list[Row]:
    return [
        *measure_judge_at_latency(bench, 0.2, max_cold_ratio=1.6, max_warm_ratio=0.45),
        *measure_judge_at_latency(bench, 2, max_cold_ratio=1.1),
    ]


def measure_judge_at_latency(
    bench: Bench, latency: float, max_cold_ratio: float, max_warm_ratio: float | None = None
) -> list[Row]:
    traces = write_traces(bench.work / "traces-200", count=200, kilobytes=20)
    peer_python = bench.create_environment("peer", *PEER.split()) / "bin/python"
    cache = bench.work / "cache"
    with serve_model(latency) as url:
        flags = ("--model", "any", "--base-url", url, "--concurrency", 16, "--cache-dir", cache)
        floor = bench.measure_command(sys.executable, HERE / "bare_client.py", traces, url)
        peer = bench.measure_command(peer_python, HERE / "pydantic_evals_client.py", traces, url)
        cold = bench.measure_mast_ci("judge", traces, *flags, before=lambda: shutil.rmtree(cache, True))
        sent = get_request_count(url)
        warm = bench.measure_mast_ci("judge", traces, *flags) if max_warm_ratio else None
        sent_when_warm = get_request_count(url) - sent
    assert sent == 3 * 200 * bench.run_count, "every client must send one request a trace"
    case = f"200 traces at {latency:g} s a call"
    rows = [
        Row(f"{case}, bare client (the floor)", floor),
        Row(f"{case}, pydantic-evals", peer, floor),
        Row(f"{case}, cold", cold, floor, min(max_cold_ratio, peer.seconds / floor.seconds), JUDGE_MEGABYTES),
    ]
    if warm:
        title = f"{case}, warm, {sent_when_warm} requests"
        rows.append(Row(title, warm, floor, max_warm_ratio, JUDGE_MEGABYTES, is_valid=not sent_when_warm))
    return rows


def measure_start(bench: Bench) -> list[Row]:
    floor = bench.measure_command(bench.installed / "bin/python", "-c", "import openai")
    return [
        Row("`import openai`", floor),
        Row("`--help`", bench.measure_mast_ci("--help"), floor, max_ratio=0.333),
    ]


def measure_rules(bench: Bench) -> list[Row]:
    def measure_traces(count: int, kilobytes: int):
        return bench.measure_mast_ci(
            "judge", write_traces(bench.work / f"traces-{count}-{kilobytes}", count, kilobytes)
        )

    few, short, long = measure_traces(1000, 20), measure_traces(1, 2000), measure_traces(1, 20_000)
    traces = write_traces(bench.work / "traces-10000-20", 10_000, 20)
    floor, many = bench.measure_interleaved(
        (sys.executable, HERE / "load_and_dump.py", traces, bench.out),
        (bench.installed / "bin/mast-ci", "judge", traces),
    )
    return [
        Row("10,000 traces, `json.load` and `json.dump`", floor),
        Row("10,000 traces, rules alone", many, floor, max_ratio=5, megabytes=300),
        Row("1,000 traces, rules alone", few),
        Row("10,000 against 1,000 traces", many, few, max_ratio=12),
        Row("One trace of 2 MB", short),
        Row("One trace of 20 MB against 2 MB", long, short, max_ratio=12),
    ]


def measure_runner(bench: Bench) -> list[Row]:
    """The floor starts the same command as the runner does."""
    # In its own directory, because `run` scans the agent's files for `--resume`.
    (suite := bench.work / "suite").mkdir(exist_ok=True)
    (suite / "agent.sh").write_text("sleep 0.2\necho done\n")
    scenarios = [{"id": f"scenario-{number}", "input": "Go"} for number in range(200)]
    config = {"agent": {"command": ["sh", "agent.sh"], "jobs": 16}, "trials": 1, "scenarios": scenarios}
    (suite / "mast.yml").write_text(json.dumps(config))
    floor = bench.measure_command("sh", "-c", "seq 200 | xargs -P16 -n1 sh suite/agent.sh")
    return [
        Row("200 agents, `xargs -P16`", floor),
        Row("200 agents, `run`", bench.measure_mast_ci("run", suite), floor, 1.4),
    ]


def measure_size(bench: Bench) -> list[Row]:
    (packages,) = bench.installed.glob("lib/*/site-packages")
    bundled = ("pip", "setuptools", "pkg_resources", "_distutils_hack")
    files = (file for file in packages.rglob("*") if file.is_file() and file.suffix != ".pyc")
    package_files = (
        file for file in files if file.relative_to(packages).parts[0].split("-")[0] not in bundled
    )
    megabytes = sum(file.stat().st_size for file in package_files) / 1e6
    return [Row(f"Installed: {megabytes:.0f} MB, of at most 80", None, is_valid=megabytes <= 80)]


def main() -> int:
    parts = {name: partial(measure_framework, framework=name) for name in FRAMEWORKS}
    parts |= {f"{name}_slow": partial(measure_slow_model, framework=name) for name in FRAMEWORKS}
    parts |= {
        part.__name__.removeprefix("measure_"): part
        for part in (
            measure_node,
            measure_inspect,
            measure_blame,
            measure_judge,
            measure_start,
            measure_rules,
            measure_runner,
            measure_size,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="all of them by default")
    parser.add_argument("--work", type=Path, help="keeps the environments and traces for the next run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-memory", action="store_true", help="skips the extra run that samples memory")
    parser.add_argument(
        "--no-install", action="store_true", help="uses the environments in --work as they are"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(
            (arguments.work or Path(scratch)).resolve(),
            arguments.repeats,
            not arguments.no_memory,
            not arguments.no_install,
        )
        print(Row.HEADER)
        rows = []
        for name in arguments.parts or parts:
            rows += (measured := parts[name](bench))
            print(*measured, sep="\n", flush=True)
    return int(not all(row.meets_target for row in rows))


sys.exit(main())
