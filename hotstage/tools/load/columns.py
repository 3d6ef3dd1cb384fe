"""Reads a column of counts or of times, in the spellings that spreadsheets give them."""

import math
import re
from datetime import UTC, datetime

from dateutil import parser

from hotstage.tools.load.rows import FileRow, RowError, plain_name

_ZERO_DECIMALS = re.compile(r"[.,](0{1,2}|0{4,})$")
_THREE_ZEROS = re.compile(r".*[.,]000")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\N{RIGHT SINGLE QUOTATION MARK}\s]\d{3})+")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[/.-](\d{1,2})[/.-]\d{2,4}\b")
_SECONDS = re.compile(r"\d:\d\d:\d\d")
_YEAR = re.compile(r"\d{4}[/. -]|[/. -]\d{2,4}[ ,T]")
WHOLE_TIMES = "Format the column as yyyy-mm-dd hh:mm:ss.000, and save it again."


def whole_numbers(rows: list[FileRow], name: str) -> list[int]:
    texts = [_text(row, name) for row in rows]
    # 1.000 is a thousand, unless the whole column has three decimals.
    if all(_THREE_ZEROS.fullmatch(text) for text in texts):
        texts = [text[:-4] for text in texts]
    return [_whole_number(row, name, text) for row, text in zip(rows, texts, strict=True)]


def milliseconds(rows: list[FileRow], name: str) -> list[float]:
    """Reads milliseconds as seconds. JSON may give fractions, but a table's 1.500 is 1500."""
    values = [row.cells.get(plain_name(name)) for row in rows]
    numbers = [v for v in values if isinstance(v, int | float) and math.isfinite(v)]
    if len(numbers) < len(rows):
        numbers = [*whole_numbers(rows, name)]
    return [number / 1000 for number in numbers]


def dates(rows: list[FileRow], name: str) -> list[float]:
    """Reads dates as seconds. With no zone they count as UTC, so summer time leaves no gap."""
    texts = [_text(row, name) for row in rows]
    is_day_first = _is_day_first(rows, name, texts)
    moments = []
    for row, text in zip(rows, texts, strict=True):
        moment = _moment(row, name, text, is_day_first)
        moments.append(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
    return moments


def _text(row: FileRow, name: str) -> str:
    value = row.cells.get(plain_name(name))
    if value is None or value == "":
        raise RowError(row, f"{name} is missing. Fill it in, or delete the line.")
    return str(value).strip()


def _whole_number(row: FileRow, name: str, text: str) -> int:
    digits = _ZERO_DECIMALS.sub("", text)
    if _GROUPED.fullmatch(digits):
        digits = re.sub(r"\D", "", digits)
    if not (digits.isdecimal() and len(digits) < 20):
        raise RowError(row, f"{name} is {text[:40]!r}. Write a whole number, such as 1020.")
    return int(digits)


def _moment(row: FileRow, name: str, text: str, is_day_first: bool) -> datetime:
    if not (_SECONDS.search(text) and _YEAR.search(text)):
        raise RowError(row, f"{name} {text[:40]!r} lacks its date or its seconds. {WHOLE_TIMES}")
    try:
        return datetime.fromisoformat(text)  # Many times quicker than the general parser.
    except ValueError:
        pass
    try:
        return parser.parse(text, dayfirst=is_day_first)
    except (OverflowError, ValueError):
        raise RowError(row, f"{name} {text[:40]!r} is not a time. {WHOLE_TIMES}") from None


def _is_day_first(rows: list[FileRow], name: str, texts: list[str]) -> bool:
    """Whether the day comes before the month. For a trace of one day, either order will do."""
    days: dict[tuple[int, int], FileRow] = {}
    for row, text in zip(rows, texts, strict=True):
        if match := _DAY_AND_MONTH.match(text):
            days.setdefault((int(match[1]), int(match[2])), row)
    if len(days) > 1 and max(map(max, days)) <= 12:
        (first, second), row = list(days.items())[1]
        problem = f"in {name}, {first} or {second} could be the month."
        raise RowError(row, f"{problem} {WHOLE_TIMES}")
    return any(first > 12 for first, _ in days)
