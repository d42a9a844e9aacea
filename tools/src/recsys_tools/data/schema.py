"""Which columns feed the model, and how a chunk of cells becomes numbers."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_tools.data.cells import is_list
from recsys_tools.data.chunk import CellError, Chunk
from recsys_tools.data.ids import canonical, hash_text, split_lists
from recsys_tools.data.labels import Label
from recsys_tools.data.numbers import checked_numbers
from recsys_tools.errors import UserError, quoted


@dataclass(frozen=True)
class Schema:
    columns: list[str]  # All of the first file's, in its order, for files that have no header.
    label: Label
    dense: list[str]
    categorical: list[str]
    multi_hot: list[str]
    separators: list[str]  # Between the items of each multi-hot column, where it is text.
    ignored: dict[str, str]  # With the reason.
    keep_case: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Schema":
        fields = fields | {"label": Label(**fields["label"])}
        return cls(**fields)

    @property
    def sparse(self) -> list[str]:
        return self.categorical + self.multi_hot

    def encode(self, chunk: Chunk, labelled: bool = True) -> pa.RecordBatch:
        """Columns `label`, `dense` and `ids` (a fixed-size list each), then one per multi-hot."""
        labels = np.zeros(len(chunk), bool)
        dense = np.empty((len(self.dense), len(chunk)), np.float32)
        ids = np.empty((len(self.categorical), len(chunk)), np.uint32)
        if labelled:
            with _cells(chunk, self.label.column) as (column, decimal):
                labels = self.label.evaluate(column, decimal)
        for index, name in enumerate(self.dense):
            with _cells(chunk, name) as (column, decimal):
                advice = "; mend it, or name the column in --categorical or --ignore"
                dense[index] = checked_numbers(column, decimal, advice if labelled else "")
        for index, name in enumerate(self.categorical):
            with _cells(chunk, name) as (column, decimal):
                ids[index] = hash_text(canonical(column, decimal, self.keep_case))
        encoded = {"label": pa.array(labels)}
        for key, matrix in (("dense", dense), ("ids", ids)):
            if len(matrix):
                encoded[key] = pa.FixedSizeListArray.from_arrays(matrix.T.ravel(), len(matrix))
        for index, name in enumerate(self.multi_hot):
            with _cells(chunk, name, lists=True) as (column, _):
                encoded[f"bag{index}"] = self._encode_lists(column, self.separators[index])
        return pa.record_batch(encoded)

    def _encode_lists(self, column: pa.Array, separator: str) -> pa.Array:
        items, rows = split_lists(column, separator)
        try:
            hashes = hash_text(canonical(items, ".", self.keep_case))
        except CellError as error:
            raise CellError(int(rows[error.row]), str(error)) from None
        offsets = np.searchsorted(rows, np.arange(len(column) + 1))
        return pa.LargeListArray.from_arrays(offsets, hashes)


@contextlib.contextmanager
def _cells(chunk: Chunk, name: str, lists: bool = False) -> Iterator[tuple[pa.Array, str]]:
    """A column, with the file, the line and the column's name added to errors about it."""
    column, decimal = chunk.column(name)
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
