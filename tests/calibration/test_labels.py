import json
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.calibration.labels import read_labels
from mast_ci.errors import MastError
from mast_ci.reports.csv_writer import write_csv

FAILED_LABEL = {
    "trace": "runs/a.json",
    "task_id": 7,
    "trial": 0,
    "passed": False,
    "modes": ["FM-3.3", "FM-1.3"],
}
PASSED_LABEL = {"trace": "runs/b.json", "passed": True, "modes": [], "date": "2026-03-01", "note": "ignored"}
EQUIVALENT_FILES = {
    "labels.jsonl": f"\ufeff{json.dumps(FAILED_LABEL)}\r\n\r\n{json.dumps(PASSED_LABEL)}",
    "plain.csv": 'trace,task_id,trial,passed,modes,date\nruns/a.json,7,0,false,"FM-1.3, FM-3.3",\n'
    "runs/b.json,,,true,none,2026-03-01\n",
    "typed.csv": "\ufeffOur labels;;\r\n\r\nTrace;Task ID;Trial;Passed;Failure modes;Date;Notes\r\n"
    "runs\\a.json; 7 ;0;FAIL;fm-3.3 1.3;;x\r\n;;;;;;\r\n./runs/b.json;;n/a;Yes;;1 March 2026\r\n",
    "names.tsv": "modes\ttrace\tpassed\ttask_id\ttrial\tdate\nStep repetition|incorrect verification\t"
    "runs/a.json\t0\t7\t0.0\n-\truns/b.json\t1\t\t\t2026/03/01\n",
}


def parse_labels(tmp_path, text, name="labels.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return read_labels(tmp_path / name)


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_formats_produce_same_labels(tmp_path, name):
    labels = parse_labels(tmp_path, EQUIVALENT_FILES[name], name)
    assert [
        (label.trace, label.task_id, label.trial, label.passed, label.modes, label.date) for label in labels
    ] == [
        (tmp_path / "runs/a.json", "7", 0, False, ["FM-1.3", "FM-3.3"], None),
        (tmp_path / "runs/b.json", None, None, True, [], date(2026, 3, 1)),
    ]


def test_empty_modes_differ_from_unlabelled_modes(tmp_path):
    assert [label.modes for label in parse_labels(tmp_path, "trace,modes\na,\nb,?\nc\n")] == [[], None, None]
    assert parse_labels(tmp_path, "trace,passed\na,true\n")[0].modes is None


def test_code_fence_is_skipped_and_task_id_total_is_accepted(tmp_path):
    (label,) = parse_labels(tmp_path, "```csv\ntask_id,trace,passed\ntotal,a.json,true\n```\n")
    assert label.task_id == "total"


def test_trace_column_is_optional(tmp_path):
    (label,) = parse_labels(tmp_path, "date,modes\n2026-01-05,X-PROMISE\n")
    assert (label.trace, label.modes, label.line) == (None, ["X-PROMISE"], 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('trace,modes,note\na,FM-1.1,"two\nlines"\nb,FM-3.4\n', r":4: modes: 'FM-3.4' is not a failure mode"),
        ("trace,modes\na,FM-1.1,FM-1.2\n", ":2: row 2: it has more cells than the header"),
        ('trace,modes\na,"FM-1.1\nb,FM-1.2\n', ":2: cannot be read as CSV"),
        ("trace,passed\na,maybe\n", ":2: passed: 'maybe' is not an outcome"),
        ("trace,step\na,-1\n", ":2: step: "),
        ("trace,date\na,01/02/2026\n", "could be 2026-01-02 or 2026-02-01"),
        ("trace,modes,Mode\n", "a column appears twice"),
        ("trace,modes\n", "contains no labels"),
        ("trace,passed,step\na,1,3\nTotal,1,3\n", ":3: row 3: it is a row of totals"),
        ("date,task_id,modes\n2026-01-05,a,FM-1.1\n,Grand total:,\n", ":3: row 3: it is a row of totals"),
        ("", "has no header"),
        ('{"trace": "a"}\n{"trace": \n', ":2: cannot be read as JSON"),
        ('[{"trace": "a"},\n{"trace": "b", "trial": "x"}]', ": row 2: trial"),
        ('{"file": "a"}\n', ":1: has neither"),
        ('{"trace": "a\\u0000"}\n', ":1: trace: .* is not a valid path"),
    ],
)
def test_invalid_label_error_includes_line(tmp_path, text, message):
    with pytest.raises(MastError, match=message):
        parse_labels(tmp_path, text)


@given(st.sampled_from(["", "trace,modes,step\n", '{"trace": "a", "modes": ']), st.text())
def test_arbitrary_text_is_parsed_or_rejected(tmp_path_factory, prefix, text):
    try:
        assert parse_labels(tmp_path_factory.getbasetemp(), prefix + text)
    except MastError as error:
        assert error.file


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)"])
def test_formula_is_escaped_and_round_trips(tmp_path, text):
    sheet = tmp_path / "sheet.csv"
    write_csv(sheet, ["trace", "agent", "note", "change"], [["a", text, f"\t{text}", -1.5]])
    assert sheet.read_text("utf-8-sig").splitlines()[1] == f'"a","\'{text}","\'\t{text}",-1.5'
    assert read_labels(sheet)[0].agent == text


@pytest.mark.parametrize(
    "text",
    [
        '[\n  {"trace": "a.json", "trial": 12, "passed": 0}\n]',
        '```json\r\n{"trace": "a.json", "trial": 12, "passed": false}\r\n```\r\n',
        '{"trace": "a.json", "trial": 12.0, "passed": false, "agent": NaN, "modes": NaN, "step": NaN}',
        "trace,trial,passed,step\na.json,1.2E+01,false,NaN\n",
    ],
    ids=["list", "code fence", "data frame", "exponent"],
)
def test_exported_forms_give_the_same_label(tmp_path, text):
    (path := tmp_path / "labels.txt").write_text(text)
    [label] = read_labels(path)
    expected = {"trace": tmp_path / "a.json", "trial": 12, "passed": False}
    assert label.model_dump(exclude={"line"}, exclude_none=True) == expected
