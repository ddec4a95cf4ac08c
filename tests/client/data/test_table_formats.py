"""Encodings, workbooks and the files of statistics programs give the clean file's rows."""

import io
import subprocess
import sys
import tomllib
import zipfile
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter

from table_files import CELLS, CLEAN, EXPECTED, read_saved, values
from wardfed_client.data.tables.files import read_table
from wardfed_common.errors import WardfedError
from wardfed_deploy.draft.study import draft_study
from wardfed_deploy.simulation.split import Deal, split

GERMAN = CLEAN.replace("M", "männlich").replace("id", "Größe")
SEXES = {"categorical": {"sex": ["F", "männlich"]}}
RUSSIAN = CLEAN.replace("M", "муж")


@pytest.fixture
def read(tmp_path):
    return partial(read_saved, tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-32", "utf-8-sig"])
def test_usual_encodings_need_no_setting(read, encoding):
    assert values(read(GERMAN.encode(encoding), **SEXES)) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "gb18030"])
def test_another_code_page_matters_only_where_the_study_reads_its_letters(read, encoding):
    assert values(read(CLEAN.replace("\n3,", "\nЁжикЯ,").encode(encoding))) == EXPECTED
    settings = {"categorical": {}, "keep": [{"column": "sex", "none_of": "муж"}]}
    with pytest.raises(WardfedError, match=r"row 3, column 'sex'.*Windows-1252.*encoding ="):
        read(RUSSIAN.encode(encoding), **settings)
    found = read(RUSSIAN.encode(encoding), f'encoding = "{encoding}"', **settings)
    assert values(found)["age"] == [63]


def test_a_wrong_encoding_is_named(read):
    with pytest.raises(WardfedError, match="is not utf-8 text"):
        read(GERMAN.encode("cp1252"), 'encoding = "utf-8"')
    with pytest.raises(WardfedError, match="encoding: must be a name such as"):
        read(CLEAN, 'encoding = "Unicode text"')
    with pytest.raises(WardfedError, match=r"\[privacy\] allows no guess"):
        read(GERMAN.encode("cp1252"), private=True)


@pytest.mark.parametrize("separator", ["\t", " ", ","])
def test_row_names_as_r_writes_them(read, separator):
    lines = ['"age" "dose" "sex" "outcome"', '"1" 63 2.5 "F" 0', '"2" 70 1200.25 "M" 2']
    content = "\n".join([*lines, '"5" 41 -0.125 "M" 1\n']).replace(" ", separator)
    assert values(read(content)) == EXPECTED
    for doubtful in (
        partial(read, content, private=True),
        partial(read, content.replace('"5"', "x")),
    ):
        with pytest.raises(WardfedError, match="row_names = true"):
            doubtful()
        assert values(doubtful(own="row_names = true")) == EXPECTED


@pytest.mark.parametrize("code", ["#NULL!", ".", ".a", ".Z"])
def test_missing_values_as_statistics_programs_export_them(read, code):
    rows = read(CLEAN + f"4,{code},1,F,0\n5,50,1,{code},0\n", missing="drop")
    assert (values(rows), rows.dropped) == (EXPECTED, 2)


@pytest.mark.parametrize(
    ("rule", "below"), [("half", 0.25), ("limit", 0.5), ("zero", 0), ("root-two", 0.353553)]
)
def test_results_beyond_a_limit_take_the_studys_rule(read, rule, below):
    doses = ["<0,5", "≤ 0,5", ">200", "<-2", "1,5", "<5"]
    content = "age;dose;sex;outcome\n" + "".join(f"60;{dose};F;0\n" for dose in doses)
    with pytest.raises(WardfedError, match=r'beyond_limit = { dose = "half" }'):
        read(content)
    rows = read(content, beyond_limit={"*": rule}, missing_codes={"dose": "<5"}, missing="drop")
    assert values(rows)["dose"] == pytest.approx([below, below, 200, -2, 1.5], abs=1e-6)


def sheet_with(change):
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        for index, row in enumerate(CELLS):
            sheet.write_row(index + 1, 1, row)  # from B2, so the first dose is in D3
        change(sheet, lambda code: book.add_format({"num_format": code}))
        book.add_worksheet().write_formula("A1", "=1", None, "#N/A")
    return replaced(file.getvalue(), b"#N/A</v>", b"#SPILL!</v>")


def replaced(archive, old, new):
    with (
        zipfile.ZipFile(io.BytesIO(archive)) as source,
        zipfile.ZipFile(file := io.BytesIO(), "w") as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(old, new))
    return file.getvalue()


@pytest.mark.parametrize(
    "change",
    [
        lambda sheet, shown: sheet.write("D3", 2.5, shown("[h]:mm")),
        lambda sheet, shown: sheet.merge_range("E4:E5", "M"),
        lambda sheet, shown: sheet.merge_range("B1:F1", "A title"),
        lambda sheet, shown: sheet.write_formula("D3", "=5/2", None, 2.5),
        lambda sheet, shown: sheet.write_formula("G3", "=1/0"),
        lambda sheet, shown: sheet.set_row(7, options={"hidden": True}),
    ],
    ids=["duration", "merged", "merged title", "formula", "unused formula", "empty hidden row"],
)
def test_a_workbook_reads_as_it_is_shown(read, change):
    assert values(read(sheet_with(change), name="t.xlsx")) == EXPECTED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda sheet, shown: sheet.write_formula("D3", "=5/2"), "formula has no stored value"),
        (lambda sheet, shown: sheet.write_formula("D3", "=1", None, ""), "has no stored value"),
        (lambda sheet, shown: sheet.write_formula("D3", "=1", None, "#REF!"), "'#REF!' is not"),
        (lambda sheet, shown: sheet.write("D3", 0.45, shown("0.0%")), "'45%' is not a number"),
        (lambda sheet, shown: sheet.write("D3", 45000, shown("d.m.yyyy")), "'2023-03-15' is not"),
    ],
)
def test_a_cell_whose_number_is_not_what_it_seems_is_named(read, change, message):
    with pytest.raises(WardfedError, match=f"row 3, column 'dose': .*{message}"):
        read(sheet_with(change), name="t.xlsx", missing="drop")


def test_a_column_of_percentages_is_read_as_shares(read):
    content = sheet_with(lambda sheet, shown: sheet.write_column("D3", [0.5, 1.2, 0], shown("0%")))
    assert values(read(content, name="t.xlsx"))["dose"] == [0.5, 1.2, 0]


def test_no_cell_is_shared_under_privacy(read):
    with pytest.raises(WardfedError, match="row 4: a cell is merged"):
        read(sheet_with(lambda s, _: s.merge_range("E4:E5", "M")), name="t.xlsx", private=True)


def ods(*rows):
    def cell(value):
        if isinstance(value, str) and value.startswith("<"):
            return value
        kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
        text = f"<text:p>{value}</text:p>"
        return f"<table:table-cell office:value-type={kind}>{text}</table:table-cell>"

    body = "".join(
        f"<table:table-row {row[0]}>{''.join(map(cell, row[1:]))}</table:table-row>" for row in rows
    )
    spaces = " ".join(
        f'xmlns:{name}="urn:{name}"' for name in ("office", "table", "text", "calcext")
    )
    with zipfile.ZipFile(file := io.BytesIO(), "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return file.getvalue()


ODS_HEADER = ('table:number-rows-repeated="2"', "<table:table-cell/>"), ("", *CELLS[0])


def test_durations_merged_cells_and_errors_in_open_document(read):
    time = '<table:table-cell office:value-type="time" office:time-value="PT60H00M00S"/>'
    merged = (
        '<table:table-cell table:number-rows-spanned="2" office:value-type="string">'
        "<text:p>M</text:p></table:table-cell>"
    )
    rows = [("", 1, 63, time, "F", 0), ("", 2, 70, 1200.25, merged, 2)]
    rows.append(("", 3, 41, -0.125, "<table:covered-table-cell/>", 1))
    assert values(read(ods(*ODS_HEADER, *rows), name="t.ods")) == EXPECTED
    error = (
        '<table:table-cell office:value-type="float" office:value="0" calcext:value-type="error">'
        "<text:p>#DIV/0!</text:p></table:table-cell>"
    )
    with pytest.raises(WardfedError, match="row 7, column 'age': '#DIV/0!'"):
        read(ods(*ODS_HEADER, *rows, ("", 4, error, 1, "F", 0)), name="t.ods")


@pytest.mark.parametrize("name", ["t.xlsx", "t.ods"])
def test_hidden_rows_are_used_or_skipped_only_on_the_hospitals_word(read, name):
    content = sheet_with(lambda sheet, _: sheet.set_row(3, options={"hidden": True}))
    if name == "t.ods":
        shown = ["", 'table:visibility="filter"', ""]
        content = ods(
            ("", "<table:table-cell/>"),
            ("", *CELLS[0]),
            *zip(shown, *zip(*CELLS[1:], strict=True), strict=True),
        )
    with pytest.raises(WardfedError, match="hidden or filtered out, from row 4 on"):
        read(content, name=name)
    assert values(read(content, 'hidden_rows = "use"', name)) == EXPECTED
    assert values(read(content, 'hidden_rows = "skip"', name))["age"] == [63, 41]


def test_far_dates_in_parquet(read, tmp_path):
    days = pl.Series([2**31 - 1, -719163, 2932907], dtype=pl.Int32).cast(pl.Date)
    pl.read_csv(CLEAN.encode()).with_columns(born=days).write_parquet(file := io.BytesIO())
    assert values(read(file.getvalue(), name="t.parquet")) == EXPECTED
    with pytest.raises(WardfedError, match="row 2, column 'born': '0000-12-31' is not a number"):
        read(file.getvalue(), name="t.parquet", numeric=["born"])


LABELS = {"sex": {1: "F", 2: "M"}, "outcome": {0: "well", 1: "ill", 2: "dead"}}


def labelled(folder, suffix, labels=LABELS, copies=1):
    """The clean rows, and one more whose age the file declares missing."""
    frame = pd.read_csv(io.StringIO(CLEAN + "4,999,1,F,0\n"))
    frame = pd.concat([frame.assign(sex=frame["sex"].map({"F": 1, "M": 2}))] * copies)
    frame["id"], file = range(len(frame)), folder / f"made{suffix}"
    if suffix == ".sav":
        missing = {"age": [{"lo": 900, "hi": 999}]}
        pyreadstat.write_sav(frame, file, variable_value_labels=labels, missing_ranges=missing)
    else:
        frame["age"] = [age if age < 999 else "b" for age in frame["age"]]
        missing = {"age": ["b"]}
        pyreadstat.write_dta(frame, file, variable_value_labels=labels, missing_user_values=missing)
    return file


@pytest.mark.parametrize("suffix", [".sav", ".dta"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"categorical": {"sex": [1, 2]}, "classes": {"good": "well", "poor": ["ill", "dead"]}},
        {
            "keep": [
                {"column": "outcome", "none_of": "unborn"},
                {"column": "sex", "one_of": [*"FM"]},
            ]
        },
    ],
)
def test_a_study_lists_codes_or_their_labels(read, tmp_path, suffix, settings):
    content = labelled(tmp_path, suffix).read_bytes()
    rows = read(content, name=f"t{suffix}", missing="drop", **settings)
    assert (values(rows), rows.dropped) == (EXPECTED, 1)


def test_a_label_that_contradicts_the_studys_code_is_refused(read, tmp_path):
    content = labelled(tmp_path, ".sav").read_bytes()
    read = partial(read, content, name="t.sav", missing="drop")
    swapped = {"sex": {"F": 2, "M": 1}}
    with pytest.raises(WardfedError, match="has the label 'F', and the study gives the two"):
        read(categorical=swapped)
    assert values(read(own="levels.sex = { F = 1, M = 2 }", categorical=swapped)) == EXPECTED


def test_labels_in_a_column_of_numbers(read, tmp_path):
    content = labelled(tmp_path, ".dta", LABELS | {"age": {41: "not asked"}}).read_bytes()
    rows = read(content, name="t.dta", missing="drop", missing_codes={"*": "Not asked"})
    assert values(rows)["age"] == [63, 70]
    content = labelled(tmp_path, ".dta", {"age": {41: "1.5", 63: "2", 70: "3"}}).read_bytes()
    with pytest.raises(WardfedError, match="codes, with numbers for labels"):
        read(content, name="t.dta")


def test_sas_transport_and_single_precision(read, tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN))
    pyreadstat.write_xport(frame, tmp_path / "made")
    assert values(read((tmp_path / "made").read_bytes(), name="t.xpt")) == EXPECTED
    frame.assign(dose=np.float32([0.1, 0.2, 99.9])).to_stata(file := io.BytesIO())
    settings = {"keep": [{"column": "dose", "at_most": 0.1}], "missing_codes": {"dose": 99.9}}
    rows = read(file.getvalue(), name="t.dta", missing="drop", **settings)
    assert (len(rows), rows.excluded, rows.dropped) == (1, 1, 1)


@pytest.mark.parametrize("suffix", [".sav", ".dta"])
def test_labels_reach_the_draft_and_survive_a_split(tmp_path, suffix):
    file = labelled(tmp_path, suffix, copies=9)
    data = tomllib.loads(draft_study(file, "outcome", event=["dead"], features=["sex"]))["data"]
    assert data["classes"] == {"well or ill": ["0", "1"], "dead": ["2"]}
    assert data["categorical"] == {"sex": {"F": ["1"], "M": ["2"]}}
    split(file, tmp_path / "dealt", Deal(hospitals=3))
    dealt = read_table(tmp_path / "dealt" / f"hospital-1{suffix}", None)
    assert (len(dealt.rows), dealt.labels["sex"]) == (12, {"1": "F", "2": "M"})


def test_a_table_too_large_for_the_process_is_refused_before_it_is_parsed(tmp_path):
    (tmp_path / "t.csv").write_text("y" + ",x" * 49 + "\n" + ("1" + ",1" * 49 + "\n") * 200_000)
    script = """if True:
        import resource, sys
        from pathlib import Path
        from wardfed_client.data.tables.files import read_table
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
        read_table(Path(sys.argv[1]), {"y": "y"})
    """
    ended = subprocess.run([sys.executable, "-c", script, tmp_path / "t.csv"], capture_output=True)
    assert ended.returncode == 1
    assert b"t.csv does not fit in memory" in ended.stderr.splitlines()[-1]
