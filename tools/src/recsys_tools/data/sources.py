"""An input of any supported kind, as pieces that can be read side by side."""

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
from recsys_tools.data.chunks import Chunk, Cursor, Partition, Piece, TextOptions
from recsys_tools.data.text import text_columns, text_pieces
from recsys_tools.errors import UserError, quoted

_SAMPLE_ROWS, _SAMPLE_BYTES = 50_000, 128 << 20

Names = Sequence[Sequence[str]]


@dataclass(frozen=True)
class _InPartition:
    piece: Piece
    partition: Partition

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        return (replace(chunk, partition=self.partition) for chunk in self.piece.chunks(cursor))


@dataclass
class Source:
    """A file or a pipe. With no `options`, it is the generated click log."""

    name: str
    options: TextOptions | None
    partition: Partition = field(default_factory=dict)
    _begun: Iterator[Piece] | None = None  # A pipe cannot be opened again after its sample.

    @property
    def size(self) -> int | None:
        """None unless it is an ordinary file."""
        return os.path.getsize(self.name) if self.options and os.path.isfile(self.name) else None

    @property
    def is_pipe(self) -> bool:
        return self.options is not None and self.size is None

    def pieces(self, known_names: Names, wanted: int = 1) -> Iterator[Piece]:
        """A file without a header takes one of `known_names`. `wanted` is a hint."""
        begun, self._begun = self._begun, None
        return begun or (
            _InPartition(each, self.partition) for each in self._open(known_names, wanted)
        )

    def first_chunks(self, known_names: Names) -> Iterator[Chunk]:
        pieces, cursor = self.pieces(known_names), Cursor()
        if self.size is None:
            pieces, self._begun = itertools.tee(pieces)
        with self.naming_os_errors():
            for piece in pieces:
                yield from piece.chunks(cursor)

    @contextlib.contextmanager
    def naming_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.name}: {error.strerror or error}") from None

    def _open(self, known_names: Names, wanted: int) -> Iterator[Piece]:
        if self.options is None:
            yield ClickLog()
            return
        with self.naming_os_errors(), open(self.name, "rb") as file:
            if not _is_parquet(file):
                yield from text_pieces(self.name, file, self.options, known_names)
            elif file.seekable():
                yield from parquet_pieces(self.name, self.options.decimal, wanted)
            else:
                raise UserError(
                    f"{self.name}: Parquet cannot be read from a pipe; give the file's path"
                )


def columns_of(path: str, options: TextOptions) -> list[str]:
    """A file's column names, which are empty without a header. It has none if it is no table."""
    if os.path.isfile(path):  # A look would use up a pipe.
        with contextlib.suppress(OSError, UserError), open(path, "rb") as file:
            return parquet_columns(path) if _is_parquet(file) else text_columns(path, file, options)
    return []


def _is_parquet(file: io.BufferedReader) -> bool:
    return bool(re.match(rb"PAR1[\x00-\x1f]", file.peek(5)))


def take_sample(sources: Sequence[Source]) -> list[Chunk]:
    """The first rows. A file without a header takes the first file's column names."""
    sample: list[Chunk] = []
    rows = size = 0
    for source in sources:
        for chunk in source.first_chunks([sample[0].cells.schema.names] if sample else []):
            kept = slice(_SAMPLE_ROWS - rows)
            sample.append(replace(chunk, cells=chunk.cells[kept], positions=chunk.positions[kept]))
            rows, size = rows + len(chunk), size + chunk.cells.nbytes
            if rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES:
                return sample
    if not sample:
        raise no_rows_error(sources)
    return sample


def no_rows_error(sources: Sequence[Source]) -> UserError:
    return UserError(f"{sources[0].name}: line 2: the file has column names but no rows")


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


GENERATED_LOG = "the generated click log"
_GENERATED_ROWS = 100_000


class ClickLog:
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
