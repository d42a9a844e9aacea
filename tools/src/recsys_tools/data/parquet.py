"""Parquet files, a few thousand rows at a time whatever the size of their row groups."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recsys_tools.data.chunk import Chunk, Cursor
from recsys_tools.data.numbers import find_decimal_marks
from recsys_tools.errors import UserError, quoted

_CHUNK_ROWS = 16_384


@dataclass(frozen=True)
class ParquetPiece:
    path: str
    groups: list[int]
    first_chunk: int = 0
    end_chunk: int | None = None
    decimal: str | None = None
    decimals: dict[str, str] = field(default_factory=dict)

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        with _opened(self.path, cursor) as file:
            batches = file.iter_batches(_CHUNK_ROWS, self.groups, use_threads=False)
            for cells in itertools.islice(batches, self.first_chunk, self.end_chunk):
                rows = np.arange(cursor.line, cursor.line + len(cells))
                chunk = Chunk(self.path, cells, rows)
                chunk.decimals = self.decimals or find_decimal_marks(chunk, self.decimal)
                cursor.line += len(cells)
                if len(cells):
                    yield chunk


def parquet_pieces(path: str, decimal: str | None, wanted: int) -> Iterator[ParquetPiece]:
    """Row groups, joined if they are small, and shared out if there are fewer than `wanted`."""
    with _opened(path, Cursor()) as file:
        for name, count in Counter(file.schema_arrow.names).items():
            if count > 1:
                raise UserError(f"{path}: {count} columns are named {quoted(name)}")
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    whole = ParquetPiece(path, list(range(len(sizes))), 0, 1, decimal)
    for chunk in whole.chunks(Cursor()):
        whole = replace(whole, decimals=chunk.decimals)
    runs: list[list[int]] = []
    rows: list[int] = []
    for group, size in enumerate(sizes):
        if not runs or rows[-1] >= 4 * _CHUNK_ROWS:
            runs.append([])
            rows.append(0)
        runs[-1].append(group)
        rows[-1] += size
    for groups, size in zip(runs, rows, strict=True):
        # Each share decodes the rows before its own again, which is quick beside encoding them.
        chunks = -(-size // _CHUNK_ROWS)
        shares = max(min(-(-wanted * size // max(sum(rows), 1)), chunks), 1)
        edges = [chunks * share // shares for share in range(shares)]
        for first, end in zip(edges, [*edges[1:], None], strict=True):
            yield replace(whole, groups=groups, first_chunk=first, end_chunk=end)


def parquet_columns(path: str) -> list[str]:
    with _opened(path, Cursor()) as file:
        return file.schema_arrow.names


@contextlib.contextmanager
def _opened(path: str, cursor: Cursor) -> Iterator[pyarrow.parquet.ParquetFile]:
    try:
        with pyarrow.parquet.ParquetFile(
            pa.OSFile(path), buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        reason = " ".join(str(error).split())
        raise UserError(
            f"{path}: row {cursor.line}: the Parquet file is truncated or damaged ({reason})"
        ) from None
