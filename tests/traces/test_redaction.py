import json
import pickle
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.traces.model import Step, Trace
from mast_ci.traces.redaction.redactor import Redactor
from mast_ci.traces.serialization import serialize_trace

SECRET = 'pä"ss/w ord+9'
BODY = "a1B2c3D4e5" * 4
ENVIRONMENT = {
    **{"SHOP_API_KEY": SECRET, "DATABASE_URL": "postgres://app:dbsecret77@db/x", "PGPASSWORD": "letmeinnow"},
    **{"USE_AUTH": "true", "SORT_KEY": "created_at", "MAX_TOKENS": "10000000", "PWD": "/home/me/project"},
    **{
        "AUTH_URL": "https://login.example.com",
        "SSH_AUTH_SOCK": "/run/agent.sock",
        "TEST_PASSWORD": "password",
    },
}
redactor = Redactor(ENVIRONMENT)


@pytest.mark.parametrize(
    "form",
    [
        SECRET,
        json.dumps(SECRET)[1:-1],
        json.dumps(json.dumps(SECRET))[3:-3],
        quote(SECRET, safe=""),
        quote_plus(SECRET),
    ],
)
def test_environment_secret_is_redacted_in_every_encoding(form):
    assert pickle.loads(pickle.dumps(redactor)).redact_text(f"a {form} b") == "a [REDACTED:SHOP_API_KEY] b"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        *[
            (f"use {prefix}{BODY} now", BODY[:20])
            for prefix in ("sk-", "sk-ant-api03-", "ghp_", "glpat-", "xoxb-", "AIza", "hf_")
        ],
        (f"ya29.a-hf_{BODY}-theRestOfTheToken", "theRestOfTheToken"),
        ("AKIA" + "A1" * 8, "A1A1"),
        (f"line\\nsk-{BODY}", BODY),
        (f"eyJ{BODY}.eyJ{BODY}.{BODY}", BODY),
        (f"Authorization: Bearer {BODY}", BODY),
        ('{"Authorization": "Basic dXNlcjpwdw=="}', "dXNlcjpwdw"),
        (f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{BODY}\n-----END RSA PRIVATE KEY-----", BODY),
        (f"-----BEGIN PRIVATE KEY-----\\n{BODY}", BODY),
        ("redis://:p@ss@cache:6379", "ss"),
        ("the login is dbsecret77, or letmeinnow", "dbsecret77"),
        ("it is letmeinnow", "letmeinnow"),
        ('{"user": {"password": "two words"}}', "two words"),
        (json.dumps(json.dumps({"apiKey": "abcdefg"})), "abcdefg"),
        ("{'client_secret': 'abcdefg'}", "abcdefg"),
        ('os.environ["SHOP_API_KEY"] = "abcdefg"', "abcdefg"),
        ("https://x.test/?access_token=abc12345&page=2", "abc12345"),
        ("DB_PASSWORD=correcthorse", "correcthorse"),
    ],
)
def test_secret_is_redacted_idempotently(text, secret):
    redacted = redactor.redact_text(text)
    assert secret not in redacted and "[REDACTED:" in redacted
    assert redactor.redact_text(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "true, sorted by created_at, 10000000 rows in /home/me/project, see https://login.example.com",
        "Reset your password: click the link. The bearer of bad news. Password: required",
        f'{{"max_tokens": 100, "next_page_token": "{BODY}", "token": "USDC"}}',
        f'{{"key": "{BODY}", "id": "call_{BODY}"}}',
        '{"authorization": "approved by the manager", "cookie": "chocolate", "password": null}',
        f"task-{BODY} risk-assessment-for-the-2026-budget https://host:8080/a@b mailto:a@b.c",
        "client = Client(api_key=settings.api_key, password=read_password2())",
        "A key file starts with -----BEGIN PRIVATE KEY----- and is kept safe.",
    ],
)
def test_text_without_secrets_is_unchanged(text):
    assert redactor.redact_text(text) == text


def test_secret_fields_get_distinct_placeholders():
    first, second = (
        redactor.redact_value({"login": [{"password": word, "max_tokens": 5}]}) for word in ("one", 1234)
    )
    assert first != second and first == redactor.redact_value(
        {"login": [{"password": "one", "max_tokens": 5}]}
    )
    assert "one" not in str(first) and "1234" not in str(second) and first["login"][0]["max_tokens"] == 5


def test_every_trace_field_is_redacted_without_mutating_original():
    key = f"sk-{BODY}"
    steps = [Step("tool", key, key, name=key, arguments={key: [key]}), Step("handoff", to=key)]
    trace = Trace(steps, key, key, {key: {"description": key}}, key, id=key, scenario=key)
    before = serialize_trace(trace)
    assert BODY not in serialize_trace(redactor.redact_trace(trace))
    assert serialize_trace(trace) == before


@given(st.text(st.characters(categories=["Cs", "L", "P", "Zs"])), st.text())
def test_secret_is_redacted_in_any_context_and_result_is_valid_unicode(before, after):
    assert SECRET.encode() not in redactor.redact_text(before + SECRET + after).encode()
