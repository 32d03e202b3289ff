import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.errors import MastError
from mast_ci.parsing.yaml_document import read_yaml, resolve_scalars

ALIAS_BOMB = "a0: &a0 [x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))
WORDS = st.text(st.characters(codec="ascii", min_codepoint=32, max_codepoint=126), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=4),
)


def parse_text(directory, text):
    file = directory / "file.yml"
    file.write_text(text, encoding="utf-8")
    return read_yaml(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIAS_BOMB, "expands to more than"),
        ("[" * 100 + "]" * 100, "nests deeper"),
        ("version:\u00a01\nagent:\n  command: x\n", "no-break space in line 1"),
        ("```yaml\nversion: 1\n```\n", "belong to Markdown"),
        ("[" * 100_000, "nest"),
        ("a: &a [*a]", "is not defined"),
        ("a: 1\n---\nb: 2", "single document"),
        ("a: {{ x }}", "Quote text"),
        ("a: \x00", "control characters"),
    ],
    ids=lambda text: repr(text[:16]),
)
def test_oversized_or_malformed_yaml_is_rejected(tmp_path, text, message):
    with pytest.raises(MastError, match=message):
        parse_text(tmp_path, text)


def test_explicit_keys_override_merge_keys(tmp_path):
    data = parse_text(tmp_path, "base: &base {a: x, b: y}\nmine: {b: z, <<: *base}").data
    assert data["mine"] == {"a": "x", "b": "z"}


@given(VALUES)
def test_any_json_value_reads_back_the_same(tmp_path_factory, value):
    assert resolve_scalars(parse_text(tmp_path_factory.getbasetemp(), json.dumps(value)).data) == value


@given(st.text("ab:-[]{}&*!<|>'\"#%?, \n\t1.", max_size=40))
def test_any_text_gives_data_or_an_error_with_a_line(tmp_path_factory, text):
    try:
        assert parse_text(tmp_path_factory.getbasetemp(), text).get_line([]) >= 1
    except MastError as error:
        assert error.line and error.remedy
