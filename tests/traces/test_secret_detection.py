"""Detection of credentials in common syntaxes, and of false positives that resemble them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mast_ci.spec.redaction import DefinitionRedactor
from mast_ci.traces.redaction.redactor import Redactor

redactor = Redactor({})
ALPHANUMERIC_SECRET, ALPHABETIC_SECRET = "Zq81mXv4Lp09TtR7wy", "plumbersgiraffewaltz"

CREDENTIAL_TEMPLATES = [
    "deploy --password § --force",
    "deploy --db-password=§",
    "vault login --api-key '§'",
    'Connect-Shop -Password "§"',
    '["deploy", "--client-secret", "§"]',
    "args:\n  - --password\n  - §\n",
    "curl -s -u admin:§ http://127.0.0.1/x",
    "curl http://127.0.0.1/x \\\n  --user 'admin:§'",
    "mysql -uroot -p§ shop",
    "cd /srv\nmysqldump -h db -p'§' shop",
    '["mysql", "-p§"]',
    "sshpass -p § ssh host",
    "docker login -u me -p § registry.test",
    "echo § | docker login -u me --password-stdin",
    "redis-cli -h cache -a § ping",
    "sqlcmd -U sa -P §",
    "openssl rsa -passin pass:§",
    'curl -H "Authorization: Token §" x',
    "Proxy-Authorization: ApiKey §",
    "Authorization: Bearer §",
    "curl -H 'X-Api-Key: §' x",
    'Authorization: Digest username="me", response="§"',
    "Authorization: SharedKey account:§=",
    "create user app identified by '§';",
    "requirepass §",
    "Cookie: theme=dark; session=§",
    'requests.get(url, auth=("me", "§"))',
    "password: §",
    "db:\r\n  user: app\r\n  password: §  # rotate\r\n",
    "password: |\n  §\n",
    "[db]\npassword = §\nport = 5432",
    "spring.datasource.password=§",
    "export SHOP_TOKEN=§",
    "DB_PASS=§ ./start",
    "SECRET_KEY_BASE: §",
    "'password' => '§'",
    "**Password:** §",
    "host=db password=§ user=app",
    "<password>§</password>",
    '<wsse:Password Type="text">§</wsse:Password>',
    "<apiKey>\n  <![CDATA[§]]>\n</apiKey>",
    '<add key="ApiKey" value="§"/>',
    '<entry key="db.password">§</entry>',
    "<name>fs.secret.password</name>\n<value>§</value>",
    '[{"name": "DB_PASSWORD", "value": "§"}]',
    '{\n  "name": "SHOP_TOKEN",\n  "value": "§"\n}',
    '{"value": "§", "name": "DB_PASSWORD"}',
    '{"Name": "/shop/db/password", "Type": "SecureString", "Value": "§"}',
    "{'key': 'api_key', 'value': {'stringValue': '§'}}",
    "env:\n  - name: DB_PASSWORD\n    value: §\n  - name: PORT\n",
    "env:\n  - value: §\n    name: DB_PASSWORD\n",
    "Uid=sa;Pwd=§;",
    "Server=db;Password=§;Encrypt=yes",
    "UID=sa;PWD={§};",
    "AccountName=a;AccountKey=§==;",
    "Endpoint=sb://a/;SharedAccessKey=§=",
    "https://files.test/b?sv=2022&sig=§&se=1",
    "https://files.test/b?a=1&amp;X-Amz-Signature=§",
    "https://maps.test/b?key=§",
    "CREATE USER app IDENTIFIED BY '§';",
    "ALTER ROLE app WITH PASSWORD '§';",
    "machine host login me password §",
    "ENV API_KEY §",
    "aws configure set aws_secret_access_key §",
]


@pytest.mark.parametrize("secret", [ALPHANUMERIC_SECRET, ALPHABETIC_SECRET])
@pytest.mark.parametrize("form", CREDENTIAL_TEMPLATES)
def test_credential_is_redacted_in_text_json_and_definition(form, secret):
    text = form.replace("§", secret)
    redacted = redactor.redact_text(text)
    assert secret[:6] not in redacted and secret[-6:] not in redacted
    assert redacted.startswith(form[:6].split("§")[0]) and redactor.redact_text(redacted) == redacted
    assert secret not in json.loads(redactor.redact_text(json.dumps({"command": text})))["command"]
    definition = DefinitionRedactor(redactor).redact_text(text)
    assert secret not in definition and definition.count("\n") == text.count("\n")


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("My password is Hunter22, thanks", "Hunter22"),
        ("gh auth --token swordfish", "swordfish"),
        ("<Token>swordfish1234</Token>", "swordfish"),
        ('define("DB_PASSWORD", "swordfish123");', "swordfish"),
        ("password: swordfish", "swordfish"),
        ("password: p&ss^w0rd!x", "w0rd"),
        ("deploy --password swordfish", "swordfish"),
        ("Authorization: Splunk 1234abcd-5678-90ef", "1234abcd"),
        *[
            (f"use {prefix}{ALPHANUMERIC_SECRET * 2}", ALPHANUMERIC_SECRET)
            for prefix in ("lsv2_pt_", "tvly-", "glrt-", "dop_v1_", "hvs.")
        ],
    ],
)
def test_short_and_prefixed_credentials_are_redacted(text, secret):
    assert secret not in redactor.redact_text(text)


@pytest.mark.parametrize(
    "value",
    [
        {"env": [{"name": "DB_PASSWORD", "value": ALPHABETIC_SECRET}]},
        {"ParameterKey": "DbPassword", "ParameterValue": ALPHABETIC_SECRET},
        {"key": "api_key", "value": {"stringValue": ALPHABETIC_SECRET}},
        {"db_password": {"sensitive": True, "value": ALPHABETIC_SECRET}},
        {"headers": {"X-Api-Key": [ALPHABETIC_SECRET]}},
        {"argv": ["deploy", "--password", f"two {ALPHABETIC_SECRET}", "--force"]},
        {"argv": ["curl", "-u", f"me:{ALPHABETIC_SECRET}"]},
        {"argv": ["mysql", f"-p{ALPHABETIC_SECRET}"]},
    ],
)
def test_credential_is_redacted_in_arguments(value):
    redacted = redactor.redact_value(value)
    assert ALPHABETIC_SECRET not in str(redacted) and redactor.redact_value(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "Use the --password option, or pass --token TOKEN. The --api-key argument is required.",
        "  --password string   The password\n  --password-file /run/pw\n  --no-password database",
        "mkdir -p build/output && ssh -p 2222 host && docker run -u 1000:1000 -p 8080:80 image",
        "mysql -u root -p shop; curl x | sort -u a:b; find . -path x -print",
        'mysql -p"$DB_PASSWORD"; curl -u "$USER:$TOKEN" x; deploy --password "${PASSWORD}"',
        "password: required\nPassword: incorrect\nsecret: db-credentials\ntoken: USDC",
        "password: SecretStr\npassword = new_password\nself.password = password\npassword = args.password",
        'connect(password=hashed, user=name); word = input("Password: ").strip("x")',
        "Reset your password: immediately\nThe password is 8-character. The token is base64-encoded.",
        "PWD=/home/me/project OLDPWD=/home/me NOPASSWD: /bin/true",
        "Authorization: Token required. Prior authorization: approved yesterday",
        'STATE_KEY = "_code_execution_context"; Auth: NavigatorScreenParams; PWD={password};',
        'click.option("--api-key", envvar="SHOP_KEY"); Authorization: Bearer YOUR_API_KEY',
        'needs = ["SHOP_API_KEY", "OAUTH2_CLIENT_ID"]; the row is identified by "order_id"',
        "Run login <user> <password> and see <b>this</b>",
        '[{"name": "PORT", "value": "8080"}, {"name": "DB_PASSWORD", "valueFrom": {"key": "password"}}]',
        "- name: DB_PASSWORD\n- value: production\n  name: STAGE",
        "- name: STAGE\n  value: production\n- name: DB_PASSWORD\n  valueFrom: {}",
        '{"name": "password", "type": "string", "description": "What the user types"}',
        f"https://a.test/?key=price&page_token={ALPHANUMERIC_SECRET}&design={ALPHANUMERIC_SECRET} "
        f"CACHE_KEY={ALPHANUMERIC_SECRET}",
        f'{{"signature": "{ALPHANUMERIC_SECRET}", "boarding_pass": "AB1234567", "pass": "yes"}}',
    ],
)
def test_text_mentioning_credentials_is_unchanged(text):
    assert redactor.redact_text(text) == text


@pytest.mark.parametrize(
    "value",
    [
        {"required": ["password", "address1"], "properties": {"password": {"type": "string"}}},
        {"name": "PORT", "value": "8080"},
        {"password": ["Too short", "Too common"], "pwd": "/home/me"},
        ["git", "log", "-p", "--author", "someone1"],
    ],
)
def test_arguments_mentioning_credentials_are_unchanged(value):
    assert redactor.redact_value(value) == value


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*CREDENTIAL_TEMPLATES, "İ", "é", '"', "'", "\\", "<", "a b"]), max_size=5))
def test_credentials_are_redacted_in_any_line_order_and_json_stays_valid(lines):
    text = "\n".join(lines).replace("§", ALPHANUMERIC_SECRET)
    assert ALPHANUMERIC_SECRET not in redactor.redact_text(text)
    assert ALPHANUMERIC_SECRET not in json.loads(redactor.redact_text(json.dumps(text)))
