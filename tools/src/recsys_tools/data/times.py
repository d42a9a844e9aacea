"""Times, as numbers, text or Parquet's types, reduced to whole hours since 1970.

A time with an offset is converted to UTC, as Unix times are, and any other is taken as it is
written.
"""

import contextlib
import functools
import re
from datetime import date, datetime
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import as_text, checked_numbers, is_text, matches
from recsys_tools.data.chunks import CellError
from recsys_tools.errors import quoted

if TYPE_CHECKING:
    from torch import Tensor

_Hours = TypeVar("_Hours", np.ndarray, "Tensor")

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
# From 1901 to 2200. Databases write 1900-01-01 or 9999-12-31 for a day that is not known.
_REAL_DAYS = 367, 109_575

# A date that is written as one number. That times 100, divided by the first figure and plus the
# second, is its YYYYMMDDHH.
DIGIT_FORMS = {
    "YYYYMMDD": (1, 0),
    "YYYYMMDDHH": (10**2, 0),
    "YYYYMMDDHHMM": (10**4, 0),
    "YYYYMMDDHHMMSS": (10**6, 0),
    "YYMMDDHH": (10**2, 20_00_00_00_00),
}
UNIX, WRITTEN = "Unix", "ISO 8601"  # The other forms, named as an exported program takes them.
POSSIBLE_STAMPS = 1977_00_00_00, 2070_00_00_00  # As YYYYMMDDHH.
ANY_MONDAY = "2024-01-01"  # The date of a clock that has none.

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_START = r"^\s*(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-zA-Z]*\.?,? +)?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = (
    rf"\d{{4}}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|{_DAY}[-/ ]{_MONTH}[-/ ]\d{{2,4}}"
    rf"|{_MONTH} +{_DAY},? \d{{4}}|\d{{4}}年\d\d?月\d\d?日"
)
# Without a clock, one of these may as well be a path, a version or an id.
_SHORT_DATE = r"\d{4}\.\d\d?\.\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d|(?:19|20)\d{6}"
_YEAR_LAST = rf"{_START}({_MONTH} +\d\d?) (\d\d?:.*) (\d{{4}})\s*$"  # Jan 31 23:59:59 2027
CLOCK_ALONE = r"^\s*(\d\d?:\d\d)"
LOOKS_LIKE_TIME = (
    rf"{_START}(({_DATE})($|[ T,]|[-_]\d\d$)|({_DATE}|{_SHORT_DATE})([-_ T,:]+\d\d?:|T\d{{4}}))"
    rf"|{_YEAR_LAST}"
)
_PARTS = rf"{_START}(?P<date>{_DATE}|{_SHORT_DATE})(?:$|(?: at |[-_ T,:]+)(?P<clock>.*))"
_SECONDS = r"^(\d\d?[:.]\d\d|\d{4})[:.]?\d\d([.,:]\d+)?"
_ZONE = r"\s*(?:[a-z]{1,5}|\(.*\)|\[.*\])?\s*"  # A zone's name may stand for several offsets.
_CLOCK = re.compile(
    r"(?:([01]?\d|2[0-4])(?:[:.]?([0-5]\d))?)?\s*(?:([ap])\.?m\b\.?)?"
    rf"{_ZONE}(?:([-+])([01]?\d):?(\d\d)?)?{_ZONE}"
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


def digit_form(values: np.ndarray) -> str | None:
    """Return the first of `DIGIT_FORMS` that all the positive ones among these numbers have."""
    for form in DIGIT_FORMS if (values > 0).any() else ():
        with contextlib.suppress(CellError):
            _digit_seconds(values[values > 0], form)
            return form
    return None


def shown_order(column: pa.Array) -> bool | None:
    """Return whether dates such as 31/01/2027 have the day first, if the column has any."""
    if not is_text(column):
        return None
    return _shown_order(_dates_and_clocks(column).drop_null().field("date").unique())


def hour_of_week(hours: np.ndarray) -> np.ndarray:
    """Return the hours since Monday's midnight as uint32, or `NO_TIME` for a missing time."""
    return np.nan_to_num((hours + HOUR_OF_EPOCH) % NO_TIME, nan=NO_TIME).astype(np.uint32)


def serial_day(hours: _Hours) -> _Hours:
    """Return a spreadsheet's count of days, which is positive for dates of birth too, or NaN."""
    days = hours // HOURS + SERIAL_DAY_OF_EPOCH
    days[(days < _REAL_DAYS[0]) | (days >= _REAL_DAYS[1])] = np.nan
    return days


def parse_hours(
    column: pa.Array, decimal: str, day_first: bool | None, form: str = UNIX
) -> np.ndarray:
    """Return each time's whole hours since 1970 as float64, or NaN for a missing one.

    Args:
        column: The cells. A number that is not positive is a missing time.
        decimal: Their decimal mark.
        day_first: How to read 03/04/2027. With None, the column's other dates must show it.
        form: The column's form. Its numbers are Unix times, unless that is one of `DIGIT_FORMS`.

    Raises:
        CellError: For the first cell that is no time, or could be two.
    """
    if is_dated(column.type):
        seconds = column.cast(pa.timestamp("s"), safe=False).cast(pa.int64()).cast(pa.float64())
        return np.floor(seconds.to_numpy(zero_copy_only=False) / 3600)
    is_written = np.zeros(len(column), bool)
    if is_text(column):
        is_written = ~matches(column := as_text(column).fill_null(""), r"^\s*\d*\s*$")
        if is_written.any():
            parts = _dates_and_clocks(column)
            is_written &= parts.is_valid().to_numpy(zero_copy_only=False)
    seconds, written = np.empty(len(column)), np.flatnonzero(is_written)
    for rows in filter(len, (np.flatnonzero(~is_written), written)):
        cells = column if len(rows) == len(column) else column.take(rows)
        try:
            if rows is written:
                seconds[rows] = _written_seconds(cells, parts.take(rows), day_first)
            else:
                numbers = checked_numbers(cells, decimal, f" or a time{_ADVICE}")
                is_unix = form not in DIGIT_FORMS
                seconds[rows] = _unix_seconds(numbers) if is_unix else _digit_seconds(numbers, form)
        except CellError as error:
            raise CellError(int(rows[error.row]), str(error)) from None
    return np.floor(seconds / 3600)


def _dates_and_clocks(column: pa.Array) -> pa.StructArray:
    """Return each cell's "date" and "clock" as text, or null if it is no written time."""
    text = as_text(column)
    # A clock may stand before the year, or alone.
    for pattern, order in ((_YEAR_LAST, r"\1 \3 \2"), (CLOCK_ALONE, rf"{ANY_MONDAY} \1")):
        if matches(text, pattern).any():
            text = pc.replace_substring_regex(text, pattern, order)
    return pc.extract_regex(text, _PARTS)


def _digit_seconds(numbers: np.ndarray, form: str) -> np.ndarray:
    divisor, century = DIGIT_FORMS[form]
    finite = np.fmin(np.abs(numbers), 1e15)  # That is past every form, and numpy warns of infinity.
    stamps = np.where(numbers > 0, finite * 100 // divisor + century, 0)
    distinct, codes = np.unique(stamps, return_inverse=True)
    seconds = np.full(len(distinct), np.nan)
    for code in np.flatnonzero((distinct >= POSSIBLE_STAMPS[0]) & (distinct < POSSIBLE_STAMPS[1])):
        day, hour = divmod(int(distinct[code]), 100)
        if hour < HOURS and _readings(str(day)):
            seconds[code] = _midnight(str(day), None) + 3600 * hour
    for row in np.flatnonzero((numbers > 0) & np.isnan(seconds[codes])):
        raise CellError(int(row), f"{numbers[row]:.15g} is no time of the form {form}{_ADVICE}")
    return seconds[codes]


def _unix_seconds(numbers: np.ndarray) -> np.ndarray:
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


def _written_seconds(text: pa.Array, parts: pa.StructArray, day_first: bool | None) -> np.ndarray:
    """Parse each distinct date and each distinct minute of the day once, and add them up."""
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
    words = re.findall(r"\d+|[a-zA-Z]{3}(?<![a-zA-Z]{4})", text)
    if len(words) == 1:
        words = [text[:4], text[4:6], text[6:]]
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
    hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "p")
    offset = (60 * int(offset_hours) + int(offset_minutes)) * (-1 if sign == "-" else 1)
    return 60.0 * (60 * hours + int(minute) - offset)
