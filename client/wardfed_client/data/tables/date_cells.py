"""Every date that one cell may stand for."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from math import inf

import polars as pl

from wardfed_client.settings.spelling import folded
from wardfed_client.settings.values import EPOCH

_TIME = (
    r"(?i)(t|[\s:,]+)[0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)?\s*([ap]\.?m\.?)?"
    r"\s*(z|[a-z]{3,4})?\s*([+-][0-9]{2}(:?[0-9]{2})?)?\s*$"
)
_NUMBER_WITH_TIME = (  # 20201231T1430, and 44196.6
    r"^\s*(?:([0-9]{8})T?[0-9]{4}(?:[0-9]{2}(?:\.[0-9]+)?)?(?:Z|[+-][0-9]{4})?"
    r"|([0-9]{4,8})[.,][0-9]+)\s*$"
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_FIELDS = re.compile(r"([0-9]+)(?:st|nd|rd|th)?|([^\W\d_]+)")
_SHAPE = re.compile(r"\w+([-/., ]{1,2}\w+){0,2}\.?")
_MONTH_NAMES = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
)
_MONTHS = {
    name[:length]: str(number)
    for names in _MONTH_NAMES
    for number, name in enumerate(names.split(), 1)
    for length in (3, 4, None)
    if name[:length] != "jui"
}


@dataclass(frozen=True)
class DateCell:
    readings: Mapping[str, float]
    """Its days in each order of day, month and year that makes a date, or under "" in any."""
    serial: int | None = None
    is_short: bool = False
    """Its year has two digits."""

    def days(self, order: str) -> float:
        """Infinite if it is no date in that order."""
        return self.readings.get(order, self.readings.get("", inf))


def without_times(cells: pl.Series) -> pl.Series:
    """Follow-up is in calendar days, or it would differ with what each hospital records."""
    return cells.str.replace(_TIME, "").str.replace(_NUMBER_WITH_TIME, "${1}${2}")


def date_cell(text: str, latest_year: int) -> DateCell:
    text = _WEEKDAY.sub("", folded(text).strip("\"'").replace("−", "-").replace("–", "-"))
    if re.fullmatch(r"-?[0-9]{1,5}", text):
        return DateCell({}, int(text))
    if len(text) > 40 or not _SHAPE.fullmatch(text):
        return DateCell({})
    readings, is_short = {}, False
    for order, year, month, day in _layouts(text):
        with suppress(ValueError):
            if len(year) in (2, 4) and max(len(month), len(day)) <= 2:
                full = (
                    int(year) if len(year) == 4 else latest_year - (latest_year - int(year)) % 100
                )
                readings[order] = float((date(full, int(month), int(day)) - EPOCH).days)
                is_short = len(year) == 2
    return DateCell(readings, None, is_short)


def _layouts(text: str) -> Iterator[tuple[str, str, str, str]]:
    """Each order that the cell may be in, with its year, month and day."""
    fields = [number or word for number, word in _FIELDS.findall(text)]
    if len(fields) == 1 and len(text) == 8:
        is_year_last = text[4:6] in ("19", "20")  # which is no month
        cuts = (2, 4) if is_year_last else (4, 6)
        fields = [text[: cuts[0]], text[cuts[0] : cuts[1]], text[cuts[1] :]]
    if len(fields) != 3:
        return
    a, b, c = fields
    if len(a) == 4 and a.isdigit():
        yield "", a, _MONTHS.get(b, b), c
    elif a in _MONTHS:
        yield "", c, _MONTHS[a], b
    elif b in _MONTHS:
        yield "", c, _MONTHS[b], a
        yield "ymd", a, _MONTHS[b], c
    else:
        yield from (("dmy", c, b, a), ("mdy", c, a, b), ("ymd", a, b, c))
