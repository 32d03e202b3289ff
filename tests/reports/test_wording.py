"""The truncation function that all messages and reports share."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.wording import truncate


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "key sk-12…"), ({"keep_end": True}, "key s… end"), ({"whole_words": True}, "key …")],
)
def test_truncate_marks_omitted_text(options, expected):
    assert truncate("key sk-123456 end", 10, **options) == expected


@pytest.mark.parametrize("options", [{}, {"keep_end": True}, {"whole_words": True}])
@given(text=st.text("ab "), max_length=st.integers(2, 20))
def test_truncate_respects_max_length_and_keeps_short_text(options, text, max_length):
    truncated = truncate(text, max_length, **options)
    assert len(truncated) <= max_length
    assert (truncated == text) == (len(text) <= max_length)
