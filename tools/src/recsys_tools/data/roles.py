"""Choosing a new run's columns: the roles that the user gave, and guesses for the rest.

A guess uses a column's name and its first rows. Whole numbers go to the model both as values and as
ids, so that there is little to get wrong.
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

# The roles that have a flag of the same name.
DENSE, CATEGORICAL, MULTI_HOT, IGNORE = "dense", "categorical", "multi-hot", "ignore"
_BOTH = "dense and categorical"
_BINNED = "dense, with a table for ranges of its values"
_ROW_ID, _FRACTIONS = "row id", "list of fractions"  # Reasons to leave a column out.
# The role of each type that a RecBole header may declare.
_DECLARED = {
    "token": CATEGORICAL,
    "token_seq": MULTI_HOT,
    "float": _BINNED,
    "float_seq": _FRACTIONS,
}

# DLRM multiplies every pair of tables, so a step's memory grows with the square of their number.
_MAX_TABLES = 512
_TABLES_FOR_NUMBERS = 128  # The most that columns of numbers get, unless the user names them.

_ID_NAME = re.compile(r"(?<!pa)(?<!^b)(?<!val)(?<!gr)(?<!hum)(?<!liqu)id[0-9]*$")
_ROW_ID_NAME = re.compile(r"(row|line|record|sample)(id|no|num|number)?|unnamed0|indexlevel0")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"^\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})($|[ T])"
)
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


def guess_schema(
    sample: list[Chunk],
    partitions: Sequence[Partition],
    label: str | None,
    flags: Mapping[str, Sequence[str]],
) -> tuple[Schema, list[str]]:
    """Return a new run's schema, and the columns that `flags` name.

    Args:
        sample: The first rows of the data.
        partitions: The partition of every file.
        label: The value of `--label`, if any.
        flags: For each role, the values of its flag: names, positions or patterns.

    Raises:
        UserError: If the flags conflict or name no column, or if no column is left to learn from.
    """
    keys, constant = _partition_columns(sample[0], partitions, flags)
    first = replace(sample[0], partition={key: values[0] for key, values in keys.items()})

    def sample_of(name: str) -> list[Chunk]:
        if name not in keys:
            return sample
        # Each value twice, so that the column is not taken for a row id.
        cells = pa.record_batch({name: keys[name] * 2})
        return [Chunk(first.source, cells, np.arange(len(cells)), decimals={name: "."})]

    try:
        target = choose_label(label, first)
    except pa.ArrowNotImplementedError:
        raise UserError(f"{first.source}: name the label with --label") from None
    chosen = _chosen_roles(first, flags, target.column)
    # A file that has all of Criteo's columns gets their usual roles.
    criteo = {find_name(first.names, name): DENSE for name in CRITEO_DENSE}
    criteo |= {find_name(first.names, name): CATEGORICAL for name in CRITEO_CATEGORICAL}
    known = {name: role for name, role in criteo.items() if name} if None not in criteo else {}
    # Sorted by name, so that the order of a file's columns does not change the model.
    names = sorted(first.names, key=lambda name: (natural_order(name_key(name)), name))
    roles = {
        name: chosen.get(name) or known.get(name) or _guess_role(name, sample_of(name))
        for name in names
        if name != target.column
    }
    _limit_tables(roles, chosen, first)

    def having(*wanted: str) -> list[str]:
        return [name for name, role in roles.items() if role in wanted]

    used = having(DENSE, _BINNED, _BOTH, CATEGORICAL, MULTI_HOT)
    ignored = {
        name: "--ignore" if role == IGNORE else role
        for name, role in roles.items()
        if name not in used
    }
    if not used:
        reasons = ", ".join(f"{quoted(name)}: {why}" for name, why in list(ignored.items())[:5])
        raise UserError(
            f"{first.source}: no column is left to learn from ({reasons or 'only a label'}); "
            "name numbers with --dense or --categorical"
        )
    separators = {name: _separator_of(name, sample_of(name)) for name in having(MULTI_HOT)}
    id_columns = having(CATEGORICAL, _BOTH, MULTI_HOT)
    schema = Schema(
        first.cells.schema.names,
        target,
        dense=having(DENSE, _BINNED, _BOTH),
        categorical=having(CATEGORICAL, _BOTH),
        multi_hot=having(MULTI_HOT),
        separators=list(separators.values()),
        ignored=ignored | dict.fromkeys(constant, "one partition"),
        binned=having(_BINNED),
        cased=[
            name
            for name in id_columns
            if _case_matters(name, sample_of(name), separators.get(name))
        ],
    )
    return schema, list(chosen)


def named_columns(schema: Schema, flags: Mapping[str, Sequence[str]]) -> set[str]:
    """Return the columns of an earlier run's `schema` that `flags` name; see `guess_schema`."""
    names = [*schema.columns, schema.label.column, *schema.inputs, *schema.ignored]
    header = Chunk("--from", pa.record_batch({name: [] for name in names}), np.arange(0))
    return set(_chosen_roles(header, flags, schema.label.column))


def _partition_columns(
    first: Chunk, partitions: Sequence[Partition], flags: Mapping[str, Sequence[str]]
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the values of each partition key that becomes a column, and the other keys.

    A key with one value teaches the model nothing, and may be any folder's name, such as `seed=1`.
    """
    named = {name_key(part) for values in flags.values() for v in values for part in v.split(",")}
    own, columns, constant = first.cells.schema.names, {}, []
    keys = dict.fromkeys(key for partition in partitions for key in partition)
    for key in (key for key in keys if match_column(own, key, keys) is None):
        values = list(dict.fromkeys(part[key] for part in partitions if key in part))
        if len(values) > 1 or name_key(key) in named:
            columns[key] = values
        else:
            constant.append(key)
    return columns, constant


def _limit_tables(roles: dict[str, str], chosen: dict[str, str], first: Chunk) -> None:
    """Refuse too many id columns, and make the later numbers of a very wide file dense only."""
    tables = sum(r in (CATEGORICAL, MULTI_HOT) or chosen.get(n) == _BOTH for n, r in roles.items())
    if tables > _MAX_TABLES:
        raise UserError(
            f"{first.source}: {tables:,} columns of ids are more than the limit of {_MAX_TABLES}; "
            "name numbers in --ignore or --dense"
        )
    numbers = [
        n for role in (_BOTH, _BINNED) for n in roles if roles[n] == role and n not in chosen
    ]
    roles.update(dict.fromkeys(numbers[min(_TABLES_FOR_NUMBERS, _MAX_TABLES - tables) :], DENSE))


def _chosen_roles(first: Chunk, flags: Mapping[str, Sequence[str]], label: str) -> dict[str, str]:
    """Return the role of each column that `flags` name."""
    chosen: dict[str, str] = {}
    for role, values in flags.items():
        for name in dict.fromkeys(
            n for value in values for n in _expand(first, value, role, label)
        ):
            if name == label:
                raise UserError(f"--{role} names {quoted(name)}, which is the label")
            before = chosen.setdefault(name, role)
            if {before, role} == {DENSE, CATEGORICAL}:
                chosen[name] = _BOTH
            elif before != role:
                raise UserError(f"--{before.split()[0]} and --{role} both name {quoted(name)}")
    return chosen


def _expand(first: Chunk, value: str, role: str, label: str) -> list[str]:
    """Return the columns in a flag's value: names, positions or patterns such as `C*`."""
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
    """Return a column's role, or the reason to leave it out."""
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
    if pa.types.is_temporal(kind) or _fraction_matching(text, _DATE) > 0.9:
        return "date"
    key, distinct = name_key(name), text.unique()
    is_unique = len(distinct) == len(text) >= 20
    if _ROW_ID_NAME.fullmatch(key) and len(distinct) == len(text):
        return _ROW_ID
    examined = distinct.take(np.linspace(0, len(distinct) - 1, min(len(distinct), 500)).astype(int))
    numbers = parse_numbers(examined, columns[0][1])
    words, present = np.count_nonzero(numbers == NOT_A_NUMBER), np.count_nonzero(~np.isnan(numbers))
    if words and _find_separator(text):
        return MULTI_HOT
    # Several kinds of punctuation with no number among them, such as + and -, are categories too.
    if 2 * words >= present and (words or len(numbers) > 1):
        return _ROW_ID if is_unique else CATEGORICAL
    values = np.concatenate([parse_numbers(*column) for column in columns])
    return _guess_number_role(key, values[~np.isnan(values)], is_unique)


def is_named_like_id(key: str) -> bool:
    """Return whether a `name_key` ends in "id", as `userid` does and `paid` does not."""
    return bool(_ID_NAME.search(key))


def _guess_number_role(key: str, values: np.ndarray, is_unique: bool) -> str:
    words = np.count_nonzero(values == NOT_A_NUMBER)
    distinct = np.unique(values[np.isfinite(values)])
    if not len(values):
        return "empty"
    if (distinct != np.floor(distinct)).any():
        # A single word among fractions is a mistake, which encoding reports. Several are intended.
        return _BOTH if words > 1 or len(distinct) <= len(values) / 10 else _BINNED
    # Beyond 2**53 a whole number is a hash, not a measurement.
    if is_named_like_id(key) or np.abs(distinct).max(initial=0) > 2.0**53:
        return _ROW_ID if is_unique else CATEGORICAL
    if is_unique and len(distinct) > 1 and np.median(np.diff(distinct)) == 1:
        return _ROW_ID
    return DENSE if distinct.tolist() == [0, 1] and not words else _BOTH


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


def _separator_of(name: str, sample: list[Chunk]) -> str:
    """Return a multi-hot column's separator, or all usual ones if the sample shows none."""
    if any(pa.types.is_nested(chunk.column(name)[0].type) for chunk in sample):
        return USUAL_SEPARATORS
    text = _text(name, sample)
    usual = " " if declared_type(name) == "token_seq" else USUAL_SEPARATORS
    if usual == " " and _fraction_containing(text, " "):
        return usual
    shown = (char for char in _SURE_SEPARATORS + ";, " if _fraction_containing(text, char))
    return _find_separator(text) or next(shown, usual)


def _case_matters(name: str, sample: list[Chunk], separator: str | None) -> bool:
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
