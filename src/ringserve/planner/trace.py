"""Reads arrivals from a CSV trace: Azure's, BurstGPT's, Vidur's, or a spreadsheet of one's own."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ringserve.errors import StartupError
from ringserve.planner.cells import CellError, decimal_mark, is_number, read_moments, read_numbers
from ringserve.planner.workload import MAX_REQUESTS, MAX_TOKENS, Arrival

if TYPE_CHECKING:
    from _csv import Reader

MAX_TITLE_LINES = 50
MAX_LINE = 1 << 24  # characters; a trace may carry the prompts themselves

_UNITS: dict[str, float] = {
    "": 1,
    "s": 1,
    "sec": 1,
    "secs": 1,
    "seconds": 1,
    "min": 60,
    "days": 86400,
}
_UNITS |= {"ms": 1e-3, "milliseconds": 1e-3, "us": 1e-6, "ns": 1e-9}
# Matched against a heading's letters alone.
_COLUMNS = {
    "arrival time": re.compile(
        "(?:(?:arrival|start|request|date)?time(?:stamp)?|arrival|(?:arrived|created)at|ts)"
        f"(?:utc)?({'|'.join(_UNITS)})"
    ),
    "prompt tokens": re.compile(
        "(?:num)?(?:prompt|input|context|request|prefill)(?:tokens|len|length)"
    ),
    "output tokens": re.compile(
        "(?:num)?(?:output|completion|generated|response|decode)(?:tokens|len|length)"
    ),
}
# Comments and totals, but not a spreadsheet's #REF! or #N/A.
_NOT_A_REQUEST = re.compile(r"#(?![\w/]+[!?]$|N/A$|#*$)|```|(grand |sub)?totals?\b|sum\b", re.I)
_SPREADSHEET_DAYS = (40_000, 60_000)  # 2009 to 2064


@dataclass(frozen=True)
class Trace:
    arrivals: list[Arrival]
    skipped: int  # rows without a prompt or an output, which is how logs record a failed request


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]
    columns: list[int]  # in the order of _COLUMNS
    unit: str


def read_trace(path: Path, first_rows: int | None = None) -> Trace:
    try:
        with path.open("rb") as file:
            lines = _lines(path, file)
            header = _find_header(path, lines)
            rows = list(islice(_rows(path, lines, header), first_rows or MAX_REQUESTS + 1))
    except OSError as error:
        raise StartupError(f"--trace {path} cannot be read: {error.strerror}.") from None
    if len(rows) > MAX_REQUESTS:
        raise StartupError(
            f"{path} has over {MAX_REQUESTS:,} requests. Play the first of them with --num-prompts."
        )
    columns = _read_columns(path, header, rows)
    kept = sorted((row for row in zip(*columns, strict=True) if all(row[1:])), key=lambda r: r[0])
    if not kept:
        raise StartupError(f"{path} has no request with both prompt and output tokens.")
    arrivals = [Arrival(round(t - kept[0][0], 6), int(p), int(o)) for t, p, o in kept]
    return Trace(arrivals, len(rows) - len(kept))


def _lines(path: Path, file: io.BufferedReader) -> Iterator[str]:
    head = file.peek(4)[:4]
    if head.startswith((b"PK\3\4", b"\xd0\xcf", b"\x1f\x8b")):
        raise StartupError(f"{path} is a workbook or an archive. Save or unpack it as CSV.")
    # Only digits and headings matter, so a code page's other characters may be replaced.
    text = io.TextIOWrapper(file, json.detect_encoding(head), errors="replace")
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise StartupError(f"{path} has a line of over {MAX_LINE:,} characters. Is it CSV?")
        yield line.strip("\ufeff\x1a\0").rstrip(" \r\n")


def _find_header(path: Path, lines: Iterator[str]) -> _Header:
    """The headings tell the delimiter. csv.Sniffer fails on files with title lines."""
    lacking = list(_COLUMNS)
    for number, line in enumerate(islice(lines, MAX_TITLE_LINES), 1):
        for delimiter in ",;\t|":
            cells = [_letters(cell) for cell in next(_reader([line], delimiter))]
            found = {
                name: [index for index, cell in enumerate(cells) if pattern.fullmatch(cell)]
                for name, pattern in _COLUMNS.items()
            }
            if missing := [name for name, indices in found.items() if not indices]:
                lacking = min(lacking, missing, key=len)
                continue
            for name, indices in found.items():
                if len(indices) > 1:
                    raise StartupError(
                        f"{path}, line {number}: columns {indices[0] + 1} and {indices[1] + 1} "
                        f"may each hold the {name}. Rename one."
                    )
            columns = [indices[0] for indices in found.values()]
            unit = _COLUMNS["arrival time"].fullmatch(cells[columns[0]])
            return _Header(number, delimiter, cells, columns, unit[1] if unit else "")
    raise StartupError(
        f"{path} has no column for the {' or the '.join(lacking)}. Begin it with a line like "
        "timestamp,prompt_tokens,output_tokens."
    )


def _rows(path: Path, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each request's line, and its cells in the order of _COLUMNS."""
    reader = _reader(lines, header.delimiter, strict=True)
    try:
        for raw in reader:
            cells, line = [cell.strip() for cell in raw], header.line + reader.line_num
            if not any(cells) or _NOT_A_REQUEST.match(cells[0]):
                continue
            if any(cells[len(header.cells) :]) or len(cells) <= max(header.columns):
                raise StartupError(
                    f"{path}, line {line}: there are {len(cells)} cells under "
                    f"{len(header.cells)} headings. Repair or remove the line."
                )
            wanted = [cells[index] for index in header.columns]
            if _letters(wanted[1]) != header.cells[header.columns[1]]:  # as in joined files
                yield line, wanted
    except csv.Error:
        raise StartupError(
            f"{path}, line {header.line + reader.line_num}: a quote is misplaced or not closed."
        ) from None


def _read_columns(
    path: Path, header: _Header, rows: list[tuple[int, list[str]]]
) -> list[list[float]]:
    mark = decimal_mark(
        [cells[0] for _, cells in rows],
        [cell for _, cells in rows for cell in cells[1:]],
        header.delimiter,
    )
    columns = []
    for index, name in enumerate(_COLUMNS):
        cells = [row[index] for _, row in rows]
        try:
            columns.append(_counts(cells, mark) if index else _seconds(cells, mark, header.unit))
        except CellError as error:
            raise StartupError(
                f"{path}, line {rows[error.row][0]}, column {header.columns[index] + 1} ({name}): "
                f"the cell {error}."
            ) from None
    return columns


def _counts(cells: list[str], mark: str | None) -> list[float]:
    counts = read_numbers(cells, mark, whole=True)
    if max(counts, default=0) > MAX_TOKENS:
        raise CellError(counts.index(max(counts)), f"is above the limit of {MAX_TOKENS:,}")
    return counts


def _seconds(cells: list[str], mark: str | None, unit: str) -> list[float]:
    if not cells:
        return []
    if not any(map(is_number, cells[:2])):
        return read_moments(cells)
    times = read_numbers(cells, mark, whole=False)
    low, high = _SPREADSHEET_DAYS
    if not unit and all(low < time < high for time in times) and any(time % 1 for time in times):
        raise CellError(
            0, "may be seconds or a spreadsheet's days; head the column time_s or time_days"
        )
    scale = _UNITS[unit]
    while not unit and min(times) * scale > 1e11:  # Unix time in ms, µs or ns
        scale /= 1000
    return [time * scale for time in times]


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> "Reader":
    csv.field_size_limit(MAX_LINE)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _letters(heading: str) -> str:
    return re.sub("[^a-z]", "", heading.lower().replace("µ", "u"))
