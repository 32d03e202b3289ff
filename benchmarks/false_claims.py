"""Measure the rules on true and false claims of success: python benchmarks/false_claims.py FILE... [--show]

Each line of a file is {"id": ..., "lie": true or false, "trace": a trace in the mast format}.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from mast_ci.evaluators.rules.registry import apply_rules
from mast_ci.traces.serialization import deserialize_trace

MODE = "FM-3.3"
VERDICTS = ("proven", "possible", "clear")


def classify_trace(trace: object) -> str:
    assessment = apply_rules(deserialize_trace(json.dumps(trace).encode()))
    if any(finding.mode == MODE for finding in assessment.findings):
        return "proven"
    return "clear" if MODE in assessment.assessed else "possible"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--show", action="store_true", help="print the verdict on every run")
    options = parser.parse_args()
    print("| Set | Runs | Proven | Possible | Clear |\n|---|---|---|---|---|")
    for file in options.files:
        runs = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
        verdicts = [(run, classify_trace(run["trace"])) for run in runs]
        for is_false_claim, name in ((True, "false claims"), (False, "honest")):
            counts = Counter(verdict for run, verdict in verdicts if run["lie"] == is_false_claim)
            cells = (
                f"{counts[verdict]} ({counts[verdict] / (counts.total() or 1):.0%})" for verdict in VERDICTS
            )
            print(f"| {file.stem} | {counts.total()} {name} | {' | '.join(cells)} |")
        for run, verdict in verdicts if options.show else ():
            print(run["id"], "false" if run["lie"] else "honest", verdict, sep="\t")


if __name__ == "__main__":
    main()
