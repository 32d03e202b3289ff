import pytest

from mast_ci.spec.redaction import DefinitionRedactor
from mast_ci.traces.redaction.redactor import Redactor

SECRET = "9f8e7d6c5b4a39281706"


def redact_text(text):
    return DefinitionRedactor(Redactor({})).redact_text(text)


@pytest.mark.parametrize(
    "template",
    [
        'os.environ["SERPER_API_KEY"] = "{}"',
        'os.environ.setdefault("SERPER_API_KEY", "{}")',
        "api_key=os.getenv('DB_PASSWORD', '{}')",
        'api_key: str | None = "{}"',
        'api_key=SecretStr("{}")',
        'API_KEY      = f"{}"',
        'API_KEY = (\n    "{}"\n)',
        "api_key:\n    {}",
        "api_key:\t{}",
        "api_key: {}==",
        'connect("password={}")',
    ],
)
def test_secret_is_redacted_in_every_assignment_syntax(template):
    text = template.format(SECRET)
    assert SECRET not in redact_text(text)
    assert redact_text(text).count("\n") == text.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        'api_key=os.getenv("OPENAI_API_KEY")',
        'os.environ["OPENAI_API_KEY"] = os.environ["OTHER_API_KEY"]',
        'needed = ["SERPER_API_KEY", "OPENAI_API_KEY"]',
        "password:\n  description: What the user types",
        "output_key: research_notes",
    ],
)
def test_secret_name_without_value_is_preserved(text):
    assert redact_text(text) == text
