"""Which columns feed the model, and how a chunk of cells becomes numbers."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_tools.data.cells import NOT_A_NUMBER, checked_numbers, is_list
from recsys_tools.data.chunks import CellError, Chunk, Oddities
from recsys_tools.data.ids import canonical, hash_numbers, hash_text, split_lists
from recsys_tools.data.labels import Label
from recsys_tools.data.spool import Rows, Widths
from recsys_tools.errors import UserError, quoted


@dataclass(frozen=True)
class Schema:
    """A column of numbers may be both `dense` and `categorical`."""

    columns: list[str]  # All of the first file's, in its order, for files that have no header.
    label: Label
    dense: list[str]
    categorical: list[str]
    multi_hot: list[str]
    separators: list[str]  # Between the items of each multi-hot column, where it is text.
    ignored: dict[str, str]  # With the reason.
    keep_case: bool = False
    allow_rounded_ids: bool = False
    binned: list[str] = field(default_factory=list)  # Dense, with a table for ranges of values.
    cased: list[str] = field(default_factory=list)  # Their ids keep their case in any event.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Schema":
        fields = fields | {"label": Label(**fields["label"])}
        return cls(**fields)

    @property
    def sparse(self) -> list[str]:
        return self.categorical + self.multi_hot

    @property
    def widths(self) -> Widths:
        return Widths(len(self.dense), len(self.categorical), len(self.multi_hot))

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(self.dense + self.sparse))

    def keeps_case(self, column: str) -> bool:
        return self.keep_case or column in self.cased

    def without(self, reasons: dict[str, str]) -> "Schema":
        """The schema that ignores the columns in `reasons` too."""
        roles = "dense", "categorical", "multi_hot", "binned", "cased"
        kept: dict[str, Any] = {
            role: [name for name in getattr(self, role) if name not in reasons] for role in roles
        }
        separators = [self.separators[self.multi_hot.index(name)] for name in kept["multi_hot"]]
        return replace(self, **kept, separators=separators, ignored=self.ignored | reasons)

    def narrow(self, rows: Rows, narrower: "Schema") -> Rows:
        """This schema's `rows`, as one with fewer columns would have encoded them."""
        dense = rows.dense.T[list(map(self.dense.index, narrower.dense))]
        ids = rows.ids.T[list(map(self.categorical.index, narrower.categorical))]
        bags = map(self.multi_hot.index, narrower.multi_hot)
        return Rows.of(rows.labels, dense, ids, [(rows.lengths[:, n], rows.bag(n)) for n in bags])

    def encode(self, chunk: Chunk, oddities: Oddities, labelled: bool = True) -> Rows:
        labels = np.zeros(len(chunk), bool)
        dense = np.empty((len(self.dense), len(chunk)), np.float32)
        ids = np.empty((len(self.categorical), len(chunk)), np.uint32)
        if labelled:
            with self._cells(chunk, self.label.column) as (column, decimal):
                labels = self.label.evaluate(column, decimal)
        id_places = {name: index for index, name in enumerate(self.categorical)}
        advice = "; mend it, or name the column in --ignore, or in both --dense and --categorical"
        for index, name in enumerate(self.dense):
            place = id_places.pop(name, None)
            with self._cells(chunk, name) as (column, decimal):
                values = checked_numbers(column, decimal, advice * labelled, place is not None)
                if place is not None:
                    is_word = values == NOT_A_NUMBER
                    values[is_word] = np.nan
                    ids[place] = hash_numbers(values)
                    if is_word.any():
                        words = canonical(
                            column.filter(is_word), decimal, self.keeps_case(name), True
                        )
                        ids[place, is_word] = hash_text(words)
                        what = f"cells of {quoted(name)} that are not numbers, used only as ids"
                        oddities.add(what, chunk.positions[is_word])
                dense[index] = values
        for name, place in id_places.items():
            with self._cells(chunk, name) as (column, decimal):
                ids[place] = self._hashes(name, column, decimal)
        bags = []
        for name, separator in zip(self.multi_hot, self.separators, strict=True):
            with self._cells(chunk, name, lists=True) as (column, _):
                bags.append(self._encode_lists(name, column, separator))
        return Rows.of(labels, dense, ids, bags)

    def _hashes(self, name: str, column: pa.Array, decimal: str) -> np.ndarray:
        return hash_text(canonical(column, decimal, self.keeps_case(name), self.allow_rounded_ids))

    def _encode_lists(
        self, name: str, column: pa.Array, separator: str
    ) -> tuple[np.ndarray, np.ndarray]:
        items, rows = split_lists(column, separator)
        try:
            return np.bincount(rows, minlength=len(column)), self._hashes(name, items, ".")
        except CellError as error:
            raise CellError(int(rows[error.row]), str(error)) from None

    @contextlib.contextmanager
    def _cells(
        self, chunk: Chunk, name: str, lists: bool = False
    ) -> Iterator[tuple[pa.Array, str]]:
        """A column, with the file, the line and the column's name added to errors about it."""
        column, decimal = chunk.column(name, self.columns)
        try:
            yield column, decimal
        except CellError as error:
            raise UserError(f"{chunk.place(error.row)}: column {quoted(name)}: {error}") from None
        except pa.ArrowNotImplementedError:
            advice = "; it can only be multi-hot" if is_list(column) and not lists else ""
            raise UserError(
                f"{chunk.place(0)}: column {quoted(name)} has the type {column.type}, "
                f"which cannot be used this way{advice}"
            ) from None
