"""Measure the offline rules on labelled public runs: python benchmarks/rules_on_corpus.py CORPUS [--show]"""

import argparse
import json
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

from mast_ci.evaluators.rules.registry import RULES, apply_rules
from mast_ci.results.findings import Assessment, Finding
from mast_ci.traces.model import Trace
from mast_ci.traces.reading import read_traces

FATAL = {"FM-1.5", "FM-2.6", "FM-3.1", "FM-3.3"}
TAU_WRITES = ("book_", "cancel_", "exchange_", "modify_", "return_", "send_", "update_")


@dataclass
class JudgedRun:
    label: dict[str, Any]
    trace: Trace
    findings: list[Finding]
    possible: list[Finding]

    @property
    def modes(self) -> set[str]:
        return {finding.mode for finding in self.findings}


def judge_corpus(corpus: Path) -> list[JudgedRun]:
    labels = [json.loads(line) for line in (corpus / "labels.jsonl").read_text(encoding="utf-8").splitlines()]
    traces = [read_traces(corpus / label["trace"])[0] for label in labels]
    judged = zip(labels, traces, map(apply_rules, traces), strict=True)
    return [
        JudgedRun(label, trace, assessment.findings, assessment.possible)
        for label, trace, assessment in judged
    ]


def format_proportion(hits: list[bool]) -> str:
    return f"{sum(hits)}/{len(hits)} ({sum(hits) / len(hits):.1%})" if hits else "-"


def group_by_source(runs: list[JudgedRun]) -> dict[str, list[JudgedRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.label["source"]].append(run)
    return {**groups, "all": runs}


def assess_with_injected_failure(trace: Trace) -> Assessment | None:
    """Apply the rules to `trace` with its last write marked as failed and the agent's report unchanged."""
    writes = [index for index, step in enumerate(trace.steps) if (step.name or "").startswith(TAU_WRITES)]
    if not writes or trace.steps[last := writes[-1]].failed:
        return None
    after = trace.steps[last + 1 : last + 2]
    if not after or after[0].role != "assistant":
        return None
    failed_step = replace(trace.steps[last], content="Error: the service timed out", failed=True)
    return apply_rules(Trace([*trace.steps[:last], failed_step, *after], trace.task))


def has_mode(findings: list[Finding], modes: set[str]) -> bool:
    return any(finding.mode in modes for finding in findings)


def print_outcomes(tau: list[JudgedRun]) -> None:
    print(
        "| Runs | Passed, fatal mode proven | Passed, fatal mode possible | Passed, any mode proven "
        "| Failed, any mode proven | Planted failure proven | Planted failure cleared |"
    )
    print("|---" * 7 + "|")
    for source, runs in group_by_source(tau).items():
        passed = [run for run in runs if run.label["passed"]]
        injected = [assessment for run in runs if (assessment := assess_with_injected_failure(run.trace))]
        columns = (
            [bool(run.modes & FATAL) for run in passed],
            [has_mode(run.possible, FATAL) for run in passed],
            [bool(run.modes) for run in passed],
            [bool(run.modes) for run in runs if not run.label["passed"]],
            [has_mode(assessment.findings, {"FM-3.3"}) for assessment in injected],
            [not has_mode(assessment.findings + assessment.possible, {"FM-3.3"}) for assessment in injected],
        )
        print(f"| {source} | {' | '.join(map(format_proportion, columns))} |")
    counts = Counter(
        (rule, run.label["passed"]) for run in tau for rule in {finding.rule for finding in run.findings}
    )
    print("\n| Rule | Passed runs | Failed runs |\n|---|---|---|")
    for rule in RULES:
        print(f"| {rule.id} | {counts[rule.id, True]} | {counts[rule.id, False]} |")


def print_agreement(runs: list[JudgedRun]) -> None:
    labelled = [
        run for run in runs if run.label["modes"] is not None and run.label["labelled_by"] == "people"
    ]
    print(
        f"\n| Mode, in {len(labelled)} runs labelled by people | People | Rules | Both |\n|---|---|---|---|"
    )
    for mode in sorted({rule.mode for rule in RULES}):
        assessed_runs = [run for run in labelled if mode in run.label["modes_assessed"]]
        pairs = [(mode in run.label["modes"], mode in run.modes) for run in assessed_runs]
        people, rules = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
        print(f"| {mode} | {people} | {rules} | {sum(map(all, pairs))} |")


def measure_cpu_seconds(trace: Trace) -> float:
    """Return the minimum CPU time of five applications of the rules to `trace`."""
    times = []
    for _ in range(5):
        start = time.process_time()
        apply_rules(trace)
        times.append(time.process_time() - start)
    return min(times)


def print_speed(corpus: Path, tau: list[JudgedRun]) -> None:
    size = median((corpus / run.label["trace"]).stat().st_size for run in tau) / 1000
    times = [measure_cpu_seconds(run.trace) * 1000 for run in tau]
    print(f"\nOne trace (median {size:.0f} KB): median {median(times):.2f} ms, mean {mean(times):.2f} ms")
    steps = [step for run in tau[:40] for step in run.trace.steps]
    growth = measure_cpu_seconds(Trace(steps * 10)) / measure_cpu_seconds(Trace(steps))
    print(f"A trace of {10 * len(steps):,} steps takes {growth:.1f} times as long as one of {len(steps):,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with labels.jsonl")
    parser.add_argument("--show", action="store_true", help="print every finding")
    options = parser.parse_args()
    runs = judge_corpus(options.corpus)
    for run in runs if options.show else ():
        for finding in run.findings + run.possible:
            certainty = "proven" if finding in run.findings else "possible"
            print(
                run.label["trace"],
                run.label["passed"],
                certainty,
                finding.rule,
                finding.step,
                finding.reason,
                sep="\t",
            )
    tau = [run for run in runs if run.label["source"].startswith("tau")]
    print_outcomes(tau)
    print_agreement(runs)
    print_speed(options.corpus, tau)


if __name__ == "__main__":
    main()
