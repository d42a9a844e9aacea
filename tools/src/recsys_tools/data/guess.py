"""The schema of a new run: the roles that the user gave, and guesses for the rest."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

import pyarrow as pa

from recsys_tools.data.chunk import Chunk
from recsys_tools.data.labels import choose_label, find_column
from recsys_tools.data.names import (
    CRITEO_CATEGORICAL,
    CRITEO_DENSE,
    find_name,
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
    guess_role,
    separator_of,
)
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError, quoted

# DLRM multiplies every pair of tables, so a step's memory grows with the square of their number.
_MAX_TABLES = 512
_TABLES_FOR_NUMBERS = 128


def guess_schema(
    sample: list[Chunk], label: str | None, flags: Mapping[str, Sequence[str]]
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
    known = {name: role for name, role in criteo.items() if name} if None not in criteo else {}
    # Sorted by name, so that the order of a file's columns does not change the model.
    names = sorted(first.names, key=lambda name: (natural_order(name_key(name)), name))
    roles = {
        name: chosen.get(name) or known.get(name) or guess_role(name, sample)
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
    return Schema(
        first.names,
        target,
        dense=having(DENSE, BINNED, BOTH),
        categorical=having(CATEGORICAL, BOTH),
        multi_hot=having(MULTI_HOT),
        separators=[separator_of(name, sample) for name in having(MULTI_HOT)],
        ignored=ignored,
        binned=having(BINNED),
    )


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
