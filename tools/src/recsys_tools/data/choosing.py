"""Choosing a run's columns: the roles that the user gave, a parent's, and guesses for the rest."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from recsys_tools.data.chunks import (
    CRITEO_CATEGORICAL,
    CRITEO_DENSE,
    Chunk,
    Partition,
    find_name,
    match_column,
    name_key,
    natural_order,
)
from recsys_tools.data.labels import choose_labels, find_column
from recsys_tools.data.roles import (
    BINNED,
    BOTH,
    CATEGORICAL,
    DENSE,
    EMPTY,
    IGNORE,
    MULTI_HOT,
    TIME,
    case_matters,
    guess_role,
    separator_of,
    spans_years,
    time_form,
)
from recsys_tools.data.schema import Schema
from recsys_tools.data.times import shown_order
from recsys_tools.errors import UserError, listed, quoted

# DLRM multiplies every pair of tables, so a step's memory grows with the square of their number.
_MAX_TABLES = 512
_TABLES_FOR_NUMBERS = 128  # The most that columns of numbers get, unless the user names them.
_INPUT_ROLES = DENSE, BINNED, BOTH, CATEGORICAL, MULTI_HOT, TIME
_CONSTANT = "one partition"


@dataclass(frozen=True)
class Choices:
    """The values of the flags that name columns.

    Attributes:
        roles: For each role, the values of its flag: names, positions or patterns.
        shared: Such values too, each for the columns of one table.
    """

    labels: Sequence[str] = ()
    roles: Mapping[str, Sequence[str]] = field(default_factory=dict)
    shared: Sequence[str] = ()
    weight: str | None = None
    group: str | None = None


class _Sample:
    """The first rows of the data, with the columns that the files' partitions give."""

    def __init__(
        self, chunks: list[Chunk], partitions: Sequence[Partition], choices: Choices
    ) -> None:
        self._chunks, named = chunks, [*choices.roles.values(), choices.shared]
        named.append([name for name in (choices.weight, choices.group) if name])
        self._keys, self.constant = _partition_columns(chunks[0], partitions, named)
        self.first = replace(
            chunks[0], partition={k: values[0] for k, values in self._keys.items()}
        )

    def of(self, name: str) -> list[Chunk]:
        if name not in self._keys:
            return self._chunks
        # Each value twice, so that the column is not taken for a row id.
        cells = pa.record_batch({name: self._keys[name] * 2})
        return [Chunk(self.first.source, cells, np.arange(len(cells)), decimals={name: "."})]

    def roles(
        self, names: Collection[str], chosen: Mapping[str, str], weight: str | None
    ) -> dict[str, str]:
        """Return the role of each of these columns, or the reason to leave it out."""
        # A file that has all of Criteo's columns gets their usual roles.
        criteo = {find_name(self.first.names, name): DENSE for name in CRITEO_DENSE}
        criteo |= {find_name(self.first.names, name): CATEGORICAL for name in CRITEO_CATEGORICAL}
        known = (criteo if None not in criteo else {}) | {weight: "--weight"}
        # Sorted by name, so that the order of a file's columns does not change the model.
        return {
            name: chosen.get(name) or known.get(name) or guess_role(name, self.of(name))
            for name in sorted(names, key=lambda name: (natural_order(name_key(name)), name))
        }


def guess_schema(
    chunks: list[Chunk], partitions: Sequence[Partition], choices: Choices
) -> tuple[Schema, list[str]]:
    """Return a new run's schema, and the columns whose role the user gave.

    Args:
        chunks: The first rows of the data.
        partitions: The partition of every file.
        choices: The user's flags.

    Raises:
        UserError: If the flags conflict or name no column, or if no column is left to learn from.
    """
    first = (sample := _Sample(chunks, partitions, choices)).first
    try:
        labels = choose_labels(choices.labels, first)
    except pa.ArrowNotImplementedError:
        raise UserError(f"{first.source}: name the label with --label") from None
    empty = Schema(first.cells.schema.names, labels, [], [], [], [], {})
    schema = _with_weight_and_group(empty, first, choices)
    label_columns = [label.column for label in labels]
    chosen = _chosen_roles(first, choices.roles, label_columns)
    names = [name for name in first.names if name not in label_columns]
    roles = sample.roles(names, chosen, schema.weight)
    shared = _shared_columns(first, choices.shared, label_columns, roles, chosen)
    schema = _with_columns(replace(schema, shared=shared), roles, chosen, sample)
    if not schema.inputs:
        reasons = ", ".join(
            f"{quoted(name)}: {why}" for name, why in list(schema.ignored.items())[:5]
        )
        raise UserError(
            f"{first.source}: no column is left to learn from ({reasons or 'only a label'}); "
            "name numbers with --dense or --categorical"
        )
    return replace(
        schema, ignored=schema.ignored | dict.fromkeys(sample.constant, _CONSTANT)
    ), list(chosen)


def continue_schema(
    parent: Schema, chunks: list[Chunk], partitions: Sequence[Partition], choices: Choices
) -> tuple[Schema, list[str]]:
    """Return the schema of a run that starts from `parent`'s weights. Otherwise as `guess_schema`.

    It takes up the columns that are new or have filled since, and leaves out those of `--ignore`.
    """
    first = (sample := _Sample(chunks, partitions, choices)).first
    old = list(dict.fromkeys([*parent.columns, *parent.targets, *parent.inputs, *parent.ignored]))
    today = {name: match_column(first.names, name, old) for name in old}
    names = [_name_in(today, name) for name in first.names]
    new = [name for name in names if name not in today]
    header = Chunk(first.source, pa.record_batch({n: [] for n in names + old}), np.arange(0))
    label_columns = [label.column for label in parent.labels]
    roles = {role: values for role, values in choices.roles.items() if role != IGNORE}
    chosen = _chosen_roles(header, roles, label_columns)
    chosen |= _chosen_roles(header, {IGNORE: choices.roles.get(IGNORE, ())}, label_columns)
    for name, role in chosen.items():
        uses = roles_in(parent, name)
        if uses and role != IGNORE and role not in (*uses, BOTH if len(uses) > 1 else None):
            raise UserError(
                f"--{role.split()[0]} names {quoted(name)}, which the run of --from uses as "
                f"{' and '.join(uses)}; leave the option out"
            )
    schema = parent.without({name: "--ignore" for name, role in chosen.items() if role == IGNORE})
    if gone := [name for name in schema.inputs if today[name] is None]:
        verb, them = ("is", "it") if len(gone) == 1 else ("are", "them")
        raise UserError(
            f"{first.source}: the run of --from uses {listed(gone)}, which {verb} gone; its "
            f"columns are {listed(first.names)}. To go on without {them}, name {them} in --ignore"
        )
    schema = _with_weight_and_group(schema, header, choices)
    again = [n for n, why in schema.ignored.items() if why in (EMPTY, _CONSTANT) or n in chosen]
    taken_up = [name for name in again if today.get(name)] + new
    roles_of_new = sample.roles(taken_up, chosen, schema.weight)
    schema = replace(schema, columns=names[: first.cells.num_columns])
    schema = _with_columns(schema, roles_of_new, chosen, sample)
    if not schema.inputs:
        raise UserError("--ignore leaves no column to learn from")
    return schema, list(chosen)


def roles_in(schema: Schema, name: str) -> list[str]:
    """Return the roles that a column has among the model's inputs, as their flags are named."""
    columns = {
        DENSE: schema.numbers,
        CATEGORICAL: schema.categorical,
        MULTI_HOT: schema.multi_hot,
        TIME: schema.times,
    }
    return [role for role, names in columns.items() if name in names]


def by_name(values: Sequence[str], schema: Schema) -> list[str]:
    """Return the values of a run's flag with names for positions, which a later file may change."""
    names = {str(position): name for position, name in enumerate(schema.columns, 1)}
    parts = (
        p for v in values for p in ([v] if v in schema.columns else filter(None, v.split(",")))
    )
    return [part if part in schema.columns else names.get(part.strip(), part) for part in parts]


def _name_in(today: Mapping[str, str | None], name: str) -> str:
    """Return the parent's spelling of one of today's columns, if it has the column."""
    return next((old for old, found in today.items() if found == name), name)


def _with_weight_and_group(schema: Schema, header: Chunk, choices: Choices) -> Schema:
    weight, group = (
        find_column(header, name, flag) if name else None
        for name, flag in ((choices.weight, "--weight"), (choices.group, "--group"))
    )
    return replace(schema, weight=weight, group=group)


def _with_columns(
    schema: Schema, roles: dict[str, str], chosen: dict[str, str], sample: _Sample
) -> Schema:
    """Return `schema` with more columns, which have these `roles`."""

    def having(*wanted: str) -> list[str]:
        return [name for name, role in roles.items() if role in wanted]

    _limit_tables(
        roles, chosen, len(schema.sparse + schema.binned + 2 * schema.times), sample.first
    )
    separators = {name: separator_of(name, sample.of(name)) for name in having(MULTI_HOT)}
    id_columns = having(CATEGORICAL, BOTH, MULTI_HOT)
    id_columns += [name for name in roles if name == schema.group and name not in id_columns]
    cased = [n for n in id_columns if case_matters(n, sample.of(n), separators.get(n))]
    for names in schema.shared:  # An id must have one spelling in all of a table's columns.
        cased += [name for name in names if name not in cased and {*names} & {*cased}]
    cells = (chunk.column(name)[0] for name in having(TIME) for chunk in sample.of(name))
    shown = (order for order in map(shown_order, cells) if order is not None)
    day_first = next(shown, schema.day_first)
    forms = {name: time_form(name, sample.of(name)) for name in having(TIME)}
    dated = [n for n, form in forms.items() if spans_years(n, sample.of(n), day_first, form)]
    ignored = {name: why for name, why in schema.ignored.items() if name not in roles}
    ignored |= {
        n: "--ignore" if r == IGNORE else r for n, r in roles.items() if r not in _INPUT_ROLES
    }
    return replace(
        schema,
        dense=schema.dense + having(DENSE, BINNED, BOTH) + dated,
        categorical=schema.categorical + having(CATEGORICAL, BOTH),
        multi_hot=schema.multi_hot + having(MULTI_HOT),
        separators=schema.separators + list(separators.values()),
        ignored=ignored,
        binned=schema.binned + having(BINNED),
        cased=schema.cased + cased,
        times=schema.times + having(TIME),
        time_forms=schema.time_forms | forms,
        day_first=day_first,
    )


def _shared_columns(
    first: Chunk,
    values: Sequence[str],
    labels: Collection[str],
    roles: dict[str, str],
    chosen: dict[str, str],
) -> list[list[str]]:
    """Return the columns of each value of `--share`, and give them the roles of ids."""
    shared: list[list[str]] = []
    for value in values:
        names = list(dict.fromkeys(_expand(first, value, "share", labels)))
        if len(names) < 2:
            raise UserError(
                f"--share takes two or more columns, such as item,history, not {quoted(value)}"
            )
        for name in names:
            if any(name in others for others in shared):
                raise UserError(f"--share names {quoted(name)} twice; list a table's columns once")
            if chosen.get(name, CATEGORICAL) not in (CATEGORICAL, MULTI_HOT):
                flag = chosen[name].split()[0]
                raise UserError(f"--{flag} and --share both name {quoted(name)}")
            roles[name] = chosen[name] = MULTI_HOT if roles[name] == MULTI_HOT else CATEGORICAL
        # In the schema's order, so that the order in the flag does not change the model.
        shared.append(
            [
                n
                for role in (CATEGORICAL, MULTI_HOT)
                for n in roles
                if n in names and roles[n] == role
            ]
        )
    return shared


def _partition_columns(
    first: Chunk, partitions: Sequence[Partition], flags: Sequence[Sequence[str]]
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the values of each partition key that becomes a column, and the other keys.

    A key with one value teaches the model nothing, and may be any folder's name, such as `seed=1`.
    """
    named = {name_key(part) for values in flags for v in values for part in v.split(",")}
    own, columns, constant = first.cells.schema.names, {}, []
    keys = dict.fromkeys(key for partition in partitions for key in partition)
    for key in (key for key in keys if match_column(own, key, keys) is None):
        values = list(dict.fromkeys(part[key] for part in partitions if key in part))
        if len(values) > 1 or name_key(key) in named:
            columns[key] = values
        else:
            constant.append(key)
    return columns, constant


def _limit_tables(roles: dict[str, str], chosen: dict[str, str], tables: int, first: Chunk) -> None:
    """Refuse too many id columns, and make the later numbers of a very wide file dense only.

    `tables` is the number that the model has without these columns.
    """
    tables += 2 * list(roles.values()).count(TIME)
    tables += sum(r in (CATEGORICAL, MULTI_HOT) or chosen.get(n) == BOTH for n, r in roles.items())
    if tables > _MAX_TABLES:
        raise UserError(
            f"{first.source}: {tables:,} columns of ids are more than the limit of {_MAX_TABLES}; "
            "name numbers in --ignore or --dense"
        )
    numbers = [n for role in (BOTH, BINNED) for n in roles if roles[n] == role and n not in chosen]
    roles.update(dict.fromkeys(numbers[min(_TABLES_FOR_NUMBERS, _MAX_TABLES - tables) :], DENSE))


def _chosen_roles(
    first: Chunk, flags: Mapping[str, Sequence[str]], labels: Collection[str]
) -> dict[str, str]:
    """Return the role of each column that `flags` name."""
    chosen: dict[str, str] = {}
    for role, values in flags.items():
        for name in dict.fromkeys(
            n for value in values for n in _expand(first, value, role, labels)
        ):
            before = chosen.setdefault(name, role)
            if {before, role} == {DENSE, CATEGORICAL}:
                chosen[name] = BOTH
            elif before != role:
                raise UserError(f"--{before.split()[0]} and --{role} both name {quoted(name)}")
    return chosen


def _expand(first: Chunk, value: str, flag: str, labels: Collection[str]) -> list[str]:
    """Return the columns in a flag's value: names, positions or patterns such as `C*`."""
    names = []
    for part in [value] if value in first.names else filter(None, value.split(",")):
        part = part.strip()
        matches = []
        if re.search(r"[*?]", part) and part not in first.names:
            matches = [n for n in first.names if fnmatch.fnmatchcase(n.lower(), part.lower())]
        if matches:
            names += [name for name in matches if name not in labels]
        elif (name := find_column(first, part, f"--{flag}")) in labels:
            raise UserError(f"--{flag} names {quoted(name)}, which is the label")
        else:
            names.append(name)
    return names
