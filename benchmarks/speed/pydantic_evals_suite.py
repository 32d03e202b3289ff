"""A peer: pydantic-evals runs the suite of the working directory's mast.yml in one process."""

import json
import sys
from importlib import import_module
from pathlib import Path

from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Contains

sys.path.insert(0, "")
config = json.loads(Path("mast.yml").read_text())
run_agent = import_module(config["agent"]["python"].partition(":")[0]).run_agent
cases = [
    Case(name=item["id"], inputs=item["input"], evaluators=[Contains(item["expect"]["output_contains"])])
    for item in config["scenarios"]
]
report = Dataset(name="orders", cases=cases).evaluate_sync(
    run_agent, max_concurrency=config["agent"]["jobs"], repeat=config["trials"], progress=False
)
report.print()
assert len(report.cases) == len(cases) * config["trials"] and report.averages().assertions == 1
