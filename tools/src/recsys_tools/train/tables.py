"""The model's sparse features and their tables. Their names are checkpoint keys."""

import re
from typing import Literal, NamedTuple

from recsys_tools.data.features import BINS
from recsys_tools.data.schema import Schema
from recsys_tools.train.record import RunRecord

Kind = Literal["bins", "hour", "weekday", "id", "bag", "constant"]
# The tables of hours and of weekdays have a row for a missing time too.
_FIXED_ROWS: dict[Kind, int] = {"bins": BINS, "hour": 32, "weekday": 8, "constant": 64}


class Feature(NamedTuple):
    """What is looked up for a column."""

    name: str
    kind: Kind
    column: str


class Table(NamedTuple):
    """A table, which is named after the first of its features."""

    rows: int
    features: list[Feature]
    is_dynamic: bool

    @property
    def name(self) -> str:
        return self.features[0].name

    @property
    def has_ids(self) -> bool:
        return self.features[0].kind not in _FIXED_ROWS

    @property
    def columns(self) -> str:
        """Names it to the user."""
        return ",".join(feature.column for feature in self.features)


def features_of(schema: Schema) -> list[Feature]:
    """Return the features in the order of a batch, where the bags come last."""
    columns: dict[Kind, list[str]] = {
        "bins": schema.binned,
        "hour": schema.times,
        "weekday": schema.times,
        "id": schema.categorical,
        "bag": schema.multi_hot,
    }
    features: dict[str, Feature] = {}
    for kind, column in ((key, name) for key in columns for name in columns[key]):
        # The prefix keeps a column called "type" or "items" from clashing with a module's method.
        prefix = f"{kind}_" if kind in ("hour", "weekday") else "t_"
        name = prefix + re.sub(r"\W+", "_", column)[:80]
        while name in features:
            name += "_"
        features[name] = Feature(name, kind, column)
    return list(features.values()) or [Feature("t_constant", "constant", "")]  # DLRM needs one.


def tables_of(record: RunRecord) -> list[Table]:
    """Return the tables, in the order in which the model has their features' vectors."""
    schema, features = record.schema, features_of(record.schema)
    tables = [Table(_FIXED_ROWS[f.kind], [f], False) for f in features if f.kind in _FIXED_ROWS]
    of_ids = {f.column: f for f in features if f.kind not in _FIXED_ROWS}
    for columns, rows in zip(schema.id_tables, record.features.table_rows, strict=True):
        tables.append(Table(rows, [of_ids[column] for column in columns], not schema.hash_ids))
    return tables
