"""Inputs of every kind, cut into pieces that can be read in parallel.

An input is a text file or pipe (see `text`), a Parquet file, or the generated click log.
"""

import contextlib
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recsys_tools.data.cells import find_decimal_marks
from recsys_tools.data.chunks import Chunk, Cursor, KnownNames, Partition, Piece, TextOptions
from recsys_tools.data.text import text_columns, text_pieces
from recsys_tools.errors import UserError, naming_os_errors, quoted

GENERATED_LOG = "the generated click log"
_GENERATED_ROWS = 100_000
_SAMPLE_ROWS, _SAMPLE_BYTES = 50_000, 128 << 20
# Of a Parquet file. With a power of two, the columns of a chunk would fall in the same cache sets,
# and turning them into rows would take four times as long.
_CHUNK_ROWS = 16_400


@dataclass(frozen=True)
class _PieceInPartition:
    """A piece whose chunks also get the columns of their file's partition."""

    piece: Piece
    partition: Partition

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        return (replace(chunk, partition=self.partition) for chunk in self.piece.chunks(cursor))


@dataclass
class Source:
    """One input: a file or a pipe, or the generated click log if `options` is None."""

    name: str
    options: TextOptions | None
    partition: Partition = field(default_factory=dict)
    # Kept after sampling, since a pipe cannot be reopened.
    _sampled_pieces: Iterator[Piece] | None = None

    @property
    def size(self) -> int | None:
        """The size in bytes, or None unless it is a regular file."""
        return os.path.getsize(self.name) if self.options and os.path.isfile(self.name) else None

    @property
    def is_pipe(self) -> bool:
        """Whether it is a pipe or a device, which can be read only once."""
        return self.options is not None and self.size is None

    def pieces(self, known_names: KnownNames, wanted: int = 1) -> Iterator[Piece]:
        """Return the input's pieces, in order.

        Args:
            known_names: The column names to use if it is text without a header.
            wanted: About how many pieces to cut a Parquet file of few row groups into.
        """
        sampled, self._sampled_pieces = self._sampled_pieces, None
        return sampled or (
            _PieceInPartition(piece, self.partition) for piece in self._open(known_names, wanted)
        )

    def first_chunks(self, known_names: KnownNames) -> Iterator[Chunk]:
        """Yield chunks from the start. Unlike `pieces`, this does not use up a pipe."""
        pieces, cursor = self.pieces(known_names), Cursor()
        if self.size is None:
            pieces, self._sampled_pieces = itertools.tee(pieces)
        with self.naming_os_errors():
            for piece in pieces:
                yield from piece.chunks(cursor)

    def naming_os_errors(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that raises an `OSError` as a `UserError` with this input's name."""
        return naming_os_errors(self.name)

    def _open(self, known_names: KnownNames, wanted: int) -> Iterator[Piece]:
        if self.options is None:
            yield _ClickLog()
            return
        with self.naming_os_errors(), open(self.name, "rb") as file:
            if not _is_parquet(file):
                yield from text_pieces(self.name, file, self.options, known_names)
            elif file.seekable():
                yield from _parquet_pieces(self.name, self.options.decimal, wanted)
            else:
                raise UserError(
                    f"{self.name}: Parquet cannot be read from a pipe; give the file's path"
                )


def columns_of(path: str, options: TextOptions) -> list[str]:
    """Return a file's column names.

    They are empty strings if it has no header. The list is empty if the file is not a table.
    """
    if os.path.isfile(path):  # Reading a pipe would use it up.
        with contextlib.suppress(OSError, UserError), open(path, "rb") as file:
            if _is_parquet(file):
                return _parquet_columns(path)
            return text_columns(path, file, options)
    return []


def _is_parquet(file: io.BufferedReader) -> bool:
    return bool(re.match(rb"PAR1[\x00-\x1f]", file.peek(5)))


def take_sample(sources: Sequence[Source], known_names: KnownNames = ()) -> list[Chunk]:
    """Return the first rows of `sources`, from which a schema is guessed.

    A file without a header takes the first file's column names, which may be `known_names`. Raises
    `UserError` if there are no rows.
    """
    sample: list[Chunk] = []
    rows = size = 0
    for source in sources:
        for chunk in source.first_chunks([sample[0].cells.schema.names] if sample else known_names):
            kept = slice(_SAMPLE_ROWS - rows)
            sample.append(replace(chunk, cells=chunk.cells[kept], positions=chunk.positions[kept]))
            rows, size = rows + len(chunk), size + chunk.cells.nbytes
            if rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES:
                return sample
    if not sample:
        raise no_rows_error(sources)
    return sample


def no_rows_error(sources: Sequence[Source]) -> UserError:
    """Return the error to raise if none of `sources` has a row."""
    return UserError(f"{sources[0].name}: line 2: the file has column names but no rows")


@dataclass(frozen=True)
class _ParquetPiece:
    """Some row groups of a Parquet file, or a range of their chunks.

    It is read `_CHUNK_ROWS` at a time, so memory does not depend on the size of a row group.
    """

    path: str
    groups: list[int]
    first_chunk: int = 0
    end_chunk: int | None = None
    decimal: str | None = None  # The mark that the user gave.
    decimals: dict[str, str] = field(default_factory=dict)  # Those found in the first chunk.

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        with _open_parquet(self.path, cursor) as file:
            batches = file.iter_batches(_CHUNK_ROWS, self.groups, use_threads=False)
            for cells in itertools.islice(batches, self.first_chunk, self.end_chunk):
                rows = np.arange(cursor.line, cursor.line + len(cells))
                chunk = Chunk(self.path, cells, rows)
                chunk.decimals = self.decimals or find_decimal_marks(chunk, self.decimal)
                cursor.line += len(cells)
                if len(cells):
                    yield chunk


def _parquet_pieces(path: str, decimal: str | None, wanted: int) -> Iterator[_ParquetPiece]:
    """Cut a file into pieces: small row groups are joined, and large ones cut if too few."""
    with _open_parquet(path, Cursor()) as file:
        for name, count in Counter(file.schema_arrow.names).items():
            if count > 1:
                raise UserError(f"{path}: {count} columns are named {quoted(name)}")
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    template = _ParquetPiece(path, list(range(len(sizes))), 0, 1, decimal)
    for chunk in template.chunks(Cursor()):
        template = replace(template, decimals=chunk.decimals)
    runs: list[list[int]] = []
    rows: list[int] = []
    for group, size in enumerate(sizes):
        if not runs or rows[-1] >= 4 * _CHUNK_ROWS:
            runs.append([])
            rows.append(0)
        runs[-1].append(group)
        rows[-1] += size
    for groups, size in zip(runs, rows, strict=True):
        # A piece decodes and skips the chunks before its own, which is cheap next to encoding.
        chunks = -(-size // _CHUNK_ROWS)
        pieces = max(min(-(-wanted * size // max(sum(rows), 1)), chunks), 1)
        edges = [chunks * index // pieces for index in range(pieces)]
        for first, end in zip(edges, [*edges[1:], None], strict=True):
            yield replace(template, groups=groups, first_chunk=first, end_chunk=end)


def _parquet_columns(path: str) -> list[str]:
    with _open_parquet(path, Cursor()) as file:
        return file.schema_arrow.names


@contextlib.contextmanager
def _open_parquet(path: str, cursor: Cursor) -> Iterator[pyarrow.parquet.ParquetFile]:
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


class _ClickLog:
    """A generated click log with power-law ids, multi-hot columns and a planted signal."""

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        cursor.line += _GENERATED_ROWS
        yield Chunk(GENERATED_LOG, _click_log(_GENERATED_ROWS), np.arange(1, _GENERATED_ROWS + 1))


def _click_log(rows: int) -> pa.RecordBatch:
    # NumPy freezes this generator's streams, so a run on the log resumes under any version.
    random = np.random.RandomState(0)

    def draw(vocabulary: int, count: int) -> np.ndarray:
        popularity = np.arange(1, vocabulary + 1) ** -1.05
        return random.choice(vocabulary, count, p=popularity / popularity.sum())

    columns, ids = {}, {}
    logits = np.full(rows, -1.5)
    for name, vocabulary in (("user_id", 20_000), ("item_id", 5_000), ("site_id", 200)):
        ids[name] = draw(vocabulary, rows)
        logits += random.normal(0, 0.7, vocabulary)[ids[name]]
        columns[name] = pa.array(ids[name])
    tastes, traits = random.normal(0, 0.5, (20_000, 4)), random.normal(0, 0.5, (5_000, 4))
    logits += (tastes[ids["user_id"]] * traits[ids["item_id"]]).sum(axis=1)

    for name, vocabulary, longest in (("tags", 300, 5), ("history", 5_000, 20)):
        lengths = random.randint(0, longest + 1, rows)
        items = draw(vocabulary, lengths.sum())
        effects = random.normal(0, 0.8, vocabulary)[items]
        owners = np.repeat(np.arange(rows), lengths)
        logits += np.bincount(owners, effects, rows) / np.maximum(lengths, 1)
        columns[name] = pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum()], items)

    price, views = random.lognormal(3, 1, rows), random.poisson(3, rows)
    logits += 0.3 * np.log1p(views) - 0.4 * (np.log(price) - 3)
    columns |= {"price": pa.array(price), "view_count": pa.array(views)}
    columns["click"] = pa.array(random.random_sample(rows) < 1 / (1 + np.exp(-logits)))
    return pa.record_batch(columns)
