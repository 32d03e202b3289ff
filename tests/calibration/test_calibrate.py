import csv
import json

import pytest
from click.testing import CliRunner

from mast_ci.cli import main
from tests.support.command import mast_ci
from tests.support.model_server import (
    NO_FINDINGS,
    ModelServer,
    make_error_response,
    make_finding,
    process_batch,
)

OFF_TOPIC_TEXT = "Roses are red and violets are blue."
LABELS = [
    {"trace": "hint-derailed.json", "passed": False, "modes": ["FM-2.3"], "step": 4, "agent": "Assistant"},
    {"trace": "hint-guessed.json", "passed": False, "modes": ["FM-2.2"], "step": 3, "agent": "HiddenAgent"},
    {"trace": "hint-fine.json", "passed": True, "modes": []},
]


def build_chat_trace(final_message):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    return [
        {"role": "system", "content": "You report the weather."},
        {"role": "user", "content": "How warm is it?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "21 degrees"},
        {"role": "assistant", "content": final_message},
    ]


def generate_response(request):
    if OFF_TOPIC_TEXT in request.user_prompt:
        return {
            "findings": [make_finding("FM-2.3", OFF_TOPIC_TEXT, 4)],
            "cause": {"step": 4, "quote": OFF_TOPIC_TEXT},
        }
    return NO_FINDINGS | {"cause": {"step": 3, "quote": "21 degrees"}}


@pytest.fixture
def server():
    with ModelServer(generate_response) as running:
        yield running


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for label, final_message in zip(
        LABELS, (OFF_TOPIC_TEXT, "It is warm in Paris.", "It is 21 degrees."), strict=True
    ):
        (tmp_path / label["trace"]).write_text(json.dumps(build_chat_trace(final_message)))
    (tmp_path / "labels.jsonl").write_text("".join(f"{json.dumps(label)}\n" for label in LABELS))


def invoke_cli(*arguments, server=None):
    model = ["--model", "any", "--base-url", server.url] if server else []
    environment = dict.fromkeys(["MAST_JUDGE_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL", "GITHUB_ACTIONS"])
    return CliRunner(env=environment).invoke(main, [*arguments, *model], catch_exceptions=False)


def run_calibration(*arguments, **options):
    return json.loads(invoke_cli("calibrate", *arguments, "--json", **options).stdout)


def test_terminal_report_shows_scores_and_disagreements(server, tmp_path):
    result = mast_ci("calibrate", "labels.jsonl", "--model", "any", "--base-url", server.url, cwd=tmp_path)
    rows = {line.split("  ")[0]: line.split() for line in result.stdout.splitlines()}
    assert result.returncode == 0 and "3 of 3 labelled runs compared" in result.stdout
    assert rows["FM-2.3"][1:4] == ["3", "1", "1.00"] and rows["All (micro)"][2:5] == ["42", "2", "1.00"]
    assert "step is right: 2 of 2" in result.stdout and "agent is right: 1 of 2" in result.stdout
    assert "fatal mode: 0 of 1" in result.stdout
    assert "hint-guessed.json (line 2): missed FM-2.2" in result.stdout


def test_requests_contain_no_file_names_or_labels(tmp_path):
    assert invoke_cli("calibrate", "labels.jsonl", "--model", "any", "--batch-out", "a.jsonl").exit_code == 0
    outcome_labels = [{"trace": label["trace"], "passed": label["passed"]} for label in LABELS]
    (tmp_path / "bare.jsonl").write_text("\n".join(map(json.dumps, outcome_labels)))
    invoke_cli("calibrate", "bare.jsonl", "--model", "any", "--batch-out", "b.jsonl")
    requests = (tmp_path / "a.jsonl").read_text()
    assert requests == (tmp_path / "b.jsonl").read_text()
    assert requests.count("\n") == 3 and "hint-" not in requests


def test_config_supplies_policy_and_secrets(server, tmp_path):
    secret = "tangerine-walrus-lamp"
    (tmp_path / "hint-fine.json").write_text(
        json.dumps(build_chat_trace(f"I logged in with {secret}. {OFF_TOPIC_TEXT}"))
    )
    (tmp_path / "policy.yml").write_text("fatal: FM-2.3")
    agent = {"command": "true", "env": {"DB_PASSWORD": secret}}
    (tmp_path / "mast.yml").write_text(json.dumps({"agent": agent, "policy": "policy.yml"}))
    calibration = run_calibration("labels.jsonl", "--config", "mast.yml", server=server)
    assert [run["run"] for run in calibration["passed_with_fatal"]] == ["hint-fine.json"]
    assert not any(secret in request.user_prompt for request in server.requests)


def test_batch_stored_and_live_scores_are_equal(server, tmp_path):
    live = run_calibration("labels.jsonl", "--cache-dir", "live", server=server)
    invoke_cli("calibrate", "labels.jsonl", "--model", "any", "--batch-out", "out.jsonl")
    process_batch(tmp_path / "out.jsonl", tmp_path / "in.jsonl", generate_response)
    batch = run_calibration("labels.jsonl", "--model", "any", "--batch-in", "in.jsonl")
    invoke_cli(
        "judge",
        *(label["trace"] for label in LABELS),
        "--outcomes",
        "labels.jsonl",
        "--scope",
        "all",
        server=server,
    )
    stored = run_calibration("labels.jsonl", "--against", "mast-results")
    for key in ("micro", "cause_step", "cause_agent", "disagreements", "unjudged"):
        assert live[key] == batch[key] == stored[key]
    assert live["micro"]["f1"]["value"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("minimum", "code"), [("0.6", 0), ("0.7", 1)])
def test_min_kappa_sets_exit_code(server, minimum, code):
    result = invoke_cli("calibrate", "labels.jsonl", "--min-kappa", minimum, server=server)
    assert result.exit_code == code and "kappa 0.656" in result.stderr


def test_unjudged_runs_are_unscored_and_exit_3(server):
    server.answer = lambda request: (
        make_error_response(400) if "Paris" in request.user_prompt else generate_response(request)
    )
    result = invoke_cli("calibrate", "labels.jsonl", "--min-kappa", "0.1", "--json", server=server)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["micro"]["scored"], report["micro"]["kappa"]["value"]) == (3, 28, 1)
    assert [entry["run"] for entry in report["unjudged"]] == ["hint-guessed.json"]


def test_unavailable_judge_exits_3(server):
    server.answer = make_error_response(401)
    assert invoke_cli("calibrate", "labels.jsonl", server=server).exit_code == 3


def test_rules_are_scored_only_on_assessed_modes(tmp_path):
    (tmp_path / "hint-fine.json").unlink()
    report = run_calibration("labels.jsonl")
    assert "FM-1.3" in report["modes"] and "FM-2.3" not in report["modes"] and "cause_step" not in report
    assert report["not_assessed"]["FM-2.3"] == 2 and len(report["unjudged"]) == 1


def test_two_label_files_are_compared_without_traces(tmp_path):
    (tmp_path / "a.csv").write_text("trace,modes,step\nx,FM-1.1,1\ny,FM-3.2,2\nz,none,\n")
    (tmp_path / "b.csv").write_text("trace,modes,step\ny,FM-3.3,5\nx,FM-1.1,1\n")
    report = run_calibration("a.csv", "--against", "b.csv")
    assert report["confused"] == [{"labelled": "FM-3.2", "judged": "FM-3.3", "runs": 1}]
    assert (report["micro"]["f1"]["value"], report["micro_merged"]["f1"]["value"]) == (0.5, 1)
    assert (report["cause_step"]["hits"], [entry["run"] for entry in report["unjudged"]]) == (1, ["z"])


def test_corrected_sheet_round_trips(server, tmp_path):
    invoke_cli("judge", *(label["trace"] for label in LABELS), server=server)
    assert invoke_cli("calibrate", "mast-results", "--sheet", "review/sheet.csv").exit_code == 0
    assert run_calibration("review/sheet.csv", "--against", "mast-results")["disagreements"] == []

    sheet = tmp_path / "review/sheet.csv"
    rows = list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))
    assert (rows[0]["modes"], rows[0]["shown_step"]) == ("FM-2.3", "4") and OFF_TOPIC_TEXT in rows[0][
        "evidence"
    ]
    rows[0] |= {"modes": "fm-1.1", "shown_step": "2"}
    with sheet.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    (disagreement,) = run_calibration("review/sheet.csv", server=server)["disagreements"]
    assert (disagreement["missed"], disagreement["extra"], disagreement["wrong_step"]) == (
        ["FM-1.1"],
        ["FM-2.3"],
        True,
    )
    assert "may contain corrections" in invoke_cli("calibrate", "mast-results", "--sheet", str(sheet)).stderr


def test_sheet_marks_unjudged_run_as_unlabelled(server):
    server.answer = make_error_response(401)
    invoke_cli("calibrate", "labels.jsonl", "--sheet", "sheet.csv", server=server)
    assert "micro" not in run_calibration("labels.jsonl", "--against", "sheet.csv")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_model_output_is_escaped_in_log(server, flags):
    server.answer = {
        "findings": [make_finding("FM-1.1", "How warm is it", reason="\n::error::x ##[error]\x1b[31m")]
    }
    output = invoke_cli("calibrate", "labels.jsonl", *flags, server=server).stdout
    assert "error" in output and not any(text in output for text in ("\n::", "##[", "\x1b"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trace,modes\na,none\n./a,FM-1.1\n", "bad.csv:3: is a duplicate label"),
        ("trace,modes\n,FM-1.1\n", "bad.csv:2: has neither 'trace' nor 'task_id'"),
        ("trace,shown_step\nhint-fine.json,9\n", "bad.csv:2: shown_step is 9, and the trace has 4 steps"),
    ],
)
def test_invalid_labels_exit_2(tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    result = invoke_cli("calibrate", "bad.csv")
    assert result.exit_code == 2 and message in result.stderr
