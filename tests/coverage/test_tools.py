from mast_ci.pipeline.tool_coverage import OfferedTools, compute_tool_coverage
from mast_ci.results.job_results import Results
from mast_ci.results.runs import Run
from mast_ci.traces.model import Step, Trace
from mast_ci.traces.serialization import serialize_trace


def compute_rows(directory, **fields):
    results = Results.from_runs([Run(scenario="a", trial=1, outcome="passed", **fields)])
    tools = compute_tool_coverage(results, directory, OfferedTools(results.runs, directory))
    return [(tool.name, tool.called, tool.asserted, tool.handoff) for tool in tools]


def test_handoffs_and_prefixed_tools_are_covered_without_the_proxy(tmp_path):
    tools = dict.fromkeys(["final_answer", "handoff_to_Billing", "mcp__shop__refund", "transfer_to_sales"])
    (tmp_path / "a.json").write_text(serialize_trace(Trace([Step("handoff", to="billing")], tools=tools)))
    assert compute_rows(tmp_path, trace="a.json", offered={"refund": True, "*": True}) == [
        ("handoff_to_Billing", True, False, True),
        ("mcp__shop__refund", False, True, False),
        ("transfer_to_sales", False, False, True),
    ]


def test_assertions_are_unknown_without_a_readable_trace(tmp_path):
    (tmp_path / "a.json").write_text("[1")
    rows = compute_rows(tmp_path, trace="a.json", called=["refund"], contracted=["FM-1.1"])
    assert rows == [("refund", True, None, False)]
