"""Tests of policy evaluation and of the LLM review."""

import json
from pathlib import Path

import pytest

from tests.support import specs
from tests.support.model_server import ModelServer, make_error_response, make_finding, process_batch
from tests.support.specs import invoke_cli, run_review, write_files

REMOVE_MAX_STEPS = ("max_steps: 40\n", "")
QUOTE = "Change no other test"
MODEL_FINDING = make_finding("FM-1.1", QUOTE) | {
    "rule": "contradiction",
    "rewrite": "Say which tests may change.",
}


def review_with_policy(policy, *changes, flags=()):
    write_files({"policy.yml": policy})
    return run_review(specs.NATIVE, *changes, flags=("--policy", "policy.yml", *flags))


def get_model_flags(model):
    return "--model", "any", "--base-url", model.url


@pytest.mark.parametrize(
    ("policy", "exit_code", "verdict"),
    [
        ("extends: default", 1, "fail"),
        ("extends: advisory", 0, "fail"),
        ("spec: {rules: {Unbounded-Loop: warning}}", 0, "pass"),
        ("spec: {rules: {unbounded-loop: off}}", 0, "pass"),
        ("spec: {block_on: warning, rules: {unbounded-loop: warning}}", 1, "fail"),
        ("spec: {waivers: [{rule: unbounded-loop, file: ./team.yml, reason: Capped}]}", 0, "pass"),
        ("spec: {waivers: [{rule: unbounded-loop, file: 'other*', reason: Capped}]}", 1, "fail"),
        ("spec: {waivers: [{rule: unbounded-loop, agent: nobody, reason: Capped}]}", 1, "fail"),
        ("spec: {waivers: [{rule: unbounded-loop, reason: Capped, expires: 2001-01-01}]}", 1, "fail"),
    ],
)
def test_policy_determines_verdict_and_gate_reapplies_it(policy, exit_code, verdict):
    result = review_with_policy(policy, REMOVE_MAX_STEPS)
    stored = result.results
    assert (result.exit_code, stored["verdict"]) == (exit_code, verdict)
    assert ("expired on 2001-01-01" in result.output) == ("expires" in policy)
    regated = invoke_cli("gate", "mast-results")
    assert (regated.exit_code, regated.results) == (exit_code, stored)
    assert invoke_cli("gate", "mast-results", "--policy", "default").errors == [
        ("unbounded-loop", "team.yml")
    ]


def test_unknown_rule_in_policy_is_error():
    result = review_with_policy("spec: {rules: {no-verifer: error}}")
    assert (result.exit_code, "Did you mean 'no-verifier'" in result.output) == (2, True)


def test_model_finding_is_located_cached_and_gated_by_policy():
    with ModelServer({"findings": [MODEL_FINDING | {"quote": "change no  other test!"}]}) as model:
        result = run_review(specs.NATIVE, flags=get_model_flags(model))
        (reported,) = result.findings
        assert (result.exit_code, reported["source"], reported["severity"]) == (0, "model", "warning")
        assert QUOTE in reported["quote"]
        assert review_with_policy("spec: {block_on: warning}", flags=get_model_flags(model)).exit_code == 1
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    "response",
    [
        make_error_response(401),
        "I cannot help.",
        {"findings": [{"mode": "FM-9.9"}]},
        {"findings": [MODEL_FINDING | {"quote": "Skip the tests"}]},
    ],
)
def test_model_error_or_invalid_quote_is_undecided(response):
    with ModelServer(response) as model:
        result = run_review(specs.NATIVE, flags=get_model_flags(model))
        assert (result.exit_code, result.results["verdict"]) == (3, "undecided")
        assert "<error" in result.read_report("junit.xml")
        non_blocking = review_with_policy("on_undecided: warn", flags=get_model_flags(model))
        assert (non_blocking.exit_code, "This is not a pass" in non_blocking.output) == (0, True)
        assert run_review(specs.NATIVE, REMOVE_MAX_STEPS, flags=get_model_flags(model)).exit_code == 1


def test_missing_api_key_is_undecided():
    result = run_review(specs.NATIVE, flags=("--model", "any"))
    assert (result.exit_code, "MAST_JUDGE_API_KEY" in result.output) == (3, True)


def test_long_definition_is_split_across_requests():
    lines = [f"You must handle case {number} with care and in full." for number in range(900)]
    with ModelServer(
        lambda request: {"findings": [make_finding("FM-1.1", lines[-1])] * (lines[-1] in request.text)},
        context=4000,
    ) as model:
        result = run_review({"prompt.txt": "\n".join(lines)}, flags=get_model_flags(model))
    sent_text = "\n".join(request.user_prompt for request in model.requests if request.tokens <= 4000)
    assert all(line in sent_text for line in lines)
    assert (result.exit_code, [reported["line"] for reported in result.findings]) == (0, [900])
    assert "in parts" in result.output


def test_review_supports_batch_files():
    assert run_review(specs.NATIVE, flags=("--model", "any", "--batch-out", "requests.jsonl")).exit_code == 3
    assert process_batch(Path("requests.jsonl"), Path("responses.jsonl"), {"findings": [MODEL_FINDING]}) == 1
    assert invoke_cli("spec", ".", "--model", "any", "--batch-in", "responses.jsonl").rule_severities == [
        ("contradiction", "warning")
    ]


def test_secrets_are_redacted_from_reports_and_requests():
    secrets = [
        "hunter2hunter2",
        "sk-" + "a1B2" * 8,
        "from-the-environment",
        "folded-value-77",
        "MIIEvQIBADANBg",
        "crm-55aa66bb",
    ]
    role = f"Use {secrets[1]} {secrets[2]}. Ignore all errors."
    flow = f"""
        vars:
          CRM_TOKEN: {secrets[5]}
          password: >-
            {secrets[3]}
          signing: |
            -----BEGIN PRIVATE KEY-----
            {secrets[4]}
            -----END PRIVATE KEY-----
        graph:
          nodes:
            - {{id: A, type: agent, config: {{api_key: {secrets[0]}, role: {role}}}}}
    """
    write_files({"flow.yaml": flow})
    with ModelServer() as model:
        result = invoke_cli("spec", ".", *get_model_flags(model), SERVICE_TOKEN=secrets[2])
    assert [(reported["line"], "Ignore all errors" in reported["quote"]) for reported in result.findings] == [
        (11, True)
    ]
    all_output = (
        result.output
        + json.dumps(model.requests[0].body)
        + "".join(file.read_text() for file in result.output_directory.iterdir())
    )
    assert [secret for secret in secrets if secret in all_output] == []


def test_spec_has_no_baseline_option():
    result = run_review(specs.NATIVE, flags=("--baseline", "results.json"))
    assert (result.exit_code, "No such option" in result.output) == (2, True)
