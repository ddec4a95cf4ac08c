"""Dates are read as hospitals write them, and one that is ambiguous names what settles it."""

import io
from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pyreadstat
import pytest
import xlsxwriter

from harness import shared
from plan_files import plan_rows
from wardfed_common.errors import WardfedError

DATES = [date(2020, 12, 31), date(2019, 2, 1), date(2020, 2, 29), date(1998, 7, 4)]
DAYS = [18627, 17928, 18321, 10411]  # as.numeric(as.Date(...))
TIMES = [datetime(each.year, each.month, each.day, 23, 30) for each in DATES]
ANALYSIS = {"kind": "describe"}


@pytest.fixture
def read(tmp_path):
    def days(cells, own="", name="t.csv", other=None, **data):
        content = cells
        if isinstance(cells, list):
            others = other or ["2001-01-01"] * len(cells)
            content = "a,b\n" + "".join(f'"{a}",{b}\n' for a, b in zip(cells, others, strict=True))
        data = {"dates": ["a", "b"], "derive": {"days": "a - b"}, "missing": "drop"} | data
        return plan_rows(tmp_path, content, ANALYSIS, own=own, name=name, **data).columns["a"]

    return days


@pytest.mark.parametrize(
    "form",
    [
        *("%F", "%F %T", "%FT%T.%fZ", "%FT%H:%M+01:00", "%F %T UTC", "%Y/%m/%d", "%Y.%m.%d."),
        *("%d/%m/%Y", "%m/%d/%Y", "%-m/%-d/%Y %-I:%M %p", "%d.%m.%Y", "%-d. %-m. %Y", "%d-%m-%Y"),
        *("%d-%b-%Y", "%d%^b%Y", "%d%^b%Y:%T", "%B %-d, %Y", "%a, %d %b %Y", "%Y-%b-%d"),
        *("%Y%m%d", "%Y%m%d%H%M%S", "%d%m%Y", "%d/%m/%y", "%m/%d/%y", "%d-%b-%y", " %F\xa0"),
    ],
)
def test_written_forms(read, form):
    assert read([each.strftime(form) for each in TIMES]).tolist() == DAYS


@pytest.mark.parametrize(
    ("cells", "own"),
    [
        (["31. Dez. 2020", "1 févr. 2019", "29th February 2020", "4-jul-1998"], ""),
        ([f"{days + 25569}.75" for days in DAYS], ""),
        ([days + 3653 for days in DAYS], 'date_origin = "1960-01-01"'),
        ([each.strftime("%y/%m/%d") for each in DATES], 'date_order = "ymd"'),
    ],
)
def test_other_forms(read, cells, own):
    assert read(cells, own).tolist() == DAYS


@pytest.mark.parametrize("cells", [DATES, TIMES])
@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.sav", "t.dta", "t.xpt"])
def test_real_date_cells(read, tmp_path, name, cells):
    frame = pl.DataFrame({"a": [*cells, None], "b": [cells[0]] * 5})
    if name == "t.parquet":
        frame.write_parquet(tmp_path / name)
    elif name == "t.xlsx":
        with xlsxwriter.Workbook(tmp_path / name, {"date_1904": True}) as book:
            frame.write_excel(book)
    else:
        write = getattr(pyreadstat, f"write_{name[2:].replace('xpt', 'xport')}")
        write(frame, str(tmp_path / name))
    np.testing.assert_array_equal(read(None, name=name), [*DAYS, np.nan])


def test_a_time_zone_leaves_the_local_date(read):
    local = [each.replace(tzinfo=ZoneInfo("America/Chicago")) for each in TIMES]
    pl.DataFrame({"a": local, "b": DATES}).write_parquet(file := io.BytesIO())
    assert read(file.getvalue(), name="t.parquet").tolist() == DAYS


@pytest.mark.parametrize(
    ("cells", "message", "own", "first"),
    [
        (
            ["01/02/2019", "03/03/2019"],
            'row 2.*no date in the file shows.*"dmy"',
            'date_order = "dmy"',
            17928,
        ),
        (["19-Feb-01"], "may have the year first", 'date_order = "ymd"', 17928),
        (["02.01.2019"], 'date_order = "mdy"', 'date_order = "mdy"', 17928),
        (
            ["19/02/01", "20/03/05", "13/02/02", "19/04/30"],
            "year first",
            'date_order = "ymd"',
            17928,
        ),
        (["21581", "21600"], '"1960-01-01" for SAS', "date_origin = 1960-01-01", 17928),
        (["43497", "1955"], "row 3.*may not be a date", "missing_codes = { a = 1955 }", 17928),
        (
            ["2019-02-01", "unknown"],
            "'unknown' is not a date",
            "missing_codes.a = 'unknown'",
            17928,
        ),
        (["2019-02-01", "0000-00-00"], "is not a date", "missing_codes.a = '0000-00-00'", 17928),
        (
            ["01/02/2019", "31/12/9999"],
            r'a = \["9999-12-31"\]',
            "missing_codes.a = 9999-12-31",
            17928,
        ),
        (["2019-02-01", "1/1/1900"], "placeholder", "missing_codes.a = '1900-01-01'", 17928),
        (["2019-02-01", "1970-01-01"], "placeholder", "measured.a = '1970-01-01'", 17928),
    ],
)
def test_a_doubt_names_what_settles_it(read, cells, message, own, first):
    with pytest.raises(WardfedError, match=message):
        read(cells)
    assert read(cells, own)[0] == first


def test_years_of_two_digits_may_be_in_either_century(read):
    births = [f"31/12/{year:02}" for year in range(5, 99)]
    with pytest.raises(WardfedError, match=r"either century.*latest_year"):
        read(births)
    assert read(births, "latest_year = 1999")[0] == (date(1905, 12, 31) - date(1970, 1, 1)).days


@pytest.mark.parametrize(
    ("cells", "own", "message"),
    [
        (["31/01/2020", "01/31/2020"], "", "row 3.*month first, and row 2 .*all one way"),
        (
            ["31/01/2020", "01/31/2020"],
            "date_order = 'dmy'",
            "row 3.*not a date with the day first",
        ),
        (["2019-02-29"], "", "is not a date"),
        (["2019-02"], "", "is not a date"),
        (["Feb 2019"], "", "is not a date"),
        (["13/01/2020", "2020-02-01", "2020-03-01", "2020-04-01"], "", "row 3.*swapped"),
    ],
)
def test_what_must_be_corrected(read, cells, own, message):
    with pytest.raises(WardfedError, match=message):
        read(cells, own)


def test_any_date_in_the_file_shows_the_order(read):
    assert read(["01/02/2019"], other=["13/02/2019"])[0] == 17928
    assert read(["02/01/2019"], other=["02/13/2019"])[0] == 17928
    text, keep = "a,b,k\n01/02/2019,,1\n13/02/2019,,0\n", [{"column": "k", "one_of": 1}]
    assert read(text, keep=keep).tolist() == [17928]
    assert read(["31/12/20"])[0] == 18627
    assert read(["01/02/19"], other=["13/02/55"])[0] == 17928
    line = 'date_order = { a = "dmy", b = "mdy" }'
    with pytest.raises(WardfedError, match=line):
        read(["31/12/2020"], other=["12/31/2020"])
    assert read(["31/12/2020"], line, other=["12/31/2020"])[0] == 18627


def test_a_real_birthday_is_no_placeholder(read):
    assert len(read(["1970-01-01", "1960-01-01", "1955-03-02", "1899-03-04", "1981-01-01"])) == 5


def test_dates_compare_and_bound(read, tmp_path):
    derived = {
        "late": "a >= '2020-02-29'",
        "days": "pmin(a + 1, '2020-03-01') - as.Date('2020-01-01')",
    }
    text = "a,x\n" + "".join(f"{each},1\n" for each in DATES[:3])
    rows = plan_rows(tmp_path, text, ANALYSIS, dates=["a"], derive=derived)
    assert rows.columns["late"].tolist() == [1, 0, 1]
    assert rows.columns["days"].tolist() == [60, -333, 60]
    with pytest.raises(WardfedError, match=r"row 5.*outside data\.allowed"):
        read(DATES, allowed={"a": ["2000-01-01", date(2021, 1, 1)]})


def test_follow_up_in_the_aids_register(tmp_path):
    text = shared("data/r-tables/aids2-dates.csv").read_text()
    data = {"dates": ["diag_date", "last_date"], "derive": {"days": "last_date - diag_date"}}
    # with(MASS::Aids2, sum(death - diag))
    assert plan_rows(tmp_path, text, ANALYSIS, **data).columns["days"].sum() == 1154051
