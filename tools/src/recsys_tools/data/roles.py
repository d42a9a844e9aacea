"""Guess one column's role from its name and its first rows.

Numbers are given to the model both as measurements and as ids, so that there is little to guess.
"""

import fnmatch
import os
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import NOT_A_NUMBER, as_text, is_list, parse_numbers, text_bytes
from recsys_tools.data.chunks import (
    CRITEO_CATEGORICAL,
    CRITEO_DENSE,
    Chunk,
    Partition,
    declared_type,
    find_name,
    match_column,
    name_key,
    natural_order,
)
from recsys_tools.data.ids import split_lists
from recsys_tools.data.labels import choose_label, find_column
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError, quoted

DENSE, CATEGORICAL, MULTI_HOT, IGNORE = "dense", "categorical", "multi-hot", "ignore"
BOTH = "dense and categorical"
BINNED = "dense, with a table for ranges of its values"
_ROW_ID, _FRACTIONS = "row id", "list of fractions"
_DECLARED = {"token": CATEGORICAL, "token_seq": MULTI_HOT, "float": BINNED, "float_seq": _FRACTIONS}

_ID_NAME = re.compile(r"(?<!pa)(?<!^b)(?<!val)(?<!gr)(?<!hum)(?<!liqu)id[0-9]*$")
_ROW_ID_NAME = re.compile(r"(row|line|record|sample)(id|no|num|number)?|unnamed0|indexlevel0")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"^\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})($|[ T])"
)
# The first kind is seldom part of an id. The second may be, or be part of prose.
_SURE_SEPARATORS, _OTHER_SEPARATORS = "|^\x02\x03\x1d", ";, #~/+&"
USUAL_SEPARATORS = "|^;,"
_IDS_EXAMINED = 4000
# Letters and digits in the case of one word or number (Oslo, iOS, iPhone5s, 5Gb, 0xAb), or of
# several words.
_ONE_WORD = re.compile(
    r"[^a-z]*|[^A-Z]*|[A-Z][a-z]+\d*|[a-z]?[A-Z][a-z]{3}[a-z\d]+|[a-z][A-Z]{2,}\d*"
    r"|\d+[A-Z][a-z]|0x[\dA-Fa-f]+|[\dA-Fa-f]{8,}"
)
_CAMEL_CASE = re.compile(r"(?=.*[A-Za-z][a-z]{2})(?!.*\d[a-z]).*")


def guess_role(name: str, sample: list[Chunk]) -> str:
    """A role, or the reason to leave the column out."""
    columns = [chunk.column(name) for chunk in sample]
    kind = columns[0][0].type
    try:
        if any(is_list(column) for column, _ in columns):
            return _guess_list_role(columns[0][0])
        text = _text(name, sample)
    except pa.ArrowNotImplementedError:
        return f"type {kind}"
    if declared := declared_type(name):
        return _DECLARED[declared]
    if not len(text):
        return "empty"
    if pa.types.is_temporal(kind) or _share(text, _DATE) > 0.9:
        return "date"
    key, distinct = name_key(name), text.unique()
    is_unique = len(distinct) == len(text) >= 20
    if _ROW_ID_NAME.fullmatch(key) and len(distinct) == len(text):
        return _ROW_ID
    spread = distinct.take(np.linspace(0, len(distinct) - 1, min(len(distinct), 500)).astype(int))
    some = parse_numbers(spread, columns[0][1])
    words, present = np.count_nonzero(some == NOT_A_NUMBER), np.count_nonzero(~np.isnan(some))
    if words and _find_separator(text):
        return MULTI_HOT
    # Several kinds of mark with no number among them, such as + and -, are categories too.
    if 2 * words >= present and (words or len(some) > 1):
        return _ROW_ID if is_unique else CATEGORICAL
    values = np.concatenate([parse_numbers(*column) for column in columns])
    return _guess_number_role(key, values[~np.isnan(values)], is_unique)


def is_named_like_id(key: str) -> bool:
    return bool(_ID_NAME.search(key))


def _guess_number_role(key: str, values: np.ndarray, is_unique: bool) -> str:
    words = np.count_nonzero(values == NOT_A_NUMBER)
    distinct = np.unique(values[np.isfinite(values)])
    if not len(values):
        return "empty"
    if (distinct != np.floor(distinct)).any():
        # One word among fractions is a mistake, and is reported. Several are a way of writing.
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
    """The sample's cells that are not empty, or with a `separator` their items."""
    columns = [chunk.column(name)[0] for chunk in sample]
    text = pa.concat_arrays(
        [split_lists(each, separator)[0] if separator else as_text(each) for each in columns]
    )
    text = pc.utf8_trim_whitespace(text)
    return text.filter(pc.not_equal(text, ""))


def _share(text: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def _find_separator(text: pa.Array) -> str | None:
    """What joins the items, if the cells are lists."""
    if _share(text, r"^\[.*\]$") > 0.9:
        return " " if _share(text, ",") == 0 and _share(text, r"\S \S") > 0 else ","
    for mark in _SURE_SEPARATORS + _OTHER_SEPARATORS:
        if _share_with(text, mark) >= 0.02 and (mark in _SURE_SEPARATORS or _joins_ids(text, mark)):
            return mark
    return None


def _joins_ids(text: pa.Array, mark: str) -> bool:
    """Lists of ids have fewer different items than different cells, or items that are no words."""
    items = split_lists(text, mark)[0]
    reuse = len(text.unique()) / max(len(items.unique()), 1)
    if mark in ";,":
        return reuse > 1 or _share(items, "^[A-Za-z]?[0-9]+$") == 1
    # A path, a name or a pair of ids may have these too, but each row has as many.
    lengths_vary = len(pc.count_substring(text, mark).unique()) > 2
    are_numbered = mark == " " and _share(items, r"^[A-Za-z_]*[0-9]+$") == 1
    return are_numbered or (reuse > 2 and lengths_vary)


def _share_with(text: pa.Array, mark: str) -> float:
    return pc.mean(pc.match_substring(text, mark)).as_py() or 0.0


def separator_of(name: str, sample: list[Chunk]) -> str:
    """For a multi-hot column. Where the sample shows none, any of the usual ones."""
    if any(pa.types.is_nested(chunk.column(name)[0].type) for chunk in sample):
        return USUAL_SEPARATORS
    text = _text(name, sample)
    usual = " " if declared_type(name) == "token_seq" else USUAL_SEPARATORS
    if usual == " " and _share_with(text, " "):
        return usual
    shown = (mark for mark in _SURE_SEPARATORS + ";, " if _share_with(text, mark))
    return _find_separator(text) or next(shown, usual)


def case_matters(name: str, sample: list[Chunk], separator: str | None) -> bool:
    """Whether a column's ids use both cases as digits, as base 62 does, and not as words do."""
    try:
        text = _text(name, sample, separator)
    except pa.ArrowNotImplementedError:  # Encoding it says what is wrong.
        return False
    data = text_bytes(text)[0]
    if data.lower() == data or data.upper() == data:
        return False
    distinct = text.unique()
    ids = distinct[:: -(-len(distinct) // _IDS_EXAMINED)].to_pylist()
    # The first few thousand values of a counter are too short for any sign but their alphabet.
    prefix = len(os.path.commonprefix(ids))  # noqa: RUF071
    ends = [each[prefix:] for each in ids]
    if max(map(len, ends)) <= 2 and len(set("".join(ends))) > len(string.ascii_letters):
        return True
    scrambled = list(filter(_is_scrambled, ids))
    # A few such words are no sign (PhD, BSc, tvOS), unless they have digits or a twin.
    mixed = Counter(i.lower() for i in ids if not (i.islower() or i.isupper() or i.istitle()))
    is_sure = any(mixed[each.lower()] > 1 or re.search(r"\d", each) for each in scrambled)
    return (is_sure or len(scrambled) >= 10) and len(scrambled) >= 0.1 * len(ids)


def _is_scrambled(text: str) -> bool:
    runs = [] if " " in text else re.findall(r"[A-Za-z0-9]+", text)
    return not all(_ONE_WORD.fullmatch(run) or _CAMEL_CASE.fullmatch(run) for run in runs)


# DLRM multiplies every pair of tables, so a step's memory grows with the square of their number.
_MAX_TABLES = 512
_TABLES_FOR_NUMBERS = 128


def guess_schema(
    sample: list[Chunk],
    partitions: Sequence[Partition],
    label: str | None,
    flags: Mapping[str, Sequence[str]],
) -> tuple[Schema, list[str]]:
    """The schema, and the columns that `flags` name.

    `partitions` are those of all files. `flags` maps a role to the columns that the user gave it.
    """
    keys, constant = _partition_columns(sample[0], partitions, flags)
    first = replace(sample[0], partition={key: values[0] for key, values in keys.items()})

    def sample_of(name: str) -> list[Chunk]:
        if name not in keys:
            return sample
        # Each value twice, or the column would pass for a row id.
        cells = pa.record_batch({name: keys[name] * 2})
        return [Chunk(first.source, cells, np.arange(len(cells)), decimals={name: "."})]

    try:
        target = choose_label(label, first)
    except pa.ArrowNotImplementedError:
        raise UserError(f"{first.source}: name the label with --label") from None
    chosen = _chosen_roles(first, flags, target.column)
    criteo = {find_name(first.names, name): DENSE for name in CRITEO_DENSE}
    criteo |= {find_name(first.names, name): CATEGORICAL for name in CRITEO_CATEGORICAL}
    known = {name: role for name, role in criteo.items() if name} if None not in criteo else {}
    # Sorted by name, so that the order of a file's columns does not change the model.
    names = sorted(first.names, key=lambda name: (natural_order(name_key(name)), name))
    roles = {
        name: chosen.get(name) or known.get(name) or guess_role(name, sample_of(name))
        for name in names
        if name != target.column
    }
    _limit_tables(roles, chosen, first)

    def having(*wanted: str) -> list[str]:
        return [name for name, role in roles.items() if role in wanted]

    used = having(DENSE, BINNED, BOTH, CATEGORICAL, MULTI_HOT)
    ignored = {
        name: "--ignore" if r == IGNORE else r for name, r in roles.items() if name not in used
    }
    if not used:
        reasons = ", ".join(f"{quoted(name)}: {why}" for name, why in list(ignored.items())[:5])
        raise UserError(
            f"{first.source}: no column is left to learn from ({reasons or 'only a label'}); "
            "name some with --dense or --categorical"
        )
    separators = {name: separator_of(name, sample_of(name)) for name in having(MULTI_HOT)}
    of_ids = having(CATEGORICAL, BOTH, MULTI_HOT)
    schema = Schema(
        first.cells.schema.names,
        target,
        dense=having(DENSE, BINNED, BOTH),
        categorical=having(CATEGORICAL, BOTH),
        multi_hot=having(MULTI_HOT),
        separators=list(separators.values()),
        ignored=ignored | dict.fromkeys(constant, "one partition"),
        binned=having(BINNED),
        cased=[
            name for name in of_ids if case_matters(name, sample_of(name), separators.get(name))
        ],
    )
    return schema, list(chosen)


def named_columns(schema: Schema, flags: Mapping[str, Sequence[str]]) -> set[str]:
    """Those of an earlier run's columns that `flags` name."""
    names = [*schema.columns, schema.label.column, *schema.inputs, *schema.ignored]
    header = Chunk("--from", pa.record_batch({name: [] for name in names}), np.arange(0))
    return set(_chosen_roles(header, flags, schema.label.column))


def _partition_columns(
    first: Chunk, partitions: Sequence[Partition], flags: Mapping[str, Sequence[str]]
) -> tuple[dict[str, list[str]], list[str]]:
    """The values of each key that is a column, and the keys that are none.

    A key with one value teaches nothing, and may be any folder's name, such as `seed=1`.
    """
    named = {name_key(part) for values in flags.values() for v in values for part in v.split(",")}
    own, columns, constant = first.cells.schema.names, {}, []
    keys = dict.fromkeys(key for partition in partitions for key in partition)
    for key in (key for key in keys if match_column(own, key, keys) is None):
        values = list(dict.fromkeys(each[key] for each in partitions if key in each))
        if len(values) > 1 or name_key(key) in named:
            columns[key] = values
        else:
            constant.append(key)
    return columns, constant


def _limit_tables(roles: dict[str, str], chosen: dict[str, str], first: Chunk) -> None:
    """In a very wide file, the later numbers get no table."""
    tables = sum(r in (CATEGORICAL, MULTI_HOT) or chosen.get(n) == BOTH for n, r in roles.items())
    if tables > _MAX_TABLES:
        raise UserError(
            f"{first.source}: {tables:,} columns of ids are more than the limit of {_MAX_TABLES}; "
            "name some in --ignore or --dense"
        )
    numbers = [n for role in (BOTH, BINNED) for n in roles if roles[n] == role and n not in chosen]
    roles.update(dict.fromkeys(numbers[min(_TABLES_FOR_NUMBERS, _MAX_TABLES - tables) :], DENSE))


def _chosen_roles(first: Chunk, flags: Mapping[str, Sequence[str]], label: str) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for role, values in flags.items():
        for name in dict.fromkeys(
            n for value in values for n in _expand(first, value, role, label)
        ):
            if name == label:
                raise UserError(f"--{role} names {quoted(name)}, which is the label")
            before = chosen.setdefault(name, role)
            if {before, role} == {DENSE, CATEGORICAL}:
                chosen[name] = BOTH
            elif before != role:
                raise UserError(f"--{before.split()[0]} and --{role} both name {quoted(name)}")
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
