"""What a run costs, and a scenario's `budget`."""

import re
import subprocess
import sys

import pytest
from genai_prices import Usage, calc_price
from pydantic import ValidationError

from mast_ci.config.loader import load_suite
from mast_ci.config.scenario import RunBudget
from mast_ci.errors import MastError
from tests.support.capture import (
    EXAMPLE_AGENT_PRELUDE,
    TASK,
    USER_MESSAGE,
    InProcessProject,
    capture_agent,
    post_chat,
    send_request,
)
from tests.support.model_server import RawResponse
from tests.support.scripted_model import build_reply

AGENT_SCRIPT = EXAMPLE_AGENT_PRELUDE + "print(desk.answer(sys.stdin.read()))"
INFINITE_LOOP = """
while True:
    try:
        desk.ask([{"role": "user", "content": "Refund order A-1001"}])
    except OSError:
        pass
"""


def run_with_budget(budget, tmp_path, script, agent=(), **variables):
    scenario = {"id": "one", "input": TASK, "budget": budget}
    [run] = InProcessProject(tmp_path, script, [scenario], dict(agent)).run_trials(**variables)
    return run


def test_cached_tokens_are_priced_separately(proxy, live):
    call_price = calc_price(
        Usage(input_tokens=100, cache_read_tokens=30, output_tokens=20), "gpt-4o"
    ).total_price
    uncached = calc_price(Usage(input_tokens=100, output_tokens=20), "gpt-4o").total_price
    capture = capture_agent(
        proxy, lambda variables: [post_chat(variables, model="gpt-4o") for _ in range(2)], live
    )
    assert capture.usd == pytest.approx(2 * float(call_price)) and call_price < uncached


def test_bedrock_model_uses_bedrock_prices(proxy, live, model):
    def run_agent(variables):
        url = variables["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"] + "/model/amazon.nova-pro-v1:0/converse"
        send_request(url, {"messages": [{"role": "user", "content": [{"text": TASK}]}]})

    assert capture_agent(proxy, run_agent, {"AWS_ENDPOINT_URL_BEDROCK_RUNTIME": model.url}).usd > 0


def test_one_unknown_price_or_usage_makes_the_cost_unknown(proxy, live, model):
    def create_agent(*models):
        return lambda variables: [post_chat(variables, USER_MESSAGE, model=name) for name in models]

    assert capture_agent(proxy, create_agent("gpt-4o", "our-own"), live).usd is None
    model.script = lambda request: RawResponse(build_reply(request, "Done.").body | {"usage": None})
    assert capture_agent(proxy, create_agent("gpt-4o"), live).usd is None


def test_the_price_table_loads_only_when_there_is_usage():
    code = "import sys, mast_ci.proxy.capture as c, mast_ci.proxy.exchange as p; "
    code += "p.compute_cost_usd([]); sys.exit('genai_prices' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("budget", [{"tokens": 300}, {"usd": "$0.00005"}])
def test_looping_agent_is_terminated_even_if_it_ignores_errors(tmp_path, live, model, budget):
    run = run_with_budget(
        budget, tmp_path, EXAMPLE_AGENT_PRELUDE + INFINITE_LOOP, {"capture": "proxy", "timeout": 100}, **live
    )
    assert run["outcome"] == "failed" and "exceeded its budget" in run["problem"]
    assert len(model.requests) == 3 and run["tokens"] == 360 and run["seconds"] < 100


def test_budget_includes_last_call_and_limit_is_inclusive(tmp_path, live):
    runs = [
        run_with_budget({"tokens": n}, tmp_path, AGENT_SCRIPT, {"capture": "proxy"}, **live)
        for n in (359, 360)
    ]
    assert [run["outcome"] for run in runs] == ["failed", "passed"] and runs[1]["usd"] > 0


def test_seconds_budget_terminates_agent_without_proxy(tmp_path):
    run = run_with_budget({"seconds": 0.3}, tmp_path, "time.sleep(100)")
    assert (run["outcome"], run["problem"]) == ("failed", "The agent exceeded its budget of 0.3 s")


def test_reused_response_counts_baseline_latency(tmp_path, live):
    scenario = {"id": "one", "input": TASK, "budget": {"seconds": 100}}
    project = InProcessProject(
        tmp_path, AGENT_SCRIPT, [scenario], {"capture": "proxy"}, reuse=True, max_extra_runs=0, trials=2
    )
    assert project("run", "--out", "base", **live).returncode == 0
    for file in tmp_path.glob("base/recordings/*"):
        file.write_text(re.sub(r'"seconds": [\d.]+', '"seconds": 60', file.read_text()))
    [run] = (run for run in project.run_trials("--baseline", "base", **live) if run["reused_calls"])
    assert run["problem"] == "The agent exceeded its budget of 100 s"


def test_a_limit_with_no_value_is_refused(tmp_path):
    (tmp_path / "mast.yml").write_text("agent: {command: cat}\nscenarios:\n- id: a\n  budget:\n    tokens:\n")
    with pytest.raises(MastError, match="yml:5: 'tokens' has no value"):
        load_suite(tmp_path)


def test_self_reported_tokens_are_checked_and_unknown_usage_is_an_error(tmp_path):
    script = "open(os.environ['MAST_TRACE'], 'w').write(json.dumps({'version': 1, 'tokens': 500, 'steps': "
    script += "[{'kind': 'message', 'content': 'Done.'}]}))"
    assert run_with_budget({"tokens": 400}, tmp_path, script)["outcome"] == "failed"
    for budget, agent in (({"usd": 1}, script), ({"tokens": 400}, "print('Done.')")):
        run = run_with_budget(budget, tmp_path, agent)
        assert run["outcome"] == "error" and "cannot be checked" in run["problem"]


def test_budget_accepts_units_and_thousands_separators():
    parsed = RunBudget.model_validate({"tokens": "4,000", "usd": "0,02 USD", "seconds": "30s"})
    assert parsed == RunBudget(tokens=4000, usd=0.02, seconds=30)
    for invalid in (
        {"tokens": 0},
        {"usd": 0},
        {"usd": "-1"},
        {"usd": "1,000"},
        {"usd": "nan"},
        {"dollars": 1},
    ):
        with pytest.raises(ValidationError):
            RunBudget.model_validate(invalid)
