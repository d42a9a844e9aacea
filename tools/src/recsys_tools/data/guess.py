"""The schema of a new run: the roles that the user gave, and guesses for the rest."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recsys_tools.data.chunk import Chunk, Partition
from recsys_tools.data.labels import choose_label, find_column
from recsys_tools.data.names import (
    CRITEO_CATEGORICAL,
    CRITEO_DENSE,
    find_name,
    match_column,
    name_key,
    natural_order,
)
from recsys_tools.data.roles import (
    BINNED,
    BOTH,
    CATEGORICAL,
    DENSE,
    IGNORE,
    MULTI_HOT,
    case_matters,
    guess_role,
    separator_of,
)
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError, quoted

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
