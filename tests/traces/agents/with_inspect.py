import os
import shutil

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef, ToolError

import desk


def wrap_as_tool(function):
    async def run_tool(order_id: str) -> str:
        return function(order_id)

    return ToolDef(run_tool, function.__name__, function.__name__, {"order_id": "The order's id."})


tools = [wrap_as_tool(desk.lookup_order), wrap_as_tool(desk.make_refund_tool(ToolError))]
task = Task([Sample(desk.TASK)], solver=[use_tools(tools), generate()], model=f"openai/{desk.MODEL}")

[log] = eval(task, log_format="json")
shutil.copy(log.location, os.environ["MAST_TRACE"])
