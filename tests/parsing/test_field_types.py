from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mast_ci.parsing.field_types import parse_date, parse_proportion
from mast_ci.taxonomy import parse_mode, parse_mode_or_category


@pytest.mark.parametrize("text", ["20%", "20 %", "0.2", ".2", "20,0%", 0.2])
def test_parse_proportion_accepts_percentages_and_fractions(text):
    assert parse_proportion(text) == 0.2


@pytest.mark.parametrize(("text", "message"), [("20", "Write 20%"), ("120%", "at most"), ("-1", "like 20%")])
def test_ambiguous_proportion_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        parse_proportion(text)


@given(st.floats(0, 1).filter(lambda proportion: proportion == 0 or proportion > 1e-9))
def test_proportion_round_trip(proportion):
    assert parse_proportion(abs(proportion)) == proportion


@given(
    st.dates(date(1990, 1, 1), date(2200, 1, 1)),
    st.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d %B %Y", "%b %d, %Y", "%Y-%m-%dT10:00:00Z"]),
)
def test_dates_in_any_clear_spelling(day, spelling):
    assert parse_date(day.strftime(spelling)) == day


def test_ambiguous_date_is_rejected():
    assert parse_date("13/02/2027") == parse_date("02/13/2027") == date(2027, 2, 13)
    with pytest.raises(ValueError, match="2027-01-02 or 2027-02-01"):
        parse_date("01/02/2027")


@pytest.mark.parametrize("text", ["FM-3.3", "fm-3.3", "FM3.3", "fm_3_3", "3.3", "Incorrect Verification"])
def test_parse_mode_accepts_common_spellings(text):
    assert parse_mode(text) == parse_mode_or_category(text) == "FM-3.3"


@pytest.mark.parametrize("text", ["FM-3.4", "FC4", "verification"])
def test_an_unknown_mode_is_refused(text):
    with pytest.raises(ValueError, match=text):
        parse_mode_or_category(text)
