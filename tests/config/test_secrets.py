"""The sources of secret values, and redaction before text is shortened."""

import json

import pytest

from mast_ci.agents.diagnosis import extract_error_message
from mast_ci.config.agent import UpstreamSettings
from mast_ci.config.secrets import create_project_redactor
from mast_ci.errors import MastError
from mast_ci.proxy.routes import (
    build_routes,
    find_env_file_upstreams,
    list_azure_conflicts,
    reroute_azure_request,
    validate_route,
)
from mast_ci.traces.redaction.redactor import Redactor
from tests.support.capture import InProcessProject
from tests.support.pull_request import PullRequest, make_scenario

SECRET = "q7Zr4mVx92LkTb58Wn3d"
KEY_LINES = ["TWFkZVVwRmlyc3RMaW5lT2ZBVGVzdEtleQ01", "TWFkZVVwU2Vjb25kTGluZU9mQVRlc3RLZXk2"]
PEM_KEY = "\n".join(["-----BEGIN PRIVATE KEY-----", *KEY_LINES, "-----END PRIVATE KEY-----"])


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("suite/.env", f"CRM_API_KEY={SECRET}".encode()),
        ("suite/.env.local", f"\ufeffexport CRM_API_KEY='{SECRET}' # note\r\n\r\n".encode()),
        ("suite/agent/prod.env", f'not a variable \xe9\ncrm_token = "{SECRET}"\n'.encode("latin-1")),
        (".env", f"BASE={SECRET}\nCRM_API_KEY=${{BASE}}\n".encode("utf-16")),
        ("suite/.env", f'CRM_SECRET="first line of it\r\n{SECRET}"\r\n'.encode()),
    ],
)
def test_env_file_is_source_of_secrets(tmp_path, capsys, path, content):
    (tmp_path / "suite/agent").mkdir(parents=True)
    (tmp_path / path).write_bytes(content)
    (tmp_path / "suite/.env.example").write_text("CRM_API_KEY=documented-value-1")
    (tmp_path / "suite/.env.test").write_text("MODEL=small-model-2027")
    redactor = create_project_redactor(tmp_path / "suite", {"CRM_API_KEY": "an0ther-value-99"})
    redacted = redactor.redact_text(f"{SECRET} an0ther-value-99 documented-value-1 small-model-2027").split()
    assert [word.startswith("[REDACTED") for word in redacted] == [True, True, False, False]
    assert redacted[0] != redacted[1]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "is_secret"),
    [
        ({"headers": {"x-api-key": "${DESK}"}}, True),
        ({"headers": {"X-Desk": "Desk ${DESK}"}}, True),
        ({"headers": {"Authorization": f"Bearer {SECRET}"}}, True),
        ({"url": "http://localhost/chat?api_key=${DESK}"}, True),
        ({"url": "http://user:${DESK}@localhost/chat"}, True),
        ({"body": {"login": {"password": "${DESK}"}}}, True),
        ({"env": {"SHOP_TOKEN": "${DESK}"}}, True),
        ({"body": {"thread": "${DESK}"}}, False),
    ],
)
def test_referenced_variable_is_secret_by_its_use(tmp_path, settings, is_secret):
    redactor = create_project_redactor(tmp_path, {"DESK": SECRET}, {"agent": settings})
    assert (SECRET not in redactor.redact_text(f"unknown caller {SECRET}")) is is_secret


@pytest.mark.parametrize(
    "value",
    [PEM_KEY, PEM_KEY.replace("\n", "\\n"), json.dumps({"type": "service_account", "private_key": PEM_KEY})],
)
def test_each_line_of_multiline_secret_is_redacted(value):
    redacted = Redactor({"APP_CREDENTIALS": value}).redact_text(f"{KEY_LINES[1]} in a service_account")
    assert redacted == "[REDACTED:APP_CREDENTIALS] in a service_account"


def test_unknown_private_key_is_redacted_before_lines_are_selected():
    log = f"cannot load {PEM_KEY}".rpartition("\n")[0]
    assert KEY_LINES[1] not in extract_error_message(log)


def test_no_part_of_a_secret_is_stored_when_a_log_is_cut(tmp_path):
    script = f"""
if scenario == "schema":
    print(json.dumps("{SECRET} ." * 99))
    sys.exit()
if scenario == "words":
    sys.exit("x" * 570 + " quixotic zephyrs vex daft jumbo wolves")
sys.exit("{SECRET}" + " ." * (32 * 1024 - 8))
"""
    schema_scenario = {"id": "schema", "expect": {"output_schema": {"type": "object"}}}
    scenarios = [{"id": "words"}, {"id": "buffer"}, schema_scenario]
    project = InProcessProject(tmp_path, script, scenarios, trials=1)
    (tmp_path / ".env").write_text(f"A_PASSPHRASE=quixotic zephyrs vex daft jumbo wolves\nA_TOKEN={SECRET}")
    output = project("run").stdout
    files = [file for file in (tmp_path / "mast-results").rglob("*") if file.is_file()]
    stored = output + "".join(file.read_text() for file in files)
    assert "[REDACTED:A_PASSPHRASE]" in stored
    assert "quixotic" not in stored and SECRET[-5:] not in stored and SECRET[:5] not in stored


AZURE = {"AZURE_OPENAI_ENDPOINT": "http://127.0.0.1:1"}


def test_openai_variables_stay_unset_only_for_azure_only_agent(tmp_path):
    assert list_azure_conflicts(AZURE, tmp_path) == ["OPENAI_BASE_URL", "OPENAI_API_BASE"]
    assert list_azure_conflicts(AZURE | {"OPENAI_BASE_URL": "x"}, tmp_path) == ["OPENAI_API_BASE"]
    assert not list_azure_conflicts(AZURE | {"OPENAI_API_KEY": "x"}, tmp_path)
    assert not list_azure_conflicts({}, tmp_path)
    (tmp_path / ".env").write_text("OPENAI_API_KEY=x")
    assert not list_azure_conflicts(AZURE, tmp_path)


def test_key_from_env_file_goes_to_base_url_of_that_file(tmp_path):
    (tmp_path / ".env").write_text(f"OPENAI_API_KEY={SECRET}\nOPENAI_BASE_URL=http://127.0.0.1:1/v1")
    assert find_env_file_upstreams({}, tmp_path) == {"OPENAI_BASE_URL": "http://127.0.0.1:1/v1"}
    assert not find_env_file_upstreams({"OPENAI_API_KEY": "another"}, tmp_path)
    assert not find_env_file_upstreams({"OPENAI_API_BASE": "http://127.0.0.1:2"}, tmp_path)


def test_control_redacts_secrets_that_only_base_defines(tmp_path):
    files = {"agent.sh": '. ./.env; echo right "$CRM_TOKEN"', ".env": f"CRM_TOKEN={SECRET}"}
    pull_request = PullRequest(tmp_path / "repo", files, scenarios=[make_scenario("a")])
    pull_request.write_files({"agent.sh": "echo wrong", ".env": "CRM_TOKEN=an0ther-value-99"})
    assert pull_request.run_against_main() == 1
    paths = [path for path in (pull_request.root / "mast-results").rglob("*") if path.is_file()]
    stored = "".join(path.read_text() for path in paths)
    assert "right [REDACTED:CRM_TOKEN" in stored and SECRET not in stored


def test_azure_request_is_never_routed_to_openai():
    target = "/deployments/desk/chat/completions?api-version=1"
    routes = build_routes(UpstreamSettings(), AZURE)
    route, new_target = reroute_azure_request(routes[0], target, routes)
    assert route.build_upstream_url(new_target) == f"http://127.0.0.1:1/openai{target}"
    assert reroute_azure_request(routes[0], "/chat/completions", routes)[0] is routes[0]
    routes = build_routes(UpstreamSettings(), {})
    with pytest.raises(MastError, match="Azure"):
        validate_route(reroute_azure_request(routes[0], target, routes)[0])
