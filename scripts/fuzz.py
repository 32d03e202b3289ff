"""Feeds mutated files to a reader, and passes accepted input on to the gate and the reports.

    python scripts/fuzz.py traces --seconds 150 [--seed 1] [DIRECTORY ...]

The samples are the project's examples, policies and the docs' code blocks, and the files in any DIRECTORY.
A crash is an exception other than MastError, a hang, or running out of memory.
"""

import argparse
import copy
import io
import json
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from mast_ci.config.contract import Contract
from mast_ci.config.criteria import GradingCriteria
from mast_ci.config.judge import JudgeSettings
from mast_ci.config.loader import load_settings, load_suite
from mast_ci.config.policy_file import load_policy, load_stored_policy
from mast_ci.errors import MastError
from mast_ci.evaluators.contracts.evaluator import check_contract
from mast_ci.evaluators.grader import Grader
from mast_ci.files import MIB
from mast_ci.pipeline import spec_review
from mast_ci.pipeline.job import JobContext
from mast_ci.pipeline.trace_files import TraceSelection, judge_trace_files
from mast_ci.reports.annotations import render_annotations
from mast_ci.reports.spec.terminal import print_review
from mast_ci.reports.terminal import print_summary
from mast_ci.results.baselines import Baseline
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Attempt, Run
from mast_ci.results.spec import SpecResults
from mast_ci.results.store import find_stored_trace, read_results, read_results_or_review
from mast_ci.spec.definitions import DefinitionQuery, read_definitions
from mast_ci.traces.reading import read_traces
from mast_ci.traces.redaction.redactor import Redactor

ROOT = Path(__file__).resolve().parents[1]
MAX_SAMPLE_BYTES = 100_000
ROUNDS = 12
MAX_CPU_SECONDS = 5
MAX_MEMORY = 1024 * MIB

NUMBERS = [0, 1, -1, 0.5, -0.5, 1e-320, 2**31, 2**63, 10**30, 10**400, 1e308, float("inf"), float("nan")]
WORDS = [
    "",
    " ",
    "\0",
    "\ud800",
    "\x1b[31m",
    "²",
    "İß",
    "(",
    "[",
    "*",
    "{{",
    "%s",
    "a\nb",
    "100%",
    "0%",
    "FM-3.3",
]
DATES = ["0001-01-01", "9999-12-31", "2026-02-30", "0001-01-01T00:00:00+23:00"]
LONG = ["a" * 30_000, "a " * 15_000, "9" * 5000, "[" * 3000, "\n" * 10_000, "a{99999999999}"]
SHAPES: list[Any] = [
    None,
    True,
    False,
    [],
    {},
    [None],
    [[]],
    [{}],
    {"": None},
    json.loads("[" * 55 + "]" * 55),
]
TEXTS = [*WORDS, *DATES, *LONG]
EDGE_CASE_VALUES: list[Any] = [*NUMBERS, *TEXTS, *SHAPES * 2]

MAST_YML = {"agent": {"command": "true", "capture": "proxy"}, "scenarios": [{"id": "one"}]}
STEPS: list[dict[str, Any]] = [
    {"kind": "tool", "name": "issue_refund", "arguments": {"order": 1}, "content": "down", "failed": True},
    {"kind": "message", "role": "assistant", "content": "Your refund has been issued."},
]
TRACE, RESULTS, OUT = Path("runs/17.json"), Path("made/run/results.json"), Path("out")


def create_job(policy: str = "strict", out: Path = OUT) -> JobContext:
    redactor = Redactor({"API_KEY": "not-a-real-key-0123"})
    return JobContext(out, load_policy(policy, Path()), Baseline(), Grader(JudgeSettings(), None, redactor))


def grade_attempt(job: JobContext, attempt: Attempt, criteria: GradingCriteria) -> Run:
    assessed = job.offline_grader.evaluate_and_store(
        attempt, read_traces(TRACE)[0], criteria, attempt.scenario
    )
    return job.grader.grade_attempt(assessed, criteria, job.output_directory).result()


def write_reports(results: Results | SpecResults, job: JobContext) -> None:
    if isinstance(results, SpecResults):
        print_review(spec_review.finalize_review(results, job), job.output_directory)
    else:
        report = job.finalize_results(results)
        results = report.results
        print_summary(report)
        render_annotations(report)
    try:
        read_results_or_review(job.output_directory)
        for run in results.runs if isinstance(results, Results) else ():
            if file := find_stored_trace(job.output_directory, run):
                read_traces(file)
    except MastError as error:
        raise AssertionError(f"what was written cannot be read back: {error}") from error


def exercise_traces(file: Path) -> None:
    for trace in read_traces(file):
        check_contract(Contract(valid_calls=True, max_repeats=1), trace)
    job = create_job()
    results, job = judge_trace_files(TraceSelection([file]), load_settings(None), job)
    results.runs = [run.model_copy(update={"outcome": "failed"}) for run in results.runs]
    write_reports(results, job)


def exercise_labels(file: Path) -> None:
    job = create_job()
    write_reports(*judge_trace_files(TraceSelection([TRACE], outcomes=file), load_settings(None), job))


def exercise_policy(file: Path) -> None:
    job = create_job(str(file))
    job = replace(job, baseline=Baseline([read_results(RESULTS)]))
    write_reports(read_results(RESULTS), job)
    load_stored_policy(read_results(OUT).policy, OUT)


def exercise_config(file: Path) -> None:
    suite, job = load_suite(file), create_job()
    suite.load_policy(None)
    suite.get_template_directory()
    runs = [
        grade_attempt(job, Attempt(scenario=loaded.scenario.id, trial=1, ending="finished"), loaded.criteria)
        for loaded in suite.scenarios
    ]
    write_reports(Results.from_runs(runs), job)


def exercise_results(file: Path) -> None:
    mutated, job = read_results_or_review(file), create_job()
    if isinstance(mutated, Results):
        job = replace(job, baseline=Baseline([mutated]))
        write_reports(read_results(RESULTS), job)
        job = replace(job, baseline=Baseline([read_results(RESULTS)]))
    job = replace(job, policy=load_stored_policy(mutated.policy, file))
    write_reports(mutated, job)


def exercise_spec(file: Path) -> None:
    job = create_job()
    write_reports(spec_review.review_definitions(read_definitions(DefinitionQuery([file])), job), job)


TARGETS: dict[str, tuple[Callable[[Path], None], str]] = {
    "traces": (exercise_traces, r"\.(jsonl?|traj|txt|log|pb|gz)$"),
    "labels": (exercise_labels, r"\.(csv|jsonl?)$"),
    "policy": (exercise_policy, r"\.ya?ml$"),
    "config": (exercise_config, r"\.ya?ml$"),
    "results": (exercise_results, r"results\.json$"),
    "spec": (exercise_spec, r"\.(ya?ml|json|md|py|txt)$"),
}


def write_samples(directories: list[Path]) -> None:
    """Copy the samples to the current directory, so that references between the files still resolve."""
    for number, directory in enumerate([ROOT / "examples", ROOT / "policies", *directories]):
        shutil.copytree(directory, f"given{number}", copy_function=shutil.copyfile)
    pages = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    for number, (kind, text) in enumerate(re.findall(r"(?ms)^```(yaml|json|csv)\n(.*?)^```", pages)):
        Path(f"block{number}.{kind}").write_text(text)
        with suppress(yaml.YAMLError, TypeError):
            Path(f"block{number}.mast.yml").write_text(yaml.safe_dump(MAST_YML | yaml.safe_load(text)))
    TRACE.parent.mkdir()
    TRACE.write_text(json.dumps({"version": 1, "steps": STEPS, "final": STEPS[-1]["content"]}))
    job = create_job(out=RESULTS.parent)
    judged, job = judge_trace_files(TraceSelection([TRACE]), load_settings(None), job)
    for trial, ending in enumerate(("crashed", "finished", "untried"), 2):
        attempt = Attempt.model_validate({"scenario": "17", "trial": trial, "ending": ending, "seconds": 1})
        contract = Contract.model_validate({"never_call": "issue_refund"} if ending == "crashed" else {})
        judged.runs.append(grade_attempt(job, attempt, GradingCriteria(contract=contract)))
    # Includes every default value, so that each field can be mutated.
    RESULTS.write_text(job.finalize_results(judged).results.model_dump_json())
    job = create_job(out=Path("made/spec"))
    spec_review.finalize_review(
        spec_review.review_definitions(read_definitions(DefinitionQuery([Path("given0/spec")])), job), job
    )


def iter_slots(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iter_slots(value[key])


def mutate_value(data: Any, rng: random.Random) -> Any:
    root = [data]
    for _ in range(rng.choice((1, 1, 2, 4))):
        slots = list(iter_slots(root))
        (parent, key), (donor, name) = rng.choice(slots), rng.choice(slots)
        value, other, edge_case = (
            parent[key],
            copy.deepcopy(donor[name]),
            copy.deepcopy(rng.choice(EDGE_CASE_VALUES)),
        )
        operation = rng.randrange(8)
        if operation == 0 and parent is not root:
            del parent[key]
        elif operation == 1 and isinstance(parent, dict):
            parent[rng.choice([name, *WORDS])] = rng.choice([other, edge_case])
        elif operation < 6 and isinstance(value, str):
            parent[key] = rng.choice([mutate_text(value, rng), rng.choice(TEXTS)])
        elif operation < 6 and isinstance(value, int | float):
            parent[key] = rng.choice(NUMBERS)
        else:
            parent[key] = rng.choice(
                [
                    edge_case,
                    edge_case,
                    edge_case,
                    other,
                    [value, other],
                    json.dumps(value, default=str, skipkeys=True),
                ]
            )
    return root[0]


def mutate_text(text: str, rng: random.Random) -> str:
    """Mutate `text` as JSON if it parses, and otherwise by line, quoted string or word."""
    with suppress(ValueError, RecursionError):
        return json.dumps(mutate_value(json.loads(text), rng))
    parts = re.split(rng.choice((r"(\n)", r'("[^"\n]*")', r"(\w+)")), text)
    for _ in range(rng.choice((1, 1, 2, 4))):
        index, edge_case = rng.randrange(len(parts)), rng.choice(EDGE_CASE_VALUES)
        parts[index] = rng.choice(["", parts[index] * 3, rng.choice(parts), str(edge_case), repr(edge_case)])
    return "".join(parts)


def mutate_file(file: Path, rng: random.Random) -> bytes:
    data = file.read_bytes()
    if data and rng.random() < 0.05:
        cut = rng.randrange(len(data))
        return data[:cut] + rng.choice([b"", rng.randbytes(2) + data[cut + 2 :]])
    text = data.decode(errors="surrogateescape")
    with suppress(ValueError, yaml.YAMLError):
        if file.suffix == ".jsonl":
            rows = mutate_value([json.loads(line) for line in text.splitlines()], rng)
            return "\n".join(map(json.dumps, rows if isinstance(rows, list) else [rows])).encode()
        if file.suffix in (".yml", ".yaml") and rng.random() < 0.8:
            value = mutate_value(yaml.load(text, yaml.CSafeLoader), rng)
            return yaml.dump(value, Dumper=yaml.CSafeDumper).encode()
    return mutate_text(text, rng).encode(errors="backslashreplace")


class CpuTimeout(BaseException):
    """Derives from BaseException, so that no handler in a reader catches it."""


def raise_cpu_timeout(*_: object) -> None:
    raise CpuTimeout(f"more than {MAX_CPU_SECONDS} s of CPU time")


def run_target(target: Callable[[Path], None], file: Path) -> BaseException | None:
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
            target(file)
    except (Exception, CpuTimeout) as error:
        return error.__cause__ if isinstance(error.__cause__, MemoryError) else error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def get_crash_signature(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    last = next((frame for frame in reversed(frames) if "mast_ci" in frame.filename), frames[-1])
    return f"{type(error).__name__} at {last.filename}:{last.lineno}"


def iter_outcomes(
    target: Callable[[Path], None], file: Path, rng: random.Random
) -> Iterator[BaseException | None]:
    """Yield the error, if any, of each round. Accepted mutations accumulate across rounds."""
    original = accepted_content = file.read_bytes()
    for _ in range(ROUNDS):
        file.write_bytes(mutated := mutate_file(file, rng))
        yield (error := run_target(target, file))
        accepted_content = accepted_content if error or len(mutated) > MAX_SAMPLE_BYTES else mutated
        file.write_bytes(accepted_content)
    file.write_bytes(original)


def fuzz_target(name: str, seconds: float, rng: random.Random) -> int:
    """Return the number of distinct crashes, and save the first input of each beside its sample."""
    target, pattern = TARGETS[name]
    files = [file for file in sorted(Path().rglob("*")) if re.search(pattern, file.name)]
    small = [file for file in files if file.stat().st_size <= MAX_SAMPLE_BYTES]
    samples = [file for file in small if not isinstance(run_target(target, file), MastError)]
    signatures: set[str] = set()
    executions = accepted = 0
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        file = rng.choice(samples)
        for error in iter_outcomes(target, file, rng):
            executions += 1
            accepted += error is None
            if error and not isinstance(error, MastError) and get_crash_signature(error) not in signatures:
                signatures.add(get_crash_signature(error))
                saved_path = shutil.copyfile(file, file.with_name(f"crash{len(signatures)}-{file.name}"))
                print(
                    f"{get_crash_signature(error)}: {str(error)[:300]!r}\n  {saved_path.resolve()}",
                    flush=True,
                )
    print(f"{len(samples)} samples, {executions} executions, {accepted} accepted, {len(signatures)} crashes")
    return len(signatures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("directories", nargs="*", type=lambda name: Path(name).resolve(), metavar="DIRECTORY")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_intermixed_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    signal.signal(signal.SIGPROF, raise_cpu_timeout)
    scratch = tempfile.mkdtemp(prefix="mast-fuzz-")
    os.chdir(scratch)
    write_samples(flags.directories)
    if fuzz_target(flags.target, flags.seconds, random.Random(flags.seed)):
        sys.exit(1)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
