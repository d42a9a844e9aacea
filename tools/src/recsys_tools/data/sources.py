"""An input of any supported kind, as pieces that can be read side by side."""

import contextlib
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from recsys_tools.data import generated
from recsys_tools.data.chunk import Chunk, Cursor, Partition, Piece, TextOptions
from recsys_tools.data.parquet import parquet_columns, parquet_pieces
from recsys_tools.data.text import text_columns, text_pieces
from recsys_tools.errors import UserError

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
        with self.naming_faults():
            for piece in pieces:
                yield from piece.chunks(cursor)

    @contextlib.contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.name}: {error.strerror or error}") from None

    def _open(self, known_names: Names, wanted: int) -> Iterator[Piece]:
        if self.options is None:
            yield generated.ClickLog()
            return
        with self.naming_faults(), open(self.name, "rb") as file:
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
        raise no_rows(sources)
    return sample


def no_rows(sources: Sequence[Source]) -> UserError:
    return UserError(f"{sources[0].name}: line 2: the file has column names but no rows")
