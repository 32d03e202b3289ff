"""Scenarios that `from:` builds from a dataset."""

import csv
import json
import re
import subprocess

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mast_ci.config.dataset_rows import read_rows
from mast_ci.config.loader import load_suite
from mast_ci.errors import MastError

FAQ = {"id": "faq-{id}", "input": "{question}", "expect": {"output_contains": "{Right answer}"}}
CLEAN = 'id,question,right_answer\n007,"Bags, how many?",2.50\nb,"Two\nlines",é\n'
ROWS = [("faq-007", "Bags, how many?", ["2.50"]), ("faq-b", "Two\nlines", ["é"])]
JSON = [
    '{"id": "007", "question": "Bags, how many?", "Right Answer": 2.50}',
    '{"ID": "b", "question": "Two\\nlines", "right_answer": "é"}',
]
HOSTILE = "$(touch hacked) `touch hacked` '; touch hacked; \" {id} ${HOME} a.*(b \\ *"


def load_scenarios(directory, text, name="cases.csv", template=FAQ, **agent):
    (directory / name).write_bytes(text.encode())
    suite = {"agent": {"command": "cat", **agent}, "scenarios": [{"from": name, **template}]}
    (directory / "mast.yml").write_text(yaml.safe_dump(suite))
    return [item.scenario for item in load_suite(directory).scenarios]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cases.csv", CLEAN),
        ("cases.csv", CLEAN.replace(" ", "\N{NO-BREAK SPACE}")),
        ("cases.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        (
            "cases.csv",
            'sep=;\nOurs;;\n\n ID ;Question;Right answer;\n007;Bags, how many?;2.50;\n;;;\nb;"Two\nlines";é',
        ),
        (
            "cases.tsv",
            'note\tid\tquestion\tright-answer\n\t007\tBags, how many?\t2.50\n\tb\t"Two\nlines"\té\n',
        ),
        ("cases.jsonl", "\ufeff" + "\r\n\r\n".join(JSON)),
        ("cases.json", "\n".join(JSON)),
        ("cases.json", f"[\n{','.join(JSON)}]"),
        ("cases.json", f'{{"cases": [{",".join(JSON)}]}}'),
    ],
)
def test_dataset_formats_give_the_same_scenarios(tmp_path, name, text):
    assert [
        (item.id, item.input, item.expect.output_contains) for item in load_scenarios(tmp_path, text, name)
    ] == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "cases.csv",
            "id,questoin,right_answer\n1,a,b",
            "cases.csv:1: row 1: the header has no column 'question'. Did you mean 'questoin'",
        ),
        ("cases.csv", CLEAN + "007,a,b", "cases.csv:5: row 4: the id 'faq-007' is already used at row 2"),
        ("cases.csv", CLEAN + "c,a", "row 4: the column 'Right answer' is missing"),
        ("cases.csv", CLEAN + "c,a,b,c", "row 4: it has more cells"),
        ("cases.csv", CLEAN + "c,a,", "cases.csv:5: row 4: the cell 'Right answer' is empty"),
        ("cases.csv", CLEAN + "c" * 200 + ",a,b", "with row 4 of"),
        ("cases.csv", CLEAN + "Total,,2", "row of totals"),
        ("cases.csv", CLEAN + 'c,"a,b', "cases.csv:5: cannot be read as CSV"),
        ("cases.csv", "id,id,question,right_answer\n1,2,a,b", "appears twice"),
        ("cases.csv", "id,question,right_answer\n", "contains no rows"),
        ("cases.jsonl", JSON[0] + '\n{"id": 2}', "cases.jsonl:2: row 2: the column"),
        ("cases.jsonl", JSON[0] + "\n{", "cases.jsonl:2: cannot be read as JSON"),
        ("cases.json", "[1]", "row 1: it is not a JSON object"),
        ("cases.json", "[" * 100_000, "too deep"),
        ("cases.xlsx", "PK", "Save the sheet as CSV"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_dataset_error_names_file_and_row(tmp_path, name, text, message):
    with pytest.raises(MastError, match=re.escape(message)):
        load_scenarios(tmp_path, text, name)


@pytest.mark.parametrize(
    "check",
    [
        "printf %s {text}",
        "printf %s '{text}'",
        'printf %s "{text}"',
        ["printf", "%s", "{text}"],
        ["sh", "-c", 'printf %s "{text}"'],
    ],
)
def test_a_cell_stays_text_in_a_command(tmp_path, check):
    [scenario] = load_scenarios(
        tmp_path, json.dumps([{"text": HOSTILE}]), "cases.json", {"expect": {"check": check}}
    )
    command = scenario.expect.check
    process = subprocess.run(
        command, shell=isinstance(command, str), cwd=tmp_path, capture_output=True, text=True
    )
    assert process.stdout == HOSTILE and not (tmp_path / "hacked").exists()


def test_a_cell_stays_text_in_templates_and_patterns(tmp_path):
    template = {
        "input": '{text} {{text}} {"a": 1}',
        "turns": [{"when": "{text}", "say": "{text}"}],
        "expect": {"output_matches": r"^{text}\d{2}$", "rubric": "Agrees with: {text}"},
        "contract": {"never_call": {"tool": "{tool}", "arguments": {"x": {"matches": "{text}"}}}},
    }
    [scenario] = load_scenarios(
        tmp_path, json.dumps([{"id": 1, "text": HOSTILE, "tool": "*"}]), "cases.json", template
    )
    [call] = scenario.contract.never_call
    assert (scenario.id, scenario.input, scenario.turns[0].say) == (
        "cases-1",
        HOSTILE + ' {text} {"a": 1}',
        HOSTILE,
    )
    assert scenario.expect.rubric == [f"Agrees with: {HOSTILE}"]
    assert re.search(scenario.expect.output_matches[0], HOSTILE + "12")
    assert (
        scenario.turns[0].when == call.arguments["x"]["matches"] == re.escape(HOSTILE) and call.tool == "[*]"
    )


def test_json_row_can_supply_data_but_not_settings(tmp_path):
    row = json.dumps([{"id": 1, "order": {"n": 7}, "later": ["a", "b"], "wish": {"check": "touch hacked"}}])
    [scenario] = load_scenarios(tmp_path, row, "cases.json", {"input": {"order": None}, "turns": "{later}"})
    assert (scenario.input, scenario.turns) == ('{"n": 7}', ["a", "b"])
    with pytest.raises(MastError, match="keys and values"):
        load_scenarios(tmp_path, row, "cases.json", {"expect": "{wish}"})


@pytest.mark.parametrize("blank", ["", " ", None])
@pytest.mark.parametrize(
    "check",
    [
        {"expect": {"output_matches": "(?i){expected}"}},
        {"expect": {"rubric": "Agrees with: {expected}"}},
        {"expect": {"check": "grep -q {expected}"}},
        {"contract": {"must_call": {"tool": "pay", "arguments": {"to": {"matches": "^{expected}"}}}}},
    ],
)
def test_empty_assertion_cell_is_rejected(tmp_path, check, blank):
    with pytest.raises(MastError, match="row 2: the cell 'expected' is empty"):
        load_scenarios(tmp_path, json.dumps([{"expected": "a"}, {"expected": blank}]), "cases.json", check)


@pytest.mark.parametrize("name", ["don't say", "2nd answer", "price ($)"])
def test_invalid_placeholder_column_name_is_rejected(tmp_path, name):
    template = {"input": "{q}", "expect": {"output_excludes": f"{{{name}}}"}}
    with pytest.raises(MastError, match="Rename the column"):
        load_scenarios(tmp_path, f"q,{name}\na,b", template=template)


def test_empty_turn_cell_is_skipped(tmp_path):
    template = {"input": "{first}", "turns": ["{second}", {"when": "sure", "say": "{third}"}]}
    scenarios = load_scenarios(tmp_path, "first,second,third\na,b,c\na,b,\na,,", template=template)
    assert [len(item.turns) for item in scenarios] == [2, 1, 0]


def test_json_row_can_supply_conditional_turns_and_call_arguments(tmp_path):
    row = {"turns": [{"when": "(?i)code", "say": "LL0234"}], "one": {"tool": "pay"}}
    row["many"] = [{"tool": "mail", "arguments": {"to": "Ann"}}, "ca*"]
    template = {"turns": "{turns}", "contract": {"must_call": "{one}", "never_call": "{many}"}}
    [scenario] = load_scenarios(tmp_path, json.dumps([row]), "cases.json", template)
    assert [(turn.when, turn.say) for turn in scenario.turns] == [("(?i)code", "LL0234")]
    calls = [*scenario.contract.must_call, *scenario.contract.never_call]
    assert list(map(str, calls)) == ["pay", 'mail({"to": "Ann"})', "ca[*]"]


def test_a_cell_may_name_a_tool_or_an_argument_but_no_setting(tmp_path):
    template = {
        "tools": {"{tool}": "deny"},
        "contract": {"never_call": {"tool": "get", "arguments": {"{key}": 1}}},
    }
    [scenario] = load_scenarios(tmp_path, "tool,key\npay,check", template=template, capture="proxy")
    assert scenario.tools["pay"].deny and scenario.contract.never_call[0].arguments == {"check": 1}
    with pytest.raises(MastError, match="unknown key"):
        load_scenarios(tmp_path, "tool,key\npay,check", template={"expect": {"{key}": "{tool}"}})


@pytest.mark.parametrize("template", [{"id": "{n}", "input": "{q}"}, {"input": "{q}"}])
def test_sorting_the_file_changes_no_id_and_no_fingerprint(tmp_path, template):
    one, other = (
        load_scenarios(tmp_path, text, template=template) for text in ("n,q\n1,a\n2,b", "q,n\nb,2\na,1")
    )
    assert {item.id: item.fingerprint for item in one} == {item.id: item.fingerprint for item in other}
    assert len({item.fingerprint for item in one}) == 2


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('ab ,;\t|"\n{}é').map(str.strip), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_csv_round_trip(tmp_path, texts, delimiter):
    with (tmp_path / "written").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "q"), *enumerate(texts)])
    scenarios = load_scenarios(
        tmp_path, (tmp_path / "written").read_text(), template={"id": "{id}", "input": "{q}"}
    )
    assert [item.input for item in scenarios] == texts


def test_json_dataset_may_have_code_fence_and_missing_values(tmp_path):
    (path := tmp_path / "cases.jsonl").write_text('```jsonl\n{"question": "Why?", "answer": NaN}\n```\n')
    [row] = read_rows(path, ["question"])
    assert (row.line, row.cells) == (2, {"question": "Why?", "answer": None})
