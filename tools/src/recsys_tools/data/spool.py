"""Encoded rows in a temporary file, so that input is parsed once and can be read in any order."""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.errors import UserError, describe

BLOCK_ROWS = 1024


@dataclass(frozen=True)
class Spool:
    """A handle that other processes on this host can use while its writer keeps the file open."""

    path: str
    rows: int
    values: int  # Numbers and ids in all rows.
    checksum: int

    @property
    def blocks(self) -> int:
        return -(-self.rows // BLOCK_ROWS)

    def span(self, block: int) -> range:
        return range(block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, self.rows))

    @contextlib.contextmanager
    def open(self) -> Iterator[pa.RecordBatchFileReader]:
        # Plain reads: the pages of a memory map would count as this process's memory.
        with pa.OSFile(self.path) as file:
            yield pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))


@contextlib.contextmanager
def write_spool(encoded: Iterable[pa.RecordBatch]) -> Iterator[Spool]:
    # The file has no name, so nothing is left behind even after `kill -9`.
    with contextlib.ExitStack() as stack:
        rows = values = checksum = 0
        try:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            with pa.OSFile(path, "wb") as sink, contextlib.ExitStack() as closing:
                writer = None
                for block in _blocks(encoded):
                    writer = writer or closing.enter_context(pa.ipc.new_file(sink, block.schema))
                    writer.write_batch(block)
                    rows += len(block)
                    for array in _arrays(block):
                        values, checksum = values + len(array), zlib.crc32(array.data, checksum)
        except OSError as error:
            raise UserError(
                f"{tempfile.tempdir or 'TMPDIR'}: cannot keep the encoded rows "
                f"({describe(error)}); free some space, or set TMPDIR to a larger disk"
            ) from None
        yield Spool(path, rows, values, checksum)


def matrix(rows: pa.RecordBatch, name: str) -> np.ndarray:
    """The `dense` or `ids` column as rows × features."""
    if name not in rows.schema.names:
        return np.empty((len(rows), 0), np.float32 if name == "dense" else np.uint32)
    column = rows.column(name)
    return column.flatten().to_numpy().reshape(len(rows), column.type.list_size)


def labels(rows: pa.RecordBatch) -> np.ndarray:
    return rows.column("label").to_numpy(zero_copy_only=False)


def bags(rows: pa.RecordBatch) -> list[tuple[np.ndarray, np.ndarray]]:
    """The lengths and the hashes of each multi-hot column."""
    columns = [rows.column(name) for name in rows.schema.names if name.startswith("bag")]
    return [(pc.list_value_length(c).to_numpy(), c.flatten().to_numpy()) for c in columns]


def concatenate(parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    columns = zip(*(part.columns for part in parts), strict=True)
    return pa.record_batch([pa.concat_arrays(column) for column in columns], parts[0].schema.names)


def _arrays(block: pa.RecordBatch) -> list[np.ndarray]:
    # NaN has many bit patterns, and which one a missing value gets depends on the file's format.
    dense = matrix(block, "dense").ravel()
    fixed = [labels(block), np.where(np.isnan(dense), np.inf, dense), matrix(block, "ids").ravel()]
    return fixed + [array for bag in bags(block) for array in bag]


def _blocks(encoded: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Blocks of one size, so that the order of training does not depend on how files were cut."""
    rest = None
    for rows in encoded:
        rows = rows if rest is None else concatenate([rest, rows])
        whole = len(rows) - len(rows) % BLOCK_ROWS
        for start in range(0, whole, BLOCK_ROWS):
            yield rows.slice(start, BLOCK_ROWS)
        rest = rows.slice(whole)
    if rest is not None and len(rest):
        yield rest
