"""What a sheet shows beside its values, and the library that reads the values leaves out."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring, iterparse
from zipfile import ZipFile

UNCALCULATED = "#UNCALCULATED!"

_DURATION = re.compile(r"(-?)P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?")


@dataclass
class Marks:
    """Rows and columns count from 0."""

    hidden: list[range] | None = field(default_factory=list)
    """None where the format does not tell."""
    merged: list[tuple[range, int]] | None = None
    """The rows and first column of each merged cell. None where the library tells."""
    values: dict[tuple[int, int], str | float] = field(default_factory=dict)
    """Of cells that the library misreads."""
    percentages: set[tuple[int, int]] = field(default_factory=set)


def read_marks(path: Path, sheet: str) -> Marks:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return _in_xls(path, sheet)
    with suppress(LookupError, StopIteration, ValueError, ParseError), ZipFile(path) as book:
        return _in_ods(book, sheet) if "content.xml" in book.namelist() else _in_xlsx(book, sheet)
    return Marks(None, [])  # as of .xlsb


def _in_xls(path: Path, sheet: str) -> Marks:
    import xlrd  # type: ignore[import-untyped]

    try:
        with xlrd.open_workbook(path, io.StringIO(), formatting_info=True, on_demand=True) as book:
            rows = book.sheet_by_name(sheet).rowinfo_map
    except Exception:  # it has no class of its own for most faults
        return Marks(None)
    return Marks([range(row, row + 1) for row, shape in rows.items() if shape.hidden])


def _in_xlsx(book: ZipFile, sheet: str) -> Marks:
    index, marks = fromstring(book.read("xl/workbook.xml")), Marks()
    entry = next(each for each in index.iterfind(".//{*}sheet") if each.get("name") == sheet)
    key = next(value for name, value in entry.items() if name.endswith("}id"))
    links = fromstring(book.read("xl/_rels/workbook.xml.rels"))
    target = next(link.attrib["Target"] for link in links if link.get("Id") == key)
    parts = {name.lower(): name for name in book.namelist()}
    xml = book.read(parts["xl/" + target.lower().removeprefix("/").removeprefix("xl/")])
    percent = _percent_styles(book.read("xl/styles.xml")) if "xl/styles.xml" in parts else set()
    if not (percent or b"f>" in xml or re.search(rb"hidden=.[1t]", xml)):
        return marks
    # Programs that cannot calculate store no value or 0, and ask Excel to do it on opening.
    stale = any(_is_set(each, "fullCalcOnLoad") for each in index.iterfind("{*}calcPr"))
    row, hidden = -1, []
    for _, element in iterparse(io.BytesIO(xml)):
        if not element.tag.endswith("}row"):
            continue
        row, column = int(element.get("r", row + 2)) - 1, -1
        hidden += [range(row, row + 1)] * _is_set(element, "hidden")
        for cell in element:
            column = _column(cell.attrib["r"]) if "r" in cell.attrib else column + 1
            if cell.get("s") in percent:
                marks.percentages.add((row, column))
            if len(cell) and cell[0].tag.endswith("}f"):
                value = cell.findtext("{*}v") or ""
                if value in ("", "0") if stale else not value and cell.get("t") != "str":
                    marks.values[row, column] = UNCALCULATED
        element.clear()
    marks.hidden = hidden
    return marks


def _percent_styles(xml: bytes) -> set[str]:
    styles, formats = fromstring(xml), {"9", "10"}
    for each in styles.iterfind("{*}numFmts/{*}numFmt"):
        if "%" in re.sub(r'"[^"]*"|\\.', "", each.get("formatCode", "")):
            formats.add(each.attrib["numFmtId"])
    cells = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(place) for place, style in cells if style.get("numFmtId") in formats}


def _in_ods(book: ZipFile, sheet: str) -> Marks:
    hidden, merged, row, name = [], [], 0, None
    marks, prefixes = Marks(), dict[str, str]()

    @cache
    def short(key: str) -> str:
        """The library knows a name by its prefix, whatever that stands for."""
        space, _, local = key[1:].partition("}")
        return f"{prefixes.get(space)}:{local}"

    def attributes(element: Element) -> dict[str, str]:
        return {short(key): value for key, value in element.items()}

    for event, element in iterparse(book.open("content.xml"), ("start-ns", "start", "end")):
        if isinstance(element, tuple):
            prefixes[element[1]] = element[0]
        elif (event, short(element.tag)) == ("start", "table:table"):
            name = attributes(element).get("table:name")
        elif (event, short(element.tag), name) == ("end", "table:table-row", sheet):
            about, column = attributes(element), 0
            rows = range(row, row := row + _count(about, "rows-repeated"))
            hidden += [rows] * (about.get("table:visibility", "visible") != "visible")
            for cell, about in zip(element, map(attributes, element), strict=True):
                columns = range(column, column := column + _count(about, "columns-repeated"))
                if (span := _count(about, "rows-spanned")) > 1:
                    merged.append((range(rows[0], rows[0] + span), columns[0]))
                if (value := _ods_value(cell, about)) is not None:
                    marks.values |= dict.fromkeys(product(rows, columns), value)
                elif about.get("office:value-type") == "percentage":
                    marks.percentages.update(product(rows, columns))
            element.clear()
    marks.hidden, marks.merged = hidden, merged
    return marks


def _ods_value(cell: Element, about: dict[str, str]) -> str | float | None:
    if about.get("calcext:value-type") == "error":
        return text if (text := "".join(cell.itertext()).strip()).startswith("#") else "#VALUE!"
    if "table:formula" in about and not (len(cell) or "office:value-type" in about):
        return UNCALCULATED
    if duration := _DURATION.fullmatch(about.get("office:time-value", "")):
        days, hours, minutes, seconds = (float(part or 0) for part in duration.groups()[1:])
        total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        return (-total if duration[1] else total) / 86400
    return None


def _is_set(element: Element, attribute: str) -> bool:
    return element.get(attribute) in ("1", "true")


def _count(about: dict[str, str], what: str) -> int:
    return int(about.get(f"table:number-{what}", 1))


def _column(reference: str) -> int:
    """Of a cell such as AB12."""
    number = 0
    for letter in reference.rstrip("0123456789"):
        number = 26 * number + ord(letter.upper()) - ord("A") + 1
    return number - 1
