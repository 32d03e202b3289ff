"""A peer: inspect-ai runs the suite of the working directory's mast.yml with its own agent loop."""

import json
import sys
from importlib import import_module
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, system_message, use_tools
from inspect_ai.tool import ToolDef

sys.path.insert(0, "")
desk = import_module("desk")
config = json.loads(Path("mast.yml").read_text())


async def lookup_order(order_id: str) -> str:
    return desk.lookup_order(order_id)


tool = ToolDef(lookup_order, description="Look up an order.", parameters={"order_id": "The id of the order."})
task = inspect_ai.Task(
    [Sample(item["input"], target=item["expect"]["output_contains"]) for item in config["scenarios"]],
    solver=[system_message(desk.PROMPT), use_tools(tool), generate()],
    scorer=includes(),
    epochs=config["trials"],
)
[log] = inspect_ai.eval(
    task,
    model=f"openai/{desk.MODEL}",
    model_args={"responses_api": False},
    max_connections=config["agent"]["jobs"],
    display="none",
    log_dir="../inspect-logs",
)
assert log.results.scores[0].metrics["accuracy"].value == 1
