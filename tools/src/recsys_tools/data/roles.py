"""Guessing a column's role from its name and its first rows.

Whole numbers go to the model both as values and as ids, so that there is little to get wrong.
"""

import contextlib
import os
import re
import string
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import NOT_A_NUMBER, as_text, is_list, parse_numbers, text_bytes
from recsys_tools.data.chunks import (
    CellError,
    Chunk,
    declared_type,
    name_key,
)
from recsys_tools.data.ids import split_lists
from recsys_tools.data.times import (
    CLOCK_ALONE,
    HOURS,
    LOOKS_LIKE_TIME,
    SERIAL_DAYS,
    UNIX,
    WRITTEN,
    are_unix_times,
    digit_form,
    is_dated,
    parse_hours,
)

# The roles that have a flag of the same name.
DENSE, CATEGORICAL, MULTI_HOT, TIME, IGNORE = "dense", "categorical", "multi-hot", "time", "ignore"
BOTH = "dense and categorical"
BINNED = "dense, with a table for ranges of its values"
# Reasons to leave a column out.
_ROW_ID, _FRACTIONS, EMPTY = "row id", "list of fractions", "empty"
# The role of each type that a RecBole header may declare.
_DECLARED = {
    "token": CATEGORICAL,
    "token_seq": MULTI_HOT,
    "float": BINNED,
    "float_seq": _FRACTIONS,
}

_ID_NAME = re.compile(r"(?<!pa)(?<!^b)(?<!val)(?<!gr)(?<!hum)(?<!liqu)id[0-9]*$")
_ROW_ID_NAME = re.compile(r"(row|line|record|sample)(id|no|num|number)?|unnamed0|indexlevel0")
_TIME_NAME = re.compile(
    r"time|date|stamp|epoch|unix|ymd|utc$|^(when|day|hour|ds)$|^(event)?(ts|dt|t)(ms)?$"
    r"|(ed|en|nt)(at|on|ts)$|(creat|updat|modifi|logg|serv|receiv|publish)ed$|shown$|seen$"
)
_TIME_SUFFIX = re.compile(r"(?i:[\W_](ts|dt|tm|ms))$|[a-z](Ts|Dt|Ms)$")  # Not that of `items`.
# Under any other name, 03:25 may be a duration.
_CLOCK_NAME = re.compile(r"(event|local|request|click|impression|log)?(time|clock|hour)(ofday)?")
_UNNAMED = re.compile(r"column\d+")
# Between the items of a list. The sure ones are seldom part of an id or of prose.
_SURE_SEPARATORS, _OTHER_SEPARATORS = "|^\x02\x03\x1d", ";, #~/+&"
USUAL_SEPARATORS = "|^;,"
_IDS_EXAMINED = 4000
# Letters and digits that are cased like one word or number: Oslo, iOS, iPhone5s, 5Gb, 0xAb.
_ONE_WORD = re.compile(
    r"[^a-z]*|[^A-Z]*|[A-Z][a-z]+\d*|[a-z]?[A-Z][a-z]{3}[a-z\d]+|[a-z][A-Z]{2,}\d*"
    r"|\d+[A-Z][a-z]|0x[\dA-Fa-f]+|[\dA-Fa-f]{8,}"
)
_CAMEL_CASE = re.compile(r"(?=.*[A-Za-z][a-z]{2})(?!.*\d[a-z]).*")


def guess_role(name: str, sample: list[Chunk]) -> str:
    """Return a column's role, or the reason to leave it out."""
    columns = [chunk.column(name) for chunk in sample]
    kind = columns[0][0].type
    try:
        if any(is_list(column) for column, _ in columns):
            return _guess_list_role(columns[0][0])
        text = _text(name, sample)
    except pa.ArrowNotImplementedError:
        return f"type {kind}"
    if (declared := declared_type(name)) and not (
        declared == "float" and _are_numbered_times(name, sample)
    ):
        return _DECLARED[declared]
    if not len(text):
        return EMPTY
    if pa.types.is_temporal(kind):
        return TIME if is_dated(kind) else f"type {kind}"
    if _fraction_matching(text, LOOKS_LIKE_TIME) > 0.9:
        return TIME if _are_times(text) else "dates of an unknown form"
    key, distinct = name_key(name), text.unique()
    is_unique = len(distinct) == len(text) >= 20
    if _ROW_ID_NAME.fullmatch(key) and len(distinct) == len(text):
        return _ROW_ID
    is_clock = _CLOCK_NAME.fullmatch(key) and _fraction_matching(text, CLOCK_ALONE) > 0.9
    if _are_times(text) if is_clock else _are_numbered_times(name, sample):
        return TIME
    examined = distinct.take(np.linspace(0, len(distinct) - 1, min(len(distinct), 500)).astype(int))
    numbers = parse_numbers(examined, columns[0][1])
    words, present = np.count_nonzero(numbers == NOT_A_NUMBER), np.count_nonzero(~np.isnan(numbers))
    if words and _find_separator(text):
        return MULTI_HOT
    # Several kinds of punctuation with no number among them, such as + and -, are categories too.
    if 2 * words >= present and (words or len(numbers) > 1):
        return _ROW_ID if is_unique else CATEGORICAL
    values = _numbers(name, sample)
    return _guess_number_role(key, values[~np.isnan(values)], is_unique)


def _are_times(text: pa.Array) -> bool:
    """Return whether the cells are times, with the day first or with the month first."""
    for day_first in (True, False):
        with contextlib.suppress(CellError):
            parse_hours(text, ".", day_first)
            return True
    return False


def _are_numbered_times(name: str, sample: list[Chunk]) -> bool:
    """Return whether a column has the numbers of times, and its name does not speak against it.

    Ids and phone numbers may have such numbers too.
    """
    key = name_key(name)
    is_named = bool(_TIME_NAME.search(key) or _TIME_SUFFIX.search(name))
    if is_named_like_id(key) or not (is_named or _UNNAMED.fullmatch(key)):
        return False
    values = _numbers(name, sample)
    if (form := digit_form(values)) == "YYYYMMDD":
        # Dates over several years, as of a sign-up, say more by their size than by their weekday.
        return is_named and np.ptp(values[values > 0]) <= 1_00_00
    if form:
        return is_named
    if not are_unix_times(values):
        return False
    if np.nanmax(values) < SERIAL_DAYS[1]:  # Salaries and postcodes have this size too.
        return bool(_TIME_NAME.search(key))
    return is_named or 4 * len(np.unique(values)) > len(values)  # Ids repeat more.


def _numbers(name: str, sample: list[Chunk]) -> np.ndarray:
    return np.concatenate([parse_numbers(*chunk.column(name)) for chunk in sample])


def time_form(name: str, sample: list[Chunk]) -> str:
    """Return how a column has its times: `WRITTEN`, `UNIX` or one of `DIGIT_FORMS`."""
    if _fraction_matching(_text(name, sample), f"{LOOKS_LIKE_TIME}|{CLOCK_ALONE}") > 0.5:
        return WRITTEN
    return digit_form(_numbers(name, sample)) or UNIX


def spans_years(name: str, sample: list[Chunk], day_first: bool | None, form: str) -> bool:
    """Return whether a column's times spread over more than a year, as sign-ups do."""
    try:
        hours = np.concatenate([parse_hours(*c.column(name), day_first, form) for c in sample])
    except (CellError, pa.ArrowNotImplementedError):  # Encoding will report the cell.
        return False
    hours = hours[~np.isnan(hours)]
    # Without the ends, where placeholders such as 9999-12-31 are.
    return bool(len(hours) and np.ptp(np.percentile(hours, [5, 95])) > 366 * HOURS)


def is_named_like_id(key: str) -> bool:
    """Return whether a `name_key` ends in "id", as `userid` does and `paid` does not."""
    return bool(_ID_NAME.search(key))


def _guess_number_role(key: str, values: np.ndarray, is_unique: bool) -> str:
    words = np.count_nonzero(values == NOT_A_NUMBER)
    distinct = np.unique(values[np.isfinite(values)])
    if not len(values):
        return EMPTY
    if (distinct != np.floor(distinct)).any():
        # A single word among fractions is a mistake, which encoding reports. Several are intended.
        return BOTH if words > 1 or len(distinct) <= len(values) / 10 else BINNED
    # Beyond 2**53 a whole number is a hash, not a measurement.
    if is_named_like_id(key) or np.abs(distinct).max(initial=0) > 2.0**53:
        return _ROW_ID if is_unique else CATEGORICAL
    if is_unique and len(distinct) > 1 and np.median(np.diff(distinct)) == 1:
        return _ROW_ID
    return DENSE if distinct.tolist() == [0, 1] and not words else BOTH


def _guess_list_role(column: pa.Array) -> str:
    items = column.flatten()
    as_text(items)  # Raises for lists of lists or of records.
    if pa.types.is_floating(items.type) and pc.any(pc.not_equal(pc.floor(items), items)).as_py():
        return _FRACTIONS
    return MULTI_HOT


def _text(name: str, sample: list[Chunk], separator: str | None = None) -> pa.Array:
    """Return the sample's cells that are not empty or, with a `separator`, their items."""
    columns = [chunk.column(name)[0] for chunk in sample]
    text = pa.concat_arrays(
        [split_lists(cells, separator)[0] if separator else as_text(cells) for cells in columns]
    )
    text = pc.utf8_trim_whitespace(text)
    return text.filter(pc.not_equal(text, ""))


def _fraction_matching(text: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def _find_separator(text: pa.Array) -> str | None:
    """Return the character that joins the items, if the cells are lists."""
    if _fraction_matching(text, r"^\[.*\]$") > 0.9:
        has_commas = _fraction_containing(text, ",") > 0
        return " " if not has_commas and _fraction_matching(text, r"\S \S") > 0 else ","
    for separator in _SURE_SEPARATORS + _OTHER_SEPARATORS:
        is_common = _fraction_containing(text, separator) >= 0.02
        if is_common and (separator in _SURE_SEPARATORS or _joins_ids(text, separator)):
            return separator
    return None


def _joins_ids(text: pa.Array, separator: str) -> bool:
    """Return whether `separator` joins lists of ids, and is not part of an id or of prose.

    Lists have fewer distinct items than distinct cells, or their items are numbers.
    """
    items = split_lists(text, separator)[0]
    reuse = len(text.unique()) / max(len(items.unique()), 1)
    if separator in ";,":
        return reuse > 1 or _fraction_matching(items, "^[A-Za-z]?[0-9]+$") == 1
    # Paths, names and pairs of ids have such characters too, but the same number in each row.
    lengths_vary = len(pc.count_substring(text, separator).unique()) > 2
    are_numbered = separator == " " and _fraction_matching(items, r"^[A-Za-z_]*[0-9]+$") == 1
    return are_numbered or (reuse > 2 and lengths_vary)


def _fraction_containing(text: pa.Array, separator: str) -> float:
    return pc.mean(pc.match_substring(text, separator)).as_py() or 0.0


def separator_of(name: str, sample: list[Chunk]) -> str:
    """Return a multi-hot column's separator, or all usual ones if the sample shows none."""
    if any(pa.types.is_nested(chunk.column(name)[0].type) for chunk in sample):
        return USUAL_SEPARATORS
    text = _text(name, sample)
    usual = " " if declared_type(name) == "token_seq" else USUAL_SEPARATORS
    if usual == " " and _fraction_containing(text, " "):
        return usual
    shown = (char for char in _SURE_SEPARATORS + ";, " if _fraction_containing(text, char))
    return _find_separator(text) or next(shown, usual)


def case_matters(name: str, sample: list[Chunk], separator: str | None) -> bool:
    """Return whether a column's ids use both cases as digits, as base 62 does."""
    try:
        text = _text(name, sample, separator)
    except pa.ArrowNotImplementedError:  # Encoding will report the type.
        return False
    data = text_bytes(text)[0]
    if data.lower() == data or data.upper() == data:
        return False
    distinct = text.unique()
    ids = distinct[:: -(-len(distinct) // _IDS_EXAMINED)].to_pylist()
    # A counter's first few thousand values are so short that only their alphabet shows it.
    prefix = len(os.path.commonprefix(ids))  # noqa: RUF071
    ends = [id_[prefix:] for id_ in ids]
    if max(map(len, ends)) <= 2 and len(set("".join(ends))) > len(string.ascii_letters):
        return True
    scrambled = list(filter(_is_scrambled, ids))
    # A few such words (PhD, BSc, tvOS) prove nothing, unless they have digits or two differ only
    # in case.
    mixed = Counter(i.lower() for i in ids if not (i.islower() or i.isupper() or i.istitle()))
    is_sure = any(mixed[id_.lower()] > 1 or re.search(r"\d", id_) for id_ in scrambled)
    return (is_sure or len(scrambled) >= 10) and len(scrambled) >= 0.1 * len(ids)


def _is_scrambled(text: str) -> bool:
    """Return whether `text` mixes cases in a way that no word or camel-case name does."""
    runs = [] if " " in text else re.findall(r"[A-Za-z0-9]+", text)
    return not all(_ONE_WORD.fullmatch(run) or _CAMEL_CASE.fullmatch(run) for run in runs)
