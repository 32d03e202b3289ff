import pytest

from mast_ci.config.loader import load_suite
from mast_ci.errors import MastError

CLEAN = """\
version: 1
agent:
  command: python agent.py
  timeout: 120
scenarios:
  - id: one
    input: Hello
    must_pass: true
"""


def load_config(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mast.yml").write_bytes(text.encode(encoding))
    return load_suite(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("timeout", "timout", 4, "Did you mean 'timeout'?"),
        ("version: 1", "tool: {}", 1, "Did you mean 'tools'?"),
        ("must_pass", "must-pass", 8, "Did you mean 'must_pass'?"),
        ("must_pass: true", "expect: {output_contain: x}", 8, "Did you mean 'output_contains'?"),
        ("must_pass: true", "expect: {output_matches: '('}", 8, "not a regular expression"),
        ("must_pass: true", "expect: {output_schema: {type: thing}}", 8, "thing"),
        ("must_pass: true", "expect: {output_schema: {pattern: 'a{99999999999}'}}", 8, "be compiled"),
        ("must_pass: true", "expect:\n      output_contains: #abc", 9, "has no value"),
        ("must_pass: true", "expect:\n      check:", 9, "has no value"),
        ("must_pass: true", "contract:\n      never_call:", 9, "has no value"),
        ("must_pass: true", "expect: {output_contains: ''}", 8, "string is empty"),
        ("Hello", "Refund order #123, please", 7, "takes '#123,' for the start of a comment"),
        ("must_pass: true", 'expect: {output_matches: "\\d+"}', 8, "single quotes"),
        ("must_pass: true", "expect:\n      output_excludes:\n        - Error: none", 10, "in quotes"),
        ("must_pass: true", "output_contains: x", 8, "It belongs under `expect`."),
        ("must_pass: true", "trials: 5", 8, "It belongs at the top level."),
        ("  timeout: 120", "jobs: 4", 4, "It belongs under `agent`."),
        ("must_pass: true", "must_pass: maybe", 8, "true or false"),
        ("must_pass: true", "input: Again", 8, "appears twice"),
        ("    must_pass: true", "  - id: one", 8, "already used"),
        ("    must_pass: true", "  - scenarios/*.yml", 8, "matches no file"),
        ("  - id: one\n    input", "  - input", 6, "id' is missing"),
        ("  timeout", "\ttimeout", 4, "Indent with spaces"),
        ("120", "soon", 4, "not a duration"),
        ("agent.py", "agent.py {input}", 3, "as a list"),
        ("version: 1", "version: 2", 1, "Upgrade mast-ci"),
        (CLEAN[CLEAN.index("scenarios") :], "scenarios: []", 5, "no scenarios"),
    ],
)
def test_error_names_line_and_remedy(tmp_path, old, new, line, message):
    with pytest.raises(MastError) as raised:
        load_config(tmp_path, CLEAN.replace(old, new))
    assert f"mast.yml:{line}:" in str(raised.value) and message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "\r\n\r\n"), "utf-8"),
        (CLEAN.replace("agent:", "Agent:").replace("true", "Yes").replace("120", "2m"), "utf-8"),
    ],
)
def test_encoding_line_endings_and_case_do_not_change_the_suite(tmp_path, text, encoding):
    clean, saved = load_config(tmp_path, CLEAN), load_config(tmp_path, text, encoding)
    assert saved.config.agent == clean.config.agent
    assert saved.scenarios[0].scenario == clean.scenarios[0].scenario


def test_numeric_and_boolean_scalars_keep_their_source_text(tmp_path):
    entry = "  - {id: 007, input: {n: 1, ok: no}, expect: {output_equals: no, output_excludes: 1.50}}\n"
    scenario = load_config(tmp_path, CLEAN + entry).scenarios[1].scenario
    assert (scenario.id, scenario.input) == ("007", '{"n": 1, "ok": false}')
    assert (scenario.expect.output_equals, scenario.expect.output_excludes) == ("no", ["1.50"])


def test_leading_zero_and_time_in_input_stay_strings(tmp_path):
    entry = "  - {id: two, input: {zip: 01234, at: 12:30, share: 0.5, left: 0}}\n"
    sent = load_config(tmp_path, CLEAN + entry).scenarios[1].scenario.input
    assert sent == '{"zip": "01234", "at": "12:30", "share": 0.5, "left": 0}'


def test_number_sign_is_accepted_in_quotes_blocks_and_comments(tmp_path):
    entry = "  # see #1\n  - id: two # after #2\n    input: 'Order #3'\n    description: |\n      Order #4\n"
    scenario = (
        load_config(tmp_path, CLEAN + entry + "    expect: {output_equals: ''}\n    tags:")
        .scenarios[1]
        .scenario
    )
    assert (scenario.input, scenario.description) == ("Order #3", "Order #4\n")


def test_scenario_files_keep_their_own_file_and_line(tmp_path):
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases/a.yml").write_text("# payments\n- id: two\n- id: three\n")
    suite = load_config(tmp_path, CLEAN + "  - cases/*.yml\n  - cases/a.yml\n")
    locations = [(loaded.scenario.id, loaded.file.name, loaded.line) for loaded in suite.scenarios]
    assert locations == [("one", "mast.yml", 6), ("two", "a.yml", 2), ("three", "a.yml", 3)]


def test_fingerprint_ignores_metadata_keys(tmp_path):
    def get_fingerprint(text):
        return load_config(tmp_path, text).scenarios[0].scenario.fingerprint

    assert get_fingerprint(CLEAN) == get_fingerprint(CLEAN.replace("must_pass: true", "tags: [slow]"))
    assert get_fingerprint(CLEAN) != get_fingerprint(CLEAN.replace("Hello", "Goodbye"))
    assert get_fingerprint(CLEAN) != get_fingerprint(CLEAN + "    expect: {output_contains: x}\n")


def test_overlong_template_directory_is_rejected(tmp_path):
    with pytest.raises(MastError, match="is not a directory"):
        load_config(tmp_path, f"{CLEAN}templates: {'a' * 5000}").get_template_directory()
