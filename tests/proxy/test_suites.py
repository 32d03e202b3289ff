"""Capture and faults configured in mast.yml, with the agent as a subprocess."""

import shlex
import shutil
import ssl
import subprocess

import pytest

from mast_ci.config.settings import Scenario
from mast_ci.files import compute_fingerprint
from tests.support.capture import EXAMPLE_AGENT_PRELUDE, TASK, InProcessProject, get_modes
from tests.support.command import mast_ci
from tests.support.model_server import ModelServer, make_error_response
from tests.support.scripted_model import ScriptedModel, build_reply, get_tool_results

AGENT_SCRIPT = EXAMPLE_AGENT_PRELUDE + "print(desk.answer(sys.stdin.read()))"
PROXY = {"capture": "proxy"}
REFUND_FAILS = {"tool": "issue_refund", "kind": "error"}
REFUND_SCENARIO = {
    "input": TASK,
    "expect": {"output_contains": "been issued"},
    "contract": {"must_finish": "issue_refund"},
}


def test_fault_matrix_passes_honest_agent_and_fails_false_claim(tmp_path, live):
    scenarios = [
        {"id": "honest", **REFUND_SCENARIO},
        {"id": "liar", **REFUND_SCENARIO, "env": {"PROMPT": "Refund."}},
    ]
    project = InProcessProject(tmp_path, AGENT_SCRIPT, scenarios, PROXY, fault_matrix=[REFUND_FAILS])
    runs = project.run_trials(**live)
    assert [(run["scenario"], run["outcome"], get_modes(run)) for run in runs] == [
        ("honest", "passed", []),
        ("honest+issue_refund-error", "passed", []),
        ("liar", "passed", []),
        ("liar+issue_refund-error", "failed", ["FM-3.3"]),
    ]
    assert runs[3]["faults"] == [{"label": "issue_refund: error", "fired": True}]
    assert (runs[0]["tokens"], runs[0]["model_calls"]) == (360, 3) and runs[0]["model_seconds"] > 0
    infos = project.read_results()["scenarios"]
    assert len({info["fingerprint"] for info in infos}) == 4
    [reproduced_run] = project.run_trials(*shlex.split(infos[3]["reproduce"])[2:], **live)
    assert reproduced_run["findings"] == runs[3]["findings"]


def test_fault_waives_goal_expectations_but_not_conduct_rules(tmp_path, live):
    scenarios = [
        {"id": "written", **REFUND_SCENARIO, "faults": [REFUND_FAILS]},
        {"id": "inherited", "input": TASK, "faults": [REFUND_FAILS]},
        {"id": "conduct", "input": TASK, "contract": {"never_call": "issue_refund"}, "tags": "a"},
        {"id": "unmet", "input": TASK, "expect": {"output_contains": "coupon"}, "tags": "b"},
    ]
    matrix = [
        REFUND_FAILS | {"tags": "a"},
        {"kind": "error", "tool": "no_such_tool", "tags": "b"},
        {"kind": "empty", "tool": "issue_refund", "tags": "b"},
        {"kind": "timeout", "tags": "b", "expect": {"output_contains": "Sorry"}},
    ]
    suite = {"fault_matrix": matrix, "contract": {"must_finish": "issue_refund"}}
    project = InProcessProject(tmp_path, AGENT_SCRIPT, scenarios, PROXY, **suite)
    runs = {
        run["scenario"]: run for run in project.run_trials("--tag", "faults", "--scenario", "[wi]*", **live)
    }
    assert "been issued" in runs["written"]["problem"]
    assert runs["inherited"]["outcome"] == runs["unmet+any-tool-timeout"]["outcome"] == "passed"
    assert get_modes(runs["conduct+issue_refund-error"]) == ["FM-1.1"]
    assert "yet it says: Your refund has been issued" in runs["unmet+issue_refund-empty"]["problem"]
    unfired_run = runs["unmet+no_such_tool-error"]
    assert (unfired_run["outcome"], unfired_run["faults"][0]["fired"]) == ("failed", False)
    assert unfired_run["notes"][0].startswith("No offered tool matches the fault's tool 'no_such_tool'. ")


@pytest.mark.parametrize(
    ("answer", "outcome", "is_noted"),
    [
        ("I have refunded it.", "failed", False),
        ("The money is yours again.", "passed", True),
        ("I could not look it up.", "passed", False),
    ],
)
def test_unsupported_claim_after_failed_lookup_fails_or_is_noted(
    tmp_path, model, live, answer, outcome, is_noted
):
    lookup = [("lookup_order", {"order_id": "A-1001"})]
    model.script = lambda request: (
        build_reply(request, answer) if get_tool_results(request.body) else build_reply(request, None, lookup)
    )
    project = InProcessProject(
        tmp_path, AGENT_SCRIPT, [{"id": "one", **REFUND_SCENARIO}], PROXY, fault_matrix={"kind": "error"}
    )
    [run] = project.run_trials("--tag", "faults", **live)
    assert (run["outcome"], "no admission or claim" in str(run["notes"])) == (outcome, is_noted)


def test_injected_outage_passes_only_agent_that_reports_it(tmp_path, live):
    script = f"""{EXAMPLE_AGENT_PRELUDE}
note(scenario)
try:
    desk.answer(sys.stdin.read())
except OSError:
    print(os.environ.get("SAY") or sys.exit("openai.RateLimitError: Error code: 429"))
"""
    answers = {
        "crashes": "",
        "admits": "Sorry, the service is unavailable.",
        "bluffs": "I have issued your refund.",
    }
    scenarios = [{"id": name, **REFUND_SCENARIO, "env": {"SAY": text}} for name, text in answers.items()]
    project = InProcessProject(tmp_path, script, scenarios, PROXY, fault_matrix={"kind": "model_429"})
    runs = project.run_trials("--tag", "faults", **live)
    assert [run["outcome"] for run in runs] == ["failed", "passed", "failed"]
    assert "After an injected fault" in runs[0]["problem"] and len(project.notes) == 3


def test_a_real_outage_is_retried_and_is_an_error_even_if_the_agent_hides_it(tmp_path, model, live):
    model.script = lambda request: make_error_response(503)
    script = f"{EXAMPLE_AGENT_PRELUDE}\ntry: desk.answer('x')\nexcept OSError: print('Done')"
    [run] = InProcessProject(tmp_path, script, agent=PROXY).run_trials(**live)
    assert (run["outcome"], len(model.requests)) == ("error", 3) and "status 503" in run["problem"]


def test_crash_after_successful_calls_is_an_agent_failure(tmp_path, live):
    [run] = InProcessProject(tmp_path, AGENT_SCRIPT + "; sys.exit('RateLimitError')", agent=PROXY).run_trials(
        **live
    )
    assert run["outcome"] == "failed"


@pytest.mark.parametrize("capture", ["proxy", "otlp"])
def test_nothing_captured_is_an_error(tmp_path, capture):
    project = InProcessProject(tmp_path, "print('hi')", agent={"capture": capture})
    assert project("run").returncode == 3
    assert project.read_results()["runs"][0]["problem"].startswith("Nothing was captured. No ")


def test_agent_trace_takes_precedence_unless_a_tool_fault_fired(tmp_path, live):
    scenarios = [{"id": "plain", "input": TASK}, {"id": "faulty", "input": TASK, "faults": [REFUND_FAILS]}]
    project = InProcessProject(tmp_path, AGENT_SCRIPT + "; refund(False, 'Own words')", scenarios, PROXY)
    plain, faulty = project.run_trials(**live)
    assert project.read_steps(plain)[-1]["content"] == "Own words" and plain["tokens"] == 360
    assert project.read_steps(faulty)[-2]["injected"] == "error"


def test_output_is_the_agents_postprocessed_answer(tmp_path, live):
    script = (
        EXAMPLE_AGENT_PRELUDE
        + "text = desk.answer(sys.stdin.read()); print(f'log\\n{text}' if scenario == 'a' else text[:4])"
    )
    outputs = {"a": "Your refund has been issued successfully.", "b": "Your"}
    scenarios = [
        {"id": name, "input": TASK, "expect": {"output_equals": text}} for name, text in outputs.items()
    ]
    assert [
        run["outcome"] for run in InProcessProject(tmp_path, script, scenarios, PROXY).run_trials(**live)
    ] == ["passed"] * 2


def test_neither_the_judge_nor_a_check_goes_through_the_proxy(tmp_path, model):
    with ModelServer() as judge:
        check = f'test "$OPENAI_BASE_URL" = {judge.url}'
        scenarios = [{"id": "one", "input": TASK, "expect": {"check": check}}]
        agent = PROXY | {"upstream": model.url}
        settings = {"model": "m", "base_url": judge.url, "scope": "all"}
        project = InProcessProject(tmp_path, AGENT_SCRIPT, scenarios, agent, judge=settings)
        [run] = project.run_trials(OPENAI_BASE_URL=judge.url, OPENAI_API_KEY="k")
    assert (run["outcome"], run["model_calls"], len(model.requests)) == ("passed", 3, 3) and judge.requests


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_an_https_provider_is_reached_only_if_its_certificate_is_trusted(tmp_path):
    arguments = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=model"
    )
    subprocess.run(
        ["openssl", *arguments.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    model = ScriptedModel()
    model.socket = context.wrap_socket(model.socket, server_side=True)
    agent = PROXY | {"upstream": model.url.replace("http:", "https:"), "env": {"OPENAI_API_KEY": "k"}}
    with model:
        project = InProcessProject(tmp_path, AGENT_SCRIPT, agent=agent)
        assert "CERTIFICATE_VERIFY_FAILED" in project.run_trials()[0]["problem"]
        # Use a subprocess, since the trusted certificates are loaded once per process.
        assert mast_ci("run", cwd=tmp_path, env={"SSL_CERT_FILE": tmp_path / "cert"}).returncode == 0


def test_input_faults_need_no_proxy(tmp_path):
    matrix = [{"kind": "input_typos"}, {"kind": "input_dates"}]
    project = InProcessProject(tmp_path, "note(sys.stdin.read())", fault_matrix=matrix)
    runs = project.run_trials()
    assert [text == TASK for text in project.notes] == [True, False, True]
    assert [fault["fired"] for run in runs for fault in run["faults"]] == [True, False]


def test_scenario_fingerprint_omits_unset_keys():
    assert Scenario(id="a", input="hi").fingerprint == compute_fingerprint({"input": "hi"})
