"""Numbers and times in a CSV file's cells, as programs and spreadsheets write them.

No error repeats a cell, since a trace may hold its users' prompts.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

_NUMBER = re.compile(r"\+?(?=[.,]?\d)[\d.,]{1,40}(e[+-]?\d{1,2})?", re.ASCII)
_PADDING = re.compile('[\\s\'\u2019_]|^=(?=")|"')  # other thousands marks, and Excel's ="12"
_TWO_READINGS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_WHOLE_PART = re.compile(r"\d*|\d{1,3}([.,]\d{2,3})*[.,]\d{3}")
_CLOCK = re.compile(r"(.*?)[ T,]*(?<!\d)(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AP]M)?")
_DATES = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y")
_NAMED_DATES = ("%d %b %Y", "%d %b %y", "%b %d %Y", "%d %B %Y", "%B %d %Y")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class CellError(ValueError):
    def __init__(self, row: int, fault: str) -> None:
        super().__init__(fault)
        self.row = row


def is_number(cell: str) -> bool:
    digits = _bare(cell)
    return bool(_NUMBER.fullmatch(digits)) and not re.fullmatch(r"\d\d?\.\d\d?\.\d+", digits)


def decimal_mark(times: list[str], counts: list[str], delimiter: str) -> str | None:
    """The point or the comma, if a cell or the delimiter tells which the file uses."""
    for digits in map(_bare, filter(is_number, times + counts)):
        marks = re.findall(r"[.,]", digits)
        if marks and not _TWO_READINGS.fullmatch(digits):
            last: str = marks[-1]
            return last if marks.count(last) == 1 else ".,".replace(last, "")
    for digits in map(_bare, counts):
        if _TWO_READINGS.fullmatch(digits) and not digits.endswith("000"):
            return ".,".replace(digits[-4], "")  # in a count, that mark sets off thousands
    return "." if delimiter == "," else None


def read_numbers(cells: Sequence[str], mark: str | None, *, whole: bool) -> list[float]:
    values = []
    for row, cell in enumerate(cells):
        if not is_number(cell):
            raise CellError(row, "is not a number of 0 or more" if cell else "is empty")
        digits, _, exponent = _bare(cell).lstrip("+").partition("e")
        if _TWO_READINGS.fullmatch(digits) and not exponent:
            if whole and not digits.endswith("000"):
                digits = digits[:-4] + digits[-3:]
            elif mark is None:
                raise CellError(row, "has a mark that may set off thousands or decimals")
        before, _, after = digits.partition(mark or ".")
        if not _WHOLE_PART.fullmatch(before) or not re.fullmatch(r"\d*", after):
            raise CellError(row, "uses the point and the comma unlike other rows")
        values.append(float(f"{re.sub('[.,]', '', before)}.{after}e{exponent or 0}"))
        if whole and values[-1] % 1:
            raise CellError(row, "is not a whole number")
    return values


def read_moments(cells: Sequence[str]) -> list[float]:
    """Seconds after the earliest, from dates with times, or from times of one day."""
    readings: list[list[float]] = []
    unread = 0
    for date_format in (*_DATES, *_NAMED_DATES):
        seconds = []
        with suppress(ValueError):
            for cell in cells:
                seconds.append(_moment(cell, date_format))
            first = min(seconds)
            readings.append([round(value - first, 6) for value in seconds])
            if not any(re.search(r"^\D|^\d\d?[-/. ]", cell) for cell in cells):
                break  # the order of day and month plays no part
        unread = max(unread, len(seconds))
    if not readings:
        raise CellError(unread, "is neither seconds nor a time like 2025-03-31 09:15:02.5")
    for other in readings[1:]:
        for row, (one, another) in enumerate(zip(readings[0], other, strict=True)):
            if one != another:
                raise CellError(row, "may have the day or the month first; write it as 2025-03-31")
    return readings[0]


def _moment(cell: str, date_format: str) -> float:
    """strptime reads each date once. It would refuse an elapsed 25:00, and is slow for a clock."""
    text = " ".join(cell.upper().removesuffix("UTC").split())
    if clock := _CLOCK.fullmatch(text):
        date, hour, minute, second, half = clock.groups()
        if ":" not in date:  # or else what matched is a time zone
            hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour)
            day = _day(date, date_format) if date else 0
            return day + hours * 3600 + int(minute) * 60 + float((second or "0").replace(",", "."))
    if ":" not in text:
        raise ValueError("a date alone would make a day's requests arrive together")
    moment = datetime.fromisoformat(text)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds()


@lru_cache(maxsize=256)
def _day(date: str, date_format: str) -> float:
    words = " ".join(re.findall(r"\w+", date))
    return datetime.strptime(words, date_format).replace(tzinfo=UTC).timestamp()


def _bare(cell: str) -> str:
    return _PADDING.sub("", cell).lower()
