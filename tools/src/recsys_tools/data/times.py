"""Times, as numbers, text or Parquet's types, reduced to their hour of the week.

Hour 0 starts on Monday at midnight. A time with an offset is converted to UTC, as Unix times are,
and any other is taken as it is written.
"""

import contextlib
import functools
import re
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import as_text, checked_numbers, is_text, matches
from recsys_tools.data.chunks import CellError
from recsys_tools.errors import quoted

HOURS, WEEKDAYS = 24, 7
NO_TIME = HOURS * WEEKDAYS
HOUR_OF_EPOCH = 3 * HOURS  # 1970 began on a Thursday.
# A Unix time from each of these on counts in units a thousand times as small. The first is the year
# 5138 in seconds, and 1973 in milliseconds.
UNIT_LIMITS = 1e11, 1e14, 1e17
# A number in this range is a spreadsheet's count of days, from 1990 to 2100.
SERIAL_DAYS, SERIAL_DAY_OF_EPOCH, DAY_SECONDS = (32_874, 73_051), 25_569, 86_400
# From 1977 to 2200. Outside it lie dates without separators, such as 20270131 and 202701312359.
POSSIBLE_SECONDS = 220_924_800, 7_258_118_400
_USUAL_SECONDS = 631_152_000, 4_102_444_800  # From 1990 to 2100.

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"\d{{4}}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}}"
)
_SHORT_DATE = r"\d\d?[/.]\d\d?[/.]\d\d"  # Without a clock, this may as well be a path or a version.
LOOKS_LIKE_TIME = rf"^\s*(({_DATE})($|[ T,])|{_SHORT_DATE},? \d\d?:)"
_PARTS = rf"^\s*(?P<date>{_DATE}|{_SHORT_DATE})(?:$|[ T,]+(?P<clock>.*))"
_SECONDS = r"(\d:\d\d):\d\d([.,]\d+)?"
_CLOCK = re.compile(
    r"(?:([01]?\d|2[0-4]):([0-5]\d))?\s*([ap]m)?\s*(?:z|utc|gmt)?\s*(?:([-+])(\d\d):?(\d\d)?)?\s*"
)
_ADVICE = "; fix it, or name the column in --ignore"


def is_dated(kind: pa.DataType) -> bool:
    """Return whether an Arrow type has a date."""
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def are_unix_times(values: np.ndarray) -> bool:
    """Return whether the positive ones among these numbers are all times of our age."""
    seconds = _seconds(values[values > 0])
    return (
        bool(len(seconds))
        and _USUAL_SECONDS[0] <= seconds.min() <= seconds.max() < _USUAL_SECONDS[1]
    )


def shown_order(column: pa.Array) -> bool | None:
    """Return whether dates such as 31/01/2027 have the day first, if the column has any."""
    if not is_text(column):
        return None
    return _shown_order(
        pc.extract_regex(as_text(column), _PARTS).drop_null().field("date").unique()
    )


def hours_of_week(column: pa.Array, decimal: str, day_first: bool | None) -> np.ndarray:
    """Return each time's hour of the week as uint32, or `NO_TIME` for a missing one.

    Args:
        column: The cells. A number that is not positive is a missing time.
        decimal: Their decimal mark.
        day_first: How to read 03/04/2027. With None, the column's other dates must show it.

    Raises:
        CellError: For the first cell that is no time, or could be two.
    """
    if is_dated(column.type):
        seconds = column.cast(pa.timestamp("s"), safe=False).cast(pa.int64()).cast(pa.float64())
        return _hours(seconds.to_numpy(zero_copy_only=False))
    is_written = np.zeros(len(column), bool)
    if is_text(column):
        is_written = matches(column := as_text(column).fill_null(""), _PARTS)
    seconds, written = np.empty(len(column)), np.flatnonzero(is_written)
    for rows in filter(len, (np.flatnonzero(~is_written), written)):
        cells = column if len(rows) == len(column) else column.take(rows)
        try:
            if rows is written:
                seconds[rows] = _written_seconds(cells, day_first)
            else:
                seconds[rows] = _numbered_seconds(cells, decimal)
        except CellError as error:
            raise CellError(int(rows[error.row]), str(error)) from None
    return _hours(seconds)


def _numbered_seconds(cells: pa.Array, decimal: str) -> np.ndarray:
    numbers = checked_numbers(cells, decimal, f" or a time{_ADVICE}")
    seconds = np.where(numbers > 0, _seconds(numbers), np.nan)
    for row in np.flatnonzero((seconds < POSSIBLE_SECONDS[0]) | (seconds >= POSSIBLE_SECONDS[1])):
        raise CellError(int(row), f"{numbers[row]:.15g} is no Unix time from 1977 to 2200{_ADVICE}")
    return seconds


def _seconds(numbers: np.ndarray) -> np.ndarray:
    return np.where(
        (numbers >= SERIAL_DAYS[0]) & (numbers < SERIAL_DAYS[1]),
        ((numbers - SERIAL_DAY_OF_EPOCH) * DAY_SECONDS).round(),
        numbers / 1000.0 ** np.searchsorted(UNIT_LIMITS, numbers, side="right"),
    )


def _hours(seconds: np.ndarray) -> np.ndarray:
    hours = (np.floor(seconds / 3600) + HOUR_OF_EPOCH) % NO_TIME
    return np.nan_to_num(hours, nan=NO_TIME).astype(np.uint32)


def _written_seconds(text: pa.Array, day_first: bool | None) -> np.ndarray:
    """Parse each distinct date and each distinct minute of the day once, and add them up."""
    parts = pc.extract_regex(text, _PARTS)
    dates = parts.field("date").dictionary_encode()
    clocks = pc.replace_substring_regex(parts.field("clock"), _SECONDS, r"\1").dictionary_encode()
    day_first = _shown_order(dates.dictionary) if day_first is None else day_first
    total = np.zeros(len(text))
    for coded, parse in (
        (dates, functools.partial(_midnight, day_first=day_first)),
        (clocks, _clock),
    ):
        codes, values = coded.indices.to_numpy(), []
        for code, part in enumerate(coded.dictionary.to_pylist()):
            try:
                values.append(parse(part))
            except ValueError as error:
                row = int((codes == code).argmax())
                raise CellError(row, f"{quoted(text[row].as_py())} {error}") from None
        total += np.take(values, codes)
    return total


def _shown_order(dates: pa.Array) -> bool | None:
    for text in dates.to_pylist():
        if len(readings := _readings(text)) == 1 and None not in readings:
            return next(iter(readings))
    return None


@functools.lru_cache(maxsize=1 << 16)
def _readings(text: str) -> dict[bool | None, date]:
    """Return the dates that `text` may be, by whether the day is first. None is for either way."""
    words = [word[:3] if word.isalpha() else word for word in re.findall(r"\w+", text)]
    year = "%Y" if len(words[2]) == 4 else "%y"
    formats: dict[bool | None, str] = {True: f"%d %m {year}", False: f"%m %d {year}"}
    if len(words[0]) == 4:
        formats = {None: "%Y %m %d"}
    elif words[0].isalpha() or words[1].isalpha():
        formats = {None: f"%b %d {year}" if words[0].isalpha() else f"%d %b {year}"}
    found = {}
    for day_first, form in formats.items():
        with contextlib.suppress(ValueError):
            found[day_first] = datetime.strptime(" ".join(words), form).date()
    return found


def _midnight(text: str, day_first: bool | None) -> float:
    """Return the Unix time at which a date starts."""
    if not re.search("[1-9]", text):  # MySQL writes a missing date as zeros.
        return np.nan
    if not (readings := _readings(text)):
        raise ValueError(f"is not a date{_ADVICE}")
    if day_first is None and (len(set(readings.values())) == 1 or "." in text):
        day_first = next(iter(readings))  # With points, the day is first everywhere.
    if (day := readings.get(None) or readings.get(day_first)) is None:
        problem = "could have its day or its month first"
        if day_first is not None:
            problem = (
                f"does not have its {'day' if day_first else 'month'} first, as other dates do"
            )
        raise ValueError(f"{problem}; pass --day-first or --month-first")
    return (day - date(1970, 1, 1)).total_seconds()


@functools.lru_cache(maxsize=1 << 16)
def _clock(text: str) -> float:
    """Return the seconds since midnight of what follows a date, less its offset."""
    if not (found := _CLOCK.fullmatch(text.lower())):
        raise ValueError(f"is not a time such as 2027-01-31 23:59{_ADVICE}")
    hour, minute, half, sign, offset_hours, offset_minutes = found.groups("0")
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "pm")
    offset = (60 * int(offset_hours) + int(offset_minutes)) * (-1 if sign == "-" else 1)
    return 60.0 * (60 * hours + int(minute) - offset)
