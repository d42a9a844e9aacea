"""The schema: which columns feed the model, and how a chunk of their cells is encoded."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_tools.data.cells import NOT_A_NUMBER, checked_numbers, is_list
from recsys_tools.data.chunks import CellError, Chunk, Oddities
from recsys_tools.data.ids import (
    DYNAMIC_BITS,
    HASHED_BITS,
    canonical_ids,
    hash_numbers,
    hash_text,
    id_type,
    split_lists,
)
from recsys_tools.data.labels import Label
from recsys_tools.data.spool import Rows, Widths
from recsys_tools.data.times import hour_of_week, parse_hours, serial_day
from recsys_tools.errors import UserError, quoted

_NOT_A_NUMBER_ADVICE = (
    "; fix it, or name the column in --ignore, or in both --dense and --categorical"
)


@dataclass(frozen=True)
class Schema:
    """The role of each column. Run folders store these fields, and the cache's keys include them.

    Attributes:
        columns: All of the first file's columns in order, which files without a header take.
        labels: The labels, each of which the model has an output for.
        dense: The columns of numbers. One may be `categorical` too. One that is among the `times`
            gives its day as a number.
        categorical: The columns with one id in each row.
        multi_hot: The columns with a list of ids in each row.
        separators: For each multi-hot column, the characters between its items where it is text.
        ignored: The columns that are left out, each with the reason.
        keep_case: Whether upper and lower case stay apart in all ids.
        allow_rounded_ids: Whether to accept ids that a spreadsheet rounded.
        binned: The dense columns that also get a table, with a row for each range of values.
        cased: The columns whose ids keep their case even without `keep_case`.
        hash_ids: Whether ids have 32 bits and share their tables' rows, or else have a row each.
        shared: The groups of id columns that have one table.
        times: The columns of times, which give the hour and the weekday.
        time_forms: For each of them, how the first file has it. See `roles.time_form`.
        day_first: Whether 03/04/2027 is in April. With None, a chunk's other dates must show it.
        weight: The column of the rows' weights, if any.
        group: The column of the groups for per-user metrics, if any.
    """

    columns: list[str]
    labels: list[Label]
    dense: list[str]
    categorical: list[str]
    multi_hot: list[str]
    separators: list[str]
    ignored: dict[str, str]
    keep_case: bool = False
    allow_rounded_ids: bool = False
    binned: list[str] = field(default_factory=list)
    cased: list[str] = field(default_factory=list)
    hash_ids: bool = True
    shared: list[list[str]] = field(default_factory=list)
    times: list[str] = field(default_factory=list)
    time_forms: dict[str, str] = field(default_factory=dict)
    day_first: bool | None = None
    weight: str | None = None
    group: str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Schema":
        """Return the schema that `dataclasses.asdict` turned into `fields`."""
        fields = fields | {"labels": [Label(**label) for label in fields["labels"]]}
        return cls(**fields)

    @property
    def numbers(self) -> list[str]:
        """The dense columns that are not times."""
        return [name for name in self.dense if name not in self.times]

    @property
    def sparse(self) -> list[str]:
        """The columns of ids: categorical, then multi-hot."""
        return self.categorical + self.multi_hot

    @property
    def id_tables(self) -> list[list[str]]:
        """The columns of each table of ids."""
        tables = {name: [name] for name in self.sparse}
        for first, *others in self.shared:
            tables[first] += [tables.pop(name)[0] for name in others]
        return list(tables.values())

    @property
    def id_bits(self) -> int:
        return HASHED_BITS if self.hash_ids else DYNAMIC_BITS

    @property
    def widths(self) -> Widths:
        """The number of columns of each kind."""
        dense, ids, bags, times = map(
            len, (self.dense, self.categorical, self.multi_hot, self.times)
        )
        weights, groups = int(self.weight is not None), int(self.group is not None)
        return Widths(dense, ids, bags, times, weights, groups, id_words=1 if self.hash_ids else 2)

    @property
    def inputs(self) -> list[str]:
        """The columns that the model reads, each once."""
        return list(dict.fromkeys(self.dense + self.sparse + self.times))

    @property
    def targets(self) -> list[str]:
        """The columns that only the loss and the metrics need, each once."""
        names = [*(label.column for label in self.labels), self.weight, self.group]
        return [name for name in dict.fromkeys(names) if name is not None]

    def keeps_case(self, column: str) -> bool:
        """Return whether upper and lower case stay apart in the ids of `column`."""
        return self.keep_case or column in self.cased

    def without(self, reasons: dict[str, str]) -> "Schema":
        """Return a schema that also ignores the columns in `reasons`."""

        def kept(names: list[str]) -> list[str]:
            return [name for name in names if name not in reasons]

        separators = dict(zip(self.multi_hot, self.separators, strict=True))
        return replace(
            self,
            dense=kept(self.dense),
            categorical=kept(self.categorical),
            multi_hot=kept(self.multi_hot),
            separators=[separators[name] for name in kept(self.multi_hot)],
            ignored=self.ignored | reasons,
            binned=kept(self.binned),
            cased=kept(self.cased),
            shared=[kept(names) for names in self.shared if len(kept(names)) > 1],
            times=kept(self.times),
            time_forms={name: self.time_forms[name] for name in kept(self.times)},
        )

    def narrow(self, rows: Rows, narrower: "Schema") -> Rows:
        """Return `rows`, which this schema encoded, with only the columns of `narrower`."""
        dense = rows.dense.T[list(map(self.dense.index, narrower.dense))]
        ids = rows.ids.T[list(map(self.categorical.index, narrower.categorical))]
        bags = map(self.multi_hot.index, narrower.multi_hot)
        return Rows.of(
            rows.labels,
            dense,
            ids,
            [(rows.lengths[:, n], rows.bag(n)) for n in bags],
            times=rows.times.T[list(map(self.times.index, narrower.times))],
            weights=rows.weights.T,
            groups=rows.groups.T,
        )

    def encode(self, chunk: Chunk, oddities: Oddities, labelled: bool = True) -> Rows:
        """Parse a chunk's labels, numbers and times, and hash its ids.

        Args:
            chunk: The cells.
            oddities: Receives the lines that have a word in a column of numbers.
            labelled: Whether the chunk has the labels. If not, they are all 0.

        Raises:
            UserError: For a missing column or a cell that cannot be used, with its file and line.
        """
        labels = np.zeros(len(chunk), np.uint32)
        dense = np.empty((len(self.dense), len(chunk)), np.float32)
        ids = np.empty((len(self.categorical), len(chunk)), id_type(self.id_bits))
        for bit, label in enumerate(self.labels if labelled else ()):
            with self._cells(chunk, label.column) as (column, decimal):
                labels |= label.evaluate(column, decimal).astype(np.uint32) << bit
        id_indices = {name: index for index, name in enumerate(self.categorical)}
        advice = _NOT_A_NUMBER_ADVICE if labelled else ""  # `predict` has no such flags.
        hours = {}
        for name in self.times:
            with self._cells(chunk, name) as (column, decimal):
                hours[name] = parse_hours(column, decimal, self.day_first, self.time_forms[name])
        for index, name in enumerate(self.dense):
            if name in hours:
                dense[index] = serial_day(hours[name])
                continue
            id_index = id_indices.pop(name, None)
            with self._cells(chunk, name) as (column, decimal):
                values = checked_numbers(column, decimal, advice, allows_words=id_index is not None)
                if id_index is not None:
                    is_word = values == NOT_A_NUMBER
                    values[is_word] = np.nan
                    ids[id_index] = hash_numbers(values, self.id_bits)
                    if is_word.any():
                        words, keep_case = column.filter(is_word), self.keeps_case(name)
                        words = canonical_ids(words, decimal, keep_case, allows_rounded=True)
                        ids[id_index, is_word] = hash_text(words, self.id_bits)
                        what = f"cells of {quoted(name)} that are not numbers, used only as ids"
                        oddities.add(what, chunk.positions[is_word])
                dense[index] = values
        for name, id_index in id_indices.items():
            with self._cells(chunk, name) as (column, decimal):
                ids[id_index] = self._hashes(name, column, decimal)
        bags = []
        for name, separator in zip(self.multi_hot, self.separators, strict=True):
            with self._cells(chunk, name, lists=True) as (column, _):
                bags.append(self._encode_lists(name, column, separator))
        times, weights, groups = list(map(hour_of_week, hours.values())), [], []
        if self.weight is not None:
            with self._cells(chunk, self.weight, flag="--weight") as (column, decimal):
                weights.append(_weights(column, decimal))
        if self.group is not None:
            with self._cells(chunk, self.group, flag="--group") as (column, decimal):
                groups.append(self._hashes(self.group, column, decimal, DYNAMIC_BITS))
        return Rows.of(labels, dense, ids, bags, times=times, weights=weights, groups=groups)

    def _hashes(self, name: str, column: pa.Array, decimal: str, bits: int = 0) -> np.ndarray:
        text = canonical_ids(column, decimal, self.keeps_case(name), self.allow_rounded_ids)
        return hash_text(text, bits or self.id_bits)

    def _encode_lists(
        self, name: str, column: pa.Array, separator: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the length of each row's list, and the hashes of all items."""
        items, rows = split_lists(column, separator)
        try:
            return np.bincount(rows, minlength=len(column)), self._hashes(name, items, ".")
        except CellError as error:
            raise CellError(int(rows[error.row]), str(error)) from None

    @contextlib.contextmanager
    def _cells(
        self, chunk: Chunk, name: str, lists: bool = False, flag: str = ""
    ) -> Iterator[tuple[pa.Array, str]]:
        """Yield a column and its decimal mark. Errors in the block get its file, line and name.

        An empty value of `flag`, if there is one, does without the column.
        """
        try:
            column, decimal = chunk.column(name, self.columns)
        except UserError as error:
            advice = f". To do without it, pass {flag} ''" if flag else ""
            raise UserError(f"{error}{advice}") from None
        try:
            yield column, decimal
        except CellError as error:
            raise UserError(
                f"{chunk.location(error.row)}: column {quoted(name)}: {error}"
            ) from None
        except pa.ArrowNotImplementedError:
            advice = "; it can only be multi-hot" if is_list(column) and not lists else ""
            raise UserError(
                f"{chunk.location(0)}: column {quoted(name)} has the type {column.type}, "
                f"which cannot be used this way{advice}"
            ) from None


def _weights(column: pa.Array, decimal: str) -> np.ndarray:
    values = checked_numbers(column, decimal, "; --weight takes a column of numbers")
    if (is_bad := ~(values >= 0)).any():
        row = int(is_bad.argmax())
        raise CellError(row, f"the weight is {'negative' if values[row] < 0 else 'missing'}")
    return values + 0.0  # So that -0 gives the same rows as 0.
