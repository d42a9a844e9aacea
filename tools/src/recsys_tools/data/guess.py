"""Guess each column's role from its name and the first rows."""

import fnmatch
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import as_text, is_list
from recsys_tools.data.chunk import Chunk
from recsys_tools.data.ids import split_lists
from recsys_tools.data.labels import choose_label, find_column
from recsys_tools.data.names import (
    CRITEO_CATEGORICAL,
    CRITEO_DENSE,
    find_name,
    name_key,
    natural_order,
)
from recsys_tools.data.numbers import NOT_A_NUMBER, parse_numbers
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError, quoted

DENSE, CATEGORICAL, MULTI_HOT, IGNORE = "dense", "categorical", "multi-hot", "ignore"
_ROW_ID = "row id"
_SAMPLE_ROWS, _SAMPLE_BYTES = 50_000, 128 << 20
# DLRM multiplies every pair of tables, so a step's memory grows with the square of their number.
_MAX_TABLES = 512

_ID_NAME = re.compile(
    r"(?<!pa)(?<!^b)(?<!val)(?<!gr)id[0-9]*$|^id(?!le)|(idx|index|key|code|hash|zip|sku|type)$"
    r"|^(c|cat|sparse|user|item|movie|product|ad|customer|category|campaign|site|app)[0-9]*$"
)
_MEASURE_NAME = re.compile(
    r"count|cnt|num|total|price|amount|cost|score|rating|time|duration|length|seconds|views"
    r"|clicks|^age|age$|^(i|int|dense|ts)[0-9]*$"
)
_ROW_ID_NAME = re.compile(r"(row|line|record|sample)(id|no|num|number)?|unnamed0|indexlevel0")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"^\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})($|[ T])"
)


def take_sample(chunks: Iterator[Chunk]) -> tuple[list[Chunk], Iterator[Chunk]]:
    """The first rows, and all the chunks again."""
    read: list[Chunk] = []
    sample, rows, size = [], 0, 0
    while rows < _SAMPLE_ROWS and size < _SAMPLE_BYTES and (chunk := next(chunks, None)):
        wanted = slice(_SAMPLE_ROWS - rows)
        read.append(chunk)
        sample.append(replace(chunk, cells=chunk.cells[wanted], positions=chunk.positions[wanted]))
        rows, size = rows + len(chunk), size + chunk.cells.nbytes
    return sample, itertools.chain(read, chunks)


def guess_schema(
    sample: list[Chunk], label: str | None, flags: Mapping[str, Sequence[str]], keep_case: bool
) -> Schema:
    """`flags` maps a role to the columns that the user gave it."""
    first = sample[0]
    try:
        target = choose_label(label, first)
    except pa.ArrowNotImplementedError:
        raise UserError(f"{first.source}: name the label with --label") from None
    chosen = _chosen_roles(first, flags, target.column)
    criteo = {find_name(first.names, name): DENSE for name in CRITEO_DENSE}
    criteo |= {find_name(first.names, name): CATEGORICAL for name in CRITEO_CATEGORICAL}
    if None not in criteo:
        chosen = {name: role for name, role in criteo.items() if name} | chosen

    by_role: dict[str, list[str]] = {DENSE: [], CATEGORICAL: [], MULTI_HOT: []}
    ignored = {}
    # Sorted by name, so that the order of a file's columns does not change the model.
    for name in sorted(first.names, key=lambda name: (natural_order(name_key(name)), name)):
        if name != target.column:
            role = chosen.get(name) or _guess_role(name, sample)
            if role in by_role:
                by_role[role].append(name)
            else:
                ignored[name] = "--ignore" if role == IGNORE else role
    if not any(by_role.values()):
        reasons = ", ".join(f"{quoted(name)}: {why}" for name, why in list(ignored.items())[:5])
        raise UserError(
            f"{first.source}: no column is left to learn from ({reasons or 'only a label'}); "
            "name some with --dense or --categorical"
        )
    if (tables := len(by_role[CATEGORICAL] + by_role[MULTI_HOT])) > _MAX_TABLES:
        raise UserError(
            f"{first.source}: {tables:,} columns of ids are more than the limit of {_MAX_TABLES}; "
            "name some in --ignore or --dense"
        )
    separators = [_chosen_separator(name, sample) for name in by_role[MULTI_HOT]]
    dense, categorical, multi_hot = by_role.values()
    return Schema(
        first.names, target, dense, categorical, multi_hot, separators, ignored, keep_case
    )


def _chosen_roles(first: Chunk, flags: Mapping[str, Sequence[str]], label: str) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for role, values in flags.items():
        for name in (name for value in values for name in _expand(first, value, role, label)):
            if name == label:
                raise UserError(f"--{role} names {quoted(name)}, which is the label")
            if chosen.setdefault(name, role) != role:
                raise UserError(f"--{chosen[name]} and --{role} both name {quoted(name)}")
    return chosen


def _expand(first: Chunk, value: str, role: str, label: str) -> list[str]:
    """A name, or several between commas; each may be a position or a pattern such as `C*`."""
    names = []
    for part in [value] if value in first.names else filter(None, value.split(",")):
        part = part.strip()
        matches = []
        if re.search(r"[*?]", part) and part not in first.names:
            matches = [n for n in first.names if fnmatch.fnmatchcase(n.lower(), part.lower())]
        if matches:
            names += [name for name in matches if name != label]
        else:
            names.append(find_column(first, part, f"--{role}"))
    return names


def _guess_role(name: str, sample: list[Chunk]) -> str:
    """A role, or the reason to leave the column out."""
    columns = [chunk.column(name) for chunk in sample]
    kind = columns[0][0].type
    try:
        if any(is_list(column) for column, _ in columns):
            return _guess_list_role(columns[0][0])
        text = _text(name, sample)
    except pa.ArrowNotImplementedError:
        return f"type {kind}"
    if not len(text):
        return "empty"
    if pa.types.is_temporal(kind) or _share(text, _DATE) > 0.9:
        return "date"
    key = name_key(name)
    distinct = pc.count_distinct(text).as_py()
    unique = distinct == len(text) >= 20
    if _ROW_ID_NAME.fullmatch(key) and distinct == len(text):
        return _ROW_ID
    values = _numbers(text, columns)
    if values is None:
        if _find_separator(text):
            return MULTI_HOT
        return _ROW_ID if unique else CATEGORICAL
    if not len(values):
        return "empty"
    if (values != np.floor(values)).any():
        return DENSE
    if _ID_NAME.search(key):
        return _ROW_ID if unique else CATEGORICAL
    # A column with a few unreadable cells stays dense, so that they are reported.
    if _MEASURE_NAME.search(key) or np.isinf(values).any():
        return DENSE
    # Beyond 2**53 a whole number is a hash, not a measurement.
    hashed = np.abs(values).max() > 2.0**53
    if unique and (hashed or np.median(np.diff(np.sort(values))) == 1):
        return _ROW_ID
    return CATEGORICAL if hashed or _spread_like_ids(values) else DENSE


def _guess_list_role(column: pa.Array) -> str:
    items = column.flatten()
    as_text(items)  # Raises for lists of lists or of records.
    if pa.types.is_floating(items.type) and pc.any(pc.not_equal(pc.floor(items), items)).as_py():
        return "list of fractions"
    return MULTI_HOT


def _text(name: str, sample: list[Chunk]) -> pa.Array:
    """The sample's cells that are not empty."""
    text = pa.concat_arrays([as_text(chunk.column(name)[0]) for chunk in sample])
    text = pc.utf8_trim_whitespace(text)
    return text.filter(pc.not_equal(text, ""))


def _share(text: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def _numbers(text: pa.Array, columns: list[tuple[pa.Array, str]]) -> np.ndarray | None:
    """The numbers of a numeric column. A few bad cells do not make it text: they are errors."""
    spread = text.take(np.linspace(0, len(text) - 1, min(len(text), 500)).astype(int))
    if (parse_numbers(spread, columns[0][1]) == NOT_A_NUMBER).mean() > 0.5:
        return None
    values = np.concatenate([parse_numbers(*column) for column in columns])
    values = values[~np.isnan(values)]
    if (values == NOT_A_NUMBER).sum() > max(1, 0.05 * len(values)):
        return None
    return values


def _spread_like_ids(values: np.ndarray) -> bool:
    """Ids repeat, and are either evenly used or have a popularity unrelated to their neighbours'.

    The histogram of a count or an age is smooth and has a peak.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if distinct[0] < 0 or not 30 <= len(distinct) <= len(values) / 2:
        return False
    quartiles = (np.quantile(values, [0.25, 0.5, 0.75]) - distinct[0]) / np.ptp(distinct)
    if np.abs(quartiles - [0.25, 0.5, 0.75]).max() < 0.08:
        return True
    common = counts[:-1] >= 5
    # In standard deviations of a Poisson count; the median is 0.7 for a smooth histogram.
    steps = np.abs(np.diff(counts)) / np.sqrt(counts[:-1] + counts[1:])
    repeated = counts[:-1][common].sum() > 0.3 * len(values)
    return bool(repeated and common.sum() >= 20 and np.median(steps[common]) > 1.5)


def _find_separator(text: pa.Array) -> str | None:
    """What joins the items, if the cells are lists."""
    if _share(text, r"^\[.*\]$") > 0.9:
        return " " if _share(text, ",") == 0 and _share(text, r"\S \S") > 0 else ","
    if _share(text, r"\|") >= 0.02:
        return "|"
    for separator in ";, ":
        if _share(text, separator) < 0.02:
            continue
        # Prose has these too, but lists of ids have fewer different items than different cells.
        items = split_lists(text, separator)[0]
        numeric = _share(items, "^[0-9]+$") == 1
        reused = pc.count_distinct(items).as_py() < pc.count_distinct(text).as_py()
        if numeric or (reused and separator != " "):
            return separator
    return None


def _chosen_separator(name: str, sample: list[Chunk]) -> str:
    """Empty where the sample shows none; text is then split at bars, commas and semicolons."""
    if any(pa.types.is_nested(chunk.column(name)[0].type) for chunk in sample):
        return ""
    text = _text(name, sample)
    return _find_separator(text) or next((mark for mark in "|;, " if _share(text, f"[{mark}]")), "")
